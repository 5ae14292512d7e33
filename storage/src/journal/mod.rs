//! The journal: every effect since the cold tier was last made durable.
//!
//! Transactions are *queued* under the execution lock, *written* by whoever first needs that, and
//! *synced* by one background thread. Each step takes everything that is waiting, so clients share
//! writes and fsyncs, and a frame never holds part of a transaction.

mod frame;
mod kept;
mod replay;
mod segment;
mod tail;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use self::frame::{HEADER_LEN, Place};
use self::kept::Kept;
pub(crate) use self::replay::{exists, replay};
use self::segment::Segment;
pub use self::tail::{Tail, TailEnd};
use crate::base::directory::Directory;
use crate::base::error::Failure;
use crate::base::options::Fsync;
use crate::base::units::Position;
use crate::base::watermark::Watermark;

/// A buffer that a huge transaction grew past this size is shrunk again. A hold of the execution
/// lock also ends once it has this much to journal.
pub(crate) const BUFFER_KEPT_MAX: usize = 512 << 10;

const PADDING: u64 = 256 << 10;
const PADDED_FRAME_MAX: usize = 32 << 10;

pub struct Journal {
    directory: PathBuf,
    seed: u64,
    segment_size_max: AtomicU64,
    lacks_spare: AtomicBool,
    /// Space for a frame header, then the records that are not yet written.
    queue: Mutex<Vec<u8>>,
    writer: Mutex<Writer>,
    written: AtomicU64,
    /// Held during an fsync. It is separate from `writer`, so that writes can go on meanwhile.
    syncing: Mutex<()>,
    synced: AtomicU64,
    watermark: Watermark,
    replies_wait_for_sync: AtomicBool,
    tasks: Mutex<Tasks>,
    tasks_changed: Condvar,
    /// Present if the server is archived.
    kept: Option<Kept>,
}

struct Writer {
    current: Arc<Segment>,
    offset: u64,
    padded_to: u64,
    /// The next segment, which the background thread preallocates once this one is half full.
    spare: Option<Segment>,
    full: VecDeque<FullSegment>,
    buffer: Vec<u8>,
}

struct FullSegment {
    path: PathBuf,
    size: u64,
    end: Position,
    /// The open file, kept only until it is synced, since there may be hundreds of full segments.
    unsynced: Option<Arc<Segment>>,
}

impl Writer {
    /// Switches to the spare segment. If that is not ready, the current one grows instead, so that
    /// no reply waits for a new file.
    fn move_to_spare(&mut self, position: Position) {
        if let Some(spare) = self.spare.take() {
            let old = std::mem::replace(&mut self.current, Arc::new(spare));
            let path = old.path.clone();
            let size = old.size;
            self.full.push_back(FullSegment { path, size, end: position, unsynced: Some(old) });
            self.offset = 0;
            self.padded_to = 0;
        }
    }
}

/// What the background thread has to do.
struct Tasks {
    fsync: Fsync,
    waiters: Vec<(Position, Waker)>,
    needs_spare: bool,
    is_closed: bool,
}

impl Journal {
    /// Starts an empty journal at `position`, in place of the old one. The cold tier must be durable.
    /// If it `is_archived`, the old segments wait for the archive.
    pub(crate) fn create(
        directory: &Directory,
        seed: u64,
        position: Position,
        fsync: Fsync,
        segment_size_max: u64,
        is_archived: bool,
    ) -> Result<Self, Failure> {
        let watermark = Watermark::open(&directory.journal_watermark())?;
        let old = [segment::list(&directory.archive())?, segment::list(&directory.journal())?];
        let number = old.iter().flatten().map(|(number, _)| number + 1).max().unwrap_or(1);
        let kept = Kept::take_over(directory, position, is_archived)?;
        let directory = &directory.journal();
        segment::forbid_copy_on_write(directory);
        let current = Arc::new(Segment::create(directory, number, segment_size_max)?);
        let writer = Writer {
            current,
            offset: 0,
            padded_to: 0,
            spare: None,
            full: VecDeque::new(),
            buffer: Vec::new(),
        };
        let tasks = Tasks { fsync, waiters: Vec::new(), needs_spare: false, is_closed: false };
        Ok(Self {
            directory: directory.to_owned(),
            seed,
            segment_size_max: segment_size_max.into(),
            lacks_spare: false.into(),
            queue: Mutex::new(vec![0; HEADER_LEN]),
            writer: Mutex::new(writer),
            written: position.into(),
            syncing: Mutex::new(()),
            synced: position.into(),
            watermark,
            replies_wait_for_sync: (fsync == Fsync::Always).into(),
            tasks: Mutex::new(tasks),
            tasks_changed: Condvar::new(),
            kept,
        })
    }

    #[inline]
    pub(crate) fn is_archived(&self) -> bool {
        self.kept.is_some()
    }

