//! The commands that get or set fields, and also delete them or change their deadlines.

use thermocline_storage::Millis;
use thermocline_storage::types::Hash;

use super::expiry::{
    REPEATED_FIELDS, Rescheduling, TOO_FEW_FIELDS, fields, propagate_fields, read_deadline,
};
use crate::commands::keys::expiry::Unit;
use crate::commands::prelude::*;

const COST: &str = "O(log n) for each field";
const HGETEX_SYNTAX: &str = "key [EX seconds | PX milliseconds | EXAT unix-time-seconds | \
    PXAT unix-time-milliseconds | PERSIST] FIELDS numfields field [field ...]";
const HSETEX_SYNTAX: &str = "key [NX | XX] [FNX | FXX] [EX seconds | PX milliseconds | \
    EXAT unix-time-seconds | PXAT unix-time-milliseconds | KEEPTTL] \
    FIELDS numfields field value [field value ...]";

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::write("hgetdel", -5, hgetdel).emits("hdel").fast().also_reads()
        .doc("key FIELDS numfields field [field ...]", "Deletes fields and returns their values.", COST),
    Command::write("hgetex", -5, hgetex).emits_only_by_handler().fast().also_reads()
        .doc(HGETEX_SYNTAX, "Returns fields' values and changes their deadlines.", COST),
    Command::write("hsetex", -6, hsetex).emits("hset").fast().grows()
        .doc(HSETEX_SYNTAX, "Sets fields with a lifetime, perhaps only if none or all exist.", COST),
];

/// A deadline that has always passed, so that a field which is given it is deleted.
const LONG_AGO: Millis = 0;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    Get,
    Set,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Lifetime {
    /// `PERSIST` for `HGETEX`, or `KEEPTTL` for `HSETEX`.
    Flag,
    Until(Millis),
}

struct Options<'a> {
    lifetime: Option<Lifetime>,
    key_must_exist: Option<bool>,
    fields_must_exist: Option<bool>,
    /// For `HSETEX`, a value follows each field.
    fields: Args<'a>,
}

impl<'a> Options<'a> {
    fn parse(view: &View<'_>, mut args: Args<'a>, form: Form) -> Outcome<Self> {
        let (flag, words) = if form == Form::Set { ("KEEPTTL", 2) } else { ("PERSIST", 1) };
        let mut lifetime = None;
        let mut key_must_exist = None;
        let mut fields_must_exist = None;
        let mut fields = None;
        while let Some(word) = args.next() {
            let keyword = Keyword::of(word);
            let unit = Unit::of_keyword(&keyword);
            match (&*keyword, form) {
                (b"FIELDS", _) if fields.is_some() => return Err(REPEATED_FIELDS),
                (b"FIELDS", _) if args.is_empty() => return Err(Error::Arity),
                (b"FIELDS", _) => {
                    let given = args.counted(words, "ERR invalid number of fields")?;
                    fields = Some(given.ok_or(TOO_FEW_FIELDS)?);
                }
                (b"FNX" | b"FXX", Form::Set) if fields_must_exist.is_some() => {
                    return Err("ERR Only one of FXX or FNX arguments can be specified".into());
                }
                (b"FNX" | b"FXX", Form::Set) => fields_must_exist = Some(*keyword == *b"FXX"),
                (b"NX" | b"XX", Form::Set) if key_must_exist.is_some() => {
                    return Err(Error::SYNTAX);
                }
                (b"NX" | b"XX", Form::Set) => key_must_exist = Some(*keyword == *b"XX"),
                _ if unit.is_none() && *keyword != *flag.as_bytes() => {
                    return Err(Error::quoting("ERR unknown argument: ", word, ""));
                }
                _ if lifetime.is_some() => {
                    let choices = format!("EX, PX, EXAT, PXAT or {flag}");
                    return Err(
                        format!("ERR Only one of {choices} arguments can be specified").into()
                    );
                }
                _ => {
                    lifetime = Some(match unit {
                        None => Lifetime::Flag,
                        Some(_) if args.is_empty() => return Err("ERR missing expire time".into()),
                        Some(unit) => Lifetime::Until(read_deadline(view, &mut args, unit)?),
                    });
                }
            }
        }
        let fields = fields.ok_or("ERR missing FIELDS argument")?;
        Ok(Self { lifetime, key_must_exist, fields_must_exist, fields })
    }
}

/// Replies with the values of `fields`, and gives each that exists its new `lifetime`.
fn get(
    txn: &mut Txn<'_>,
    (key, mut hash): (&[u8], Hash),
    fields: Args<'_>,
    lifetime: Option<Lifetime>,
    out: &mut Output,
) -> Outcome {
    let new = if let Some(Lifetime::Until(deadline)) = lifetime { Some(deadline) } else { None };
    let mut rescheduling = Rescheduling::to(txn, new);
    hash.prefetch(txn, fields.clone())?;
    out.array(fields.len() as u64);
    for field in fields {
        out.bulk_or_null(hash.get(txn, field)?);
        if lifetime.is_some() {
            rescheduling.apply(txn, &mut hash, field, None)?;
        }
    }
    rescheduling.finish(txn, key);
    Ok(())
}

fn hgetdel(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key = args.bytes()?;
    let hash = Hash::open(txn, key)?;
    get(txn, (key, hash), fields(args)?, Some(Lifetime::Until(LONG_AGO)), out)
}

fn hgetex(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key = args.bytes()?;
    let hash = Hash::open(txn, key)?;
    let options = Options::parse(txn, args, Form::Get)?;
    get(txn, (key, hash), options.fields, options.lifetime, out)
}

fn hsetex(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key = args.bytes()?;
    let options = Options::parse(txn, args, Form::Set)?;
    let pairs = options.fields.pairs().ok_or(Error::Arity)?;
    let names = pairs.clone().map(|(field, _)| field);
    let mut hash = Hash::open(txn, key)?;
    hash.prefetch_for_setting(txn, names.clone())?;
    let mut is_allowed = options.key_must_exist.is_none_or(|wanted| wanted != hash.is_empty());
    if let Some(wanted) = options.fields_must_exist {
        for field in names.clone() {
            is_allowed &= hash.deadline(txn, field)?.is_some() == wanted;
        }
    }
    out.flag(is_allowed);
    if !is_allowed {
        return Ok(());
    }
    let given = if let Some(Lifetime::Until(at)) = options.lifetime { Some(at) } else { None };
    let deadline = given.filter(|deadline| *deadline > txn.expiry_time());
    for (field, value) in pairs.clone() {
        match options.lifetime {
            Some(Lifetime::Flag) => hash.update(txn, field, value)?,
            _ => hash.store(txn, field, value, deadline)?,
        };
        txn.events().name_field(field);
    }
    if given != deadline {
        // As in Redis, fields whose deadline has passed are set and then deleted, with both events.
        txn.events().set("hdel");
        let mut hash = Hash::open(txn, key)?;
        for field in names.clone() {
            hash.remove(txn, field)?;
            txn.events().name_field(field);
        }
        propagate_as!(txn, b"HDEL", key; names);
        return Ok(());
    }
    if deadline.is_some() {
        txn.events().add("hexpire");
        for field in names {
            txn.events().name_field(field);
        }
    }
    propagate_fields(txn, (key, &hash), pairs)
}
