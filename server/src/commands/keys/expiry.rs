//! Deadlines of keys.

use thermocline_storage::types::value;
use thermocline_storage::{Entry, Millis};

use crate::commands::prelude::*;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::write("expire", -3, |txn, args, out| expire(txn, args, out, Unit::Seconds)).emits("expire").fast()
        .doc("key seconds [NX | XX | GT | LT]", "Sets a key's lifetime in seconds.", "O(1)"),
    Command::write("pexpire", -3, |txn, args, out| expire(txn, args, out, Unit::Millis)).emits("expire").fast()
        .doc("key milliseconds [NX | XX | GT | LT]", "Sets a key's lifetime in milliseconds.", "O(1)"),
    Command::write("expireat", -3, |txn, args, out| expire(txn, args, out, Unit::UnixSeconds)).emits("expire").fast()
        .doc("key unix-time-seconds [NX | XX | GT | LT]", "Sets a key's deadline in seconds.", "O(1)"),
    Command::write("pexpireat", -3, |txn, args, out| expire(txn, args, out, Unit::UnixMillis)).emits("expire").fast()
        .doc("key unix-time-milliseconds [NX | XX | GT | LT]", "Sets a key's deadline in milliseconds.", "O(1)"),
    Command::read("ttl", 2, |view, args, out| ttl(view, args, out, Unit::Seconds)).fast().varies()
        .doc("key", "Returns a key's remaining seconds.", "O(1)"),
    Command::read("pttl", 2, |view, args, out| ttl(view, args, out, Unit::Millis)).fast().varies()
        .doc("key", "Returns a key's remaining milliseconds.", "O(1)"),
    Command::read("expiretime", 2, |view, args, out| ttl(view, args, out, Unit::UnixSeconds)).fast()
        .doc("key", "Returns a key's deadline in seconds.", "O(1)"),
    Command::read("pexpiretime", 2, |view, args, out| ttl(view, args, out, Unit::UnixMillis)).fast()
        .doc("key", "Returns a key's deadline in milliseconds.", "O(1)"),
    Command::write("persist", 2, persist).emits("persist").fast()
        .doc("key", "Removes a key's deadline.", "O(1)"),
];

/// How a client states a time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unit {
    Seconds,
    Millis,
    UnixSeconds,
    UnixMillis,
}

impl Unit {
    pub fn of_keyword(keyword: &[u8]) -> Option<Self> {
        match keyword {
            b"EX" => Some(Self::Seconds),
            b"PX" => Some(Self::Millis),
            b"EXAT" => Some(Self::UnixSeconds),
            b"PXAT" => Some(Self::UnixMillis),
            _ => None,
        }
    }

    pub fn millis(self) -> u64 {
        if matches!(self, Self::Seconds | Self::UnixSeconds) { 1000 } else { 1 }
    }

    /// The time from which the unit counts.
    pub fn origin(self, now: Millis) -> Millis {
        if matches!(self, Self::Seconds | Self::Millis) { now } else { 0 }
    }

    /// The deadline that `amount` of this unit means, or `None` if that overflows.
    pub fn deadline(self, amount: i64, now: Millis) -> Option<i64> {
        amount.checked_mul(self.millis() as i64)?.checked_add_unsigned(self.origin(now))
    }
}

pub fn invalid_time(command: &str) -> Error {
    format!("ERR invalid expire time in '{command}' command").into()
}

/// Sets a key's deadline, or deletes the key if that time has passed.
pub fn expire_at(txn: &mut Txn<'_>, mut entry: Entry, deadline: i64) -> Outcome {
    if deadline <= txn.expiry_time() as i64 {
        propagate_as!(txn, b"DEL", entry.name());
        entry.delete(txn)?;
    } else {
        propagate_as!(txn, b"PEXPIREAT", entry.name(), digits(deadline as Millis));
        value::set_deadline(txn, entry, deadline as Millis)?;
    }
    Ok(())
}

fn expire(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output, unit: Unit) -> Outcome {
    let command = args.command;
    let key = args.bytes()?;
    let amount = args.bytes()?;
    let [mut nx, mut xx, mut gt, mut lt] = [false; 4];
    for option in args {
        match &*Keyword::of(option) {
            b"NX" => nx = true,
            b"XX" => xx = true,
            b"GT" => gt = true,
            b"LT" => lt = true,
            _ => return Err(Error::quoting("ERR Unsupported option ", option, "")),
        }
    }
    if nx && (xx || gt || lt) {
        return Err("ERR NX and XX, GT or LT options at the same time are not compatible".into());
    }
    if gt && lt {
        return Err("ERR GT and LT options at the same time are not compatible".into());
    }
    let new = unit.deadline(crate::state::command::integer(amount)?, txn.now());
    let new = new.ok_or_else(|| invalid_time(command))?;
    let entry = txn.open(key)?;
    let is_allowed = entry.exists()
        && match entry.deadline() {
            None => !xx && !gt,
            Some(old) => !nx && (!gt || new > old as i64) && (!lt || new < old as i64),
        };
    out.flag(is_allowed);
    if is_allowed { expire_at(txn, entry, new) } else { Ok(()) }
}

fn ttl(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output, unit: Unit) -> Outcome {
    let entry = view.inspect(args.bytes()?)?;
    match entry.deadline() {
        Some(at) => out.integer((at - unit.origin(view.now()) + unit.millis() / 2) / unit.millis()),
        None => out.integer(if entry.exists() { -1 } else { -2 }),
    }
    Ok(())
}

fn persist(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let mut entry = txn.open(args.bytes()?)?;
    out.flag(entry.deadline().is_some());
    if entry.deadline().is_some() {
        entry.set_deadline(txn, None)?;
    }
    Ok(())
}
