//! One named setting, whether this server uses it or only Redis does.

use super::redis_only::{self, RedisOnly};
use super::{Settings, table};

/// What `CONFIG SET` may do with a setting.
#[derive(Clone, Copy)]
pub(super) enum Access {
    Changeable,
    Immutable,
    /// Immutable, because changing it would let a client choose where files go. `CONFIG SET`
    /// refuses it with a different message.
    Protected,
}

#[derive(Clone, Copy)]
pub(super) struct Setting {
    /// The name, then its aliases.
    pub names: &'static [&'static str],
    pub access: Access,
    /// Whether the value is a list of words.
    pub is_list: bool,
    /// Whether the value must be kept out of messages.
    pub is_secret: bool,
    /// Whether `CONFIG GET` shows it only when asked by name.
    pub is_hidden: bool,
    pub value: Value,
}

#[derive(Clone, Copy)]
pub(super) enum Value {
    /// A field of [`Settings`].
    Field {
        parse: fn(&mut Settings, &[u8]) -> Result<(), String>,
        print: fn(&Settings) -> String,
    },
    RedisOnly(RedisOnly),
}

pub(super) fn all() -> impl Iterator<Item = &'static Setting> {
    table::SETTINGS.iter().chain(redis_only::all())
}

/// The setting with this name or alias in any letter case, and the table's spelling of that name.
pub(super) fn find(name: &[u8]) -> Option<(&'static str, &'static Setting)> {
    all().find_map(|setting| {
        let known = setting.names.iter().find(|known| name.eq_ignore_ascii_case(known.as_bytes()));
        Some((*known?, setting))
    })
}

impl Setting {
    pub fn name(&self) -> &'static str {
        self.names[0]
    }

    /// Stores a value, or says what is wrong with it.
    pub fn parse(&self, settings: &mut Settings, text: &[u8]) -> Result<(), String> {
        match self.value {
            Value::Field { parse, .. } => parse(settings, text),
            Value::RedisOnly(row) => {
                settings.unused.insert(self.name(), row.parse(text)?);
                Ok(())
            }
        }
    }

    pub fn print(&self, settings: &Settings) -> String {
        match self.value {
            Value::Field { print, .. } => print(settings),
            Value::RedisOnly(row) => row.print(settings.unused.get(self.name())),
        }
    }
}
