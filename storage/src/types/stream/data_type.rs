//! What every type provides, for streams: size, digest, RDB and checking.

use std::io::{BufRead, Write};
use std::ops::Range;

use thermocline_proto::rdb::{self, ValueWriter, Version};

use super::{ENTRIES, Index, Stream};
use crate::base::error::{Failure, Result};
use crate::base::row::{Id, Part, U48_LEN, U48_MAX, u48};
use crate::base::units::Millis;
use crate::btree::{Direction, Order, Tree};
use crate::engine::entry::{Entry, ExpiringElements};
use crate::engine::txn::Txn;
use crate::engine::txn::view::View;
use crate::types::data_type::{Copied, DataType, Guess, LikelyRow};
use crate::types::digest::Digest;
use crate::types::rdb::{Transfer, finish_load};
use crate::types::size::estimate_tree;
use crate::types::verify::{Parts, Stored, require};

impl DataType for Stream {
    const REDIS_NUMBER: u32 = 6;
    const EXPIRING_ELEMENTS: Option<ExpiringElements> = None;

    fn estimate_parts(view: &mut View<'_>, entry: &Entry, samples: u64) -> Result<u64> {
        // The trees after that of the entries are found by a scan. Their names all have one length.
        let prefix = entry.part_row(Part::Node, &[], &[]);
        let mut from = Some(prefix.join(&[&[Index::Entries as u8 + 1]]));
        let mut size = estimate_tree(view, entry, ENTRIES, samples, None)?;
        while let Some(start) = from {
            let page = view.scan(&prefix, &start, 16)?;
            from = page.resume;
            if let Some(node) = page.rows.keys().next() {
                let name = &node[prefix.len()..node.len() - U48_LEN];
                size +=
                    estimate_tree(view, entry, Tree::named(name, Order::Sorted), samples, None)?;
                from = Some(prefix.join(&[name, &u48(U48_MAX)]));
            }
        }
        Ok(size)
    }

    fn copy_parts(_: &mut Txn<'_>, _: &Entry, _: Id) -> Result<Copied> {
        Ok(Copied::Nothing)
    }

    fn add_to_digest(view: &mut View<'_>, entry: Entry, digest: &mut Digest) -> Result<()> {
        let stream = Self::of(entry)?;
        view.spend(stream.summary().len)?;
        stream.each_entry(view, 0..stream.summary().len, Direction::Forward, |entry| {
            digest.append(format!("{}.{}", entry.id().ms, entry.id().seq).as_bytes());
            for text in entry.texts() {
                digest.append(text);
            }
            Ok(())
        })
    }

    fn oldest_rdb_version(view: &mut View<'_>, entry: &Entry) -> Result<Version> {
        Self::of(entry.clone())?.rdb_version(view)
    }

    fn save_rdb(view: &mut View<'_>, entry: Entry, out: ValueWriter<'_, impl Write>) -> Transfer {
        Self::of(entry)?.write_rdb(view, out)
    }

    fn load_rdb(
        txn: &mut Txn<'_>,
        entry: &mut Entry,
        value: rdb::Value<'_, impl BufRead>,
        deadline: Option<Millis>,
    ) -> Transfer {
        *entry = Self::load(txn, entry.clone(), value)?;
        finish_load(txn, entry, Some(0), deadline)
    }

    fn verify(parts: &Parts<'_>, stored: Stored<'_>) -> Result<(), Failure> {
        require!(stored.header.id.is_some(), "a stream lacks its collection id");
        super::verify::verify(parts, stored.body, stored.removal)
    }

    fn resume_removal(
        txn: &mut Txn<'_>,
        entry: Entry,
        tree: &[u8],
        ranks: Range<u64>,
    ) -> Result<()> {
        Self::of(entry)?.resume_purge(txn, tree, ranks)
    }

    #[inline]
    fn likely_row(_: u64, _: Id, _: &[u8], _: Guess<'_>) -> LikelyRow {
        LikelyRow::Unknown
    }
}
