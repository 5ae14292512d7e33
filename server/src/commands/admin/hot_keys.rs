//! `HOTKEYS`, which finds the keys that take the most time or traffic.

use std::time::Duration;

use thermocline_proto::number::parse_i64;
use thermocline_proto::slot::{SLOT_COUNT, SlotSet};
use thermocline_storage::slots;

use crate::commands::help::help;
use crate::commands::prelude::*;
use crate::state::stats::{Cost, TopKeys, Tracking, TrackingOptions};

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::control("hotkeys|start", -2, start).flags(Flags::ADMIN).fans_out("special", "")
        .doc("METRICS count [CPU] [NET] [COUNT k] [DURATION seconds] [SAMPLE ratio] [SLOTS count slot [slot ...]]", "Starts to charge the time and bytes of commands to their keys.", ""),
    Command::control("hotkeys|stop", 2, stop).flags(Flags::ADMIN).fans_out("special", "")
        .doc("", "Stops charging keys, and keeps the results.", ""),
    Command::control("hotkeys|get", 2, get).flags(Flags::ADMIN).varies().fans_out("special", "special")
        .doc("", "Returns the keys that were charged the most.", ""),
    Command::control("hotkeys|reset", 2, reset).flags(Flags::ADMIN).fans_out("special", "")
        .doc("", "Forgets the results.", ""),
    Command::control("hotkeys|help", 2, help).uncategorized().always_served()
        .doc("", "Lists the subcommands.", ""),
];

const DEFAULT_COUNT: usize = 10;

fn is_active(context: &Context<'_, '_>) -> bool {
    context.server.stats.key_traffic.tracking().as_ref().is_some_and(Tracking::is_active)
}

fn replace(context: &mut Context<'_, '_>, new: Option<Tracking>) {
    let old = std::mem::replace(&mut *context.server.stats.key_traffic.tracking(), new);
    context.on_rollback(|context| *context.server.stats.key_traffic.tracking() = old);
}

/// An integer from 1 to `max`, or else the error `message`.
fn up_to(args: &mut Args<'_>, max: i64, message: &'static str) -> Outcome<u64> {
    let number = parse_i64(args.bytes()?).filter(|number| (1..=max).contains(number));
    Ok(number.ok_or(message)? as u64)
}

fn start(context: &mut Context<'_, '_>, args: Args<'_>, out: &mut Output) -> Outcome {
    if is_active(context) {
        return Err("ERR hotkey tracking session already in progress".into());
    }
    let options = options(args, slots::served(context.txn).as_ref())?;
    replace(context, Some(Tracking::start(options)));
    out.ok();
    Ok(())
}

/// `served` is given on a node of a cluster.
fn options(mut args: Args<'_>, served: Option<&SlotSet>) -> Outcome<TrackingOptions> {
    if args.len() < 2 || !args.eat("METRICS") {
        return Err("ERR METRICS parameter is required".into());
    }
    let count = up_to(&mut args, 2, "ERR METRICS count must be > 0 and <= 2")?;
    let metrics = (args.split(count as usize))
        .ok_or("ERR METRICS count does not match number of metric types provided")?;
    let is_named = |metric: &str| match metrics
        .clone()
        .filter(|word| *Keyword::of(word) == *metric.as_bytes())
        .count()
    {
        2 => Err(format!("ERR METRICS {metric} defined more than once!")),
        times => Ok(times == 1),
    };
    let mut options = TrackingOptions {
        by_time: is_named("CPU")?,
        by_bytes: is_named("NET")?,
        count: DEFAULT_COUNT,
        duration: None,
        sample_ratio: 1,
        slots: None,
    };
    if !options.by_time && !options.by_bytes {
        return Err("ERR METRICS no valid metrics passed. Supported: CPU|NET".into());
    }
    while let Some(option) = args.keyword() {
        match &*option {
            b"COUNT" => {
                options.count =
                    up_to(&mut args, 64, "ERR COUNT must be between 1 and 64")? as usize;
            }
            b"DURATION" => {
                let message = "ERR DURATION must be between 1 and 1000000";
                options.duration = Some(Duration::from_secs(up_to(&mut args, 1_000_000, message)?));
            }
            b"SAMPLE" => {
                let message = "ERR SAMPLE ratio must be positive";
                options.sample_ratio = up_to(&mut args, i32::MAX.into(), message)? as u32;
            }
            b"SLOTS" if !args.is_empty() => {
                let served =
                    served.ok_or("ERR SLOTS parameter cannot be used in non-cluster mode")?;
                if options.slots.is_some() {
                    return Err("ERR SLOTS parameter already specified".into());
                }
                options.slots = Some(selected_slots(&mut args, served)?);
            }
            _ => return Err(Error::SYNTAX),
        }
    }
    Ok(options)
}

