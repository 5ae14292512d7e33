//! The data directory: one owner at a time, and one known format.

use std::fs::{self, File, TryLockError};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use crate::error::Failure;

const FORMAT_VERSION: &str = "1";

pub(crate) struct Directory {
    path: PathBuf,
    /// The system releases the lock when the process ends, however it ends.
    _lock: File,
}

impl Directory {
    /// Opens or creates `path`. A directory that is refused is left untouched.
    pub fn open(path: &Path) -> Result<Self, Failure> {
        if !path.is_dir() {
            fs::create_dir(path).map_err(Failure::at(path))?;
            sync_directory(&path.join(".."))?;
        }
        let lock = File::open(path).map_err(Failure::at(path))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => Failure::at(path)(
                "in use by another Thermocline server or tool, which must be stopped first",
            ),
            TryLockError::Error(error) => Failure::at(path)(error),
        })?;
        let directory = Self { path: path.to_owned(), _lock: lock };
        let format = path.join("FORMAT");
        match fs::read_to_string(&format) {
            Ok(version) if version.trim() == FORMAT_VERSION => {}
            Ok(version) => {
                return Err(Failure::at(&format)(format_args!(
                    "unknown format version {:?}; this build reads version {FORMAT_VERSION}",
                    version.trim()
                )));
            }
            Err(error) if error.kind() == ErrorKind::NotFound && !directory.cold().exists() => {
                write_format(&format).map_err(Failure::at(&format))?;
            }
            Err(error) => return Err(Failure::at(&format)(error)),
        }
        for folder in [directory.journal(), directory.cold()] {
            fs::create_dir_all(&folder).map_err(Failure::at(&folder))?;
        }
        sync_directory(path)?;
        Ok(directory)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn journal(&self) -> PathBuf {
        self.path.join("journal")
    }

    pub fn cold(&self) -> PathBuf {
        self.path.join("cold")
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
