//! Sends the journal to the archive, in spans.
//!
//! A new span begins with each process and each change of role. It also begins after a *break*: a
//! staged load, which the journal does not hold, or a gap, where the journal was deleted unsent.
//! Only what is synced is sent, so a power cut cannot take back what the archive has.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use prost::Message;
use thermocline_proto::schema::archive::{Head, Role};
use thermocline_proto::schema::{Bypass, Timed};
use thermocline_storage::{Micros, Moment, Position, Tail, TailEnd, fine_clock};

use super::compression::Compression;
use super::layout::{self, PIECE_LEN, SpanId};
use super::objects::Uploads;
use super::{Inventory, Job, Objects};
use crate::state::archive::Status;
use crate::state::cluster::{Standing, View};
use crate::state::replication::Phase;
use crate::state::server::Server;

/// Without writes, the head is renewed after this many intervals, to show that there were none.
const IDLE_INTERVALS: u32 = 3;

/// Every hold of the lock ends in its time, which has this many bytes.
const STAMP_LEN: u64 = size_of::<Micros>() as u64;

/// A time throughout which the server was seen in one role.
#[derive(Clone, Copy)]
struct Term {
    role: Role,
    since: Micros,
    until: Micros,
}

impl Term {
    fn now(server: &Server) -> Self {
        let is_outside =
            |view: &View| view.standing != Standing::Member && view.shard.slots.is_empty();
        let role = match server.replication.upstream().map(|upstream| upstream.status().phase) {
            None if server.cluster().is_some_and(|it| is_outside(&it.view())) => Role::Detached,
            None => Role::Primary,
            Some(Phase::Connected) => Role::Replica,
            Some(_) => Role::Detached,
        };
        let now = fine_clock();
        Self { role, since: now, until: now }
    }
}

pub struct Sender {
    server: Arc<Server>,
    tail: Tail,
    /// The terms that have ended but are not sent yet, each with the moment at which that was seen.
    ended: VecDeque<(Term, Moment)>,
    term: Term,
    sent_at: Option<Instant>,
    compression: Compression,
}

impl Job for Sender {
    const THREAD: &str = "archive";
    const TASK: &str = "send the journal to the archive";
    const RETRY_PAUSE_MAX: Duration = Duration::from_secs(2);

    fn error(status: &mut Status) -> &mut Option<String> {
        &mut status.journal_error
    }

    fn is_due(&mut self) -> bool {
        self.watch_role();
        let journal = self.server.store.journal();
        let unsent = journal.written().saturating_sub(self.tail.position());
        let intervals = if unsent > 0 { 1 } else { IDLE_INTERVALS };
        self.sent_at.is_none_or(|at| at.elapsed() >= intervals * self.interval())
            || !self.ended.is_empty()
            || unsent > (journal.kept_max() / 4).max(PIECE_LEN as u64)
            || journal.has_new_staged_load()
            || self.server.archive.is_urgent.swap(false, Relaxed)
    }

    fn work(&mut self, objects: &Objects) -> Result<()> {
        self.sent_at = Some(Instant::now());
        self.compression.begin_round(Instant::now());
        let head = self.current_head(objects)?;
        let mut head = head.map_or_else(|| self.first_span(objects), Ok)?;
        let now = self.server.store.synced_moment();
        self.watch_role();
        while let Some(&(_, end)) = self.ended.front() {
            head = self.send(objects, head, end)?;
            let next = self.ended.get(1).map_or(self.term, |(term, _)| *term);
            head = self.store(objects, continuation(&head), next)?;
            self.ended.pop_front();
        }
        self.send(objects, head, now).map(drop)
    }
}

/// A new span that goes on from the end of `parent`.
fn continuation(parent: &Head) -> Head {
    let Head { id, end, end_time, end_stamp, .. } = *parent;
    let first = span_at(Moment { position: end, time: end_time }, end_stamp);
    Head { parent: id, continues_parent: true, ..first }
}

/// A new span that is still empty.
fn span_at(Moment { position, time }: Moment, end_stamp: Micros) -> Head {
    // The system seeds this, so two machines do not make up the same id.
    let id = RandomState::new().hash_one(()).max(1);
    let (start, end) = (position, position);
    Head { id, start, end, start_time: time, end_time: time, end_stamp, ..Head::default() }
}

