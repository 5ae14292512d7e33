//! Holds a primary's replies back until no failover can contradict them.
//!
//! Only a synced replica is ever promoted, and the primary *awaits* every replica that etcd may list
//! as synced. A reply leaves once each of those has
//!
//! - saved every write that the reply observed, and
//! - shown that it still follows this primary, at some time after the request arrived.
//!
//! A promoted replica shows neither, so a deposed primary answers nothing, and no clock is involved.
//! Saving a write of the same request shows both. Otherwise the replica has to echo a *probe*.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use thermocline_storage::{Position, Store};
use tokio::sync::watch;

use super::map::Id;

/// What a primary knows of one of its shard's replicas.
#[derive(Clone, Copy)]
pub struct Follower {
    pub is_awaited: bool,
    /// The offset that it has saved, once it has said so on its present link.
    pub saved: Option<u64>,
    /// The same, on any link. A replica that reconnects and says it again has not advanced.
    last_saved: Option<u64>,
    /// When it last saved more, or lacked nothing.
    pub advanced_at: Instant,
    /// The latest probe that it has echoed, and when.
    echoed: u64,
    pub heard_at: Instant,
    /// Whether the link for probes is up. It is `None` until that has first connected.
    pub is_linked: Option<bool>,
}

/// What a client's output depends on, from its first request or mail until it has passed the gate.
#[derive(Clone, Copy)]
pub struct Arrival {
    term: u64,
    /// When the first request came, no replica had been sent anything beyond this offset. Mail needs no probe.
    offset: Option<u64>,
}

/// The outcome of a request is unknown, so its client must be disconnected without a reply.
#[derive(Debug, thiserror::Error)]
#[error("this node is no longer its shard's primary")]
pub struct Deposed;

#[derive(Default)]
struct State {
    followers: BTreeMap<Id, Follower>,
    /// False in asynchronous mode, for as long as every awaited replica answers.
    is_strict: bool,
    /// The latest term that ended with replies in doubt, and its writes that replicas may lack.
    lost_term: u64,
    lost_writes: Range<Position>,
    /// How much of the stream this node has saved, and so can have sent.
    sendable: u64,
    /// An end of the stream that it had yet to save, with its journal position and its time.
    unsaved: Option<((u64, Position), Instant)>,
}

impl State {
    fn awaited(&self) -> impl Iterator<Item = &Follower> {
        self.followers.values().filter(|follower| follower.is_awaited)
    }
}

pub struct Gate {
    state: watch::Sender<State>,
    is_shut: AtomicBool,
    /// Counts the times that the node has stopped being a primary, from 1.
    term: AtomicU64,
    /// Every awaited replica has the writes up to here.
    saved_position: AtomicU64,
    /// The number of the latest probe that was asked for.
    probes: watch::Sender<u64>,
}

impl Default for Gate {
    fn default() -> Self {
        Self {
            state: watch::Sender::default(),
            is_shut: false.into(),
            term: 1.into(),
            saved_position: 0.into(),
            probes: watch::Sender::default(),
        }
    }
}

impl Gate {
    /// Notes a request that is about to use the data.
    #[inline]
    pub fn note_request(&self, arrival: &mut Option<Arrival>, store: &Store) {
        let arrival = arrival.get_or_insert(Arrival { term: self.term.load(SeqCst), offset: None });
        if arrival.offset.is_none() {
            let is_shut = self.is_shut.load(SeqCst);
            arrival.offset = Some(if is_shut { store.replication().offset() } else { u64::MAX });
        }
    }

    /// Notes mail that was posted at a journal position, perhaps in an earlier term.
    pub fn note_mail(&self, arrival: &mut Option<Arrival>, position: Position) {
        let state = self.state.borrow();
        let is_lost = state.lost_writes.contains(&position);
        let term = if is_lost { state.lost_term } else { self.term.load(SeqCst) };
        let arrival = arrival.get_or_insert(Arrival { term, offset: None });
        arrival.term = arrival.term.min(term);
    }

    /// Waits until output may leave that has observed the journal up to `observed`.
    #[inline]
    pub async fn pass(
        &self,
        store: &Store,
        arrival: Arrival,
        observed: Position,
    ) -> Result<(), Deposed> {
        if self.is_shut.load(SeqCst) {
            // A row forgets its journal position at a checkpoint, which does not wait for replicas.
            return self
                .confirm(store, arrival, Some(observed.max(store.checkpoint_position())))
                .await;
        }
        if arrival.term <= self.state.borrow().lost_term { Err(Deposed) } else { Ok(()) }
    }

    /// Waits until the awaited replicas have saved everything so far and still follow, in either mode.
    pub async fn drain(&self, store: &Store) -> Result<(), Deposed> {
        let arrival = Arrival { term: self.term.load(SeqCst), offset: Some(u64::MAX) };
        self.confirm(store, arrival, None).await
    }

