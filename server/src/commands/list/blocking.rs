//! The forms of list commands that wait for an element.

use thermocline_storage::End::{self, Back, Front};
use thermocline_storage::Kind;

use super::ends::{MOVED_KEYS, MultiPop, end, first_filled, move_element};
use crate::commands::prelude::*;
use crate::state::events::blocking::{Block, Timeout};

const POPPED_KEYS: &[Keys] = &[Keys::span(1, -2, 1, Access::ReadWrite)];

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::write("blpop", -3, |txn, args, out| pop(txn, args, out, Front)).emits("lpop").keys(POPPED_KEYS).blocking()
        .doc("key [key ...] timeout", "Takes the head of the first list that has one, or waits for it.", "O(keys + log n)"),
    Command::write("brpop", -3, |txn, args, out| pop(txn, args, out, Back)).emits("rpop").keys(POPPED_KEYS).blocking()
        .doc("key [key ...] timeout", "Takes the tail of the first list that has one, or waits for it.", "O(keys + log n)"),
    Command::write("blmpop", -5, blmpop).emits_only_by_handler().keys(&[Keys::counted(2, Access::ReadWrite)]).blocking()
        .doc("timeout numkeys key [key ...] <LEFT | RIGHT> [COUNT count]", "Like LMPOP, but waits for an element.", "O(keys + log n + count)"),
    Command::write("blmove", 6, blmove)
        .emits_only_by_handler().grows().keys(MOVED_KEYS).blocking().propagated(Rewrite::WithoutTimeout("lmove"))
        .doc("source destination <LEFT | RIGHT> <LEFT | RIGHT> timeout", "Like LMOVE, but waits for an element.", "O(log n)"),
    Command::write("brpoplpush", 4, brpoplpush)
        .emits_only_by_handler().grows().keys(MOVED_KEYS).blocking().propagated(Rewrite::WithoutTimeout("rpoplpush"))
        .doc("source destination timeout", "Like RPOPLPUSH, but waits for an element.", "O(log n)"),
];

fn pop(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output, end: End) -> Outcome {
    let keys = args.split(args.len() - 1).ok_or(Error::Arity)?;
    let timeout = Timeout::seconds(args.bytes()?)?;
    let Some(mut list) = first_filled(txn, keys.clone(), (end, 1), out)? else {
        return Block::on(keys, Kind::List, timeout).wait(out);
    };
    list.pop(txn, end, |element| out.bulk(element))?;
    Ok(())
}

fn blmpop(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let timeout = args.bytes()?;
    let pop = MultiPop::parse(args)?;
    let timeout = Timeout::seconds(timeout)?;
    if pop.run(txn, out)? { Ok(()) } else { Block::on(pop.keys, Kind::List, timeout).wait(out) }
}

fn blmove(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let (source, target) = (args.bytes()?, args.bytes()?);
    move_or_wait(txn, (source, end(&mut args)?), (target, end(&mut args)?), args.bytes()?, out)
}

fn brpoplpush(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    move_or_wait(txn, (args.bytes()?, Back), (args.bytes()?, Front), args.bytes()?, out)
}

fn move_or_wait(
    txn: &mut Txn<'_>,
    source: (&[u8], End),
    target: (&[u8], End),
    timeout: &[u8],
    out: &mut Output,
) -> Outcome {
    let timeout = Timeout::seconds(timeout)?;
    if move_element(txn, source, target, out)? {
        return Ok(());
    }
    Block::on([source.0], Kind::List, timeout).null_if_nested().wait(out)
}
