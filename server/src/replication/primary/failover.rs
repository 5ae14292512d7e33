//! `FAILOVER`: a primary changes places with one of its replicas.
//!
//! Writes are paused throughout. Once the target has acknowledged the whole stream, this server
//! becomes its replica, and only then asks it to take over, with `PSYNC ... FAILOVER`. So there are
//! never two primaries, unless the operator aborts after that request has gone out.
//!
//! Invariant: the offsets are compared and the role changes within one hold of the execution lock.
//! So a long command that is still running has either committed to the stream by then, or starts
//! again on what is now a replica, and is refused.

use std::sync::Arc;
use std::time::{Duration, Instant};

use thermocline_storage::Locked;

use crate::replication::role;
use crate::settings::Primary;
use crate::state::command::{Context, Outcome};
use crate::state::replication::failover::{Plan, State};
use crate::state::replication::{Replica, Stage, Upstream};
use crate::state::server::Server;

const POLL: Duration = Duration::from_millis(5);

/// The options of the command.
#[derive(Default)]
pub struct Options<'a> {
    /// The host and port of the replica to promote. If `None`, the first to catch up takes over.
    pub target: Option<(&'a [u8], i64)>,
    pub timeout: Option<Duration>,
    /// Whether the target takes over at the timeout even if it has not caught up.
    pub is_forced: bool,
}

/// Changes the state, pauses or resumes writes to match, and returns the previous state.
fn enter(server: &Server, state: State) -> State {
    server.pause.set_failing_over(!matches!(state, State::Idle));
    server.replication.failover.enter(state)
}

fn enter_by_command(context: &mut Context<'_, '_>, state: State) {
    let old = enter(context.server, state);
    context.on_rollback(move |context| drop(enter(context.server, old)));
}

fn end(server: &Server, _: &Locked<'_>) {
    enter(server, State::Idle);
    server.waiters.release_paused();
}

/// The address on which a replica listens. A tool that only reads the stream names no port.
fn address_of(replica: &Replica) -> Option<Primary> {
    let port = u16::try_from(replica.replconf.port).ok().filter(|port| *port != 0)?;
    Some(Primary { host: replica.host(), port })
}

pub fn begin(context: &mut Context<'_, '_>, options: Options<'_>) -> Outcome {
    let (server, Options { target, timeout, is_forced }) = (context.server, options);
    let replicas = server.replication.replicas.list();
    if server.replication.failover.is_on() {
        return Err("ERR FAILOVER already in progress.".into());
    }
    if server.settings().replicaof.is_some() {
        return Err("ERR FAILOVER is not valid when server is a replica.".into());
    }
    if replicas.is_empty() {
        return Err("ERR FAILOVER requires connected replicas.".into());
    }
    if is_forced && (timeout.is_none() || target.is_none()) {
        return Err(
            "ERR FAILOVER with force option requires both a timeout and target HOST and IP.".into(),
        );
    }
    let target = target.map(|(host, port)| find_target(&replicas, host, port)).transpose()?;
    let name = target.as_ref().map_or("any replica".into(), Primary::to_string);
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    enter_by_command(context, State::WaitingForSync(Plan { target, deadline, is_forced }));
    context.client.on_commit(move |_, _| tracing::info!("FAILOVER to {name} is requested"));
    Ok(())
}

fn find_target(replicas: &[Arc<Replica>], host: &[u8], port: i64) -> Outcome<Primary> {
    // The latest link counts, since an earlier one of the same replica may not have timed out yet.
    for replica in replicas.iter().rev() {
        if let Some(address) = address_of(replica)
            && host.eq_ignore_ascii_case(address.host.as_bytes())
            && port == i64::from(address.port)
        {
            if replica.progress().stage != Stage::Online {
                return Err("ERR FAILOVER target replica is not online.".into());
            }
            return Ok(address);
        }
    }
    Err("ERR FAILOVER target HOST and PORT is not a replica.".into())
}

/// `FAILOVER ABORT`.
pub fn abort(context: &mut Context<'_, '_>) -> Outcome {
    let failover = &context.server.replication.failover;
    if !failover.is_on() {
        return Err("ERR No failover in progress.".into());
    }
    if failover.is_in_progress() {
        role::change(context, None);
    }
    enter_by_command(context, State::Idle);
    context.client.on_commit(|server, _| {
        tracing::warn!("FAILOVER is aborted by command");
        server.waiters.release_paused();
    });
    Ok(())
}

/// Runs for the life of the server, and takes each failover as far as the change of role.
pub async fn conduct(server: Arc<Server>) {
    let mut states = server.replication.failover.subscribe();
    let mut asked_through = None;
    while states.wait_for(|state| matches!(state, State::WaitingForSync(_))).await.is_ok() {
        if let Some(mut locked) = server.scripting.stall.lock(&server.store) {
            advance(&server, &mut locked, &mut asked_through);
        }
        tokio::time::sleep(POLL).await;
    }
}

/// Steps down if a target has caught up, or else asks the replicas for their offsets.
///
/// `asked_through` is where the stream ended after the latest request for acknowledgements. The
/// request itself lengthens the stream, and that growth must not trigger another request.
fn advance(server: &Server, locked: &mut Locked<'_>, asked_through: &mut Option<u64>) {
    let State::WaitingForSync(plan) = server.replication.failover.state() else { return };
    let (replicas, offset) = (&server.replication.replicas, locked.history().map(|it| it.offset));
    let caught_up = (replicas.online())
        .filter(|replica| offset.is_some() && replica.progress().applied == offset)
        .filter_map(|replica| address_of(&replica))
        .find(|address| plan.target.as_ref().is_none_or(|target| target == address));
    if let Some(target) = caught_up {
        tracing::info!("the FAILOVER's target {target} has caught up");
        step_down(server, locked, target);
    } else if plan.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
        if let Some(target) = plan.target.filter(|_| plan.is_forced) {
            tracing::warn!("FAILOVER is forced: the writes that {target} lacks are lost");
            step_down(server, locked, target);
        } else {
            tracing::warn!("FAILOVER is aborted: no target has caught up before the timeout");
            end(server, locked);
        }
    } else if *asked_through != offset {
        replicas.ask_for_acks(locked, offset.unwrap_or(0));
        *asked_through = locked.history().map(|history| history.offset);
    }
}

fn step_down(server: &Server, locked: &mut Locked<'_>, target: Primary) {
    enter(server, State::InProgress { may_have_taken_over: false });
    if let Err(stop) = role::switch(server, locked, Some(target)) {
        tracing::error!("FAILOVER is aborted: {stop:?}");
        end(server, locked);
    }
}

/// Ends a failover that is in progress, given the outcome of an attempt to link to its target.
///
/// After a failure this server becomes a primary again, unless the target may have become one.
pub async fn conclude(server: &Server, upstream: &Upstream, error: Option<&anyhow::Error>) {
    if !server.replication.failover.is_in_progress() {
        return;
    }
    server.scripting.stall.passed().await;
    let mut locked = server.store.lock();
    let State::InProgress { may_have_taken_over } = server.replication.failover.state() else {
        return;
    };
    match error {
        _ if upstream.is_revoked() => return,
        None => tracing::info!("FAILOVER is done: {} has taken over", upstream.primary),
        Some(_) if may_have_taken_over => return,
        Some(error) => {
            tracing::warn!("FAILOVER to {} is aborted: {error:#}", upstream.primary);
            if let Err(stop) = role::switch(server, &mut locked, None) {
                tracing::error!("cannot become a primary again: {stop:?}");
            }
        }
    }
    end(server, &locked);
}
