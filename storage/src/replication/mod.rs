//! The replication stream: the commands with which a replica repeats each transaction.
//!
//! ```text
//! transaction ─▶ outgoing ─▶ writer ─▶ journal, beside the transaction's effects
//!                               └────▶ log ─▶ backlog ─▶ readers, as far as the journal is safe
//! ```
//!
//! So the data and its place in the stream are saved together. There is no stream until a replica
//! asks for one.

mod backlog;
mod history;
mod outgoing;
mod reader;
mod spilled;
mod writer;

use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::Duration;

use parking_lot::Mutex;
use thermocline_proto::schema;

use self::backlog::{Backlog, Segment};
pub use self::history::{History, ReplicationId};
pub(crate) use self::outgoing::{Outgoing, OutgoingMark};
use self::reader::Bookmark;
pub use self::reader::LogReader;
use self::spilled::Stretch;
pub(crate) use self::writer::LogWriter;
use crate::base::alarm::Alarm;
use crate::base::error::Failure;
use crate::base::options::Options;
use crate::base::units::Position;
use crate::cold::ColdTier;
use crate::journal::BUFFER_KEPT_MAX;

/// Once this many bytes are queued, the background thread writes them to the backlog, even if no
/// reader has asked for them.
const QUEUED_MAX: usize = 256 << 10;

/// The backlog takes at most its volume's size divided by this, so that no replica can fill the
/// disk.
const VOLUME_DIVISOR: u64 = 10;

/// A change of the server's role in replication, or of the stream that it is on.
#[derive(Clone, Debug)]
pub enum RoleChange {
    /// The server becomes a replica, or switches to another primary.
    Follow,
    /// The server becomes a primary, under a new id if it was a replica.
    Lead,
    /// A replica has come, so a primary needs a stream with an id of its own.
    Serve,
    /// The server's primary continues the stream under a new id.
    Rename(ReplicationId),
    /// The server's data is now a full copy, as of this place in a primary's stream.
    Adopt { id: ReplicationId, offset: u64, db: u32 },
    /// The stream ends, because it no longer leads to the server's data or no replica needs it.
    End,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Role {
    /// A primary without a stream.
    #[default]
    Standalone,
    Primary,
    Replica,
}

/// The replication stream as replicas can read it, up to the end of the last hold of the execution
/// lock.
pub struct ReplicationLog {
    directory: PathBuf,
    cold: Arc<ColdTier>,
    shared: Mutex<Shared>,
    /// The files, and a buffer that is swapped with the queue for each write. Lock this before
    /// `shared`.
    backlog: Mutex<(Backlog, Stretch)>,
    is_replica: AtomicBool,
    disk_bytes: AtomicU64,
    pub(crate) writer: Alarm,
}

#[derive(Default)]
struct Shared {
    history: Option<History>,
    /// Once the journal has reached this position, it holds all of the stream so far.
    position: Position,
    /// The first offset that can be read.
    start: u64,
    /// The latest bytes of the stream, which are not yet written to the backlog.
    queue: Stretch,
    /// Spilled bytes have yet to reach the backlog. That takes long, so readers leave it to the
    /// background thread.
    awaits_spilled: bool,
    bookmarks: Vec<Weak<Bookmark>>,
    /// Readers that have reached the end.
    wakers: Vec<Waker>,
    /// The lineage in which a primary's command could not be applied.
    stuck_in: Option<u64>,
    backlog_size: u64,
    /// The most bytes that the volume can spare for the backlog. It is unknown during recovery.
    disk_limit: Option<u64>,
    backlog_lifetime: Option<Duration>,
}

impl Shared {
    fn is_write_due(&self) -> bool {
        self.queue.bytes.len() >= QUEUED_MAX || self.queue.has_spilled()
    }

    fn wake_readers(&mut self) {
        for waker in self.wakers.drain(..) {
            waker.wake();
        }
    }

    fn end(&self) -> u64 {
        self.history.as_ref().map_or(0, |history| history.offset)
    }

