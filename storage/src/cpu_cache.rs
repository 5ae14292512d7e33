//! Draws the rows that a pipeline is about to use into the processor's cache.
//!
//! A lookup in the hot tier is a chain of cache misses, which is most of what a hot command costs.
//! The chains of different rows overlap only if they are followed in one tight loop.

use smallvec::SmallVec;

use crate::base::header::Header;
use crate::btree::touch_lines;
use crate::engine::shared::Glance;
use crate::types::data_type::{Guess, LikelyRow};
use crate::types::value;

/// The commands that one call of [`warm`] looks at.
pub const WARMED_MAX: usize = 16;

/// The hashes of rows' keys.
type Rows = SmallVec<[u64; WARMED_MAX]>;

pub fn warm<'a>(data: Glance<'_>, guesses: impl Iterator<Item = Guess<'a>>) {
    let mut keys = Rows::new();
    // Each distinct guess, with the index of its key.
    let mut indexed = SmallVec::<[(usize, Guess<'_>); WARMED_MAX]>::new();
    for guess in guesses.take(WARMED_MAX) {
        match indexed.last() {
            Some((_, last)) if *last == guess => continue,
            Some((_, last)) if (last.db, last.key) == (guess.db, guess.key) => {}
            _ => keys.push(data.key_hash(guess.db, guess.key)),
        }
        indexed.push((keys.len() - 1, guess));
    }
    let hot = data.state.hot();
    let values = hot.guess_all::<WARMED_MAX>(&keys);

    let mut sub_keys = Rows::new();
    let mut nodes = Rows::new();
    for (index, guess) in indexed {
        let row = values[index].unwrap_or_default();
        let Some((Header { kind, id: Some(id), .. }, len)) = Header::parse(row) else {
            continue;
        };
        match value::likely_row(kind, data.store.seed, id, &row[len..], guess) {
            LikelyRow::SubKey(row) => sub_keys.push(row.hash_word()),
            LikelyRow::Node(row) => nodes.push(row.hash_word()),
            LikelyRow::Unknown => {}
        }
    }
    if !sub_keys.is_empty() {
        hot.guess_all::<WARMED_MAX>(&sub_keys);
    }
    if !nodes.is_empty() {
        for node in hot.guess_all::<WARMED_MAX>(&nodes).into_iter().flatten() {
            touch_lines(node);
        }
    }
}
