//! Redis's events for what a transaction did.
//!
//! A write is listed under an *act*: its command's name, unless the handler gave another with
//! `Txn::act_as` or `Txn::also`. The act is the event, and the key's type is its class. A key that
//! appears gets `new` before it, and one that vanishes `del` after it. The exceptions are all here.

use thermocline_storage::{Cause, Write};

use super::Classes;
use crate::state::command::{Command, Flags};

#[derive(Clone, Copy)]
pub struct Event<'a> {
    pub class: Classes,
    pub name: &'static str,
    pub db: u32,
    pub key: &'a [u8],
}

/// Whether the keys that `command` finds absent are misses, other than those it opens as targets.
pub fn has_misses(command: &Command) -> bool {
    match command.name {
        "getset" | "getdel" | "getex" | "bitop" | "pfmerge" | "copy" | "sort" | "georadius"
        | "georadiusbymember" | "xack" | "migrate" => true,
        name if is_storing(name) => true,
        name if name.starts_with("object|") || name.starts_with("memory|") => false,
        _ => command.is_data() && command.flags.contains(Flags::READONLY),
    }
}

fn is_storing(name: &str) -> bool {
    name.ends_with("store") && name != "restore"
}

fn event_of(act: &'static str) -> Option<&'static str> {
    Some(match act {
        "setnx" | "setex" | "psetex" | "getset" | "mset" | "msetnx" | "bitop" => "set",
        "incr" | "decr" | "decrby" => "incrby",
        "unlink" | "getdel" => "del",
        "pexpire" | "expireat" | "pexpireat" => "expire",
        "rename" | "renamenx" => "rename_to",
        "move" => "move_to",
        "copy" => "copy_to",
        "sort" => "sortstore",
        "pfmerge" => "pfadd",
        "hmset" | "hsetnx" => "hset",
        "hpexpire" | "hexpireat" | "hpexpireat" => "hexpire",
        "lpushx" => "lpush",
        "rpushx" => "rpush",
        "blpop" => "lpop",
        "brpop" => "rpop",
        "zincrby" => "zincr",
        "geoadd" => "zadd",
        "georadius" | "georadiusbymember" => "georadiusstore",
        "xgroup|create" => "xgroup-create",
        "xgroup|setid" => "xgroup-setid",
        "xgroup|destroy" => "xgroup-destroy",
        "xgroup|createconsumer" => "xgroup-createconsumer",
        "xgroup|delconsumer" => "xgroup-delconsumer",
        "" | "bitfield" | "pfcount" | "xreadgroup" | "xack" | "xclaim" | "xautoclaim" => {
            return None;
        }
        _ => act,
    })
}

/// For an event that puts a whole value in place, the event of the key that it came from.
fn departure_of(name: &str) -> Option<&'static str> {
    match name {
        "rename_to" => Some("rename_from"),
        "move_to" => Some("move_from"),
        _ => None,
    }
}

/// Calls `emit` with each event, in order. `causes` must be those of whole commands.
pub fn each<'a>(
    causes: impl Iterator<Item = (Cause, u32, &'a [u8])>,
    mut emit: impl FnMut(Event<'a>),
) {
    // A move's source is written first, but told of after the target's `new`.
    let mut departure = None;
    for (cause, db, key) in causes {
        let event = |class, name| Event { class, name, db, key };
        let Write { event: act, before, after } = match cause {
            Cause::Written(write) | Cause::Noted(write) => write,
            Cause::Expired => {
                emit(event(Classes::EXPIRED, "expired"));
                continue;
            }
            Cause::Evicted => {
                emit(event(Classes::EVICTED, "evicted"));
                continue;
            }
            Cause::FieldsExpired { were_last } => {
                emit(event(Classes::HASH, "hexpired"));
                were_last.then(|| emit(event(Classes::GENERIC, "del")));
                continue;
            }
            Cause::Missed => {
                emit(event(Classes::MISS, "keymiss"));
                continue;
            }
            Cause::Replaced | Cause::Read | Cause::ReadOthers => continue,
        };
        let (Some(kind), name) = (after.or(before), event_of(act)) else { continue };
        let is_arrival = matches!(name, Some("rename_to" | "move_to" | "copy_to" | "restore"));
        let is_generic = is_arrival || matches!(name, Some("del" | "expire" | "persist"));
        let class = if is_generic { Classes::GENERIC } else { Classes::of(kind) };
        if after.is_some() {
            if before.is_none() || is_arrival {
                emit(event(Classes::NEW, "new"));
            }
            departure.take().into_iter().for_each(&mut emit);
            name.into_iter().for_each(|name| emit(event(class, name)));
        } else if let Some(name) = name.and_then(departure_of) {
            departure = Some(event(class, name));
        } else {
            // Only taking the last elements is an event besides the deletion.
            let taking = name.filter(|name| !is_generic && *name != "set" && !is_storing(name));
            taking.into_iter().for_each(|name| emit(event(class, name)));
            emit(event(Classes::GENERIC, "del"));
        }
    }
}
