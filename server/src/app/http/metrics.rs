//! `/metrics`, in Prometheus's text format.

use std::fmt::Display;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use thermocline_storage::{CURVE_FACTORS, Intent, Lookups, Session, Stats, Stop, keyspace};

use crate::state::archive;
use crate::state::limits::client_memory;
use crate::state::replication::{Phase, Status};
use crate::state::server::Server;
use crate::state::stats::{Calls, Ledger, Tier, TierLatency, Traffic};
use crate::sys::process::{CpuTime, cpu_time};

/// A metric's name, its help, and how its value is read. As Prometheus has it, a counter's name ends
/// in `_total`.
pub(super) type Metric<T> = (&'static str, &'static str, fn(&T) -> f64);

/// What the metrics of [`server_metrics`] are read from.
struct Sources<'a> {
    server: &'a Server,
    traffic: &'a Traffic,
    lookups: Lookups,
    error_replies: u64,
    store: Stats,
    cpu: CpuTime,
    replication_offset: u64,
}

#[rustfmt::skip]
fn server_metrics<'a>() -> Vec<Metric<Sources<'a>>> {
    vec![
        ("uptime_seconds", "Time since the server started.",
            |it| it.server.started_at.elapsed().as_secs() as f64),
        ("cpu_user_seconds_total", "Processor time in the server.",
            |it| seconds(it.cpu.user)),
        ("cpu_system_seconds_total", "Processor time in the kernel.",
            |it| seconds(it.cpu.system)),
        ("lock_held_seconds_total", "Time for which the execution lock was held.",
            |it| seconds(it.store.counters.lock_held)),
        ("clients", "Connected clients.",
            |it| it.server.client_count() as f64),
        ("blocked_clients", "Clients that wait in a blocking command.",
            |it| it.server.waiters.count() as f64),
        ("connections_total", "Connections that were accepted.",
            |it| it.traffic.connections_received.load(Relaxed) as f64),
        ("rejected_connections_total", "Connections that were refused.",
            |it| it.traffic.connections_rejected.load(Relaxed) as f64),
        ("evicted_clients_total", "Clients that were disconnected to free memory.",
            |it| it.traffic.connections_evicted.load(Relaxed) as f64),
        ("received_bytes_total", "Bytes from clients.",
            |it| it.traffic.bytes_received.load(Relaxed) as f64),
        ("sent_bytes_total", "Bytes to clients.",
            |it| it.traffic.bytes_sent.load(Relaxed) as f64),
        ("error_replies_total", "Errors that clients were sent.",
            |it| it.error_replies as f64),
        ("long_commands_total", "Commands that ran off the execution lock.",
            |it| it.store.counters.long_commands as f64),
        ("keyspace_hits_total", "Reads of keys that existed.",
            |it| it.lookups.hits as f64),
        ("keyspace_misses_total", "Reads of keys that did not exist.",
            |it| it.lookups.misses as f64),
        ("expired_keys_total", "Keys whose deadline passed.",
            |it| it.store.counters.expired.keys as f64),
        ("evicted_keys_total", "Keys that were deleted at maxdisk.",
            |it| it.store.counters.expired.evicted_keys as f64),
        ("hot_hits_total", "Rows found in memory.",
            |it| it.store.counters.hot_hits as f64),
        ("hot_misses_total", "Rows read from the cold tier.",
            |it| it.store.counters.hot_misses as f64),
        ("preloading", "1 while the working set is being read into memory.",
            |it| it.server.store.warm_start.is_preloading.load(Relaxed).into()),
        ("preloaded_rows_total", "Rows of the working set that were brought in after a start or a promotion.",
            |it| it.server.store.warm_start.preloaded_rows.load(Relaxed) as f64),
        ("memory_max_bytes", "The setting maxmemory.",
            |it| it.server.settings().maxmemory as f64),
        ("memory_resident_bytes", "The memory of the whole process.",
            |it| it.server.resident_size.bytes() as f64),
        ("memory_hot_bytes", "The hot tier, with its dirty rows.",
            |it| it.store.hot_bytes as f64),
        ("memory_hot_max_bytes", "What maxmemory now leaves for the hot tier.",
            |it| it.store.hot_bytes_max as f64),
        ("memory_dirty_bytes", "Changed rows that the cold tier has yet to get.",
            |it| it.store.dirty_bytes as f64),
        ("memory_memtable_bytes", "RocksDB's memtables.",
            |it| it.store.memtable_bytes as f64),
        ("memory_block_cache_bytes", "RocksDB's block cache.",
            |it| it.store.block_cache_bytes as f64),
        ("memory_client_bytes", "Clients' buffers and state.",
            |_| client_memory::held() as f64),
        ("disk_data_bytes", "The table files.",
            |it| it.store.disk.data as f64),
        ("disk_data_max_bytes", "The size of the table files at which the disk is full.",
            |it| it.store.disk.data_max() as f64),
        ("disk_journal_bytes", "The journal's files.",
            |it| it.store.journal_bytes as f64),
        ("disk_free_bytes", "What the volume has left.",
            |it| it.store.disk.free as f64),
        ("disk_full", "1 while growing writes are refused.",
            |it| it.server.store.space().limit_reached().is_some().into()),
        ("data_damaged", "1 once damage has made the server refuse writes.",
            |it| it.server.store.damage().is_some().into()),
        ("journaled_bytes_total", "Bytes journaled since the directory was created.",
            |it| it.store.journal_position as f64),
        ("cuts_total", "Batches of changed rows moved to the cold tier.",
            |it| it.server.stats.checkpoints_since_reset(&it.store) as f64),
        ("write_stalls_total", "Times that writers began to wait for the disk to catch up.",
            |it| it.server.stats.write_stalls.totals().0 as f64),
        ("write_stall_seconds_total", "Time during which any writer waited for that.",
            |it| seconds(it.server.stats.write_stalls.totals().1)),
        ("replicas", "Connected replicas.",
            |it| it.server.replication.replicas.list().len() as f64),
        ("replication_offset_bytes", "The position in the replication stream.",
            |it| it.replication_offset as f64),
    ]
}

