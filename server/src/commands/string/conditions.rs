//! Comparing a string with a value or a digest, and the commands that delete one only if it matches.

use thermocline_storage::types::StringValue;
use thermocline_storage::{Entry, Kind};
use xxhash_rust::xxh3::Xxh3Default;

use crate::commands::prelude::*;

const COMPARING: &str = "O(1), plus the value's chunks";

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::write("delex", -2, delex).emits("del").fast()
        .doc("key [IFEQ value | IFNE value | IFDEQ digest | IFDNE digest]", "Deletes a key, or a string only if its value or digest is, or is not, the one given.", COMPARING),
    Command::write("delifeq", 3, delifeq).emits("del").fast()
        .doc("key value", "Deletes a string only if it has the value given.", COMPARING),
    Command::read("digest", 2, digest).fast()
        .doc("key", "Returns a string's XXH3 hash, in hexadecimal.", COMPARING),
];

const DIGEST_LEN: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Comparison {
    Equal,
    Unequal,
    DigestEqual,
    DigestUnequal,
}

impl Comparison {
    pub fn of_keyword(keyword: &[u8]) -> Option<Self> {
        match keyword {
            b"IFEQ" => Some(Self::Equal),
            b"IFNE" => Some(Self::Unequal),
            b"IFDEQ" => Some(Self::DigestEqual),
            b"IFDNE" => Some(Self::DigestUnequal),
            _ => None,
        }
    }

    /// Compares a key, which must be a string or absent, with `operand`. An absent key is unequal
    /// to everything.
    pub fn holds(self, view: &mut View<'_>, entry: &Entry, operand: &[u8]) -> Outcome<bool> {
        let text = StringValue::of(entry.clone())?;
        let is_equal = match self {
            _ if !text.exists() => false,
            Self::Equal | Self::Unequal => equals(view, &text, operand)?,
            _ if operand.len() != DIGEST_LEN => {
                return Err("ERR must be exactly 16 hexadecimal characters".into());
            }
            _ => digest_of(view, &text)?.as_bytes().eq_ignore_ascii_case(operand),
        };
        Ok(is_equal == matches!(self, Self::Equal | Self::DigestEqual))
    }
}

fn equals(view: &mut View<'_>, text: &StringValue, value: &[u8]) -> Outcome<bool> {
    if text.len() != value.len() as u64 {
        return Ok(false);
    }
    let mut rest = Some(value);
    text.read(view, 0..text.len(), |piece| rest = rest.and_then(|rest| rest.strip_prefix(piece)))?;
    Ok(rest.is_some())
}

fn digest_of(view: &mut View<'_>, text: &StringValue) -> Outcome<String> {
    let mut hasher = Xxh3Default::new();
    text.read(view, 0..text.len(), |piece| hasher.update(piece))?;
    Ok(format!("{:0DIGEST_LEN$x}", hasher.digest()))
}

fn digest(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let text = StringValue::open(view, args.bytes()?)?;
    out.bulk_or_null(text.exists().then(|| digest_of(view, &text)).transpose()?);
    Ok(())
}

fn delete_if(txn: &mut Txn<'_>, mut entry: Entry, is_allowed: bool, out: &mut Output) -> Outcome {
    propagate_as!(txn, b"DEL", entry.name());
    out.flag(is_allowed && entry.delete(txn)?);
    Ok(())
}

fn delex(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key = args.bytes()?;
    if !matches!(args.len(), 0 | 2) {
        return Err(Error::Arity);
    }
    txn.count_lookups(!args.is_empty());
    let entry = txn.open(key)?;
    let is_allowed = match (args.keyword(), entry.kind()) {
        (None, _) | (_, None) => true,
        (Some(keyword), Some(Kind::String)) => Comparison::of_keyword(&keyword)
            .ok_or("ERR Invalid condition. Use IFEQ, IFNE, IFDEQ, or IFDNE")?
            .holds(txn, &entry, args.bytes()?)?,
        _ => return Err("ERR Key should be of string type if conditions are specified".into()),
    };
    delete_if(txn, entry, is_allowed, out)
}

fn delifeq(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let entry = txn.open(args.bytes()?)?;
    let is_equal = Comparison::Equal.holds(txn, &entry, args.bytes()?)?;
    delete_if(txn, entry, is_equal, out)
}
