//! The cluster's map: its shards, with their nodes and slots. etcd holds each shard as JSON.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use thermocline_proto::slot::SlotSet;
use thermocline_storage::ReplicationId;

use crate::settings::{Primary, host_name};

/// The name of a cluster, a shard, a node or a staged load: forty hexadecimal digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Id(ReplicationId);

impl Id {
    pub fn random() -> Self {
        Self(ReplicationId::random())
    }

    pub fn parse(text: &[u8]) -> Option<Self> {
        ReplicationId::parse(text).map(Self)
    }
}

impl fmt::Display for Id {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl TryFrom<String> for Id {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Self::parse(text.as_bytes()).ok_or("an id has forty hexadecimal digits")
    }
}

impl From<Id> for String {
    fn from(id: Id) -> Self {
        id.to_string()
    }
}

/// Where a node listens. A port that is not open is 0.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address {
    #[serde(deserialize_with = "read_host")]
    pub host: String,
    pub port: u16,
    pub tls_port: u16,
}

impl Address {
    /// The port of the wanted kind, or else the only one.
    pub fn port_for(&self, is_tls: bool) -> u16 {
        if (is_tls && self.tls_port != 0) || self.port == 0 { self.tls_port } else { self.port }
    }

    pub fn endpoint(&self, is_tls: bool) -> Primary {
        Primary { host: self.host.clone(), port: self.port_for(is_tls) }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.host, self.port_for(false))
    }
}

/// A host goes into replies and metrics as it is, so it must be a plain one.
fn read_host<'de, D: serde::Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    let host = String::deserialize(input)?;
    let plain = host_name(host.as_bytes()).map(str::to_owned);
    plain.ok_or_else(|| serde::de::Error::custom("a host must be a name or an IP address"))
}

/// Stores a set of slots as text, such as `0-100,205`.
pub mod slots_as_text {
    use serde::{Deserialize, Deserializer, Serializer};
    use thermocline_proto::slot::SlotSet;

    pub fn serialize<S: Serializer>(slots: &SlotSet, output: S) -> Result<S::Ok, S::Error> {
        output.collect_str(slots)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<SlotSet, D::Error> {
        String::deserialize(input)?.parse().map_err(serde::de::Error::custom)
    }
}

/// A Redis Cluster from which a shard's slots are being copied.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    /// Some of its nodes, of which any can name the others.
    pub seeds: Vec<Address>,
    /// The shard is to catch up one last time, and then take writes itself.
    pub is_ending: bool,
}

/// A primary and its replicas.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shard {
    pub id: Id,
    /// Grows whenever the primary or the slots change.
    pub epoch: u64,
    #[serde(with = "slots_as_text")]
    pub slots: SlotSet,
    pub primary: Id,
    pub nodes: BTreeMap<Id, Address>,
    /// The replicas that have every acknowledged write, and so may be promoted.
    pub synced: BTreeSet<Id>,
    /// The slots of other shards that are to move here.
    #[serde(with = "slots_as_text")]
    pub importing: SlotSet,
    pub follows: Option<Source>,
    /// When etcd's record was last written, or 0 if there is none. Every write compares it.
    #[serde(skip)]
    pub revision: u64,
}

impl Shard {
    pub fn new(primary: Id, address: Address, slots: SlotSet) -> Self {
        Self {
            id: Id::random(),
            epoch: 0,
            slots,
            primary,
            nodes: [(primary, address)].into(),
            synced: BTreeSet::new(),
            importing: SlotSet::default(),
            follows: None,
            revision: 0,
        }
    }

    pub fn primary_address(&self) -> &Address {
        &self.nodes[&self.primary]
    }

    pub fn replicas(&self) -> impl Iterator<Item = (Id, &Address)> {
        self.members().skip(1)
    }

    /// The primary, and then the replicas.
    pub fn members(&self) -> impl Iterator<Item = (Id, &Address)> {
        let replicas = self.nodes.iter().filter(|(id, _)| **id != self.primary);
        let primary = self.nodes.get_key_value(&self.primary);
        primary.into_iter().chain(replicas).map(|(id, address)| (*id, address))
    }

    pub fn is_sound(&self) -> bool {
        let is_replica = |id: &Id| *id != self.primary && self.nodes.contains_key(id);
        self.nodes.contains_key(&self.primary) && self.synced.iter().all(is_replica)
    }
}

/// A running node's key in etcd, which goes when its lease ends.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Presence {
    /// Its machine's name and its port, which no two processes share.
    pub place: String,
    pub lease: u64,
    pub revision: u64,
}

/// All that etcd holds for one cluster, as of one revision.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Map {
    /// The id of the etcd cluster.
    pub store: u64,
    pub revision: u64,
    /// Absent until the cluster is created.
    pub id: Option<Id>,
    /// When a node last joined or left. Each such change compares it.
    pub membership_revision: u64,
    pub shards: BTreeMap<Id, Arc<Shard>>,
    pub present: BTreeMap<Id, Presence>,
}

impl Map {
    pub fn owner(&self, slot: u16) -> Option<&Arc<Shard>> {
        self.shards.values().find(|shard| shard.slots.contains(slot))
    }

    pub fn shard_of(&self, node: Id) -> Option<&Arc<Shard>> {
        self.shards.values().find(|shard| shard.nodes.contains_key(&node))
    }

    pub fn nodes(&self) -> impl Iterator<Item = (&Shard, Id, &Address)> {
        let shards = self.shards.values().map(|shard| &**shard);
        shards.flat_map(|shard| shard.members().map(move |(id, address)| (shard, id, address)))
    }

    /// Whether the node renews its lease. One that does not may still serve, cut off from etcd alone.
    pub fn is_present(&self, node: Id) -> bool {
        self.present.contains_key(&node)
    }

    pub fn epoch(&self) -> u64 {
        self.shards.values().map(|shard| shard.epoch).max().unwrap_or(0)
    }
}
