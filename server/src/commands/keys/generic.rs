//! The commands that delete, rename, copy and list keys.

use thermocline_proto::glob;
use thermocline_storage::{Kind, keyspace};

use super::{DANGEROUS_KEYSPACE, database};
use crate::commands::collections::scan::{self, Scan};
use crate::commands::prelude::*;
use thermocline_storage::KeyPattern;

const CHECK_ALL: &[Keys] = &[Keys::from(1, Access::Metadata)];
const WRITE_ALL: &[Keys] = &[Keys::from(1, Access::Write)];
const MOVED: &[Keys] = &[Keys::at(1, Access::ReadWrite), Keys::at(2, Access::Write)];
const EACH: &str = "O(keys), whatever their size";

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::write("del", -2, del).emits("del").keys(WRITE_ALL).fans_out("multi_shard", "agg_sum")
        .doc("key [key ...]", "Deletes keys.", EACH),
    Command::write("unlink", -2, del).emits("del").fast().keys(WRITE_ALL).fans_out("multi_shard", "agg_sum")
        .doc("key [key ...]", "The same as DEL.", EACH),
    Command::read("exists", -2, exists).fast().keys(CHECK_ALL).fans_out("multi_shard", "agg_sum")
        .doc("key [key ...]", "Counts the keys that exist.", EACH),
    Command::read("touch", -2, touch).fast().keys(CHECK_ALL).flags(Flags::ALWAYS_TOUCHES).fans_out("multi_shard", "agg_sum")
        .doc("key [key ...]", "Counts the keys that exist, and marks them as used.", EACH),
    Command::read("type", 2, type_).fast().metadata()
        .doc("key", "Returns a key's type.", "O(1)"),
    Command::write("rename", 3, rename).emits("rename_to").keys(MOVED)
        .doc("key newkey", "Renames a key, replacing the target.", "O(1)"),
    Command::write("renamenx", 3, renamenx).emits("rename_to").fast().keys(MOVED)
        .doc("key newkey", "Renames a key if the new name is free.", "O(1)"),
    Command::write("move", 3, move_).emits("move_to").fast().also_reads()
        .in_cluster(|_| Err("ERR MOVE is not allowed in cluster mode".into()))
        .doc("key db", "Moves a key to another database.", "O(1)"),
    Command::write("copy", -3, copy)
        .emits("copy_to").grows().keys(&[Keys::at(1, Access::Read), Keys::at(2, Access::Write)]).counts_lookups()
        .doc("source destination [DB destination-db] [REPLACE]", "Copies a key.", "O(n), read in order"),
    Command::read("keys", 2, keys).keys(&[]).flags(Flags::UNORDERED_REPLY).in_categories(DANGEROUS_KEYSPACE)
        .unordered().fans_out("all_shards", "")
        .doc("pattern", "Returns the names that match a pattern.", "O(keys in the database), read in order"),
    Command::read("scan", -2, scan).keys(&[]).varies().fans_out("special", "special")
        .doc("cursor [MATCH pattern] [COUNT count] [TYPE type]", "Walks the keys, a few at a time.", "O(count), read in order"),
    Command::read("randomkey", 1, randomkey).keys(&[]).flags(Flags::RANDOM).varies().fans_out("all_shards", "special")
        .doc("", "Returns a random key's name.", "O(1)"),
];

const SAME_OBJECT: Error = Error::fixed("ERR source and destination objects are the same");

fn count_keys<'v, T: Reads<'v>>(
    txn: &mut T,
    keys: Args<'_>,
    out: &mut Output,
    counts: impl Fn(&mut T, &[u8]) -> Outcome<bool>,
) -> Outcome {
    txn.view().prefetch_keys(keys.clone())?;
    let mut count = 0;
    for key in keys {
        count += u64::from(counts(txn, key)?);
    }
    out.integer(count);
    Ok(())
}

fn del(txn: &mut Txn<'_>, keys: Args<'_>, out: &mut Output) -> Outcome {
    count_keys(txn, keys, out, |txn, key| Ok(txn.open(key)?.delete(txn)?))
}