/// Only a replica has these.
#[rustfmt::skip]
const LINK_METRICS: &[Metric<Status>] = &[
    ("primary_link_up", "On a replica, 1 while it follows its primary.",
        |it| (it.phase == Phase::Connected).into()),
    ("primary_link_down_seconds_total", "On a replica, time without a link to its present primary.",
        |it| it.downtime().as_secs() as f64),
    ("primary_copy_in_progress", "On a replica, 1 while it receives a full copy.",
        |it| (it.phase == Phase::Copying).into()),
    ("primary_first_copy_pending", "On a replica, 1 while it has no data, and answers LOADING.",
        |it| it.awaits_first_copy.into()),
];

/// Only an archived server has these. They are read from its status and its lag.
#[rustfmt::skip]
const ARCHIVE_METRICS: &[Metric<(archive::Status, Duration)>] = &[
    ("archive_lag_seconds", "For how long there may have been writes that cannot be restored.",
        |it| seconds(it.1)),
    ("archive_base_copy_in_progress", "1 while a base copy is sent to the archive.",
        |it| it.0.is_sending_base.into()),
    ("archive_gaps_total", "Times that the archive fell too far behind, and missed writes.",
        |it| it.0.gaps as f64),
    ("archive_errors_total", "Failed tries to send to the archive, or to prune it.",
        |it| it.0.errors as f64),
];

/// Converts to seconds, rounded down to whole microseconds to match the times in `INFO`.
fn seconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e6
}

/// The text of the response. Label values are not escaped here, so each must be a word that the
/// server chose, or be escaped already.
#[derive(Default)]
pub(super) struct Exposition(String);

impl Exposition {
    pub(super) fn family(&mut self, name: &str, kind: &str, help: &str) {
        self.0 += &format!("# HELP thermocline_{name} {help}\n# TYPE thermocline_{name} {kind}\n");
    }

    pub(super) fn sample(&mut self, name_and_labels: impl Display, value: impl Display) {
        self.0 += &format!("thermocline_{name_and_labels} {value}\n");
    }

