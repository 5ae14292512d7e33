//! What every type provides, for hashes: size, digest, RDB and checking.

use std::collections::HashMap;
use std::io::{BufRead, Write};
use std::ops::Range;

use thermocline_proto::rdb::{self, Piece, ValueWriter, Version};

use super::build::HashBuilder;
use super::expiry::DEADLINES;
use super::{Form, Hash, stamp_len};
use crate::base::error::{Failure, Result};
use crate::base::header::Header;
use crate::base::kind::Kind;
use crate::base::row::{Id, Part, U48_LEN};
use crate::base::units::Millis;
use crate::btree::{Order, Tree};
use crate::engine::entry::{Entry, ExpiringElements};
use crate::engine::external::StandIn;
use crate::engine::txn::Txn;
use crate::engine::txn::view::View;
use crate::hot::OnDisk;
use crate::types::data_type::{
    Copied, DataType, Guess, LikelyRow, WALKED_COPY_MAX, no_such_removal,
};
use crate::types::digest::Digest;
use crate::types::names;
use crate::types::rdb::{Transfer, finish_load, misplaced};
use crate::types::size::estimate_tree;
use crate::types::verify::fields::Fields;
use crate::types::verify::tree::{walk, walk_named};
use crate::types::verify::{Distinct, Parts, Stored, quoted, require};

impl DataType for Hash {
    const REDIS_NUMBER: u32 = 4;
    const EXPIRING_ELEMENTS: Option<ExpiringElements> = Some(ExpiringElements {
        count_expired: Self::count_expired,
        len: Tree::len_of_key,
        name_all: Self::name_all_expired,
        remove_expired: Self::remove_expired,
    });

    fn estimate_parts(view: &mut View<'_>, entry: &Entry, samples: u64) -> Result<u64> {
        let fields = Tree::of_key(Kind::Hash, Order::Sorted);
        let name_start = (Form::of(entry) == Form::WithSubKeys).then_some(U48_LEN);
        Ok(estimate_tree(view, entry, fields, samples, name_start)?
            + estimate_tree(view, entry, DEADLINES, samples, None)?)
    }

    fn copy_parts(txn: &mut Txn<'_>, entry: &Entry, to: Id) -> Result<Copied> {
        let len = Tree::len_of_key(entry);
        if len > WALKED_COPY_MAX {
            return Ok(Copied::Nothing);
        }
        txn.expect_work(2 * len)?;
        for tree in [super::INDEX, DEADLINES] {
            tree.copy(txn, entry, to, |_, _| Ok(()))?;
        }
        if Form::of(entry) == Form::Divided {
            return Ok(Copied::All);
        }
        Self::of(entry.clone())?.each_sub_key(txn, 0..len, |txn, row, content| {
            if let Some(stand_in) = StandIn::parse(super::value_of(&content)) {
                stand_in.copy(txn, entry, to)?;
            }
            txn.put(&row.moved_to(to), content, OnDisk::No)
        })?;
        Ok(Copied::All)
    }

    fn add_to_digest(view: &mut View<'_>, entry: Entry, digest: &mut Digest) -> Result<()> {
        let hash = Self::of(entry)?;
        view.spend(hash.len())?;
        hash.each_with_deadline(view, hash.all(), |field, value, deadline| {
            let mut pair = Digest::of_pair(field, value);
            if deadline.is_some() {
                pair.include(b"!!hexpire!!");
            }
            digest.include_digest(pair);
            Ok(())
        })
    }

    fn oldest_rdb_version(view: &mut View<'_>, entry: &Entry) -> Result<Version> {
        let has_deadlines = entry.element_deadline().is_some()
            && Self::of(entry.clone())?.earliest_deadline(view)?.is_some();
        Ok(if has_deadlines { Version::Redis74 } else { Version::OLDEST })
    }

    fn save_rdb(view: &mut View<'_>, entry: Entry, out: ValueWriter<'_, impl Write>) -> Transfer {
        let hash = Self::of(entry)?;
        let mut out = out.hash(hash.len(), hash.earliest_deadline(view)?)?;
        hash.each_with_deadline(view, hash.all(), |field, value, deadline| {
            Ok(out.push(field, value, deadline)?)
        })
    }

    fn load_rdb(
        txn: &mut Txn<'_>,
        entry: &mut Entry,
        value: rdb::Value<'_, impl BufRead>,
        deadline: Option<Millis>,
    ) -> Transfer {
        let mut hash = HashBuilder::default();
        value.read(|piece| -> Transfer {
            let Piece::Field { name, value, deadline } = piece else { misplaced(piece) };
            Ok(hash.add(txn, name, value, deadline)?)
        })?;
        let len = hash.try_store(txn, entry)?;
        finish_load(txn, entry, len, deadline)
    }

