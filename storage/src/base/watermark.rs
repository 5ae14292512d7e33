//! A small file that tells how much of some other files had reached the disk.
//!
//! ```text
//! level (8) | CRC-32 (4)      little-endian
//! ```
//!
//! A log whose synced end was damaged or lost looks just like one whose unsynced end was torn by a
//! power cut, which is harmless. The watermark tells the two apart. It is raised after a sync and
//! is never synced itself, so it may be too low or absent, but never too high.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::path::Path;

use parking_lot::Mutex;

use crate::base::error::Failure;

pub(crate) struct Watermark {
    file: File,
    level: Mutex<u64>,
}

fn encode(level: u64) -> Vec<u8> {
    let level = level.to_le_bytes();
    [&level[..], &crc32fast::hash(&level).to_le_bytes()].concat()
}

impl Watermark {
    /// Reads the level that is stored at `path`, or zero if none has been recorded.
    pub fn read(path: &Path) -> Result<u64, Failure> {
        let bytes = match fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(0),
            bytes => bytes.map_err(Failure::at(path))?,
        };
        match bytes.first_chunk().copied().map(u64::from_le_bytes) {
            Some(level) if bytes == encode(level) => Ok(level),
            _ if bytes.iter().all(|byte| *byte == 0) => Ok(0),
            _ => Err(Failure::at(path)("damaged; it holds no data, and can be deleted")),
        }
    }

    pub fn open(path: &Path) -> Result<Self, Failure> {
        let level = Self::read(path)?.into();
        let file = File::options().write(true).create(true).truncate(false).open(path);
        Ok(Self { file: file.map_err(Failure::at(path))?, level })
    }

    pub fn raise(&self, to: u64) {
        let mut level = self.level.lock();
        // If the write fails, as it may on a full disk, the old level is still true.
        if to > *level && self.file.write_all_at(&encode(to), 0).is_ok() {
            *level = to;
        }
    }
}
