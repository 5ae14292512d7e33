//! The docs name only files, headings, modules and functions that exist.

use std::collections::HashSet;
use std::fs;
use std::io::Result;
use std::path::{Path, PathBuf};

const FOLDERS: [&str; 7] =
    ["server/", "storage/", "proto/", "tests/", "config/", "scripts/", ".ci/"];

fn root() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
}

/// Each file under `folder` with `extension`, and its text.
fn files(folder: &Path, extension: &str) -> Result<Vec<(PathBuf, String)>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            found.extend(files(&path, extension)?);
        } else if path.extension().is_some_and(|own| own == extension) {
            let text = fs::read_to_string(&path)?;
            found.push((path, text));
        }
    }
    Ok(found)
}

/// Each page, with its text but without its blocks of code.
fn pages() -> Result<Vec<(PathBuf, String)>> {
    let mut pages = files(&root().join("docs"), "md")?;
    for name in ["README.md", "CHANGELOG.md", "tests/README.md"] {
        pages.push((root().join(name), fs::read_to_string(root().join(name))?));
    }
    for (_, text) in &mut pages {
        *text = text.split("```").step_by(2).collect();
    }
    Ok(pages)
}

fn code_spans(text: &str) -> impl Iterator<Item = &str> {
    text.split('`').skip(1).step_by(2)
}

/// The anchor that GitHub gives a heading.
fn anchor(heading: &str) -> String {
    let title = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    title.chars().filter(|char| char.is_alphanumeric() || "-_".contains(*char)).collect()
}

#[test]
fn links_lead_to_files_and_headings() -> Result<()> {
    let mut broken = Vec::new();
    for (page, text) in pages()? {
        let links = text.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, wanted) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let mut is_found = target.exists();
            if is_found && !wanted.is_empty() {
                let text = fs::read_to_string(target)?;
                is_found = text.lines().any(|line| line.starts_with('#') && anchor(line) == wanted);
            }
            if !is_found {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
    Ok(())
}

#[test]
fn paths_and_qualified_names_exist() -> Result<()> {
    let mut source = String::new();
    for folder in ["server/src", "storage/src", "proto/src"] {
        source.extend(files(&root().join(folder), "rs")?.into_iter().map(|(_, text)| text));
    }
    let is_word = |char: char| char.is_ascii_alphanumeric() || char == '_';
    let words: HashSet<_> = source.split(|char| !is_word(char)).collect();
    let mut missing = Vec::new();
    for (page, text) in pages()? {
        // The tests' own page names their modules, which are not in `source`.
        let names_product = !page.ends_with("tests/README.md");
        for span in code_spans(&text) {
            let is_found = if FOLDERS.iter().any(|folder| span.starts_with(folder)) {
                root().join(span).exists()
            } else if let Some((owner, item)) = span.split_once("::")
                && names_product
                && !owner.is_empty()
            {
                words.contains(owner) && words.contains(item)
            } else {
                true
            };
            if !is_found {
                missing.push(format!("{}: {span}", page.display()));
            }
        }
    }
    assert!(missing.is_empty(), "{missing:#?}");
    Ok(())
}

#[test]
fn the_picture_of_the_layers_is_that_of_each_crate() -> Result<()> {
    let page = fs::read_to_string(root().join("docs/architecture.md"))?;
    for folder in ["server/src/", "storage/src/"] {
        let lines = page.lines().skip_while(|line| *line != folder).skip(1);
        let drawn: Vec<_> = lines.map_while(|line| line.split_whitespace().next()).collect();
        let library = fs::read_to_string(root().join(folder).join("lib.rs"))?;
        let library = library.replace("#[cfg(test)]\n", "#[cfg(test)] ").replace("\npub ", "\n");
        let modules =
            library.lines().filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';'));
        assert_eq!(drawn, Vec::from_iter(modules), "{folder}");
    }
    Ok(())
}