fn exists(view: &mut View<'_>, keys: Args<'_>, out: &mut Output) -> Outcome {
    count_keys(view, keys, out, |view, key| Ok(view.inspect(key)?.exists()))
}

fn touch(view: &mut View<'_>, keys: Args<'_>, out: &mut Output) -> Outcome {
    count_keys(view, keys, out, |view, key| Ok(view.open(key)?.exists()))
}

fn type_(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    out.status(view.inspect(args.bytes()?)?.kind().map_or("none", Kind::name));
    Ok(())
}

/// Tells whether the key was moved.
fn rename_key(txn: &mut Txn<'_>, mut args: Args<'_>, replaces: bool) -> Outcome<bool> {
    txn.prefetch_keys(args.clone())?;
    let (source, mut target) = (txn.open(args.bytes()?)?, txn.open(args.bytes()?)?);
    if !source.exists() {
        return Err(Error::NO_SUCH_KEY);
    }
    let moves = source.name() != target.name() && (replaces || !target.exists());
    if moves {
        source.move_to(txn, &mut target)?;
    }
    Ok(moves)
}

fn rename(txn: &mut Txn<'_>, args: Args<'_>, out: &mut Output) -> Outcome {
    rename_key(txn, args, true).map(|_| out.ok())
}

fn renamenx(txn: &mut Txn<'_>, args: Args<'_>, out: &mut Output) -> Outcome {
    rename_key(txn, args, false).map(|is_moved| out.flag(is_moved))
}

fn move_(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key = args.bytes()?;
    let db = database::number(txn, &mut args)?;
    if db == txn.db() {
        return Err(SAME_OBJECT);
    }
    let source = txn.open(key)?;
    let mut target = txn.open_in(db, key)?;
    let moves = source.exists() && !target.exists();
    out.flag(moves);
    if moves {
        source.move_to(txn, &mut target)?;
    }
    Ok(())
}

fn copy(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let (source, target) = (args.bytes()?, args.bytes()?);
    let mut db = txn.db();
    let mut replaces = false;
    while let Some(keyword) = args.keyword() {
        match &*keyword {
            b"REPLACE" => replaces = true,
            b"DB" => db = database::number(txn, &mut args)?,
            _ => return Err(Error::SYNTAX),
        }
    }
    if db == txn.db() && source == target {
        return Err(SAME_OBJECT);
    }
    let source = txn.open(source)?;
    let mut target = txn.open_target_in(db, target)?;
    let copies = source.exists() && (replaces || !target.exists());
    out.flag(copies);
    if copies {
        // Replicas repeat the command, so with any the source has to stay as it is.
        if !txn.is_propagating() {
            txn.lend_sources(&target);
        }
        thermocline_storage::types::value::copy(txn, &source, &mut target)?;
    }
    Ok(())
}

fn keys(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let pattern = crate::state::command::pattern(args.bytes()?)?;
    view.lock_matching(KeyPattern::around(pattern))?;
    out.deferred(Aggregate::Array, |out| {
        let mut count = 0;
        let is_wanted = |name: &[u8]| glob::matches(pattern, name);
        keyspace::each_key(view, is_wanted, |name| {
            out.bulk(name);
            count += 1;
        })?;
        Ok(count)
    })
}

fn scan(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let scan = Scan::parse(scan::cursor(&mut args)?, args, scan::Extra::Type)?;
    view.lock_matching(scan.pattern.map_or(KeyPattern::ANY, KeyPattern::around))?;
    scan.reply(view, u64::MAX, out, |view, found| {
        let is_wanted = |name: &[u8]| scan.matches(name);
        Ok(keyspace::scan_keys(view, scan.cursor, scan.count, is_wanted, |name, kind| {
            if scan.type_name.is_none_or(|wanted| {
                Keyword::of(wanted).eq_ignore_ascii_case(kind.name().as_bytes())
            }) {
                found.accept(&[name]);
            }
        })?)
    })
}

fn randomkey(view: &mut View<'_>, _: Args<'_>, out: &mut Output) -> Outcome {
    view.lock_matching(KeyPattern::ANY)?;
    out.bulk_or_null(thermocline_storage::random_key(view)?);
    Ok(())
}
