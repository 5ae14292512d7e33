//! Draws the rows that a pipeline is about to use into the processor's cache.
//!
//! A lookup in the hot tier is a chain of cache misses, which is most of what a hot command costs.
//! The chains of different rows overlap only if they are followed in one tight loop.

use smallvec::SmallVec;

use crate::base::header::Header;
use crate::base::row::RowKey;
use crate::btree::touch_lines;
use crate::engine::shared::Glance;
use crate::hot::HotTier;
use crate::types::data_type::{Guess, LikelyRow};
use crate::types::value;

/// The commands that one call of [`warm`] looks at.
pub const WARMED_MAX: usize = 16;

type Rows = SmallVec<[RowKey; WARMED_MAX]>;

pub fn warm<'a>(data: Glance<'_>, guesses: impl Iterator<Item = Guess<'a>>) {
    let mut keys = Rows::new();
    // Each distinct guess, with the index of its key.
    let mut indexed = SmallVec::<[(usize, Guess<'_>); WARMED_MAX]>::new();
    for guess in guesses.take(WARMED_MAX) {
        match indexed.last() {
            Some((_, last)) if *last == guess => continue,
            Some((_, last)) if (last.db, last.key) == (guess.db, guess.key) => {}
            _ => keys.push(data.key_row(guess.db, guess.key)),
        }
        indexed.push((keys.len() - 1, guess));
    }
    let hot = data.state.hot();
    let values = touch(hot, &keys);

    let mut sub_keys = Rows::new();
    let mut nodes = Rows::new();
    for (index, guess) in indexed {
        let Some((Header { kind, id: Some(id), .. }, len)) = Header::parse(values[index]) else {
            continue;
        };
        match value::likely_row(kind, data.store.seed, id, &values[index][len..], guess) {
            LikelyRow::SubKey(row) => sub_keys.push(row),
            LikelyRow::Node(row) => nodes.push(row),
            LikelyRow::Unknown => {}
        }
    }
    if !sub_keys.is_empty() {
        touch(hot, &sub_keys);
    }
    if !nodes.is_empty() {
        for node in touch(hot, &nodes) {
            touch_lines(node);
        }
    }
}

fn touch<'h>(hot: &'h HotTier, rows: &[RowKey]) -> [&'h [u8]; WARMED_MAX] {
    let values = hot.guess_all(rows);
    let mut sum = 0;
    for value in values.iter().filter(|value| !value.is_empty()) {
        // A fixed number of reads leaves no branch to mispredict between the misses.
        sum ^= (0..5).fold(0, |sum, line| sum ^ value[(line * 64).min(value.len() - 1)]);
    }
    std::hint::black_box(sum);
    values
}
