//! Strings.
//!
//! ```text
//! short    body: the bytes
//! chunked  body: length (6) | chunk size (6)      a row for each chunk: its bytes
//! ```
//!
//! A chunk is stored without its trailing zeros, and not at all if it has nothing else. So a change
//! touches one chunk however long the string is, and empty stretches take no space.
//!
//! A string that is set whole is likely to be read and replaced whole too. So up to a limit it gets
//! a single chunk of its own size, until something changes a part of it.

pub(super) mod bitmap;
mod data_type;

use std::borrow::Cow;
use std::convert::Infallible;
use std::ops::{ControlFlow, Range};

use crate::base::error::{Result, Stop};
use crate::base::header::Header;
use crate::base::kind::Kind;
use crate::base::options::Options;
use crate::base::row::{Part, RowKey, U48_LEN, Value, read_u48, u48};
use crate::base::units::Millis;
use crate::engine::entry::Entry;
use crate::engine::txn::Txn;
use crate::engine::txn::view::View;

/// Chunks that one load fetches.
const READ_AHEAD: u64 = 64;

/// After `SPARSE_GAP` missing chunks in a row, with more than `SPARSE_REST` to go, an ordered scan
/// finds the remaining chunks faster than a lookup of each. A scan detaches the command, so it does
/// not pay for short strings.
const SPARSE_GAP: u64 = 8;
const SPARSE_REST: u64 = 256;

/// Processing this many bytes counts as one unit of work, since it takes about as long as finding a
/// row.
pub(super) const BYTES_PER_WORK: u64 = 1024;

/// A string of up to this many chunks' length is set as a single one.
const WHOLE_CHUNKS_MAX: usize = 32;

static ZEROS: [u8; 4096] = [0; 4096];

/// The longest string that lies in its key's row. A new deadline rewrites that row, so a string
/// that has one stays there only if it is no longer than a chunk.
#[inline]
fn inline_len_max(options: &Options, deadline: Option<Millis>) -> usize {
    match deadline {
        Some(_) => options.string_inline_size.min(options.string_chunk_size),
        None => options.string_inline_size,
    }
}

fn whole_len_max(options: &Options) -> usize {
    WHOLE_CHUNKS_MAX * options.string_chunk_size
}

/// A string value.
pub struct StringValue {
    entry: Entry,
}

