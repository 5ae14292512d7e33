//! The sections about the process.

use std::path::Path;
use std::time::SystemTime;

use super::Report;
use crate::state::command::Context;
use crate::state::server::Server;
use crate::sys::memory::AllocatorFigures;
use crate::sys::process::cpu_time;
use crate::{REDIS_VERSION, VERSION};

/// Replaces the control characters in a path, since a line break would start a new field.
fn one_line(path: Option<&Path>) -> String {
    path.map(Path::to_string_lossy).unwrap_or_default().replace(char::is_control, "?")
}

pub fn server(server: &Server, report: &mut Report) {
    let uptime = server.started_at.elapsed().as_secs();
    let system = rustix::system::uname();
    let system = [system.sysname(), system.release(), system.machine()];
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    report.field("redis_version", REDIS_VERSION);
    report.field("thermocline_version", VERSION);
    report.field("redis_mode", server.settings().mode());
    report.field("os", system.map(|word| word.to_string_lossy()).join(" "));
    report.field("arch_bits", usize::BITS);
    report.field("multiplexing_api", "epoll");
    report.field("process_id", std::process::id());
    report.field("run_id", &server.stats.run_id);
    report.field("tcp_port", server.port);
    report.field("server_time_usec", now.as_micros());
    report.field("uptime_in_seconds", uptime);
    report.field("uptime_in_days", uptime / 86_400);
    report.field("executable", one_line(std::env::current_exe().ok().as_deref()));
    report.field("config_file", one_line(server.settings().file.as_deref()));
}

pub fn memory(Context { server, txn, .. }: &mut Context<'_, '_>, report: &mut Report) {
    let (allocated, peak) = server.stats.traffic.allocated();
    let allocator = AllocatorFigures::read();
    let resident = server.resident_size.bytes();
    let machine = rustix::system::sysinfo();
    report.size("used_memory", allocated);
    report.size("used_memory_rss", resident);
    report.size("used_memory_peak", peak);
    let share = 100.0 * allocated as f64 / peak as f64;
    report.field("used_memory_peak_perc", format_args!("{share:.2}%"));
    let dataset = txn.stats().hot_bytes;
    report.field("used_memory_overhead", allocated.saturating_sub(dataset));
    report.field("used_memory_startup", server.stats.allocated_at_start);
    report.field("used_memory_dataset", dataset);
    report.field("allocator_allocated", allocated);
    report.field("allocator_active", allocator.active);
    report.field("allocator_resident", allocator.resident);
    report.size("total_system_memory", machine.totalram as usize * machine.mem_unit as usize);
    let scripting = server.scripting.figures();
    report.size("used_memory_lua", scripting.script_heap_bytes);
    report.field("used_memory_vm_eval", scripting.script_heap_bytes);
    report.field("used_memory_vm_functions", scripting.function_heap_bytes);
    report.field("number_of_cached_scripts", scripting.scripts);
    report.field("number_of_functions", scripting.functions);
    report.field("number_of_libraries", scripting.libraries);
    report.field("mem_clients_normal", crate::state::limits::client_memory::held());
    report.size("maxmemory", server.settings().maxmemory as usize);
    report.field(
        "maxmemory_policy",
        crate::settings::policy_name(server.settings().maxmemory_policy),
    );
    for (name, outer, inner) in [
        ("allocator_frag", allocator.active, allocated),
        ("allocator_rss", allocator.resident, allocator.active),
        ("rss_overhead", resident, allocator.resident),
        ("mem_fragmentation", resident, allocated),
    ] {
        report.decimal(&format!("{name}_ratio"), outer as f64 / inner as f64);
        report.field(format_args!("{name}_bytes"), outer as i64 - inner as i64);
    }
    let version = tikv_jemalloc_ctl::version::read().unwrap_or_default();
    let version = version.split(['-', '\0']).next().unwrap_or_default();
    report.field("mem_allocator", format_args!("jemalloc-{version}"));
}

pub fn cpu(report: &mut Report) {
    let used = cpu_time();
    for (name, time) in [("used_cpu_sys", used.system), ("used_cpu_user", used.user)] {
        report.field(name, format_args!("{}.{:06}", time.as_secs(), time.subsec_micros()));
    }
}
