//! Moving slots here from another shard.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use thermocline_proto::slot::SlotSet;
use thermocline_storage::FORMAT_VERSION;

use super::Attempt;
use super::feed::Feed;
use crate::cluster::hold::{self, Extent};
use crate::cluster::{Node, TICK};
use crate::replication::peer::{Peer, Reply};
use crate::state::cluster::map::{Id, Shard};
use crate::state::cluster::registry::Write;

/// The source holds once this few bytes of its stream are left, which take some milliseconds to apply.
/// If writers keep the gap wider, the limit doubles every second.
const LAG_MIN: u64 = 128 << 10;
const LAG_DOUBLINGS_MAX: u64 = 6;

/// How long the stream is applied between two requests for a hold, unless it pauses.
const CATCH_UP_TIME: Duration = Duration::from_millis(20);
const STREAM_PAUSE: Duration = Duration::from_millis(1);

/// Moves those of the shard's importing slots that one other shard owns.
pub(super) fn move_in(mut attempt: Attempt<'_>, shard: &Shard) -> Result<()> {
    let (Node { server, cluster }, started) = (attempt.node, Instant::now());
    let map = cluster.view().map.clone();
    let source = shard
        .importing
        .iter()
        .find_map(|slot| map.owner(slot))
        .context("the slots have no owner")?;
    let slots = shard.importing.intersection(&source.slots);
    attempt.source = Some((source.id, source.primary));

    let (settings, slots_text) = (server.settings(), slots.to_string());
    let connect = || attempt.wait(Peer::of_node(&settings, source.primary_address()));
    let mut link = connect()?;
    let primary = source.primary.to_string();
    let words =
        ["REPLCONF", "primary-id", &primary, "slots", &slots_text, "format", FORMAT_VERSION];
    attempt.wait(link.call(&words))?.text()?;
    // Clients send functions only to shards that have slots.
    let mut feed = Feed::load(&attempt, link, &slots, shard.slots.is_empty())?;
    cluster.import_progress.lock().is_following = true;

    let (mut control, loaded_at) = (connect()?, Instant::now());
    loop {
        let round = Instant::now();
        while feed.advance(STREAM_PAUSE)? && round.elapsed() < CATCH_UP_TIME {}
        let lag_max = LAG_MIN << loaded_at.elapsed().as_secs().min(LAG_DOUBLINGS_MAX);
        let (stream, offset_max) = (feed.stream.to_string(), (feed.offset() + lag_max).to_string());
        let words = ["CLUSTER", "HOLD-SLOTS", &slots_text, &stream, &offset_max];
        let reply = attempt.wait(control.call(&words))?;
        if let Reply::Null = reply {
            continue;
        }
        let ([revision, end], held_at) = (reply.fields()?, Instant::now());
        while feed.offset() < end.number()? {
            feed.advance(TICK)?;
        }
        if hand_over(&attempt, &slots, (source.id, revision.number()?))? {
            let (held_ms, total_ms) =
                (held_at.elapsed().as_millis(), started.elapsed().as_millis());
            tracing::info!(slots = slots.len(), from = %source.id, held_ms, total_ms, "slots have moved here");
            *cluster.import_progress.lock() = Default::default();
            return Ok(());
        }
    }
}

/// Takes the slots in etcd, unless either shard's record has changed since it began to hold them.
fn hand_over(
    attempt: &Attempt<'_>,
    slots: &SlotSet,
    (source, revision): (Id, u64),
) -> Result<bool> {
    let node = attempt.node;
    let held_source = || {
        let map = node.cluster.view().map.clone();
        map.shards.get(&source).filter(|shard| shard.revision == revision).cloned()
    };
    if held_source().is_none() {
        node.write(&[])?;
    }
    let Some(source) = held_source() else { return Ok(false) };
    let Some(own) =
        hold::begin(node, Extent::Slots(slots.clone()), |_, _| attempt.check().map(|()| true))?
    else {
        return Ok(false);
    };
    attempt.make_safe()?;
    let epoch = node.next_epoch();
    let (gained, importing) = (own.slots.union(slots), own.importing.difference(slots));
    node.write(&[
        Write::Shard(Shard {
            epoch,
            slots: source.slots.difference(slots),
            ..Shard::clone(&source)
        }),
        Write::Shard(Shard { epoch: epoch + 1, slots: gained, importing, ..Shard::clone(&own) }),
    ])
}
