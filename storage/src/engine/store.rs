//! The store: the tiers and the journal, as all threads share them.

use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};

use crate::base::alarm::Alarm;
use crate::base::directory::Directory;
use crate::base::disk::Disk;
use crate::base::options::Options;
use crate::base::units::Position;
use crate::cold::ColdTier;
use crate::engine::checkpoint::Checkpoints;
use crate::engine::dead_ranges::DeadRanges;
use crate::engine::entry::FindExpiringElements;
use crate::engine::lock::Signal;
use crate::engine::random_key::Surveys;
use crate::engine::space::SpaceGauge;
use crate::engine::state::{Counters, State};
use crate::engine::working_set::WarmStart;
use crate::hot::PerFactor;
use crate::journal::Journal;
use crate::replication::{LogReader, ReplicationId, ReplicationLog};

pub struct Store {
    /// The execution lock. It is fair: once a writer waits for it, no new reader gets it.
    pub(super) state: RwLock<State>,
    /// Notified, with `state`, when a key lock is released or a write stall ends.
    pub(super) unblocked: Signal,
    pub(crate) journal: Arc<Journal>,
    pub(crate) replication: Arc<ReplicationLog>,
    pub(crate) cold: Arc<ColdTier>,
    pub(crate) directory: Directory,
    /// Seeds the hashes that order keys and elements on disk.
    pub(crate) seed: u64,
    pub(crate) database_count: u32,
    pub(crate) alarms: Alarms,
    pub warm_start: WarmStart,
    pub(super) checkpoints: Checkpoints,
    /// See [`Store::checkpoint_position`].
    pub(super) checkpoint_position: AtomicU64,
    pub(super) space: SpaceGauge,
    pub(crate) dead_ranges: DeadRanges,
    pub(super) surveys: Surveys,
    /// The recent peak of the memory that writes take, for the hit-rate curve.
    pub(super) write_memory_peak: AtomicUsize,
    /// Held by a snapshot that waits for bulk removals to end, so that no new one begins.
    pub(super) removal_gate: Mutex<()>,
    pub(super) expiring_elements: FindExpiringElements,
    /// See [`Store::obey_pauses`].
    is_paused: OnceLock<Box<dyn Fn() -> bool + Send + Sync>>,
}

/// Wakes the background jobs before their next tick.
#[derive(Default)]
pub(crate) struct Alarms {
    pub checkpointer: Alarm,
    pub sweeper: Alarm,
    pub compactor: Alarm,
    pub merger: Alarm,
    pub preloader: Alarm,
    pub disk_monitor: Alarm,
}

/// What recovery has made of a data directory.
pub(crate) struct Recovered {
    pub directory: Directory,
    pub cold: Arc<ColdTier>,
    pub journal: Journal,
    pub replication: ReplicationLog,
    pub state: State,
    pub seed: u64,
}

/// The store's figures at one moment.
#[derive(Clone, Copy, Debug)]
pub struct Stats {
    pub counters: Counters,
    pub checkpoints: u64,
    /// All rows in memory, dirty ones included.
    pub hot_bytes: usize,
    pub hot_bytes_max: usize,
    /// The estimates for each of [`crate::CURVE_FACTORS`], once a row has been looked up.
    pub hit_rates: Option<PerFactor<f64>>,
    pub dirty_bytes: usize,
    pub memtable_bytes: usize,
    pub block_cache_bytes: usize,
    pub journal_position: Position,
    pub journal_bytes: u64,
    /// The journal, the backlog and the cold tier together.
    pub disk_bytes: u64,
    pub disk: Disk,
}

impl Store {
    pub(crate) fn new(
        recovered: Recovered,
        database_count: u32,
        expiring_elements: FindExpiringElements,
    ) -> Self {
        let Recovered { directory, cold, journal, replication, state, seed } = recovered;
        assert!(state.catalog().databases.len() >= database_count as usize);
        Self {
            checkpoint_position: state.position().into(),
            state: RwLock::new(state),
            unblocked: Signal::default(),
            journal: Arc::new(journal),
            replication: Arc::new(replication),
            cold,
            directory,
            seed,
            database_count,
            alarms: Alarms::default(),
            warm_start: WarmStart::default(),
            checkpoints: Checkpoints::default(),
            space: SpaceGauge::default(),
            dead_ranges: DeadRanges::default(),
            surveys: Surveys::default(),
            write_memory_peak: AtomicUsize::new(0),
            removal_gate: Mutex::new(()),
            expiring_elements,
            is_paused: OnceLock::new(),
        }
    }

