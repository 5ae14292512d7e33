//! Searching and changing arrays.

use std::ops::ControlFlow::{Break, Continue};

use thermocline_proto::json::path::{Path, rank_of};
use thermocline_proto::json::{Kind, Spacing};
use thermocline_storage::types::json::{Json, Target};

use super::matches::{Joint, Query, update};
use super::reply::Format;
use super::{NO_ARRAY, NO_PATH, parse_path};
use crate::commands::prelude::*;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::write("json.arrappend", -4, arrappend).emits("json.arrappend").grows().also_reads()
        .doc("key path value [value ...]", "Adds to the end of arrays.", "O(path + values × log n)"),
    Command::write("json.arrinsert", -5, arrinsert).emits("json.arrinsert").grows().also_reads()
        .doc("key path index value [value ...]", "Inserts into arrays, before an index.", "O(path + values × log n)"),
    Command::write("json.arrpop", -2, arrpop).emits("json.arrpop").also_reads()
        .doc("key [FORMAT <STRINGS | EXPAND1 | EXPAND>] [path [index]]", "Removes and returns an element of arrays, by default the last.", "O(path + log n), plus the value"),
    Command::write("json.arrtrim", 5, arrtrim).emits("json.arrtrim").also_reads()
        .doc("key path start stop", "Keeps only a range of arrays' elements.", "O(path), plus the values removed"),
    Command::read("json.arrindex", -4, arrindex)
        .doc("key path value [start [stop]]", "Returns the first index of a value in arrays.", "O(path + n)"),
];

/// Calls `edit` with each array that matches, and its length.
#[inline]
fn update_arrays(
    txn: &mut Txn<'_>,
    key: &[u8],
    path: &Path<'_>,
    out: &mut Output,
    mut edit: impl FnMut(&mut Txn<'_>, &mut Json, &Target, u64, &mut Output) -> Outcome,
) -> Outcome {
    let joint = Joint::for_path(path, NO_ARRAY);
    update(txn, key, path, (Kind::Array, joint), out, |txn, document, array, out| {
        let len = document.read(txn, array, |view, node| node.len(view))?;
        edit(txn, document, array, len, out)
    })
}

/// Like [`rank_of`], but an index beyond the end stands for the last element.
fn nearest_rank(index: i64, len: u64) -> u64 {
    rank_of(index, len).min(len.saturating_sub(1))
}

fn arrappend(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let (key, path) = (args.bytes()?, args.bytes()?);
    insert(txn, key, path, None, args, out)
}

fn arrinsert(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let (key, path, index) = (args.bytes()?, args.bytes()?, args.integer()?);
    insert(txn, key, path, Some(index), args, out)
}

fn insert(
    txn: &mut Txn<'_>,
    key: &[u8],
    path: &[u8],
    index: Option<i64>,
    inputs: Args<'_>,
    out: &mut Output,
) -> Outcome {
    let path = parse_path(txn, path)?;
    txn.spend(inputs.len() as u64)?;
    let values =
        inputs.map(|input| Json::parse(txn, input, None)).collect::<Result<Vec<_>, _>>()?;
    update_arrays(txn, key, &path, out, |txn, document, array, len, out| {
        let rank = match index {
            None => Some(len),
            Some(index @ ..0) => len.checked_add_signed(index),
            Some(index) => Some(index as u64).filter(|rank| *rank <= len),
        };
        document.insert(txn, array, rank.ok_or("ERR index out of bounds")?, &values)?;
        out.integer(len + values.len() as u64);
        Ok(())
    })
}

fn arrpop(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key = args.bytes()?;
    let mut format = Format::Text(Spacing::default());
    if args.len() > 1 && args.eat("FORMAT") {
        let word = args.bytes()?;
        // The option needs RESP3, which a link does not speak. RedisJSON passes it on all the same.
        propagate_as!(txn, b"JSON.ARRPOP", key; args.clone());
        if !txn.is_applying() {
            format = Format::parse(word, "STRINGS", Spacing::default(), out)?;
        }
    }
    let path = args.next().map_or(Ok(Path::legacy_root()), |path| parse_path(txn, path))?;
    let index = if args.is_empty() { -1 } else { args.integer()? };
    args.end()?;
    if path.is_legacy && !matches!(format, Format::Text(_)) {
        return Err("ERR Legacy paths are supported only with FORMAT STRINGS".into());
    }
    update_arrays(txn, key, &path, out, |txn, document, array, len, out| {
        let rank = nearest_rank(index, len);
        let popped = document.read(txn, array, |view, node| {
            node.child(view, rank, |view, element| format.write(view, element.value, out))
        })?;
        if popped.is_none() {
            out.null();
        }
        Ok(document.remove_children(txn, array, rank..rank + 1)?)
    })
}

fn arrtrim(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key = args.bytes()?;
    let path = parse_path(txn, args.bytes()?)?;
    let (start, stop) = (args.integer()?, args.integer()?);
    update_arrays(txn, key, &path, out, |txn, document, array, len, out| {
        let end = len.min(nearest_rank(stop, len) + 1);
        let start = rank_of(start, len).min(end);
        document.remove_children(txn, array, end..len)?;
        document.remove_children(txn, array, 0..start)?;
        out.integer(end - start);
        Ok(())
    })
}

fn arrindex(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    if args.len() > 5 {
        return Err(Error::Arity);
    }
    let key = args.bytes()?;
    let path = parse_path(view, args.bytes()?)?;
    let wanted = Json::parse(view, args.bytes()?, None)?;
    let start = if args.is_empty() { 0 } else { args.integer()? };
    let stop = if args.is_empty() { 0 } else { args.integer()? };
    let query = Query {
        kind: Some(Kind::Array),
        no_key: Some(NO_PATH),
        legacy_no_key: Some(NO_PATH),
        legacy_no_match: Some(NO_PATH),
        legacy_other_kind: Some("WRONGTYPE wrong type of path value - expected array"),
    };
    let document = Json::open(view, key)?;
    query.run(view, &document, &path, out, |view, array, out| {
        let len = array.len(view)?;
        let ranks = nearest_rank(start, len)..if stop == 0 { len } else { rank_of(stop, len) };
        let mut found = -1;
        let _ = array.each_child::<Error>(view, ranks, |view, element| {
            view.spend(1)?;
            if !element.value.equals(view, document.outsider(&wanted), true)? {
                return Ok(Continue(()));
            }
            found = element.rank as i64;
            Ok(Break(()))
        })?;
        out.integer(found);
        Ok(())
    })
}
