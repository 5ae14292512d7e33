//! The commands that get and set whole strings.

use thermocline_proto::request::Request;
use thermocline_storage::types::StringValue;
use thermocline_storage::{Entry, Kind, Millis};

use super::conditions::Comparison;
use super::ranges::reply_range;
use crate::commands::keys::expiry::{self, Unit};
use crate::commands::prelude::*;
use crate::state::command::integer;
use crate::state::events::notifications::OVERWRITTEN;

const PAIRED_KEYS: &[Keys] = &[Keys::span(1, -1, 2, Access::Write)];
const SET_SYNTAX: &str = "key value \
    [NX | XX | IFEQ value | IFNE value | IFDEQ digest | IFDNE digest] [GET] \
    [EX seconds | PX milliseconds | EXAT unix-time-seconds | PXAT unix-time-milliseconds | KEEPTTL]";
const MSETEX_SYNTAX: &str = "numkeys key value [key value ...] [NX | XX] \
    [EX seconds | PX milliseconds | EXAT unix-time-seconds | PXAT unix-time-milliseconds | KEEPTTL]";
const GETEX_SYNTAX: &str = "key [EX seconds | PX milliseconds | EXAT unix-time-seconds | \
    PXAT unix-time-milliseconds | PERSIST]";
const WHOLE: &str = "O(1), plus the value's chunks";
const SEVERAL: &str = "O(keys), read together, plus each value's chunks";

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
    Command::read("mget", -2, mget).fast().keys(&[Keys::from(1, Access::Read)]).fans_out("multi_shard", "")
        .doc("key [key ...]", "Returns several strings.", SEVERAL),
    Command::write("mset", -3, mset).emits("set").grows().keys(PAIRED_KEYS).fans_out("multi_shard", "all_succeeded")
        .doc("key value [key value ...]", "Sets several keys at once.", SEVERAL),
    Command::write("msetnx", -3, msetnx).emits("set").grows().keys(PAIRED_KEYS)
        .doc("key value [key value ...]", "Sets several keys if none exists.", SEVERAL),
    Command::write("msetex", -4, msetex).emits("set").grows().keys(&[Keys::counted_pairs(1, Access::Write)])
        .fans_out("multi_shard", "all_succeeded")
        .doc(MSETEX_SYNTAX, "Sets several keys with one lifetime, perhaps only if none or all exist.", SEVERAL),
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

/// What a command is told to do with the deadline.
#[derive(Clone, Copy)]
pub(super) enum Lifetime<'a> {
    /// `KEEPTTL` for a command that otherwise clears the deadline, as `SET` does, or `PERSIST` for
    /// one that otherwise keeps it.
    Flag,
    Timed(Unit, &'a [u8]),
}