    fn verify(parts: &Parts<'_>, stored: Stored<'_>) -> Result<(), Failure> {
        match stored.header.id {
            None => verify_packed(parts, stored),
            Some(_) if Tree::is_flagged(stored.body) => verify_divided(parts, stored),
            Some(_) => verify_sub_keyed(parts, stored),
        }
    }

    fn resume_removal(_: &mut Txn<'_>, _: Entry, _: &[u8], _: Range<u64>) -> Result<()> {
        no_such_removal()
    }

    #[inline]
    fn likely_row(seed: u64, id: Id, body: &[u8], guess: Guess<'_>) -> LikelyRow {
        if Tree::is_flagged(body) {
            return LikelyRow::Unknown;
        }
        LikelyRow::SubKey(names::sub_key_in(seed, id, guess.field))
    }
}

fn verify_packed(
    parts: &Parts<'_>,
    Stored { header, body, .. }: Stored<'_>,
) -> Result<(), Failure> {
    let mut fields = Distinct::default();
    walk(parts, &[], body, Order::Positional, &mut |item| {
        let mut item = Fields(item);
        let field = item.sized()?;
        field_deadline(header, field, item.0)?;
        fields.add(field)
    })
    .map(drop)
}

fn verify_divided(
    parts: &Parts<'_>,
    Stored { header, body, .. }: Stored<'_>,
) -> Result<(), Failure> {
    let mut fields = Distinct::default();
    let mut deadlines = HashMap::new();
    walk(parts, &[], body, Order::Sorted, &mut |item| {
        let mut item = Fields(item);
        let (position, field) = (item.bytes(U48_LEN)?, item.sized()?);
        parts.name_in(&[position, field].concat())?;
        let deadline = field_deadline(header, field, item.0)?;
        deadlines.extend(deadline.map(|deadline| (field.to_vec(), deadline)));
        fields.add(field)
    })?;
    verify_deadlines(parts, deadlines.len() as u64, |_, field| Ok(deadlines.get(field).copied()))
}

fn verify_sub_keyed(
    parts: &Parts<'_>,
    Stored { header, body, .. }: Stored<'_>,
) -> Result<(), Failure> {
    let mut expiring = 0;
    walk(parts, &[], body, Order::Sorted, &mut |item| {
        let field = parts.name_in(item)?;
        let content = parts.visit_sub_key(field)?;
        let deadline = field_deadline(header, field, &content)?;
        parts.visit_external(&content[stamp_len(&content)..])?;
        expiring += u64::from(deadline.is_some());
        Ok(())
    })?;
    verify_deadlines(parts, expiring, |item, field| {
        let content = parts.peek(Part::SubKey, item, &[])?;
        content.map_or(Ok(None), |content| field_deadline(header, field, &content))
    })
}

/// Checks that the tree of deadlines lists the `expiring` fields. `deadline_of` gets a field's
/// [`names::item`] and its name.
fn verify_deadlines(
    parts: &Parts<'_>,
    expiring: u64,
    deadline_of: impl Fn(&[u8], &[u8]) -> Result<Option<Millis>, Failure>,
) -> Result<(), Failure> {
    let listed = walk_named(parts, b"d", &mut |item| {
        let mut item = Fields(item);
        let deadline = item.u48()?;
        let field = parts.name_in(item.0)?;
        let stored = deadline_of(item.0, field)?;
        require!(stored == Some(deadline), "{} is listed with a wrong deadline", quoted(field));
        Ok(())
    })?;
    require!(listed == expiring, "{expiring} fields have a deadline, but {listed} are listed");
    Ok(())
}

/// Decodes a field's deadline, and checks that it is not before the earliest that the key's header
/// announces.
fn field_deadline(header: Header, field: &[u8], content: &[u8]) -> Result<Option<Millis>, Failure> {
    let mut content = Fields(content);
    let deadline = match content.byte()? {
        0 => return Ok(None),
        1 => content.u48()?,
        tag => return Err(Failure::new(format_args!("{} has the tag {tag}", quoted(field)))),
    };
    let is_announced = header.element_deadline.is_some_and(|first| first <= deadline);
    require!(is_announced, "{} expires before the key says that any field does", quoted(field));
    Ok(Some(deadline))
}
