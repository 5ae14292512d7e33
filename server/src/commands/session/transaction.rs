//! `MULTI` and `WATCH`. The executor does the queueing.

use thermocline_proto::request::Request;
use thermocline_storage::{MemoryTurn, Stop};

use crate::commands::prelude::*;
use crate::state::acl::{self, Occasion};
use crate::state::clients::Client;
use crate::state::command::{self, Queue, Scope};
use crate::state::events::watches::Sighting;
use crate::state::limits::{expect_room_for_names, name_weight};
use crate::state::server::Server;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::local("multi", 1, multi).fast().flags(Flags::UNQUEUED).always_served()
        .doc("", "Starts queueing commands for EXEC.", ""),
    Command::detachable("exec", 1, exec).flags(Flags::UNQUEUED).flags(Flags::RUNS_QUEUE).always_served()
        .doc("", "Runs the queued commands as one, and saves all their writes or none.", "That of its commands"),
    Command::local("discard", 1, discard).fast().flags(Flags::UNQUEUED).always_served()
        .doc("", "Drops the queued commands, and all watches.", ""),
    Command::detachable("watch", -2, watch)
        .fast().flags(Flags::UNQUEUED).keys(&[Keys::from(1, Access::Metadata)]).served_when_stale()
        .doc("key [key ...]", "Makes the next EXEC run nothing if one of the keys changes or expires.", "O(keys)"),
    Command::local("unwatch", 1, unwatch).fast().always_served()
        .doc("", "Drops all watches.", ""),
];

fn multi(server: &Server, client: &mut Client, _: Args<'_>, out: &mut Output) -> Outcome {
    if client.queue.is_some() {
        return Err("ERR MULTI calls can not be nested".into());
    }
    client.queue = Some(Queue::new(server.settings().multi_max_size));
    out.ok();
    Ok(())
}

fn exec(scope: &mut Scope<'_, '_>, _: Args<'_>, out: &mut Output) -> Outcome {
    let queue = scope.client.queue.take().ok_or("ERR EXEC without MULTI")?;
    let outcome = scope.atomically(out, |scope, out| run_queue(scope, &queue, out));
    if outcome.as_ref().is_err_and(Error::is_retry) {
        scope.client.queue = Some(queue);
    } else if scope.txn.is_detached() {
        // A detached transaction may yet be refused its commit, and start again.
        scope.client.queue = Some(queue);
        scope.client.effects.push(Box::new(|server, client| client.end_transaction(server)));
    } else {
        scope.client.end_transaction(scope.server);
    }
    outcome
}

fn run_queue(scope: &mut Scope<'_, '_>, queue: &Queue, out: &mut Output) -> Outcome {
    if queue.is_doomed {
        return Err("EXECABORT Transaction discarded because of previous errors.".into());
    }
    if has_watched_key_changed(scope)? {
        scope.txn.observe_all();
        out.null_array();
        return Ok(());
    }
    if queue.writes() {
        scope.txn.admit_writer()?;
    }
    if queue.commands().any(Command::is_write) {
        scope.txn.expect_to_write()?;
    }
    if !queue.spooled.is_empty() && scope.txn.is_inline() {
        return Err(Stop::Detach.into());
    }
    out.array(queue.len() as u64);
    for batch in queue.spooled.batches() {
        let _turn = (batch.is_oversized() && scope.txn.is_detached()).then(MemoryTurn::take);
        let batch = batch.read()?;
        for request in (0..batch.len()).map(|index| batch.get(index)) {
            run_queued(scope, command::resolve(request)?, request, out)?;
        }
    }
    let mut commands = queue.held();
    let outcome =
        commands.try_for_each(|(command, request)| run_queued(scope, command, request, out));
    if let (Err(Error::Stop(Stop::Miss)), Some(txn)) = (&outcome, scope.txn.locked()) {
        // A dry run finds the rows that the later commands miss, so that one load brings them all.
        let mut context = Context { server: scope.server, client: scope.client, txn };
        commands.all(|(command, request)| context.dry_run(command, request, out));
    }
    outcome
}

fn has_watched_key_changed(Scope { client, txn, .. }: &mut Scope<'_, '_>) -> Outcome<bool> {
    let Some(watched) = &client.watched else { return Ok(false) };
    // The keys must stay as they are until the commit, and no commit to them may be halfway done.
    if txn.may_meet_locks() {
        for (db, key) in watched.keys() {
            txn.depend_on(db, key)?;
        }
    }
    Ok(watched.has_changed(txn.now()))
}

/// Runs one command of the queue, and writes its reply or its error.
fn run_queued(
    scope: &mut Scope<'_, '_>,
    command: &'static Command,
    request: Request<'_>,
    out: &mut Output,
) -> Outcome {
    let access = acl::check(scope.server, scope.client, (command, request), Occasion::Exec);
    match access.and_then(|()| scope.call(command, request, out)) {
        Ok(()) => {}
        Err(error) if error.stops_transaction() => return Err(error),
        Err(error) => error.reply(command.name, out),
    }
    out.check()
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
    Scope { server, client, txn }: &mut Scope<'_, '_>,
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
    // No write may come between reading a key and watching it.
    txn.expect_to_lock()?;
    txn.prefetch_keys(args.clone())?;
    let mut sightings = Vec::new();
    for key in args.clone() {
        sightings.push(Sighting::of(&txn.open(key)?));
    }
    txn.under_lock(|txn| {
        for (key, sighting) in args.zip(sightings) {
            server.watches.watch(client, (txn.db(), key), sighting);
        }
    });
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
