//! Draws the rows that a pipeline is about to use into the processor's cache.
//!
//! A lookup in the hot tier is a chain of cache misses, which is most of what a hot command costs.
//! The chains of different rows overlap only if they are followed in one tight loop.

use smallvec::SmallVec;

use crate::entry::{Header, Kind, key_row};
use crate::lock::Locked;
use crate::row::RowKey;
use crate::tree::{End, Tree};
use crate::txn::Txn;
use crate::types::names;

/// The commands that one call of [`Locked::warm`] looks at.
pub const WARMED_MAX: usize = 16;

/// What a command might use. A wrong guess does no harm.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Guess<'a> {
    pub db: u32,
    pub key: &'a [u8],
    pub field: &'a [u8],
    pub member: &'a [u8],
    /// Which end of a list.
    pub is_at_back: bool,
}

type Rows = SmallVec<[RowKey; WARMED_MAX]>;

impl Locked<'_> {
    pub fn warm<'a>(&self, guesses: impl Iterator<Item = Guess<'a>>) {
        let (seed, databases) = (self.store.seed, &self.state.catalog.databases);
        let (mut keys, mut indexed) =
            (Rows::new(), SmallVec::<[(_, Guess<'_>); WARMED_MAX]>::new());
        for guess in guesses.take(WARMED_MAX) {
            match indexed.last() {
                Some((_, last)) if *last == guess => continue,
                Some((_, last)) if (last.db, last.key) == (guess.db, guess.key) => {}
                _ => keys.push(key_row(seed, databases[guess.db as usize].keyspace, guess.key)),
            }
            indexed.push((keys.len() - 1, guess));
        }
        let (values, mut elements, mut nodes) = (self.touch(&keys), Rows::new(), Rows::new());
        for (index, guess) in indexed {
            let Some((Header { kind, id: Some(id), .. }, len)) = Header::parse(values[index])
            else {
                continue;
            };
            match kind {
                Kind::Hash => elements.push(names::map_row_in(seed, id, guess.field)),
                Kind::SortedSet => elements.push(names::map_row_in(seed, id, guess.member)),
                Kind::List => {
                    let end = if guess.is_at_back { End::Back } else { End::Front };
                    nodes.extend(Tree::guess_edge_row(id, &values[index][len..], end));
                }
                _ => {}
            }
        }
        if !elements.is_empty() {
            self.touch(&elements);
        }
        if !nodes.is_empty() {
            self.touch(&nodes).into_iter().for_each(touch_lines);
        }
    }

    fn touch(&self, rows: &[RowKey]) -> [&[u8]; WARMED_MAX] {
        let values = self.state.hot.guess_all(rows);
        let mut sum = 0;
        for value in values.iter().filter(|value| !value.is_empty()) {
            // A fixed number of reads leaves no branch to mispredict between the misses.
            sum ^= (0..5).fold(0, |sum, line| sum ^ value[(line * 64).min(value.len() - 1)]);
        }
        std::hint::black_box(sum);
        values
    }
}

impl Txn<'_> {
    /// For nodes that are about to be read.
    #[inline]
    pub(crate) fn warm_nodes<const N: usize>(&mut self, rows: [RowKey; N]) {
        if !self.is_detached() {
            self.state().hot.guess_all::<N>(&rows).into_iter().for_each(touch_lines);
        }
    }
}

/// Fetches a node's cache lines all at once, where a walk along it would wait for each in turn.
#[inline]
pub(crate) fn touch_lines(node: &[u8]) {
    let lines = node.as_chunks::<64>().0.iter().take(16);
    std::hint::black_box(lines.fold(0, |sum, line| sum ^ line[63]));
}
