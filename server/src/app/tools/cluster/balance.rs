//! Moving slots between shards.

use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use thermocline_proto::slot::SlotSet;

use super::nodes::Nodes;
use super::plan::{self, Move};
use crate::cluster::changes::Change;
use crate::cluster::report::Report;
use crate::settings::Primary;
use crate::state::cluster::map::{Id, Shard};
use crate::sys::memory::for_people;

/// The slots whose sizes one request asks for, so that none runs long.
const SLOTS_PER_REQUEST: usize = 256;

/// A move is given up after this many attempts. With the pauses between them, they outlast a failover.
pub(super) const FAILURES_MAX: u32 = 10;

/// Evens out the shards' bytes, or else empties the one that is `leaving`.
pub(super) fn rebalance(nodes: &mut Nodes, existing: &Primary, leaving: Option<Id>) -> Result<()> {
    for shard in nodes.map(existing)?.shards.values().filter(|it| !it.importing.is_empty()) {
        println!("Finishing an earlier move to {}", shard.primary_address());
        wait_for_move(nodes, existing, shard.id)?;
    }
    nodes.wait_for_agreement(existing)?;
    let shards = Vec::from_iter(nodes.map(existing)?.shards.into_values());
    let sizes = shards.iter().map(|shard| slot_sizes(nodes, shard)).collect::<Result<Vec<_>>>()?;
    let moves = plan::rebalance(&sizes, shards.iter().position(|it| Some(it.id) == leaving));
    let (started, count) = (Instant::now(), moves.len());
    let mut moved = SlotSet::default();
    for (number, Move { from, to, slots, bytes }) in (1..).zip(moves) {
        let (from, to, size) = (&shards[from], &shards[to], for_people(bytes as usize));
        let (source, target) = (from.primary_address(), to.primary_address());
        println!(
            "Move {number} of {count}: {} slots, about {size}, from {source} to {target}",
            slots.len()
        );
        nodes.change(existing, &Change::Import { shard: to.id, slots: slots.clone() })?;
        wait_for_move(nodes, existing, to.id)?;
        let map = nodes.map(existing)?;
        let has_arrived = map.shards.get(&to.id).is_some_and(|it| slots.is_subset(&it.slots));
        anyhow::ensure!(has_arrived, "the move was cancelled");
        moved = moved.union(&slots);
    }
    nodes.wait_for_agreement(existing)?;
    match moved.len() {
        0 => println!("The shards are balanced already."),
        slots => println!("Moved {slots} slots in {:.1} s.", started.elapsed().as_secs_f64()),
    }
    Ok(())
}

fn slot_sizes(nodes: &mut Nodes, shard: &Shard) -> Result<Vec<(u16, u64)>> {
    let (primary, mut sizes) = (nodes.endpoint(shard.primary_address()), Vec::new());
    for range in shard.slots.ranges() {
        for page in Vec::from_iter(range).chunks(SLOTS_PER_REQUEST) {
            let [first, last] = [page[0], page[page.len() - 1]].map(|slot| slot.to_string());
            let reply = nodes.call(&primary, &["CLUSTER", "SLOT-SIZES", &first, &last])?;
            for (slot, bytes) in page.iter().zip(reply.list()?) {
                sizes.push((*slot, bytes.number()?));
            }
        }
    }
    Ok(sizes)
}

/// The report of a shard's primary, whichever node that is by now.
pub(super) fn primary_report(
    nodes: &mut Nodes,
    existing: &Primary,
    shard: Id,
) -> Result<(Shard, Report)> {
    let shard = Shard::clone(nodes.map(existing)?.shards.get(&shard).context("the shard is gone")?);
    let report = nodes.sound_report(&nodes.endpoint(shard.primary_address()))?;
    Ok((shard, report))
}

fn wait_for_move(nodes: &mut Nodes, existing: &Primary, shard: Id) -> Result<()> {
    nodes.wait(|nodes| {
        let (shard, Report { import, .. }) = primary_report(nodes, existing, shard)?;
        if let Some(error) = import.last_error.as_ref().filter(|_| import.failures >= FAILURES_MAX)
        {
            nodes.change(existing, &Change::CancelImport(shard.id))?;
            return Ok(Err(anyhow!(
                "the slots stay where they were, since the move fails: {error}"
            )));
        }
        Ok(Ok((!shard.importing.is_empty()).then(|| import.to_string())))
    })
}
