//! Copying slots to a shard while their source goes on serving them.
//!
//! The shard's primary asks the source for a full copy and its stream, as a replica would. It stages the
//! keys of the slots, as do its own replicas, and then has them all attach their loads at one point of its
//! own stream. From there it applies the source's writes to those slots, and passes them on. The slots stay
//! hidden until etcd gives them to the shard, so an attempt that fails leaves only garbage.

mod feed;
mod filter;
mod following;
mod moving;
mod replicas;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Result, anyhow};
use thermocline_proto::request::encode;
use thermocline_proto::slot::SlotSet;

pub use self::following::read_layout;
pub(super) use self::replicas::stage_for_primary;
use super::{Node, TICK};
use crate::applier::Applier;
use crate::state::clients::Client;
use crate::state::cluster::map::{Id, Shard};
use crate::state::cluster::{ATTACH, DISCARD, ImportProgress};

const RETRY_MIN: Duration = Duration::from_millis(100);

/// Each attempt costs the source a snapshot, so the pause doubles with each failure, up to this.
const RETRY_MAX: Duration = Duration::from_secs(5);

/// Imports what the shard's record asks for, and discards the slots that it does not own, for ever.
pub(super) fn run(node: Node<'_>) -> Option<()> {
    let (cluster, mut maps) = (node.cluster, node.cluster.registry.as_ref()?.changes());
    let (mut tidied_at, mut pause) = (None, RETRY_MIN);
    loop {
        // The era is read first, so that a change of the record after it ends the attempt.
        let attempt =
            Attempt { node, era: cluster.import_era(), source: None, is_over: false.into() };
        let local = cluster.local.lock();
        // During a hold it is not known who owns the slots.
        let shard = cluster.led_shard().filter(|_| local.hold.is_none());
        drop(local);
        let outcome = match shard {
            Some(shard) if tidied_at != Some(shard.revision) => {
                attempt.discard_strays(&shard).map(|()| tidied_at = Some(shard.revision))
            }
            Some(shard) if shard.follows.is_some() => following::follow(&attempt, &shard),
            Some(shard) if !shard.importing.is_empty() => moving::move_in(attempt, &shard),
            _ => {
                *cluster.import_progress.lock() = ImportProgress::default();
                let _ = (cluster.runtime)
                    .block_on(async { tokio::time::timeout(TICK, maps.changed()).await });
                pause = RETRY_MIN;
                continue;
            }
        };
        if let Err(error) = outcome {
            let why = format!("{error:#}");
            tracing::warn!("an import of slots has stopped: {why}");
            let mut progress = cluster.import_progress.lock();
            let failures = progress.failures + 1;
            *progress = ImportProgress { failures, last_error: Some(why), ..Default::default() };
            drop(progress);
            std::thread::sleep(pause);
            (tidied_at, pause) = (None, RETRY_MAX.min(2 * pause));
        }
    }
}

/// One try at an import. It is abandoned as soon as anything that it rests on changes.
struct Attempt<'s> {
    node: Node<'s>,
    era: u64,
    /// The shard that it copies from, and that shard's primary.
    source: Option<(Id, Id)>,
    is_over: AtomicBool,
}

impl<'s> Attempt<'s> {
    fn check(&self) -> Result<()> {
        let cluster = self.node.cluster;
        let has_source = self.source.is_none_or(|(shard, primary)| {
            cluster.view().map.shards.get(&shard).is_some_and(|shard| shard.primary == primary)
        });
        anyhow::ensure!(has_source, "the source has another primary");
        let is_wanted = cluster.import_era() == self.era && !self.is_over.load(Relaxed);
        anyhow::ensure!(is_wanted, "it was overtaken by a flush, or by a change to the shard");
        Ok(())
    }

    /// Blocks until `work` is done, or the attempt is abandoned.
    fn wait<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.node.cluster.runtime.block_on(async {
            let mut work = std::pin::pin!(work);
            loop {
                self.check()?;
                if let Ok(outcome) = tokio::time::timeout(TICK, &mut work).await {
                    return outcome;
                }
            }
        })
    }

    fn applier(&self) -> Applier<'s> {
        Applier::for_import(self.node.server, Client::internal(self.node.server), self.era)
    }

    /// Runs a command here, and on the shard's replicas.
    fn apply(&self, words: &[&[u8]]) -> Result<()> {
        let mut applier = self.applier();
        encode(words.iter().copied(), applier.input());
        Ok(applier.apply().map(drop)?)
    }

    /// Blocks until all that was applied would survive a power cut, and a failover.
    fn make_safe(&self) -> Result<()> {
        let Node { server, cluster } = self.node;
        server.store.sync();
        self.wait(async { cluster.gate.drain(&server.store).await.map_err(|error| anyhow!(error)) })
    }

    fn attach(&self, load: Id) -> Result<()> {
        self.apply(&[ATTACH.as_bytes(), load.to_string().as_bytes()])
    }

    /// Deletes the keys of slots that have left, or whose import has failed.
    fn discard_strays(&self, shard: &Shard) -> Result<()> {
        let occupied = self.node.server.store.lock().occupied_slots();
        if occupied.is_subset(&shard.slots) {
            return Ok(());
        }
        let foreign = SlotSet::all().difference(&shard.slots);
        let [slots, epoch] = [foreign.to_string(), shard.epoch.to_string()];
        self.apply(&[DISCARD.as_bytes(), slots.as_bytes(), epoch.as_bytes()])
    }
}
