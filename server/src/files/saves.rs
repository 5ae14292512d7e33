//! Writing `dbfilename` on request, one save at a time, and the figures about that.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use parking_lot::{Condvar, Mutex};
use thermocline_storage::{Locked, Snapshot, Store, clock};

use super::output::{Draft, is_foreign, signed};
use super::write_rdb;
use crate::settings::Settings;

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

    fn expect_own_file(&self) -> Result<()> {
        ensure!(
            !is_foreign(&self.store, &self.path),
            "{} was not written by this server, which therefore never overwrites it: move it away, \
             or start with another dbfilename",
            self.path.display()
        );
        Ok(())
    }

    pub fn want_at_exit(&self) -> Result<()> {
        self.expect_own_file().map(|()| self.is_wanted_at_exit.store(true, Relaxed))
    }

    /// Comes once no client is served any more. A running save is given up, unless one is wanted.
    pub fn at_exit(self: &Arc<Self>) -> Result<()> {
        if !self.is_wanted_at_exit.load(Relaxed) {
            Draft::discard(&self.path);
            return Ok(());
        }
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
        self.saves.expect_own_file()?;
        Ok(self.saves.store.snapshot(|_| self.saves.changes.load(Relaxed))?)
    }

    pub fn write(mut self) -> Result<()> {
        let (snapshot, changes) = self.snapshot.take().map_or_else(|| self.take_snapshot(), Ok)?;
        let Saves { store, path, .. } = &*self.saves;
        let write = || {
            let mut draft = Draft::new(path)?;
            write_rdb(&snapshot, &signed(store), &mut draft)?;
            self.saves.expect_own_file()?;
            draft.publish()
        };
        write().with_context(|| format!("cannot write {}", path.display()))?;
        tracing::info!(?path, "the data is saved as an RDB");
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
        if let Some(changes) = self.saved_changes {
            (figures.saved_changes, figures.last_success) = (changes, clock() / 1000);
        }
        self.saves.ended.notify_all();
    }
}