    /// The most bytes of segments that may wait for the archive.
    pub fn kept_max(&self) -> u64 {
        self.kept.as_ref().map_or(0, |kept| kept.bytes_max.load(Acquire))
    }

    pub(crate) fn set_kept_max(&self, bytes: u64) {
        if let Some(kept) = &self.kept {
            kept.bytes_max.store(bytes, Release);
            kept.trim();
        }
    }

    /// Notes that the archive needs nothing before `position`.
    pub fn release(&self, position: Position) {
        if let Some(kept) = &self.kept {
            kept.release(position);
        }
    }

    pub(crate) fn note_staged_load(&self) {
        if let Some(kept) = &self.kept {
            kept.has_staged_load.store(true, Release);
        }
    }

    /// Whether a staged load was swapped in since the last call, so that a base copy is urgent.
    pub fn has_new_staged_load(&self) -> bool {
        self.kept.as_ref().is_some_and(|kept| kept.has_staged_load.swap(false, Acquire))
    }

    pub fn written(&self) -> Position {
        self.written.load(Acquire)
    }

    pub(crate) fn set_fsync(&self, fsync: Fsync) {
        self.replies_wait_for_sync.store(fsync == Fsync::Always, Release);
        self.tasks.lock().fsync = fsync;
    }

    /// Limits the size of the segments that are created from now on.
    pub(crate) fn set_segment_size_max(&self, size: u64) {
        self.segment_size_max.store(size, Release);
    }

    /// Whether the current segment is half full and has no spare yet.
    pub(crate) fn is_nearly_full(&self) -> bool {
        let writer = self.writer.lock();
        writer.spare.is_none() && writer.offset >= writer.current.size / 2
    }

    /// Whether the volume had no space for the spare segment. Creating it is retried every second.
    #[inline]
    pub(crate) fn lacks_spare(&self) -> bool {
        self.lacks_spare.load(Acquire)
    }

    /// Queues whole transactions. Callers hold the execution lock, which keeps them in order.
    pub(crate) fn append(&self, records: &[u8]) {
        self.queue.lock().extend_from_slice(records);
    }

    /// Whether a reply that depends on `position` may be sent.
    #[inline]
    pub fn is_safe(&self, position: Position) -> bool {
        let waits_for_sync = self.replies_wait_for_sync.load(Acquire);
        position <= if waits_for_sync { &self.synced } else { &self.written }.load(Acquire)
    }

