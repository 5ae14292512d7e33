//! The sections about clients and their commands.

use std::sync::atomic::Ordering::Relaxed;

use super::Report;
use crate::commands::prelude::*;
use crate::state::events::channels::Topic;
use crate::state::server::Server;
use crate::state::stats::Ledger;

pub fn clients(server: &Server, report: &mut Report) {
    let census = &server.stats.census;
    report.field("connected_clients", server.client_count());
    report.field("maxclients", server.settings().maxclients);
    let [input_peak, output_peak] = server.stats.traffic.recent_buffer_peaks();
    report.field("client_recent_max_input_buffer", input_peak);
    report.field("client_recent_max_output_buffer", output_peak);
    report.field("blocked_clients", server.waiters.count());
    report.field("clients_in_timeout_table", server.waiters.count_with_timeout());
    report.field("tracking_clients", server.tracking.totals().clients);
    report.field("pubsub_clients", census.subscribers.load(Relaxed));
    report.field("watching_clients", census.watchers.load(Relaxed));
    report.field("total_watched_keys", server.watches.key_count());
    let (blocking_keys, needed_keys) = server.waiters.key_counts();
    report.field("total_blocking_keys", blocking_keys);
    report.field("total_blocking_keys_on_nokey", needed_keys);
}

pub fn stats(context: &mut Context<'_, '_>, report: &mut Report) {
    let server = context.server;
    let traffic = &context.server.stats.traffic;
    let [commands_rate, input_rate, output_rate] = traffic.rates();
    let counters = context.txn.stats().counters;
    let ledger = context.ledger();
    report.field("total_connections_received", traffic.connections_received.load(Relaxed));
    report.field("total_commands_processed", ledger.commands_processed);
    report.field("instantaneous_ops_per_sec", commands_rate as u64);
    report.field("total_net_input_bytes", traffic.bytes_received.load(Relaxed));
    report.field("total_net_output_bytes", traffic.bytes_sent.load(Relaxed));
    report.decimal("instantaneous_input_kbps", input_rate / 1024.0);
    report.decimal("instantaneous_output_kbps", output_rate / 1024.0);
    report.field("rejected_connections", traffic.connections_rejected.load(Relaxed));
    for (name, total) in server.replication.totals.named() {
        report.field(name, total.load(Relaxed));
    }
    report.field("expired_subkeys", counters.expired.fields);
    report.field("expired_keys", counters.expired.keys);
    report.field("evicted_keys", counters.expired.evicted_keys);
    report.field("evicted_clients", traffic.connections_evicted.load(Relaxed));
    report.field("evicted_scripts", server.scripting.figures().evicted_scripts);
    report.field("keyspace_hits", ledger.lookups.hits);
    report.field("keyspace_misses", ledger.lookups.misses);
    report.field("pubsub_channels", server.channels.count(Topic::Channel));
    report.field("pubsub_patterns", server.channels.count(Topic::Pattern));
    report.field("pubsubshard_channels", server.channels.count(Topic::Shard));
    report.field("latest_fork_usec", 0);
    report.field("total_forks", 0);
    let tracked = server.tracking.totals();
    report.field("tracking_total_keys", tracked.keys);
    report.field("tracking_total_items", tracked.items);
    report.field("tracking_total_prefixes", tracked.prefixes);
    report.field("total_error_replies", ledger.errors.total());
    report.field("total_reads_processed", traffic.reads.load(Relaxed));
    report.field("total_writes_processed", traffic.writes.load(Relaxed));
    let lagging = traffic.connections_lagging.load(Relaxed);
    report.field("client_output_buffer_limit_disconnections", lagging);
    for (name, total) in server.acl.log.lock().totals() {
        report.field(name, total);
    }
}

pub fn commands(context: &mut Context<'_, '_>, report: &mut Report) {
    for (command, calls) in context.ledger().commands() {
        let count = calls.durations.len();
        let micros = calls.nanos / 1000;
        let mean = calls.nanos as f64 / 1000.0 / count.max(1) as f64;
        let rejected = calls.rejected;
        let failed = calls.failed;
        let times = format_args!("calls={count},usec={micros},usec_per_call={mean:.2}");
        let figures = format_args!("{times},rejected_calls={rejected},failed_calls={failed}");
        report.field(format_args!("cmdstat_{}", command.name), figures);
    }
}

pub fn errors(context: &mut Context<'_, '_>, report: &mut Report) {
    for (code, count) in context.ledger().errors.iter() {
        report.field(format_args!("errorstat_{code}"), format_args!("count={count}"));
    }
}

pub fn latencies(context: &mut Context<'_, '_>, report: &mut Report) {
    let settings = context.server.settings();
    let ledger = context.ledger();
    if !settings.latency_tracking || settings.latency_percentiles.is_empty() {
        return;
    }
    for (command, calls) in ledger.commands().filter(|(_, calls)| !calls.durations.is_empty()) {
        let percentiles = settings.latency_percentiles.iter().map(|&percentile| {
            let micros = calls.durations.value_at_percentile(percentile) as f64 / 1000.0;
            format!("p{percentile}={micros:.3}")
        });
        let name = format_args!("latency_percentiles_usec_{}", command.name);
        report.field(name, percentiles.collect::<Vec<_>>().join(","));
    }
}

/// Runs `CONFIG RESETSTAT`. It needs no undo, since a transaction that starts again just resets twice.
pub fn reset(context: &mut Context<'_, '_>, _: Args<'_>, out: &mut Output) -> Outcome {
    *context.ledger() = Ledger::default();
    context.server.stats.traffic.reset();
    context.server.acl.log.lock().reset_totals();
    context.server.scripting.reset_totals();
    context.server.replication.totals.reset();
    context.server.saves.reset_totals();
    context.server.stats.write_stalls.reset();
    context.server.stats.checkpoints_at_reset.store(context.txn.stats().checkpoints, Relaxed);
    context.txn.reset_counters();
    out.ok();
    Ok(())
}
