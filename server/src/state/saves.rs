//! Whether an RDB is being saved, and whether one is due. `dump_files` does the writing.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use thermocline_storage::{Locked, clock};

use crate::settings::{SavePoint, Settings};

/// After a failed save, save points wait ten times as long as it ran, and at least this long.
/// Otherwise a save that fills the disk would be retried without rest.
const RETRY_DELAY_MIN: Duration = Duration::from_secs(5);

pub struct Saves {
    /// `dbfilename`, in `dir`.
    pub path: PathBuf,
    figures: Mutex<SaveFigures>,
    ended: Condvar,
    /// Changes to keys since the start. Written only under the execution lock.
    changes: AtomicU64,
    is_wanted_at_exit: AtomicBool,
}

#[derive(Clone, Copy, Default)]
pub struct SaveFigures {
    pub running_since: Option<Instant>,
    pub attempts: u64,
    /// The Unix time of the last success, or of the start.
    pub last_success: u64,
    pub has_failed: bool,
    pub last_duration: Option<Duration>,
    /// Set by a failure. No save point applies until then.
    retry_at: Option<Instant>,
    /// How many of the changes the file holds.
    saved_changes: u64,
}

/// The right to write the file, which one save has at a time. When it is dropped, the save counts as
/// a failure unless [`SaveSlot::succeed`] was called.
pub struct SaveSlot {
    pub saves: Arc<Saves>,
    saved_changes: Option<u64>,
}

impl Saves {
    pub fn new(settings: &Settings) -> Arc<Self> {
        Arc::new(Self {
            path: settings.dir.join(&settings.dbfilename),
            figures: SaveFigures { last_success: clock() / 1000, ..Default::default() }.into(),
            ended: Condvar::new(),
            changes: 0.into(),
            is_wanted_at_exit: false.into(),
        })
    }

    pub fn changes(&self) -> u64 {
        self.changes.load(Relaxed)
    }

    pub fn figures(&self) -> SaveFigures {
        *self.figures.lock()
    }

    pub fn reset_totals(&self) {
        self.figures.lock().attempts = 0;
    }

    pub fn unsaved_changes(&self) -> u64 {
        let saved = self.figures().saved_changes;
        self.changes.load(Relaxed) - saved
    }

    #[inline]
    pub fn count_changes(&self, locked: &Locked<'_>) {
        if !locked.changes().is_empty() {
            let count = locked.changes().iter().count() as u64;
            self.changes.store(self.changes.load(Relaxed) + count, Relaxed);
        }
    }

    /// Returns `None` while another save runs.
    pub fn take_slot(self: &Arc<Self>) -> Option<SaveSlot> {
        let mut figures = self.figures.lock();
        if figures.running_since.is_some() {
            return None;
        }
        figures.running_since = Some(Instant::now());
        figures.attempts += 1;
        Some(SaveSlot { saves: self.clone(), saved_changes: None })
    }

    /// Blocks until no save runs.
    pub fn wait_until_idle(&self) {
        self.ended.wait_while(&mut self.figures.lock(), |it| it.running_since.is_some());
    }

    /// Whether one of `points` has been reached, and no recent failure holds it back.
    pub fn is_due(&self, points: &[SavePoint]) -> bool {
        let figures = self.figures();
        let seconds = (clock() / 1000).saturating_sub(figures.last_success);
        let changes = self.unsaved_changes();
        let must_wait = figures.retry_at.is_some_and(|at| Instant::now() < at);
        !must_wait && points.iter().any(|point| seconds > point.seconds && changes >= point.changes)
    }

    pub fn want_at_exit(&self, is_wanted: bool) {
        self.is_wanted_at_exit.store(is_wanted, Relaxed);
    }

    pub fn is_wanted_at_exit(&self) -> bool {
        self.is_wanted_at_exit.load(Relaxed)
    }
}

impl SaveSlot {
    /// Ends the save. `changes` is what [`Saves::changes`] was when its snapshot was taken.
    pub fn succeed(mut self, changes: u64) {
        self.saved_changes = Some(changes);
    }
}

impl Drop for SaveSlot {
    fn drop(&mut self) {
        let figures = &mut *self.saves.figures.lock();
        assert!(figures.running_since.is_some(), "only one save has the slot at a time");
        figures.last_duration = figures.running_since.take().map(|since| since.elapsed());
        figures.has_failed = self.saved_changes.is_none();
        let delay = RETRY_DELAY_MIN.max(10 * figures.last_duration.unwrap_or_default());
        figures.retry_at = figures.has_failed.then(|| Instant::now() + delay);
        if let Some(changes) = self.saved_changes {
            figures.saved_changes = changes;
            figures.last_success = clock() / 1000;
        }
        self.saves.ended.notify_all();
    }
}