    /// Has the store ask `is_paused` before it writes of its own accord, and before a long command
    /// commits. A pause must begin under the execution lock. Only the first call counts.
    pub fn obey_pauses(&self, is_paused: impl Fn() -> bool + Send + Sync + 'static) {
        self.is_paused.get_or_init(|| Box::new(is_paused));
    }

    /// Whether the data must stay as it is for now. See [`Store::obey_pauses`].
    pub(crate) fn is_paused(&self) -> bool {
        self.is_paused.get().is_some_and(|is_paused| is_paused())
    }

    /// Takes the execution lock for bookkeeping. Whatever writes rows needs [`Store::lock`] instead,
    /// which hands the effects to the journal when it ends.
    #[inline]
    pub(crate) fn state(&self) -> RwLockWriteGuard<'_, State> {
        self.state.write()
    }

    /// Shares the execution lock for a look.
    #[inline]
    pub(crate) fn look(&self) -> RwLockReadGuard<'_, State> {
        self.state.read()
    }

    /// The data directory, which is also the place for temporary files.
    pub fn path(&self) -> &Path {
        self.directory.path()
    }

    /// Whether this process has created the data directory.
    pub fn is_new(&self) -> bool {
        self.directory.is_new
    }

    /// The keys in all databases. It takes the lock itself.
    pub fn key_count(&self) -> u64 {
        self.look().catalog().databases.iter().map(|database| database.keys).sum()
    }

    /// The journal position of the latest checkpoint. A read may show any write up to it without having
    /// observed that write's position.
    pub fn checkpoint_position(&self) -> Position {
        self.checkpoint_position.load(SeqCst)
    }

    pub fn journal(&self) -> &Journal {
        &self.journal
    }

    pub fn replication(&self) -> &ReplicationLog {
        &self.replication
    }

    /// A reader for a replica that has the first `offset` bytes of the stream called `id`, unless it
    /// needs a full copy. It may fall behind by the backlog's size or by `lag_max`, if that is more.
    pub fn log_reader(&self, id: ReplicationId, offset: u64, lag_max: u64) -> Option<LogReader> {
        LogReader::new(self.replication.clone(), self.journal.clone(), id, offset, lag_max)
    }

    /// Blocks until every transaction so far would survive a power cut. It takes the lock itself.
    pub fn sync(&self) {
        let position = self.lock().queue_log();
        self.journal.sync(position);
    }

    /// Tells this data directory from others, across restarts.
    pub fn identity(&self) -> u64 {
        xxhash_rust::xxh3::xxh3_64(&self.seed.to_be_bytes()) >> 32
    }

    pub(crate) fn is_closing(&self) -> bool {
        self.alarms.disk_monitor.is_closed()
    }

    pub(super) fn set_options(&self, state: &mut State, options: Options) {
        self.journal.set_fsync(options.fsync);
        self.replication.set_options(&options);
        state.set_options(options);
        self.review_space(state);
        self.wake_blocked(state);
    }

    pub(super) fn stats(&self, state: &State) -> Stats {
        let journal_bytes = self.journal.disk_bytes();
        Stats {
            counters: state.counters(),
            checkpoints: state.hot().epoch(),
            hot_bytes: state.hot().bytes(),
            hot_bytes_max: state.hot().limit,
            hit_rates: state.hot().curve().hit_rates(state.lookups()),
            dirty_bytes: state.hot().unsaved_bytes(),
            memtable_bytes: self.cold.memtable_bytes(),
            block_cache_bytes: self.cold.block_cache_bytes(),
            journal_position: state.position(),
            journal_bytes,
            disk_bytes: journal_bytes + self.replication.disk_bytes() + self.cold.disk_bytes(),
            disk: state.disk(),
        }
    }
}
