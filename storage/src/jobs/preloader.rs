//! Starts the server warm: it preloads the working set after a start or a promotion, and saves the
//! list of that set as it changes.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{fs, io};

use rustix::time::{ClockId, clock_gettime};

use crate::base::header::Header;
use crate::base::row::{Id, RowKey};
use crate::engine::preload::{PRELOAD_BATCH_LEN, Preload};
use crate::engine::state::State;
use crate::engine::store::Store;
use crate::engine::working_set::{ListOf, ListReader, Listing, list_interval};
use crate::hot::{CommandId, Epoch};
use crate::replication::Role;

const TICK: Duration = Duration::from_millis(250);

/// After saving, it rests at least this many times as long as it has worked.
const REST: u32 = 100;

/// Once heavy traffic has stopped for so long, a shorter rest will do.
const QUIET_AFTER: Duration = Duration::from_secs(1);
const REST_WHEN_QUIET: u32 = 10;

/// A shutdown keeps the earlier list rather than wait longer for a new one.
const LAST_SAVE_PATIENCE: Duration = Duration::from_secs(2);

/// While these stay the same, so does the working set.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Activity {
    lookups: u64,
    epoch: Epoch,
    is_empty: bool,
}

impl Activity {
    fn of(state: &State) -> Self {
        let is_empty = state.hot().bytes() == 0;
        Self { lookups: state.lookups(), epoch: state.hot().epoch(), is_empty }
    }
}

pub(crate) struct Preloader {
    store: Arc<Store>,
    started: Instant,
    /// A collection with this id or a higher one may be under construction. A list has such an id only
    /// if a power cut took the writes that had used it.
    first_new_id: Id,
    /// What the saved list shows, and when it was saved. `None` until that list has been preloaded.
    saved: Option<(Activity, Instant)>,
    /// The processor time that saving took.
    cost: Duration,
    /// The latest activity, and when it was first seen.
    latest: (Activity, Instant),
}

impl Preloader {
    /// No long command or staged load may have begun.
    pub fn new(store: Arc<Store>) -> Self {
        let state = store.look();
        let (first_new_id, started) = (state.catalog().next_id, Instant::now());
        let latest = (Activity::of(&state), started);
        drop(state);
        store.warm_start.is_preloading.store(true, Relaxed);
        Self { store, started, first_new_id, saved: None, cost: Duration::ZERO, latest }
    }

    /// Returns once the store is closing.
    pub fn run(mut self) -> Self {
        self.preload(ListOf::Own);
        if self.store.is_closing() {
            return self;
        }
        let is_empty = Activity::of(&self.store.look()).is_empty;
        self.saved = Some((Activity { is_empty, ..self.latest.0 }, self.started));
        // A replica may have been stopped, and then started as a primary.
        let mut was_replica = true;
        let mut was_on = true;
        loop {
            let state = self.store.look();
            let is_replica = state.log_writer().role == Role::Replica;
            let is_on = state.options().starts_warm;
            drop(state);
            if was_replica && !is_replica {
                self.preload(ListOf::Primary);
                self.remove(ListOf::Primary);
            }
            if is_on && self.is_save_due() {
                self.save(|store| store.is_closing());
            } else if was_on && !is_on {
                self.remove(ListOf::Own);
            }
            was_replica = is_replica;
            was_on = is_on;
            if !self.store.alarms.preloader.wait(TICK) {
                return self;
            }
        }
    }

    /// Saves the list after the last checkpoint, which has made all rows clean.
    pub fn finish(mut self) {
        let state = self.store.look();
        let is_on = state.options().starts_warm;
        let has_changed = self.saved.is_some_and(|(saved, _)| saved != Activity::of(&state));
        drop(state);
        if !is_on {
            self.remove(ListOf::Own);
        } else if has_changed {
            let started = Instant::now();
            self.save(|_| started.elapsed() > LAST_SAVE_PATIENCE);
        }
    }

