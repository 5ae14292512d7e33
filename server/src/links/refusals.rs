//! The commands that are refused because of the state of the links.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::{Links, Phase};
use crate::client::Client;
use crate::command::{Command, Outcome};
use crate::server::Server;

const NO_REPLICAS: &str = "NOREPLICAS Not enough good replicas to write.";
const LINK_DOWN: &str =
    "MASTERDOWN Link with MASTER is down and replica-serve-stale-data is set to 'no'.";

bitflags::bitflags! {
    #[derive(Clone, Copy)]
    pub struct Refusals: u8 {
        /// `min-replicas-to-write` is not met.
        const WRITES = 1;
        /// The link is down, and `replica-serve-stale-data` is off.
        const DATA = 1 << 1;
    }
}

/// Worked out whenever a cause changes, so that a request pays one load.
#[derive(Default)]
pub(super) struct Current {
    bits: AtomicU8,
    review_turn: Mutex<()>,
}

impl Links {
    #[inline]
    pub fn refusals(&self) -> Refusals {
        Refusals::from_bits_retain(self.refusals.bits.load(Relaxed))
    }

    pub fn review_refusals(&self, server: &Server) {
        let _turn = self.refusals.review_turn.lock();
        let (settings, mut refusals) = (server.settings(), Refusals::empty());
        if let Some(upstream) = self.upstream() {
            let is_down = upstream.status().phase != Phase::Connected;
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

    /// A script's header, if it has one, says whether it may write and whether it allows stale data.
    pub fn check_script(self, header: Option<(bool, bool)>) -> Outcome {
        match header {
            None if self.contains(Self::DATA) => Err(LINK_DOWN.into()),
            Some((_, false)) if self.contains(Self::DATA) => Err(
                "MASTERDOWN Link with MASTER is down, replica-serve-stale-data is set to 'no' and \
                 'allow-stale' flag is not set on the script."
                    .into(),
            ),
            Some((true, _)) if self.contains(Self::WRITES) => Err(NO_REPLICAS.into()),
            _ => Ok(()),
        }
    }
}

/// Checks a request. An `EXEC` is refused whole, for any command of its queue.
pub fn admit(server: &Server, client: &Client, command: &Command) -> Outcome {
    let refusals = server.links.refusals();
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
            evalsha evalsha_ro exec fcall fcall_ro hello info lastsave latency monitor multi \
            psubscribe publish pubsub punsubscribe quit readonly readwrite replconf replicaof \
            reset role select shutdown slaveof slowlog spublish ssubscribe subscribe sunsubscribe \
            time unsubscribe unwatch watch";
        self.name == "script|load"
            || self.name.ends_with("|help")
            || CONTAINERS.split(' ').any(|name| name == self.container())
    }
}
