//! `rename-command`. A new name serves as a password, so no message repeats it.

use std::collections::HashMap;
use std::hash::BuildHasher;

use anyhow::{Result, bail, ensure};

use super::Name;
use crate::settings::Directive;

/// The commands that hardened configuration files often disable. Renaming one that this server lacks
/// does nothing. Any other unknown name is refused, since a typing error would leave a command exposed.
const OPERATORS_COMMANDS: &str = "ACL ASKING BGREWRITEAOF BGSAVE CLUSTER FAILOVER LASTSAVE MIGRATE \
    MODULE MONITOR PFDEBUG PFSELFTEST PSYNC REPLCONF REPLICAOF RESTORE RESTORE-ASKING ROLE SAVE \
    SLAVEOF SYNC WAIT WAITAOF";

/// Applies one `rename-command` line.
pub(super) fn apply<T>(
    table: &mut HashMap<&'static Name, T, impl BuildHasher>,
    Directive { origin, values, .. }: &Directive,
) -> Result<()> {
    let [old, new] = values.as_slice() else {
        bail!("{origin}: rename-command needs a command and its new name, or \"\" to disable it");
    };
    match table.remove(Name::of(old)) {
        Some(_) if new.is_empty() => {}
        Some(entry) => ensure!(
            table.insert(Name::of(new.to_vec().leak()), entry).is_none(),
            "{origin}: rename-command: another command has that new name"
        ),
        None => ensure!(
            OPERATORS_COMMANDS.split(' ').any(|name| name.as_bytes().eq_ignore_ascii_case(old)),
            "{origin}: rename-command: there is no such command"
        ),
    }
    Ok(())
}
