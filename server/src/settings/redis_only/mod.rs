//! What becomes of the settings that only Redis or Valkey uses, so that their files work as they are.

mod table;
mod valkey;

use thermocline_proto::number::parse_i64;

use super::format::{Format, Integer, PASSWORD, SeveralOf, Size, TEXT, YesNo, pick};
use super::setting::{Access, Setting, Value};

const INT: i64 = i32::MAX as i64;
const LONG: i64 = i64::MAX;

pub(super) fn all() -> impl Iterator<Item = &'static Setting> {
    table::SETTINGS.iter().chain(valkey::SETTINGS)
}

#[derive(Clone, Copy)]
pub(super) struct RedisOnly {
    /// What `CONFIG GET` says until a value is remembered.
    default: &'static str,
    kind: Kind,
    handling: Handling,
}

#[derive(Clone, Copy)]
enum Handling {
    /// Any value is accepted, and `CONFIG GET` gives it back.
    Remembered,
    /// Any value is accepted, but `CONFIG GET` keeps reporting what the server really does. The
    /// text says why other values have no effect.
    Overruled(&'static str),
    /// Only the listed values are accepted, since only they describe what the server does. The text
    /// says why others are refused.
    Required(&'static [&'static str], &'static str),
}

/// The values that Redis accepts.
#[derive(Clone, Copy)]
enum Kind {
    Flag,
    Number(i64, i64),
    Bytes(i64, i64),
    OneOf(&'static [&'static str]),
    Several(&'static [&'static str]),
    Text,
    Password,
    Custom(fn(&[u8]) -> Result<String, String>),
}

type Names = &'static [&'static str];

const fn row(names: Names, default: &'static str, kind: Kind, handling: Handling) -> Setting {
    Setting {
        names,
        access: Access::Changeable,
        is_list: matches!(kind, Kind::Several(_) | Kind::Custom(_))
            || matches!((kind, handling), (Kind::Text, Handling::Required(..))),
        is_secret: matches!(kind, Kind::Password),
        is_hidden: false,
        value: Value::RedisOnly(RedisOnly { default, kind, handling }),
    }
}

const fn unused(names: Names, default: &'static str, kind: Kind) -> Setting {
    row(names, default, kind, Handling::Remembered)
}

const fn overruled(names: Names, truth: &'static str, kind: Kind, why: &'static str) -> Setting {
    row(names, truth, kind, Handling::Overruled(why))
}

const fn required(names: Names, values: Names, kind: Kind, why: &'static str) -> Setting {
    row(names, values[0], kind, Handling::Required(values, why))
}

impl Setting {
    const fn immutable(self) -> Self {
        Self { access: Access::Immutable, ..self }
    }

    const fn hidden(self) -> Self {
        Self { is_hidden: true, ..self }
    }
}

impl RedisOnly {
    /// The value as Redis would print it.
    pub fn parse(&self, text: &[u8]) -> Result<String, String> {
        let value = self.kind.parse(text)?;
        match self.handling {
            Handling::Required(values, why) if pick(values, value.as_bytes()).is_err() => {
                Err(format!("{why}, so the setting must be left out or be '{}'", self.default))
            }
            _ => Ok(value),
        }
    }

    pub fn print(&self, given: Option<&String>) -> String {
        match (self.handling, given) {
            (Handling::Remembered, Some(value)) => value.clone(),
            _ => self.default.to_owned(),
        }
    }

    pub fn has_no_effect(&self) -> bool {
        matches!(self.handling, Handling::Remembered)
    }

    pub fn is_default(&self, value: &str) -> bool {
        value == self.default
    }

    /// Why `value` is not what the server does.
    pub fn objection(&self, value: &str) -> Option<&'static str> {
        match self.handling {
            Handling::Overruled(why) if value != self.default => Some(why),
            _ => None,
        }
    }
}

impl Kind {
    fn parse(self, text: &[u8]) -> Result<String, String> {
        match self {
            Self::Flag => YesNo.parse(text).map(|flag| YesNo.print(&flag)),
            Self::Number(min, max) => Integer(min..=max).parse(text).map(|n: i64| n.to_string()),
            Self::Bytes(min, max) => Size(min..=max).parse(text).map(|n: i64| n.to_string()),
            Self::OneOf(choices) => pick(choices, text).map(str::to_owned),
            Self::Several(choices) => SeveralOf(choices).parse(text).map(|words| words.join(" ")),
            Self::Text => TEXT.parse(text),
            Self::Password => PASSWORD.parse(text),
            Self::Custom(parse) => parse(text),
        }
    }
}

fn numbers(text: &[u8]) -> Option<Vec<i64>> {
    text.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty()).map(parse_i64).collect()
}

fn words(text: &[u8]) -> Result<String, String> {
    TEXT.parse(text)
}

fn size_or_unlimited(text: &[u8]) -> Result<String, String> {
    if text == b"-1" { Ok("-1".to_owned()) } else { Kind::Bytes(0, LONG).parse(text) }
}

fn oom_scores(text: &[u8]) -> Result<String, String> {
    match numbers(text).as_deref() {
        Some([a @ -2000..=2000, b @ -2000..=2000, c @ -2000..=2000]) => Ok(format!("{a} {b} {c}")),
        _ if text.split(|byte| *byte == b' ').count() != 3 => {
            Err("wrong number of arguments".into())
        }
        _ => Err("Invalid oom-score-adj-values, elements must be between -2000 and 2000.".into()),
    }
}

fn size_or_percentage(text: &[u8]) -> Result<String, String> {
    match text.strip_suffix(b"%").and_then(parse_i64) {
        Some(percentage @ 0..=100) => Ok(format!("{percentage}%")),
        Some(101..) => Err("percentage argument must be less or equal to 100".to_owned()),
        _ => (Kind::Bytes(0, i64::MAX).parse(text))
            .map_err(|_| "argument must be a memory or percent value".to_owned()),
    }
}
