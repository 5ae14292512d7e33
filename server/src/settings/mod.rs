//! The server's settings: read at start-up, shown by `CONFIG GET` and changed by `CONFIG SET`.
//!
//! All three go through one table, so a setting has one spelling and one range everywhere.

mod format;
mod machine;
mod startup;
mod table;
#[cfg(test)]
mod tests;

use std::net::IpAddr;

use thermocline_proto::glob;
use thermocline_storage::Fsync;

pub use startup::{Invocation, USAGE, from_command_line};
use table::Access;
pub use table::Settings;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BindAddress {
    pub ip: IpAddr,
    /// The server starts even if the machine lacks this address.
    pub optional: bool,
}

impl Settings {
    /// The answer to `CONFIG GET`: every name or alias that a pattern matches, with its value.
    pub fn matching(&self, patterns: &[&[u8]]) -> Vec<(&'static str, String)> {
        let is_wanted = |name: &str| {
            patterns.iter().any(|pattern| glob::matches_ignoring_case(pattern, name.as_bytes()))
        };
        table::SETTINGS
            .iter()
            .flat_map(|setting| setting.names.iter().map(move |&name| (name, setting)))
            .filter(|(name, _)| is_wanted(name))
            .map(|(name, setting)| (name, (setting.print)(self)))
            .collect()
    }

    /// The settings after a `CONFIG SET`, or Redis's error for the first pair that is refused.
    pub fn with_changes(&self, pairs: &[(&[u8], &[u8])]) -> Result<Settings, String> {
        let failed = |name: &str, reason: &str| {
            format!("ERR CONFIG SET failed (possibly related to argument '{name}') - {reason}")
        };

        // Redis checks every name before any value.
        let mut changes = Vec::new();
        for &(typed, value) in pairs {
            let typed_text = String::from_utf8_lossy(typed).replace(['\r', '\n'], " ");
            let (name, setting) = table::find(typed).ok_or_else(|| {
                format!("ERR Unknown option or number of arguments for CONFIG SET - '{typed_text}'")
            })?;
            match setting.access {
                Access::Immutable => return Err(failed(&typed_text, "can't set immutable config")),
                Access::Protected => return Err(failed(&typed_text, "can't set protected config")),
                Access::Changeable if changes.iter().any(|&(seen, _, _)| seen == name) => {
                    return Err(failed(&typed_text, "duplicate parameter"));
                }
                Access::Changeable => changes.push((name, setting, value)),
            }
        }

        let mut changed = self.clone();
        for (name, setting, value) in changes {
            (setting.parse)(&mut changed, value).map_err(|reason| failed(name, &reason))?;
        }
        Ok(changed)
    }
}
