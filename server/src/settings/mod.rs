//! The server's settings: read at start-up, shown by `CONFIG GET`, changed by `CONFIG SET` and
//! saved by `CONFIG REWRITE`.
//!
//! All four go through the same tables, so a setting has one spelling and one range everywhere.
//! `table` has those that this server uses, and `redis_only` has the rest of Redis's and Valkey's.

mod archive;
mod carry_over;
mod cluster;
mod command_line;
mod eviction;
mod file;
mod format;
pub mod keyspace_events;
pub mod logging;
mod machine;
mod output_limits;
mod primary;
mod redis_only;
mod rewrite;
mod save_points;
mod setting;
pub mod spelling;
mod table;
#[cfg(test)]
mod tests;
pub mod text_file;

use std::net::IpAddr;
use std::path::{Path, PathBuf};

pub use archive::Location;
pub use carry_over::{Fate, fate_of};
pub use command_line::{Invocation, USAGE, from_command_line};
pub use eviction::policy_name;
pub use file::Directive;
use format::{Format, Size};
pub use machine::MAXMEMORY_MIN;
pub use output_limits::{OutputLimit, OutputLimits};
pub use primary::{Primary, host_name};
pub use rewrite::{UserEdit, UserEdits};
pub use save_points::SavePoint;
use setting::{Access, Value};
pub use table::Settings;
use thermocline_proto::glob;
use thermocline_storage::Fsync;

/// A password must fit into the one small request that an unauthenticated client may send.
pub const PASSWORD_BYTES_MAX: usize = 2048;

/// The largest `lua-memory-limit`. Beyond it, Lua's own counters could overflow.
pub const LUA_MEMORY_LIMIT_MAX: usize = 1 << 30;

/// The longest value of a setting. The limit keeps clients from storing much data in settings, and
/// keeps a rewritten configuration file small enough to read back.
const VALUE_BYTES_MAX: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BindAddress {
    pub ip: IpAddr,
    /// The server starts even if the machine lacks this address.
    pub optional: bool,
}

/// Whether a TLS client must show a certificate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientCertificates {
    Ignored,
    Required,
    /// A certificate is not required, but one that is shown must be valid.
    Optional,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Supervision {
    None,
    Systemd,
    /// Use systemd if it has provided a socket for notifications.
    Auto,
}

/// Which of Redis's files a first start imports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ImportFrom {
    Newer,
    Dump,
    AppendOnly,
}

pub fn is_known(name: &[u8]) -> bool {
    setting::find(name).is_some()
}

/// Whether the setting called `name` holds a password, which no log may show.
pub fn is_secret(name: &[u8]) -> bool {
    setting::find(name).is_some_and(|(_, setting)| setting.is_secret)
}

/// Redis's reply to a `CONFIG SET` that it refuses.
pub fn refusal(name: &str, reason: &str) -> String {
    format!("ERR CONFIG SET failed (possibly related to argument '{name}') - {reason}")
}

impl Settings {
    /// The file that a setting names, if it names one. A relative path starts at `dir`, which is
    /// Redis's working directory.
    pub fn locate(&self, path: &Path) -> Option<PathBuf> {
        (!path.as_os_str().is_empty()).then(|| self.dir.join(path))
    }

    /// `client-query-buffer-limit`, or less if the machine's memory cannot hold that.
    #[inline]
    pub fn request_bytes_max(&self) -> usize {
        self.client_query_buffer_limit.min(machine::request_bytes_max(self.maxmemory))
    }

    /// Every line of the repeatable directive `name`, in order.
    pub fn statements(&self, name: &str) -> impl Iterator<Item = &Directive> {
        self.statements.iter().filter(move |statement| statement.is(name))
    }

    /// Warns of settings that have changed since `before`, but whose values have no effect.
    pub fn warn_of_unused(&self, before: &Settings) {
        if self.maxmemory != before.maxmemory && self.maxmemory == machine::maxmemory_max() {
            let maxmemory = self.maxmemory;
            tracing::warn!(maxmemory, "maxmemory is reduced to fit the cgroup's memory limit");
        }
        let mut names = Vec::new();
        for (&name, value) in &self.unused {
            let is_new = before.unused.get(name) != Some(value);
            let setting = setting::find(name.as_bytes()).filter(|_| is_new);
            let Some(Value::RedisOnly(row)) = setting.map(|it| it.1.value) else { continue };
            if let Some(why) = row.objection(value) {
                tracing::warn!("'{name} {value}' has no effect: {why}");
            }
            names.extend(row.has_no_effect().then_some(name));
        }
        if !names.is_empty() {
            tracing::info!("these settings tune Redis, and have no effect: {}", names.join(", "));
        }
    }

    /// The value that the user gave to a setting that only Redis uses, as Redis would print it.
    pub fn given(&self, name: &str) -> Option<&str> {
        self.unused.get(name).map(String::as_str)
    }

    /// The answer to `CONFIG GET`: each name or alias that a pattern matches, with its value. As in
    /// Redis, a name that is asked for outright comes back as it was typed.
    pub fn matching(&self, patterns: &[&[u8]]) -> Vec<(String, String)> {
        let mut found = Vec::new();
        for setting in setting::all() {
            for &name in setting.names {
                let spelling = patterns.iter().find_map(|pattern| {
                    if pattern.eq_ignore_ascii_case(name.as_bytes()) {
                        return Some(String::from_utf8_lossy(pattern).into_owned());
                    }
                    let matches = glob::matches_ignoring_case(pattern, name.as_bytes());
                    (matches && !setting.is_hidden).then(|| name.to_owned())
                });
                found.extend(spelling.map(|spelling| (spelling, setting.print(self))));
            }
        }
        found
    }

    /// The settings after a `CONFIG SET`, or Redis's error for the first pair that is refused.
    pub fn with_changes(&self, pairs: &[(&[u8], &[u8])]) -> Result<Settings, String> {
        // Redis checks every name before any value.
        let mut changes = Vec::new();
        for &(typed, value) in pairs {
            let typed_text = String::from_utf8_lossy(typed).replace(['\r', '\n'], " ");
            let (name, setting) = setting::find(typed).ok_or_else(|| {
                format!("ERR Unknown option or number of arguments for CONFIG SET - '{typed_text}'")
            })?;
            match setting.access {
                Access::Immutable => {
                    return Err(refusal(&typed_text, "can't set immutable config"));
                }
                Access::Protected => {
                    return Err(refusal(&typed_text, "can't set protected config"));
                }
                Access::Changeable if changes.iter().any(|&(seen, _, _)| seen == name) => {
                    return Err(refusal(&typed_text, "duplicate parameter"));
                }
                Access::Changeable if value.len() > VALUE_BYTES_MAX => {
                    return Err(refusal(&typed_text, "argument is too long"));
                }
                Access::Changeable => changes.push((name, setting, value)),
            }
        }

        let mut changed = self.clone();
        for (name, setting, value) in changes {
            setting.parse(&mut changed, value).map_err(|reason| refusal(name, &reason))?;
            // A `maxmemory` above the cgroup's limit is lowered when it comes from a file, so that
            // the server still starts in a smaller container. `CONFIG SET` refuses it instead,
            // since its client can be told.
            if name == "maxmemory"
                && Size(0..=i64::MAX).parse(value).is_ok_and(|asked: u64| asked > changed.maxmemory)
            {
                let reason = format!("the cgroup's memory limit allows {}", changed.maxmemory);
                return Err(refusal(name, &reason));
            }
        }
        Ok(changed)
    }
}
