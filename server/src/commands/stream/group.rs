//! `XGROUP`.

use thermocline_storage::types::stream::{Group, Progress, Stream};

use super::propagation::draft_progress;
use super::propagation::redis_7_if_any;
use super::{existing_group, id};
use crate::commands::help::help;
use crate::commands::prelude::*;

const KEY: &[Keys] = &[Keys::at(2, Access::Write)];

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::write("xgroup|create", -5, create).emits("xgroup-create").grows().keys(KEY)
        .replica_needs(|request| redis_7_if_any(request, &["ENTRIESREAD"]))
        .doc("key group <id | $> [MKSTREAM] [ENTRIESREAD entries-read]", "Creates a consumer group that reads on from an id.", "O(log groups)"),
    Command::write("xgroup|setid", -5, setid).emits("xgroup-setid").keys(KEY)
        .replica_needs(|request| redis_7_if_any(request, &["ENTRIESREAD"]))
        .doc("key group <id | $> [ENTRIESREAD entries-read]", "Makes a group read on from another id.", "O(1)"),
    Command::write("xgroup|destroy", 4, destroy).emits("xgroup-destroy").keys(KEY)
        .doc("key group", "Deletes a group, with its consumers and pending entries.", "O(consumers + pending entries)"),
    Command::write("xgroup|createconsumer", 5, createconsumer).emits("xgroup-createconsumer").grows().keys(KEY)
        .doc("key group consumer", "Adds a consumer to a group.", "O(log consumers)"),
    Command::write("xgroup|delconsumer", 5, delconsumer).emits("xgroup-delconsumer").keys(KEY)
        .doc("key group consumer", "Deletes a consumer, with its pending entries.", "O(log n) for each of its pending entries"),
    Command::control("xgroup|help", 2, help).always_served()
        .doc("", "Lists the subcommands.", ""),
];

const NO_KEY: Error = Error::fixed(
    "ERR The XGROUP subcommand requires the key to exist. Note that for CREATE you may want to use \
     the MKSTREAM option to create an empty stream automatically.",
);

fn existing_stream(view: &mut View<'_>, key: &[u8]) -> Outcome<Stream> {
    Some(Stream::open(view, key)?).filter(Stream::exists).ok_or(NO_KEY)
}

fn open(view: &mut View<'_>, key: &[u8], name: &[u8]) -> Outcome<(Stream, Group)> {
    let stream = existing_stream(view, key)?;
    existing_group(view, &stream, key, name).map(|group| (stream, group))
}

#[derive(Default)]
struct Options {
    makes_stream: bool,
    entries_read: Option<u64>,
}

impl Options {
    fn parse(mut args: Args<'_>, may_make_stream: bool) -> Outcome<Self> {
        let mut options = Self::default();
        while let Some(keyword) = args.keyword() {
            match &*keyword {
                b"MKSTREAM" if may_make_stream => options.makes_stream = true,
                b"ENTRIESREAD" if !args.is_empty() => {
                    options.entries_read = match args.integer()? {
                        ..-1 => {
                            return Err("ERR value for ENTRIESREAD must be positive or -1".into());
                        }
                        count => count.try_into().ok(),
                    };
                }
                _ => return Err(args.bad_subcommand()),
            }
        }
        Ok(options)
    }

    fn entries_read(&self, stream: &Stream) -> Option<u64> {
        self.entries_read.map(|read| read.min(stream.summary().entries_added))
    }
}

fn create(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let (key, name, start) = (args.bytes()?, args.bytes()?, args.bytes()?);
    let options = Options::parse(args.clone(), true)?;
    let mut stream =
        if options.makes_stream { Stream::open(txn, key)? } else { existing_stream(txn, key)? };
    if args.len() > 3 {
        return Err(args.bad_subcommand());
    }
    let last_id = if start == b"$" { stream.summary().last_id } else { id::parse(start)? };
    if stream.group(txn, name)?.is_some() {
        return Err("BUSYGROUP Consumer Group name already exists".into());
    }
    let progress = Progress { last_id, entries_read: options.entries_read(&stream) };
    stream.create_group(txn, name, progress)?;
    draft_progress(txn, [b"CREATE", key, name], progress, Some(b"MKSTREAM"));
    out.ok();
    Ok(())
}

fn setid(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let (key, name, start) = (args.bytes()?, args.bytes()?, args.bytes()?);
    let options = Options::parse(args.clone(), false)?;
    let (mut stream, mut group) = open(txn, key, name)?;
    if args.len() > 2 {
        return Err(args.bad_subcommand());
    }
    let last_id = if start == b"$" { stream.summary().last_id } else { id::or_extreme(start, 0)? };
    group.progress = Progress { last_id, entries_read: options.entries_read(&stream) };
    stream.save_group(txn, &group)?;
    draft_progress(txn, [b"SETID", key, name], group.progress, None);
    out.ok();
    Ok(())
}

fn destroy(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    out.flag(existing_stream(txn, args.bytes()?)?.destroy_group(txn, args.bytes()?)?);
    Ok(())
}

fn createconsumer(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let (mut stream, group) = open(txn, args.bytes()?, args.bytes()?)?;
    let name = args.bytes()?;
    let is_new = stream.consumer(txn, &group, name)?.is_none();
    if is_new {
        stream.create_consumer(txn, &group, name)?;
    }
    out.flag(is_new);
    Ok(())
}

fn delconsumer(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let (mut stream, group) = open(txn, args.bytes()?, args.bytes()?)?;
    out.integer(stream.delete_consumer(txn, &group, args.bytes()?)?.unwrap_or(0));
    Ok(())
}
