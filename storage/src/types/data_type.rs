//! What the rest of the store needs from every type. Nothing has a default, so the compiler asks a
//! new type for all of it.

use std::io::{BufRead, Write};
use std::ops::Range;

use thermocline_proto::rdb::{self, ValueWriter, Version};

use crate::base::error::{Failure, Result, Stop};
use crate::base::row::{Id, RowKey};
use crate::base::units::{KB, Millis};
use crate::engine::entry::{Entry, ExpiringElements};
use crate::engine::txn::Txn;
use crate::engine::txn::view::View;
use crate::types::digest::Digest;
use crate::types::rdb::Transfer;
use crate::types::verify::{Parts, Stored};

/// The [`DataType::REDIS_NUMBER`] of every type that Redis has in a module.
pub(super) const MODULE_NUMBER: u32 = 5;

/// Every `entry` that is passed here exists and is of this type, except in [`DataType::load_rdb`].
pub(crate) trait DataType {
    /// Redis's number for the type, which is part of a digest.
    const REDIS_NUMBER: u32;

    /// Present if the value's elements can have deadlines of their own.
    const EXPIRING_ELEMENTS: Option<ExpiringElements>;

    /// The bytes of the rows under the value's id, judging by `samples` of each structure.
    fn estimate_parts(view: &mut View<'_>, entry: &Entry, samples: u64) -> Result<u64>;

    /// Copies the rows under the value's id to the new id `to`, if finding them one by one is better
    /// than a scan of the disk.
    fn copy_parts(txn: &mut Txn<'_>, entry: &Entry, to: Id) -> Result<Copied>;

    /// Mixes the value into `digest`, as Redis's `DEBUG DIGEST` does.
    fn add_to_digest(view: &mut View<'_>, entry: Entry, digest: &mut Digest) -> Result<()>;

    /// The oldest version of RDB that can hold all of the value.
    fn oldest_rdb_version(view: &mut View<'_>, entry: &Entry) -> Result<Version>;

    fn save_rdb(view: &mut View<'_>, entry: Entry, out: ValueWriter<'_, impl Write>) -> Transfer;

    /// Replaces whatever `entry` holds. An empty collection leaves it absent.
    fn load_rdb(
        txn: &mut Txn<'_>,
        entry: &mut Entry,
        value: rdb::Value<'_, impl BufRead>,
        deadline: Option<Millis>,
    ) -> Transfer;

    /// Verifies a value for `thermocline check`, and visits each of its rows once. It decodes them by
    /// itself, from the documented format, and trusts no byte.
    fn verify(parts: &Parts<'_>, stored: Stored<'_>) -> Result<(), Failure>;

    /// Finishes a bulk removal that a crash interrupted, from what it last passed to
    /// [`Txn::removal_step`].
    fn resume_removal(
        txn: &mut Txn<'_>,
        entry: Entry,
        tree: &[u8],
        ranks: Range<u64>,
    ) -> Result<()>;

    /// The row that a command will probably read after the key's own, for prefetching. `body` was
    /// found by a guess, so it may belong to another key and must not be trusted.
    fn likely_row(seed: u64, id: Id, body: &[u8], guess: Guess<'_>) -> LikelyRow;
}

/// The key and the element that a command will probably use, for warming the processor's cache. A
/// wrong guess does no harm.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Guess<'a> {
    pub db: u32,
    pub key: &'a [u8],
    pub field: &'a [u8],
    pub member: &'a [u8],
    /// Whether a list command works at the tail rather than the head.
    pub is_at_back: bool,
}

/// What [`DataType::copy_parts`] has done.
pub(crate) enum Copied {
    All,
    Nothing,
}

/// A collection with more elements is copied by a scan, which reads and writes the disk in order.
pub(super) const WALKED_COPY_MAX: u64 = 32 * KB as u64;

pub(crate) enum LikelyRow {
    SubKey(RowKey),
    Node(RowKey),
    Unknown,
}

/// What [`DataType::resume_removal`] returns for a type that never removes in steps.
pub(super) fn no_such_removal() -> Result<()> {
    Err(Stop::inconsistent("a removal names a key of another type"))
}

/// The most bytes of a Bloom filter or a JSON document that stay in one row. A longer row is costly
/// to read cold, and to scan.
pub(super) fn packed_len_max(view: &View<'_>) -> usize {
    view.options().string_inline_size.min(16 * KB)
}
