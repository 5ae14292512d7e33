//! Reads the journal of a running server from its files, for the archive. No writer waits for it.

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read, Seek, SeekFrom};
use std::ops::ControlFlow;
use std::path::PathBuf;

use super::frame::{self, Frame, HEADER_LEN, Place};
use super::{Journal, Position, segment};
use crate::base::error::Failure;

const BUFFER_LEN: usize = 32 << 10;

pub struct Tail {
    /// The journal's folder, and then the one to which its segments move.
    folders: Vec<PathBuf>,
    seed: u64,
    position: Position,
    /// Where to look for the frame that holds `position`, if that is known.
    place: Option<Place>,
}

/// How a read of the journal has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TailEnd {
    Reached,
    Stopped,
    /// The next records have been deleted, or are damaged.
    Gap,
}

/// A segment that is being read.
struct Frames {
    file: BufReader<File>,
    place: Place,
    buffer: Vec<u8>,
}

impl Frames {
    /// The next frame, or `None` at the segment's end.
    fn next(&mut self) -> io::Result<Option<Frame<'_>>> {
        self.buffer.clear();
        (&mut self.file).take(HEADER_LEN as u64).read_to_end(&mut self.buffer)?;
        let place = self.place;
        let Some(len) = frame::payload_len(&self.buffer, place) else { return Ok(None) };
        self.buffer.reserve_exact(len);
        (&mut self.file).take(len as u64).read_to_end(&mut self.buffer)?;
        self.place.offset += self.buffer.len() as u64;
        Ok(Frame::read(&self.buffer, place))
    }
}

impl Journal {
    pub fn tail(&self, position: Position) -> Tail {
        let mut folders = vec![self.directory.clone()];
        folders.extend(self.kept.as_ref().map(|kept| kept.folder.clone()));
        Tail { folders, seed: self.seed, position, place: None }
    }
}

impl Tail {
    pub fn position(&self) -> Position {
        self.position
    }

    /// Passes on the records up to at least `target`, which must be synced, a frame at a time.
    pub fn read<E: From<Failure>>(
        &mut self,
        target: Position,
        mut visit: impl FnMut(&[u8]) -> Result<ControlFlow<()>, E>,
    ) -> Result<TailEnd, E> {
        let folder = self.folders[0].clone();
        let mut has_searched = false;
        while self.position < target {
            let opened = self.place.map_or(Ok(None), |place| self.open(place));
            let Some(mut frames) = opened.map_err(Failure::at(&folder))? else {
                // A segment may also be gone because all of it was read.
                if std::mem::replace(&mut has_searched, true) {
                    return Ok(TailEnd::Gap);
                }
                self.place = self.search()?;
                continue;
            };
            // A frame that starts too late was written before a crash, and was never replayed.
            while let Some(frame) = frames.next().map_err(Failure::at(&folder))?
                && let Some(seen) = self.position.checked_sub(frame.start)
            {
                let record = frame.record().map_err(Failure::at(&folder))?;
                let unseen = record.get(seen as usize..).unwrap_or_default();
                let flow = visit(unseen)?;
                self.position += unseen.len() as u64;
                self.place = Some(frames.place);
                if self.position >= target {
                    return Ok(TailEnd::Reached);
                }
                if flow.is_break() {
                    return Ok(TailEnd::Stopped);
                }
            }
            self.place = Some(self.start_of(frames.place.segment + 1));
        }
        Ok(TailEnd::Reached)
    }

    fn start_of(&self, segment: u64) -> Place {
        Place { seed: self.seed, segment, offset: 0 }
    }

    fn open(&self, place: Place) -> io::Result<Option<Frames>> {
        for folder in &self.folders {
            let mut file = match File::open(segment::path(folder, place.segment)) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                file => file?,
            };
            file.seek(SeekFrom::Start(place.offset))?;
            let file = BufReader::with_capacity(BUFFER_LEN, file);
            return Ok(Some(Frames { file, place, buffer: Vec::new() }));
        }
        Ok(None)
    }

    /// Finds the newest segment that starts by the position.
    fn search(&self) -> Result<Option<Place>, Failure> {
        let mut numbers = Vec::new();
        for folder in &self.folders {
            numbers.extend(segment::list(folder)?.into_iter().map(|(number, _)| number));
        }
        numbers.sort_unstable();
        let starts_in_time = |place| -> io::Result<bool> {
            let Some(mut frames) = self.open(place)? else { return Ok(false) };
            Ok(frames.next()?.is_some_and(|frame| frame.start <= self.position))
        };
        for place in numbers.into_iter().rev().map(|number| self.start_of(number)) {
            if starts_in_time(place).map_err(Failure::at(&self.folders[0]))? {
                return Ok(Some(place));
            }
        }
        Ok(None)
    }
}