    /// Becomes ready once a reply that depends on `position` may be sent. If replies need not wait
    /// for an fsync, the calling thread writes the queue itself, which only reaches the page cache.
    pub fn poll_safe(&self, position: Position, context: &Context<'_>) -> Poll<()> {
        if !self.replies_wait_for_sync.load(Acquire) {
            self.write(position);
            if position <= self.written.load(Acquire) {
                return Poll::Ready(());
            }
            // The position is not queued yet, since the hold of the lock that wrote it has not ended.
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        self.poll_synced(position, context)
    }

    /// Whether `position` would survive a power cut.
    pub fn is_synced(&self, position: Position) -> bool {
        position <= self.synced.load(Acquire)
    }

    /// Asks for `position` to be synced, whatever the policy, and is ready once it is.
    pub fn poll_synced(&self, position: Position, context: &Context<'_>) -> Poll<()> {
        let mut tasks = self.tasks.lock();
        if self.is_synced(position) {
            return Poll::Ready(());
        }
        tasks.waiters.push((position, context.waker().clone()));
        self.tasks_changed.notify_one();
        Poll::Pending
    }

    /// Writes all that is queued, unless `position` is written already.
    pub(crate) fn write(&self, position: Position) {
        if position <= self.written.load(Acquire) {
            return;
        }
        let writer = &mut *self.writer.lock();
        let start = self.written.load(Acquire);
        if position <= start {
            return;
        }
        writer.buffer.resize(HEADER_LEN, 0);
        writer.buffer.shrink_to(BUFFER_KEPT_MAX);
        std::mem::swap(&mut writer.buffer, &mut self.queue.lock());
        let end = start + (writer.buffer.len() - HEADER_LEN) as u64;
        if end == start {
            return;
        }
        // Move on if the frame would overrun the segment: space past its end is not preallocated,
        // so that write would fail on a full volume.
        if writer.offset > 0 && writer.offset + writer.buffer.len() as u64 > writer.current.size {
            writer.move_to_spare(start);
        }
        let Writer { current, offset, padded_to, buffer, .. } = writer;
        let place = Place { seed: self.seed, segment: current.number, offset: *offset };
        frame::seal(buffer, place, start, self.synced.load(Acquire));
        let frame_end = *offset + buffer.len() as u64;
        // An fsync is cheaper if its blocks were written before, since the file's metadata does not
        // change. So a small frame is padded with zeros, which later frames overwrite.
        if buffer.len() < PADDED_FRAME_MAX
            && frame_end > *padded_to
            && self.replies_wait_for_sync.load(Acquire)
        {
            *padded_to = frame_end.next_multiple_of(PADDING).min(current.size).max(frame_end);
            buffer.resize((*padded_to - *offset) as usize, 0);
        }
        if let Err(error) = current.file.write_all_at(buffer, *offset) {
            Failure::at(&current.path)(error).fatal();
        }
        *offset = frame_end;
        self.written.store(end, Release);
        if place.offset < current.size / 2 && *offset >= current.size / 2 {
            self.tasks.lock().needs_spare = true;
            self.tasks_changed.notify_one();
        }
        if *offset >= current.size {
            writer.move_to_spare(end);
        }
    }

    /// Returns once `position` would survive a power cut.
    pub(crate) fn sync(&self, position: Position) {
        let _guard = self.syncing.lock();
        let synced = self.synced.load(Acquire);
        if position <= synced {
            return;
        }
        self.write(Position::MAX);
        let mut writer = self.writer.lock();
        let written = self.written.load(Acquire);
        let mut segments: Vec<_> =
            writer.full.iter_mut().filter_map(|full| full.unsynced.take()).collect();
        segments.push(writer.current.clone());
        drop(writer);
        if written == synced {
            return;
        }
        for segment in segments {
            if let Err(error) = segment.file.sync_data() {
                Failure::at(&segment.path)(error).fatal();
            }
        }
        assert!(written > synced, "the journal never goes back");
        self.watermark.raise(written);
        self.synced.store(written, Release);
    }

    /// Deletes the segments that hold nothing after `position`, or keeps them for the archive.
    pub(crate) fn trim(&self, position: Position) {
        assert!(self.is_synced(position), "a checkpoint follows the journal's sync");
        let next = || self.writer.lock().full.pop_front_if(|full| full.end <= position);
        while let Some(segment) = next() {
            let outcome = match &self.kept {
                Some(kept) => kept.take(&segment.path, segment.end),
                None => std::fs::remove_file(&segment.path),
            };
            if let Err(error) = outcome {
                tracing::warn!("cannot remove {}: {error}", segment.path.display());
            }
        }
    }

    pub(crate) fn disk_bytes(&self) -> u64 {
        let writer = self.writer.lock();
        let full: u64 = writer.full.iter().map(|segment| segment.size).sum();
        let kept = self.kept.as_ref().map_or(0, |kept| kept.bytes.load(Acquire));
        kept + full + writer.current.size + writer.spare.as_ref().map_or(0, |spare| spare.size)
    }

    /// The background thread: syncs for waiting replies and by the clock, and prepares segments.
    pub(crate) fn run(&self) {
        const TICK: Duration = Duration::from_secs(1);
        let mut next_tick = Instant::now() + TICK;
        loop {
            let mut tasks = self.tasks.lock();
            if tasks.waiters.is_empty() && !tasks.needs_spare && !tasks.is_closed {
                self.tasks_changed.wait_until(&mut tasks, next_tick);
            }
            let fsync = tasks.fsync;
            let is_closed = tasks.is_closed;
            let has_waiters = !tasks.waiters.is_empty();
            let needs_spare = std::mem::take(&mut tasks.needs_spare);
            drop(tasks);

            let is_tick = Instant::now() >= next_tick;
            if is_tick {
                next_tick = Instant::now() + TICK;
                self.write(Position::MAX);
            }
            if has_waiters || is_closed || (is_tick && fsync != Fsync::Never) {
                self.sync(Position::MAX);
                self.wake_waiters();
            }
            if is_closed {
                return;
            }
            if needs_spare || is_tick {
                self.prepare_spare();
            }
        }
    }

    fn wake_waiters(&self) {
        let synced = self.synced.load(Acquire);
        let mut tasks = self.tasks.lock();
        let served: Vec<_> = tasks.waiters.extract_if(.., |(at, _)| *at <= synced).collect();
        drop(tasks);
        for (_, waker) in served {
            waker.wake();
        }
    }

    fn prepare_spare(&self) {
        let writer = self.writer.lock();
        if writer.spare.is_some() || writer.offset < writer.current.size / 2 {
            return;
        }
        let number = writer.current.number + 1;
        drop(writer);
        let spare = Segment::create(&self.directory, number, self.segment_size_max.load(Acquire));
        self.lacks_spare.store(spare.as_ref().is_err_and(Failure::is_out_of_space), Release);
        match spare {
            Ok(spare) => self.writer.lock().spare = Some(spare),
            // The disk monitor reports a full volume, once, so it is not logged here.
            Err(failure) if failure.is_out_of_space() => {}
            Err(failure) => tracing::warn!("cannot prepare a journal segment: {failure}"),
        }
    }

    /// Makes [`Journal::run`] return, after a last sync.
    pub(crate) fn close(&self) {
        self.tasks.lock().is_closed = true;
        self.tasks_changed.notify_one();
    }
}
