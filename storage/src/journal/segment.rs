//! The journal's files.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use rustix::fs::{FallocateFlags, IFlags, ioctl_getflags, ioctl_setflags};

use crate::base::directory::sync_directory;
use crate::base::error::Failure;

/// The size of a segment. Segments are smaller on a small disk.
pub(super) const SEGMENT_SIZE: u64 = 8 << 20;

pub(super) struct Segment {
    pub number: u64,
    /// The bytes that are preallocated. A frame goes past them only if it is too large, or the
    /// spare segment is not ready.
    pub size: u64,
    pub path: PathBuf,
    pub file: File,
}

impl Segment {
    pub fn create(directory: &Path, number: u64, size_max: u64) -> Result<Self, Failure> {
        let size = SEGMENT_SIZE.min(size_max);
        let path = path(directory, number);
        let file = File::create(&path).map_err(Failure::at(&path))?;
        match rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, size) {
            // Without preallocation the file simply grows.
            Ok(()) | Err(rustix::io::Errno::OPNOTSUPP) => {}
            Err(error) => {
                // Delete the file, since the failed call may have allocated part of the space.
                let _ = fs::remove_file(&path);
                return Err(Failure::at(&path)(error));
            }
        }
        sync_directory(directory)?;
        Ok(Self { number, size, path, file })
    }
}

/// Makes btrfs overwrite new files in `directory` in place. With copy-on-write, even a write to
/// preallocated space may need new blocks, which a full volume lacks. Other file systems refuse the
/// flag.
pub(super) fn forbid_copy_on_write(directory: &Path) {
    if let Ok(folder) = File::open(directory)
        && let Ok(flags) = ioctl_getflags(&folder)
    {
        let _ = ioctl_setflags(&folder, flags | IFlags::NOCOW);
    }
}

pub(super) fn path(directory: &Path, number: u64) -> PathBuf {
    directory.join(format!("{number:012}.journal"))
}

/// The segments in `directory`, oldest first.
pub(super) fn list(directory: &Path) -> Result<Vec<(u64, PathBuf)>, Failure> {
    let mut segments = Vec::new();
    if !directory.exists() {
        return Ok(segments);
    }
    for entry in fs::read_dir(directory).map_err(Failure::at(directory))? {
        let path = entry.map_err(Failure::at(directory))?.path();
        let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
        if let Some(number) = name.strip_suffix(".journal").and_then(|stem| stem.parse().ok()) {
            segments.push((number, path));
        }
    }
    segments.sort();
    Ok(segments)
}
