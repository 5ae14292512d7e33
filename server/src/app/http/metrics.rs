//! `/metrics`, in Prometheus's text format. Most figures are those of `INFO`, so the two agree.

use std::collections::HashMap;
use std::fmt::Display;
use std::time::Duration;

use crate::commands::admin::info;
use crate::state::introspection::{Calls, Ledger, Tier, TierLatency};
use crate::state::server::Server;

/// A metric's name, the field of `INFO` that it shows, and its help. As Prometheus has it, a counter's
/// name ends in `_total`. A field in microseconds is shown in seconds.
#[rustfmt::skip]
const FROM_INFO: &[(&str, &str, &str)] = &[
    ("uptime_seconds", "uptime_in_seconds", "Time since the server started."),
    ("cpu_user_seconds_total", "used_cpu_user", "Processor time in the server."),
    ("cpu_system_seconds_total", "used_cpu_sys", "Processor time in the kernel."),
    ("lock_held_seconds_total", "lock_held_us", "Time for which the execution lock was held."),
    ("clients", "connected_clients", "Connected clients."),
    ("blocked_clients", "blocked_clients", "Clients that wait in a blocking command."),
    ("connections_total", "total_connections_received", "Connections that were accepted."),
    ("rejected_connections_total", "rejected_connections", "Connections that were refused."),
    ("evicted_clients_total", "evicted_clients", "Clients that were disconnected to free memory."),
    ("received_bytes_total", "total_net_input_bytes", "Bytes from clients."),
    ("sent_bytes_total", "total_net_output_bytes", "Bytes to clients."),
    ("error_replies_total", "total_error_replies", "Errors that clients were sent."),
    ("long_commands_total", "long_commands", "Commands that ran off the execution lock."),
    ("keyspace_hits_total", "keyspace_hits", "Reads of keys that existed."),
    ("keyspace_misses_total", "keyspace_misses", "Reads of keys that did not exist."),
    ("expired_keys_total", "expired_keys", "Keys whose deadline passed."),
    ("evicted_keys_total", "evicted_keys", "Keys that were deleted at maxdisk."),
    ("hot_hits_total", "hot_hits", "Rows found in memory."),
    ("hot_misses_total", "hot_misses", "Rows read from the cold tier."),
    ("memory_max_bytes", "maxmemory", "The setting maxmemory."),
    ("memory_resident_bytes", "used_memory_rss", "The memory of the whole process."),
    ("memory_hot_bytes", "hot_bytes", "The hot tier, with its dirty rows."),
    ("memory_hot_max_bytes", "hot_bytes_max", "What maxmemory now leaves for the hot tier."),
    ("memory_dirty_bytes", "dirty_bytes", "Changed rows that the cold tier has yet to get."),
    ("memory_memtable_bytes", "memtable_bytes", "RocksDB's memtables."),
    ("memory_block_cache_bytes", "block_cache_bytes", "RocksDB's block cache."),
    ("memory_client_bytes", "mem_clients_normal", "Clients' buffers and state."),
    ("disk_data_bytes", "disk_data_bytes", "The table files."),
    ("disk_data_max_bytes", "disk_data_bytes_max", "The size of the table files at which the disk is full."),
    ("disk_journal_bytes", "journal_bytes", "The journal's files."),
    ("disk_free_bytes", "disk_free_bytes", "What the volume has left."),
    ("disk_full", "disk_full", "1 while growing writes are refused."),
    ("journaled_bytes_total", "journal_position", "Bytes journaled since the directory was created."),
    ("cuts_total", "cuts", "Batches of changed rows moved to the cold tier."),
    ("write_stalls_total", "write_stalls", "Times that writers began to wait for the disk to catch up."),
    ("write_stall_seconds_total", "write_stall_us", "Time during which any writer waited for that."),
    ("replicas", "connected_slaves", "Connected replicas."),
    ("replication_offset_bytes", "master_repl_offset", "The position in the replication stream."),
    ("primary_link_up", "master_link_status", "On a replica, 1 while it follows its primary."),
    ("primary_link_down_seconds_total", "total_disconnect_time_sec", "On a replica, time without a link to its present primary."),
    ("primary_copy_in_progress", "master_sync_in_progress", "On a replica, 1 while it receives a full copy."),
    ("primary_first_copy_pending", "master_first_sync_pending", "On a replica, 1 while it has no data, and answers LOADING."),
];

/// A label's value must be one of the server's own words, or else escaped.
#[derive(Default)]
struct Exposition(String);

impl Exposition {
    fn family(&mut self, name: &str, kind: &str, help: &str) {
        self.0 += &format!("# HELP thermocline_{name} {help}\n# TYPE thermocline_{name} {kind}\n");
    }

    fn sample(&mut self, name_and_labels: impl Display, value: impl Display) {
        self.0 += &format!("thermocline_{name_and_labels} {value}\n");
    }
}

/// `None` if the execution lock cannot be had in time.
pub fn render(server: &Server, patience: Duration) -> Option<String> {
    let report = info::default_sections(server, &mut server.store.try_lock_for(patience)?);
    let fields: Vec<_> = report.lines().filter_map(|line| line.split_once(':')).collect();
    let mut out = Exposition::default();
    out.family("build_info", "gauge", "Always 1.");
    out.sample(format_args!("build_info{{version=\"{}\"}}", crate::VERSION), 1);
    from_info(&mut out, &fields.iter().copied().collect());
    out.family("keys", "gauge", "Keys in each database that has any.");
    for (name, value) in fields {
        let keys = value.strip_prefix("keys=").and_then(|rest| rest.split(',').next());
        if let Some((db, keys)) = name.strip_prefix("db").zip(keys) {
            out.sample(format_args!("keys{{db=\"{db}\"}}"), keys);
        }
    }
    from_ledger(&mut out, &server.introspection.ledger.lock());
    Some(out.0)
}

fn from_info(out: &mut Exposition, fields: &HashMap<&str, &str>) {
    for (name, field, help) in FROM_INFO {
        let Some(text) = fields.get(field) else { continue };
        let value = text.parse().unwrap_or(f64::from(*text == "up"));
        out.family(name, if name.ends_with("_total") { "counter" } else { "gauge" }, help);
        out.sample(name, if field.ends_with("_us") { value / 1e6 } else { value });
    }
    if let Some(error) = fields.get("master_link_last_error") {
        let error = error.replace('\\', r"\\").replace('"', r#"\""#);
        out.family("primary_link_error_info", "gauge", "Always 1. Why a replica's link is down.");
        out.sample(format_args!("primary_link_error_info{{error=\"{error}\"}}"), 1);
    }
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
