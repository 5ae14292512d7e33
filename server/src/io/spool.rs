//! Unnamed files in the data directory, for the bytes of a client that do not belong in memory.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{FallocateFlags, fallocate};
use thermocline_storage::{SCRATCH_BYTES, scratch_space};

use crate::sys::descriptors::Descriptor;

/// Space is given back in steps of this many bytes.
const RELEASE_STEP: u64 = 1 << 20;

/// How much of the disk's free space all spools together may take.
#[derive(Clone, Copy)]
pub enum Share {
    /// The share for a client that can be made to wait instead of spooling. It is small, to leave
    /// space for clients that cannot wait.
    Eighth = 8,
    Half = 2,
}

pub struct Spool {
    file: File,
    len: u64,
    /// The disk space before this offset has been given back to the file system.
    released: u64,
    _descriptor: Descriptor,
}

impl Spool {
    pub fn create(directory: &Path) -> io::Result<Self> {
        let _descriptor = Descriptor::for_spool().ok_or(rustix::io::Errno::MFILE)?;
        Ok(Self { file: tempfile::tempfile_in(directory)?, len: 0, released: 0, _descriptor })
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    /// The disk space that it takes.
    pub fn size(&self) -> u64 {
        self.len - self.released
    }

    /// Adds all the parts, or none.
    pub fn append(&mut self, parts: &[&[u8]], share: Share) -> io::Result<()> {
        let (total, len) =
            (SCRATCH_BYTES.load(Relaxed), parts.iter().map(|it| it.len() as u64).sum::<u64>());
        if total + len > (scratch_space(&self.file)? + total) / share as u64 {
            return Err(io::ErrorKind::StorageFull.into());
        }
        let mut end = self.len;
        for part in parts {
            self.file.write_all_at(part, end)?;
            end += part.len() as u64;
        }
        self.len = end;
        SCRATCH_BYTES.fetch_add(len, Relaxed);
        Ok(())
    }

    pub fn read(&self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        self.file.read_exact_at(bytes, offset)
    }

    /// Gives back the space before `offset`, where the file system can.
    pub fn release(&mut self, offset: u64) {
        let len = (offset - offset % RELEASE_STEP).saturating_sub(self.released);
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        if len > 0 && fallocate(&self.file, punch, self.released, len).is_ok() {
            self.released += len;
            SCRATCH_BYTES.fetch_sub(len, Relaxed);
        }
    }
}

impl Drop for Spool {
    fn drop(&mut self) {
        SCRATCH_BYTES.fetch_sub(self.size(), Relaxed);
    }
}
