//! What all connections share.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::Context;
use parking_lot::{Mutex, RwLock};
use thermocline_storage::{Locked, LockedTxn, Options, PackedLimit, Storage, locate_data};
use tokio::sync::Semaphore;

use crate::io::tls::Tls;
use crate::scripting::Scripting;
use crate::settings::Settings;
use crate::settings::keyspace_events::Classes;
use crate::settings::logging::Logging;
use crate::state::acl::Acl;
use crate::state::archive::Archive;
use crate::state::clients::mailbox::Mailbox;
use crate::state::clients::pause::ClientPause;
use crate::state::cluster::Cluster;
use crate::state::events::blocking::Waiters;
use crate::state::events::channels::Channels;
use crate::state::events::notifications;
use crate::state::events::tracking::Tracking;
use crate::state::events::watches::Watches;
use crate::state::late::Late;
use crate::state::limits::Clock;
use crate::state::loader::Loader;
use crate::state::loading::Loading;
use crate::state::replication::Replication;
use crate::state::saves::Saves;
use crate::state::shutdown::Shutdown;
use crate::state::stats::ServerStats;
use crate::sys::memory::ResidentSize;

/// Each long command may hold a workspace, so their number is part of the memory bound.
pub const LONG_COMMANDS_MAX: usize = 8;

/// `MIGRATE` may use only half the long command slots, so that hung targets cannot take all.
pub const MIGRATIONS_MAX: usize = LONG_COMMANDS_MAX / 2;

pub struct Server {
    pub loading: Loading,
    /// The data directory, which is also the place for temporary files.
    pub data_path: PathBuf,
    /// The store. It, `loader` and `saves` are set once [`Loading::has_store`] is true.
    pub store: Late<Storage>,
    pub loader: Late<Arc<Loader>>,
    settings: RwLock<Arc<Settings>>,
    settings_version: AtomicU64,
    logging: Logging,
    pub tls: Tls,
    pub acl: Acl,
    /// The open connections, those in a TLS handshake included.
    pub seats_taken: AtomicU64,
    pub clock: Clock,
    /// Every connected client, by id.
    pub clients: Mutex<BTreeMap<u64, Arc<Mailbox>>>,
    pub waiters: Waiters,
    pub watches: Watches,
    pub channels: Channels,
    pub scripting: Scripting,
    pub saves: Late<Arc<Saves>>,
    pub archive: Archive,
    pub tracking: Tracking,
    pub replication: Replication,
    cluster: OnceLock<Cluster>,
    pub resident_size: ResidentSize,
    pub last_client_id: AtomicU64,
    pub pause: Arc<ClientPause>,
    pub stats: ServerStats,
    pub started_at: Instant,
    /// The port that is being listened on.
    pub port: u16,
    pub long_command_slots: Semaphore,
    pub migration_slots: Semaphore,
    pub shutdown: Shutdown,
}

/// Who ran a transaction. The default is the server itself.
#[derive(Clone, Copy, Default)]
pub struct Author {
    pub client: Option<u64>,
    /// How many of the transaction's changes have had their keyspace notifications sent already, to
    /// keep them in order with the messages that it published.
    pub notified: usize,
}

impl Server {
    pub fn new(settings: Settings, logging: Logging, acl: Acl, port: u16) -> anyhow::Result<Self> {
        let data_path = locate_data(&settings.dir)?;
        Ok(Self {
            loading: Loading::default(),
            clients: Mutex::default(),
            waiters: Waiters::new(&data_path),
            watches: Watches::default(),
            channels: Channels::default(),
            scripting: Scripting::default(),
            saves: Late::new(),
            archive: Archive::default(),
            tracking: Tracking::default(),
            replication: Replication::default(),
            cluster: OnceLock::new(),
            stats: ServerStats::new(&settings),
            loader: Late::new(),
            store: Late::new(),
            data_path,
            settings: RwLock::new(Arc::new(settings)),
            settings_version: AtomicU64::new(0),
            logging,
            tls: Tls::default(),
            acl,
            seats_taken: AtomicU64::new(0),
            clock: Clock::default(),
            resident_size: ResidentSize::open().context("cannot read /proc")?,
            last_client_id: AtomicU64::new(0),
            pause: Arc::default(),
            started_at: Instant::now(),
            port,
            migration_slots: Semaphore::new(MIGRATIONS_MAX),
            long_command_slots: Semaphore::new(LONG_COMMANDS_MAX),
            shutdown: Shutdown::default(),
        })
    }

    /// Installs the store, once recovery has opened it.
    pub fn attach(&self, store: Storage) {
        self.saves.set(Saves::new(&self.settings()));
        self.loader.set(Loader::new(store.clone(), cores()));
        let pause = self.pause.clone();
        store.obey_pauses(move || pause.remaining().is_some() || pause.is_read_only());
        self.store.set(store);
    }

