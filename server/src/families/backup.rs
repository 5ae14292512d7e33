//! `BACKUP`.

use std::fs::{self, File};
use std::path::Path;

use anyhow::Context as _;
use parking_lot::Mutex;

use super::prelude::*;
use crate::client::Client;
use crate::server::Server;
use crate::startup::DATA_FOLDER;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::unlocked("backup", -1, backup)
        .doc("[name]", "Makes a consistent copy of the data under `backup-dir`, and returns its path.", "O(files), or O(data) on another volume"),
];

const NAME_LEN_MAX: usize = 128;

/// Where a backup is until it is whole. No name can start with a dot.
const DRAFT: &str = ".unfinished";

/// Backups share the draft.
static TURN: Mutex<()> = Mutex::new(());

fn backup(server: &Server, _: &mut Client, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let name = match (args.next(), args.next()) {
        (None, _) => thermocline_storage::clock().to_string(),
        (Some(name), None) => checked_name(name)?,
        _ => return Err(Error::Arity),
    };
    let _turn = TURN.try_lock().ok_or("ERR Another backup is in progress")?;
    let settings = server.settings();
    let folder = settings.dir.join(&settings.backup_dir);
    let (draft, path) = (folder.join(DRAFT), folder.join(&name));
    if path.symlink_metadata().is_ok() {
        return Err(format!("ERR A backup named '{name}' exists already").into());
    }
    if let Err(error) = write(server, &folder, &draft, &path) {
        let _ = fs::remove_dir_all(&draft);
        tracing::error!("the backup has failed: {error:#}");
        return Err(format!("ERR The backup has failed: {error:#}").into());
    }
    tracing::info!(?path, "a backup is complete");
    if let Some(bytes) = server.store.backup_shortfall() {
        tracing::warn!(bytes, "backups will fill the disk as it is compacted: move them away soon");
    }
    out.bulk(path.as_os_str().as_encoded_bytes());
    Ok(())
}

/// A client chooses a name, never a path.
fn checked_name(name: &[u8]) -> Outcome<String> {
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_.:".contains(byte);
    let starts_well = name.first().is_some_and(u8::is_ascii_alphanumeric);
    if !starts_well || name.len() > NAME_LEN_MAX || !name.iter().all(is_plain) {
        let rule = "start with a letter or a digit, and go on with those or - _ . :";
        return Err(format!("ERR A backup's name must {rule} (at most {NAME_LEN_MAX})").into());
    }
    Ok(String::from_utf8_lossy(name).into_owned())
}

fn write(server: &Server, folder: &Path, draft: &Path, path: &Path) -> anyhow::Result<()> {
    // A crash may have left one.
    if draft.exists() {
        fs::remove_dir_all(draft).with_context(|| draft.display().to_string())?;
    }
    fs::create_dir_all(draft).with_context(|| draft.display().to_string())?;
    server.store.back_up(&draft.join(DATA_FOLDER))?;
    fs::rename(draft, path).with_context(|| path.display().to_string())?;
    for parent in [folder, &folder.join("..")] {
        File::open(parent)?.sync_all()?;
    }
    Ok(())
}
