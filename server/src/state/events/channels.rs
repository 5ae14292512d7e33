//! Who is subscribed to what.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use thermocline_proto::glob;

use crate::state::clients::Client;
use crate::state::clients::mailbox::{Mailbox, Push};
use crate::state::limits::name_weight;

/// What kind of name a subscription has. Each kind is a separate namespace.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Topic {
    Channel,
    Pattern,
    Shard,
}

impl Topic {
    pub const ALL: [Self; 3] = [Self::Channel, Self::Pattern, Self::Shard];
}

/// One client's subscriptions.
#[derive(Default)]
pub struct Subscriptions {
    names: [BTreeSet<Box<[u8]>>; 3],
    len: usize,
    weight: usize,
}

impl Subscriptions {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub fn weight(&self) -> usize {
        self.weight
    }

    /// The memory that the subscriptions would take with `names` added, or `None` if no name is
    /// new.
    pub fn weight_with<'a>(
        &self,
        topic: Topic,
        names: impl Iterator<Item = &'a [u8]>,
    ) -> Option<usize> {
        let new = names.filter(|name| !self.names[topic as usize].contains(*name));
        new.map(name_weight).reduce(usize::saturating_add).map(|added| self.weight + added)
    }

    pub fn names(&self, topic: Topic) -> Vec<Box<[u8]>> {
        self.names[topic as usize].iter().cloned().collect()
    }

    #[inline]
    pub fn len_of(&self, topic: Topic) -> usize {
        self.names[topic as usize].len()
    }

    /// The count in the reply to a subscription, for which shard channels count apart from the rest.
    pub fn count(&self, topic: Topic) -> usize {
        let shards = self.names[Topic::Shard as usize].len();
        if topic == Topic::Shard { shards } else { self.len - shards }
    }
}

/// By client id.
type Subscribers = BTreeMap<u64, Arc<Mailbox>>;

#[derive(Default)]
pub struct Channels(Mutex<[HashMap<Box<[u8]>, Subscribers>; 3]>);

/// Unlike in `KEYS`, not even `*` matches an empty name.
pub fn matches(pattern: &[u8], channel: &[u8]) -> bool {
    if channel.is_empty() { pattern.is_empty() } else { glob::matches(pattern, channel) }
}

impl Channels {
    /// Starts or ends a subscription, and tells whether that changed anything.
    pub fn set(&self, client: &mut Client, topic: Topic, name: &[u8], is_subscribed: bool) -> bool {
        let Client { subscriptions, mailbox, .. } = client;
        let own = &mut subscriptions.names[topic as usize];
        if own.contains(name) == is_subscribed {
            return false;
        }
        let all = &mut self.0.lock()[topic as usize];
        let subscribers = all.entry(name.into()).or_default();
        if is_subscribed {
            own.insert(name.into());
            subscriptions.len += 1;
            subscriptions.weight += name_weight(name);
            subscribers.insert(mailbox.id, mailbox.clone());
        } else {
            own.remove(name);
            subscriptions.len -= 1;
            subscriptions.weight -= name_weight(name);
            subscribers.remove(&mailbox.id);
            if subscribers.is_empty() {
                all.remove(name);
            }
        }
        true
    }

    pub fn unsubscribe_all(&self, client: &mut Client) {
        for topic in Topic::ALL {
            for name in client.subscriptions.names(topic) {
                self.set(client, topic, &name, false);
            }
        }
    }

    /// Calls `send` with each receiver of a message to a channel or a shard channel.
    pub fn publish(
        &self,
        topic: Topic,
        channel: &[u8],
        message: &[u8],
        mut send: impl FnMut(&Arc<Mailbox>, Push),
    ) {
        let mut send_all = |subscribers: &Subscribers, words: &[&[u8]]| {
            let push = Push::of(words);
            for mailbox in subscribers.values() {
                send(mailbox, push.clone());
            }
        };
        let all = self.0.lock();
        if let Some(subscribers) = all[topic as usize].get(channel) {
            let kind = if topic == Topic::Shard { "smessage" } else { "message" };
            send_all(subscribers, &[kind.as_bytes(), channel, message]);
        }
        if topic == Topic::Channel {
            for (pattern, subscribers) in &all[Topic::Pattern as usize] {
                if matches(pattern, channel) {
                    send_all(subscribers, &[b"pmessage", pattern, channel, message]);
                }
            }
        }
    }

    pub fn each_subscription(&self, mut visit: impl FnMut(Topic, &[u8], &Arc<Mailbox>)) {
        let all = self.0.lock();
        for topic in [Topic::Channel, Topic::Pattern, Topic::Shard] {
            for (name, subscribers) in &all[topic as usize] {
                for mailbox in subscribers.values() {
                    visit(topic, name, mailbox);
                }
            }
        }
    }

    /// The number of names that have a subscriber.
    pub fn count(&self, topic: Topic) -> usize {
        self.0.lock()[topic as usize].len()
    }

    pub fn subscriber_count(&self, topic: Topic, name: &[u8]) -> usize {
        self.0.lock()[topic as usize].get(name).map_or(0, Subscribers::len)
    }

    pub fn names(&self, topic: Topic, pattern: Option<&[u8]>) -> Vec<Box<[u8]>> {
        let all = &self.0.lock()[topic as usize];
        let is_wanted = |name: &[u8]| pattern.is_none_or(|pattern| matches(pattern, name));
        all.keys().filter(|name| is_wanted(name)).cloned().collect()
    }
}
