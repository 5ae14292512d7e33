//! `BACKUP`.

use std::fs;
use std::path::Path;

use anyhow::{Context as _, bail};
use parking_lot::Mutex;
use thermocline_storage::{DATA_FOLDER, sync_directory};

use crate::commands::prelude::*;
use crate::state::clients::Client;
use crate::state::server::Server;
use crate::sys::memory;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::unlocked("backup", -1, backup)
        .doc("[name] [FORCE]", "Makes a consistent copy of the data under `backup-dir`, and returns its path.", "O(files), or O(data) on another volume"),
];

const NAME_LEN_MAX: usize = 128;

/// The subcommands of Redis's own `BACKUP`. They are refused as names, so that a tool written for
/// Redis does not make a backup called `STATUS`.
const RESERVED: [&str; 7] = ["ABORT", "CLEANUP", "HELP", "LIST", "SEAL", "START", "STATUS"];

const HELP: [&str; 6] = [
    "BACKUP [<name>] [FORCE]",
    "    Makes a consistent copy of the data under backup-dir, and returns its path.",
    "    The name is the Unix time in milliseconds unless one is given.",
    "    FORCE makes it even if it could fill the data's volume.",
    "BACKUP HELP",
    "    Prints this text.",
];

/// The folder that holds a backup until it is complete. No backup's name can start with a dot.
const DRAFT: &str = ".unfinished";

/// Lets one backup run at a time, since all use the same [`DRAFT`] folder.
static RUNNING: Mutex<()> = Mutex::new(());

fn backup(server: &Server, _: &mut Client, args: Args<'_>, out: &mut Output) -> Outcome {
    let mut words: Vec<_> = args.collect();
    if words.len() == 1 && words[0].eq_ignore_ascii_case(b"HELP") {
        out.array(HELP.len() as u64);
        for line in HELP {
            out.status(line);
        }
        return Ok(());
    }
    let is_forced = words.pop_if(|word| word.eq_ignore_ascii_case(b"FORCE")).is_some();
    let name = match words.first() {
        Some(name) => checked_name(name)?,
        None => thermocline_storage::clock().to_string(),
    };
    if words.len() > 1 {
        return Err(Error::SYNTAX);
    }
    let _running = RUNNING.try_lock().ok_or("ERR Another backup is in progress")?;
    let settings = server.settings();
    let folder = settings.dir.join(&settings.backup_dir);
    let (draft, path) = (folder.join(DRAFT), folder.join(&name));
    if path.symlink_metadata().is_ok() {
        return Err(format!("ERR A backup named '{name}' exists already").into());
    }
    if let Err(error) = write(server, &folder, &draft, &path, is_forced) {
        let _ = fs::remove_dir_all(&draft);
        tracing::error!("the backup has failed: {error:#}");
        return Err(format!("ERR The backup has failed: {error:#}").into());
    }
    tracing::info!(path = &*path.to_string_lossy(), "a backup is complete");
    if let Some(bytes) = server.store.backup_shortfall() {
        tracing::warn!(bytes, "backups will fill the disk as it is compacted: move them away soon");
    }
    out.bulk(path.as_os_str().as_encoded_bytes());
    Ok(())
}

/// Checks that `name` is a plain file name, so that a client cannot write outside the backup folder.
fn checked_name(name: &[u8]) -> Outcome<String> {
    if let Some(word) = RESERVED.iter().find(|word| name.eq_ignore_ascii_case(word.as_bytes())) {
        let reason = "is a subcommand of Redis's BACKUP, and cannot name a backup here";
        return Err(format!("ERR {word} {reason}. Try BACKUP HELP.").into());
    }
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_.:".contains(byte);
    let starts_well = name.first().is_some_and(u8::is_ascii_alphanumeric);
    if !starts_well || name.len() > NAME_LEN_MAX || !name.iter().all(is_plain) {
        let rule = "start with a letter or a digit, and go on with those or - _ . :";
        return Err(format!("ERR A backup's name must {rule} (at most {NAME_LEN_MAX})").into());
    }
    Ok(String::from_utf8_lossy(name).into_owned())
}

fn write(
    server: &Server,
    folder: &Path,
    draft: &Path,
    path: &Path,
    is_forced: bool,
) -> anyhow::Result<()> {
    // A crash may have left an unfinished backup.
    if draft.exists() {
        fs::remove_dir_all(draft).with_context(|| draft.display().to_string())?;
    }
    fs::create_dir_all(draft).with_context(|| draft.display().to_string())?;
    if !is_forced && let Some(bytes) = server.store.new_backup_shortfall(draft)? {
        bail!(
            "it could fill the data's volume, which lacks {} for it. Remove older backups, set \
             backup-dir to another volume, or add FORCE and move the backup away at once",
            memory::for_people(bytes as usize)
        );
    }
    server.store.back_up(&draft.join(DATA_FOLDER))?;
    fs::rename(draft, path).with_context(|| path.display().to_string())?;
    for parent in [folder, &folder.join("..")] {
        sync_directory(parent)?;
    }
    Ok(())
}
