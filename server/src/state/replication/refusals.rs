//! The commands that are refused because of the state of the links.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::{Phase, Replication};
use crate::scripting::ScriptFlags;
use crate::state::client::Client;
use crate::state::command::{Command, Outcome};
use crate::state::server::Server;

const NO_REPLICAS: &str = "NOREPLICAS Not enough good replicas to write.";
const LOADING: &str = "LOADING The replica has yet to get its first copy of the dataset";
const LINK_DOWN: &str =
    "MASTERDOWN Link with MASTER is down and replica-serve-stale-data is set to 'no'.";

bitflags::bitflags! {
    #[derive(Clone, Copy)]
    pub struct Refusals: u8 {
        /// `min-replicas-to-write` is not met.
        const WRITES = 1;
        /// The link is down, and `replica-serve-stale-data` is off.
        const DATA = 1 << 1;
        /// The replica has had no copy, so it would say of every key that it does not exist.
        const LOADING = 1 << 2;
    }
}

/// Worked out whenever a cause changes, so that a request pays one load.
#[derive(Default)]
pub(super) struct Current {
    bits: AtomicU8,
    review_turn: Mutex<()>,
}

impl Replication {
    #[inline]
    pub fn refusals(&self) -> Refusals {
        Refusals::from_bits_retain(self.refusals.bits.load(Relaxed))
    }

    pub fn review_refusals(&self, server: &Server) {
        let _turn = self.refusals.review_turn.lock();
        let (settings, mut refusals) = (server.settings(), Refusals::empty());
        if let Some(upstream) = self.upstream() {
            let status = upstream.status();
            let is_down = status.phase != Phase::Connected;
            refusals.set(Refusals::LOADING, status.awaits_first_copy);
            refusals.set(Refusals::DATA, is_down && !settings.replica_serve_stale_data);
        } else if let Some(good) = self.replicas.good_count(&settings) {
            refusals.set(Refusals::WRITES, good < settings.min_replicas_to_write);
        }
        self.refusals.bits.store(refusals.bits(), Relaxed);
    }
}

impl Refusals {
    fn check(self, command: &Command) -> Outcome {
        if self.contains(Self::WRITES) && command.is_write() {
            return Err(NO_REPLICAS.into());
        }
        if self.contains(Self::LOADING) && !command.is_served_when_stale() {
            return Err(LOADING.into());
        }
        if self.withholds(command) {
            return Err(LINK_DOWN.into());
        }
        Ok(())
    }

    fn withholds(self, command: &Command) -> bool {
        self.contains(Self::DATA) && !command.is_served_when_stale()
    }

    pub fn check_in_script(self, command: &Command) -> Outcome {
        if self.withholds(command) {
            return Err("ERR Can not execute the command on a stale replica".into());
        }
        self.check(command)
    }

    /// `flags` are those of its header, if it has one.
    pub fn check_script(self, flags: Option<ScriptFlags>) -> Outcome {
        if self.contains(Self::LOADING) {
            return Err(LOADING.into());
        }
        if self.contains(Self::DATA) && !flags.is_some_and(ScriptFlags::allows_stale) {
            return Err(LINK_DOWN.into());
        }
        if self.contains(Self::WRITES) && flags.is_some_and(|flags| !flags.forbids_writes()) {
            return Err(NO_REPLICAS.into());
        }
        Ok(())
    }
}

/// Checks a request. An `EXEC` is refused whole, for any command of its queue.
pub fn admit(server: &Server, client: &Client, command: &Command) -> Outcome {
    let refusals = server.replication.refusals();
    match &client.queue {
        Some(queue) if command.name == "exec" && !refusals.is_empty() => {
            queue.iter().try_for_each(|(command, _)| refusals.check(command))
        }
        _ => refusals.check(command),
    }
}

impl Command {
    /// Redis's `stale` flag. Scripts are checked by their headers.
    pub fn is_served_when_stale(&self) -> bool {
        const CONTAINERS: &str = "acl auth client command config debug discard echo eval eval_ro \
            evalsha evalsha_ro exec failover fcall fcall_ro hello info lastsave latency monitor multi \
            psubscribe publish pubsub punsubscribe quit readonly readwrite replconf replicaof \
            reset role select shutdown slaveof slowlog spublish ssubscribe subscribe sunsubscribe \
            time unsubscribe unwatch watch";
        self.name == "script|load"
            || self.name.ends_with("|help")
            || CONTAINERS.split(' ').any(|name| name == self.container())
    }
}
