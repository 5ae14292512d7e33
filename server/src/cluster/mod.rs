//! The tasks of a cluster's node. What they share is in `state::cluster`.
//!
//! etcd decides every change of owner, by a write that compares the revisions of the shards concerned.
//! Nodes follow it. The thread `cluster` adopts each new map, and tends the node's role in its shard.
//! The thread `import` copies slots to the node, and discards those that have left.

mod adoption;
pub mod changes;
pub mod failover;
pub mod hold;
pub mod import;
pub mod messages;
mod probes;
pub mod report;
mod synced;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use thermocline_proto::slot::SlotSet;
use thermocline_storage::RoleChange;
use tokio::runtime::Handle;

use self::probes::Probers;
use self::synced::Candidates;
use crate::io::Stream;
use crate::replication::role;
use crate::settings::Settings;
use crate::state::clients::Takeover;
use crate::state::cluster::identity::Identity;
use crate::state::cluster::map::{Address, Id, Map, Shard};
use crate::state::cluster::registry::{Registry, Write};
use crate::state::cluster::{Cluster, Standing, View};
use crate::state::server::Server;

const TICK: Duration = Duration::from_millis(50);

/// A server that is a node of a cluster.
#[derive(Clone, Copy)]
pub struct Node<'s> {
    pub server: &'s Server,
    pub cluster: &'s Cluster,
}

impl<'s> Node<'s> {
    pub fn of(server: &'s Server) -> Option<Self> {
        server.cluster().map(|cluster| Self { server, cluster })
    }

    fn timeout(self) -> Duration {
        self.server.settings().node_timeout()
    }

    /// Writes to etcd and adopts the map that results, blocking. See [`Registry::write`].
    fn write(self, writes: &[Write]) -> Result<bool> {
        let is_done = self.cluster.runtime.block_on(self.cluster.registry()?.write(writes))?;
        adoption::refresh(self);
        Ok(is_done)
    }

    /// The epoch for a shard whose primary or slots are about to change.
    fn next_epoch(self) -> u64 {
        let map = &self.cluster.view().map;
        map.epoch().max(map.revision) + 1
    }
}

/// Takes the role that the server starts with, before anything can write. `workers` runs the clients.
pub fn assume_role(server: &Arc<Server>, workers: &Handle) -> Result<()> {
    let (settings, directory) = (server.settings(), server.store.path());
    let known = Identity::read(directory)?;
    let has_etcd = !settings.cluster_etcd.is_empty();
    let was_member = known.is_some_and(|identity| identity.cluster.is_some());
    if was_member && !has_etcd {
        bail!(
            "the data is a cluster's: give cluster-enabled and cluster-etcd, \
            or remove {:?} to use it outside that cluster",
            Identity::path(directory)
        );
    }
    if !settings.cluster_enabled {
        server.store.disable_slots()?;
        return role::assume(server);
    }
    server.store.enable_slots()?;
    let identity =
        known.unwrap_or(Identity { node: Id::random(), cluster: None, epoch: 0, membership: 0 });
    if known.is_none() {
        identity.write(directory)?;
    }
    // A server that has data goes on serving it, until it is made the first shard.
    let serves_alone = !has_etcd || (!was_member && server.store.key_count() > 0);
    let slots = if serves_alone { SlotSet::all() } else { SlotSet::default() };
    let mut view = View::outside(&Map::default(), (identity.node, announced(&settings, "")), slots);
    if was_member {
        view.standing = Standing::Unknown;
        server.store.lock().change_role(RoleChange::Follow);
    }
    let registry = has_etcd.then(|| Registry::new(&settings, identity.node)).transpose()?;
    let runtime = if has_etcd { start_runtime()? } else { workers.clone() };
    server.join(Cluster::new(identity, view, registry, runtime.clone()));
    let node = Node::of(server).context("the node has just been set")?;
    adoption::grant_access(node, &mut server.store.lock(), None);
    if has_etcd {
        let subject = server.clone();
        runtime.spawn(async move {
            subject.cluster()?.registry.as_ref()?.run().await;
            Some(())
        });
        let (subject, workers) = (server.clone(), workers.clone());
        spawn("cluster", move || tend_forever(&subject, workers))?;
        let subject = server.clone();
        spawn("import", move || import::run(Node::of(&subject)?))?;
    }
    Ok(())
}

