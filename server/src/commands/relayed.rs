//! Commands that only a primary may send: those that Redis 8 and Valkey 9 propagate, and the forms
//! of our own that they propagate with newer options.
//!
//! A primary sends a command only if its conditions held, so they are not tested again.

use thermocline_storage::Millis;
use thermocline_storage::types::{Hash, StringValue};

use super::keys::dump;
use super::keys::expiry::Unit;
use super::prelude::*;
use super::stream;
use super::string::hyperloglog;

#[rustfmt::skip]
const COMMANDS: &[Command] = &[
    Command::write("msetex", -4, msetex),
    Command::write("delex", -2, delete),
    Command::write("delifeq", 3, delete),
    Command::write("hsetex", -6, hsetex),
    Command::write("hgetdel", -5, hgetdel),
    Command::write("restore-asking", -4, restore_asking).grows(),
    Command::write("pfdebug", 3, hyperloglog::pfdebug).keys(&[Keys::at(2, Access::ReadWrite)]),
];

/// `name` is in upper case.
pub fn find(name: &[u8]) -> Option<&'static Command> {
    let mut commands = COMMANDS.iter().chain(stream::relayed::COMMANDS);
    commands.find(|command| command.name.as_bytes().eq_ignore_ascii_case(name))
}

/// What becomes of the deadline of a key or a field that is set.
#[derive(Clone, Copy)]
enum Lifetime {
    Kept,
    Given(Option<Millis>),
}

impl Lifetime {
    /// Reads the option `keyword`, which may also be a condition.
    fn read(&mut self, txn: &View<'_>, keyword: &[u8], args: &mut Args<'_>) -> Outcome {
        match (keyword, Unit::of_keyword(keyword)) {
            (b"NX" | b"XX" | b"FNX" | b"FXX", _) => {}
            (b"KEEPTTL", _) => *self = Self::Kept,
            (_, Some(unit)) => {
                let deadline = unit.deadline(args.integer()?, txn.now()).filter(|at| *at > 0);
                *self = Self::Given(Some(deadline.ok_or("ERR invalid expire time")? as Millis));
            }
            (_, None) => return Err(Error::SYNTAX),
        }
        Ok(())
    }
}

/// Reads a count, and takes so many items of `words` each.
pub fn counted<'a>(args: &mut Args<'a>, words: usize) -> Outcome<Args<'a>> {
    let count = args.within(1, i32::MAX.into())? as usize;
    args.split(count * words).ok_or(Error::Arity)
}

fn msetex(txn: &mut Txn<'_>, mut args: Args<'_>, _: &mut Output) -> Outcome {
    let pairs = counted(&mut args, 2)?.pairs().ok_or(Error::Arity)?;
    let mut lifetime = Lifetime::Given(None);
    while let Some(keyword) = args.keyword() {
        lifetime.read(txn, &keyword, &mut args)?;
    }
    txn.events().set("set");
    txn.prefetch_keys(pairs.clone().map(|(key, _)| key))?;
    for (key, value) in pairs {
        let entry = txn.open(key)?;
        let deadline = if let Lifetime::Given(given) = lifetime { given } else { entry.deadline() };
        StringValue::set(txn, entry, value, deadline)?;
        if let Lifetime::Given(Some(_)) = lifetime {
            txn.events().add("expire");
        }
    }
    Ok(())
}

fn delete(txn: &mut Txn<'_>, mut args: Args<'_>, _: &mut Output) -> Outcome {
    txn.events().set("del");
    txn.open(args.bytes()?)?.delete(txn)?;
    Ok(())
}

/// A node of a cluster gets the keys of a migrating slot under this name.
fn restore_asking(txn: &mut Txn<'_>, args: Args<'_>, out: &mut Output) -> Outcome {
    txn.events().set("restore");
    dump::restore(txn, args, out)
}

fn hsetex(txn: &mut Txn<'_>, mut args: Args<'_>, _: &mut Output) -> Outcome {
    let (mut hash, mut lifetime, mut pairs) =
        (Hash::open(txn, args.bytes()?)?, Lifetime::Given(None), None);
    while let Some(keyword) = args.keyword() {
        match &*keyword {
            b"FIELDS" => pairs = counted(&mut args, 2)?.pairs(),
            other => lifetime.read(txn, other, &mut args)?,
        }
    }
    if matches!(lifetime, Lifetime::Given(Some(at)) if at >= 1 << 48) {
        return Err("ERR the deadline of a field is too far ahead".into());
    }
    let pairs = pairs.ok_or(Error::SYNTAX)?;
    txn.events().set("hset");
    hash.prefetch(txn, pairs.clone().map(|(field, _)| field))?;
    for (field, value) in pairs {
        match lifetime {
            Lifetime::Kept => hash.update(txn, field, value)?,
            Lifetime::Given(deadline) => hash.store(txn, field, value, deadline)?,
        };
    }
    if let Lifetime::Given(Some(_)) = lifetime {
        txn.events().add("hexpire");
    }
    Ok(())
}

fn hgetdel(txn: &mut Txn<'_>, mut args: Args<'_>, _: &mut Output) -> Outcome {
    let mut hash = Hash::open(txn, args.bytes()?)?;
    let fields =
        if args.eat("FIELDS") { counted(&mut args, 1)? } else { return Err(Error::SYNTAX) };
    txn.events().set("hdel");
    hash.prefetch(txn, fields.clone())?;
    for field in fields {
        hash.remove(txn, field)?;
    }
    args.end()
}
