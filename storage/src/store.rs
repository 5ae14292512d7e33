//! The store: the tiers, the journal and their background threads.

use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

use parking_lot::{Condvar, Mutex};

use crate::alarm::Alarm;
use crate::cold::ColdTier;
use crate::directory::Directory;
use crate::disk::{Disk, SharedRoom};
use crate::error::Failure;
use crate::feed::Feed;
use crate::journal::{Journal, Position};
use crate::options::Options;
use crate::progress::Progress;
use crate::recovery::recover;
use crate::state::{Counters, State};
use crate::txn::Txn;

pub struct Store {
    /// The execution lock.
    pub(crate) state: Mutex<State>,
    /// Notified, with `state`, when a cut or a flush makes room for writers.
    pub(crate) room_made: Condvar,
    pub(crate) journal: Journal,
    pub(crate) feed: Feed,
    pub(crate) cold: ColdTier,
    pub(crate) seed: u64,
    pub(crate) database_count: u32,
    /// Held for the whole of a cut.
    pub(crate) cut_turn: Mutex<()>,
    /// See [`Store::announce_cuts`].
    pub(crate) before_copy: OnceLock<Box<dyn Fn(usize) + Send + Sync>>,
    pub(crate) sweep_turn: Mutex<()>,
    pub(crate) gauge_turn: Mutex<()>,
    pub(crate) room: SharedRoom,
    pub(crate) gauger: Alarm,
    /// Held by a snapshot that waits for bulk removals to end. No other begins meanwhile.
    pub(crate) removal_gate: Mutex<()>,
    pub(crate) cutter: Alarm,
    pub(crate) sweeper: Alarm,
    pub(crate) tidier: Alarm,
    threads: Mutex<Vec<JoinHandle<()>>>,
    pub(crate) directory: Directory,
}

/// The store's figures at one moment.
#[derive(Clone, Copy, Debug)]
pub struct Stats {
    pub counters: Counters,
    pub cuts: u64,
    /// All rows in memory, dirty ones included.
    pub hot_bytes: usize,
    pub hot_bytes_max: usize,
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
    /// Opens or creates the data directory at `path`, recovering from a crash if there was one.
    pub fn open(path: &Path, databases: u32, options: Options) -> Result<Arc<Self>, Failure> {
        let directory = Directory::open(path)?;
        let progress = Progress::uncounted("opening the table files");
        let disk = Disk::estimate(&directory, &options)?;
        let cold = ColdTier::open(&directory.cold(), options.budget().within(disk))?;
        drop(progress);
        let fsync = options.fsync;
        let (state, feed, seed) = recover(&directory, &cold, databases, options)?;
        cold.warm_up()?;
        let store = Arc::new(Self {
            journal: Journal::create(&directory, seed, state.position(), fsync, disk.unit())?,
            state: Mutex::new(state),
            room_made: Condvar::new(),
            feed,
            cold,
            seed,
            database_count: databases,
            cut_turn: Mutex::new(()),
            before_copy: OnceLock::new(),
            sweep_turn: Mutex::new(()),
            gauge_turn: Mutex::new(()),
            room: SharedRoom::default(),
            gauger: Alarm::default(),
            removal_gate: Mutex::new(()),
            cutter: Alarm::default(),
            sweeper: Alarm::default(),
            tidier: Alarm::default(),
            threads: Mutex::default(),
            directory,
        });
        store.gauge()?;
        *store.threads.lock() = vec![
            store.spawn("journal", |store| store.journal.run())?,
            store.spawn("cutter", Self::run_cutter)?,
            store.spawn("sweeper", Self::run_sweeper)?,
            store.spawn("tidier", Self::run_tidier)?,
            store.spawn("gauger", Self::run_gauger)?,
            store.spawn("backlog", Self::run_backlog_writer)?,
        ];
        // Not joined: if the store closes first, the next start takes them up again.
        for finish in store.interrupted_removals()? {
            store.spawn("removal", finish)?;
        }
        Ok(store)
    }

    fn spawn(
        self: &Arc<Self>,
        name: &str,
        work: impl FnOnce(&Self) + Send + 'static,
    ) -> Result<JoinHandle<()>, Failure> {
        let (store, thread) = (self.clone(), std::thread::Builder::new().name(name.into()));
        thread.spawn(move || work(&store)).map_err(Failure::new)
    }

    /// Saves everything to the cold tier, so that the next start has nothing to replay, and ends
    /// the background threads. A transaction after this is never synced.
    pub fn close(&self) -> Result<(), Failure> {
        let mut threads = std::mem::take(&mut *self.threads.lock());
        let compacting = threads.split_off(threads.len().min(2));
        self.gauger.close();
        self.feed.writer.close();
        self.tidier.close();
        self.sweeper.close();
        self.cutter.close();
        self.journal.close();
        threads.into_iter().for_each(|thread| drop(thread.join()));
        self.cut_now();
        self.cold.flush()?;
        // This also cuts short any compaction that a thread is waiting for.
        self.cold.stop();
        compacting.into_iter().for_each(|thread| drop(thread.join()));
        Ok(())
    }

    /// The data directory, which is also the place for temporary files.
    pub fn path(&self) -> &Path {
        self.directory.path()
    }

    /// Whether the data directory was created by [`Store::open`].
    pub fn is_new(&self) -> bool {
        self.directory.is_new
    }

    /// The keys in all databases.
    pub fn key_count(&self) -> u64 {
        self.state.lock().catalog.databases.iter().map(|database| database.keys).sum()
    }

    /// The latest measurement of the disk.
    pub fn disk(&self) -> Disk {
        self.state.lock().disk
    }

    pub fn journal(&self) -> &Journal {
        &self.journal
    }

    /// Returns once every transaction so far would survive a power cut. Never under the lock.
    pub fn sync(&self) {
        let position = self.lock().queue_log();
        self.journal.sync(position);
    }

    /// Tells this data directory from others, across restarts.
    pub fn identity(&self) -> u64 {
        xxhash_rust::xxh3::xxh3_64(&self.seed.to_be_bytes()) >> 32
    }

    fn set_options(&self, state: &mut State, options: Options) {
        self.journal.set_fsync(options.fsync);
        self.feed.set_options(&options);
        state.options = Arc::new(options);
        self.judge_room(state);
        self.wake_blocked(state);
    }

    fn stats(&self, state: &State) -> Stats {
        let journal_bytes = self.journal.disk_bytes();
        Stats {
            counters: state.counters,
            cuts: state.hot.epoch(),
            hot_bytes: state.hot.bytes(),
            hot_bytes_max: state.hot.limit,
            dirty_bytes: state.hot.unsaved_bytes(),
            memtable_bytes: self.cold.memtable_bytes(),
            block_cache_bytes: self.cold.block_cache_bytes(),
            journal_position: state.position(),
            journal_bytes,
            disk_bytes: journal_bytes + self.feed.disk_bytes() + self.cold.disk_bytes(),
            disk: state.disk,
        }
    }
}

impl Txn<'_> {
    /// Only under the lock. A rollback does not undo this.
    pub fn set_options(&mut self, options: Options) {
        self.store.set_options(self.state(), options);
    }

    /// Only under the lock. A rollback does not undo this.
    pub fn reset_counters(&mut self) {
        self.state().counters = Counters::default();
    }

    /// Only under the lock.
    pub fn stats(&mut self) -> Stats {
        self.store.stats(self.state())
    }
}