/// Fails if the settings contradict each other, and otherwise fits them to the mode.
pub fn fit_settings(settings: &mut Settings) -> Result<()> {
    let is_enabled = settings.cluster_enabled;
    ensure!(
        is_enabled || settings.cluster_etcd.is_empty(),
        "cluster-etcd needs cluster-enabled yes"
    );
    if is_enabled {
        ensure!(settings.replicaof.is_none(), "replicaof is not allowed with cluster-enabled yes");
        settings.databases = 1;
    }
    Ok(())
}

fn spawn(name: &str, work: impl FnOnce() -> Option<()> + Send + 'static) -> Result<()> {
    Ok(std::thread::Builder::new().name(name.into()).spawn(work).map(drop)?)
}

/// A runtime of its own keeps the lease alive while a script has the execution lock.
fn start_runtime() -> Result<Handle> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    spawn("etcd", move || runtime.block_on(std::future::pending()))?;
    Ok(handle)
}

/// The node's address by its settings. Unless they name a host, it is `host`.
fn announced(settings: &Settings, host: &str) -> Address {
    let hosts = [&*settings.cluster_announce_hostname, &settings.cluster_announce_ip, host];
    let or = |announced, own| if announced == 0 { own } else { announced };
    Address {
        host: hosts.into_iter().find(|host| !host.is_empty()).unwrap_or_default().to_owned(),
        port: or(settings.cluster_announce_port, settings.port),
        tls_port: or(settings.cluster_announce_tls_port, settings.tls_port),
    }
}

fn tend_forever(server: &Arc<Server>, workers: Handle) -> Option<()> {
    let node = Node::of(server)?;
    let registry = node.cluster.registry.as_ref()?;
    let (mut maps, mut probers) = (registry.changes(), Probers::new(server.clone(), workers));
    let (mut candidates, mut logged) = (Candidates::default(), String::new());
    loop {
        let _ = (node.cluster.runtime)
            .block_on(async { tokio::time::timeout(TICK, maps.changed()).await });
        if !registry.has_registered() {
            continue;
        }
        let outcome = claim(node).and_then(|()| {
            adoption::refresh(node);
            probers.keep_to(node.cluster.led_shard().as_deref());
            synced::tend(node, &mut candidates)?;
            hold::end_if_overdue(node)?;
            failover::replace_dead_primary(node)
        });
        let why = outcome.err().map(|error| format!("{error:#}")).unwrap_or_default();
        if !why.is_empty() && why != logged {
            tracing::warn!("cannot update the cluster's map: {why}");
        }
        logged = why;
    }
}

/// After a start, writes the shard's record before the node goes by it. That announces a new address,
/// and voids any write of the last process that has yet to reach etcd.
fn claim(node: Node<'_>) -> Result<()> {
    let Node { server, cluster } = node;
    let registry = cluster.registry()?;
    while !cluster.local.lock().has_claimed {
        let (map, identity) = (registry.map(), cluster.local.lock().identity);
        if let Ok(Some(shard)) = adoption::own_shard(&map, identity) {
            let mut new = Shard::clone(shard);
            let address = announced(&server.settings(), &shard.nodes[&cluster.node].host);
            new.nodes.insert(cluster.node, address);
            if !cluster.runtime.block_on(registry.write(&[Write::Shard(new)]))? {
                continue;
            }
        } else if cluster.view().standing == Standing::Unknown && map.id != identity.cluster {
            // The right etcd may yet come back.
            return Ok(());
        }
        cluster.local.lock().has_claimed = true;
    }
    Ok(())
}

/// Serves a connection that another node has turned to a purpose of its own.
pub async fn serve(node: Node<'_>, takeover: Takeover, socket: impl Stream) {
    let outcome = match takeover {
        Takeover::Probes { primary } => probes::echo(node.cluster, primary, socket).await,
        Takeover::Load { id, slots } => import::stage_for_primary(node, id, slots, socket).await,
    };
    if let Err(error) = outcome {
        tracing::debug!("a link from another node has ended: {error:#}");
    }
}