    /// Present on a node of a cluster, once the data is loaded.
    #[inline]
    pub fn cluster(&self) -> Option<&Cluster> {
        self.cluster.get()
    }

    pub fn join(&self, cluster: Cluster) {
        assert!(self.cluster.set(cluster).is_ok(), "a server joins once");
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.settings.read().clone()
    }

    /// A number that changes with the settings, so that a task can tell when its copy is stale.
    #[inline]
    pub fn settings_version(&self) -> u64 {
        self.settings_version.load(Acquire)
    }

    pub fn change_settings(&self, txn: &mut LockedTxn<'_>, settings: Settings) {
        txn.set_options(store_options(&settings));
        crate::sys::memory::choose_page_size(settings.maxmemory);
        crate::state::limits::client_memory::set_maxmemory(settings.maxmemory);
        self.logging.set_level(settings.loglevel);
        self.stats.configure(&settings);
        *self.settings.write() = Arc::new(settings);
        self.settings_version.fetch_add(1, Release);
        self.replication.review_refusals(self);
    }

    /// The connected clients, not counting replicas.
    pub fn client_count(&self) -> usize {
        let replicas = self.replication.replicas.list().len();
        self.clients.lock().len().saturating_sub(replicas)
    }

    pub fn mailbox(&self, client: u64) -> Option<Arc<Mailbox>> {
        self.clients.lock().get(&client).cloned()
    }

    /// Closes another client's connection, with its replies unsent. From now on it is not listed, and
    /// neither starts a command nor is served. Only under the execution lock.
    pub fn disconnect(&self, client: &Mailbox) {
        client.kill();
        self.clients.lock().remove(&client.id);
        self.waiters.release(client.id, None);
    }

    /// Announces a transaction's changes and serves the clients that are blocked on them. It must
    /// follow every transaction, whoever ran it, within the same hold of the lock.
    #[inline]
    pub fn after_commit(&self, locked: &mut Locked<'_>, author: Author) {
        self.announce(locked, author);
        if self.waiters.count() > 0 && !locked.changes().is_empty() {
            self.waiters.wake(self, locked);
        }
    }

    /// Tells watchers, tracking clients and subscribers of the latest transaction's changes.
    #[inline]
    pub fn announce(&self, locked: &mut Locked<'_>, author: Author) {
        self.saves.count_changes(locked);
        self.watches.touch(locked);
        self.tracking.follow(self, locked, author.client);
        notifications::publish(self, locked, author.notified..locked.changes().len());
    }
}

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

pub fn store_options(settings: &Settings) -> Options {
    let limit = |entries, element_size| PackedLimit { entries, element_size };
    Options {
        memory: settings.maxmemory as usize,
        disk_max: Some(settings.maxdisk).filter(|size| *size > 0),
        eviction: settings.maxmemory_policy,
        fsync: settings.appendfsync,
        starts_warm: settings.warm_start,
        estimates_hit_rates: settings.hit_rate_curve,
        packed_hash: limit(settings.hash_max_listpack_entries, settings.hash_max_listpack_value),
        packed_sorted_set: limit(
            settings.zset_max_listpack_entries,
            settings.zset_max_listpack_value,
        ),
        packed_set: limit(settings.set_max_listpack_entries, settings.set_max_listpack_value),
        packed_integer_set_entries: settings.set_max_intset_entries,
        packed_list_size: settings.list_max_listpack_size,
        stream_block_entries: settings.stream_node_max_entries,
        stream_block_size: settings.stream_node_max_bytes,
        sparse_hyperloglog_size: settings.hll_sparse_max_bytes,
        node_size: settings.index_node_size,
        string_inline_size: settings.string_max_inline_size,
        string_chunk_size: settings.string_chunk_size,
        dirty_size: Some(settings.max_dirty_size).filter(|size| *size > 0),
        inline_work: settings.inline_work_limit,
        backlog_size: settings.repl_backlog_size,
        backlog_lifetime: Some(Duration::from_secs(settings.repl_backlog_ttl))
            .filter(|it| !it.is_zero()),
        is_archived: settings.archive.is_some(),
        archive_journal_size: settings.archive_journal_size,
        notes_writes: settings.notify_keyspace_events.are_on(),
        notes_misses: settings.notify_keyspace_events.contains(Classes::MISS),
        notes_fields: settings.notify_keyspace_events.name_fields(),
        producer_limits: thermocline_proto::rdb::ProducerLimits {
            seconds: settings.stream_idmp_duration,
            messages: settings.stream_idmp_maxsize,
        },
    }
}
