//! Deadlines of hash fields.

use std::collections::BTreeMap;

use thermocline_proto::rdb::Version;
use thermocline_storage::Millis;
use thermocline_storage::types::Hash;

use crate::commands::keys::expiry::{Unit, invalid_time};
use crate::commands::prelude::*;

const CHANGING: &str = "O(log n) for each field";
const READING: &str = "O(fields), read together";
const FIELDS: &str = "key FIELDS numfields field [field ...]";

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::write("hexpire", -6, |txn, args, out| expire(txn, args, out, Unit::Seconds)).emits("hexpire").fast()
        .doc("key seconds [NX | XX | GT | LT] FIELDS numfields field [field ...]", "Sets fields' lifetime in seconds.", CHANGING),
    Command::write("hpexpire", -6, |txn, args, out| expire(txn, args, out, Unit::Millis)).emits("hexpire").fast()
        .doc("key milliseconds [NX | XX | GT | LT] FIELDS numfields field [field ...]", "Sets fields' lifetime in milliseconds.", CHANGING),
    Command::write("hexpireat", -6, |txn, args, out| expire(txn, args, out, Unit::UnixSeconds)).emits("hexpire").fast()
        .doc("key unix-time-seconds [NX | XX | GT | LT] FIELDS numfields field [field ...]", "Sets fields' deadline in seconds.", CHANGING),
    Command::write("hpexpireat", -6, |txn, args, out| expire(txn, args, out, Unit::UnixMillis)).emits("hexpire").fast()
        .replica_needs(|_| Version::Redis74)
        .doc("key unix-time-milliseconds [NX | XX | GT | LT] FIELDS numfields field [field ...]", "Sets fields' deadline in milliseconds.", CHANGING),
    Command::read("httl", -5, |view, args, out| ttl(view, args, out, Unit::Seconds)).fast().varies()
        .doc(FIELDS, "Returns fields' remaining seconds.", READING),
    Command::read("hpttl", -5, |view, args, out| ttl(view, args, out, Unit::Millis)).fast().varies()
        .doc(FIELDS, "Returns fields' remaining milliseconds.", READING),
    Command::read("hexpiretime", -5, |view, args, out| ttl(view, args, out, Unit::UnixSeconds)).fast()
        .doc(FIELDS, "Returns fields' deadlines in seconds.", READING),
    Command::read("hpexpiretime", -5, |view, args, out| ttl(view, args, out, Unit::UnixMillis)).fast()
        .doc(FIELDS, "Returns fields' deadlines in milliseconds.", READING),
    Command::write("hpersist", -5, persist).emits("hpersist").fast()
        .replica_needs(|_| Version::Redis74)
        .doc(FIELDS, "Removes fields' deadlines.", CHANGING),
];

/// The latest deadline that Redis allows a field, which is in the year 4199.
const DEADLINE_MAX: i64 = (1 << 46) - 1;

/// The latest that can be stored. Valkey allows later deadlines than Redis, so a primary may send one.
const STORED_DEADLINE_MAX: i64 = (1 << 48) - 1;

pub(super) const REPEATED_FIELDS: Error =
    Error::fixed("ERR FIELDS keyword specified multiple times");
pub(super) const TOO_FEW_FIELDS: Error = Error::fixed("ERR wrong number of arguments");

// The codes that a reply gives for each field.
const NO_FIELD: i64 = -2;
const NO_DEADLINE: i64 = -1;
const REFUSED: i64 = 0;
const CHANGED: i64 = 1;
const DELETED: i64 = 2;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Condition {
    HasNone,
    HasOne,
    Later,
    Earlier,
}

impl Condition {
    fn allows(self, old: Option<Millis>, new: Millis) -> bool {
        match self {
            Self::HasNone => old.is_none(),
            Self::HasOne => old.is_some(),
            Self::Later => old.is_some_and(|old| new > old),
            Self::Earlier => old.is_none_or(|old| new < old),
        }
    }
}

