//! The modules of `server` and `storage` are layers: each may import only those that its crate's
//! `lib.rs` declares after it. Unit tests are exempt.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use proc_macro2::{TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Attribute, Item, ItemMod, UseTree};

const LAYERS_MAX: usize = 14;

/// Returns one line for each breach of the rules by the crate in `src`. `exception` names a module,
/// and the one above it that it may import all the same.
fn breaches(src: &Path, exception: Option<(&str, &str)>) -> Result<Vec<String>> {
    let root = parse(&src.join("lib.rs"))?;
    let mut modules = Vec::new();
    // For each name in the crate's root, the module that it comes from.
    let mut origins = BTreeMap::new();
    let mut found = BTreeSet::new();
    for item in &root.items {
        match item {
            Item::Mod(module) if !is_test_only(&module.attrs) => {
                origins.insert(module.ident.to_string(), module.ident.to_string());
                modules.push(module);
            }
            Item::Use(export) => {
                for (path, name) in flatten(&export.tree, Vec::new()) {
                    if name == "*" {
                        found.insert("lib.rs must name what it re-exports".to_owned());
                    }
                    let origin = path.into_iter().find(|part| part != "self" && part != "crate");
                    origins.insert(name, origin.unwrap_or_default());
                }
            }
            _ => {}
        }
    }
    let layers: Vec<_> = modules.iter().map(|module| module.ident.to_string()).collect();
    if layers.len() > LAYERS_MAX {
        found.insert(format!("{} top-level modules are more than {LAYERS_MAX}", layers.len()));
    }

    for (index, module) in modules.iter().enumerate() {
        let (layer, above) = (&layers[index], &layers[..index]);
        let mut imports = Imports { src, module: Vec::new(), names: Vec::new(), error: None };
        imports.visit_item_mod(module);
        if let Some(error) = imports.error {
            return Err(error);
        }
        for (importer, name) in imports.names {
            if name == "*" {
                found.insert(format!("{importer} imports the whole crate"));
            } else if let Some(origin) = origins.get(&name)
                && above.contains(origin)
                && exception != Some((layer, origin))
            {
                found.insert(format!("{importer} imports {origin}"));
            }
        }
    }
    Ok(found.into_iter().collect())
}

fn parse(path: &Path) -> Result<syn::File> {
    let parse = || anyhow::Ok(syn::parse_file(&fs::read_to_string(path)?)?);
    parse().with_context(|| path.display().to_string())
}

fn is_test_only(attributes: &[Attribute]) -> bool {
    let mut conditions = attributes.iter().filter(|attribute| attribute.path().is_ident("cfg"));
    conditions.any(|cfg| cfg.parse_args::<syn::Ident>().is_ok_and(|word| word == "test"))
}

/// Lists the paths in a `use`, each with the name that it gets.
fn flatten(tree: &UseTree, mut path: Vec<String>) -> Vec<(Vec<String>, String)> {
    let (last, name) = match tree {
        UseTree::Path(step) => {
            path.push(step.ident.to_string());
            return flatten(&step.tree, path);
        }
        UseTree::Group(group) => {
            return group.items.iter().flat_map(|tree| flatten(tree, path.clone())).collect();
        }
        UseTree::Name(leaf) if leaf.ident == "self" => {
            ("self".to_owned(), path.last().cloned().unwrap_or_default())
        }
        UseTree::Name(leaf) => (leaf.ident.to_string(), leaf.ident.to_string()),
        UseTree::Rename(leaf) => (leaf.ident.to_string(), leaf.rename.to_string()),
        UseTree::Glob(_) => ("*".to_owned(), "*".to_owned()),
    };
    path.push(last);
    vec![(path, name)]
}

/// Walks a module and its children, and collects the names that they take from the crate's root.
struct Imports<'a> {
    src: &'a Path,
    /// The path of the module that is being visited.
    module: Vec<String>,
    /// Each name, after the module that uses it.
    names: Vec<(String, String)>,
    error: Option<anyhow::Error>,
}

