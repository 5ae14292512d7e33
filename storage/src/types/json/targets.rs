//! The matches of a path, in an order in which they can be edited.
//!
//! An edit shifts only what follows it. So the matches are all found first, and then handed out from
//! the document's end to its start. They are sorted on disk if they are many.

use thermocline_proto::json::Kind;
use thermocline_proto::json::path::Step;

use super::link::Link;
use super::node::{Home, Place};
use super::search::Address;
use super::{Edit, Json, Node};
use crate::base::error::{Result, Stop};
use crate::base::row::read_u64;
use crate::engine::sorter::{Sorted, Sorter};
use crate::engine::txn::view::View;

/// A value to edit. It stays valid through edits within it and after it.
#[derive(Clone, Debug)]
pub struct Target {
    /// Its number among the matches, in the order of a reply.
    pub index: u64,
    pub(super) address: Address,
    /// Where it starts, unless the document's count of moves is no longer this one.
    pub(super) place: Place,
    pub(super) moves: u64,
}

/// What becomes of a match that lies within another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Nested {
    /// It comes before the other.
    First,
    /// It is left out, and so is a repeat. This is for edits that do away with the other.
    Skipped,
}

pub struct Targets {
    /// How many matches there are, with those that are skipped.
    pub count: u64,
    only: Option<Target>,
    sorted: Option<Sorted>,
    nested: Nested,
    last: Option<Address>,
    moves: u64,
}

/// Sorts after every rank in a key, as a match does after those within it.
const AFTER_RANKS: u32 = u32::MAX;

impl Target {
    /// Adds a record: the ranks in descending order, then the index and the place.
    fn push_to(&self, view: &mut View<'_>, sorter: &mut Sorter, nested: Nested) -> Result<()> {
        let ranks = self.address.iter().map(|rank| AFTER_RANKS - 1 - rank);
        let end = (nested == Nested::First).then_some(AFTER_RANKS);
        let key: Vec<_> = ranks.chain(end).flat_map(u32::to_be_bytes).collect();
        let mut value = [self.index, self.place.start as u64].map(u64::to_be_bytes).concat();
        if let Home::Item(link, rank) = self.place.home {
            value.extend(rank.to_be_bytes());
            value.extend(link.text());
        }
        sorter.push(view, &[&key], &value)
    }

    fn of_record(key: &[u8], value: &[u8], moves: u64) -> Self {
        let ranks = key.as_chunks().0.iter().map(|rank| u32::from_be_bytes(*rank));
        let address = ranks.filter_map(|rank| (AFTER_RANKS - 1).checked_sub(rank)).collect();
        let link = value.get(24..).and_then(Link::read);
        let home = link.map_or(Home::Body, |link| Home::Item(link, read_u64(&value[16..])));
        let place = Place { home, start: read_u64(&value[8..]) as usize };
        Self { index: read_u64(value), address, place, moves }
    }
}

impl Targets {
    #[inline]
    pub fn take_next(&mut self) -> Result<Option<Target>> {
        let Some(sorted) = &mut self.sorted else { return Ok(self.only.take()) };
        while let Some((key, value)) = sorted.next_record()? {
            let target = Target::of_record(key, value, self.moves);
            if self.nested == Nested::Skipped {
                if self.last.as_ref().is_some_and(|last| target.address.starts_with(last)) {
                    continue;
                }
                self.last = Some(target.address.clone());
            }
            return Ok(Some(target));
        }
        Ok(None)
    }
}

impl Json {
    #[inline]
    pub fn targets(
        &self,
        view: &mut View<'_>,
        steps: &[Step<'_>],
        nested: Nested,
    ) -> Edit<Targets> {
        let mut count = 0;
        let mut only: Option<Target> = None;
        let mut sorter = None;
        self.search::<super::EditError>(view, steps, &mut |view, node, address| {
            let target = Target {
                index: count,
                address: address.into(),
                place: node.place,
                moves: self.moves,
            };
            count += 1;
            if count == 1 {
                only = Some(target);
            } else {
                let sorter = sorter.get_or_insert_with(|| Sorter::new(view));
                for target in only.take().into_iter().chain([target]) {
                    target.push_to(view, sorter, nested)?;
                }
            }
            Ok(std::ops::ControlFlow::Continue(()))
        })?;
        let sorted = sorter.map(|sorter| sorter.finish(view)).transpose()?;
        Ok(Targets { count, only, sorted, nested, last: None, moves: self.moves })
    }

    /// The member of an object that has this name, as canonical text spells it between the quotes.
    pub fn member(
        &self,
        view: &mut View<'_>,
        object: &Target,
        name: &[u8],
    ) -> Result<Option<Target>> {
        self.read(view, object, |view, node| {
            node.member(view, name, |_, member| {
                let mut address = object.address.clone();
                address.push(member.rank as u32);
                Ok(Target { index: 0, address, place: member.value.place, moves: self.moves })
            })
        })
    }

    #[inline]
    pub fn read<T, E: From<Stop>>(
        &self,
        view: &mut View<'_>,
        target: &Target,
        read: impl FnOnce(&mut View<'_>, Node<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        let place = self.place_of(view, target)?;
        let piece = self.piece(view, place.home)?;
        read(view, self.node(&piece, place))
    }

    #[inline]
    pub fn kind_of(&self, view: &mut View<'_>, target: &Target) -> Result<Kind> {
        self.read(view, target, |_, node| Ok(node.kind()))
    }

    #[inline]
    pub(super) fn place_of(&self, view: &mut View<'_>, target: &Target) -> Result<Place> {
        if target.moves == self.moves {
            Ok(target.place)
        } else {
            self.resolve(view, &target.address)
        }
    }

    pub(super) fn resolve(&self, view: &mut View<'_>, address: &[u32]) -> Result<Place> {
        let mut place = Place::ROOT;
        for rank in address {
            let piece = self.piece(view, place.home)?;
            let child =
                self.node(&piece, place)
                    .child::<_, Stop>(view, (*rank).into(), |_, child| Ok(child.value.place));
            place = child?.expect("an edit leaves the targets before it in place");
        }
        Ok(place)
    }
}
