//! What a sort reads: the elements of its source, and the keys that its patterns name.

use std::borrow::Cow;
use std::ops::Range;

use thermocline_storage::types::{List, Set, SortedSet, StringValue};
use thermocline_storage::{Direction, Element, Entry, KeyPattern, Kind, Stop};

use crate::commands::prelude::*;

/// What `BY` or `GET` finds for an element.
#[derive(Clone, Copy)]
pub enum Pattern<'a> {
    Element,
    Nothing,
    /// The string whose name has the element in place of `*`, or the field after `->` of that hash.
    Key(KeyPattern<'a>, Option<&'a [u8]>),
}

impl<'a> Pattern<'a> {
    pub fn parse(pattern: &'a [u8]) -> Self {
        // Redis stops looking for `*` and `->` at the first zero byte.
        let marked = pattern.split(|byte| *byte == 0).next().unwrap_or_default();
        let Some(star) = marked.iter().position(|byte| *byte == b'*') else {
            return if marked == b"#" { Self::Element } else { Self::Nothing };
        };
        let arrow =
            (star..marked.len().saturating_sub(2)).find(|at| marked[*at..].starts_with(b"->"));
        let suffix = &pattern[star + 1..arrow.unwrap_or(pattern.len())];
        let field = arrow.map(|arrow| &pattern[arrow + 2..]);
        Self::Key(KeyPattern { prefix: &pattern[..star], suffix }, field)
    }
}

pub enum Found<'e> {
    Element(&'e [u8]),
    Field(Element),
    String(StringValue),
}

impl Found<'_> {
    pub fn len(&self) -> u64 {
        match self {
            Self::Element(bytes) => bytes.len() as u64,
            Self::Field(bytes) => bytes.len() as u64,
            Self::String(text) => text.len(),
        }
    }

    pub fn bytes(&self, view: &mut View<'_>) -> Outcome<Cow<'_, [u8]>> {
        Ok(match self {
            Self::Element(bytes) => (*bytes).into(),
            Self::Field(bytes) => bytes[..].into(),
            Self::String(text) => text.bytes(view)?,
        })
    }

    pub fn reply(&self, view: &mut View<'_>, out: &mut Output) -> Outcome {
        if let Self::String(text) = self {
            out.begin_bulk(text.len());
            text.read(view, 0..text.len(), |piece| out.raw(piece))?;
            out.end_bulk();
        } else {
            out.bulk(self.bytes(view)?);
        }
        Ok(())
    }
}

pub enum Source {
    List(List),
    Set(Set),
    SortedSet(SortedSet),
}

impl Source {
    pub fn of(entry: Entry) -> Result<Self, Stop> {
        match entry.kind() {
            Some(Kind::Set) => Set::of(entry).map(Self::Set),
            Some(Kind::SortedSet) => SortedSet::of(entry).map(Self::SortedSet),
            _ => List::of(entry).map(Self::List),
        }
    }

    pub fn len(&self) -> u64 {
        match self {
            Self::List(list) => list.len(),
            Self::Set(set) => set.len(),
            Self::SortedSet(set) => set.len(),
        }
    }

    /// Visits the elements at `places`, counted in `direction`. A set ignores the direction.
    pub fn each<'v, T: Reads<'v>>(
        &self,
        txn: &mut T,
        places: Range<u64>,
        direction: Direction,
        mut visit: impl FnMut(&mut T, &[u8]) -> Outcome,
    ) -> Outcome {
        let ranks = match direction {
            Direction::Forward => places.clone(),
            Direction::Backward => self.len() - places.end..self.len() - places.start,
        };
        match self {
            Self::List(list) => {
                let mut elements = list.elements(ranks, direction);
                while let Some(element) = elements.next(txn.view())? {
                    visit(txn, element)?;
                }
            }
            Self::Set(set) => {
                let mut members = set.members(places);
                while let Some(member) = members.next(txn.view())? {
                    visit(txn, member)?;
                }
            }
            Self::SortedSet(set) => {
                let mut members = set.members(ranks, direction);
                while let Some((member, _)) = members.next(txn.view())? {
                    visit(txn, member)?;
                }
            }
        }
        Ok(())
    }
}
