//! What a node of a cluster knows. The tasks that act on it are in `crate::cluster`.

pub mod gate;
pub mod identity;
pub mod map;
pub mod registry;
pub mod routing;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyhow::{Context, Result};
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};
use thermocline_proto::slot::SlotSet;
use thermocline_storage::Staged;
use tokio::runtime::Handle;
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use self::gate::Gate;
use self::identity::Identity;
use self::map::{Address, Id, Map, Presence, Shard};
use self::registry::Registry;
use self::routing::Routes;
use crate::sys::memory::for_people;

/// The commands by which a primary's stream has its replicas attach a staged load, and discard slots.
pub const ATTACH: &str = "thermocline.attach";
pub const DISCARD: &str = "thermocline.discard";

/// The bytes of published messages that may be on their way to other nodes.
pub const MESSAGE_BYTES_MAX: usize = 2 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Standing {
    /// The node has been in a cluster, and serves nothing until etcd has told it its role.
    Unknown,
    /// It is in no shard of etcd's map.
    Outside,
    Member,
}

/// The map by which a node serves. It always has the node in it: outside a cluster, as a shard by itself.
pub struct View {
    pub map: Arc<Map>,
    pub shard: Arc<Shard>,
    pub standing: Standing,
}

impl View {
    /// The view of a node that is not in `map`, and serves `slots`.
    pub fn outside(map: &Map, (node, address): (Id, Address), slots: SlotSet) -> Self {
        let shard = Arc::new(Shard { id: node, ..Shard::new(node, address, slots) });
        let mut map = map.clone();
        map.shards.insert(shard.id, shard.clone());
        map.present.insert(node, Presence { place: String::new(), lease: 0, revision: 0 });
        Self { map: Arc::new(map), shard, standing: Standing::Outside }
    }
}

/// Slots whose requests wait, because a write to the shard's record may be about to change their owner.
///
/// That write compares `revision`. So the hold lasts exactly until the record has another revision: by
/// then the write has been made, or never can be. A timeout only has the record written again.
#[derive(Clone)]
pub struct Hold {
    pub slots: SlotSet,
    pub revision: u64,
    pub since: Instant,
    /// The shard's primary is changing, so all writes wait. They may have no keys, and the replica
    /// that is taking over would refuse them.
    pub is_whole_shard: bool,
    /// That replica has confirmed all that came before the hold.
    pub is_drained: bool,
}

/// What changes with the node's role. Lock this before the execution lock.
pub struct Local {
    pub identity: Identity,
    pub hold: Option<Hold>,
    /// The node has written its shard's record since it started, or was in none.
    pub has_claimed: bool,
    /// The latest map that was adopted, or objected to.
    pub seen: Arc<Map>,
    /// Why the node does not go by etcd's map.
    pub objection: Option<String>,
}

/// How far the copying of slots to this node has got.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ImportProgress {
    pub copied_bytes: u64,
    /// Every copy is loaded, and the writes since are being applied.
    pub is_following: bool,
    /// The attempts that have failed since the last success, and why the latest did.
    pub failures: u32,
    pub last_error: Option<String>,
}

impl fmt::Display for ImportProgress {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} copied", for_people(self.copied_bytes as usize))?;
        match &self.last_error {
            _ if self.is_following => write!(formatter, ", applying the writes since"),
            Some(error) => write!(formatter, ", after a failure: {error}"),
            None => Ok(()),
        }
    }
}

/// A request that publishes a message on another node, with its share of [`MESSAGE_BYTES_MAX`].
pub type Parcel = Arc<(Vec<u8>, OwnedSemaphorePermit)>;

/// A message that other nodes have yet to get.
pub struct Publication {
    pub request: Vec<u8>,
    pub is_for_shard: bool,
}

pub struct Cluster {
    pub node: Id,
    /// Absent if the node serves every slot by itself.
    pub registry: Option<Registry>,
    /// Runs the calls to etcd, and to other nodes about the map. Nothing there takes the execution lock.
    pub runtime: Handle,
    view: RwLock<Arc<View>>,
    routes: Routes,
    pub gate: Gate,
    pub local: Mutex<Local>,
    /// When the primary last probed this replica.
    pub probed_at: Mutex<Instant>,
    /// A synced replica that has writes which this primary has lost.
    pub replica_ahead: Mutex<Option<Id>>,
    /// Grows, under the execution lock, with whatever invalidates the imports under way: a flush, or a
    /// change of role or of the source.
    import_era: AtomicU64,
    pub import_progress: Mutex<ImportProgress>,
    /// The loads that wait for the replication stream to attach them.
    pub staged: Mutex<BTreeMap<Id, Staged>>,
    pub message_links: Mutex<BTreeMap<Id, UnboundedSender<Parcel>>>,
    pub message_room: Arc<Semaphore>,
}

impl Cluster {
    pub fn new(
        identity: Identity,
        view: View,
        registry: Option<Registry>,
        runtime: Handle,
    ) -> Self {
        Self {
            node: identity.node,
            registry,
            runtime,
            view: Arc::new(view).into(),
            routes: Routes::default(),
            gate: Gate::default(),
            local: Local {
                identity,
                hold: None,
                has_claimed: false,
                seen: Arc::default(),
                objection: None,
            }
            .into(),
            probed_at: Instant::now().into(),
            replica_ahead: Mutex::default(),
            import_era: AtomicU64::new(0),
            import_progress: Mutex::default(),
            staged: Mutex::default(),
            message_links: Mutex::default(),
            message_room: Semaphore::new(MESSAGE_BYTES_MAX).into(),
        }
    }

    pub fn view(&self) -> Arc<View> {
        self.view.read().clone()
    }

    pub fn set_view(&self, view: Arc<View>) {
        *self.view.write() = view;
    }

    pub fn registry(&self) -> Result<&Registry> {
        self.registry.as_ref().context("this node was started without cluster-etcd")
    }

    /// The node's shard, if the node is its primary and etcd knows of it.
    pub fn led_shard(&self) -> Option<Arc<Shard>> {
        let view = self.view();
        let leads = view.standing == Standing::Member && view.shard.primary == self.node;
        leads.then(|| view.shard.clone())
    }

    pub fn follows(&self, primary: Id) -> bool {
        primary != self.node && self.view.read().shard.primary == primary
    }

    pub fn import_era(&self) -> u64 {
        self.import_era.load(Relaxed)
    }

    pub fn end_imports(&self) {
        self.import_era.fetch_add(1, Relaxed);
    }
}
