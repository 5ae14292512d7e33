//! What every type provides, for sorted sets: size, digest, RDB and checking.

use std::io::{BufRead, Write};
use std::ops::Range;

use thermocline_proto::number::format_f64_short;
use thermocline_proto::rdb::{self, Piece, ValueWriter, Version};

use super::{SCORE_LEN, SortedSet, SortedSetBuilder, encode};
use crate::base::error::{Failure, Result};
use crate::base::kind::Kind;
use crate::base::row::Id;
use crate::base::units::{KB, Millis};
use crate::btree::{Direction, Order, Tree};
use crate::engine::entry::{Entry, ExpiringElements};
use crate::engine::txn::Txn;
use crate::engine::txn::view::View;
use crate::hot::OnDisk;
use crate::types::data_type::{Copied, DataType, Guess, LikelyRow, WALKED_COPY_MAX};
use crate::types::digest::Digest;
use crate::types::names;
use crate::types::rdb::{Transfer, finish_load, misplaced};
use crate::types::size::estimate_tree;
use crate::types::verify::fields::Fields;
use crate::types::verify::tree::walk;
use crate::types::verify::{Distinct, Parts, Stored, quoted, require};

impl DataType for SortedSet {
    const REDIS_NUMBER: u32 = 3;
    const EXPIRING_ELEMENTS: Option<ExpiringElements> = None;

    fn estimate_parts(view: &mut View<'_>, entry: &Entry, samples: u64) -> Result<u64> {
        let tree = Tree::of_key(Kind::SortedSet, Order::Sorted);
        estimate_tree(view, entry, tree, samples, Some(SCORE_LEN))
    }

    fn copy_parts(txn: &mut Txn<'_>, entry: &Entry, to: Id) -> Result<Copied> {
        let len = Tree::len_of_key(entry);
        if len > WALKED_COPY_MAX {
            return Ok(Copied::Nothing);
        }
        // The nodes are work too, and a copy that is detached midway has been made in vain.
        txn.expect_work(len + len / 2)?;
        super::INDEX.copy(txn, entry, to, |txn, item| {
            let (score, member) = item.split_at(SCORE_LEN);
            txn.put(&names::sub_key_in(txn.store.seed, to, member), score.into(), OnDisk::No)
        })?;
        Ok(Copied::All)
    }

    fn add_to_digest(view: &mut View<'_>, entry: Entry, digest: &mut Digest) -> Result<()> {
        let set = Self::of(entry)?;
        let mut members = set.members(0..set.len(), Direction::Forward);
        while let Some((member, score)) = members.next(view)? {
            view.spend(1 + (member.len() / KB) as u64)?;
            digest.include_digest(Digest::of_pair(member, &format_f64_short(score)));
        }
        Ok(())
    }

    fn oldest_rdb_version(_: &mut View<'_>, _: &Entry) -> Result<Version> {
        Ok(Version::OLDEST)
    }

    fn save_rdb(view: &mut View<'_>, entry: Entry, out: ValueWriter<'_, impl Write>) -> Transfer {
        let set = Self::of(entry)?;
        let mut out = out.sorted_set(set.len())?;
        let mut members = set.members(0..set.len(), Direction::Backward);
        while let Some((member, score)) = members.next(view)? {
            out.push_scored(member, score)?;
        }
        Ok(())
    }

    fn load_rdb(
        txn: &mut Txn<'_>,
        entry: &mut Entry,
        value: rdb::Value<'_, impl BufRead>,
        deadline: Option<Millis>,
    ) -> Transfer {
        let mut set = SortedSetBuilder::new(txn);
        value.read(|piece| -> Transfer {
            let Piece::Scored { member, score } = piece else { misplaced(piece) };
            Ok(set.add(txn, member, score)?)
        })?;
        let len = set.try_store(txn, entry)?;
        finish_load(txn, entry, len, deadline)
    }

    fn verify(parts: &Parts<'_>, stored: Stored<'_>) -> Result<(), Failure> {
        let numbers = encode(f64::NEG_INFINITY)..=encode(f64::INFINITY);
        let mut members = Distinct::default();
        walk(parts, &[], stored.body, Order::Sorted, &mut |item| {
            let mut item = Fields(item);
            let score = item.word()?;
            let member = item.0;
            require!(numbers.contains(&score), "the score of {} is not a number", quoted(member));
            if stored.header.id.is_none() {
                return members.add(member);
            }
            let agrees = *parts.visit_sub_key(member)? == score.to_be_bytes();
            require!(agrees, "the sub-key of {} has another score than the index", quoted(member));
            Ok(())
        })
        .map(drop)
    }

    fn resume_removal(txn: &mut Txn<'_>, entry: Entry, _: &[u8], ranks: Range<u64>) -> Result<()> {
        Self::of(entry)?.remove_range(txn, ranks)
    }

    #[inline]
    fn likely_row(seed: u64, id: Id, _: &[u8], guess: Guess<'_>) -> LikelyRow {
        LikelyRow::SubKey(names::sub_key_in(seed, id, guess.member))
    }
}