impl Sender {
    pub fn new(server: Arc<Server>) -> Self {
        let (tail, term) = (server.store.journal().tail(0), Term::now(&server));
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let compression = Compression::new(cores, Instant::now());
        Self { server, tail, ended: VecDeque::new(), term, sent_at: None, compression }
    }

    fn interval(&self) -> Duration {
        Duration::from_millis(self.server.settings().archive_interval)
    }

    fn watch_role(&mut self) {
        let now = Term::now(&self.server);
        if now.role == self.term.role {
            self.term.until = now.until;
        } else {
            let ended = std::mem::replace(&mut self.term, now);
            self.ended.push_back((ended, self.server.store.synced_moment()));
        }
    }

    /// The term that is being sent.
    fn first_term(&self) -> Term {
        self.ended.front().map_or(self.term, |(term, _)| *term)
    }

    /// The time that ends at `position` in this server's journal, if that is still there.
    fn stamp_at(&self, position: Position) -> Result<Option<Micros>> {
        let mut stamp = None;
        let mut tail = self.server.store.journal().tail(position.saturating_sub(STAMP_LEN));
        tail.read(position, |bytes| {
            stamp = bytes.first_chunk().copied().map(Micros::from_le_bytes);
            anyhow::Ok(ControlFlow::Continue(()))
        })?;
        Ok(stamp)
    }

    /// The current span's head, unless the location has lost it, as when a volume is exchanged.
    fn current_head(&self, objects: &Objects) -> Result<Option<Head>> {
        let Some(head) = self.server.archive.status.lock().head.clone() else { return Ok(None) };
        if objects.has(layout::head(head.id))? {
            return Ok(Some(head));
        }
        // A folder that is merely absent fails here, and its span goes on once it is back.
        Objects::for_server(&self.server)?;
        tracing::warn!("the archive has lost what was sent to it, and begins again");
        let mut status = self.server.archive.status.lock();
        (status.head, status.restorable, status.gaps) = (None, None, status.gaps + 1);
        Ok(None)
    }

    /// Goes on from the furthest span whose end is in this server's journal, if there is one.
    fn first_span(&self, objects: &Objects) -> Result<Head> {
        let store = &self.server.store;
        let (inventory, written) = (Inventory::read(objects)?, store.synced_moment().position);
        let mut heads = Vec::from_iter(inventory.heads.values());
        heads.retain(|head| head.origin == store.origin() && head.end <= written);
        heads.sort_by_key(|head| (head.end, head.end_time, head.role_since));
        for head in heads.into_iter().rev() {
            if self.stamp_at(head.end)? == Some(head.end_stamp) {
                return self.store(objects, continuation(head), self.first_term());
            }
        }
        self.store(objects, self.span_from_now()?, self.first_term())
    }

    fn span_from_now(&self) -> Result<Head> {
        let Moment { position, time } = self.server.store.synced_moment();
        let time = if time == 0 { fine_clock() } else { time };
        Ok(span_at(Moment { position, time }, self.stamp_at(position)?.unwrap_or_default()))
    }

    /// Completes a head, and writes it. It is then the current one.
    fn store(&self, objects: &Objects, mut head: Head, term: Term) -> Result<Head> {
        let Server { store, archive, port, .. } = &*self.server;
        head.origin = store.origin();
        head.replication_ids.extend(store.replication_ids());
        head.replication_ids.sort_unstable();
        head.replication_ids.dedup();
        head.server = format!("{}:{port}", rustix::system::uname().nodename().to_string_lossy());
        head.retention = self.server.settings().archive_retention;
        head.set_role(term.role);
        head.role_since = term.since.max(head.start_time);
        head.role_until = term.until.min(head.end_time);
        objects.put(layout::head(head.id), head.encode_to_vec())?;

        // The stamp stays, so that the next process can recognize this span.
        store.journal().release(head.end.saturating_sub(STAMP_LEN));
        let mut status = archive.status.lock();
        let previous = status.head.replace(head.clone());
        if previous.is_none_or(|it| it.id != head.id && !head.continues_parent) {
            status.breaks += 1;
            status.base = None;
        }
        status.review();
        Ok(head)
    }

