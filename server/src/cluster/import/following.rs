//! Copying the shard's slots from a Redis Cluster, and following that until the switch.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use thermocline_proto::slot::{SLOT_COUNT, SlotSet};
use thermocline_storage::ReplicationId;

use super::Attempt;
use super::feed::Feed;
use crate::cluster::{Node, TICK};
use crate::replication::peer::Peer;
use crate::settings::{Primary, Settings, host_name};
use crate::state::cluster::map::{Address, Shard};
use crate::state::cluster::registry::Write;

/// How often the source's map is read again. Any change to the shard's part of it starts the copy afresh.
const SURVEY_PERIOD: Duration = Duration::from_millis(500);

/// The source's primaries, by host and port, each with those of the shard's slots that it owns.
type Layout = BTreeMap<(String, u16), SlotSet>;

/// A primary of the source, and how far its stream is applied.
struct Link {
    control: Peer,
    stream: ReplicationId,
}

pub(super) fn follow(attempt: &Attempt<'_>, shard: &Shard) -> Result<()> {
    let Node { server, cluster } = attempt.node;
    let seeds = &shard.follows.as_ref().context("there is no source")?.seeds;
    let settings = server.settings().for_cluster_source();
    let layout = attempt.wait(survey(&settings, seeds, &shard.slots))?;
    let offsets = Vec::from_iter(layout.values().map(|_| AtomicU64::new(0)));
    let failure = parking_lot::Mutex::new(None);
    std::thread::scope(|threads| {
        let start_links = || {
            let mut links = Vec::new();
            // One copy is loaded at a time, within one load's share of the memory.
            for (((host, port), slots), offset) in layout.iter().zip(&offsets) {
                let address = Primary { host: host.clone(), port: *port };
                let connect = || attempt.wait(Peer::of_server(&settings, &address));
                let mut feed = Feed::load(attempt, connect()?, slots, links.is_empty())
                    .with_context(|| format!("cannot copy from {host}:{port}"))?;
                links.push(Link { control: connect()?, stream: feed.stream });
                let failure = &failure;
                std::thread::Builder::new().name("import".into()).spawn_scoped(
                    threads,
                    move || {
                        let error = loop {
                            offset.store(feed.offset(), Relaxed);
                            if let Err(error) = feed.advance(TICK) {
                                break error;
                            }
                        };
                        if !attempt.is_over.swap(true, Relaxed) {
                            *failure.lock() = Some(error);
                        }
                    },
                )?;
            }
            anyhow::Ok(links)
        };
        let outcome = start_links().and_then(|mut links| {
            loop {
                let is_ending =
                    cluster.view().shard.follows.as_ref().is_some_and(|it| it.is_ending);
                for (link, offset) in links.iter_mut().zip(&offsets) {
                    attempt.wait(link.catch_up(offset))?;
                }
                let is_same = attempt.wait(survey(&settings, seeds, &shard.slots))? == layout;
                ensure!(is_same, "the source has moved slots or failed over");
                if is_ending {
                    return attempt.make_safe();
                }
                let mut progress = cluster.import_progress.lock();
                (progress.is_following, progress.failures, progress.last_error) = (true, 0, None);
                drop(progress);
                std::thread::sleep(SURVEY_PERIOD);
            }
        });
        attempt.is_over.store(true, Relaxed);
        outcome
    })
    .map_err(|error| failure.lock().take().unwrap_or(error))?;

    // Nothing more is applied by now, so clients may write.
    while cluster.import_era() == attempt.era {
        let shard = Shard { follows: None, ..Shard::clone(&cluster.view().shard) };
        if attempt.node.write(&[Write::Shard(shard)])? {
            tracing::info!("the shard has stopped following the Redis Cluster, and takes writes");
        }
    }
    Ok(())
}

impl Link {
    /// Waits until all that the source has written by now is applied.
    async fn catch_up(&mut self, applied: &AtomicU64) -> Result<()> {
        let (stream, end) = self.control.replication_offset().await?;
        ensure!(stream == self.stream.to_string(), "the source's replication stream has changed");
        while applied.load(Relaxed) < end {
            tokio::time::sleep(TICK / 10).await;
        }
        Ok(())
    }
}

/// Asks the first of the seeds that answers who owns `wanted`.
async fn survey(settings: &Settings, seeds: &[Address], wanted: &SlotSet) -> Result<Layout> {
    let mut outcome = Err(anyhow!("the source has no nodes"));
    for seed in seeds {
        let address = seed.endpoint(settings.links_use_tls());
        outcome = async {
            read_layout(&mut Peer::of_server(settings, &address).await?, &seed.host).await
        }
        .await
        .with_context(|| format!("cannot read the slots of {seed}"));
        if outcome.is_ok() {
            break;
        }
    }
    let mut layout = outcome?;
    layout.retain(|_, slots| {
        *slots = slots.intersection(wanted);
        !slots.is_empty()
    });
    Ok(layout)
}

/// Reads `CLUSTER SLOTS`. A node that does not know its own address is at `own_host`.
pub async fn read_layout(peer: &mut Peer, own_host: &str) -> Result<Layout> {
    let mut layout = Layout::new();
    for entry in peer.call(&["CLUSTER", "SLOTS"]).await?.list()? {
        let [first, last, primary, ..] = entry.list()? else {
            anyhow::bail!("a range has no node")
        };
        let [host, port, ..] = primary.list()? else { anyhow::bail!("a node has no address") };
        let host = host.text().ok().and_then(host_name).unwrap_or(own_host).to_owned();
        let range: SlotSet = format!("{}-{}", first.number()?, last.number()?).parse()?;
        let slots = layout.entry((host, port.number()?.try_into()?)).or_default();
        *slots = slots.union(&range);
    }
    let covered: usize = layout.values().map(SlotSet::len).sum();
    ensure!(covered == usize::from(SLOT_COUNT), "only {covered} of its slots have an owner");
    Ok(layout)
}