fn condition_and_fields(mut args: Args<'_>) -> Outcome<(Option<Condition>, Args<'_>)> {
    let mut condition = None;
    let mut is_ambiguous = false;
    let mut fields = None;
    while let Some(word) = args.next() {
        let given = match &*Keyword::of(word) {
            b"NX" => Condition::HasNone,
            b"XX" => Condition::HasOne,
            b"GT" => Condition::Later,
            b"LT" => Condition::Earlier,
            b"FIELDS" if fields.is_some() => return Err(REPEATED_FIELDS),
            b"FIELDS" if args.len() < 2 => {
                return Err("ERR FIELDS requires at least numfields and one field argument".into());
            }
            b"FIELDS" => {
                let given =
                    args.counted(1, "ERR Parameter `numFields` should be greater than 0")?;
                fields = Some(given.ok_or(TOO_FEW_FIELDS)?);
                continue;
            }
            _ => return Err(Error::quoting("ERR unknown argument: ", word, "")),
        };
        is_ambiguous |= condition.replace(given).is_some_and(|earlier| earlier != given);
    }
    let fields = fields.ok_or("ERR missing FIELDS argument")?;
    if is_ambiguous {
        return Err("ERR Multiple condition flags specified".into());
    }
    Ok((condition, fields))
}

/// Reads an amount of `unit`, and returns the deadline that it means.
pub(super) fn read_deadline(view: &View<'_>, args: &mut Args<'_>, unit: Unit) -> Outcome<Millis> {
    let amount = args.integer()?;
    if amount < 0 {
        return Err("ERR invalid expire time, must be >= 0".into());
    }
    let latest = if view.is_applying() { STORED_DEADLINE_MAX } else { DEADLINE_MAX };
    let deadline = unit.deadline(amount, view.now()).filter(|deadline| *deadline <= latest);
    Ok(deadline.ok_or_else(|| invalid_time(args.command))? as Millis)
}

/// Gives fields of one hash a new deadline, or none, and tells subscribers and replicas.
pub(super) struct Rescheduling<'a> {
    new: Option<Millis>,
    /// The new deadline has passed, so the fields are deleted.
    has_come: bool,
    changed: Vec<&'a [u8]>,
}

impl<'a> Rescheduling<'a> {
    pub fn to(txn: &mut Txn<'_>, new: Option<Millis>) -> Self {
        let has_come = new.is_some_and(|new| new <= txn.expiry_time());
        txn.events().set(match new {
            None => "hpersist",
            Some(_) if has_come => "hdel",
            Some(_) => "hexpire",
        });
        Self { new, has_come, changed: Vec::new() }
    }

    /// Returns the field's code in a reply.
    pub fn apply(
        &mut self,
        txn: &mut Txn<'_>,
        hash: &mut Hash,
        field: &'a [u8],
        condition: Option<Condition>,
    ) -> Outcome<i64> {
        let Some(old) = hash.deadline(txn, field)? else { return Ok(NO_FIELD) };
        let code = match self.new {
            None if old.is_none() => return Ok(NO_DEADLINE),
            Some(new) if condition.is_some_and(|it| !it.allows(old, new)) => return Ok(REFUSED),
            _ if self.has_come => hash.remove(txn, field).map(|_| DELETED)?,
            new => hash.set_deadline(txn, field, new).map(|()| CHANGED)?,
        };
        txn.events().name_field(field);
        self.changed.extend(txn.is_propagating().then_some(field));
        Ok(code)
    }

    pub fn finish(self, txn: &mut Txn<'_>, key: &[u8]) {
        if self.has_come {
            propagate_as!(txn, b"HDEL", key; self.changed.iter());
        } else {
            propagate_deadline(txn, key, self.new, &self.changed);
        }
    }
}