    /// Sends the journal up to `target`, and returns the head that is then current.
    fn send(&mut self, objects: &Objects, mut head: Head, target: Moment) -> Result<Head> {
        loop {
            let (stop, load) = self.send_for_an_interval(objects, &mut head, target.position)?;
            let is_done = stop == TailEnd::Reached && load.is_none();
            let complete_at = match load {
                Some(load) => load.time - 1,
                None if is_done => target.time,
                None => 0,
            };
            head.end_time = head.end_time.max(head.end_stamp).max(complete_at);
            head = self.store(objects, head, self.first_term())?;
            let next = match load {
                Some(load) => span_at(load, load.time),
                None if is_done => return Ok(head),
                None if stop == TailEnd::Stopped => {
                    self.compression.begin_round(Instant::now());
                    continue;
                }
                None => self.span_from_now()?,
            };
            head = self.store(objects, Head { parent: head.id, ..next }, self.first_term())?;
            if load.is_none() {
                self.server.archive.status.lock().gaps += 1;
                tracing::warn!(
                    "the archive has a gap, since it fell behind by more journal than is kept: \
                     it goes on from a new base copy"
                );
            }
        }
    }

    /// Sends pieces and advances `head` past them. It stops before a staged load, and then also
    /// returns the moment just after that.
    fn send_for_an_interval(
        &mut self,
        objects: &Objects,
        head: &mut Head,
        target: Position,
    ) -> Result<(TailEnd, Option<Moment>)> {
        if self.tail.position() != head.end {
            self.tail = self.server.store.journal().tail(head.end);
        }
        let deadline = Instant::now() + self.interval();
        let mut pieces = Pieces::new(objects, head, &mut self.compression);
        let mut load = None;
        let stop = self.tail.read(target, |mut record| {
            while let Some(Timed { effects, time, bypass }) = Timed::split_off(&mut record) {
                let end = head.end + effects.len() as u64;
                if bypass == Some(Bypass::StagedLoad) {
                    load = Some(Moment { position: end, time });
                    return Ok(ControlFlow::Break(()));
                }
                pieces.add(effects)?;
                (head.end, head.end_stamp) = (end, time);
            }
            ensure!(record.is_empty(), "the journal has no time at position {}", head.end);
            let is_late = pieces.has_sent && Instant::now() > deadline;
            Ok(if is_late { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        })?;
        pieces.finish()?;
        Ok((stop, load))
    }
}

/// Cuts the journal into objects.
struct Pieces<'a> {
    uploads: Uploads<'a>,
    compression: &'a mut Compression,
    span: SpanId,
    /// The position of `bytes`.
    start: Position,
    bytes: Vec<u8>,
    has_sent: bool,
}

impl<'a> Pieces<'a> {
    fn new(objects: &'a Objects, head: &Head, compression: &'a mut Compression) -> Self {
        let uploads = objects.uploads();
        Self {
            uploads,
            compression,
            span: head.id,
            start: head.end,
            bytes: Vec::new(),
            has_sent: false,
        }
    }

    fn add(&mut self, mut more: &[u8]) -> Result<()> {
        while let Some(part) = more.split_off(..PIECE_LEN - self.bytes.len()) {
            self.bytes.extend_from_slice(part);
            self.send()?;
        }
        self.bytes.extend_from_slice(more);
        Ok(())
    }

    fn send(&mut self) -> Result<()> {
        let positions = self.start..self.start + self.bytes.len() as u64;
        let object = self.compression.compress(&mut self.bytes)?;
        (self.start, self.has_sent) = (positions.end, true);
        let started = Instant::now();
        self.uploads.start(layout::journal_piece(self.span, &positions), object)?;
        self.compression.note_wait(started.elapsed());
        Ok(())
    }

    fn finish(mut self) -> Result<()> {
        if !self.bytes.is_empty() {
            self.send()?;
        }
        self.uploads.finish()
    }
}