    /// Without a `position`, this is for a drain.
    async fn confirm(
        &self,
        store: &Store,
        arrival: Arrival,
        position: Option<Position>,
    ) -> Result<(), Deposed> {
        let is_saved = position.is_some_and(|it| it <= self.saved_position.load(SeqCst));
        let offset = (!is_saved).then(|| store.replication().offset());
        let mut probe = 0;
        if arrival.offset.is_some() && offset <= arrival.offset {
            self.probes.send_modify(|latest| {
                *latest += 1;
                probe = *latest;
            });
        }
        let mut states = self.state.subscribe();
        let state = states.wait_for(|state| {
            arrival.term <= state.lost_term
                || (position.is_some() && !state.is_strict)
                || state.awaited().all(|it| it.saved >= offset && it.echoed >= probe)
        });
        let state = state.await.map_err(|_| Deposed)?;
        if arrival.term <= state.lost_term {
            return Err(Deposed);
        }
        if let Some(position) = position.filter(|_| state.is_strict) {
            self.saved_position.fetch_max(position, SeqCst);
        }
        Ok(())
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        self.state.send_modify(|state| {
            change(state);
            self.is_shut.store(state.is_strict && state.awaited().next().is_some(), SeqCst);
        });
    }

    fn change_follower(&self, node: Id, change: impl FnOnce(&mut Follower)) {
        self.change(|state| {
            if let Some(follower) = state.followers.get_mut(&node) {
                change(follower);
            }
        });
    }

    pub fn followers(&self) -> BTreeMap<Id, Follower> {
        self.state.borrow().followers.clone()
    }

    /// Says which replicas there are, and whether each is awaited.
    pub fn set_followers(&self, replicas: impl Iterator<Item = (Id, bool)>) {
        let now = Instant::now();
        let new = Follower {
            is_awaited: false,
            saved: None,
            last_saved: None,
            advanced_at: now,
            echoed: 0,
            heard_at: now,
            is_linked: None,
        };
        self.change(|state| {
            let known = |id| state.followers.get(&id).copied().unwrap_or(new);
            let followers =
                replicas.map(|(id, is_awaited)| (id, Follower { is_awaited, ..known(id) }));
            state.followers = followers.collect();
        });
    }

    pub fn begin_awaiting(&self, node: Id) {
        self.change_follower(node, |follower| follower.is_awaited = true);
    }

    /// Notes which replicas have all that could be sent, and whether replies are to wait.
    pub fn review(&self, store: &Store, is_strict: bool) {
        let (end, now) = (store.replication().end(), Instant::now());
        self.change(|state| {
            state.is_strict = is_strict;
            let saved =
                state.unsaved.take_if(|((_, position), _)| store.journal().is_safe(*position));
            state.sendable = saved.map_or(state.sendable, |((offset, _), _)| offset);
            state.unsaved.get_or_insert((end, now));
            let sendable = Some(state.sendable.min(end.0));
            for follower in state.followers.values_mut().filter(|it| it.saved >= sendable) {
                follower.advanced_at = now;
            }
        });
    }

    /// For how long this node's own disk has kept the stream back, as of the last review.
    pub fn disk_delay(&self) -> Duration {
        self.state.borrow().unsaved.map_or(Duration::ZERO, |(_, since)| since.elapsed())
    }

    pub fn note_saved(&self, node: Id, offset: u64) {
        self.change_follower(node, |follower| {
            follower.saved = Some(offset);
            if follower.last_saved.replace(offset) < Some(offset) {
                follower.advanced_at = Instant::now();
            }
        });
    }

    /// Forgets a replica's offset once its replication link has ended. The stream may start afresh.
    pub fn forget_saved(&self, node: Id) {
        self.change_follower(node, |follower| follower.saved = None);
    }

    pub fn probes(&self) -> watch::Receiver<u64> {
        self.probes.subscribe()
    }

    pub fn note_echo(&self, node: Id, probe: u64) {
        self.change_follower(node, |follower| {
            follower.echoed = follower.echoed.max(probe);
            follower.heard_at = Instant::now();
            follower.is_linked = Some(true);
        });
    }

    pub fn note_broken_link(&self, node: Id) {
        self.change_follower(node, |follower| {
            follower.is_linked = follower.is_linked.and(Some(false))
        });
    }

    /// Ends the node's time as a primary, under the execution lock. Unless [`Gate::drain`] has
    /// confirmed all that it did, the replies that still wait are lost. Its journal ends at `end`.
    pub fn end_term(&self, is_drained: bool, end: Position) {
        self.change(|state| {
            let term = self.term.fetch_add(1, SeqCst);
            if !is_drained {
                state.lost_term = term;
                let is_guarded = self.is_shut.load(SeqCst);
                let saved = if is_guarded { self.saved_position.load(SeqCst) } else { end };
                state.lost_writes = saved + 1..end + 1;
            }
            state.followers.clear();
            state.unsaved = None;
        });
    }
}