/// Changes the deadlines of `fields`, and replies with a code for each.
fn reschedule(
    txn: &mut Txn<'_>,
    (key, mut hash): (&[u8], Hash),
    fields: Args<'_>,
    (new, condition): (Option<Millis>, Option<Condition>),
    out: &mut Output,
) -> Outcome {
    let mut rescheduling = Rescheduling::to(txn, new);
    hash.prefetch(txn, fields.clone())?;
    out.array(fields.len() as u64);
    for field in fields {
        out.integer(rescheduling.apply(txn, &mut hash, field, condition)?);
    }
    rescheduling.finish(txn, key);
    Ok(())
}

fn expire(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output, unit: Unit) -> Outcome {
    let key = args.bytes()?;
    let hash = Hash::open(txn, key)?;
    let new = read_deadline(txn, &mut args, unit)?;
    let (condition, fields) = condition_and_fields(args)?;
    reschedule(txn, (key, hash), fields, (Some(new), condition), out)
}

/// Reads `FIELDS numfields`, and returns the remaining arguments, which must number `numfields`.
pub(super) fn fields(mut args: Args<'_>) -> Outcome<Args<'_>> {
    if !args.eat("FIELDS") {
        return Err("ERR Mandatory argument FIELDS is missing or not at the right position".into());
    }
    if args.at_least(1, "ERR Number of fields must be a positive integer")? != args.len() as u64 {
        return Err("ERR The `numfields` parameter must match the number of arguments".into());
    }
    Ok(args)
}

fn ttl(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output, unit: Unit) -> Outcome {
    let hash = Hash::open(view, args.bytes()?)?;
    let fields = fields(args)?;
    hash.prefetch(view, fields.clone())?;
    out.array(fields.len() as u64);
    for field in fields {
        out.integer(match hash.deadline(view, field)? {
            None => NO_FIELD,
            Some(None) => NO_DEADLINE,
            Some(Some(at)) => (at - unit.origin(view.now())).div_ceil(unit.millis()) as i64,
        });
    }
    Ok(())
}

fn persist(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key = args.bytes()?;
    let hash = Hash::open(txn, key)?;
    reschedule(txn, (key, hash), fields(args)?, (None, None), out)
}

/// Sends replicas `fields` as they now are. They get `HSET`, which every version has, and then each
/// deadline, which that clears.
pub(super) fn propagate_fields<'f>(
    txn: &mut Txn<'_>,
    (key, hash): (&[u8], &Hash),
    fields: impl Iterator<Item = (&'f [u8], &'f [u8])> + Clone,
) -> Outcome {
    if !txn.is_propagating() {
        return Ok(());
    }
    let words = fields.clone().flat_map(<[_; 2]>::from);
    propagate_as!(txn, b"HSET", key; words);
    txn.replication().send_draft();
    let mut by_deadline = BTreeMap::<_, Vec<_>>::new();
    for (field, _) in fields {
        if let Some(deadline) = hash.deadline(txn, field)?.flatten() {
            by_deadline.entry(deadline).or_default().push(field);
        }
    }
    for (deadline, fields) in by_deadline {
        propagate_deadline(txn, key, Some(deadline), &fields);
        txn.replication().send_draft();
    }
    Ok(())
}

/// Sends replicas a new deadline for `fields`. These must be only the fields that changed, since a
/// field that has expired here may still exist on a replica.
pub fn propagate_deadline(txn: &mut Txn<'_>, key: &[u8], new: Option<Millis>, fields: &[&[u8]]) {
    let (at, count) = (digits(new.unwrap_or(DEADLINE_MAX as Millis)), digits(fields.len() as u64));
    propagate_as!(txn, b"HPEXPIREAT", key, at, b"FIELDS", count; fields.iter());
    // A Redis replica skips an `HPERSIST` that reaches it after the old deadline, so the deadline is
    // first moved far ahead.
    if new.is_none() && !fields.is_empty() {
        txn.replication().send_draft();
        propagate_as!(txn, b"HPERSIST", key, b"FIELDS", count; fields.iter());
    }
}