fn selected_slots(args: &mut Args<'_>, served: &SlotSet) -> Outcome<SlotSet> {
    let count = up_to(args, SLOT_COUNT.into(), "ERR SLOTS count must be between 1 and 16384")?;
    let mut selected = SlotSet::default();
    for word in args.split(count as usize).ok_or("ERR not enough slot numbers provided")? {
        let slot = parse_i64(word).filter(|slot| (0..SLOT_COUNT.into()).contains(slot));
        let slot = slot.ok_or("ERR Invalid or out of range slot")? as u16;
        if !served.contains(slot) {
            return Err(format!("ERR slot {slot} not handled by this node").into());
        } else if selected.contains(slot) {
            return Err("ERR duplicate slot number".into());
        }
        selected.insert(slot);
    }
    Ok(selected)
}

fn stop(context: &mut Context<'_, '_>, _: Args<'_>, out: &mut Output) -> Outcome {
    let server = context.server;
    let mut tracking = server.stats.key_traffic.tracking();
    let Some(active) = tracking.as_mut().filter(|it| it.is_active()) else {
        out.null();
        return Ok(());
    };
    active.stop();
    context.on_rollback(|context| {
        if let Some(tracking) = &mut *context.server.stats.key_traffic.tracking() {
            tracking.end = None;
        }
    });
    out.ok();
    Ok(())
}

fn reset(context: &mut Context<'_, '_>, _: Args<'_>, out: &mut Output) -> Outcome {
    if is_active(context) {
        return Err("ERR hotkey tracking session in progress, stop tracking first".into());
    }
    replace(context, None);
    out.ok();
    Ok(())
}

fn get(context: &mut Context<'_, '_>, _: Args<'_>, out: &mut Output) -> Outcome {
    let served = slots::served(context.txn).unwrap_or_else(SlotSet::all);
    let tracking = context.server.stats.key_traffic.tracking();
    let Some(tracking) = &*tracking else {
        out.null();
        return Ok(());
    };
    let TrackingOptions { by_time, by_bytes, count, sample_ratio, .. } = tracking.options;
    let (duration, cpu) = tracking.spent();
    let selected = tracking.options.slots.as_ref();
    let sampled = selected.filter(|_| sample_ratio > 1).map(|_| tracking.sampled_commands);
    let of_slots = selected.map(|_| tracking.selected_commands);
    let micros = |cost: Cost| cost.nanos.div_ceil(1000);
    let figures = [
        ("sampled-commands-selected-slots-us", sampled.map(micros)),
        ("all-commands-selected-slots-us", of_slots.map(micros)),
        ("all-commands-all-slots-us", Some(micros(tracking.all_commands))),
        ("net-bytes-sampled-commands-selected-slots", sampled.map(|it| it.bytes)),
        ("net-bytes-all-commands-selected-slots", of_slots.map(|it| it.bytes)),
        ("net-bytes-all-commands-all-slots", Some(tracking.all_commands.bytes)),
        ("collection-start-time-unix-ms", Some(tracking.started_at)),
        ("collection-duration-ms", Some(duration.as_millis() as u64)),
        ("total-cpu-time-user-ms", by_time.then_some(cpu.user.as_millis() as u64)),
        ("total-cpu-time-sys-ms", by_time.then_some(cpu.system.as_millis() as u64)),
        ("total-net-bytes", by_bytes.then_some(tracking.sampled_commands.bytes)),
    ];
    let figures = Vec::from_iter(figures.into_iter().filter_map(|(name, it)| Some((name, it?))));
    let mut lists: Vec<(&str, &TopKeys, u64)> = Vec::new();
    if by_time {
        lists.push(("by-cpu-time-us", &tracking.by_time, 1000));
    }
    if by_bytes {
        lists.push(("by-net-bytes", &tracking.by_bytes, 1));
    }

    // A proxy for a cluster would give one map for each node.
    out.array(1);
    out.map((3 + figures.len() + lists.len()) as u64);
    out.bulk("tracking-active");
    out.flag(tracking.is_active());
    out.bulk("sample-ratio");
    out.integer(sample_ratio);
    out.bulk("selected-slots");
    let ranges = Vec::from_iter(selected.unwrap_or(&served).ranges());
    out.array(ranges.len() as u64);
    for range in ranges {
        let is_single = range.start() == range.end();
        out.array(if is_single { 1 } else { 2 });
        out.integer(*range.start());
        if !is_single {
            out.integer(*range.end());
        }
    }
    for (name, figure) in figures {
        out.bulk(name);
        out.integer(figure);
    }
    for (name, keys, unit) in lists {
        let highest = keys.highest(count);
        out.bulk(name);
        out.array(2 * highest.len() as u64);
        for (key, sum) in highest {
            out.bulk(key);
            out.integer(sum.div_ceil(unit));
        }
    }
    Ok(())
}
