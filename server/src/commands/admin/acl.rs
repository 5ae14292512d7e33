//! `ACL`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use ring::rand::{SecureRandom, SystemRandom};
use thermocline_proto::request::{OwnedRequest, Request};

use crate::commands::help::help;
use crate::commands::prelude::*;
use crate::state::acl::{self, DEFAULT, Mistake, Selector, User};
use crate::state::command::{self, Categories};

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::control("acl|setuser", -3, setuser).flags(Flags::ADMIN).secrets(all_arguments).always_served()
        .fans_out("all_nodes", "all_succeeded")
        .doc("username [rule [rule ...]]", "Creates or changes a user, by all the rules or none.", ""),
    Command::control("acl|getuser", 3, getuser).flags(Flags::ADMIN).secrets(all_arguments).always_served()
        .doc("username", "Describes a user.", ""),
    Command::control("acl|deluser", -3, deluser).flags(Flags::ADMIN).secrets(all_arguments).always_served()
        .fans_out("all_nodes", "all_succeeded")
        .doc("username [username ...]", "Deletes users, and disconnects their clients.", ""),
    Command::control("acl|list", 2, list).flags(Flags::ADMIN).always_served()
        .doc("", "Lists the users, with their rules.", ""),
    Command::control("acl|users", 2, users).flags(Flags::ADMIN).always_served()
        .doc("", "Lists the users' names.", ""),
    Command::control("acl|whoami", 2, whoami).no_script().uncategorized().always_served()
        .doc("", "Returns the name of the connection's user.", ""),
    Command::control("acl|cat", -2, cat).no_script().uncategorized().always_served()
        .doc("[category]", "Lists the categories, or the commands in one.", ""),
    Command::control("acl|dryrun", -4, dryrun).flags(Flags::ADMIN).secrets(all_arguments).always_served()
        .doc("username command [arg [arg ...]]", "Tells whether a user may run a command.", ""),
    Command::control("acl|genpass", -2, genpass).no_script().uncategorized().always_served()
        .doc("[bits]", "Makes up a secure password.", ""),
    Command::control("acl|log", -2, log).flags(Flags::ADMIN).always_served()
        .doc("[count | RESET]", "Lists the latest denials and failed logins, or forgets them.", ""),
    Command::control("acl|load", 2, load).flags(Flags::ADMIN).always_served()
        .doc("", "Replaces the users with those in the ACL file, if all of that is valid.", ""),
    Command::control("acl|save", 2, save).flags(Flags::ADMIN).always_served().fans_out("all_nodes", "all_succeeded")
        .doc("", "Writes the users to the ACL file.", ""),
    Command::control("acl|help", 2, help).uncategorized().always_served()
        .doc("", "Describes the subcommands.", ""),
];

/// Marks every word after the subcommand as a secret, since each may be a user's name or password.
fn all_arguments(_: Request<'_>, index: usize) -> bool {
    index >= 2
}

const GENPASS_BITS_MAX: i64 = 4096;

fn bulks(items: &[impl AsRef<[u8]>], out: &mut Output) {
    out.array(items.len() as u64);
    for item in items {
        out.bulk(item);
    }
}

fn at_most_one<'a>(mut args: Args<'a>) -> Outcome<Option<&'a [u8]>> {
    if args.len() > 1 { Err(args.bad_subcommand()) } else { Ok(args.next()) }
}

fn setuser(context: &mut Context<'_, '_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let name = args.bytes()?;
    acl::check_name(name).map_err(|reason| format!("ERR {reason}"))?;
    let has_all_channels = context.server.settings().acl_pubsub_default_is_all;
    let old = context.server.acl.user(name);
    let user = old.map_or_else(|| User::new(has_all_channels), |old| User::clone(&old));
    let user = user.with_rules(&args.collect::<Vec<_>>(), has_all_channels).map_err(|bad| {
        let (before, after) = match bad.mistake {
            Mistake::OpenSelector => {
                ("ERR Unmatched parenthesis in acl selector starting at '", "'.".into())
            }
            mistake => ("ERR Error in ACL SETUSER modifier '", format!("': {mistake}")),
        };
        Error::quoting(before, &bad.shown, &after)
    })?;
    acl::change(context, [(name.to_vec(), Some(user))].into());
    out.ok();
    Ok(())
}

fn getuser(context: &mut Context<'_, '_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let Some(user) = context.server.acl.user(args.bytes()?) else {
        out.null();
        return Ok(());
    };
    out.map(6);
    out.bulk("flags");
    out.aggregate(Aggregate::Set, user.flags().len() as u64);
    for flag in user.flags() {
        out.bulk(flag);
    }
    out.bulk("passwords");
    bulks(&user.hashes(), out);
    describe(&user.root, out);
    out.bulk("selectors");
    out.array(user.selectors.len() as u64);
    for selector in &user.selectors {
        out.map(3);
        describe(selector, out);
    }
    Ok(())
}

fn describe(selector: &Selector, out: &mut Output) {
    for (name, rules) in [
        ("commands", selector.commands.rules()),
        ("keys", selector.key_rules()),
        ("channels", selector.channel_rules()),
    ] {
        out.bulk(name);
        out.bulk(rules.join(&b' '));
    }
}

fn deluser(context: &mut Context<'_, '_>, args: Args<'_>, out: &mut Output) -> Outcome {
    if args.clone().any(|name| name == DEFAULT) {
        return Err("ERR The 'default' user cannot be removed".into());
    }
    let known = args.filter(|name| context.server.acl.user(name).is_some());
    let deletions: BTreeMap<_, _> = known.map(|name| (name.to_vec(), None)).collect();
    out.integer(deletions.len());
    acl::change(context, deletions);
    Ok(())
}

