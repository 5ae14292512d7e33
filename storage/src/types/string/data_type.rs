//! What every type provides, for strings: size, digest, RDB and checking.

use std::io::{BufRead, Write};
use std::ops::Range;

use sha1::{Digest as _, Sha1};
use thermocline_proto::rdb::{self, Piece, ValueWriter, Version};

use super::{StringValue, whole_len_max};
use crate::base::error::{Failure, Result, Stop};
use crate::base::row::{Id, Part};
use crate::base::units::{KB, Millis};
use crate::engine::entry::{Entry, ExpiringElements};
use crate::engine::txn::Txn;
use crate::engine::txn::batches::{Placement, read_each};
use crate::engine::txn::view::View;
use crate::types::data_type::{Copied, DataType, Guess, LikelyRow, no_such_removal};
use crate::types::digest::Digest;
use crate::types::rdb::{Transfer, misplaced};
use crate::types::verify::fields::Fields;
use crate::types::verify::{Parts, Stored, each_row, require};

impl DataType for StringValue {
    const REDIS_NUMBER: u32 = 0;
    const EXPIRING_ELEMENTS: Option<ExpiringElements> = None;

    fn estimate_parts(view: &mut View<'_>, entry: &Entry, samples: u64) -> Result<u64> {
        Self::of(entry.clone())?.estimate_chunks(view, samples)
    }

    fn copy_parts(txn: &mut Txn<'_>, entry: &Entry, to: Id) -> Result<Copied> {
        let text = Self::of(entry.clone())?;
        let count = text.len().div_ceil(text.chunk_size());
        if count > super::SPARSE_REST {
            return Ok(Copied::Nothing);
        }
        let chunks = Vec::from_iter((0..count).map(|index| text.chunk_row(index)));
        read_each(txn, &chunks, Placement::Scattered, |txn, row, chunk| {
            chunk.present().map_or(Ok(()), |chunk| txn.duplicate(row, chunk, to))
        })?;
        Ok(Copied::All)
    }

    fn add_to_digest(view: &mut View<'_>, entry: Entry, digest: &mut Digest) -> Result<()> {
        let mut hasher = Sha1::new();
        Self::of(entry)?.each_piece(view, |piece| {
            hasher.update(piece);
            Ok::<_, Stop>(())
        })?;
        digest.append_hashed(hasher);
        Ok(())
    }

    fn oldest_rdb_version(_: &mut View<'_>, _: &Entry) -> Result<Version> {
        Ok(Version::OLDEST)
    }

    fn save_rdb(view: &mut View<'_>, entry: Entry, out: ValueWriter<'_, impl Write>) -> Transfer {
        let string = Self::of(entry)?;
        let mut out = out.text(string.len())?;
        string.each_piece(view, |piece| -> Transfer { Ok(out.push(piece)?) })
    }

    fn load_rdb(
        txn: &mut Txn<'_>,
        entry: &mut Entry,
        value: rdb::Value<'_, impl BufRead>,
        deadline: Option<Millis>,
    ) -> Transfer {
        let whole_len_max = whole_len_max(txn.options()).max(txn.options().string_inline_size);
        let chunk_size = txn.options().string_chunk_size;
        let mut string: Option<Self> = None;
        let mut held = Vec::new();
        let mut append = |txn: &mut Txn<'_>, bytes: &[u8]| match &mut string {
            Some(string) => string.write(txn, string.len(), bytes),
            none => Self::set(txn, entry.clone(), bytes, deadline).map(|it| *none = Some(it)),
        };
        value.read(|piece| -> Transfer {
            let Piece::Text { bytes, is_last } = piece else { misplaced(piece) };
            // Count the bytes as work here, since zeros write no rows and would otherwise cost
            // nothing.
            txn.spend((bytes.len() / KB) as u64)?;
            if is_last && held.is_empty() {
                return Ok(append(txn, bytes)?);
            }
            held.extend_from_slice(bytes);
            // Write only whole chunks until the last piece, so that no chunk has to be read back.
            let ready = held.len() - if is_last { 0 } else { held.len() % chunk_size };
            if is_last || ready > whole_len_max {
                append(txn, &held[..ready])?;
                held.drain(..ready);
            }
            Ok(())
        })?;
        *entry = string.expect("every string has a last piece").into_entry();
        Ok(())
    }

    fn verify(parts: &Parts<'_>, stored: Stored<'_>) -> Result<(), Failure> {
        let Some(id) = stored.header.id else { return Ok(()) };
        let mut body = Fields(stored.body);
        let len = body.u48()?;
        let size = body.u48()?;
        body.end()?;
        require!(size > 0, "its chunks have no size");
        let prefix = Part::Chunk.row(id, &[], &[]);
        each_row(parts.cold, &prefix, |row, chunk| {
            let mut key = Fields(&row[prefix.len()..]);
            let index = key.u48()?;
            key.end()?;
            require!(chunk.len() as u64 <= size, "chunk {index} is longer than {size} bytes");
            let end = index.saturating_mul(size).saturating_add(chunk.len() as u64);
            require!(end <= len, "chunk {index} reaches beyond its {len} bytes");
            parts.count_visit()
        })
    }

    fn resume_removal(_: &mut Txn<'_>, _: Entry, _: &[u8], _: Range<u64>) -> Result<()> {
        no_such_removal()
    }

    #[inline]
    fn likely_row(_: u64, _: Id, _: &[u8], _: Guess<'_>) -> LikelyRow {
        LikelyRow::Unknown
    }
}
