//! Which commands a selector allows. Rules use the declared names, whatever `rename-command` says.

use thermocline_proto::request::Request;

use super::foreign;
use super::user::Mistake;
use crate::state::command::{self, Categories, Command, Flags};

/// The most command rules that a selector may have. There is a limit because each new rule is
/// compared with all others. Only first-argument rules, such as `+select|0`, can reach it.
const RULES_MAX: usize = 2048;

pub fn commands_in(category: Categories) -> Vec<&'static str> {
    let members = command::all().iter().filter(|command| command.categories().contains(category));
    let mut names: Vec<_> = members.map(|command| command.name).collect();
    names.sort_unstable();
    names
}

fn known_names() -> impl Iterator<Item = &'static str> {
    command::all()
        .iter()
        .map(|command| command.name)
        .chain(foreign::COMMANDS.split_ascii_whitespace())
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
    /// The rules applied on top of `starts_with_all`, in order. They are kept only for display.
    rules: Vec<(String, bool)>,
    /// Whether each command is allowed, by [`Command::index`].
    allowed: Box<[bool]>,
    /// Denied commands that are allowed with a certain first argument, as by `+select|0`.
    first_arguments: Vec<(usize, String)>,
}

impl Commands {
    pub fn new(allows_all: bool) -> Self {
        Self {
            starts_with_all: allows_all,
            rules: Vec::new(),
            allowed: vec![allows_all; command::all().len()].into(),
            first_arguments: Vec::new(),
        }
    }

    pub fn allows_all(&self) -> bool {
        !self.allowed.contains(&false)
    }

    pub fn allows(&self, command: &Command, request: Request<'_>) -> bool {
        debug_assert!(!command.flags.contains(Flags::PRIMARY_ONLY), "a primary is never checked");
        let number = usize::from(command.index);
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
                self.set(allows, |command| command.categories().contains(category));
            }
            None if is_known(&rule) => self.set(allows, |command| covers(&rule, command.name)),
            None if allows => self.allow_first_argument(&rule)?,
            None => return Err(Mistake::UnknownName),
        }
        self.rules.retain(|(earlier, _)| !covers(&rule, earlier));
        self.rules.push((rule, allows));
        Ok(())
    }

    fn set(&mut self, allows: bool, is_meant: impl Fn(&Command) -> bool) {
        for (number, command) in command::all().iter().enumerate() {
            if is_meant(command) {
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
        if !foreign::WITHOUT_SUBCOMMANDS.contains(&command)
            && known_names().any(|name| is_subcommand(name, command))
        {
            return Err(Mistake::UnknownName);
        }
        if self.rules.len() >= RULES_MAX {
            return Err(Mistake::TooManyRules);
        }
        let number = command::all().iter().position(|known| known.name == command);
        let allowed = number.map(|number| (number, word.to_owned()));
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
