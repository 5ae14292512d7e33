//! Writing `dbfilename` on request or at a save point, one save at a time, and the figures about that.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use parking_lot::{Condvar, Mutex};
use thermocline_storage::{Locked, Snapshot, Store, clock};

use super::output::{Draft, is_foreign, signed};
use super::{takeover, write_rdb};
use crate::settings::{SavePoint, Settings};

/// After a failed save, save points wait at least this long, and ten times as long as it ran. A save
/// that fills the disk must not keep it busy.
const RETRY_DELAY_MIN: Duration = Duration::from_secs(5);

pub struct Saves {
    store: Arc<Store>,
    path: PathBuf,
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

/// The right to write the file. It counts as a failure unless [`Save::write`] succeeds.
pub struct Save {
    saves: Arc<Saves>,
    /// With the number of changes that it holds.
    snapshot: Option<(Snapshot, u64)>,
    saved_changes: Option<u64>,
}

impl Saves {
    pub fn new(store: Arc<Store>, settings: &Settings) -> Arc<Self> {
        let path = settings.dir.join(&settings.dbfilename);
        Draft::discard(&path);
        Arc::new(Self {
            store,
            path,
            figures: SaveFigures { last_success: clock() / 1000, ..Default::default() }.into(),
            ended: Condvar::new(),
            changes: 0.into(),
            is_wanted_at_exit: false.into(),
        })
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

    /// `None` while another save runs.
    pub fn begin(self: &Arc<Self>) -> Option<Save> {
        let mut figures = self.figures.lock();
        figures.running_since.is_none().then(|| {
            (figures.running_since, figures.attempts) =
                (Some(Instant::now()), figures.attempts + 1);
            Save { saves: self.clone(), snapshot: None, saved_changes: None }
        })
    }

    /// Starts a background save if one of `points` has been reached.
    pub fn save_if_due(self: &Arc<Self>, points: &[SavePoint]) {
        let figures = self.figures();
        let seconds = (clock() / 1000).saturating_sub(figures.last_success);
        let changes = self.unsaved_changes();
        let is_due = points.iter().any(|point| seconds > point.seconds && changes >= point.changes);
        let must_wait = figures.retry_at.is_some_and(|at| Instant::now() < at);
        if is_due
            && !must_wait
            && let Some(save) = self.begin()
            && let Err(error) = save.write_in_background()
        {
            tracing::error!("cannot save: {error:#}");
        }
    }

    /// Fails if the file is somebody else's. If it is the dump that was taken over from Redis, returns
    /// the name under which to keep that.
    fn check_target(&self) -> Result<Option<PathBuf>> {
        if !is_foreign(&self.store, &self.path) {
            return Ok(None);
        }
        ensure!(
            takeover::is_recorded(&self.store, &self.path),
            "{} was not written by this server, which therefore never overwrites it: move it away, \
             or start with another dbfilename",
            self.path.display()
        );
        takeover::name_to_keep(&self.path).map(Some)
    }

    pub fn want_at_exit(&self, is_wanted: bool) {
        self.is_wanted_at_exit.store(is_wanted, Relaxed);
    }

    /// Comes once no client is served any more. A running save is given up, unless one is wanted.
    pub fn at_exit(self: &Arc<Self>) -> Result<()> {
        if !self.is_wanted_at_exit.load(Relaxed) {
            Draft::discard(&self.path);
            return Ok(());
        }
        // The shutdown's own save may still be running. A long command or a primary can also have
        // written after that took its snapshot.
        self.ended.wait_while(&mut self.figures.lock(), |it| it.running_since.is_some());
        let figures = self.figures();
        if figures.has_failed || figures.last_duration.is_none() || self.unsaved_changes() > 0 {
            return self.save_in_turn();
        }
        Ok(())
    }

    /// Saves, once any other save has ended.
    pub fn save_in_turn(self: &Arc<Self>) -> Result<()> {
        loop {
            self.ended.wait_while(&mut self.figures.lock(), |it| it.running_since.is_some());
            if let Some(save) = self.begin() {
                return save.write();
            }
        }
    }
}

impl Save {
    /// Makes the present the moment that the file will show.
    pub fn fix_moment(&mut self) -> Result<()> {
        self.snapshot = Some(self.take_snapshot()?);
        Ok(())
    }

    fn take_snapshot(&self) -> Result<(Snapshot, u64)> {
        self.saves.check_target()?;
        Ok(Snapshot::take(&self.saves.store, |_| self.saves.changes.load(Relaxed))?)
    }

    pub fn write(mut self) -> Result<()> {
        let (snapshot, changes) = self.snapshot.take().map_or_else(|| self.take_snapshot(), Ok)?;
        let Saves { store, path, .. } = &*self.saves;
        let write = || {
            let mut draft = Draft::new(path)?;
            write_rdb(&snapshot, &signed(store), &mut draft)?;
            let Some(kept) = self.saves.check_target()? else { return draft.publish() };
            draft.publish_keeping(&kept)?;
            tracing::info!(
                path = &*kept.to_string_lossy(),
                "Redis's dump is kept under another name"
            );
            Ok(())
        };
        write().with_context(|| format!("cannot write {}", path.display()))?;
        tracing::info!(path = &*path.to_string_lossy(), "the data is saved as an RDB");
        self.saved_changes = Some(changes);
        Ok(())
    }

    pub fn write_in_background(self) -> Result<()> {
        let thread = std::thread::Builder::new().name("save".into());
        thread.spawn(|| self.write().inspect_err(|error| tracing::error!("BGSAVE: {error:#}")))?;
        Ok(())
    }
}

impl Drop for Save {
    fn drop(&mut self) {
        let figures = &mut *self.saves.figures.lock();
        figures.last_duration = figures.running_since.take().map(|since| since.elapsed());
        figures.has_failed = self.saved_changes.is_none();
        let delay = RETRY_DELAY_MIN.max(10 * figures.last_duration.unwrap_or_default());
        figures.retry_at = figures.has_failed.then(|| Instant::now() + delay);
        if let Some(changes) = self.saved_changes {
            (figures.saved_changes, figures.last_success) = (changes, clock() / 1000);
        }
        self.saves.ended.notify_all();
    }
}
