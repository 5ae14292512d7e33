//! What every type provides, for sets: size, digest, RDB and checking.

use std::io::{BufRead, Write};
use std::ops::Range;

use thermocline_proto::number::parse_i64;
use thermocline_proto::rdb::{self, Piece, ValueWriter, Version};

use super::{Set, SetBuilder};
use crate::base::error::{Failure, Result};
use crate::base::kind::Kind;
use crate::base::row::Id;
use crate::base::units::{KB, Millis};
use crate::btree::{Order, Tree};
use crate::engine::entry::{Entry, ExpiringElements};
use crate::engine::txn::Txn;
use crate::engine::txn::view::View;
use crate::types::data_type::{Copied, DataType, Guess, LikelyRow, WALKED_COPY_MAX};
use crate::types::digest::Digest;
use crate::types::rdb::{Transfer, finish_load, misplaced};
use crate::types::size::estimate_tree;
use crate::types::verify::fields::Fields;
use crate::types::verify::tree::walk;
use crate::types::verify::{Distinct, Parts, Stored, quoted, require};

impl DataType for Set {
    const REDIS_NUMBER: u32 = 2;
    const EXPIRING_ELEMENTS: Option<ExpiringElements> = None;

    fn estimate_parts(view: &mut View<'_>, entry: &Entry, samples: u64) -> Result<u64> {
        estimate_tree(view, entry, Tree::of_key(Kind::Set, Order::Sorted), samples, None)
    }

    fn copy_parts(txn: &mut Txn<'_>, entry: &Entry, to: Id) -> Result<Copied> {
        let len = Tree::len_of_key(entry);
        if len > WALKED_COPY_MAX {
            return Ok(Copied::Nothing);
        }
        super::INDEX.copy(txn, entry, to, |_, _| Ok(()))?;
        Ok(Copied::All)
    }

    fn add_to_digest(view: &mut View<'_>, entry: Entry, digest: &mut Digest) -> Result<()> {
        let set = Self::of(entry)?;
        let mut members = set.members(0..set.len());
        while let Some(member) = members.next(view)? {
            view.spend(1 + (member.len() / KB) as u64)?;
            digest.include(member);
        }
        Ok(())
    }

    fn oldest_rdb_version(_: &mut View<'_>, _: &Entry) -> Result<Version> {
        Ok(Version::OLDEST)
    }

    fn save_rdb(view: &mut View<'_>, entry: Entry, out: ValueWriter<'_, impl Write>) -> Transfer {
        let set = Self::of(entry)?;
        let mut out = out.set(set.len())?;
        let mut members = set.members(0..set.len());
        while let Some(member) = members.next(view)? {
            out.push(member)?;
        }
        Ok(())
    }

    fn load_rdb(
        txn: &mut Txn<'_>,
        entry: &mut Entry,
        value: rdb::Value<'_, impl BufRead>,
        deadline: Option<Millis>,
    ) -> Transfer {
        let mut set = SetBuilder::default();
        value.read(|piece| -> Transfer {
            let Piece::Element(member) = piece else { misplaced(piece) };
            Ok(set.add(txn, member)?)
        })?;
        let len = set.try_store(txn, entry)?;
        finish_load(txn, entry, len, deadline)
    }

    fn verify(parts: &Parts<'_>, stored: Stored<'_>) -> Result<(), Failure> {
        if stored.header.id.is_none() {
            return verify_packed(parts, stored.body);
        }
        walk(parts, &[], stored.body, Order::Sorted, &mut |item| parts.name_in(item).map(drop))
            .map(drop)
    }

    fn resume_removal(
        txn: &mut Txn<'_>,
        entry: Entry,
        tree: &[u8],
        ranks: Range<u64>,
    ) -> Result<()> {
        // In place of a tree's name, a set has saved what it needs to repeat its random draw.
        Self::of(entry)?.resume_pop(txn, tree, ranks.start)
    }

    #[inline]
    fn likely_row(_: u64, _: Id, _: &[u8], _: Guess<'_>) -> LikelyRow {
        LikelyRow::Unknown
    }
}

fn verify_packed(parts: &Parts<'_>, body: &[u8]) -> Result<(), Failure> {
    let mut members = Distinct::default();
    let mut last_number = None;
    walk(parts, &[], body, Order::Positional, &mut |item| {
        let mut item = Fields(item);
        let tag = item.byte()?;
        let member = item.0;
        require!(tag <= 1, "{} has the tag {tag}", quoted(member));
        if tag == 0 {
            let number = parse_i64(member);
            require!(number > last_number, "{} is not in numeric order", quoted(member));
            last_number = number;
        }
        members.add(member)
    })
    .map(drop)
}
