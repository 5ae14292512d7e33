//! Strings.
//!
//! ```text
//! short    body: the bytes
//! chunked  body: length (6) | chunk size (6)      a row for each chunk: its bytes
//! ```
//!
//! A chunk may be short or missing; the rest of it is zeros. So a change touches one chunk however
//! long the string is, and empty stretches take no space.

use std::borrow::Cow;
use std::ops::Range;

use super::Part;
use crate::entry::{Entry, Header, Kind};
use crate::error::Result;
use crate::row::{Millis, RowKey, U48_LEN, read_u48, u48};
use crate::txn::Txn;

/// Chunks that one load fetches.
const READ_AHEAD: u64 = 64;

static ZEROS: [u8; 4096] = [0; 4096];

/// A string value.
pub struct Text {
    entry: Entry,
}

impl Txn<'_> {
    #[inline]
    pub fn text(&mut self, key: &[u8]) -> Result<Text> {
        Text::of(self.open(key)?)
    }
}

impl Text {
    #[inline]
    pub fn of(entry: Entry) -> Result<Self> {
        Ok(Self { entry: entry.expect(Kind::String)? })
    }

    /// Makes a key a string, whatever it held.
    #[inline]
    pub fn set(
        txn: &mut Txn<'_>,
        mut entry: Entry,
        bytes: &[u8],
        deadline: Option<Millis>,
    ) -> Result<Self> {
        if bytes.len() <= txn.options().string_inline_size {
            entry.replace(txn, Header::new(Kind::String, deadline), bytes)?;
            return Ok(Self { entry });
        }
        Self::start_chunked(txn, &mut entry, deadline)?;
        let mut text = Self { entry };
        text.write_chunks(txn, 0, bytes)?;
        Ok(text)
    }

    pub fn entry(&mut self) -> &mut Entry {
        &mut self.entry
    }

    pub fn into_entry(self) -> Entry {
        self.entry
    }

    pub fn exists(&self) -> bool {
        self.entry.exists()
    }

    #[inline]
    pub fn len(&self) -> u64 {
        let body = self.entry.body();
        if self.entry.is_sub_keyed() { read_u48(body) } else { body.len() as u64 }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Passes `range`, which must lie within the string, to `visit` in pieces.
    #[inline]
    pub fn read(
        &self,
        txn: &mut Txn<'_>,
        range: Range<u64>,
        mut visit: impl FnMut(&[u8]),
    ) -> Result<()> {
        if !self.entry.is_sub_keyed() {
            visit(&self.entry.body()[range.start as usize..range.end as usize]);
            return Ok(());
        }
        let size = self.chunk_size();
        let chunks = range.start / size..range.end.div_ceil(size);
        txn.expect_work(chunks.end - chunks.start)?;
        for index in chunks.clone() {
            if (index - chunks.start).is_multiple_of(READ_AHEAD) {
                let ahead = index..chunks.end.min(index + READ_AHEAD);
                txn.prefetch(ahead.map(|index| self.chunk_row(index)))?;
            }
            let chunk = txn.get(&self.chunk_row(index))?.unwrap_or_default();
            txn.spend(size / 1024)?;
            let start = range.start.saturating_sub(index * size) as usize;
            let end = (range.end - index * size).min(size) as usize;
            let stored = &chunk[start.min(chunk.len())..end.min(chunk.len())];
            visit(stored);
            for at in (start + stored.len()..end).step_by(ZEROS.len()) {
                visit(&ZEROS[..ZEROS.len().min(end - at)]);
            }
        }
        Ok(())
    }

    /// The whole string in memory, so the caller must bound [`Text::len`] first.
    #[inline]
    pub fn bytes(&self, txn: &mut Txn<'_>) -> Result<Cow<'_, [u8]>> {
        if !self.entry.is_sub_keyed() {
            return Ok(self.entry.body().into());
        }
        let mut bytes = Vec::new();
        self.read(txn, 0..self.len(), |piece| bytes.extend_from_slice(piece))?;
        Ok(bytes.into())
    }

    /// Overwrites from `offset` on, creating the key and padding with zeros as needed.
    pub fn write(&mut self, txn: &mut Txn<'_>, offset: u64, bytes: &[u8]) -> Result<()> {
        if !self.entry.is_sub_keyed() {
            if offset + bytes.len() as u64 <= txn.options().string_inline_size as u64 {
                if !self.exists() {
                    self.entry.replace(txn, Header::new(Kind::String, None), &[])?;
                }
                let (range, inserted) = overwrite(self.entry.body().len(), offset as usize, bytes);
                return self.entry.splice(txn, range, &inserted);
            }
            let (old, deadline) = (self.entry.body_slice(), self.entry.deadline());
            Self::start_chunked(txn, &mut self.entry, deadline)?;
            self.write_chunks(txn, 0, &old)?;
        }
        self.write_chunks(txn, offset, bytes)
    }

    fn start_chunked(txn: &mut Txn<'_>, entry: &mut Entry, deadline: Option<Millis>) -> Result<()> {
        let header = Header { id: Some(txn.allocate_id()), ..Header::new(Kind::String, deadline) };
        let body = [u48(0), u48(txn.options().string_chunk_size as u64)];
        entry.replace(txn, header, body.as_flattened())
    }

    fn write_chunks(&mut self, txn: &mut Txn<'_>, mut offset: u64, mut bytes: &[u8]) -> Result<()> {
        let (size, old_len, end) = (self.chunk_size(), self.len(), offset + bytes.len() as u64);
        self.entry.record(txn)?;
        while !bytes.is_empty() {
            let (index, start) = (offset / size, (offset % size) as usize);
            let (piece, rest) = bytes.split_at(bytes.len().min(size as usize - start));
            let (row, is_beyond_end) = (self.chunk_row(index), index * size >= old_len);
            let stored_len = if is_beyond_end || piece.len() == size as usize {
                None
            } else {
                txn.get(&row)?.map(|chunk| chunk.len())
            };
            if let Some(stored_len) = stored_len {
                let (range, inserted) = overwrite(stored_len, start, piece);
                self.entry.splice_part(txn, &row, range, &inserted)?;
            } else {
                let (_, chunk) = overwrite(0, start, piece);
                let used = chunk.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1);
                if used > 0 || !is_beyond_end {
                    self.entry.put_part(txn, &row, chunk[..used].into())?;
                }
            }
            (offset, bytes) = (offset + piece.len() as u64, rest);
        }
        if end > old_len { self.entry.splice(txn, 0..U48_LEN, &u48(end)) } else { Ok(()) }
    }

    fn chunk_size(&self) -> u64 {
        read_u48(&self.entry.body()[U48_LEN..])
    }

    fn chunk_row(&self, index: u64) -> RowKey {
        self.entry.part_row(Part::Chunk, &u48(index), &[])
    }
}

/// The splice that puts `bytes` at `offset` of `len` stored bytes.
fn overwrite(len: usize, offset: usize, bytes: &[u8]) -> (Range<usize>, Cow<'_, [u8]>) {
    if offset <= len {
        return (offset..len.min(offset + bytes.len()), bytes.into());
    }
    (len..len, [&vec![0; offset - len], bytes].concat().into())
}
