//! The cluster's keys in etcd, and a node's copy of them.
//!
//! ```text
//! /thermocline/NAME/cluster      the cluster's id
//! /thermocline/NAME/shards/ID    a shard, as JSON
//! /thermocline/NAME/nodes/ID     a running node's place, under its lease
//! ```
//!
//! The copy is always the whole map as of one revision, so it never shows a slot with two owners.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::map::{Id, Map, Presence, Shard};
use crate::io::etcd::{Etcd, Pair};
use crate::settings::Settings;
use crate::settings::text_file::printable;

const RENEWALS_PER_LEASE: u32 = 3;

/// The longest pause after a failure. A random part of it is taken, so that nodes do not come back at once.
const RETRY_MAX: Duration = Duration::from_millis(200);

/// One part of a change to the map. It fails if its key has been written since it was read.
pub enum Write {
    Shard(Shard),
    Removal(Arc<Shard>),
    /// Part of each change in which a node joins or leaves, so that none joins two shards.
    Membership {
        cluster: Id,
        revision: u64,
    },
}

pub struct Registry {
    etcd: Etcd,
    prefix: String,
    node: Id,
    place: String,
    lease_time: Duration,
    map: watch::Sender<Arc<Map>>,
    /// This process has held the node's key, so no other was running as this node then.
    has_registered: AtomicBool,
    trouble: Mutex<Option<String>>,
}

impl Registry {
    pub fn new(settings: &Settings, node: Id) -> Result<Self> {
        let lease_time = settings.node_timeout();
        let machine = rustix::system::uname().nodename().to_string_lossy().into_owned();
        Ok(Self {
            etcd: Etcd::new(settings, lease_time * 3 / 4)?,
            prefix: format!("/thermocline/{}/", settings.cluster_name),
            node,
            place: format!("{machine}:{}", settings.port.max(settings.tls_port)),
            lease_time,
            map: watch::Sender::default(),
            has_registered: false.into(),
            trouble: Some("etcd has not answered yet".to_owned()).into(),
        })
    }

    pub fn map(&self) -> Arc<Map> {
        self.map.borrow().clone()
    }

    pub fn changes(&self) -> watch::Receiver<Arc<Map>> {
        self.map.subscribe()
    }

    pub fn has_registered(&self) -> bool {
        self.has_registered.load(Relaxed)
    }

    /// Why the copy may be out of date.
    pub fn trouble(&self) -> Option<String> {
        self.trouble.lock().clone()
    }

    /// Makes all the writes or none, and tells which. Either way the copy is then up to date. After an
    /// error the outcome is unknown: they may even take effect later, until one of their keys is written.
    pub async fn write(&self, writes: &[Write]) -> Result<bool> {
        let pair = |key: String, value, revision| Pair {
            key: self.prefix.clone() + &key,
            value,
            lease: 0,
            revision,
        };
        let mut pairs = Vec::new();
        for write in writes {
            pairs.push(match write {
                Write::Shard(shard) => {
                    let value = serde_json::to_vec(shard)?;
                    pair(format!("shards/{}", shard.id), Some(value), shard.revision)
                }
                Write::Removal(shard) => pair(format!("shards/{}", shard.id), None, shard.revision),
                Write::Membership { cluster, revision } => {
                    pair("cluster".into(), Some(cluster.to_string().into()), *revision)
                }
            });
        }
        self.swap(&pairs).await
    }

    async fn swap(&self, pairs: &[Pair]) -> Result<bool> {
        let before = self.map.borrow().revision;
        let (is_done, listing) = self.etcd.swap(pairs, &self.prefix).await?;
        let mut new = Map { store: listing.store, revision: listing.revision, ..Map::default() };
        listing.pairs.into_iter().try_for_each(|pair| self.enter(&mut new, pair))?;
        // The watch may have overtaken the reply. But a reply that is older than its own request comes
        // from an etcd that was restored or replaced.
        self.map.send_if_modified(|map| {
            let is_news = !(before..=map.revision).contains(&new.revision);
            is_news.then(|| *map = Arc::new(new)).is_some()
        });
        Ok(is_done)
    }

