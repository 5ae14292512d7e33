//! Writing an RDB under a name: whole or not at all, and never over Redis's data.

use std::fs::{
    File, {self},
};
use std::io::{
    ErrorKind, Read, Write, {self},
};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use thermocline_storage::{Store, scratch_space, sync_directory};

use super::Contents;
use super::input::aux_field;

/// The aux field that tells which store wrote a file.
const SIGNATURE: &str = "thermocline-id";

/// Syncing in steps of this size keeps the last sync from holding up the journal's.
const STEP_BYTES: usize = 4 << 20;

/// All the data, marked as this store's.
pub fn signed(store: &Store) -> Contents {
    Contents { aux: vec![(SIGNATURE, store.identity().to_string())], ..Contents::default() }
}

/// Whether there is something at `path` other than an RDB that this store has [`signed`].
pub fn is_foreign(store: &Store, path: &Path) -> bool {
    let is_own = || File::open(path).is_ok_and(|file| is_signed(store, file));
    is_there(path) && !(path.is_file() && is_own())
}

/// Whether `rdb` starts as one that this store has [`signed`].
pub fn is_signed(store: &Store, rdb: impl Read) -> bool {
    aux_field(rdb, SIGNATURE).is_some_and(|value| value == store.identity().to_string().as_bytes())
}

/// A link that leads nowhere counts, and so does whatever cannot be looked at.
pub fn is_there(path: &Path) -> bool {
    let is_absent = |kind| matches!(kind, ErrorKind::NotFound | ErrorKind::NotADirectory);
    !path.symlink_metadata().is_err_and(|error| is_absent(error.kind()))
}

/// A file that is being written beside its target. Dropping it removes it.
pub struct Draft {
    file: File,
    path: PathBuf,
    target: PathBuf,
    unsynced: usize,
}

impl Draft {
    pub fn new(target: &Path) -> Result<Self> {
        let (target, path) = Self::paths(target);
        let _ = fs::remove_file(&path);
        // As in the data directory, other users get no access.
        let file = File::options().read(true).write(true).create_new(true).mode(0o660).open(&path);
        let file = file.with_context(|| path.display().to_string())?;
        let draft = Self { file, path, target, unsynced: 0 };
        if let Ok(old) = draft.target.metadata() {
            draft.file.set_permissions(old.permissions())?;
        }
        draft.expect_room()?;
        Ok(draft)
    }

    /// A full disk would stop the journal.
    fn expect_room(&self) -> io::Result<()> {
        let has_room = scratch_space(&self.file)? >= STEP_BYTES as u64;
        if has_room { Ok(()) } else { Err(ErrorKind::StorageFull.into()) }
    }

    /// Removes the draft that a process left when it ended.
    pub fn discard(target: &Path) {
        let _ = fs::remove_file(Self::paths(target).1);
    }

    /// The target and its draft. A link must go on leading to the file.
    fn paths(target: &Path) -> (PathBuf, PathBuf) {
        let target = target.canonicalize().unwrap_or_else(|_| Path::new(".").join(target));
        (target.clone(), target.with_added_extension("thermocline-draft"))
    }

    /// Like [`Draft::publish`], but first renames the file that is there to `kept`.
    pub fn publish_keeping(self, kept: &Path) -> Result<()> {
        self.file.sync_all()?;
        fs::rename(&self.target, kept)?;
        self.publish()
    }

    /// Puts the file in its target's place, durably.
    pub fn publish(self) -> Result<()> {
        self.file.sync_all()?;
        fs::rename(&self.path, &self.target)?;
        Ok(sync_directory(&self.target.with_file_name("."))?)
    }
}

impl Write for Draft {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.unsynced >= STEP_BYTES {
            self.file.sync_data()?;
            self.expect_room()?;
            self.unsynced = 0;
        }
        let step = &bytes[..bytes.len().min(STEP_BYTES)];
        self.file.write(step).inspect(|len| self.unsynced += len)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
