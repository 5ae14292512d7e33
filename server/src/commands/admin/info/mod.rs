//! `INFO`. A field has Redis's name wherever it has Redis's meaning. A figure that this server does
//! not have is left out.

mod activity;
mod process;
mod replication;
mod storage;

use std::fmt::{Display, Write};

use crate::commands::modules::{MODULES, Module, VERSION};
use crate::commands::prelude::*;
use crate::state::clients::Client;
use crate::state::server::Server;
use crate::sys::memory;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::control("info", -1, info).in_categories(Categories::DANGEROUS).always_served()
        .recovery_handler(without_store).varies().fans_out("all_shards", "special")
        .doc("[section [section ...]]", "Returns the server's figures.", ""),
    Command::control("config|resetstat", 2, activity::reset).flags(Flags::ADMIN).always_served()
        .fans_out("all_nodes", "all_succeeded")
        .doc("", "Sets the totals of INFO to zero.", ""),
];

type Section = fn(&mut Context<'_, '_>, &mut Report);

/// The title and writer of each section, and whether `INFO` without arguments includes it.
const SECTIONS: &[(&str, Section, bool)] = &[
    ("Server", |context, report| process::server(context.server, report), true),
    ("Clients", |context, report| activity::clients(context.server, report), true),
    ("Memory", process::memory, true),
    ("Persistence", storage::persistence, true),
    ("Stats", activity::stats, true),
    ("Replication", replication::section, true),
    ("CPU", |_, report| process::cpu(report), true),
    ("Hotkeys", |context, report| hot_keys(context.server, report), true),
    ("Modules", |_, report| modules(report), true),
    ("Commandstats", activity::commands, false),
    ("Errorstats", activity::errors, true),
    ("Latencystats", activity::latencies, false),
    ("Cluster", |context, report| cluster(context.server, report), true),
    ("Tiers", storage::tiers, true),
    ("Keyspace", storage::keyspace, true),
];

type StorelessSection = fn(&Server, &mut Report);

/// The sections that can be written during recovery, when there is no store.
const STORELESS_SECTIONS: &[(&str, StorelessSection)] = &[
    ("Server", process::server),
    ("Clients", activity::clients),
    ("Persistence", storage::loading),
    ("CPU", |_, report| process::cpu(report)),
];

fn hot_keys(server: &Server, report: &mut Report) {
    if let Some(tracking) = &*server.stats.key_traffic.tracking() {
        report.field("hotkeys-tracking-active", u8::from(tracking.is_active()));
    }
}

fn cluster(server: &Server, report: &mut Report) {
    report.field("cluster_enabled", u8::from(server.settings().cluster_enabled));
}

fn modules(report: &mut Report) {
    const REST: &str = "api=1,filters=0,usedby=[],using=[],options=[]";
    for Module { name, .. } in MODULES {
        report.field("module", format_args!("name={name},ver={VERSION},{REST}"));
    }
}

#[derive(Default)]
struct Report(String);

impl Report {
    fn begin_section(&mut self, title: &str) {
        let gap = if self.0.is_empty() { "" } else { "\r\n" };
        self.0.extend([gap, "# ", title, "\r\n"]);
    }

    fn field(&mut self, name: impl Display, value: impl Display) {
        // Writing to a string cannot fail.
        let _ = write!(self.0, "{name}:{value}\r\n");
    }

    /// Writes a number of bytes, and the same size as a `_human` field.
    fn size(&mut self, name: &str, bytes: usize) {
        self.field(name, bytes);
        self.field(format_args!("{name}_human"), memory::for_people(bytes));
    }

    fn decimal(&mut self, name: &str, value: f64) {
        self.field(name, format_args!("{value:.2}"));
    }
}

fn is_asked_for(args: &Args<'_>, title: &str, is_default: bool) -> bool {
    let is_named = |name: &str| args.clone().any(|arg| arg.eq_ignore_ascii_case(name.as_bytes()));
    let wants_default = args.is_empty() || is_named("default");
    is_named("all") || is_named("everything") || (wants_default && is_default) || is_named(title)
}

fn info(context: &mut Context<'_, '_>, args: Args<'_>, out: &mut Output) -> Outcome {
    out.verbatim(sections(context, |title, is_default| is_asked_for(&args, title, is_default)));
    Ok(())
}

fn without_store(server: &Server, _: &mut Client, args: Args<'_>, out: &mut Output) -> Outcome {
    let mut report = Report::default();
    for (title, section) in STORELESS_SECTIONS {
        if is_asked_for(&args, title, true) {
            report.begin_section(title);
            section(server, &mut report);
        }
    }
    out.verbatim(report.0);
    Ok(())
}

fn sections(context: &mut Context<'_, '_>, is_wanted: impl Fn(&str, bool) -> bool) -> String {
    let mut report = Report::default();
    for (title, section, is_default) in SECTIONS {
        if is_wanted(title, *is_default) {
            report.begin_section(title);
            section(context, &mut report);
        }
    }
    report.0
}
