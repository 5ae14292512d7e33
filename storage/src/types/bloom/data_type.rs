//! What every type provides, for Bloom filters: size, digest, RDB and checking.

use std::io::{BufRead, Write};
use std::ops::Range;

use thermocline_proto::bloom::Chain;
use thermocline_proto::rdb::{self, Piece, ValueWriter, Version};

use super::{Bloom, Builder, chunk_row};
use crate::base::error::{Failure, Result};
use crate::base::row::{Id, Part};
use crate::base::units::Millis;
use crate::engine::entry::{Entry, ExpiringElements};
use crate::engine::txn::Txn;
use crate::engine::txn::view::View;
use crate::types::data_type::{Copied, DataType, Guess, LikelyRow, MODULE_NUMBER, no_such_removal};
use crate::types::digest::Digest;
use crate::types::rdb::{Transfer, misplaced};
use crate::types::size::extrapolate;
use crate::types::verify::fields::Fields;
use crate::types::verify::{Parts, Stored, each_row, require};

impl DataType for Bloom {
    const REDIS_NUMBER: u32 = MODULE_NUMBER;
    const EXPIRING_ELEMENTS: Option<ExpiringElements> = None;

    fn estimate_parts(view: &mut View<'_>, entry: &Entry, samples: u64) -> Result<u64> {
        let bloom = Self::stored(entry.clone())?;
        let Some((id, size)) = bloom.chunks() else { return Ok(0) };
        extrapolate(bloom.chain.bytes().div_ceil(size), samples, |index| {
            let row = chunk_row(id, index);
            Ok(view.get(&row)?.map_or(0, |chunk| row.len() + chunk.len()))
        })
    }

    /// RedisBloom adds nothing to a digest.
    fn copy_parts(_: &mut Txn<'_>, _: &Entry, _: Id) -> Result<Copied> {
        Ok(Copied::Nothing)
    }

    fn add_to_digest(_: &mut View<'_>, _: Entry, _: &mut Digest) -> Result<()> {
        Ok(())
    }

    fn oldest_rdb_version(_: &mut View<'_>, _: &Entry) -> Result<Version> {
        Ok(Version::OLDEST)
    }

    fn save_rdb(view: &mut View<'_>, entry: Entry, out: ValueWriter<'_, impl Write>) -> Transfer {
        let bloom = Self::stored(entry)?;
        let mut end = 0;
        out.bloom(&bloom.chain, |out, filter| {
            end += filter.bytes;
            bloom.read(view, end - filter.bytes..end, |piece| -> Transfer { Ok(out.push(piece)?) })
        })
    }

    fn load_rdb(
        txn: &mut Txn<'_>,
        entry: &mut Entry,
        value: rdb::Value<'_, impl BufRead>,
        deadline: Option<Millis>,
    ) -> Transfer {
        let mut builder = Builder::new(txn);
        let mut chain = None;
        value.read(|piece| -> Transfer {
            match piece {
                Piece::Bits(bytes) => builder.push(txn, bytes)?,
                Piece::Chain(read) => chain = Some(read.clone()),
                _ => misplaced(piece),
            }
            Ok(())
        })?;
        let chain = chain.expect("a filter's last piece is its chain");
        Ok(builder.finish(txn, entry, &chain, deadline)?)
    }

    fn verify(parts: &Parts<'_>, stored: Stored<'_>) -> Result<(), Failure> {
        let chain = Chain::decode(stored.body).filter(|chain| chain.validate().is_ok());
        let chain = chain.ok_or_else(|| Failure::new("its chain of filters is invalid"))?;
        let mut body = Fields(stored.body);
        require!(body.bytes(chain.encoded_len())? == chain.encode(), "a filter has two sizes");
        let Some(id) = stored.header.id else {
            body.bytes(chain.bytes() as usize)?;
            return body.end();
        };
        let size = body.u48()?;
        body.end()?;
        require!(size > 0, "its chunks have no size");
        let prefix = Part::Chunk.row(id, &[], &[]);
        each_row(parts.cold, &prefix, |row, chunk| {
            let mut key = Fields(&row[prefix.len()..]);
            let index = key.u48()?;
            key.end()?;
            require!(chunk.len() as u64 == size, "chunk {index} is not {size} bytes long");
            require!(index < chain.bytes().div_ceil(size), "chunk {index} is in no filter");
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
