//! The earlier [`Changes`] of a transaction that has too many for memory. They wait in an unnamed
//! file, and are announced a piece at a time once it has committed.
//!
//! ```text
//! a change:  its cause's number (4) | database (4) | key length (4) | key
//! ```

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::base::error::Failure;
use crate::engine::changes::{Cause, Changes};
use crate::engine::sorter::scratch_space;

struct Piece {
    /// The places of its changes in the transaction's list.
    places: Range<usize>,
    /// Where it lies in the file.
    span: Range<u64>,
}

#[derive(Default)]
pub(super) struct ChangeSpool {
    file: Option<File>,
    pieces: Vec<Piece>,
    /// The distinct causes, of which there are few.
    causes: Vec<Cause>,
}

fn failed(error: io::Error) -> Failure {
    Failure::new(format_args!("cannot keep a transaction's changes on disk: {error}"))
}

impl ChangeSpool {
    pub fn is_empty(&self) -> bool {
        self.pieces.is_empty()
    }

    /// Moves all that `changes` has in memory to the file, which is created in `directory`.
    pub fn take_from(&mut self, changes: &mut Changes, directory: &Path) -> Result<(), Failure> {
        let places = changes.places();
        let mut bytes = Vec::new();
        for (cause, db, key) in changes.causes(places.clone()) {
            let number = self.causes.iter().position(|known| *known == cause);
            let number = number.unwrap_or_else(|| {
                self.causes.push(cause);
                self.causes.len() - 1
            });
            bytes
                .extend([number as u32, db, key.len() as u32].map(u32::to_le_bytes).as_flattened());
            bytes.extend_from_slice(key);
        }
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(tempfile::tempfile_in(directory).map_err(failed)?),
        };
        if bytes.len() as u64 > scratch_space(file).map_err(failed)? {
            return Err(crate::base::disk::Limit::Volume.into());
        }
        let start = self.pieces.last().map_or(0, |piece| piece.span.end);
        file.write_all_at(&bytes, start).map_err(failed)?;
        *changes = Changes::starting_at(places.end);
        self.pieces.push(Piece { places, span: start..start + bytes.len() as u64 });
        Ok(())
    }

    /// Keeps the first `len` changes, of those here and those in `changes`.
    pub fn truncate(&mut self, changes: &mut Changes, len: usize) {
        if len >= changes.places().start {
            return changes.truncate(len);
        }
        *changes = Changes::starting_at(len);
        self.pieces.retain(|piece| piece.places.start < len);
        if let Some(last) = self.pieces.last_mut() {
            last.places.end = len;
        }
    }

    /// Reads the pieces back, in order.
    pub fn pieces(&self) -> impl Iterator<Item = Result<Changes, Failure>> {
        self.pieces.iter().map(|piece| self.read(piece).map_err(failed))
    }

    fn read(&self, piece: &Piece) -> io::Result<Changes> {
        let mut bytes = vec![0; (piece.span.end - piece.span.start) as usize];
        let file = self.file.as_ref().ok_or(io::ErrorKind::NotFound)?;
        file.read_exact_at(&mut bytes, piece.span.start)?;
        let mut changes = Changes::starting_at(piece.places.start);
        let mut rest = &bytes[..];
        for _ in piece.places.clone() {
            let [number, db, len] = [0, 1, 2].map(|at| u32::from_le_bytes(rest.as_chunks().0[at]));
            let key;
            (key, rest) = rest[3 * size_of::<u32>()..].split_at(len as usize);
            changes.push(self.causes[number as usize], db, key);
        }
        Ok(changes)
    }
}
