//! Which commands a selector allows.

use std::sync::LazyLock;

use foldhash::HashMap;
use thermocline_proto::request::Request;

use super::foreign;
use super::user::Mistake;
use crate::state::command::{self, Categories, Command};

/// Each command's number and categories, by its declared name, which `rename-command` leaves alone.
static CATALOG: LazyLock<HashMap<&'static str, (usize, Categories)>> = LazyLock::new(|| {
    let commands = command::all().iter().enumerate();
    commands.map(|(number, command)| (command.name, (number, command.categories()))).collect()
});

/// Each new rule is compared with the others. Only rules such as `+select|0` can be this many.
const RULES_MAX: usize = 2048;

pub fn commands_in(category: Categories) -> Vec<&'static str> {
    let members = CATALOG.iter().filter(|(_, (_, categories))| categories.contains(category));
    let mut names: Vec<_> = members.map(|(name, _)| *name).collect();
    names.sort_unstable();
    names
}

fn known_names() -> impl Iterator<Item = &'static str> {
    CATALOG.keys().copied().chain(foreign::COMMANDS.split_ascii_whitespace())
}

fn is_subcommand(name: &str, container: &str) -> bool {
    name.strip_prefix(container).is_some_and(|rest| rest.starts_with('|'))
}

fn covers(rule: &str, name: &str) -> bool {
    name == rule || is_subcommand(name, rule)
}

fn is_known(rule: &str) -> bool {
    known_names().any(|name| covers(rule, name))
}

#[derive(Clone)]
pub struct Commands {
    starts_with_all: bool,
    /// What was allowed or denied since, in order. It is kept only to be shown.
    rules: Vec<(String, bool)>,
    /// By the catalog's numbers.
    allowed: Box<[bool]>,
    /// Denied commands that are allowed with a certain first argument, as by `+select|0`.
    first_arguments: Vec<(usize, String)>,
}

impl Commands {
    pub fn new(allows_all: bool) -> Self {
        Self {
            starts_with_all: allows_all,
            rules: Vec::new(),
            allowed: vec![allows_all; CATALOG.len()].into(),
            first_arguments: Vec::new(),
        }
    }

    pub fn allows_all(&self) -> bool {
        !self.allowed.contains(&false)
    }

    pub fn allows(&self, command: &Command, request: Request<'_>) -> bool {
        let Some(&(number, _)) = CATALOG.get(command.name) else { return false };
        let is_first = |word: &str| {
            request.get(1).is_some_and(|first| first.eq_ignore_ascii_case(word.as_bytes()))
        };
        self.allowed[number]
            || self.first_arguments.iter().any(|(of, word)| *of == number && is_first(word))
    }

    /// `rule` is what follows the `+` or `-`.
    pub fn apply(&mut self, rule: &[u8], allows: bool) -> Result<(), Mistake> {
        let rule = str::from_utf8(rule).map_err(|_| Mistake::UnknownName)?.to_ascii_lowercase();
        match rule.strip_prefix('@') {
            Some("all") => {
                *self = Self::new(allows);
                return Ok(());
            }
            Some(name) if foreign::CATEGORIES.contains(&name) => {}
            Some(name) => {
                let category = Categories::named(name.as_bytes()).ok_or(Mistake::UnknownName)?;
                self.set(allows, |_, categories| categories.contains(category));
            }
            None if is_known(&rule) => self.set(allows, |name, _| covers(&rule, name)),
            None if allows => self.allow_first_argument(&rule)?,
            None => return Err(Mistake::UnknownName),
        }
        self.rules.retain(|(earlier, _)| !covers(&rule, earlier));
        self.rules.push((rule, allows));
        Ok(())
    }

    fn set(&mut self, allows: bool, is_meant: impl Fn(&str, Categories) -> bool) {
        for (name, &(number, categories)) in CATALOG.iter() {
            if is_meant(name, categories) {
                self.allowed[number] = allows;
                self.first_arguments.retain(|(of, _)| *of != number);
            }
        }
    }

    fn allow_first_argument(&mut self, rule: &str) -> Result<(), Mistake> {
        let parts = rule.rsplit_once('|').filter(|(command, _)| is_known(command));
        let (command, word) = parts.ok_or(Mistake::UnknownName)?;
        if command.contains('|') {
            return Err(Mistake::ArgumentOfSubcommand);
        }
        if word.is_empty() || !word.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(Mistake::Syntax);
        }
        // To Redis, DEBUG is one command with many first arguments.
        if command != "debug" && known_names().any(|name| is_subcommand(name, command)) {
            return Err(Mistake::UnknownName);
        }
        if self.rules.len() >= RULES_MAX {
            return Err(Mistake::TooManyRules);
        }
        let allowed = CATALOG.get(command).map(|(number, _)| (*number, word.to_owned()));
        self.first_arguments.retain(|earlier| Some(earlier) != allowed.as_ref());
        self.first_arguments.extend(allowed);
        Ok(())
    }

    pub fn rules(&self) -> Vec<Vec<u8>> {
        let later = self.rules.iter().map(|(rule, allows)| (rule.as_str(), *allows));
        let spell = |(rule, allows)| format!("{}{rule}", if allows { '+' } else { '-' }).into();
        [("@all", self.starts_with_all)].into_iter().chain(later).map(spell).collect()
    }
}
