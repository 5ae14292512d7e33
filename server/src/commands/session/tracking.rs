//! The commands of client-side caching.

use crate::commands::prelude::*;
use crate::state::events::tracking::{Mode, Tracker};

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::control("client|tracking", -3, tracking).no_script().always_served()
        .doc("<ON | OFF> [REDIRECT client-id] [PREFIX prefix [PREFIX prefix ...]] [BCAST] [OPTIN] [OPTOUT] [NOLOOP]", "Asks to be told when cached keys change.", ""),
    Command::control("client|caching", 3, caching).no_script().always_served()
        .doc("<YES | NO>", "Has the next command's keys tracked under OPTIN, or not under OPTOUT.", ""),
    Command::control("client|getredir", 2, getredir).no_script().always_served()
        .doc("", "Returns the id of the client that gets the invalidations.", ""),
    Command::control("client|trackinginfo", 2, trackinginfo).no_script().always_served()
        .doc("", "Describes the connection's tracking.", ""),
];

/// The most prefixes of one client. Each is kept in memory, and compared with all the others.
const PREFIXES_MAX: usize = 4096;
const PREFIX_BYTES_MAX: usize = 1 << 20;

#[derive(Default)]
struct Options<'a> {
    redirect: Option<u64>,
    prefixes: Vec<&'a [u8]>,
    broadcasts: bool,
    opts_in: bool,
    opts_out: bool,
    skips_own: bool,
}

impl<'a> Options<'a> {
    fn parse(context: &Context<'_, '_>, mut args: Args<'a>) -> Outcome<Self> {
        let mut options = Self::default();
        while let Some(keyword) = args.keyword() {
            match &*keyword {
                b"REDIRECT" if options.redirect.is_some() && !args.is_empty() => {
                    return Err("ERR A client can only redirect to a single other client".into());
                }
                b"REDIRECT" => {
                    let id = u64::try_from(args.integer()?).ok();
                    let id = id.filter(|id| context.server.mailbox(*id).is_some());
                    let unknown = "ERR The client ID you want redirect to does not exist";
                    options.redirect = Some(id.ok_or(unknown)?);
                }
                b"PREFIX" => options.prefixes.push(args.bytes()?),
                b"BCAST" => options.broadcasts = true,
                b"OPTIN" => options.opts_in = true,
                b"OPTOUT" => options.opts_out = true,
                b"NOLOOP" => options.skips_own = true,
                _ => return Err(Error::SYNTAX),
            }
        }
        Ok(options)
    }

    fn mode(&self, old: Option<Mode>) -> Outcome<Mode> {
        let cannot_switch = |what: &str| {
            let advice = "disabling tracking for this client, and then re-enabling it with a \
                          different mode.";
            Err(format!("ERR You can't switch {what} before {advice}").into())
        };
        if !self.broadcasts && !self.prefixes.is_empty() {
            return Err("ERR PREFIX option requires BCAST mode to be enabled".into());
        }
        if old.is_some_and(|old| (old == Mode::Broadcast) != self.broadcasts) {
            return cannot_switch("BCAST mode on/off");
        }
        match (self.broadcasts, self.opts_in, self.opts_out, old) {
            (true, false, false, _) => Ok(Mode::Broadcast),
            (true, ..) => Err("ERR OPTIN and OPTOUT are not compatible with BCAST".into()),
            (_, true, true, _) => {
                Err("ERR You can't specify both OPTIN mode and OPTOUT mode".into())
            }
            (_, true, _, Some(Mode::OptOut)) | (_, _, true, Some(Mode::OptIn)) => {
                cannot_switch("OPTIN/OPTOUT mode")
            }
            (_, true, ..) => Ok(Mode::OptIn),
            (_, _, true, _) => Ok(Mode::OptOut),
            _ => Ok(Mode::Default),
        }
    }

    /// Builds the tracker. Of an `old` one, only the prefixes are kept.
    fn into_tracker(self, old: Option<&Tracker>) -> Outcome<Tracker> {
        let mode = self.mode(old.map(|old| old.mode))?;
        let mut prefixes = old.map(|old| old.prefixes.clone()).unwrap_or_default();
        check_prefixes(&prefixes.iter().map(|it| &**it).collect::<Vec<_>>(), &self.prefixes)?;
        if self.broadcasts && self.prefixes.is_empty() {
            prefixes.insert(Box::default());
        }
        prefixes.extend(self.prefixes.into_iter().map(Box::from));
        let Self { skips_own, redirect, .. } = self;
        Ok(Tracker { mode, skips_own, redirect, is_redirect_broken: false, prefixes })
    }
}

