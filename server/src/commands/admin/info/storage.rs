//! The sections about the data.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use thermocline_storage::{CURVE_FACTORS, Moment, keyspace};

use super::Report;
use crate::state::archive::timestamp;
use crate::state::command::Context;
use crate::state::replication::Refusals;
use crate::state::server::Server;

pub fn loading(server: &Server, report: &mut Report) {
    let awaits_first_copy = server.replication.refusals().contains(Refusals::LOADING);
    report.field("loading", u8::from(server.loading.is_on() || awaits_first_copy));
    report.field("async_loading", 0);
}

pub fn persistence(Context { server, txn, .. }: &mut Context<'_, '_>, report: &mut Report) {
    loading(server, report);
    let saves = server.saves.figures();
    let seconds = |time: Option<Duration>| time.map_or(-1, |time| time.as_secs() as i64);
    report.field("rdb_changes_since_last_save", server.saves.unsaved_changes());
    report.field("rdb_bgsave_in_progress", u8::from(saves.running_since.is_some()));
    report.field("rdb_last_save_time", saves.last_success);
    report.field("rdb_last_bgsave_status", if saves.has_failed { "err" } else { "ok" });
    report.field("rdb_last_bgsave_time_sec", seconds(saves.last_duration));
    report
        .field("rdb_current_bgsave_time_sec", seconds(saves.running_since.map(|it| it.elapsed())));
    report.field("rdb_saves", saves.attempts);
    // The journal cannot be turned off and is never rewritten. A failed write ends the process.
    report.field("aof_enabled", 1);
    report.field("aof_rewrite_in_progress", 0);
    report.field("aof_rewrite_scheduled", 0);
    report.field("aof_last_write_status", "ok");
    report.field("aof_current_size", txn.stats().journal_bytes);
    report.field("data_damaged", u8::from(server.store.damage().is_some()));
    archive(server, report);
}

fn archive(server: &Server, report: &mut Report) {
    let status = server.archive_status();
    report.field("archive_enabled", u8::from(status.is_some()));
    let Some(status) = status else { return };
    let time = |moment: Option<Moment>| moment.map(|it| timestamp(it.time)).unwrap_or_default();
    report.decimal("archive_lag_seconds", status.lag(server).as_secs_f64());
    report.field("archive_restorable_until", time(status.restorable));
    report.field("archive_last_base_copy", time(status.base));
    report.field("archive_base_copy_in_progress", u8::from(status.is_sending_base));
    report.field("archive_gaps", status.gaps);
    report.field("archive_errors", status.errors);
    report.field("archive_last_error", status.last_error().unwrap_or_default());
}

pub fn tiers(Context { server, txn, .. }: &mut Context<'_, '_>, report: &mut Report) {
    let stats = txn.stats();
    report.field("hot_hits", stats.counters.hot_hits);
    report.field("hot_misses", stats.counters.hot_misses);
    report.field("hot_bytes", stats.hot_bytes);
    report.field("hot_bytes_max", stats.hot_bytes_max);
    for (factor, rate) in CURVE_FACTORS.into_iter().zip(stats.hit_rates.into_iter().flatten()) {
        report.field(format_args!("hit_rate_at_{factor}x"), format_args!("{rate:.4}"));
    }
    let warm_start = &server.store.warm_start;
    report.field("preloading", u8::from(warm_start.is_preloading.load(Relaxed)));
    report.field("preloaded_rows", warm_start.preloaded_rows.load(Relaxed));
    report.field("working_set_rows", warm_start.listed_rows.load(Relaxed));
    report.field("working_sets_received", warm_start.received_lists.load(Relaxed));
    report.field("dirty_bytes", stats.dirty_bytes);
    report.field("memtable_bytes", stats.memtable_bytes);
    report.field("block_cache_bytes", stats.block_cache_bytes);
    report.field("disk_bytes", stats.disk_bytes);
    report.field("disk_data_bytes", stats.disk.data);
    report.field("disk_data_bytes_max", stats.disk.data_max());
    report.field("disk_free_bytes", stats.disk.free);
    report.field("disk_full", u8::from(server.store.space().limit_reached().is_some()));
    report.field("maxdisk", server.settings().maxdisk);
    report.field("journal_bytes", stats.journal_bytes);
    report.field("journal_position", stats.journal_position);
    report.field("cuts", server.stats.checkpoints_since_reset(&stats));
    let (stalls, stalled) = server.stats.write_stalls.totals();
    report.field("write_stalls", stalls);
    report.field("write_stall_us", stalled.as_micros());
    report.field("long_commands", stats.counters.long_commands);
    report.field("lock_held_us", stats.counters.lock_held.as_micros());
}

pub fn keyspace(Context { server, txn, .. }: &mut Context<'_, '_>, report: &mut Report) {
    for db in 0..txn.database_count() {
        let counts = keyspace::key_counts(txn, db);
        if counts.keys > 0 {
            let keys = counts.keys;
            let expiring = counts.expiring_keys;
            let ttl = server.stats.average_ttls.of(txn, db);
            let figures = format_args!("keys={keys},expires={expiring},avg_ttl={ttl}");
            report.field(format_args!("db{db}"), figures);
        }
    }
}
