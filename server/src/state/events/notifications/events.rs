//! Redis's events for what a transaction did.
//!
//! A write is listed with the event that its command declares, unless the handler has named another
//! through `Txn::events`. The key's type is the event's class. A key that appears gets `new` before
//! the event, and one that vanishes gets `del` after it. The exceptions are all here.

use thermocline_storage::{Cause, Write};

use super::Classes;
use crate::state::command;

#[derive(Clone, Copy)]
pub struct Event<'a> {
    pub class: Classes,
    pub name: &'static str,
    pub db: u32,
    pub key: &'a [u8],
}

/// The event for a key whose value was replaced. A write that is listed under this name has no other
/// event, except those that its handler adds.
pub const OVERWRITTEN: &str = "overwritten";

/// Whether the event is that of a command which replaces its target with a result.
fn is_storing(name: &str) -> bool {
    name.ends_with("store") && name != "restore"
}

/// For the event of a rename's or a move's target key, returns the event of the source key.
fn departure_of(name: &str) -> Option<&'static str> {
    match name {
        "rename_to" => Some("rename_from"),
        "move_to" => Some("move_from"),
        _ => None,
    }
}

/// Calls `emit` with each event and the hash fields that it concerns, in order. `causes` must be those of whole commands.
pub fn each<'a>(
    causes: impl Iterator<Item = (Cause, u32, &'a [u8])>,
    mut emit_with_fields: impl FnMut(Event<'a>, &[&'a [u8]]),
) {
    // A move's source is written first, but its event comes after the target's `new`.
    let mut departure = None;
    let mut causes = causes.peekable();
    let mut fields = Vec::new();
    while let Some((cause, db, key)) = causes.next() {
        fields.clear();
        while let Some((.., field)) = causes.next_if(|(cause, ..)| *cause == Cause::Field) {
            fields.push(field);
        }
        let mut emit = |event: Event<'a>| {
            emit_with_fields(event, if event.class == Classes::HASH { &fields } else { &[] });
        };
        let event = |class, name| Event { class, name, db, key };
        let Write { event: name, before, after } = match cause {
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
                if were_last {
                    emit(event(Classes::GENERIC, "del"));
                }
                continue;
            }
            Cause::Missed => {
                emit(event(Classes::MISS, "keymiss"));
                continue;
            }
            Cause::Replaced | Cause::Message | Cause::Signalled | Cause::Field => continue,
            Cause::Read | Cause::Outdated | Cause::ReadOthers => continue,
        };
        let Some(kind) = after.or(before) else { continue };
        let name = Some(name).filter(|name| !name.is_empty());
        let is_arrival = matches!(name, Some("rename_to" | "move_to" | "copy_to" | "restore"));
        let is_generic = is_arrival || matches!(name, Some("del" | "expire" | "persist"));
        let class =
            if is_generic { Classes::GENERIC } else { command::data_type(kind).event_class };
        if after.is_some() {
            if before.is_none() || is_arrival {
                emit(event(Classes::NEW, "new"));
            }
            if let Some(departure) = departure.take() {
                emit(departure);
            }
            let own = name.filter(|name| *name != OVERWRITTEN).map(|name| event(class, name));
            let is_replacing = is_arrival
                || name.is_some_and(|name| matches!(name, "set" | OVERWRITTEN) || is_storing(name));
            let is_overwritten =
                is_replacing && before.is_some() && matches!(cause, Cause::Written(_));
            let in_order = [
                own.filter(|_| is_arrival),
                is_overwritten.then(|| event(Classes::OVERWRITTEN, OVERWRITTEN)),
                (is_overwritten && before != after)
                    .then(|| event(Classes::TYPE_CHANGED, "type_changed")),
                own.filter(|_| !is_arrival),
            ];
            in_order.into_iter().flatten().for_each(emit);
        } else if let Some(name) = name.and_then(departure_of) {
            departure = Some(event(class, name));
        } else {
            // The key is gone. Its own event is published only if the command took its last elements.
            let taking = name.filter(|name| !is_generic && *name != "set" && !is_storing(name));
            if let Some(name) = taking {
                emit(event(class, name));
            }
            // A module publishes only its own event.
            if taking.is_none() || class != Classes::MODULE {
                emit(event(Classes::GENERIC, "del"));
            }
        }
    }
}
