//! The tools with which each type verifies its values for `thermocline check`.
//!
//! Each row that a value's structures lead to is *visited* once. If the number of visits equals the
//! number of stored rows, no row is left over. So once every index item has found its sub-key, no
//! sub-key can be missing from the index.

pub mod fields;
pub mod tree;

use std::cell::Cell;
use std::collections::HashSet;
use std::ops::ControlFlow;

use super::names;
use crate::base::error::Failure;
use crate::base::header::Header;
use crate::base::progress::Progress;
use crate::base::row::{Id, Part, PendingWork, RowKey, U48_LEN, Value};
use crate::cold::ColdTier;
use crate::engine::external::{Link, StandIn};
use crate::types::verify::fields::Fields;

/// Returns a failure with the message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            return Err($crate::base::error::Failure::new(format_args!($($message)+)));
        }
    }};
}
pub(crate) use require;

/// A key's row, as it is stored.
#[derive(Clone, Copy)]
pub(crate) struct Stored<'a> {
    pub header: Header,
    pub body: &'a [u8],
    /// The tree from which a bulk removal is partly done, if there is one.
    pub removal: Option<&'a [u8]>,
}

/// The rows under a key's id.
pub(crate) struct Parts<'a> {
    pub cold: &'a ColdTier,
    seed: u64,
    id: Option<Id>,
    unvisited: Cell<u64>,
    progress: &'a Progress,
}

impl<'a> Parts<'a> {
    pub fn new(
        cold: &'a ColdTier,
        seed: u64,
        id: Option<Id>,
        progress: &'a Progress,
    ) -> Result<Self, Failure> {
        let stored = id.map_or(Ok(0), |id| count_rows(cold, &RowKey::collection(id)))?;
        Ok(Self { cold, seed, id, unvisited: stored.into(), progress })
    }

    /// Reads a row without visiting it.
    pub fn peek(&self, part: Part, first: &[u8], second: &[u8]) -> Result<Option<Value>, Failure> {
        let Some(id) = self.id else { return Ok(None) };
        Ok(self.cold.get(&part.row(id, first, second))?.present())
    }

    pub fn visit(&self, part: Part, first: &[u8], second: &[u8]) -> Result<Option<Value>, Failure> {
        let value = self.peek(part, first, second)?;
        if value.is_some() {
            self.count_visit()?;
        }
        Ok(value)
    }

    /// Counts one row as visited. Fails after more visits than there are rows, which also ends a
    /// walk through nodes that form a cycle.
    pub fn count_visit(&self) -> Result<(), Failure> {
        require!(self.unvisited.get() > 0, "a row is referred to twice");
        self.unvisited.update(|count| count - 1);
        self.progress.advance(1);
        Ok(())
    }

    pub fn visit_sub_key(&self, name: &[u8]) -> Result<Value, Failure> {
        let value = self.visit(Part::SubKey, &names::position(self.seed, name), name)?;
        value.ok_or_else(|| Failure::new(format_args!("{} has no sub-key", quoted(name))))
    }

    /// Visits the link of `stored` and checks its chunks, if it is a stand-in. Tells whether it is.
    pub fn visit_external(&self, stored: &[u8]) -> Result<bool, Failure> {
        let Some(stand_in) = StandIn::parse(stored) else { return Ok(false) };
        let value = self.visit(Part::Link, stand_in.number(), &[])?;
        let link = self.id.zip(value).and_then(|(id, it)| Link::parse(&Link::prefix(id), &it));
        let link = link.ok_or_else(|| Failure::new("an external element has no link"))?;
        let garbage = self.cold.get(&PendingWork::DeadCollection.row(link.id))?;
        require!(garbage.is_empty(), "an external element is on the garbage list");
        let (mut index, mut left) = (0, stand_in.len());
        each_row(self.cold, &RowKey::collection(link.id), |row, chunk| {
            let len = left.min(link.chunk_size);
            let is_right = *row == link.chunk_row(index) && chunk.len() as u64 == len;
            require!(is_right, "chunk {index} of an external element is wrong or missing");
            index += 1;
            left -= len;
            self.progress.advance(1);
            Ok(())
        })?;
        require!(left == 0, "an external element lacks its last {left} bytes");
        Ok(true)
    }

    pub fn expect_all_visited(&self) -> Result<(), Failure> {
        let left = self.unvisited.get();
        require!(left == 0, "{left} of its sub-keys or nodes are in no index");
        Ok(())
    }

    /// The name in an item that starts with its position.
    pub fn name_in<'i>(&self, item: &'i [u8]) -> Result<&'i [u8], Failure> {
        let mut item = Fields(item);
        let position = item.bytes(U48_LEN)?;
        let name = item.0;
        let is_in_place = position == names::position(self.seed, name);
        require!(is_in_place, "{} is at the wrong position", quoted(name));
        Ok(name)
    }
}

/// The names seen so far in a packed value, for detecting repeats. A packed value fits in memory.
#[derive(Default)]
pub(crate) struct Distinct(HashSet<Vec<u8>>);

impl Distinct {
    pub fn add(&mut self, name: &[u8]) -> Result<(), Failure> {
        require!(self.0.insert(name.to_vec()), "{} occurs twice", quoted(name));
        Ok(())
    }
}

/// Passes on the rows under `prefix` until `visit` fails.
pub(crate) fn each_row(
    cold: &ColdTier,
    prefix: &RowKey,
    mut visit: impl FnMut(&RowKey, &[u8]) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let scan = cold.scan(prefix, prefix, |row, value| {
        visit(&row, value).map_or_else(ControlFlow::Break, ControlFlow::Continue)
    })?;
    scan.break_value().map_or(Ok(()), Err)
}

pub(crate) fn count_rows(cold: &ColdTier, prefix: &RowKey) -> Result<u64, Failure> {
    let mut count = 0;
    each_row(cold, prefix, |_, _| {
        count += 1;
        Ok(())
    })?;
    Ok(count)
}

/// A user's name, safe to print.
pub(crate) fn quoted(name: &[u8]) -> String {
    const SHOWN_MAX: usize = 200;
    let rest = if name.len() > SHOWN_MAX { "..." } else { "" };
    format!("\"{}\"{rest}", name[..name.len().min(SHOWN_MAX)].escape_ascii())
}
