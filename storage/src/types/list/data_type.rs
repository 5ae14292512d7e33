//! What every type provides, for lists: size, digest, RDB and checking.

use std::io::{BufRead, Write};
use std::ops::Range;

use thermocline_proto::rdb::{self, Piece, ValueWriter, Version};

use super::List;
use crate::base::error::{Failure, Result};
use crate::base::row::Id;
use crate::base::units::{KB, Millis};
use crate::btree::{Direction, End, Order, Tree};
use crate::engine::entry::{Entry, ExpiringElements};
use crate::engine::external::StandIn;
use crate::engine::txn::Txn;
use crate::engine::txn::view::View;
use crate::types::data_type::{Copied, DataType, Guess, LikelyRow, WALKED_COPY_MAX};
use crate::types::digest::Digest;
use crate::types::rdb::{Transfer, finish_load, misplaced};
use crate::types::size::estimate_tree;
use crate::types::verify::tree::{is_empty_root, split_buffers, walk};
use crate::types::verify::{Parts, Stored};

impl DataType for List {
    const REDIS_NUMBER: u32 = 1;
    const EXPIRING_ELEMENTS: Option<ExpiringElements> = None;

    fn estimate_parts(view: &mut View<'_>, entry: &Entry, samples: u64) -> Result<u64> {
        estimate_tree(view, entry, super::ITEMS, samples, None)
    }

    fn copy_parts(txn: &mut Txn<'_>, entry: &Entry, to: Id) -> Result<Copied> {
        let len = Tree::len_of_key(entry);
        if len > WALKED_COPY_MAX {
            return Ok(Copied::Nothing);
        }
        super::ITEMS.copy(txn, entry, to, |txn, item| {
            StandIn::parse(item).map_or(Ok(()), |stand_in| stand_in.copy(txn, entry, to))
        })?;
        Ok(Copied::All)
    }

    fn add_to_digest(view: &mut View<'_>, entry: Entry, digest: &mut Digest) -> Result<()> {
        let list = Self::of(entry)?;
        let mut elements = list.elements(0..list.len(), Direction::Forward);
        while let Some(element) = elements.next(view)? {
            view.spend(1 + (element.len() / KB) as u64)?;
            digest.append(element);
        }
        Ok(())
    }

    fn oldest_rdb_version(_: &mut View<'_>, _: &Entry) -> Result<Version> {
        Ok(Version::OLDEST)
    }

    fn save_rdb(view: &mut View<'_>, entry: Entry, out: ValueWriter<'_, impl Write>) -> Transfer {
        let list = Self::of(entry)?;
        let mut out = out.list(list.len())?;
        let mut elements = list.elements(0..list.len(), Direction::Forward);
        while let Some(element) = elements.next(view)? {
            out.push(element)?;
        }
        Ok(())
    }

    fn load_rdb(
        txn: &mut Txn<'_>,
        entry: &mut Entry,
        value: rdb::Value<'_, impl BufRead>,
        deadline: Option<Millis>,
    ) -> Transfer {
        entry.delete(txn)?;
        let mut list = Self::of(entry.clone())?;
        let mut writer = list.writer(End::Back);
        value.read(|piece| -> Transfer {
            let Piece::Element(element) = piece else { misplaced(piece) };
            Ok(writer.push(txn, element)?)
        })?;
        writer.finish(txn)?;
        let len = list.len();
        *entry = list.into_entry();
        finish_load(txn, entry, Some(len), deadline)
    }

    fn verify(parts: &Parts<'_>, stored: Stored<'_>) -> Result<(), Failure> {
        let mut visit = |item: &[u8]| parts.visit_external(item).map(drop);
        let ([front, back], root) = split_buffers(stored.body)?;
        let is_all_buffered = is_empty_root(root) && front.len() + back.len() > 0;
        front.into_iter().chain(back).try_for_each(&mut visit)?;
        if !is_all_buffered {
            walk(parts, &[], root, Order::Positional, &mut visit)?;
        }
        Ok(())
    }

    fn resume_removal(txn: &mut Txn<'_>, entry: Entry, _: &[u8], ranks: Range<u64>) -> Result<()> {
        Self::of(entry)?.remove_range(txn, ranks)
    }

    #[inline]
    fn likely_row(_: u64, id: Id, body: &[u8], guess: Guess<'_>) -> LikelyRow {
        let end = if guess.is_at_back { End::Back } else { End::Front };
        Tree::guess_edge_row(id, body, end).map_or(LikelyRow::Unknown, LikelyRow::Node)
    }
}
