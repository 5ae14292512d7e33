//! Keyspace notifications. They derive from a transaction's list of changes once it has committed,
//! so no handler publishes any, and what is rolled back is never published. A detached
//! transaction's own messages are in that list too.

mod events;

use std::ops::Range;

use thermocline_storage::{Cause, Locked, Txn};

use self::events::Event;
pub use self::events::OVERWRITTEN;
use crate::settings::keyspace_events::Classes;
use crate::state::clients::mailbox::Letter;
use crate::state::command::{Command, Flags};
use crate::state::events::channels::Topic;
use crate::state::server::Server;

/// Sets the event of the command's writes, and whether its lookups count. It runs before every handler.
#[inline]
pub fn begin(command: &Command, txn: &mut Txn<'_>) {
    if txn.options().notes_writes {
        txn.events().begin(command.event);
    }
    txn.count_lookups(command.flags.contains(Flags::COUNTS_LOOKUPS));
}

/// Lists a message among the transaction's changes, as `topic (1) | channel length (8) | channel |
/// message`.
pub fn defer_message(txn: &mut Txn<'_>, topic: Topic, channel: &[u8], message: &[u8]) {
    let len = channel.len().to_le_bytes();
    txn.events().note_message(&[&[topic as u8][..], &len, channel, message].concat());
}

/// Publishes the events for the range `stretch` of the latest transaction's list of changes.
#[inline]
pub fn publish(server: &Server, locked: &mut Locked<'_>, mut stretch: Range<usize>) {
    if locked.changes().may_have_messages() {
        stretch.start = publish_messages(server, locked, stretch.clone());
    }
    if !stretch.is_empty() && locked.options().notes_writes {
        publish_events(server, locked, stretch);
    }
}

/// Publishes the deferred messages in `stretch`, each after the events that came before it. Returns
/// the place after the last.
#[cold]
fn publish_messages(server: &Server, locked: &mut Locked<'_>, stretch: Range<usize>) -> usize {
    let position = locked.queue_log();
    let first = stretch.start.max(locked.changes().places().start);
    let mut start = first;
    for place in first..stretch.end {
        let is_message = |(cause, ..): &(Cause, u32, &[u8])| *cause == Cause::Message;
        let Some((.., listed)) = locked.changes().causes(place..place + 1).find(is_message) else {
            continue;
        };
        let listed = listed.to_vec();
        if locked.options().notes_writes {
            publish_events(server, locked, start..place);
        }
        start = place + 1;
        let (len, rest) = listed[1..].split_first_chunk().expect("it was listed with a length");
        let (channel, message) = rest.split_at(usize::from_le_bytes(*len));
        let topic = Topic::ALL[usize::from(listed[0])];
        server.channels.publish(topic, channel, message, |mailbox, push| {
            mailbox.post(Letter::Push(push), position);
        });
    }
    start
}

fn publish_events(server: &Server, locked: &mut Locked<'_>, stretch: Range<usize>) {
    if server.channels.count(Topic::Channel) + server.channels.count(Topic::Pattern) == 0 {
        return;
    }
    let classes = server.settings().notify_keyspace_events;
    let position = locked.queue_log();
    let mut channel = Vec::new();
    let mut digits = itoa::Buffer::new();
    events::each(locked.changes().causes(stretch), |Event { class, name, db, key }, fields| {
        let mut publish = |wanted: Classes, prefix: &str, subject: &[&[u8]], message: &[u8]| {
            if !classes.contains(wanted | class) {
                return;
            }
            channel.clear();
            for part in
                [prefix.as_bytes(), digits.format(db).as_bytes(), b"__:"].iter().chain(subject)
            {
                channel.extend_from_slice(part);
            }
            server.channels.publish(Topic::Channel, &channel, message, |mailbox, push| {
                mailbox.post(Letter::Push(push), position);
            });
        };
        let name = name.as_bytes();
        publish(Classes::KEYSPACE, "__keyspace@", &[key], name);
        publish(Classes::KEYEVENT, "__keyevent@", &[name], key);
        if fields.is_empty() {
            return;
        }
        let list = listed(fields);
        publish(Classes::SUBKEYSPACE, "__subkeyspace@", &[key], &[name, &list].join(&b'|'));
        let of_key = [&listed(&[key])[..], &list].join(&b'|');
        publish(Classes::SUBKEYEVENT, "__subkeyevent@", &[name], &of_key);
        // A line feed ends the key in these channels' names, so a key that has one gets none.
        if !key.contains(&b'\n') {
            for field in fields {
                publish(
                    Classes::SUBKEYSPACE_ITEM,
                    "__subkeyspaceitem@",
                    &[key, b"\n", field],
                    name,
                );
            }
        }
        publish(Classes::SUBKEYSPACE_EVENT, "__subkeyspaceevent@", &[name, b"|", key], &list);
    });
}

/// Joins names with commas. Each follows its length and a colon, so it may hold any bytes.
fn listed(names: &[&[u8]]) -> Vec<u8> {
    let mut list = Vec::new();
    let mut digits = itoa::Buffer::new();
    for name in names {
        for part in [digits.format(name.len()).as_bytes(), b":", name, b","] {
            list.extend_from_slice(part);
        }
    }
    list.pop();
    list
}
