//! `LATENCY`: spikes by their cause, and how long each command takes.

use std::collections::BTreeMap;

use thermocline_storage::clock;

use crate::commands::help::help;
use crate::commands::prelude::*;
use crate::state::stats::{Calls, History};

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::control("latency|latest", 2, latest).flags(Flags::ADMIN).always_served()
        .varies().fans_out("all_nodes", "special")
        .doc("", "Returns the latest and the worst spike of each event.", ""),
    Command::control("latency|history", 3, history).flags(Flags::ADMIN).always_served()
        .varies().fans_out("all_nodes", "special")
        .doc("event", "Returns the times and milliseconds of an event's spikes.", ""),
    Command::control("latency|graph", 3, graph).flags(Flags::ADMIN).always_served().varies().fans_out("all_nodes", "special")
        .doc("event", "Draws an event's spikes.", ""),
    Command::control("latency|doctor", 2, doctor).flags(Flags::ADMIN).always_served()
        .varies().fans_out("all_nodes", "special")
        .doc("", "Explains the spikes.", ""),
    Command::control("latency|reset", -2, reset).flags(Flags::ADMIN).always_served().fans_out("all_nodes", "agg_sum")
        .doc("[event [event ...]]", "Forgets the spikes of some events, or of all.", ""),
    Command::control("latency|histogram", -2, histogram).flags(Flags::ADMIN).always_served()
        .varies().fans_out("all_nodes", "special")
        .doc("[command [command ...]]", "Counts the calls of commands that took at most 1, 2, 4... microseconds.", ""),
    Command::control("latency|help", 2, help).uncategorized().always_served()
        .doc("", "Lists the subcommands.", ""),
];

const BAR_LEN_MAX: u64 = 50;

fn histories(context: &Context<'_, '_>) -> BTreeMap<&'static str, History> {
    context.server.stats.events.histories.lock().clone()
}

fn history_of(context: &Context<'_, '_>, event: &[u8]) -> Option<History> {
    histories(context).remove(str::from_utf8(event).ok()?)
}

fn latest(context: &mut Context<'_, '_>, _: Args<'_>, out: &mut Output) -> Outcome {
    let histories = histories(context);
    out.array(histories.len() as u64);
    for (event, History { spikes, millis_max }) in histories {
        let last = spikes[spikes.len() - 1];
        out.array(4);
        out.bulk(event);
        for it in [last.unix_seconds, last.millis, millis_max] {
            out.integer(it);
        }
    }
    Ok(())
}

fn history(context: &mut Context<'_, '_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let spikes = history_of(context, args.bytes()?).unwrap_or_default().spikes;
    out.array(spikes.len() as u64);
    for spike in spikes {
        out.array(2);
        out.integer(spike.unix_seconds);
        out.integer(spike.millis);
    }
    Ok(())
}

fn graph(context: &mut Context<'_, '_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let event = args.bytes()?;
    let History { spikes, millis_max } = history_of(context, event)
        .ok_or_else(|| Error::quoting("ERR No samples available for event '", event, "'"))?;
    let (low, high) = (spikes.iter())
        .fold((u64::MAX, 1), |(low, high), spike| (spike.millis.min(low), spike.millis.max(high)));
    let event = event.escape_ascii();
    let mut text =
        format!("{event} - high {high} ms, low {low} ms (all time high {millis_max} ms)\n");
    for spike in spikes {
        let age = (clock() / 1000).saturating_sub(spike.unix_seconds);
        let bar = "#".repeat((spike.millis * BAR_LEN_MAX).div_ceil(high) as usize);
        text += &format!("{age:>7} s ago {:>6} ms {bar}\n", spike.millis);
    }
    out.verbatim(text);
    Ok(())
}

fn doctor(context: &mut Context<'_, '_>, _: Args<'_>, out: &mut Output) -> Outcome {
    let mut text = String::new();
    for (event, History { spikes, millis_max }) in histories(context) {
        let count = spikes.len() as u64;
        let mean = spikes.iter().map(|spike| spike.millis).sum::<u64>() / count;
        let cause = match event {
            "cold-read" => {
                "Commands waited for rows on disk. More maxmemory keeps more of them hot."
            }
            "journal-wait" => {
                "Replies waited for the journal. See appendfsync, and the disk's load."
            }
            _ => "Commands took long, their waits for the disk included. SLOWLOG GET names them.",
        };
        text +=
            &format!("{event}: {count} spikes, mean {mean} ms, worst {millis_max} ms. {cause}\n");
    }
    out.verbatim(match context.server.settings().latency_monitor_threshold {
        _ if !text.is_empty() => text,
        0 => "Spikes are not recorded. Set latency-monitor-threshold, in milliseconds.\n".into(),
        threshold => format!("Nothing has taken {threshold} ms or more.\n"),
    });
    Ok(())
}

fn reset(context: &mut Context<'_, '_>, args: Args<'_>, out: &mut Output) -> Outcome {
    let is_named = |event: &str| args.is_empty() || args.clone().any(|it| it == event.as_bytes());
    let histories = &context.server.stats.events.histories;
    let old: Vec<_> = histories.lock().extract_if(.., |event, _| is_named(event)).collect();
    out.integer(old.len());
    context.on_rollback(|context| context.server.stats.events.histories.lock().extend(old));
    Ok(())
}

fn histogram(context: &mut Context<'_, '_>, args: Args<'_>, out: &mut Output) -> Outcome {
    let is_named = |command: &Command| {
        let names = [command.name, command.container()].map(str::as_bytes);
        let is_its_name =
            |wanted: &[u8]| names.iter().any(|name| name.eq_ignore_ascii_case(wanted));
        args.is_empty() || args.clone().any(is_its_name)
    };
    let is_tracking = context.server.settings().latency_tracking;
    let ledger = context.ledger();
    let is_shown =
        |command, calls: &Calls| is_tracking && !calls.durations.is_empty() && is_named(command);
    let shown: Vec<_> = ledger.commands().filter(|(name, calls)| is_shown(name, calls)).collect();
    out.map(shown.len() as u64);
    for (command, Calls { durations, .. }) in shown {
        let mut cumulative = BTreeMap::new();
        let mut total = 0;
        for step in durations.iter_recorded() {
            total += step.count_at_value();
            cumulative.insert(step.value_iterated_to().div_ceil(1000).next_power_of_two(), total);
        }
        out.bulk(command.name);
        out.map(2);
        out.bulk("calls");
        out.integer(total);
        out.bulk("histogram_usec");
        out.map(cumulative.len() as u64);
        for (micros, calls) in cumulative {
            out.integer(micros);
            out.integer(calls);
        }
    }
    Ok(())
}