    fn lineage(&self) -> u64 {
        self.history.as_ref().map_or(0, |history| history.lineage)
    }

    /// The first offset that must be kept, to fill the backlog's size or for a reader that is not
    /// too far behind. The disk limit overrides both.
    fn first_wanted(&mut self) -> u64 {
        let end = self.end();
        self.bookmarks.retain(|bookmark| bookmark.strong_count() > 0);
        let bookmarks = self.bookmarks.iter().filter_map(Weak::upgrade);
        let kept = bookmarks.filter_map(|bookmark| {
            let offset = bookmark.offset.load(Relaxed);
            (end.saturating_sub(offset) <= bookmark.lag_max).then_some(offset)
        });
        let wanted = kept.fold(end.saturating_sub(self.backlog_size), u64::min);
        wanted.max(end.saturating_sub(self.disk_limit.unwrap_or(u64::MAX)))
    }
}

impl ReplicationLog {
    /// Opens the log as of the cold tier's position. [`ReplicationLog::rebuild`] then adds what the
    /// journal holds.
    pub(crate) fn open(
        directory: PathBuf,
        cold: Arc<ColdTier>,
        stored: &schema::Replication,
        options: &Options,
    ) -> Result<Self, Failure> {
        let history = History::from_stored(stored);
        let backlog = Backlog::open(directory.clone(), history.as_ref())?;
        let log = Self {
            directory,
            cold,
            is_replica: false.into(),
            disk_bytes: backlog.disk_bytes().into(),
            shared: Shared { history, start: backlog.start(), ..Shared::default() }.into(),
            backlog: Mutex::new((backlog, Stretch::default())),
            writer: Alarm::default(),
        };
        log.set_options(options);
        Ok(log)
    }

    pub(crate) fn set_options(&self, options: &Options) {
        let mut shared = self.shared.lock();
        shared.backlog_size = options.backlog_size;
        shared.backlog_lifetime = options.backlog_lifetime;
    }

    /// Limits the backlog to its share of `volume`, which is the disk space that the data can use,
    /// not counting the backlog's own files.
    pub(crate) fn fit_within(&self, volume: u64) {
        self.shared.lock().disk_limit = Some((volume + self.disk_bytes()) / VOLUME_DIVISOR);
    }

    pub fn history(&self) -> Option<History> {
        self.shared.lock().history.clone()
    }

    pub fn offset(&self) -> u64 {
        self.shared.lock().end()
    }

    /// The stream's end, and the journal position that must be safe before all of it can be sent.
    pub fn end(&self) -> (u64, Position) {
        let shared = self.shared.lock();
        (shared.end(), shared.position)
    }

    /// The offsets from which a replica can resume.
    pub fn backlog(&self) -> Range<u64> {
        let shared = self.shared.lock();
        shared.start..shared.end()
    }

    pub fn disk_bytes(&self) -> u64 {
        self.disk_bytes.load(Relaxed)
    }

    #[inline]
    pub fn is_replica(&self) -> bool {
        self.is_replica.load(Relaxed)
    }

    /// The id and offset from which to ask a primary to resume, or `None` if a full copy is needed.
    pub fn resumable(&self) -> Option<(ReplicationId, u64)> {
        let shared = self.shared.lock();
        let history = shared.history.as_ref().filter(|it| shared.stuck_in != Some(it.lineage))?;
        Some((history.id, history.offset))
    }

    /// Notes that what comes next in the stream cannot be applied, so resuming is of no use.
    pub fn insist_on_full_copy(&self) {
        let mut shared = self.shared.lock();
        shared.stuck_in = Some(shared.lineage());
    }

    /// Makes what `writer` has gathered visible to readers. It must already be queued in the
    /// journal, which ends at `position`.
    #[inline]
    pub(crate) fn publish(&self, writer: &mut LogWriter, position: Position) {
        if std::mem::take(&mut writer.has_news) {
            self.catch_up(writer, position);
        }
    }

