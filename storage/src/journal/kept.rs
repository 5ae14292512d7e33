//! The segments that recovery no longer needs, but that the archive has yet to get.
//!
//! They lie in a folder of their own, which exists only while the server is archived. So a journal
//! that was written without times and spilled rows is never taken for one that has them.

use std::collections::VecDeque;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::Mutex;

use super::{Position, segment};
use crate::base::directory::{Directory, sync_directory};
use crate::base::error::Failure;

pub(super) struct Kept {
    pub folder: PathBuf,
    /// Oldest first.
    segments: Mutex<VecDeque<KeptSegment>>,
    /// The archive needs nothing before this position.
    wanted_from: AtomicU64,
    pub bytes: AtomicU64,
    /// The disk monitor sets this.
    pub bytes_max: AtomicU64,
    pub has_staged_load: AtomicBool,
}

struct KeptSegment {
    path: PathBuf,
    size: u64,
    /// The segment holds nothing after this position.
    end: Position,
}

impl Kept {
    /// Empties the journal's own folder, whose segments end by `position`. They are kept if the server
    /// is archived, and was so when it wrote them.
    pub fn take_over(
        directory: &Directory,
        position: Position,
        is_archived: bool,
    ) -> Result<Option<Self>, Failure> {
        let folder = directory.archive();
        let was_archived = folder.exists();
        for (number, path) in segment::list(&directory.journal())? {
            let outcome = if was_archived && is_archived {
                fs::rename(&path, segment::path(&folder, number))
            } else {
                fs::remove_file(&path)
            };
            outcome.map_err(Failure::at(&path))?;
        }
        if !is_archived {
            if was_archived {
                fs::remove_dir_all(&folder).map_err(Failure::at(&folder))?;
                sync_directory(directory.path())?;
            }
            return Ok(None);
        }
        if !was_archived {
            sync_directory(&directory.journal())?;
            fs::create_dir(&folder).map_err(Failure::at(&folder))?;
        }
        let kept = Self {
            folder,
            segments: Mutex::default(),
            wanted_from: 0.into(),
            bytes: 0.into(),
            bytes_max: u64::MAX.into(),
            has_staged_load: false.into(),
        };
        for (_, path) in segment::list(&kept.folder)? {
            kept.push(path, position).map_err(Failure::at(&kept.folder))?;
        }
        Ok(Some(kept))
    }

    /// Takes a segment that ends at `end` from the journal.
    pub fn take(&self, path: &Path, end: Position) -> std::io::Result<()> {
        let kept = self.folder.join(path.file_name().unwrap_or_default());
        if end <= self.wanted_from.load(Relaxed) || fs::rename(path, &kept).is_err() {
            return fs::remove_file(path);
        }
        self.push(kept, end)
    }

    fn push(&self, path: PathBuf, end: Position) -> std::io::Result<()> {
        let size = path.metadata()?.len();
        self.bytes.fetch_add(size, Relaxed);
        self.segments.lock().push_back(KeptSegment { path, size, end });
        self.trim();
        Ok(())
    }

    pub fn release(&self, position: Position) {
        self.wanted_from.store(position, Relaxed);
        self.trim();
    }

    /// Deletes the segments that the archive has, and the oldest of those that do not fit.
    pub fn trim(&self) {
        let is_spare = |segment: &mut KeptSegment| {
            segment.end <= self.wanted_from.load(Relaxed)
                || self.bytes.load(Relaxed) > self.bytes_max.load(Relaxed)
        };
        let mut segments = self.segments.lock();
        while let Some(segment) = segments.pop_front_if(is_spare) {
            self.bytes.fetch_sub(segment.size, Relaxed);
            if let Err(error) = fs::remove_file(&segment.path) {
                tracing::warn!("cannot remove {}: {error}", segment.path.display());
            }
        }
    }
}
