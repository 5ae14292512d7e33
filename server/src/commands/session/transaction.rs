//! `MULTI` and `WATCH`. The executor does the queueing.

use thermocline_storage::{Entry, Stop};

use crate::commands::prelude::*;
use crate::state::acl::{self, Occasion};
use crate::state::clients::Client;
use crate::state::command::Queue;
use crate::state::limits::{expect_room_for_names, name_weight};
use crate::state::server::Server;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::local("multi", 1, multi).fast().flags(Flags::UNQUEUED).always_served()
        .doc("", "Starts queueing commands for EXEC.", ""),
    Command::control("exec", 1, exec).flags(Flags::UNQUEUED).flags(Flags::RUNS_QUEUE).always_served()
        .doc("", "Runs the queued commands alone, and saves all their writes or none.", "That of its commands"),
    Command::local("discard", 1, discard).fast().flags(Flags::UNQUEUED).always_served()
        .doc("", "Drops the queued commands, and all watches.", ""),
    Command::control("watch", -2, watch)
        .fast().flags(Flags::UNQUEUED).keys(&[Keys::from(1, Access::Metadata)]).served_when_stale()
        .doc("key [key ...]", "Makes the next EXEC run nothing if one of the keys changes or expires.", "O(keys)"),
    Command::local("unwatch", 1, unwatch).fast().always_served()
        .doc("", "Drops all watches.", ""),
];

fn multi(server: &Server, client: &mut Client, _: Args<'_>, out: &mut Output) -> Outcome {
    if client.queue.is_some() {
        return Err("ERR MULTI calls can not be nested".into());
    }
    let settings = server.settings();
    client.queue = Some(Queue::new(settings.fit_to_machine(settings.multi_max_size)));
    out.ok();
    Ok(())
}

fn exec(context: &mut Context<'_, '_>, _: Args<'_>, out: &mut Output) -> Outcome {
    let queue = context.client.queue.take().ok_or("ERR EXEC without MULTI")?;
    let outcome = context.atomically(out, |context, out| run_queue(context, &queue, out));
    if outcome.as_ref().is_err_and(Error::is_retry) {
        context.client.queue = Some(queue);
    } else {
        context.client.end_transaction(context.server);
    }
    outcome
}

fn run_queue(context: &mut Context<'_, '_>, queue: &Queue, out: &mut Output) -> Outcome {
    if queue.is_doomed {
        return Err("EXECABORT Transaction discarded because of previous errors.".into());
    }
    let now = context.txn.now();
    if context.client.watched.as_ref().is_some_and(|watched| watched.has_changed(now)) {
        context.txn.observe_all();
        out.null_array();
        return Ok(());
    }
    if queue.writes() {
        context.txn.admit_writer()?;
    }
    let mut commands = queue.iter();
    out.array(commands.len() as u64);
    while let Some((command, request)) = commands.next() {
        let access = acl::check(context.server, context.client, (command, request), Occasion::Exec);
        match access.and_then(|()| context.call(command, request, out)) {
            Ok(()) => {}
            Err(Error::Stop(Stop::Miss)) => {
                // A dry run finds the rows that the later commands miss, so that one load brings them all.
                for (command, request) in commands {
                    if !context.dry_run(command, request, out) {
                        break;
                    }
                }
                return Err(Stop::Miss.into());
            }
            Err(error) if error.stops_transaction() => return Err(error),
            Err(error) => error.reply(command.name, out),
        }
        out.check()?;
    }
    Ok(())
}

fn discard(server: &Server, client: &mut Client, _: Args<'_>, out: &mut Output) -> Outcome {
    if client.queue.is_none() {
        return Err("ERR DISCARD without MULTI".into());
    }
    client.end_transaction(server);
    out.ok();
    Ok(())
}

fn watch(
    Context { server, client, txn }: &mut Context<'_, '_>,
    args: Args<'_>,
    out: &mut Output,
) -> Outcome {
    if client.queue.is_some() {
        return Err("ERR WATCH inside MULTI is not allowed".into());
    }
    let watched = client.watched.get_or_insert_default();
    let weight = watched.weight() + args.clone().map(name_weight).sum::<usize>();
    if let Err(error) = expect_room_for_names(server, "watched keys", weight) {
        // A pipelining client sends its `EXEC` without seeing this error, so the `EXEC` must fail
        // too.
        watched.spoil();
        return Err(error);
    }
    let open = |txn: &mut LockedTxn<'_>| -> Result<Vec<Entry>, Stop> {
        txn.prefetch_keys(args.clone())?;
        args.clone().map(|key| txn.open(key)).collect()
    };
    let entries = match txn.nested(open) {
        Err(Stop::Detach) => {
            txn.run_alone();
            open(txn)
        }
        entries => entries,
    };
    for entry in &entries? {
        server.watches.watch(client, txn.db(), entry);
    }
    out.ok();
    Ok(())
}

fn unwatch(server: &Server, client: &mut Client, _: Args<'_>, out: &mut Output) -> Outcome {
    // Within an `EXEC`, keep the watches: it needs them if it is retried, and drops them at its
    // end.
    if !client.is_nested() {
        server.watches.unwatch(client);
    }
    out.ok();
    Ok(())
}
