//! Reads the journal back after a crash.
//!
//! Unsynced frames may reach the disk in any order, so a hole followed by intact frames need not be
//! damage. It is damage if one of those frames, or the watermark in the `SYNCED` file, says that
//! the hole had been synced.

use std::path::{Path, PathBuf};

use memchr::memmem;

use super::frame::{Frame, HEADER_LEN, MAGIC, Place};
use super::{Position, segment};
use crate::base::directory::Directory;
use crate::base::error::Failure;
use crate::base::progress::Progress;
use crate::base::watermark::Watermark;

/// Passes each record after `from`, with the position of its end, to `apply`.
pub(crate) fn replay(
    directory: &Directory,
    seed: u64,
    from: Position,
    mut apply: impl FnMut(Vec<u8>, Position) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let synced = Watermark::read(&directory.journal_watermark())?;
    let directory = &directory.journal();
    let segments = segment::list(directory)?;
    let progress = Progress::start("replaying the journal", "files", Some(segments.len() as u64));
    // `reached` is the journal position replayed so far. `torn` is the first segment with a frame,
    // or part of one, that was not replayed.
    let mut reached = from;
    let mut torn = None;
    // Where the frame that starts at `reached` should be.
    let mut next = segments.first().map(|(segment, _)| (*segment, 0));
    for (segment, path) in &segments {
        let bytes = std::fs::read(path).map_err(Failure::at(path))?;
        let used = without_padding(&bytes);
        let mut offset = 0;
        let mut replayed_to = 0;
        while let Some(skipped) = used.get(offset..).and_then(|rest| memmem::find(rest, MAGIC)) {
            offset += skipped;
            let place = Place { seed, segment: *segment, offset: offset as u64 };
            let Some(frame) = Frame::read(&bytes[offset..], place) else {
                offset += 1;
                continue;
            };
            let end = offset + HEADER_LEN + frame.payload.len();
            if frame.start <= reached {
                let record = frame.record().map_err(Failure::at(path))?;
                // A checkpoint may lie between two transactions of one frame.
                let unseen = record.get((reached - frame.start) as usize..).unwrap_or_default();
                reached += unseen.len() as u64;
                // If only padding follows this frame, expect the next one at the start of the next
                // segment.
                let is_last = end >= used.len();
                next = Some(if is_last { (segment + 1, 0) } else { (*segment, end) });
                replayed_to = end;
                torn = None;
                apply(unseen.to_vec(), reached)?;
            } else if frame.synced > reached {
                // If this frame is the very first on the disk, the segment before it is what is
                // missing.
                let before = (offset == 0 && next == Some((*segment, 0))).then(|| (segment - 1, 0));
                return Err(damage(directory, &segments, before.or(next)));
            }
            offset = end;
        }
        if used.len() > replayed_to {
            torn = torn.or(Some(path));
        }
        progress.advance(1);
    }
    if synced > reached {
        return Err(damage(directory, &segments, next));
    }
    if let Some(path) = torn {
        tracing::warn!(
            path = &*path.to_string_lossy(),
            "the journal ends in torn writes, not known to have been synced"
        );
    }
    Ok(())
}

/// Leaves off the zeros at the end, of which there may be megabytes.
fn without_padding(mut bytes: &[u8]) -> &[u8] {
    while let Some(rest) = bytes.strip_suffix(&[0; 4096]).or_else(|| bytes.strip_suffix(&[0])) {
        bytes = rest;
    }
    bytes
}

/// The error for a journal that breaks off `at` a segment and an offset, although it was synced
/// further.
fn damage(directory: &Path, segments: &[(u64, PathBuf)], at: Option<(u64, usize)>) -> Failure {
    let Some((number, offset)) = at else {
        return Failure::at(directory)("its segments are missing, with writes that were saved");
    };
    let path = segment::path(directory, number);
    let exists = segments.iter().any(|(listed, _)| *listed == number);
    let problem = if exists {
        format!(
            "the journal is damaged or cut short at byte {offset}, among writes that were saved"
        )
    } else {
        "missing, with writes that were saved".to_owned()
    };
    // A segment that was truncated or zeroed between two frames looks whole. So if the break is at
    // a segment's start, the previous segment may be the damaged one.
    match segments.iter().find(|(listed, _)| offset == 0 && listed + 1 == number) {
        Some((_, before)) => Failure::at(&path)(format_args!(
            "{problem}; or else {} has lost its end",
            before.display()
        )),
        None => Failure::at(&path)(problem),
    }
}

pub(crate) fn exists(directory: &Path) -> Result<bool, Failure> {
    Ok(!segment::list(directory)?.is_empty())
}
