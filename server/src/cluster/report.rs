//! What a node tells `thermocline cluster` about itself.

use serde::{Deserialize, Serialize};
use thermocline_proto::slot::SlotSet;
use thermocline_storage::Session;

use super::{Node, announced};
use crate::state::cluster::map::{Address, Id, Map, slots_as_text};
use crate::state::cluster::{ImportProgress, Standing};
use crate::state::replication::Phase;

#[derive(Serialize, Deserialize)]
pub struct Report {
    pub node: Id,
    /// The host that its settings announce, if any, and its ports.
    pub host: String,
    pub ports: (u16, u16),
    pub cluster_name: String,
    /// The cluster that its data has come from.
    pub cluster: Option<Id>,
    pub standing: Standing,
    /// etcd's map, and the revision of the one that the node goes by.
    pub map: Map,
    pub adopted_revision: u64,
    /// Why it cannot follow that map.
    pub trouble: Option<String>,
    /// Why its link to its primary is down.
    pub link_error: Option<String>,
    pub disk_bytes: u64,
    /// Its keys, served or not, and their slots.
    pub keys: u64,
    #[serde(with = "slots_as_text")]
    pub occupied: SlotSet,
    pub import: ImportProgress,
}

impl Report {
    pub fn of(Node { server, cluster }: Node<'_>) -> anyhow::Result<Self> {
        let (settings, registry) = (server.settings(), cluster.registry()?);
        let Address { host, port, tls_port } = announced(&settings, "");
        let local = cluster.local.lock();
        let (view, mut locked) = (cluster.view(), server.store.lock());
        let link = server.replication.upstream().map(|upstream| upstream.status());
        let mut disk_bytes = 0;
        locked.dry_run(&mut Session::default(), |txn| disk_bytes = txn.stats().disk.data);
        let occupied = locked.occupied_slots();
        Ok(Self {
            node: cluster.node,
            host,
            ports: (port, tls_port),
            cluster_name: settings.cluster_name.clone(),
            cluster: local.identity.cluster,
            standing: view.standing,
            map: Map::clone(&registry.map()),
            adopted_revision: view.map.revision,
            trouble: registry.trouble().or(local.objection.clone()),
            link_error: link
                .filter(|it| it.phase != Phase::Copying)
                .and_then(|it| it.last_error)
                .map(|it| it.to_string()),
            disk_bytes,
            keys: locked.keys_in_slots(&occupied),
            occupied,
            import: cluster.import_progress.lock().clone(),
        })
    }

    /// Its address, given the host at which it was reached.
    pub fn address(&self, reached_at: &str) -> Address {
        let host = if self.host.is_empty() { reached_at } else { &self.host };
        Address { host: host.to_owned(), port: self.ports.0, tls_port: self.ports.1 }
    }
}
