//! `INFO`. Field names are Redis's wherever the meaning is.

use std::fmt::{Display, Write};
use std::sync::atomic::Ordering::Relaxed;

use super::prelude::*;
use crate::channels::Topic;
use crate::{REDIS_VERSION, VERSION, memory};

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::control("info", -1, info)
        .doc("[section [section ...]]", "Returns the server's figures.", ""),
];

type Section = fn(&mut Context<'_, '_>, &mut Report);

const SECTIONS: &[(&str, Section)] = &[
    ("Server", server),
    ("Clients", clients),
    ("Memory", memory),
    ("Persistence", persistence),
    ("Stats", stats),
    ("Replication", replication),
    ("Tiers", tiers),
    ("Keyspace", keyspace),
];

#[derive(Default)]
struct Report(String);

impl Report {
    fn field(&mut self, name: impl Display, value: impl Display) {
        // Writing to a string cannot fail.
        let _ = write!(self.0, "{name}:{value}\r\n");
    }
}

fn info(context: &mut Context<'_, '_>, args: Args<'_>, out: &mut Output) -> Outcome {
    let is_named = |name: &str| args.clone().any(|arg| arg.eq_ignore_ascii_case(name.as_bytes()));
    let wants_all = args.is_empty() || ["default", "all", "everything"].into_iter().any(is_named);
    let mut report = Report::default();
    for (title, section) in SECTIONS.iter().filter(|(title, _)| wants_all || is_named(title)) {
        let gap = if report.0.is_empty() { "" } else { "\r\n" };
        report.0.extend([gap, "# ", title, "\r\n"]);
        section(context, &mut report);
    }
    out.verbatim(report.0);
    Ok(())
}

fn server(Context { server, .. }: &mut Context<'_, '_>, report: &mut Report) {
    let uptime = server.started_at.elapsed().as_secs();
    report.field("redis_version", REDIS_VERSION);
    report.field("thermocline_version", VERSION);
    report.field("redis_mode", "standalone");
    report.field("arch_bits", usize::BITS);
    report.field("process_id", std::process::id());
    report.field("tcp_port", server.port);
    report.field("uptime_in_seconds", uptime);
    report.field("uptime_in_days", uptime / 86_400);
}

fn clients(Context { server, .. }: &mut Context<'_, '_>, report: &mut Report) {
    report.field("connected_clients", server.clients.lock().len());
    report.field("maxclients", server.settings().maxclients);
    report.field("blocked_clients", server.waiters.count());
    report.field("tracking_clients", server.tracking.totals().clients);
}

fn memory(Context { server, .. }: &mut Context<'_, '_>, report: &mut Report) {
    report.field("used_memory", memory::allocated_bytes());
    report.field("used_memory_rss", server.resident_size.bytes());
    let scripting = server.scripting.figures();
    report.field("used_memory_lua", scripting.script_heap_bytes);
    report.field("used_memory_vm_eval", scripting.script_heap_bytes);
    report.field("used_memory_vm_functions", scripting.function_heap_bytes);
    report.field("number_of_cached_scripts", scripting.scripts);
    report.field("number_of_functions", scripting.functions);
    report.field("number_of_libraries", scripting.libraries);
    report.field("maxmemory", server.settings().maxmemory);
    report.field("maxmemory_policy", "noeviction");
}

fn persistence(_: &mut Context<'_, '_>, report: &mut Report) {
    // Recovery ends before the first client is served, and the journal cannot be turned off.
    report.field("loading", 0);
    report.field("aof_enabled", 1);
}

fn stats(Context { server, txn, .. }: &mut Context<'_, '_>, report: &mut Report) {
    report.field("total_connections_received", server.counters.connections_received.load(Relaxed));
    report.field("rejected_connections", server.counters.connections_rejected.load(Relaxed));
    report.field("total_commands_processed", server.counters.commands_processed.load(Relaxed));
    report.field("evicted_scripts", server.scripting.figures().evicted_scripts);
    for (name, total) in server.acl.log.lock().totals() {
        report.field(name, total);
    }
    report.field("expired_keys", txn.stats().counters.expired_keys);
    report.field("pubsub_channels", server.channels.count(Topic::Channel));
    report.field("pubsub_patterns", server.channels.count(Topic::Pattern));
    report.field("pubsubshard_channels", server.channels.count(Topic::Shard));
    let tracked = server.tracking.totals();
    report.field("tracking_total_keys", tracked.keys);
    report.field("tracking_total_items", tracked.items);
    report.field("tracking_total_prefixes", tracked.prefixes);
}

fn replication(_: &mut Context<'_, '_>, report: &mut Report) {
    report.field("role", "master");
    report.field("connected_slaves", 0);
}

fn tiers(Context { txn, .. }: &mut Context<'_, '_>, report: &mut Report) {
    let stats = txn.stats();
    report.field("hot_hits", stats.counters.hot_hits);
    report.field("hot_misses", stats.counters.hot_misses);
    report.field("hot_bytes", stats.hot_bytes);
    report.field("hot_bytes_max", stats.hot_bytes_max);
    report.field("dirty_bytes", stats.dirty_bytes);
    report.field("memtable_bytes", stats.memtable_bytes);
    report.field("block_cache_bytes", stats.block_cache_bytes);
    report.field("disk_bytes", stats.disk_bytes);
    report.field("journal_bytes", stats.journal_bytes);
    report.field("journal_position", stats.journal_position);
    report.field("cuts", stats.cuts);
    report.field("long_commands", stats.counters.long_commands);
    report.field("lock_held_us", stats.counters.lock_held.as_micros());
}

fn keyspace(Context { txn, .. }: &mut Context<'_, '_>, report: &mut Report) {
    for db in 0..txn.database_count() {
        let counts = txn.key_counts(db);
        if counts.keys > 0 {
            let (keys, expiring) = (counts.keys, counts.expiring_keys);
            report.field(format_args!("db{db}"), format_args!("keys={keys},expires={expiring}"));
        }
    }
}
