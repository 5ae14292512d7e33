//! Reads the journal back after a crash.
//!
//! Unsynced frames may reach the disk in any order, so a hole followed by intact frames is not yet
//! damage. It is damage once one of them says that the hole had been synced.

use std::path::Path;

use super::frame::{Frame, HEADER_LEN, MAGIC, Place};
use super::{Position, segment};
use crate::error::Failure;
use crate::progress::Progress;

/// Passes each record after `from`, with the position of its end, to `apply`.
pub(crate) fn replay(
    directory: &Path,
    seed: u64,
    from: Position,
    mut apply: impl FnMut(Vec<u8>, Position) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let segments = segment::list(directory)?;
    let progress = Progress::start("replaying the journal", "files", Some(segments.len() as u64));
    let (mut reached, mut reached_in, mut dropped_frames) = (from, None, 0);
    for (segment, path) in &segments {
        let bytes = std::fs::read(path).map_err(Failure::at(path))?;
        let mut offset = 0;
        while let Some(skipped) = memchr::memmem::find(&bytes[offset..], MAGIC) {
            offset += skipped;
            let place = Place { seed, segment: *segment, offset: offset as u64 };
            let Some(frame) = Frame::read(&bytes[offset..], place) else {
                offset += 1;
                continue;
            };
            if frame.start <= reached {
                let record = frame.record().map_err(Failure::at(path))?;
                // A cut may lie between two transactions of one frame.
                let unseen = record.get((reached - frame.start) as usize..).unwrap_or_default();
                reached += unseen.len() as u64;
                reached_in = Some(path);
                apply(unseen.to_vec(), reached)?;
            } else if frame.synced > reached {
                let damaged = reached_in.filter(|_| offset == 0).unwrap_or(path);
                return Err(Failure::at(damaged)(format_args!(
                    "the journal is damaged at position {reached}, before writes that were saved"
                )));
            } else {
                dropped_frames += 1;
            }
            offset += HEADER_LEN + frame.payload.len();
        }
        progress.advance(1);
    }
    if dropped_frames > 0 {
        tracing::warn!(dropped_frames, "dropped the journal's torn tail, which was never synced");
    }
    Ok(())
}

pub(crate) fn exists(directory: &Path) -> Result<bool, Failure> {
    Ok(!segment::list(directory)?.is_empty())
}
