//! Following the stream from the backlog's files, so that a slow replica costs no memory.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use super::backlog::{HEADER_LEN, PAYLOAD_LEN_MAX, Segment};
use super::{ReplicationId, ReplicationLog, Shared};
use crate::base::error::Failure;
use crate::base::units::Position;
use crate::journal::Journal;

const READ_LEN_MAX: u64 = 2 * (HEADER_LEN + PAYLOAD_LEN_MAX) as u64;

/// A reader's claim on the backlog: bytes from `offset` on are kept, unless the reader falls more
/// than `lag_max` bytes behind.
pub(super) struct Bookmark {
    pub offset: AtomicU64,
    pub lag_max: u64,
}

/// The next frame to read.
struct Cursor {
    segment_start: u64,
    file: File,
    in_file: u64,
    in_stream: u64,
}

pub struct LogReader {
    log: Arc<ReplicationLog>,
    journal: Arc<Journal>,
    id: ReplicationId,
    lineage: u64,
    bookmark: Arc<Bookmark>,
    /// The offset to read up to next, and the journal position that must be safe before that is
    /// sent.
    goal: (u64, Position),
    cursor: Option<Cursor>,
    buffer: Vec<u8>,
}

impl LogReader {
    /// Returns a reader from `offset` of the stream called `id`, or `None` if the log cannot resume
    /// there.
    pub(crate) fn new(
        log: Arc<ReplicationLog>,
        journal: Arc<Journal>,
        id: ReplicationId,
        offset: u64,
        lag_max: u64,
    ) -> Option<Self> {
        let shared = &mut *log.shared.lock();
        let history = shared.history.as_ref()?;
        if !history.shares(id, offset) || offset < shared.start {
            return None;
        }
        let bookmark = Arc::new(Bookmark { offset: offset.into(), lag_max });
        shared.bookmarks.push(Arc::downgrade(&bookmark));
        Some(Self {
            log: log.clone(),
            journal,
            id: history.id,
            lineage: history.lineage,
            bookmark,
            goal: (offset, 0),
            cursor: None,
            buffer: Vec::new(),
        })
    }

    /// What the replica must call the stream from now on.
    pub fn id(&self) -> ReplicationId {
        self.id
    }

    /// How much of the stream has been read.
    pub fn offset(&self) -> u64 {
        self.bookmark.offset.load(Relaxed)
    }

    pub fn skip_to(&mut self, offset: u64) {
        self.bookmark.offset.fetch_max(offset, Relaxed);
    }

    /// Fails once the stream can no longer be followed from here.
    pub fn check(&self) -> Result<(), Failure> {
        self.end_in(&self.log.shared.lock()).map(drop)
    }

    fn end_in(&self, shared: &Shared) -> Result<u64, Failure> {
        match &shared.history {
            Some(history) if (history.id, history.lineage) == (self.id, self.lineage) => {
                let is_kept = self.offset() >= shared.start;
                let gone = || Failure::new("the backlog no longer holds what the replica lacks");
                is_kept.then_some(history.offset).ok_or_else(gone)
            }
            _ => Err(Failure::new("the replication id has changed")),
        }
    }

    /// Appends the next bytes of the stream to `out`, once there are some that the journal holds.
    pub fn poll_read(
        &mut self,
        context: &Context<'_>,
        out: &mut Vec<u8>,
    ) -> Poll<Result<(), Failure>> {
        let mut shared = self.log.shared.lock();
        let end = self.end_in(&shared)?;
        if self.offset() >= end || shared.awaits_spilled {
            if !shared.wakers.iter().any(|waker| waker.will_wake(context.waker())) {
                shared.wakers.push(context.waker().clone());
            }
            return Poll::Pending;
        }
        // Keep the goal until it is reached. If it followed the end of a busy stream, the journal
        // would never be safe up to it.
        if self.offset() >= self.goal.0 {
            self.goal = (end, shared.position);
        }
        drop(shared);
        if !self.journal.is_safe(self.goal.1) {
            ready!(self.journal.poll_safe(self.goal.1, context));
        }
        let before = out.len();
        let segment = self.log.segment_with(self.offset(), self.goal.0);
        self.check()?;
        let segment = segment.ok_or_else(|| Failure::new("the backlog could not be written"))?;
        let path = segment.path(&self.log.directory);
        if let Err(error) = self.read(segment, out) {
            self.log.discard_through(segment);
            return Poll::Ready(Err(Failure::at(&path)(error)));
        }
        if out.len() > before {
            return Poll::Ready(Ok(()));
        }
        // The cursor is still skipping from the start of the segment to the reader's offset.
        context.waker().wake_by_ref();
        Poll::Pending
    }

    fn read(&mut self, segment: Segment, out: &mut Vec<u8>) -> std::io::Result<()> {
        let mut cursor = match self.cursor.take() {
            Some(cursor) if cursor.segment_start == segment.start => cursor,
            _ => {
                let file = File::open(segment.path(&self.log.directory))?;
                Cursor { segment_start: segment.start, file, in_file: 0, in_stream: segment.start }
            }
        };
        self.buffer.resize(READ_LEN_MAX.min(segment.size - cursor.in_file) as usize, 0);
        cursor.file.read_exact_at(&mut self.buffer, cursor.in_file)?;
        if segment.payload(&self.buffer, cursor.in_stream).is_none() {
            return Err(std::io::Error::other("the backlog is damaged"));
        }
        let mut frames = &self.buffer[..];
        let mut offset = self.offset();
        while let Some(payload) = segment.payload(frames, cursor.in_stream) {
            let frame_end = cursor.in_stream + payload.len() as u64;
            let end = frame_end.min(self.goal.0);
            if offset < end {
                let within = |offset: u64| (offset - cursor.in_stream) as usize;
                out.extend_from_slice(&payload[within(offset)..within(end)]);
                offset = end;
            }
            if end < frame_end {
                break;
            }
            frames = &frames[HEADER_LEN + payload.len()..];
            cursor.in_file += (HEADER_LEN + payload.len()) as u64;
            cursor.in_stream = frame_end;
        }
        self.bookmark.offset.store(offset, Relaxed);
        self.cursor = Some(cursor);
        Ok(())
    }
}