    fn enter(&self, map: &mut Map, Pair { key, value, lease, revision }: Pair) -> Result<()> {
        let damaged = || format!("etcd's key {} is damaged", printable(key.as_bytes()));
        let name = key.strip_prefix(&self.prefix).unwrap_or_default();
        let (kind, id) = name.split_once('/').unwrap_or((name, ""));
        match (kind, Id::parse(id.as_bytes()), value) {
            ("cluster", None, value) => {
                map.membership_revision = if value.is_some() { revision } else { 0 };
                map.id = value.map(|id| Id::parse(&id).with_context(damaged)).transpose()?;
            }
            ("shards", Some(id), Some(value)) => {
                let shard: Shard = serde_json::from_slice(&value).with_context(damaged)?;
                ensure!(shard.id == id && shard.is_sound(), damaged());
                map.shards.insert(id, Arc::new(Shard { revision, ..shard }));
            }
            ("shards", Some(id), None) => drop(map.shards.remove(&id)),
            ("nodes", Some(id), Some(place)) => {
                map.present.insert(id, Presence { place: printable(&place), lease, revision });
            }
            ("nodes", Some(id), None) => drop(map.present.remove(&id)),
            _ => {}
        }
        Ok(())
    }

    /// Keeps the copy up to date and the node's lease alive, for ever.
    pub async fn run(&self) {
        let (mut lease, mut is_logged) = (None, false);
        loop {
            let Err(error) = self.stay_connected(&mut lease).await;
            let why = format!("{error:#}");
            let was_well = self.trouble.lock().replace(why.clone()).is_none();
            if !std::mem::replace(&mut is_logged, true) || was_well {
                tracing::warn!("the cluster's map cannot be followed: {why}");
            }
            sleep(RETRY_MAX.mul_f32(fastrand::f32())).await;
        }
    }

    async fn stay_connected(&self, lease: &mut Option<u64>) -> Result<Infallible> {
        self.swap(&[]).await?;
        tokio::select! {
            failure = self.follow() => failure,
            failure = self.stay_present(lease) => failure,
        }
    }

    async fn follow(&self) -> Result<Infallible> {
        let mut watch = self.etcd.watch(&self.prefix, self.map().revision).await?;
        loop {
            if !self.etcd.vouches_for(&watch) {
                watch = self.etcd.watch(&self.prefix, self.map().revision).await?;
            }
            let Ok(changes) = timeout(self.lease_time, watch.next()).await else { continue };
            let (changes, mut outcome) = (changes?, Ok(()));
            self.map.send_if_modified(|map| {
                let known = map.revision;
                let Some(last) = changes.last().map(|it| it.revision).filter(|it| *it > known)
                else {
                    return false;
                };
                let mut new = Map { revision: last, ..Map::clone(map) };
                let mut news = changes.into_iter().filter(|change| change.revision > known);
                outcome = news.try_for_each(|change| self.enter(&mut new, change));
                outcome.is_ok().then(|| *map = Arc::new(new)).is_some()
            });
            outcome?;
        }
    }

    async fn stay_present(&self, lease: &mut Option<u64>) -> Result<Infallible> {
        loop {
            // Some versions of etcd renew a lease that they have revoked, so the key must be there too.
            let presence = self.map().present.get(&self.node).cloned();
            let own = lease.filter(|own| presence.as_ref().is_some_and(|it| it.lease == *own));
            match own {
                Some(own) if self.etcd.renew_lease(own).await? => {}
                _ => *lease = Some(self.register(presence).await?),
            }
            if self.trouble.lock().take().is_some() {
                tracing::info!("in touch with etcd");
            }
            sleep(self.lease_time / RENEWALS_PER_LEASE).await;
        }
    }

    async fn register(&self, earlier: Option<Presence>) -> Result<u64> {
        if let Some(Presence { place, .. }) = earlier.as_ref().filter(|it| it.place != self.place) {
            bail!("this node is also running at {place}: is one directory a copy of the other?");
        }
        let lease = self.etcd.grant_lease(self.lease_time.as_secs_f64().ceil() as u64).await?;
        let key = format!("{}nodes/{}", self.prefix, self.node);
        let revision = earlier.map_or(0, |it| it.revision);
        let pair = Pair { key, value: Some(self.place.clone().into()), lease, revision };
        ensure!(self.swap(&[pair]).await?, "the node's key has changed while it was registering");
        self.has_registered.store(true, Relaxed);
        self.map.send_modify(|_| {});
        Ok(lease)
    }
}
