//! Which requests a node serves, and where it sends the others.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use thermocline_proto::request::Request;
use thermocline_proto::slot::{SLOT_COUNT, SlotSet, key_slot};

use super::{Cluster, Standing};
use crate::state::command::{Command, Error, Outcome};
use crate::sys::endpoints::Endpoints;

pub const CROSS_SLOT: Error = Error::fixed("CROSSSLOT Keys in request don't hash to the same slot");
pub const DOWN: Error = Error::fixed("CLUSTERDOWN The cluster is down");

/// The slots that some requests use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Slots {
    #[default]
    None,
    One(u16),
    Several,
}

impl Slots {
    /// The slots of a request's keys, or of its shard channels.
    #[inline]
    pub fn of(command: &Command, request: Request<'_>) -> Self {
        let add = |slots: Self, name| slots.and(Self::One(key_slot(name)));
        if let Some((first, last)) = command.routing {
            let end = if last < 0 { request.len() } else { last as usize + 1 };
            return request.iter().take(end).skip(first as usize).fold(Self::None, add);
        }
        // A request that miscounts its keys is left to its handler, which has the better error.
        let keys = command.keys.iter().filter(|keys| keys.fits(request));
        keys.flat_map(|keys| keys.of(request)).fold(Self::None, add)
    }

    #[inline]
    pub fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::None, slots) | (slots, Self::None) => slots,
            _ if self == other => self,
            _ => Self::Several,
        }
    }
}

const FOREIGN: u8 = 0;
/// The node is a replica of the slot's owner.
const REPLICATED: u8 = 1;
/// The node owns the slot, or holds its requests until it knows who does.
const OPEN: u8 = 2;

/// What a node does with each slot's requests. It changes only under the execution lock.
pub(super) struct Routes(Box<[AtomicU8]>);

impl Default for Routes {
    fn default() -> Self {
        Self((0..SLOT_COUNT).map(|_| FOREIGN.into()).collect())
    }
}

impl Cluster {
    /// Returns the slots that have become foreign.
    pub fn set_routes(&self, open: &SlotSet, replicated: &SlotSet) -> SlotSet {
        let becomes_foreign = |slot: &u16| {
            let route = match (open.contains(*slot), replicated.contains(*slot)) {
                (true, _) => OPEN,
                (false, true) => REPLICATED,
                (false, false) => FOREIGN,
            };
            self.routes.0[usize::from(*slot)].swap(route, Relaxed) != FOREIGN && route == FOREIGN
        };
        (0..SLOT_COUNT).filter(becomes_foreign).collect()
    }

    /// Redirects the requests for `slots`, until the routes are next set.
    pub fn close_routes(&self, slots: &SlotSet) {
        slots.iter().for_each(|slot| self.routes.0[usize::from(slot)].store(FOREIGN, Relaxed));
    }

    #[inline]
    pub fn serves(&self, slot: u16, may_use_replica: bool) -> bool {
        let least = if may_use_replica { REPLICATED } else { OPEN };
        self.routes.0[usize::from(slot)].load(Relaxed) >= least
    }

    /// Fails with the reply that sends a client elsewhere, unless this node serves its request.
    #[inline]
    pub fn route(&self, slots: Slots, may_use_replica: bool, client: &Endpoints) -> Outcome {
        match slots {
            Slots::Several => Err(CROSS_SLOT),
            Slots::One(slot) if !self.serves(slot, may_use_replica) => {
                Err(self.redirection(slot, client).into())
            }
            _ => Ok(()),
        }
    }

    #[cold]
    pub fn redirection(&self, slot: u16, client: &Endpoints) -> String {
        let view = self.view();
        match view.map.owner(slot).map(|shard| shard.primary_address()) {
            Some(to) => format!("MOVED {slot} {}:{}", to.host, to.port_for(client.is_tls())),
            None if view.standing == Standing::Unknown => "CLUSTERDOWN The cluster is down".into(),
            None => "CLUSTERDOWN Hash slot not served".into(),
        }
    }
}

/// Whether an error says that the request was sent to the wrong node.
pub fn is_redirection(text: &[u8]) -> bool {
    ["MOVED ", "CROSSSLOT ", "CLUSTERDOWN "].iter().any(|code| text.starts_with(code.as_bytes()))
}
