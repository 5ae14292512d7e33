//! `MEMORY`, for the whole process. `MEMORY USAGE` is in `keys/object.rs`.

use thermocline_storage::keyspace;

use crate::commands::prelude::*;
use crate::sys::memory::{self, AllocatorFigures};

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::control("memory|stats", 2, stats).uncategorized().varies().fans_out("all_shards", "special")
        .doc("", "Tells what the memory is used for.", ""),
    Command::control("memory|doctor", 2, doctor).uncategorized().varies().fans_out("all_shards", "special")
        .doc("", "Reports what is wrong with the use of memory.", ""),
    Command::control("memory|purge", 2, purge).uncategorized().fans_out("all_shards", "all_succeeded")
        .doc("", "Returns free pages to the operating system.", ""),
    Command::control("memory|malloc-stats", 2, malloc_stats).uncategorized().varies().fans_out("all_shards", "special")
        .doc("", "Returns jemalloc's own report.", ""),
];

fn client_bytes(context: &Context<'_, '_>) -> usize {
    context.server.clients.lock().values().map(|client| client.profile.memory()).sum()
}

fn stats(context: &mut Context<'_, '_>, _: Args<'_>, out: &mut Output) -> Outcome {
    let (allocated, peak) = context.server.stats.traffic.allocated();
    let allocator = AllocatorFigures::read();
    let resident = context.server.resident_size.bytes();
    let clients = client_bytes(context);
    let txn = &mut *context.txn;
    let keys: u64 = (0..txn.database_count()).map(|db| keyspace::key_counts(txn, db).keys).sum();
    let tiers = txn.stats();
    let counts = [
        ("peak.allocated", peak),
        ("total.allocated", allocated),
        ("clients.normal", clients),
        ("keys.count", keys as usize),
        ("dataset.bytes", tiers.hot_bytes),
        ("dirty.bytes", tiers.dirty_bytes),
        ("memtable.bytes", tiers.memtable_bytes),
        ("block-cache.bytes", tiers.block_cache_bytes),
        ("allocator.allocated", allocated),
        ("allocator.active", allocator.active),
        ("allocator.resident", allocator.resident),
    ];
    let ratios = [
        ("dataset.percentage", 100.0 * tiers.hot_bytes as f64 / allocated as f64),
        ("peak.percentage", 100.0 * allocated as f64 / peak as f64),
        ("fragmentation", resident as f64 / allocated as f64),
    ];
    out.map((counts.len() + ratios.len() + 1) as u64);
    for (name, count) in counts {
        out.bulk(name);
        out.integer(count);
    }
    for (name, ratio) in ratios {
        out.bulk(name);
        out.double(ratio);
    }
    out.bulk("fragmentation.bytes");
    out.integer(resident as i64 - allocated as i64);
    Ok(())
}

fn doctor(context: &mut Context<'_, '_>, _: Args<'_>, out: &mut Output) -> Outcome {
    let limit = context.server.settings().maxmemory as usize;
    let resident = context.server.resident_size.bytes();
    let clients = client_bytes(context);
    let hot_max = context.txn.stats().hot_bytes_max;
    let findings = [
        (
            resident > limit,
            "The process is over maxmemory. A huge request, transaction or script can do that.\n",
        ),
        (
            hot_max < limit / 10,
            "Less than a tenth of maxmemory is left for hot rows, so reads go to disk. Raise it.\n",
        ),
        (
            clients > limit / 4,
            "Clients hold over a quarter of maxmemory. See tot-mem in CLIENT LIST.\n",
        ),
    ];
    let found: String =
        findings.iter().filter(|(is_so, _)| *is_so).map(|(_, text)| *text).collect();
    let verdict = if found.is_empty() { "Nothing is wrong.\n" } else { &found };
    let [resident, limit, hot_max] = [resident, limit, hot_max].map(memory::for_people);
    out.verbatim(format!(
        "{resident} of {limit} is in use; hot rows may take {hot_max}.\n{verdict}"
    ));
    Ok(())
}

fn purge(_: &mut Context<'_, '_>, _: Args<'_>, out: &mut Output) -> Outcome {
    memory::return_free_pages();
    out.ok();
    Ok(())
}

fn malloc_stats(_: &mut Context<'_, '_>, _: Args<'_>, out: &mut Output) -> Outcome {
    let mut report = Vec::new();
    tikv_jemalloc_ctl::stats_print::stats_print(&mut report, Default::default())
        .map_err(|error| format!("ERR {error}"))?;
    out.verbatim(report);
    Ok(())
}
