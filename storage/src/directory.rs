//! The data directory: one owner at a time, and one known format.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};

use crate::error::Failure;
use crate::store::Store;

const FORMAT_VERSION: &str = "1";

pub(crate) struct Directory {
    path: PathBuf,
    /// The system releases the lock when the process ends, however it ends.
    lock: File,
}

impl Directory {
    /// Opens or creates `path`. A directory that is refused is left untouched.
    pub fn open(path: &Path) -> Result<Self, Failure> {
        if !path.is_dir() {
            fs::create_dir(path).map_err(Failure::at(path))?;
            sync_directory(&path.join(".."))?;
        }
        let directory = Self::lock(path)?;
        if !directory.format().exists() && !directory.cold().exists() {
            write_format(&directory.format()).map_err(Failure::at(&directory.format()))?;
        }
        directory.verify_format()?;
        for folder in [directory.journal(), directory.cold()] {
            fs::create_dir_all(&folder).map_err(Failure::at(&folder))?;
        }
        sync_directory(path)?;
        Ok(directory)
    }

    /// Opens `path` without writing to it.
    pub fn open_existing(path: &Path) -> Result<Self, Failure> {
        let directory = Self::lock(path)?;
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
        Ok(Self { path: path.to_owned(), lock })
    }

    fn format(&self) -> PathBuf {
        self.path.join("FORMAT")
    }

    fn verify_format(&self) -> Result<(), Failure> {
        let format = self.format();
        match fs::read_to_string(&format).map_err(Failure::at(&format))?.trim() {
            FORMAT_VERSION => Ok(()),
            version => Err(Failure::at(&format)(format_args!(
                "unknown format version {version:?}; this build reads version {FORMAT_VERSION}"
            ))),
        }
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

    pub fn cold(&self) -> PathBuf {
        self.path.join("cold")
    }
}

impl Store {
    /// Lets another process take the directory. This one must exit next.
    pub fn release_directory(&self) -> Result<(), Failure> {
        self.directory.lock.unlock().map_err(Failure::at(self.path()))
    }
}

fn write_format(path: &Path) -> std::io::Result<()> {
    let draft = path.with_extension("new");
    let mut file = File::create(&draft)?;
    writeln!(file, "{FORMAT_VERSION}")?;
    file.sync_all()?;
    fs::rename(draft, path)
}

/// Makes the creation and removal of files in `path` durable.
pub(crate) fn sync_directory(path: &Path) -> Result<(), Failure> {
    File::open(path).and_then(|directory| directory.sync_all()).map_err(Failure::at(path))
}