impl StringValue {
    #[inline]
    pub fn open(view: &mut View<'_>, key: &[u8]) -> Result<Self> {
        Self::of(view.open(key)?)
    }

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
        if bytes.len() <= inline_len_max(txn.options(), deadline) {
            entry.replace(txn, Header::new(Kind::String, deadline), bytes)?;
            return Ok(Self { entry });
        }
        let mut text = Self { entry };
        if bytes.len() <= whole_len_max(txn.options()) {
            text.set_one_chunk(txn, bytes, deadline)?;
        } else {
            text.set_in_chunks(txn, bytes, deadline)?;
        }
        Ok(text)
    }

    /// Gives a string a deadline. A long one first leaves its key's row, so that renewing the
    /// deadline will not write it again.
    pub(super) fn set_deadline(mut self, txn: &mut Txn<'_>, deadline: Millis) -> Result<Entry> {
        let len_max = inline_len_max(txn.options(), Some(deadline));
        if self.inline_bytes().is_some_and(|bytes| bytes.len() > len_max) {
            let bytes = self.entry.body_slice();
            return Ok(Self::set(txn, self.entry, &bytes, Some(deadline))?.entry);
        }
        self.entry.set_deadline(txn, Some(deadline))?;
        Ok(self.entry)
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
        view: &mut View<'_>,
        range: Range<u64>,
        mut visit: impl FnMut(&[u8]),
    ) -> Result<()> {
        if !self.entry.is_sub_keyed() {
            visit(&self.entry.body()[range.start as usize..range.end as usize]);
            return Ok(());
        }
        view.expect_work((range.end - range.start) / BYTES_PER_WORK)?;
        let mut done = range.start;
        let mut visit_at = |offset: u64, piece: &[u8]| {
            for at in (done..offset).step_by(ZEROS.len()) {
                visit(&ZEROS[..ZEROS.len().min((offset - at) as usize)]);
            }
            visit(piece);
            done = offset + piece.len() as u64;
        };
        self.read_stored(view, range.clone(), &mut visit_at)?;
        visit_at(range.end, &[]);
        Ok(())
    }

    /// Passes the whole string to `visit` in pieces, until that fails.
    pub(crate) fn each_piece<E: From<Stop>>(
        &self,
        view: &mut View<'_>,
        mut visit: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        const STRETCH_LEN: u64 = 16 << 20;
        view.expect_work(self.len() / BYTES_PER_WORK)?;
        (0..self.len()).step_by(STRETCH_LEN as usize).try_for_each(|start| {
            let mut outcome = Ok(());
            self.read(view, start..self.len().min(start + STRETCH_LEN), |piece| {
                if outcome.is_ok() {
                    outcome = visit(piece);
                }
            })?;
            outcome
        })
    }

    /// Passes what is stored of `range` to `visit`, each piece with its offset. The rest is zeros.
    #[inline]
    pub(super) fn read_stored(
        &self,
        view: &mut View<'_>,
        range: Range<u64>,
        mut visit: impl FnMut(u64, &[u8]),
    ) -> Result<()> {
        let visit = |offset, piece: &[u8]| {
            visit(offset, piece);
            ControlFlow::<Infallible>::Continue(())
        };
        self.walk(view, range, READ_AHEAD, visit).map(drop)
    }

    /// Like [`StringValue::read_stored`], until `visit` breaks. It reads little ahead at first.
    pub(super) fn search_stored<B>(
        &self,
        view: &mut View<'_>,
        range: Range<u64>,
        visit: impl FnMut(u64, &[u8]) -> ControlFlow<B>,
    ) -> Result<Option<B>> {
        self.walk(view, range, 1, visit)
    }

    /// Visits the stored pieces of `range` until `visit` breaks. It loads `batch` chunks together
    /// at first, and more each time.
    #[inline]
    fn walk<B>(
        &self,
        view: &mut View<'_>,
        range: Range<u64>,
        mut batch: u64,
        mut visit: impl FnMut(u64, &[u8]) -> ControlFlow<B>,
    ) -> Result<Option<B>> {
        let range = range.start..range.end.min(self.len());
        let mut visit = |view: &mut View<'_>, offset: u64, bytes: &[u8]| {
            let start = range.start.max(offset);
            let end = range.end.min(offset + bytes.len() as u64);
            if start >= end {
                return Ok(None);
            }
            view.spend((end - start) / BYTES_PER_WORK)?;
            let piece = &bytes[(start - offset) as usize..(end - offset) as usize];
            Ok(visit(start, piece).break_value())
        };
        if !self.entry.is_sub_keyed() || range.is_empty() {
            return visit(view, 0, self.entry.body());
        }
        let size = self.chunk_size();
        let mut next = range.start / size;
        let end = range.end.div_ceil(size);
        let mut gap = 0;
        while next < end && (gap < SPARSE_GAP || end - next <= SPARSE_REST) {
            let ahead = next..end.min(next + batch);
            self.prefetch_chunks(view, ahead.clone().map(|index| index * size))?;
            next = ahead.end;
            batch = READ_AHEAD.min(batch * 8);
            for index in ahead {
                let chunk = view.get(&self.chunk_row(index))?.unwrap_or_default();
                gap = if chunk.is_empty() { gap + 1 } else { 0 };
                if let Some(found) = visit(view, index * size, &chunk)? {
                    return Ok(Some(found));
                }
            }
        }
        let index_in = |row: &RowKey| read_u48(&row[row.len() - U48_LEN..]);
        let mut most = 1;
        while next < end {
            let prefix = self.entry.part_row(Part::Chunk, &[], &[]);
            let page = view.scan(&prefix, &self.chunk_row(next), most.min(end - next) as usize)?;
            for (row, chunk) in &page.rows {
                if let Some(found) = visit(view, index_in(row) * size, chunk)? {
                    return Ok(Some(found));
                }
            }
            next = page.resume.as_ref().map_or(end, index_in);
            most = end.min(most * 8);
        }
        Ok(None)
    }

    /// Has the chunks that hold the bytes at `offsets` loaded together.
    #[inline]
    pub fn prefetch_chunks(
        &self,
        view: &mut View<'_>,
        offsets: impl Iterator<Item = u64> + Clone,
    ) -> Result<()> {
        if !self.entry.is_sub_keyed() || offsets.clone().nth(1).is_none() {
            return Ok(());
        }
        let offsets = offsets.filter(|offset| *offset < self.len());
        view.prefetch(offsets.map(|offset| self.chunk_row(offset / self.chunk_size())))
    }

    /// The bytes of a string that is not in chunks.
    pub fn inline_bytes(&self) -> Option<&[u8]> {
        (!self.entry.is_sub_keyed()).then(|| self.entry.body())
    }

    /// The bytes that the chunks take, judging by `samples` of them.
    pub(super) fn estimate_chunks(&self, view: &mut View<'_>, samples: u64) -> Result<u64> {
        super::size::extrapolate(self.len().div_ceil(self.chunk_size()), samples, |index| {
            let row = self.chunk_row(index);
            Ok(view.get(&row)?.map_or(0, |chunk| row.len() + chunk.len()))
        })
    }

    /// The whole string in memory, so the caller must bound [`StringValue::len`] first.
    #[inline]
    pub fn bytes(&self, view: &mut View<'_>) -> Result<Cow<'_, [u8]>> {
        self.head(view, u64::MAX)
    }

    /// The first `most` bytes, or all if there are fewer.
    #[inline]
    pub fn head(&self, view: &mut View<'_>, most: u64) -> Result<Cow<'_, [u8]>> {
        let len = self.len().min(most);
        if !self.entry.is_sub_keyed() {
            return Ok(self.entry.body()[..len as usize].into());
        }
        view.expect_work(len / BYTES_PER_WORK)?;
        let mut bytes = Vec::with_capacity(len as usize);
        self.read(view, 0..len, |piece| bytes.extend_from_slice(piece))?;
        Ok(bytes.into())
    }

    /// Overwrites from `offset` on, creating the key and padding with zeros as needed.
    pub fn write(&mut self, txn: &mut Txn<'_>, offset: u64, bytes: &[u8]) -> Result<()> {
        let deadline = self.entry.deadline();
        let is_inline = !self.entry.is_sub_keyed();
        if is_inline && offset + bytes.len() as u64 <= txn.options().string_inline_size as u64 {
            if !self.exists() {
                self.entry.replace(txn, Header::new(Kind::String, None), &[])?;
            }
            let (range, inserted) = overwrite(self.entry.body().len(), offset as usize, bytes);
            return self.entry.splice(txn, range, &inserted);
        }
        if is_inline
            || (self.has_one_chunk() && self.chunk_size() > txn.options().string_chunk_size as u64)
        {
            let old = self.bytes(txn)?.into_owned();
            self.set_in_chunks(txn, &old, deadline)?;
        }
        self.write_chunks(txn, offset, bytes)
    }

    /// Pads the string with zeros, if it is shorter than `len`.
    pub fn grow(&mut self, txn: &mut Txn<'_>, len: u64) -> Result<()> {
        if len > self.len() { self.write(txn, len - 1, &[0]) } else { Ok(()) }
    }

    /// Sets the string to `result`, keeping its deadline. `edits`, if known, are the splices that
    /// turn the old string into `result`. Where possible, only they are written.
    pub fn patch<'e>(
        mut self,
        txn: &mut Txn<'_>,
        result: &[u8],
        edits: Option<impl Iterator<Item = (Range<usize>, &'e [u8])> + Clone>,
    ) -> Result<()> {
        let is_inline = self.exists()
            && !self.entry.is_sub_keyed()
            && result.len() <= txn.options().string_inline_size;
        let keeps_len = |(range, bytes): (Range<usize>, &[u8])| range.len() == bytes.len();
        match edits {
            Some(mut edits) if is_inline => {
                edits.try_for_each(|(range, bytes)| self.entry.splice(txn, range, bytes))
            }
            Some(mut edits) if self.exists() && edits.clone().all(keeps_len) => {
                edits.try_for_each(|(range, bytes)| self.write(txn, range.start as u64, bytes))
            }
            _ => {
                let deadline = self.entry.deadline();
                Self::set(txn, self.entry, result, deadline).map(drop)
            }
        }
    }

    fn has_one_chunk(&self) -> bool {
        self.entry.kind() == Some(Kind::String)
            && self.entry.is_sub_keyed()
            && self.len() <= self.chunk_size()
    }

    fn set_one_chunk(
        &mut self,
        txn: &mut Txn<'_>,
        bytes: &[u8],
        deadline: Option<Millis>,
    ) -> Result<()> {
        let size = bytes.len().max(txn.options().string_chunk_size);
        let body = [u48(bytes.len() as u64), u48(size as u64)];
        if self.has_one_chunk() {
            // The new chunk takes the old one's row, which leaves nothing to the sweeper.
            self.entry.set_deadline(txn, deadline)?;
            self.entry.splice(txn, 0..2 * U48_LEN, body.as_flattened())?;
        } else {
            self.take_new_id(txn, body, deadline)?;
        }
        self.entry.put_part(txn, &self.chunk_row(0), without_trailing_zeros(bytes).into())
    }

    fn set_in_chunks(
        &mut self,
        txn: &mut Txn<'_>,
        bytes: &[u8],
        deadline: Option<Millis>,
    ) -> Result<()> {
        self.take_new_id(txn, [u48(0), u48(txn.options().string_chunk_size as u64)], deadline)?;
        self.write_chunks(txn, 0, bytes)
    }

    fn take_new_id(
        &mut self,
        txn: &mut Txn<'_>,
        body: [[u8; U48_LEN]; 2],
        deadline: Option<Millis>,
    ) -> Result<()> {
        let header = Header { id: Some(txn.allocate_id()), ..Header::new(Kind::String, deadline) };
        self.entry.replace(txn, header, body.as_flattened())
    }

    fn write_chunks(&mut self, txn: &mut Txn<'_>, mut offset: u64, mut bytes: &[u8]) -> Result<()> {
        let size = self.chunk_size();
        let old_len = self.len();
        let end = offset + bytes.len() as u64;
        self.entry.record(txn)?;
        while !bytes.is_empty() {
            let index = offset / size;
            let start = (offset % size) as usize;
            let (piece, rest) = bytes.split_at(bytes.len().min(size as usize - start));
            let row = self.chunk_row(index);
            let is_beyond_end = index * size >= old_len;
            if is_beyond_end || piece.len() == size as usize {
                let piece = without_trailing_zeros(piece);
                if !piece.is_empty() || !is_beyond_end {
                    let padding = vec![0; if piece.is_empty() { 0 } else { start }];
                    self.entry.put_part(txn, &row, Value::from_parts(&[&padding, piece]))?;
                }
            } else {
                self.edit_chunk(txn, &row, start, piece)?;
            }
            offset += piece.len() as u64;
            bytes = rest;
        }
        if end > old_len { self.entry.splice(txn, 0..U48_LEN, &u48(end)) } else { Ok(()) }
    }

    fn edit_chunk(
        &mut self,
        txn: &mut Txn<'_>,
        row: &RowKey,
        start: usize,
        piece: &[u8],
    ) -> Result<()> {
        let chunk = txn.get(row)?.unwrap_or_default();
        let len = chunk.len();
        let trimmed = without_trailing_zeros(piece);
        let (range, inserted) = if start + piece.len() < len {
            overwrite(len, start, piece)
        } else if trimmed.is_empty() {
            (without_trailing_zeros(&chunk[..start.min(len)]).len()..len, Cow::default())
        } else {
            (start.min(len)..len, overwrite(len, start, trimmed).1)
        };
        drop(chunk);
        if range.is_empty() && inserted.is_empty() {
            Ok(())
        } else if range.len() == len {
            self.entry.put_part(txn, row, Value::from(&*inserted))
        } else {
            self.entry.splice_part(txn, row, range, &inserted).map(drop)
        }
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

fn without_trailing_zeros(mut bytes: &[u8]) -> &[u8] {
    while let Some(rest) = bytes.strip_suffix(&[0; 32]) {
        bytes = rest;
    }
    &bytes[..bytes.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1)]
}
