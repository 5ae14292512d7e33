//! Keyspace notifications. They derive from a transaction's list of changes once it has committed,
//! so no handler publishes any, and what is rolled back is never published.

mod events;

use std::ops::Range;

use thermocline_storage::{Locked, Txn};

use self::events::Event;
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

/// Publishes the events for the range `stretch` of the latest transaction's list of changes.
#[inline]
pub fn publish(server: &Server, locked: &mut Locked<'_>, stretch: Range<usize>) {
    if !stretch.is_empty() && locked.options().notes_writes {
        publish_events(server, locked, stretch);
    }
}

fn publish_events(server: &Server, locked: &mut Locked<'_>, stretch: Range<usize>) {
    if server.channels.count(Topic::Channel) + server.channels.count(Topic::Pattern) == 0 {
        return;
    }
    let classes = server.settings().notify_keyspace_events;
    let position = locked.queue_log();
    let mut channel = Vec::new();
    let mut digits = itoa::Buffer::new();
    events::each(locked.changes().causes(stretch), |Event { class, name, db, key }| {
        for (wanted, prefix, subject, message) in [
            (Classes::KEYSPACE, "__keyspace@", key, name.as_bytes()),
            (Classes::KEYEVENT, "__keyevent@", name.as_bytes(), key),
        ] {
            if classes.contains(wanted | class) {
                channel.clear();
                let parts = [prefix.as_bytes(), digits.format(db).as_bytes(), b"__:", subject];
                for part in parts {
                    channel.extend_from_slice(part);
                }
                server.channels.publish(Topic::Channel, &channel, message, |mailbox, push| {
                    mailbox.post(Letter::Push(push), position);
                });
            }
        }
    });
}
