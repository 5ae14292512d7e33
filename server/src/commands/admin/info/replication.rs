//! The section about replication, which Sentinel reads.

use std::time::Instant;

use thermocline_storage::ReplicationId;

use super::Report;
use crate::settings::{Primary, Settings};
use crate::state::command::Context;
use crate::state::replication::{Phase, Status};

pub fn section(Context { server, txn, .. }: &mut Context<'_, '_>, report: &mut Report) {
    let settings = server.settings();
    let history = txn.history();
    let offset = history.map_or(0, |history| history.offset);
    report.field("role", if settings.replicaof.is_some() { "slave" } else { "master" });
    if let Some(primary) = &settings.replicaof {
        let status = server.replication.status_of(primary);
        upstream(primary, &status, offset, report);
        replica_fields(&settings, &status, report);
    }
    let replicas = server.replication.replicas.list();
    report.field("connected_slaves", replicas.len());
    if let Some(good) = server.replication.replicas.good_count(&settings) {
        report.field("min_slaves_good_slaves", good);
    }
    for (index, replica) in replicas.iter().enumerate() {
        let host = replica.host();
        let port = replica.replconf.port;
        let progress = replica.progress();
        let state = progress.stage.name();
        let lag = progress.lag_seconds();
        let offset = progress.applied.unwrap_or(0);
        let line = format_args!("ip={host},port={port},state={state},offset={offset},lag={lag}");
        report.field(format_args!("slave{index}"), line);
    }
    let earlier = history.and_then(|history| history.earlier.first().copied());
    report.field("master_failover_state", server.replication.failover.state_name());
    let id = history.map_or_else(|| server.replication.id_without_stream(), |history| history.id);
    report.field("master_replid", id);
    report.field("master_replid2", earlier.map_or(ReplicationId::NONE, |(id, _)| id));
    report.field("master_repl_offset", offset);
    report.field("second_repl_offset", earlier.map_or(-1, |(_, end)| end as i64 + 1));
    let backlog = history.map(|_| server.store.replication().backlog());
    report.field("repl_backlog_active", u8::from(backlog.is_some()));
    report.field("repl_backlog_size", settings.repl_backlog_size);
    report.field("repl_backlog_first_byte_offset", backlog.as_ref().map_or(0, |it| it.start + 1));
    report.field("repl_backlog_histlen", backlog.map_or(0, |it| it.end - it.start));
}

fn seconds_since(moment: Option<Instant>) -> i64 {
    moment.map_or(-1, |moment| moment.elapsed().as_secs() as i64)
}

fn upstream(primary: &Primary, status: &Status, offset: u64, report: &mut Report) {
    let is_up = status.phase == Phase::Connected;
    let is_copying = status.phase == Phase::Copying;
    report.field("master_host", &primary.host);
    report.field("master_port", primary.port);
    report.field("master_link_status", if is_up { "up" } else { "down" });
    report.field("master_last_io_seconds_ago", seconds_since(status.heard_at.filter(|_| is_up)));
    report.field("master_sync_in_progress", u8::from(is_copying));
    report.field("slave_read_repl_offset", status.read_offset.max(offset));
    report.field("slave_repl_offset", offset);
    if is_copying {
        let read = status.copied_bytes;
        let total = status.copy_len.unwrap_or(0);
        report.field("master_sync_total_bytes", total);
        report.field("master_sync_read_bytes", read);
        if total > 0 {
            report.field("master_sync_left_bytes", total.saturating_sub(read));
            report.decimal("master_sync_perc", 100.0 * read.min(total) as f64 / total as f64);
        }
        report.field("master_sync_last_io_seconds_ago", seconds_since(status.heard_at));
    }
    report.field("master_current_sync_attempts", status.attempts);
    report.field("master_total_sync_attempts", status.attempts_total);
    if is_up {
        report.field("master_link_up_since_seconds", seconds_since(status.changed_at));
    } else {
        report.field("master_link_down_since_seconds", seconds_since(status.down_since));
    }
    if let Some(error) = &status.last_error {
        report.field("master_link_last_error", error);
    }
    report.field("total_disconnect_time_sec", status.downtime().as_secs());
    report.field("master_first_sync_pending", u8::from(status.awaits_first_copy));
}

fn replica_fields(settings: &Settings, status: &Status, report: &mut Report) {
    // A replica that awaits its first copy reports priority 0. Sentinel takes LOADING for a sign of
    // life, and could otherwise promote this empty replica, erasing every other server's data.
    let priority = if status.awaits_first_copy { 0 } else { settings.replica_priority };
    report.field("slave_priority", priority);
    report.field("slave_read_only", 1);
    report.field("replica_announced", u8::from(settings.replica_announced));
}
