//! The commands that get and set whole strings.

use thermocline_proto::request::Request;
use thermocline_storage::types::StringValue;
use thermocline_storage::{Entry, Kind, Millis};

use super::ranges::reply_range;
use crate::commands::keys::expiry::{self, Unit};
use crate::commands::prelude::*;
use crate::state::command::integer;

const PAIRED_KEYS: &[Keys] = &[Keys::span(1, -1, 2, Access::Write)];
const SET_SYNTAX: &str = "key value [NX | XX] [GET] [EX seconds | PX milliseconds | \
    EXAT unix-time-seconds | PXAT unix-time-milliseconds | KEEPTTL]";
const GETEX_SYNTAX: &str = "key [EX seconds | PX milliseconds | EXAT unix-time-seconds | \
    PXAT unix-time-milliseconds | PERSIST]";
const WHOLE: &str = "O(1), plus the value's chunks";

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::read("get", 2, get).fast()
        .doc("key", "Returns a string.", WHOLE),
    Command::write("set", -3, set).emits("set").grows().keys(&[Keys::varying(access_of_set)])
        .doc(SET_SYNTAX, "Sets a key to a string, whatever it held.", WHOLE),
    Command::write("setnx", 3, setnx).emits("set").fast().grows()
        .doc("key value", "Sets a key only if it does not exist.", WHOLE),
    Command::write("setex", 4, |txn, args, out| setex(txn, args, out, Unit::Seconds)).emits("set").grows()
        .doc("key seconds value", "Sets a key with a lifetime in seconds.", WHOLE),
    Command::write("psetex", 4, |txn, args, out| setex(txn, args, out, Unit::Millis)).emits("set").grows()
        .doc("key milliseconds value", "Sets a key with a lifetime in milliseconds.", WHOLE),
    Command::write("getset", 3, getset).emits("set").fast().grows().also_reads().counts_lookups()
        .doc("key value", "Sets a string and returns the old one.", WHOLE),
    Command::write("getdel", 2, getdel).emits("del").fast().also_reads().counts_lookups()
        .doc("key", "Deletes a string and returns it.", WHOLE),
    Command::write("getex", -2, getex).emits_only_by_handler().fast().also_reads().counts_lookups()
        .doc(GETEX_SYNTAX, "Returns a string and changes its deadline.", WHOLE),
    Command::read("mget", -2, mget).fast().keys(&[Keys::from(1, Access::Read)])
        .doc("key [key ...]", "Returns several strings.", "O(keys), read together"),
    Command::write("mset", -3, mset).emits("set").grows().keys(PAIRED_KEYS)
        .doc("key value [key value ...]", "Sets several keys at once.", "O(keys), read together"),
    Command::write("msetnx", -3, msetnx).emits("set").grows().keys(PAIRED_KEYS)
        .doc("key value [key value ...]", "Sets several keys if none exists.", "O(keys), read together"),
];

/// Replies with the whole string, or with null.
#[inline]
fn reply_text(view: &mut View<'_>, text: &StringValue, out: &mut Output) -> Outcome {
    if text.exists() {
        return reply_range(view, text, 0..text.len(), out);
    }
    out.null();
    Ok(())
}

/// Replies with the string that `entry` holds, and hands the entry back.
fn reply_entry(view: &mut View<'_>, entry: Entry, out: &mut Output) -> Outcome<Entry> {
    let text = StringValue::of(entry)?;
    reply_text(view, &text, out)?;
    Ok(text.into_entry())
}

fn get(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let text = StringValue::open(view, args.bytes()?)?;
    reply_text(view, &text, out)
}

/// What `SET` or `GETEX` is told to do with the deadline.
#[derive(Clone, Copy)]
enum Lifetime<'a> {
    /// `KEEPTTL` for `SET`, which otherwise clears the deadline, or `PERSIST` for `GETEX`, which
    /// otherwise keeps it.
    Flag,
    Timed(Unit, &'a [u8]),
}

impl<'a> Lifetime<'a> {
    /// Reads the option `keyword`, which may repeat an earlier one but not contradict it.
    fn parse(
        earlier: Option<Self>,
        keyword: &[u8],
        flag: &[u8],
        args: &mut Args<'a>,
    ) -> Outcome<Self> {
        match (earlier, Unit::of_keyword(keyword)) {
            (None | Some(Self::Flag), None) if keyword == flag => Ok(Self::Flag),
            (None, Some(unit)) => Ok(Self::Timed(unit, args.bytes()?)),
            (Some(Self::Timed(old, _)), Some(unit)) if old == unit => {
                Ok(Self::Timed(unit, args.bytes()?))
            }
            _ => Err(Error::SYNTAX),
        }
    }
}

fn deadline(view: &View<'_>, unit: Unit, amount: &[u8], command: &str) -> Outcome<Millis> {
    let amount = Some(integer(amount)?).filter(|amount| *amount > 0);
    let deadline = amount.and_then(|amount| unit.deadline(amount, view.now()));
    Ok(deadline.ok_or_else(|| expiry::invalid_time(command))? as Millis)
}

fn access_of_set(request: Request<'_>) -> Access {
    let has_get = request.iter().skip(3).any(|word| *Keyword::of(word) == *b"GET");
    if has_get { Access::ReadWrite } else { Access::Write }
}

