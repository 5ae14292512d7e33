//! The `#!` line of a script or a library.

use thermocline_proto::words;

use crate::state::command::{Error, Outcome};

/// The flags that a script can declare.
const FLAG_NAMES: [&str; 5] =
    ["no-writes", "allow-oom", "allow-stale", "no-cluster", "allow-cross-slot-keys"];

/// A bit for each of [`FLAG_NAMES`].
#[derive(Clone, Copy, Default)]
pub struct ScriptFlags(u8);

impl ScriptFlags {
    const NO_WRITES: u8 = 1 << 0;
    const ALLOW_OOM: u8 = 1 << 1;
    const ALLOW_STALE: u8 = 1 << 2;
    const NO_CLUSTER: u8 = 1 << 3;
    const ALLOW_CROSS_SLOT_KEYS: u8 = 1 << 4;

    /// Adds the flag whose name satisfies `is_wanted`. Returns `None` if there is no such flag.
    pub fn with(self, is_wanted: impl Fn(&[u8]) -> bool) -> Option<Self> {
        let bit = FLAG_NAMES.iter().position(|name| is_wanted(name.as_bytes()))?;
        Some(Self(self.0 | 1 << bit))
    }

    pub fn forbids_writes(self) -> bool {
        self.0 & Self::NO_WRITES != 0
    }

    pub fn allows_full_disk(self) -> bool {
        self.0 & (Self::NO_WRITES | Self::ALLOW_OOM) != 0
    }

    pub fn allows_stale(self) -> bool {
        self.0 & Self::ALLOW_STALE != 0
    }

    pub fn forbids_cluster(self) -> bool {
        self.0 & Self::NO_CLUSTER != 0
    }

    pub fn allows_cross_slot_keys(self) -> bool {
        self.0 & Self::ALLOW_CROSS_SLOT_KEYS != 0
    }

    pub fn names(self) -> impl Iterator<Item = &'static str> + Clone {
        (0..).zip(FLAG_NAMES).filter(move |(bit, _)| self.0 >> bit & 1 != 0).map(|(_, name)| name)
    }
}

/// Splits a source into its header and its code. The code keeps the header's line break, so that
/// line numbers stay right.
fn split(source: &[u8]) -> Option<(&[u8], &[u8])> {
    let end = memchr::memchr2(b'\n', 0, source).filter(|end| source[*end] == b'\n')?;
    Some(source.split_at(end))
}

/// A script's flags, if it has a header, and its code.
pub fn of_script(source: &[u8]) -> Outcome<(Option<ScriptFlags>, &[u8])> {
    if !source.starts_with(b"#!") {
        return Ok((None, source));
    }
    let (line, code) = split(source).ok_or("ERR Invalid script shebang")?;
    let words = words::split(line).unwrap_or_default();
    let (engine, options) = words.split_first().ok_or("ERR Invalid engine in script shebang")?;
    if engine != b"#!lua" {
        return Err(Error::quoting("ERR Unexpected engine in script shebang: ", engine, ""));
    }
    let mut flags = ScriptFlags::default();
    for option in options {
        let names = option.strip_prefix(b"flags=");
        let names =
            names.ok_or_else(|| Error::quoting("ERR Unknown lua shebang option: ", option, ""))?;
        for name in names.split(|byte| *byte == b',').filter(|_| !names.is_empty()) {
            let unknown = || Error::quoting("ERR Unexpected flag in script shebang: ", name, "");
            flags = flags.with(|known| known == name).ok_or_else(unknown)?;
        }
    }
    Ok((Some(flags), code))
}

pub const BAD_NAME: &str = "ERR Library names can only contain letters, numbers, or \
    underscores(_) and must be at least one character long";

pub fn is_valid_name(name: &[u8]) -> bool {
    !name.is_empty() && name.iter().all(|byte| byte.is_ascii_alphanumeric() || *byte == b'_')
}

/// A library's name and its code.
pub fn of_library(source: &[u8]) -> Outcome<(Vec<u8>, &[u8])> {
    const INVALID: &str = "ERR Invalid library metadata";
    if !source.starts_with(b"#!") {
        return Err("ERR Missing library metadata".into());
    }
    let (line, code) = split(source).ok_or(INVALID)?;
    let words = words::split(line).unwrap_or_default();
    let (engine, options) = words.split_first().ok_or(INVALID)?;
    let mut name = None;
    for option in options {
        let value =
            option.split_at_checked(5).filter(|(key, _)| key.eq_ignore_ascii_case(b"name="));
        let (_, value) = value
            .ok_or_else(|| Error::quoting("ERR Invalid metadata value given: ", option, ""))?;
        if name.replace(value).is_some() {
            return Err("ERR Invalid metadata value, name argument was given multiple times".into());
        }
    }
    let name = name.ok_or("ERR Library name was not given")?;
    if !is_valid_name(name) {
        return Err(BAD_NAME.into());
    }
    if !engine.eq_ignore_ascii_case(b"#!lua") {
        return Err(Error::quoting("ERR Engine '", &engine[2..], "' not found"));
    }
    Ok((name.to_vec(), code))
}
