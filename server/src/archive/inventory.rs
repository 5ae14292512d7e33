//! The spans and base copies that an archive holds, and how they depend on each other.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::iter::successors;
use std::ops::Range;

use anyhow::{Context, Result};
use prost::Message;
use thermocline_proto::schema::archive::{Head, Manifest};
use thermocline_storage::{Micros, Position};

use super::Objects;
use super::layout::{self, Base, SpanId, hex, parse_hex};

#[derive(Default)]
pub struct Inventory {
    pub(super) heads: BTreeMap<SpanId, Head>,
    pub(super) bases: BTreeSet<Base>,
    /// What is wrong with each span whose head cannot be read.
    pub faults: Vec<String>,
}

/// A way to restore: a base copy, and then these positions of these spans.
#[derive(Debug, PartialEq)]
pub struct Route {
    pub base: Base,
    pub legs: Vec<(SpanId, Range<Position>)>,
}

impl Inventory {
    pub fn read(objects: &Objects) -> Result<Self> {
        let mut inventory = Self::default();
        let mut spans = Vec::new();
        for span in objects.children("")?.folders.iter().filter_map(|name| parse_hex(name)) {
            let names = objects.children(&hex(span))?.objects;
            inventory.bases.extend(names.iter().filter_map(|name| Base::parse(span, name)));
            // A head is written first and deleted last. A crash may leave an empty folder, though.
            let mut is_used = names.iter().any(|name| name == layout::HEAD);
            if !is_used {
                objects.each(&hex(span), |_, _| {
                    is_used = true;
                    Ok(())
                })?;
            }
            spans.extend(is_used.then_some(span));
        }
        for (span, bytes) in
            spans.iter().zip(objects.get_each(spans.iter().map(|it| layout::head(*it))))
        {
            match bytes.and_then(|bytes| Ok(Head::decode(&*bytes)?)) {
                Ok(head) => drop(inventory.heads.insert(*span, head)),
                Err(error) => inventory.faults.push(format!("{error:#}")),
            }
        }
        Ok(inventory)
    }

    pub fn is_empty(&self) -> bool {
        self.heads.is_empty() && self.faults.is_empty()
    }

    /// A span and those that came before it, newest first.
    pub(super) fn ancestry<'a>(&'a self, head: &'a Head) -> impl Iterator<Item = &'a Head> {
        successors(Some(head), |head| self.heads.get(&head.parent))
    }

    /// The part of the ancestry through which the journal has no break.
    pub(super) fn chain<'a>(&'a self, head: &'a Head) -> impl Iterator<Item = &'a Head> {
        successors(Some(head), |head| {
            self.heads.get(&head.parent).filter(|_| head.continues_parent)
        })
    }

    pub(super) fn bases_of(&self, span: SpanId) -> impl DoubleEndedIterator<Item = Base> {
        let base = |number| Base { span, position: number, time: number };
        self.bases.range(base(0)..=base(u64::MAX)).copied()
    }

    /// The ways to reach the moment `until` of a span, the shortest first.
    pub(super) fn routes<'a>(
        &'a self,
        head: &'a Head,
        until: Micros,
    ) -> impl Iterator<Item = Route> {
        let mut later: Vec<(SpanId, Range<Position>)> = Vec::new();
        self.chain(head).flat_map(move |span| {
            // The parent goes on beyond here if the child ran on a copy of its directory.
            let end = later.last().map_or(span.end, |(_, positions)| positions.start);
            let route = |base: Base| {
                let legs =
                    [(span.id, base.position..end)].into_iter().chain(later.iter().rev().cloned());
                Route { base, legs: legs.collect() }
            };
            let bases = self.bases_of(span.id).rev();
            let routes = Vec::from_iter(
                bases.filter(|it| it.position <= end && it.time <= until).map(route),
            );
            later.push((span.id, span.start..end));
            routes
        })
    }

    /// The spans, in groups that hold the same data: that of one server, its replicas, and their copies.
    pub(super) fn families(&self) -> Vec<Vec<&Head>> {
        let mut families: Vec<(HashSet<String>, Vec<&Head>)> = Vec::new();
        for head in self.heads.values() {
            let own =
                Vec::from_iter(head.replication_ids.iter().cloned().chain([hex(head.origin)]));
            let (mut marks, mut heads) = (HashSet::new(), Vec::new());
            for related in families.extract_if(.., |it| own.iter().any(|mark| it.0.contains(mark)))
            {
                marks.extend(related.0);
                heads.extend(related.1);
            }
            marks.extend(own);
            heads.push(head);
            families.push((marks, heads));
        }
        let mut families = Vec::from_iter(families.into_iter().map(|(_, heads)| heads));
        families.iter_mut().for_each(|heads| heads.sort_by_key(|head| head.start_time));
        families.sort_by_key(|heads| heads[0].start_time);
        families
    }
}

/// The spans of `family` that no other follows. One that has gone on beyond the start of its children
/// counts too, since they ran on copies of its directory.
pub(super) fn tips<'a>(family: &[&'a Head]) -> Vec<&'a Head> {
    let mut followed_at = HashMap::new();
    for head in family {
        let time = followed_at.entry(head.parent).or_default();
        *time = head.start_time.max(*time);
    }
    let is_tip = |head: &&Head| followed_at.get(&head.id).is_none_or(|time| *time < head.end_time);
    family.iter().copied().filter(is_tip).collect()
}

pub(super) fn manifest(objects: &Objects, base: Base) -> Result<Manifest> {
    Manifest::decode(&*objects.get(base.object())?).with_context(|| base.object())
}