    /// Adds what `writer` has replayed from the journal during recovery.
    pub(crate) fn rebuild(&self, writer: &mut LogWriter, position: Position) {
        self.publish(writer, position);
        if self.shared.lock().is_write_due() {
            self.write();
        }
    }

    fn catch_up(&self, writer: &mut LogWriter, position: Position) {
        let mut shared = self.shared.lock();
        let lineage = shared.lineage();
        match (&mut shared.history, &writer.history) {
            (Some(old), Some(new)) if (old.id, old.lineage) == (new.id, new.lineage) => {
                old.offset = new.offset;
                old.db = new.db;
            }
            (old, new) => old.clone_from(new),
        }
        if shared.lineage() != lineage {
            shared.queue.clear();
            shared.start = shared.end() - writer.stretch.len();
        }
        shared.awaits_spilled |= writer.stretch.has_spilled();
        shared.queue.append(&mut writer.stretch);
        writer.stretch.bytes.shrink_to(BUFFER_KEPT_MAX);
        shared.position = position;
        self.is_replica.store(writer.is_replica, Relaxed);
        if shared.is_write_due() {
            self.writer.ring();
        }
        shared.wake_readers();
    }

    /// Writes the queue to the backlog, and deletes the segments that are no longer needed.
    pub(crate) fn write(&self) {
        let (backlog, buffer) = &mut *self.backlog.lock();
        let mut shared = self.shared.lock();
        std::mem::swap(buffer, &mut shared.queue);
        let lineage = shared.lineage();
        let end = shared.end();
        let size = shared.backlog_size.min(shared.disk_limit.unwrap_or(u64::MAX));
        drop(shared);
        if lineage != backlog.lineage {
            backlog.restart(lineage, end - buffer.len());
        }
        let append =
            |bytes: &[u8]| backlog.append(bytes, size).map_err(Failure::at(&self.directory));
        if let Err(failure) = buffer.each(&self.cold, append) {
            tracing::warn!("dropping the backlog: {failure}");
            backlog.restart(lineage, end);
        }
        buffer.clear();
        buffer.bytes.shrink_to(BUFFER_KEPT_MAX);
        self.trim(backlog, Shared::first_wanted);
        let mut shared = self.shared.lock();
        if shared.awaits_spilled && !shared.queue.has_spilled() {
            shared.awaits_spilled = false;
            shared.wake_readers();
        }
    }

    fn trim(&self, backlog: &mut Backlog, first_wanted: impl FnOnce(&mut Shared) -> u64) {
        let mut shared = self.shared.lock();
        if shared.lineage() == backlog.lineage {
            let offset = first_wanted(&mut shared);
            shared.start = backlog.start_after_trim(offset);
            drop(shared);
            backlog.trim(offset);
        }
        self.disk_bytes.store(backlog.disk_bytes(), Relaxed);
    }

    /// Returns the segment that holds `offset`, first writing the queue if the backlog ends before
    /// `end`.
    fn segment_with(&self, offset: u64, end: u64) -> Option<Segment> {
        let lineage = self.shared.lock().lineage();
        let is_written = |backlog: &Backlog| backlog.lineage == lineage && backlog.end >= end;
        if !is_written(&self.backlog.lock().0) {
            self.write();
        }
        self.backlog.lock().0.segment_with(offset)
    }

    /// Keeps replicas from resuming in a segment that cannot be read, or before it.
    fn discard_through(&self, segment: Segment) {
        let (backlog, _) = &mut *self.backlog.lock();
        if backlog.lineage == segment.lineage {
            let end = backlog.end_of(segment);
            self.trim(backlog, |_| end);
        }
    }

    /// How long the stream is kept for replicas that may come back. It is `None` unless this is a
    /// primary with a stream that no replica is reading.
    pub(crate) fn lifetime_without_replicas(&self) -> Option<Duration> {
        let shared = self.shared.lock();
        let is_alone = shared.history.is_some() && !self.is_replica();
        shared.backlog_lifetime.filter(|_| is_alone && shared.bookmarks.is_empty())
    }
}
