//! Writing an RDB under a name: whole or not at all, and never over Redis's data.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use thermocline_storage::{Store, scratch_space, sync_directory};

use super::Contents;
use super::input::aux_field;

/// The aux field that tells which store wrote a file.
const SIGNATURE: &str = "thermocline-id";

/// A draft is synced after each this many bytes, so that one large final sync does not delay the
/// journal's syncs.
const STEP_BYTES: usize = 4 << 20;

/// The [`Contents`] for an RDB of all the data, with an aux field that names this store.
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

/// Whether anything is at `path`. A broken link counts, and so does a path that cannot be examined.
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
        draft.check_disk_space()?;
        Ok(draft)
    }

    /// Fails while the disk still has some space left, because a full disk would stop the journal.
    fn check_disk_space(&self) -> io::Result<()> {
        let has_space = scratch_space(&self.file)? >= STEP_BYTES as u64;
        if has_space { Ok(()) } else { Err(ErrorKind::StorageFull.into()) }
    }

    /// Removes the draft that a process left when it ended.
    pub fn discard(target: &Path) {
        let _ = fs::remove_file(Self::paths(target).1);
    }

    /// The paths of the target and its draft. A symbolic link is resolved, so that the rename
    /// replaces the file and not the link.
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
            self.check_disk_space()?;
            self.unsynced = 0;
        }
        let step = &bytes[..bytes.len().min(STEP_BYTES)];
        let len = self.file.write(step)?;
        self.unsynced += len;
        Ok(len)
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