    fn is_save_due(&mut self) -> bool {
        let now = Activity::of(&self.store.look());
        if now.lookups != self.latest.0.lookups {
            self.latest = (now, Instant::now());
        }
        let Some((saved, saved_at)) = self.saved.filter(|(saved, _)| *saved != now) else {
            return false;
        };
        let listed_rows = self.store.warm_start.listed_rows.load(Relaxed);
        let was_heavy = now.lookups.abs_diff(saved.lookups) > listed_rows / 8;
        let mut pause = list_interval(self.started.elapsed()).max(self.cost * REST);
        if was_heavy && self.latest.1.elapsed() >= QUIET_AFTER {
            pause = self.cost * REST_WHEN_QUIET;
        }
        saved_at.elapsed() >= pause
    }

    fn save(&mut self, should_stop: impl Fn(&Store) -> bool) {
        let (activity, time_before) = (Activity::of(&self.store.look()), thread_time());
        let mut is_stopped = false;
        let outcome = self.store.save_list(|| {
            is_stopped = should_stop(&self.store);
            is_stopped
        });
        // A full disk is reported elsewhere.
        if let Err(error) = outcome
            && error.kind() != io::ErrorKind::StorageFull
        {
            tracing::warn!("cannot save the working set, so the next start may be cold: {error}");
        }
        if !is_stopped {
            self.saved = Some((activity, Instant::now()));
            self.cost = thread_time().saturating_sub(time_before);
        }
    }

    fn remove(&self, whose: ListOf) {
        // A list that stays does no harm, and mostly there is none.
        let _ = fs::remove_file(self.store.list_path(whose));
    }

    fn preload(&self, whose: ListOf) {
        let (store, started) = (&*self.store, Instant::now());
        let mut preload = Preload::new(store);
        if store.look().options().starts_warm
            && let Err(error) = self.read_list(whose, &mut preload)
        {
            let path = store.list_path(whose);
            tracing::warn!(path = %path.display(), "cannot preload all of the working set: {error}");
        }
        store.warm_start.is_preloading.store(false, Relaxed);
        if preload.rows > 0 {
            let ms = started.elapsed().as_millis() as u64;
            tracing::info!(rows = preload.rows, ms, "preloaded the working set");
        }
    }

    fn read_list(&self, whose: ListOf, preload: &mut Preload<'_>) -> io::Result<()> {
        let store = &*self.store;
        let Some(file) = store.open_list(whose)? else { return Ok(()) };
        store.warm_start.is_preloading.store(true, Relaxed);
        let mut list = ListReader::new(file)?;
        let mut is_at_end = false;
        while !is_at_end && preload.room() > 0 && !store.is_closing() {
            let catalog = store.look().catalog().clone();
            let (mut rows, mut collections) = (Vec::new(), Vec::new());
            while !is_at_end && rows.len() < PRELOAD_BATCH_LEN {
                match list.next()? {
                    Some(Listing::Key { db, name, is_sub_keyed }) => {
                        if db >= catalog.databases.len() as u64 {
                            continue;
                        }
                        let row = catalog.key_row(store.seed, db as u32, name);
                        if is_sub_keyed && whose == ListOf::Primary {
                            collections.push(row.clone());
                        }
                        rows.push(row);
                    }
                    Some(Listing::Element { id, rest }) => {
                        if whose == ListOf::Own && id < self.first_new_id {
                            rows.push(RowKey::collection(id).join(&[rest]));
                        }
                    }
                    None => is_at_end = true,
                }
            }
            let rows_before = preload.rows;
            preload.rows(rows);
            for key in &collections {
                self.preload_collection(key, preload)?;
            }
            store.warm_start.preloaded_rows.fetch_add(preload.rows - rows_before, Relaxed);
        }
        Ok(())
    }

    /// A primary's list cannot say which rows of a collection are hot here, since the trees differ. So
    /// all are preloaded, unless they would take too much of the room that is left.
    fn preload_collection(&self, key: &RowKey, preload: &mut Preload<'_>) -> io::Result<()> {
        let held = self.store.look().hot().get(key, CommandId::NONE);
        let Some(id) = held.and_then(|(value, _)| Header::parse(&value)?.0.id) else {
            return Ok(());
        };
        let room = preload.room();
        if self.store.cold.bytes_under(&RowKey::collection(id)) as usize <= room / 2 {
            preload.collection(id, room / 4).map_err(io::Error::other)?;
        }
        Ok(())
    }
}

fn thread_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}