fn list(context: &mut Context<'_, '_>, _: Args<'_>, out: &mut Output) -> Outcome {
    let accounts = context.server.acl.accounts();
    out.array(accounts.len() as u64);
    for account in accounts {
        out.bulk(account.user().line(&account.name));
    }
    Ok(())
}

fn users(context: &mut Context<'_, '_>, _: Args<'_>, out: &mut Output) -> Outcome {
    let accounts = context.server.acl.accounts();
    out.array(accounts.len() as u64);
    for account in accounts {
        out.bulk(&account.name);
    }
    Ok(())
}

fn whoami(context: &mut Context<'_, '_>, _: Args<'_>, out: &mut Output) -> Outcome {
    out.bulk(&context.client.account.name);
    Ok(())
}

fn cat(_: &mut Context<'_, '_>, args: Args<'_>, out: &mut Output) -> Outcome {
    match at_most_one(args)? {
        None => bulks(&Categories::all().names().collect::<Vec<_>>(), out),
        Some(name) => {
            let unknown =
                || Error::quoting("ERR Unknown category '", &name[..name.len().min(128)], "'");
            bulks(&acl::commands_in(Categories::named(name).ok_or_else(unknown)?), out);
        }
    }
    Ok(())
}

fn dryrun(context: &mut Context<'_, '_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let name = args.bytes()?;
    let user = context.server.acl.user(name);
    let user = user.ok_or_else(|| Error::quoting("ERR User '", name, "' not found"))?;
    let first = args.peek().unwrap_or_default();
    let request = args.collect::<OwnedRequest>();
    let command = command::resolve(request.as_request()).map_err(|error| match error {
        Error::Reply(text) if text.starts_with(b"ERR unknown") => {
            Error::quoting("ERR Command '", first, "' not found")
        }
        error => error,
    })?;
    match user.check(command, request.as_request()) {
        Ok(()) => out.ok(),
        Err(denial) => out.bulk(denial.describe(name)),
    }
    Ok(())
}

fn genpass(_: &mut Context<'_, '_>, args: Args<'_>, out: &mut Output) -> Outcome {
    let bits = at_most_one(args)?.map_or(Ok(256), command::integer)?;
    if !(1..=GENPASS_BITS_MAX).contains(&bits) {
        let rule = "must be the number of bits for the output password, a positive number up to";
        return Err(format!("ERR ACL GENPASS argument {rule} {GENPASS_BITS_MAX}").into());
    }
    let mut bytes = vec![0; (bits as usize).div_ceil(8)];
    SystemRandom::new()
        .fill(&mut bytes)
        .map_err(|_| "ERR the system has no source of randomness")?;
    out.bulk(&acl::hex(&bytes)[..(bits as usize).div_ceil(4)]);
    Ok(())
}

fn log(context: &mut Context<'_, '_>, args: Args<'_>, out: &mut Output) -> Outcome {
    let option = at_most_one(args)?;
    let mut log = context.server.acl.log.lock();
    if option.is_some_and(|option| option.eq_ignore_ascii_case(b"RESET")) {
        let old = std::mem::take(&mut log.entries);
        context.on_rollback(|context| context.server.acl.log.lock().entries = old);
        out.ok();
        return Ok(());
    }
    let count = option.map_or(Ok(10), command::integer)?.max(0);
    let entries = log.entries.iter().take(count as usize);
    out.array(entries.len() as u64);
    for entry in entries {
        out.map(10);
        out.bulk("count");
        out.integer(entry.count);
        let event = &entry.event;
        for (name, text) in [
            ("reason", event.reason.name().as_bytes()),
            ("context", event.context.as_bytes()),
            ("object", &event.object),
            ("username", &event.username),
        ] {
            out.bulk(name);
            out.bulk(text);
        }
        out.bulk("age-seconds");
        out.double(context.txn.now().saturating_sub(entry.updated_ms) as f64 / 1000.0);
        out.bulk("client-info");
        out.bulk(&entry.client_info);
        for (name, number) in [
            ("entry-id", entry.id),
            ("timestamp-created", entry.created_ms),
            ("timestamp-last-updated", entry.updated_ms),
        ] {
            out.bulk(name);
            out.integer(number);
        }
    }
    Ok(())
}

fn file(context: &Context<'_, '_>) -> Outcome<PathBuf> {
    let settings = context.server.settings();
    settings.locate(&settings.aclfile).ok_or(Error::fixed(
        "ERR This Redis instance is not configured to use an ACL file. You may want to specify \
         users via the ACL SETUSER command and then issue a CONFIG REWRITE (assuming you have a \
         Redis configuration file set) in order to store users in the Redis configuration.",
    ))
}

fn load(context: &mut Context<'_, '_>, _: Args<'_>, out: &mut Output) -> Outcome {
    file(context)?;
    let server = context.server;
    let settings = context.server.settings();
    let users = acl::file::configured_users(&settings).map_err(|error| {
        let outcome = "no change to the previously active ACL rules was performed";
        format!("ERR {error:#} WARNING: ACL errors detected, {outcome}")
    })?;
    let old = server.acl.accounts();
    let mut changes: BTreeMap<_, _> = old.iter().map(|it| (it.name.clone(), None)).collect();
    changes.extend(users.into_iter().map(|(name, user)| (name, Some(user))));
    acl::change(context, changes);
    acl::file::warn_if_open(&server.acl, &settings);
    out.ok();
    Ok(())
}

fn save(context: &mut Context<'_, '_>, _: Args<'_>, out: &mut Output) -> Outcome {
    acl::file::save(&context.server.acl, &file(context)?).map_err(|error| {
        tracing::warn!("ACL SAVE failed: {error:#}");
        "ERR There was an error trying to save the ACLs. Please check the server logs for more \
         information"
    })?;
    out.ok();
    Ok(())
}