impl Imports<'_> {
    fn note(&mut self, path: &[String]) {
        let mut depth = self.module.len();
        for part in path {
            match part.as_str() {
                "crate" => depth = 0,
                "super" => depth = depth.saturating_sub(1),
                "self" => {}
                name => {
                    if depth == 0 {
                        self.names.push((self.module.join("::"), name.to_owned()));
                    }
                    return;
                }
            }
        }
    }

    /// Finds the paths in a macro's tokens, which have no syntax tree.
    fn scan(&mut self, tokens: TokenStream) {
        let mut path = Vec::new();
        let mut colons = 0;
        for token in tokens {
            if matches!(&token, TokenTree::Punct(mark) if mark.as_char() == ':') {
                colons += 1;
                continue;
            }
            if colons != 2 {
                self.note(&std::mem::take(&mut path));
            }
            colons = 0;
            match token {
                TokenTree::Ident(name) => path.push(name.to_string()),
                TokenTree::Group(group) => self.scan(group.stream()),
                _ => {}
            }
        }
        self.note(&path);
    }

    fn file(&self) -> PathBuf {
        let path = self.src.join(self.module.join("/"));
        let file = path.with_extension("rs");
        if file.exists() { file } else { path.join("mod.rs") }
    }
}

impl Visit<'_> for Imports<'_> {
    fn visit_item(&mut self, item: &Item) {
        let attributes: &[Attribute] = match item {
            Item::Mod(item) => &item.attrs,
            Item::Use(item) => &item.attrs,
            Item::Fn(item) => &item.attrs,
            Item::Impl(item) => &item.attrs,
            _ => &[],
        };
        if !is_test_only(attributes) {
            visit::visit_item(self, item);
        }
    }

    fn visit_item_mod(&mut self, module: &ItemMod) {
        self.module.push(module.ident.to_string());
        if module.content.is_some() {
            visit::visit_item_mod(self, module);
        } else {
            match parse(&self.file()) {
                Ok(file) => self.visit_file(&file),
                Err(error) => self.error = Some(error),
            }
        }
        self.module.pop();
    }

    fn visit_use_tree(&mut self, tree: &UseTree) {
        for (path, _) in flatten(tree, Vec::new()) {
            self.note(&path);
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.note(&path.segments.iter().map(|part| part.ident.to_string()).collect::<Vec<_>>());
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.visit_path(&call.path);
        self.scan(call.tokens.clone());
    }
}

fn assert_layered(name: &str, exception: Option<(&str, &str)>) -> Result<()> {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(name).join("src");
    let found = breaches(&src, exception)?;
    assert!(found.is_empty(), "{name}/src/lib.rs declares the layers, but:\n{}", found.join("\n"));
    Ok(())
}

#[test]
fn the_server_is_layered() -> Result<()> {
    assert_layered("server", Some(("state", "scripting")))
}

#[test]
fn storage_is_layered() -> Result<()> {
    assert_layered("storage", None)
}

#[test]
fn each_way_to_import_a_higher_layer_is_found() -> Result<()> {
    let src = tempfile::tempdir()?;
    let root = "mod high { use crate::low::A; } mod low; pub use high::{Thing as Alias};";
    fs::write(src.path().join("lib.rs"), root)?;
    fs::create_dir(src.path().join("low"))?;
    fs::write(src.path().join("low/mod.rs"), "mod inner;")?;
    for (code, is_breach) in [
        ("use crate::high::Thing;", true),
        ("use crate::{low::A, high::{self}};", true),
        ("use crate::Alias;", true),
        ("use super::super::high::*;", true),
        ("fn f(_: Vec<crate::high::Thing>) {}", true),
        ("fn f() { assert!(g(A { a: super::super::high::f() })); }", true),
        ("macro_rules! m { () => { $crate::Alias::new() } }", true),
        ("#[cfg(not(test))] use crate::high;", true),
        ("use super::high; use crate::low::A; use other::high;", false),
        ("/// [`crate::high`]\nconst A: &str = \"crate::high\";", false),
        ("#[cfg(test)] mod tests { use crate::high; }", false),
    ] {
        fs::write(src.path().join("low/inner.rs"), code)?;
        let expected: &[&str] = if is_breach { &["low::inner imports high"] } else { &[] };
        assert_eq!(breaches(src.path(), None)?, expected, "{code}");
        assert!(breaches(src.path(), Some(("low", "high")))?.is_empty(), "{code}");
    }
    Ok(())
}

#[test]
fn too_many_modules_are_found() -> Result<()> {
    let src = tempfile::tempdir()?;
    for (count, expected) in [(14, &[][..]), (15, &["15 top-level modules are more than 14"])] {
        let root: String = (0..count).map(|index| format!("mod m{index} {{}}")).collect();
        fs::write(src.path().join("lib.rs"), root)?;
        assert_eq!(breaches(src.path(), None)?, expected);
    }
    Ok(())
}
