//! Deletes what no moment within the retention needs.
//!
//! A server prunes its whole family, so that a failed primary's spans go too, and nothing else.

use std::collections::{BTreeSet, HashMap, HashSet};

use anyhow::{Result, bail};
use thermocline_proto::schema::archive::Head;
use thermocline_storage::{Micros, Position, fine_clock};

use super::inventory::{manifest, tips};
use super::layout::{self, Base, SpanId, hex};
use super::{Inventory, Objects};

const SECOND: Micros = 1_000_000;

/// A server that has written its head within this time counts as running.
const RUNNING_WITHIN: Micros = 4 * 3600 * SECOND;

/// A running server may be sending files that no base copy lists yet. They are spared for so long.
const SENDING_WITHIN: Micros = 86_400 * SECOND;

/// What must stay.
#[derive(Debug, Default, PartialEq)]
struct Needs {
    bases: BTreeSet<Base>,
    /// Each span, with the position from which its journal is needed.
    spans: HashMap<SpanId, Position>,
}

/// Prunes the family of the server whose span is `own`.
pub fn prune(objects: &Objects, inventory: &Inventory, own: &Head, with_files: bool) -> Result<()> {
    if let Some(fault) = inventory.faults.first() {
        bail!("nothing is pruned while a span has no head that can be read: {fault}");
    }
    let is_own = |family: &Vec<&Head>| family.iter().any(|head| head.id == own.id);
    let Some(family) = inventory.families().into_iter().find(is_own) else { return Ok(()) };
    let now = fine_clock();
    let mut running = tips(&family);
    running.retain(|head| head.end_time + RUNNING_WITHIN > now);
    // Where the servers disagree, the longest retention holds.
    let retention =
        |head: &&Head| if head.retention == 0 { Micros::MAX } else { head.retention * SECOND };
    let retention = running.iter().map(retention).max().unwrap_or(Micros::MAX);
    let needs = needs(inventory, &family, cutoff(inventory, &family, retention));

    // This order leaves no base copy without its files or its journal, and nothing without a head.
    let bases = family.iter().flat_map(|head| inventory.bases_of(head.id));
    let spare_bases = Vec::from_iter(bases.filter(|base| !needs.bases.contains(base)));
    if spare_bases.is_empty() && family.iter().all(|head| needs.spans.contains_key(&head.id)) {
        return Ok(());
    }
    objects.delete(spare_bases.iter().map(|base| base.object()))?;
    for origin in family.iter().map(|head| head.origin).collect::<BTreeSet<_>>() {
        let is_other = |head: &&Head| inventory.ancestry(head).all(|it| it.id != own.id);
        let is_shared = running.iter().any(|head| head.origin == origin && is_other(head));
        if origin == own.origin && !with_files {
            continue;
        }
        let mut listed = HashSet::new();
        for base in needs.bases.iter().filter(|it| inventory.heads[&it.span].origin == origin) {
            listed.extend(manifest(objects, *base)?.files.iter().map(layout::file_id));
        }
        objects.delete_under(&layout::files(origin), |name, object| {
            let is_young = object.last_modified.timestamp_micros() as Micros + SENDING_WITHIN > now;
            layout::file_id_of_piece(name).is_some_and(|id| !listed.contains(id))
                && !(is_shared && is_young)
        })?;
    }
    for head in family {
        match needs.spans.get(&head.id) {
            Some(&from) if from <= head.start => {}
            Some(&from) => objects.delete_under(&layout::journal(head.id), |name, _| {
                layout::parse_journal_piece(name).is_some_and(|piece| piece.end <= from)
            })?,
            None => {
                objects.delete_under(&hex(head.id), |name, _| name != layout::HEAD)?;
                objects.delete([layout::head(head.id)])?;
            }
        }
    }
    Ok(())
}

/// The earliest moment that must stay restorable. Only time that can be restored counts. So nothing
/// is deleted at once after a long pause, or while new base copies keep failing.
fn cutoff(inventory: &Inventory, family: &[&Head], mut retention: Micros) -> Micros {
    let restorable =
        family.iter().filter(|head| inventory.routes(head, Micros::MAX).next().is_some());
    let mut times = Vec::from_iter(restorable.map(|head| head.role_since..head.end_time));
    times.sort_by_key(|time| time.end);
    let mut reached = Micros::MAX;
    for time in times.into_iter().rev() {
        let end = time.end.min(reached);
        let length = end.saturating_sub(time.start);
        if length >= retention {
            return end - retention;
        }
        retention -= length;
        reached = reached.min(time.start);
    }
    0
}

fn needs(inventory: &Inventory, family: &[&Head], cutoff: Micros) -> Needs {
    let mut needs = Needs::default();
    let mut keep = |span, from: Position| {
        needs.spans.entry(span).and_modify(|it| *it = from.min(*it)).or_insert(from);
    };
    for head in family.iter().filter(|head| head.end_time >= cutoff) {
        let to_first_moment = inventory.routes(head, cutoff.max(head.start_time)).next();
        match to_first_moment.or_else(|| inventory.routes(head, Micros::MAX).last()) {
            Some(route) => {
                route.legs.into_iter().for_each(|(span, positions)| keep(span, positions.start));
            }
            None => keep(head.id, head.start),
        }
    }
    for (span, from) in &needs.spans {
        needs.bases.extend(inventory.bases_of(*span).filter(|base| base.position >= *from));
    }
    needs
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A span whose positions equal its times.
    fn span(id: SpanId, parent: SpanId, start: u64, role_since: u64, end: u64) -> Head {
        let (start_time, end_time, continues_parent) = (start, end, parent > 0);
        let blank = Head::default();
        Head { id, parent, continues_parent, start, end, start_time, end_time, role_since, ..blank }
    }

    #[test]
    fn time_without_a_server_does_not_count_and_the_last_base_before_the_cutoff_stays() {
        let heads = [span(1, 0, 0, 0, 100), span(2, 1, 100, 900, 910), span(3, 0, 0, 0, 40)];
        let base = |span, at| Base { span, position: at, time: at };
        let inventory = Inventory {
            heads: heads.iter().map(|head| (head.id, head.clone())).collect(),
            bases: [base(1, 0), base(1, 50), base(1, 90), base(3, 0)].into(),
            faults: Vec::new(),
        };
        let family = Vec::from_iter(&heads);
        assert_eq!([5, 30, 200].map(|it| cutoff(&inventory, &family, it)), [905, 80, 0]);
        let without_base = span(4, 0, 910, 910, 2000);
        assert_eq!(cutoff(&inventory, &[&family[..], &[&without_base]].concat(), 5), 905);
        let spans = [(1, 50), (2, 100)].into();
        let bases = [base(1, 50), base(1, 90)].into();
        assert_eq!(needs(&inventory, &family, 80), Needs { bases, spans });
        assert_eq!(needs(&inventory, &family, 905).bases, [base(1, 90)].into());
        assert_eq!(needs(&inventory, &family, 0).bases, inventory.bases);
    }
}
