//! `rename-command`. A new name serves as a password, so no message repeats it.

use std::collections::HashMap;
use std::hash::BuildHasher;

use anyhow::{Result, bail, ensure};

use crate::settings::Directive;

/// Hardened files disable these. Where this server lacks one there is nothing to do, whereas any
/// other unknown name is a typing error that would leave a command exposed.
const OPERATORS_COMMANDS: &str = "ACL ASKING BGREWRITEAOF BGSAVE CLUSTER FAILOVER LASTSAVE MIGRATE \
    MODULE MONITOR PFDEBUG PFSELFTEST PSYNC REPLCONF REPLICAOF RESTORE RESTORE-ASKING ROLE SAVE \
    SLAVEOF SYNC WAIT WAITAOF";

/// The keys of `table` are names in upper case.
pub(super) fn apply<T>(
    table: &mut HashMap<Box<[u8]>, T, impl BuildHasher>,
    Directive { origin, values, .. }: &Directive,
) -> Result<()> {
    let [old, new] = values.as_slice() else {
        bail!("{origin}: rename-command needs a command and its new name, or \"\" to disable it");
    };
    let (old, new) = (old.to_ascii_uppercase(), new.to_ascii_uppercase());
    match table.remove(&*old) {
        Some(_) if new.is_empty() => {}
        Some(entry) => ensure!(
            table.insert(new.into(), entry).is_none(),
            "{origin}: rename-command: another command has that new name"
        ),
        None => ensure!(
            OPERATORS_COMMANDS.split(' ').any(|name| name.as_bytes() == old),
            "{origin}: rename-command: there is no such command"
        ),
    }
    Ok(())
}