    /// A metric that is there only while there is an error, which is its label.
    fn error(&mut self, name: &str, help: &str, error: Option<&str>) {
        if let Some(error) = error {
            let error = error.replace('\\', r"\\").replace('"', r#"\""#);
            self.family(name, "gauge", help);
            self.sample(format_args!("{name}{{error=\"{error}\"}}"), 1);
        }
    }

    pub(super) fn metrics<T>(&mut self, metrics: &[Metric<T>], source: &T) {
        for (name, help, read) in metrics {
            self.family(name, if name.ends_with("_total") { "counter" } else { "gauge" }, help);
            self.sample(name, read(source));
        }
    }
}

/// Renders all metrics. Returns `None` if the execution lock cannot be taken within `patience`.
pub fn render(server: &Server, patience: Duration) -> Option<String> {
    let mut locked = server.store.try_lock_for(patience)?;
    let figures = locked.run(&mut Session::default(), Intent::Read, |txn| {
        let key_counts: Vec<_> =
            (0..txn.database_count()).map(|db| keyspace::key_counts(txn, db).keys).collect();
        Ok::<_, Stop>((txn.stats(), key_counts))
    });
    let (store, key_counts) = figures.ok()?;
    let replication_offset = locked.history().map_or(0, |history| history.offset);
    let link = server.replication.upstream().map(|upstream| upstream.status());
    drop(locked);
    let ledger = server.stats.ledger.lock();
    let (lookups, error_replies) = (ledger.lookups, ledger.errors.total());
    drop(ledger);

    let mut out = Exposition::default();
    out.family("build_info", "gauge", "Always 1.");
    out.sample(format_args!("build_info{{version=\"{}\"}}", crate::VERSION), 1);
    let traffic = &server.stats.traffic;
    let sources = Sources {
        server,
        traffic,
        lookups,
        error_replies,
        store,
        cpu: cpu_time(),
        replication_offset,
    };
    out.metrics(&server_metrics(), &sources);
    if let Some(rates) = store.hit_rates {
        let name = "estimated_hit_ratio";
        out.family(
            name,
            "gauge",
            "The recent hit rate, had maxmemory been `factor` times as large.",
        );
        for (factor, rate) in CURVE_FACTORS.into_iter().zip(rates) {
            out.sample(format_args!("{name}{{factor=\"{factor}\"}}"), format_args!("{rate:.4}"));
        }
    }
    if let Some(link) = &link {
        from_link(&mut out, link);
    }
    from_archive(&mut out, server);
    if let Some(cluster) = server.cluster() {
        super::cluster_metrics::write(&mut out, cluster);
    }
    out.family("keys", "gauge", "Keys in each database that has any.");
    for (db, keys) in key_counts.into_iter().enumerate().filter(|(_, keys)| *keys > 0) {
        out.sample(format_args!("keys{{db=\"{db}\"}}"), keys);
    }
    from_ledger(&mut out, &server.stats.ledger.lock());
    Some(out.0)
}

fn from_link(out: &mut Exposition, link: &Status) {
    out.metrics(LINK_METRICS, link);
    let help = "Always 1. Why a replica's link is down.";
    out.error("primary_link_error_info", help, link.last_error.as_deref());
}

fn from_archive(out: &mut Exposition, server: &Server) {
    let Some(status) = server.archive_status() else { return };
    out.error("archive_error_info", "Always 1. Why archiving is failing.", status.last_error());
    let lag = status.lag(server);
    out.metrics(ARCHIVE_METRICS, &(status, lag));
}

fn from_ledger(out: &mut Exposition, ledger: &Ledger) {
    let mut by_command = |name: &str, help: &str, figure: fn(&Calls) -> f64| {
        out.family(name, "counter", help);
        for (command, calls) in ledger.commands() {
            out.sample(format_args!("{name}{{command=\"{}\"}}", command.name), figure(calls));
        }
    };
    by_command("commands_total", "Calls of each command.", |it| it.durations.len() as f64);
    by_command("command_seconds_total", "Time in each command.", |it| it.nanos as f64 / 1e9);

    let name = "latency_seconds";
    out.family(
        name,
        "histogram",
        "Time to run a data command, by whether it needed the cold tier.",
    );
    for (tier, label) in [(Tier::Hot, "hot"), (Tier::Cold, "cold")] {
        let (latency, mut count) = (&ledger.tiers[tier as usize], 0);
        for (bucket, calls) in latency.buckets.iter().enumerate() {
            let bound = TierLatency::seconds_max(bucket).map_or("+Inf".into(), |it| it.to_string());
            count += calls;
            out.sample(format_args!("{name}_bucket{{tier=\"{label}\",le=\"{bound}\"}}"), count);
        }
        out.sample(format_args!("{name}_sum{{tier=\"{label}\"}}"), latency.nanos as f64 / 1e9);
        out.sample(format_args!("{name}_count{{tier=\"{label}\"}}"), count);
    }
}
