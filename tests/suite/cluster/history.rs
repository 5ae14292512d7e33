//! Clients that append to lists and read them, and the check that their history is linearizable.
//!
//! Every element is unique, so the final lists give the one order in which the appends can have happened.

use std::collections::HashMap;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use anyhow::{Result, ensure};
use fastrand::Rng;
use thermocline_tests::Reply;
use thermocline_tests::cluster::router::Router;

pub const LISTS: usize = 8;

const LOOK: &str = "return {redis.call('LLEN', KEYS[1]), redis.call('LINDEX', KEYS[1], -1)}";

pub fn list_name(list: usize) -> String {
    format!("list:{list}")
}

#[derive(Debug)]
pub struct Event {
    list: usize,
    /// Also the element that an append adds.
    sent: u64,
    answered: u64,
    is_append: bool,
    /// The list's length just after it, if there was a reply.
    len: Option<usize>,
    /// The last element, if it has read that.
    last: Option<u64>,
}

#[derive(Default)]
pub struct Recorder {
    clock: AtomicU64,
    pub acknowledged: AtomicU64,
    pub is_over: AtomicBool,
}

impl Recorder {
    /// Each request goes to a random node first, so a deposed primary is asked for as long as it answers.
    pub fn work(&self, mut router: Router, ports: &[u16], mut rng: Rng) -> Vec<Event> {
        let mut events = Vec::new();
        while !self.is_over.load(SeqCst) {
            router.port = ports[rng.usize(..ports.len())];
            router.timeout = Duration::from_millis(if rng.u8(..10) == 0 { 1500 } else { 150 });
            let (list, kind, sent) =
                (rng.usize(..LISTS), rng.u8(..4), self.clock.fetch_add(1, SeqCst));
            let reply = match kind {
                0 => router.call(&["LLEN", &list_name(list)]),
                1 => router.call(&["EVAL", LOOK, "1", &list_name(list)]),
                _ => router.call(&["RPUSH", &list_name(list), &sent.to_string()]),
            };
            let (answered, reply) = (self.clock.fetch_add(1, SeqCst), reply.unwrap_or(Reply::Null));
            let leaves = reply.leaves();
            let len = leaves.first().and_then(|it| it.integer().ok()).map(|len| len as usize);
            let last = leaves.get(1).and_then(|it| it.text().ok()?.parse().ok());
            self.acknowledged.fetch_add((kind > 1 && len.is_some()).into(), SeqCst);
            events.push(Event { list, sent, answered, is_append: kind > 1, len, last });
            std::thread::sleep(Duration::from_millis(8));
        }
        events
    }
}

/// `lists` are the final lists.
pub fn verify(events: &[Event], lists: &[Vec<u64>]) -> Result<()> {
    for (list, elements) in lists.iter().enumerate() {
        let places: HashMap<_, _> = elements.iter().copied().zip(1..).collect();
        ensure!(places.len() == elements.len(), "list {list} has an element twice");
        // An event's place in the order: the length that it leaves, and an append before the reads of that.
        let (mut order, mut appends) = (Vec::new(), 0);
        for event in events.iter().filter(|event| event.list == list) {
            if event.is_append {
                let place = places.get(&event.sent).copied();
                ensure!(
                    event.len.is_none_or(|len| Some(len) == place),
                    "lost or misplaced: {event:?}"
                );
                // Without a reply, it may have happened at any later time.
                let answered = if event.len.is_some() { event.answered } else { u64::MAX };
                order.extend(place.map(|place| ((place, false), event, answered)));
                appends += usize::from(place.is_some());
            } else if let Some(len) = event.len {
                let is_true = event.last.is_none_or(|last| places.get(&last) == Some(&len));
                ensure!(
                    len <= elements.len() && is_true,
                    "it saw a write that was lost: {event:?}"
                );
                order.push(((len, true), event, event.answered));
            }
        }
        ensure!(appends == elements.len(), "list {list} has elements that nobody sent");
        order.sort_by_key(|(place, event, _)| (*place, event.sent));
        let mut latest: Option<&Event> = None;
        for (_, event, answered) in order {
            ensure!(
                latest.is_none_or(|it| it.sent < answered),
                "{latest:?} missed the earlier {event:?}"
            );
            latest = latest.filter(|it| it.sent > event.sent).or(Some(event));
        }
    }
    Ok(())
}

#[test]
fn the_check_finds_a_stale_read_and_a_lost_write() {
    let event = |sent, is_append, len| Event {
        list: 0,
        sent,
        answered: sent + 1,
        is_append,
        len,
        last: None,
    };
    let history = |len| [event(0, true, Some(1)), event(2, true, None), event(4, false, Some(len))];
    assert!(verify(&history(1), &[vec![0]]).is_ok() && verify(&history(1), &[vec![0, 2]]).is_ok());
    assert!(verify(&history(0), &[vec![0]]).is_err());
    assert!(verify(&history(2), &[vec![0]]).is_err());
    assert!(verify(&history(1), &[vec![2]]).is_err());
}