fn set(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let (key, value) = (args.bytes()?, args.bytes()?);
    let mut must_exist = None;
    let mut returns_old = false;
    let mut lifetime = None;
    while let Some(keyword) = args.keyword() {
        match &*keyword {
            b"NX" if must_exist != Some(true) => must_exist = Some(false),
            b"XX" if must_exist != Some(false) => must_exist = Some(true),
            b"GET" => returns_old = true,
            // A primary has tested these conditions, which only newer servers offer.
            b"IFEQ" | b"IFNE" | b"IFDEQ" | b"IFDNE" if txn.is_applying() => drop(args.bytes()?),
            other => lifetime = Some(Lifetime::parse(lifetime, other, b"KEEPTTL", &mut args)?),
        }
    }
    let given = match lifetime {
        Some(Lifetime::Timed(unit, amount)) => Some(deadline(txn, unit, amount, args.command)?),
        _ => None,
    };
    if returns_old {
        txn.count_lookups(true);
    }
    let mut entry = txn.open(key)?;
    let is_allowed = must_exist.is_none_or(|must_exist| must_exist == entry.exists());
    match (returns_old, is_allowed) {
        (true, _) => entry = reply_entry(txn, entry, out)?,
        (false, true) => out.ok(),
        (false, false) => out.null(),
    }
    if is_allowed && given.is_some_and(|deadline| deadline <= txn.expiry_time()) {
        propagate_as!(txn, b"DEL", key);
        entry.delete(txn)?;
    } else if is_allowed {
        let deadline = if let Some(Lifetime::Flag) = lifetime { entry.deadline() } else { given };
        StringValue::set(txn, entry, value, deadline)?;
        if let Some(deadline) = given {
            propagate_as!(txn, b"SET", key, value, b"PXAT", digits(deadline));
            txn.events().add("expire");
        } else if returns_old && must_exist == Some(false) {
            // Replicas get a plain `SET`, since Redis 6.2 refuses `NX` together with `GET`.
            propagate_as!(txn, b"SET", key, value);
        }
    }
    Ok(())
}

fn setnx(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let entry = txn.open(args.bytes()?)?;
    out.flag(!entry.exists());
    if !entry.exists() {
        StringValue::set(txn, entry, args.bytes()?, None)?;
    }
    Ok(())
}

fn setex(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output, unit: Unit) -> Outcome {
    let key = args.bytes()?;
    let deadline = deadline(txn, unit, args.bytes()?, args.command)?;
    let entry = txn.open(key)?;
    let value = args.bytes()?;
    StringValue::set(txn, entry, value, Some(deadline))?;
    propagate_as!(txn, b"SET", key, value, b"PXAT", digits(deadline));
    txn.events().add("expire");
    out.ok();
    Ok(())
}

fn getset(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let entry = txn.open(args.bytes()?)?;
    let entry = reply_entry(txn, entry, out)?;
    StringValue::set(txn, entry, args.bytes()?, None)?;
    Ok(())
}

fn getdel(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let entry = txn.open(args.bytes()?)?;
    propagate_as!(txn, b"DEL", entry.name());
    reply_entry(txn, entry, out)?.delete(txn)?;
    Ok(())
}

fn getex(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key = args.bytes()?;
    let mut lifetime = None;
    while let Some(keyword) = args.keyword() {
        lifetime = Some(Lifetime::parse(lifetime, &keyword, b"PERSIST", &mut args)?);
    }
    let entry = txn.open(key)?;
    let mut entry = reply_entry(txn, entry, out)?;
    match lifetime.filter(|_| entry.exists()) {
        Some(Lifetime::Timed(unit, amount)) => {
            let deadline = deadline(txn, unit, amount, args.command)?;
            txn.events().set("expire");
            expiry::expire_at(txn, entry, deadline as i64)
        }
        Some(Lifetime::Flag) if entry.deadline().is_some() => {
            txn.events().set("persist");
            propagate_as!(txn, b"PERSIST", key);
            Ok(entry.set_deadline(txn, None)?)
        }
        _ => Ok(()),
    }
}

fn mget(view: &mut View<'_>, keys: Args<'_>, out: &mut Output) -> Outcome {
    view.prefetch_keys(keys.clone())?;
    out.array(keys.len() as u64);
    for key in keys {
        match view.open(key)? {
            entry if entry.kind() == Some(Kind::String) => drop(reply_entry(view, entry, out)?),
            _ => out.null(),
        }
    }
    Ok(())
}

fn set_all(txn: &mut Txn<'_>, args: Args<'_>, only_if_new: bool) -> Outcome<bool> {
    let pairs = args.pairs().ok_or(Error::Arity)?;
    txn.prefetch_keys(pairs.clone().map(|(key, _)| key))?;
    for (key, _) in pairs.clone().filter(|_| only_if_new) {
        if txn.open(key)?.exists() {
            return Ok(false);
        }
    }
    for (key, value) in pairs {
        let entry = txn.open(key)?;
        StringValue::set(txn, entry, value, None)?;
    }
    Ok(true)
}

fn mset(txn: &mut Txn<'_>, args: Args<'_>, out: &mut Output) -> Outcome {
    set_all(txn, args, false).map(|_| out.ok())
}

fn msetnx(txn: &mut Txn<'_>, args: Args<'_>, out: &mut Output) -> Outcome {
    set_all(txn, args, true).map(|is_set| out.flag(is_set))
}
