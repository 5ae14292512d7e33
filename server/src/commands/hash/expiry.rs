//! Deadlines of hash fields.

use thermocline_proto::number::parse_i64;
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
    Command::read("httl", -5, |view, args, out| ttl(view, args, out, Unit::Seconds)).fast()
        .doc(FIELDS, "Returns fields' remaining seconds.", READING),
    Command::read("hpttl", -5, |view, args, out| ttl(view, args, out, Unit::Millis)).fast()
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

// The codes that a reply gives for each field.
const NO_FIELD: i64 = -2;
const NO_DEADLINE: i64 = -1;
const REFUSED: i64 = 0;
const CHANGED: i64 = 1;
const DELETED: i64 = 2;

#[derive(Clone, Copy, PartialEq)]
enum Condition {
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
            b"FIELDS" if fields.is_some() => {
                return Err("ERR FIELDS keyword specified multiple times".into());
            }
            b"FIELDS" if args.len() < 2 => {
                return Err("ERR FIELDS requires at least numfields and one field argument".into());
            }
            b"FIELDS" => {
                let count = parse_i64(args.bytes()?).filter(|it| (1..1 << 31).contains(it));
                let count = count.ok_or("ERR Parameter `numFields` should be greater than 0")?;
                fields = Some(args.split(count as usize).ok_or("ERR wrong number of arguments")?);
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

fn expire(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output, unit: Unit) -> Outcome {
    let key = args.bytes()?;
    let mut hash = Hash::open(txn, key)?;
    let amount = args.integer()?;
    if amount < 0 {
        return Err("ERR invalid expire time, must be >= 0".into());
    }
    let new = unit.deadline(amount, txn.now()).filter(|deadline| *deadline <= DEADLINE_MAX);
    let new = new.ok_or_else(|| invalid_time(args.command))? as Millis;
    let (condition, fields) = condition_and_fields(args)?;
    let has_come = new <= txn.expiry_time();
    let mut changed = Vec::new();
    if has_come {
        txn.events().set("hdel");
    }
    hash.prefetch(txn, fields.clone())?;
    out.array(fields.len() as u64);
    for field in fields {
        let fate = match hash.deadline(txn, field)? {
            None => NO_FIELD,
            Some(old) if condition.is_some_and(|condition| !condition.allows(old, new)) => REFUSED,
            Some(_) if has_come => hash.remove(txn, field).map(|_| DELETED)?,
            Some(_) => hash.set_deadline(txn, field, Some(new)).map(|()| CHANGED)?,
        };
        out.integer(fate);
        changed.extend((fate >= CHANGED && txn.is_propagating()).then_some(field));
    }
    if has_come {
        propagate_as!(txn, b"HDEL", key; changed.iter());
    } else {
        propagate_deadline(txn, key, Some(new), &changed);
    }
    Ok(())
}

/// Reads `FIELDS numfields`, and returns the remaining arguments, which must number `numfields`.
fn fields(mut args: Args<'_>) -> Outcome<Args<'_>> {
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
    let mut hash = Hash::open(txn, key)?;
    let fields = fields(args)?;
    let mut changed = Vec::new();
    hash.prefetch(txn, fields.clone())?;
    out.array(fields.len() as u64);
    for field in fields {
        out.integer(match hash.deadline(txn, field)? {
            None => NO_FIELD,
            Some(None) => NO_DEADLINE,
            Some(Some(_)) => {
                changed.extend(txn.is_propagating().then_some(field));
                hash.set_deadline(txn, field, None).map(|()| CHANGED)?
            }
        });
    }
    propagate_deadline(txn, key, None, &changed);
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
