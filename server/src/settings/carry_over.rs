//! What would become of a running Redis's settings on this server.

use super::Settings;
use super::setting::{self, Value};

const MAXMEMORY: &str = "it bounds the whole process, and neither evicts keys nor refuses writes";
const POLICY: &str = "keys are evicted only at maxdisk, or when the volume is full";

#[derive(Debug, PartialEq, Eq)]
pub enum Fate {
    /// It is used, or it is at a default that makes no difference.
    Kept,
    /// It is accepted, and has no effect.
    Unused,
    /// It is accepted, but the server does otherwise, as this says.
    Differs(&'static str),
    /// The server would not start, for this reason.
    Refused(String),
    Unknown,
}

/// Judges a setting as `CONFIG GET` gives it. Also returns its main name here, if it has aliases.
pub fn fate_of<'n>(name: &'n [u8], value: &[u8]) -> (&'n [u8], Fate) {
    let Some((_, setting)) = setting::find(name) else { return (name, Fate::Unknown) };
    let mut settings = Settings::default();
    let fate = match (setting.parse(&mut settings, value), setting.value) {
        // These two would be judged against this machine, which need not be the server's.
        _ if name == b"dir" || name == b"maxmemory" && value == b"0" => Fate::Kept,
        _ if name == b"maxmemory" => Fate::Differs(MAXMEMORY),
        (Ok(()), _) if settings.maxmemory_policy.is_some() => Fate::Differs(POLICY),
        (Err(reason), _) => Fate::Refused(reason),
        (Ok(()), Value::Field { .. }) => Fate::Kept,
        (Ok(()), Value::RedisOnly(row)) => {
            let value = settings.given(setting.name()).unwrap_or_default();
            match row.objection(value) {
                Some(reason) => Fate::Differs(reason),
                None if row.has_no_effect() && !row.is_default(value) => Fate::Unused,
                None => Fate::Kept,
            }
        }
    };
    (setting.name().as_bytes(), fate)
}
