//! The commands that are refused because of the state of replication.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::{Phase, Replication};
use crate::state::command::{Command, Flags, Outcome};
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

/// The refusals now in force. They are recomputed whenever a cause changes, so that a request pays
/// for only one atomic load.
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
    pub fn check(self, command: &Command) -> Outcome {
        if command.is_write() {
            self.check_write()?;
        }
        if self.contains(Self::LOADING) && !command.flags.contains(Flags::WHILE_STALE) {
            return Err(LOADING.into());
        }
        if self.withholds(command) {
            return Err(LINK_DOWN.into());
        }
        Ok(())
    }

    /// Whether the command is refused because the data is stale.
    fn withholds(self, command: &Command) -> bool {
        self.contains(Self::DATA) && !command.flags.contains(Flags::WHILE_STALE)
    }

    pub fn check_in_script(self, command: &Command) -> Outcome {
        if self.withholds(command) {
            return Err("ERR Can not execute the command on a stale replica".into());
        }
        self.check(command)
    }

    /// Checks a script before it starts. `allows_stale` is the flag of its header.
    pub fn check_script(self, allows_stale: bool) -> Outcome {
        if self.contains(Self::LOADING) {
            return Err(LOADING.into());
        }
        if self.contains(Self::DATA) && !allows_stale {
            return Err(LINK_DOWN.into());
        }
        Ok(())
    }

    /// Fails if no write is allowed.
    pub fn check_write(self) -> Outcome {
        if self.contains(Self::WRITES) { Err(NO_REPLICAS.into()) } else { Ok(()) }
    }
}
