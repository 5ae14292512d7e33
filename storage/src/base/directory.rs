//! The data directory: one owner at a time, and one known format.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::base::error::Failure;

pub const FORMAT_VERSION: &str = "2";

/// A start upgrades a directory of this format.
const PREVIOUS_FORMAT_VERSION: &str = "1";

/// The version while an upgrade is rewriting rows, which older builds would not find.
const UPGRADING_VERSION: &str = "1, being upgraded to 2";

/// The data has a folder of its own, since the server's `dir` may hold Redis's files or any others.
pub const DATA_FOLDER: &str = "thermocline";

pub(crate) const ARCHIVE_FOLDER: &str = "unarchived";

const FORMAT_FILE: &str = "FORMAT";

/// The permission bits of users other than the owner and the group.
const OTHERS: u32 = 0o007;

/// The data directory for the setting `dir`, whether or not it exists yet.
///
/// A backup is easily restored one folder too high or too deep. Starting empty beside it would
/// look like a loss of all data, so it is either used or named in an error.
pub fn locate_data(dir: &Path) -> Result<PathBuf, Failure> {
    let holds_data = |path: &Path| path.join(FORMAT_FILE).is_file() && path.join("cold").is_dir();
    let usual = dir.join(DATA_FOLDER);
    let too_deep = usual.join(DATA_FOLDER);
    if holds_data(&too_deep) {
        return Err(Failure::at(&too_deep)(format_args!(
            "this data lies one folder too deep: move it to {0}, or set dir to {0}",
            usual.display()
        )));
    }
    match (holds_data(dir), holds_data(&usual)) {
        (true, true) => Err(Failure::new(format_args!(
            "both {} and {} hold data: move away the one that is not wanted",
            dir.display(),
            usual.display()
        ))),
        (true, false) => Ok(dir.to_owned()),
        (false, _) => Ok(usual),
    }
}

pub(crate) struct Directory {
    path: PathBuf,
    /// It held no data until this process opened it.
    pub is_new: bool,
    pub is_of_previous_format: bool,
    /// The system releases the lock when the process ends, however it ends.
    lock: File,
}

impl Directory {
    /// Opens or creates `path`. A directory that is refused is left untouched.
    pub fn open(path: &Path) -> Result<Self, Failure> {
        if !path.is_dir() {
            let created = DirBuilder::new().mode(0o777 & !OTHERS).create(path);
            created.map_err(|error| match (error.kind(), path.parent()) {
                (ErrorKind::NotFound, Some(dir)) => {
                    Failure::at(dir)("this folder does not exist: create it, or set dir to another")
                }
                _ => Failure::at(path)(error),
            })?;
            sync_directory(&path.join(".."))?;
        }
        let mut directory = Self::lock(path)?;
        directory.is_new = !directory.format().exists() && !directory.cold().exists();
        if directory.is_new {
            directory.set_format(FORMAT_VERSION)?;
        }
        directory.verify_format()?;
        if let Err(error) = close_to_others(path) {
            tracing::warn!(path = %path.display(), "every user can read the data: {error}");
        }
        for folder in [directory.journal(), directory.cold()] {
            fs::create_dir_all(&folder).map_err(Failure::at(&folder))?;
        }
        sync_directory(path)?;
        Ok(directory)
    }

    /// Opens `path` without writing to it.
    pub fn open_existing(path: &Path) -> Result<Self, Failure> {
        let mut directory = Self::lock(path)?;
        if !directory.format().exists() && !directory.cold().exists() {
            return Err(Failure::at(path)("holds no Thermocline data"));
        }
        directory.verify_format().map(|()| directory)
    }

    fn lock(path: &Path) -> Result<Self, Failure> {
        let lock = File::open(path).map_err(Failure::at(path))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => Failure::at(path)(
                "in use by another Thermocline server or tool, which must be stopped first",
            ),
            TryLockError::Error(error) => Failure::at(path)(error),
        })?;
        Ok(Self { path: path.to_owned(), is_new: false, is_of_previous_format: false, lock })
    }

    /// Lets another process take the directory.
    pub fn release(&self) -> Result<(), Failure> {
        self.lock.unlock().map_err(Failure::at(&self.path))
    }

    fn format(&self) -> PathBuf {
        self.path.join(FORMAT_FILE)
    }

    fn verify_format(&mut self) -> Result<(), Failure> {
        let format = self.format();
        match fs::read_to_string(&format).map_err(Failure::at(&format))?.trim() {
            FORMAT_VERSION => Ok(()),
            PREVIOUS_FORMAT_VERSION | UPGRADING_VERSION => {
                self.is_of_previous_format = true;
                Ok(())
            }
            version => Err(Failure::at(&format)(format_args!(
                "unknown format version {version:?}; this build reads versions \
                 {PREVIOUS_FORMAT_VERSION} and {FORMAT_VERSION}"
            ))),
        }
    }

    fn set_format(&self, version: &str) -> Result<(), Failure> {
        write_format(&self.format(), version).map_err(Failure::at(&self.format()))?;
        sync_directory(&self.path)
    }

    /// Makes older builds refuse the directory, while this one still knows to upgrade it.
    pub fn begin_upgrade(&self) -> Result<(), Failure> {
        self.set_format(UPGRADING_VERSION)
    }

    /// Durably marks the directory as of the current format.
    pub fn end_upgrade(&self) -> Result<(), Failure> {
        self.set_format(FORMAT_VERSION)?;
        tracing::info!(
            path = %self.path.display(),
            "upgraded the data directory to format {FORMAT_VERSION}, which older builds refuse"
        );
        Ok(())
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn journal(&self) -> PathBuf {
        self.path.join("journal")
    }

    /// Holds a position up to which the journal was synced.
    pub fn journal_watermark(&self) -> PathBuf {
        self.path.join("SYNCED")
    }

    pub fn backlog(&self) -> PathBuf {
        self.path.join("backlog")
    }

    /// Holds the journal's segments that wait for the archive.
    pub fn archive(&self) -> PathBuf {
        self.path.join(ARCHIVE_FOLDER)
    }

    /// Holds links to the files of a base copy, while they are sent to the archive.
    pub fn base_copy(&self) -> PathBuf {
        self.archive().join("base")
    }

    pub fn cold(&self) -> PathBuf {
        self.path.join("cold")
    }
}

fn write_format(path: &Path, version: &str) -> std::io::Result<()> {
    let draft = path.with_extension("new");
    let mut file = File::create(&draft)?;
    writeln!(file, "{version}")?;
    file.sync_all()?;
    fs::rename(draft, path)
}

/// Removes other users' permissions from `path`. A directory that was copied or unpacked needs
/// this, since it has whatever mode the umask gave it.
fn close_to_others(path: &Path) -> std::io::Result<()> {
    let mode = path.metadata()?.permissions().mode();
    if mode & OTHERS != 0 {
        fs::set_permissions(path, Permissions::from_mode(mode & !OTHERS))?;
    }
    Ok(())
}

/// Makes the creation, renaming and removal of files in `path` durable.
pub fn sync_directory(path: &Path) -> Result<(), Failure> {
    match File::open(path).and_then(|directory| directory.sync_all()) {
        // Some network and virtual file systems cannot sync a folder, and have no need to.
        Err(error) if error.kind() == ErrorKind::InvalidInput => Ok(()),
        outcome => outcome.map_err(Failure::at(path)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_dir_is_named() {
        let folder = tempfile::tempdir().unwrap();
        let path = locate_data(&folder.path().join("typo")).unwrap();
        let error = Directory::open(&path).err().unwrap().to_string();
        assert!(error.contains("typo: this folder does not exist"), "{error}");
    }
}