impl<'a> Lifetime<'a> {
    /// Reads the option `keyword`, which may repeat an earlier one but not contradict it.
    pub fn parse(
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

    /// The deadline that `lifetime` gives, if it gives one.
    #[inline]
    pub fn deadline(
        lifetime: Option<Self>,
        view: &View<'_>,
        command: &str,
    ) -> Outcome<Option<Millis>> {
        match lifetime {
            Some(Self::Timed(unit, amount)) => deadline(view, unit, amount, command).map(Some),
            _ => Ok(None),
        }
    }
}

/// Reads `NX` or `XX` into `must_exist`, and tells whether `keyword` is one that may come now.
#[inline]
fn read_existence(keyword: &[u8], must_exist: &mut Option<bool>) -> bool {
    match keyword {
        b"NX" if *must_exist != Some(true) => *must_exist = Some(false),
        b"XX" if *must_exist != Some(false) => *must_exist = Some(true),
        _ => return false,
    }
    true
}

/// Drafts a `SET` without conditions, which any replica can run. Without a `given` deadline, the key
/// loses its own unless it `keeps_deadline`.
#[inline]
pub(super) fn propagate_set(
    txn: &mut Txn<'_>,
    (key, value): (&[u8], &[u8]),
    given: Option<Millis>,
    keeps_deadline: bool,
) {
    match given {
        Some(deadline) => propagate_as!(txn, b"SET", key, value, b"PXAT", digits(deadline)),
        None if keeps_deadline => propagate_as!(txn, b"SET", key, value, b"KEEPTTL"),
        None => propagate_as!(txn, b"SET", key, value),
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
    let mut comparison = None;
    while let Some(keyword) = args.keyword() {
        match (&*keyword, Comparison::of_keyword(&keyword)) {
            (word, _) if read_existence(word, &mut must_exist) => {}
            (b"GET", _) => returns_old = true,
            // As in Redis, `NX` or `XX` may follow a comparison, but not come before it.
            (_, Some(new))
                if must_exist.is_none() && comparison.is_none_or(|(old, _)| old == new) =>
            {
                comparison = Some((new, args.bytes()?));
            }
            (other, _) => lifetime = Some(Lifetime::parse(lifetime, other, b"KEEPTTL", &mut args)?),
        }
    }
    let given = Lifetime::deadline(lifetime, txn, args.command)?;
    if returns_old {
        txn.count_lookups(true);
    }
    let mut entry = txn.open(key)?;
    let mut is_allowed = must_exist.is_none_or(|must_exist| must_exist == entry.exists());
    if is_allowed && let Some((comparison, operand)) = comparison {
        is_allowed = comparison.holds(txn, &entry, operand)?;
    }
    match (returns_old, is_allowed) {
        (true, _) => entry = reply_entry(txn, entry, out)?,
        (false, true) => out.ok(),
        (false, false) => out.null(),
    }
    if is_allowed && given.is_some_and(|deadline| deadline <= txn.expiry_time()) {
        propagate_as!(txn, b"DEL", key);
        entry.delete(txn)?;
    } else if is_allowed {
        let keeps_deadline = matches!(lifetime, Some(Lifetime::Flag));
        let deadline = if keeps_deadline { entry.deadline() } else { given };
        StringValue::set(txn, entry, value, deadline)?;
        // Redis 6.2 refuses `NX` together with `GET`.
        if given.is_some() || comparison.is_some() || (returns_old && must_exist == Some(false)) {
            propagate_set(txn, (key, value), given, keeps_deadline);
        }
        if given.is_some() {
            txn.events().add("expire");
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
    propagate_set(txn, (key, value), Some(deadline), false);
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

/// Loads the keys of `pairs`, and tells whether they all exist, or are all absent, as `must_exist` asks.
fn may_set_all<'a>(
    view: &mut View<'_>,
    pairs: impl ExactSizeIterator<Item = (&'a [u8], &'a [u8])> + Clone,
    must_exist: Option<bool>,
) -> Outcome<bool> {
    view.prefetch_keys(pairs.clone().map(|(key, _)| key))?;
    let Some(must_exist) = must_exist else { return Ok(true) };
    for (key, _) in pairs {
        if view.open(key)?.exists() != must_exist {
            return Ok(false);
        }
    }
    Ok(true)
}

fn set_all(txn: &mut Txn<'_>, args: Args<'_>, must_exist: Option<bool>) -> Outcome<bool> {
    let pairs = args.pairs().ok_or(Error::Arity)?;
    if !may_set_all(txn, pairs.clone(), must_exist)? {
        return Ok(false);
    }
    for (key, value) in pairs {
        let entry = txn.open(key)?;
        StringValue::set(txn, entry, value, None)?;
    }
    Ok(true)
}

fn mset(txn: &mut Txn<'_>, args: Args<'_>, out: &mut Output) -> Outcome {
    set_all(txn, args, None).map(|_| out.ok())
}

fn msetnx(txn: &mut Txn<'_>, args: Args<'_>, out: &mut Output) -> Outcome {
    set_all(txn, args, Some(false)).map(|is_set| out.flag(is_set))
}

fn msetex(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let pairs = args.counted(2, "ERR invalid numkeys value")?.and_then(Args::pairs);
    let pairs = pairs.ok_or("ERR wrong number of key-value pairs")?;
    let mut must_exist = None;
    let mut lifetime = None;
    while let Some(keyword) = args.keyword() {
        if !read_existence(&keyword, &mut must_exist) {
            lifetime = Some(Lifetime::parse(lifetime, &keyword, b"KEEPTTL", &mut args)?);
        }
    }
    let given = Lifetime::deadline(lifetime, txn, args.command)?;
    let keeps_deadline = matches!(lifetime, Some(Lifetime::Flag));
    let is_allowed = may_set_all(txn, pairs.clone(), must_exist)?;
    out.flag(is_allowed);
    if !is_allowed {
        return Ok(());
    }
    // Unlike for `SET`, Redis publishes `expire` before `set`.
    txn.events().set(OVERWRITTEN);
    for (key, value) in pairs {
        let entry = txn.open(key)?;
        let deadline = if keeps_deadline { entry.deadline() } else { given };
        StringValue::set(txn, entry, value, deadline)?;
        if given.is_some() {
            txn.events().add("expire");
        }
        txn.events().add("set");
        propagate_set(txn, (key, value), given, keeps_deadline);
        txn.replication().send_draft();
    }
    Ok(())
}