fn check_prefixes(old: &[&[u8]], new: &[&[u8]]) -> Outcome {
    let bytes: usize = old.iter().chain(new).map(|prefix| prefix.len()).sum();
    if old.len() + new.len() > PREFIXES_MAX || bytes > PREFIX_BYTES_MAX {
        let limits = format!("{PREFIXES_MAX} prefixes, of {PREFIX_BYTES_MAX} bytes in all");
        return Err(format!("ERR a client can track at most {limits}").into());
    }
    for (index, prefix) in new.iter().enumerate() {
        for (others, which) in [(old, "an existing"), (&new[index + 1..], "another provided")] {
            let overlaps = |other: &&&[u8]| other.starts_with(prefix) || prefix.starts_with(other);
            if let Some(other) = others.iter().find(overlaps) {
                let between = format!("' overlaps with {which} prefix '");
                let after = "'. Prefixes for a single client must not overlap.";
                return Err(Error::quoting_both(["ERR Prefix '", &between, after], prefix, other));
            }
        }
    }
    Ok(())
}

fn tracking(context: &mut Context<'_, '_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let switch = args.keyword();
    let options = Options::parse(context, args)?;
    let old = context.server.tracking.tracker(context.client.id());
    let caching = context.client.caching;
    let new = match switch.as_deref() {
        Some(b"ON") => Some(options.into_tracker(old.as_ref())?),
        Some(b"OFF") => None,
        _ => return Err(Error::SYNTAX),
    };
    context.server.tracking.set(context.client, new);
    context.on_rollback(move |Context { server, client, .. }| {
        server.tracking.set(client, old);
        client.caching = caching;
    });
    out.ok();
    Ok(())
}

fn caching(context: &mut Context<'_, '_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let old = context.client.caching;
    let mode = old.mode.ok_or(
        "ERR CLIENT CACHING can be called only when the client is in tracking mode with OPTIN or \
         OPTOUT mode enabled",
    )?;
    let (answer, needed, name) = match args.keyword().as_deref() {
        Some(b"YES") => ("YES", Mode::OptIn, "OPTIN"),
        Some(b"NO") => ("NO", Mode::OptOut, "OPTOUT"),
        _ => return Err(Error::SYNTAX),
    };
    if mode != needed {
        let condition = format!("when tracking is enabled in {name} mode.");
        return Err(format!("ERR CLIENT CACHING {answer} is only valid {condition}").into());
    }
    context.client.caching.is_excepted = true;
    context.on_rollback(move |context| context.client.caching = old);
    out.ok();
    Ok(())
}

fn getredir(context: &mut Context<'_, '_>, _: Args<'_>, out: &mut Output) -> Outcome {
    out.integer(Tracker::redirect_of(
        context.server.tracking.tracker(context.client.id()).as_ref(),
    ));
    Ok(())
}

fn trackinginfo(context: &mut Context<'_, '_>, _: Args<'_>, out: &mut Output) -> Outcome {
    let tracker = context.server.tracking.tracker(context.client.id());
    let tracker = tracker.as_ref();
    let caching = context.client.caching;
    let mut flags = match (caching.mode, caching.is_excepted) {
        (None, _) => vec!["off"],
        (Some(Mode::Default), _) => vec!["on"],
        (Some(Mode::Broadcast), _) => vec!["on", "bcast"],
        (Some(Mode::OptIn), false) => vec!["on", "optin"],
        (Some(Mode::OptIn), true) => vec!["on", "optin", "caching-yes"],
        (Some(Mode::OptOut), false) => vec!["on", "optout"],
        (Some(Mode::OptOut), true) => vec!["on", "optout", "caching-no"],
    };
    flags.extend(tracker.is_some_and(|it| it.skips_own).then_some("noloop"));
    flags.extend(tracker.is_some_and(|it| it.is_redirect_broken).then_some("broken_redirect"));
    out.map(3);
    out.bulk("flags");
    out.aggregate(Aggregate::Set, flags.len() as u64);
    for flag in flags {
        out.bulk(flag);
    }
    out.bulk("redirect");
    out.integer(Tracker::redirect_of(tracker));
    out.bulk("prefixes");
    out.array(tracker.map_or(0, |it| it.prefixes.len() as u64));
    for prefix in tracker.iter().flat_map(|it| &it.prefixes) {
        out.bulk(prefix);
    }
    Ok(())
}
