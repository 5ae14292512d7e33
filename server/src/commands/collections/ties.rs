//! Writes whose result depends on how Redis or Valkey settles ties.
//!
//! Those servers send such a write to replicas unchanged. So as their replica, this server either
//! makes the choice that the primary made, or refuses the write. A refusal causes a full copy, or
//! stops the import of an append-only file.

use std::cmp::Ordering;
use std::ops::Range;

use crate::commands::prelude::*;

/// A stretch shorter than this is sorted by insertion instead of being partitioned.
const PARTITIONED_LEN_MIN: usize = 7;

/// In a stretch longer than this, the pivot is the median of three medians.
const ONE_MEDIAN_LEN_MAX: usize = 40;

/// One of the things being sorted.
#[derive(Clone, Copy, Default)]
pub struct Candidate {
    /// Lower weights come first.
    pub weight: u64,
    /// Its place in the input.
    pub index: u64,
}

/// Allocates space for `len` candidates, or fails if they would not fit in a command's workspace.
pub fn candidates(view: &View<'_>, len: u64) -> Outcome<Vec<Candidate>> {
    if len > (view.options().workspace_len() / size_of::<Candidate>()) as u64 {
        return Err(Error::unrepeatable("ties among more elements than can be sorted in memory"));
    }
    Ok(Vec::with_capacity(len as usize))
}

/// Sorts just enough to fill the range `wanted`, with the candidates that Redis's partial sort
/// would put there.
///
/// This is the quicksort of Bentley and McIlroy's "Engineering a Sort Function", which here skips the
/// stretches outside `wanted`. It is not stable, so every exchange matters to the result.
pub fn sort_partly(all: &mut [Candidate], wanted: Range<usize>) {
    let mut stretches = Vec::new();
    stretches.push(0..all.len());
    while let Some(Range { start, end }) = stretches.pop() {
        if end <= wanted.start || start >= wanted.end {
            continue;
        }
        let stretch = &mut all[start..end];
        if stretch.len() < PARTITIONED_LEN_MIN {
            // Redis uses an insertion sort here. Any stable sort gives the same order.
            stretch.sort_by_key(|candidate| candidate.weight);
            continue;
        }
        let equal = partition(stretch);
        stretches.push(start..start + equal.start);
        stretches.push(start + equal.end..end);
    }
}

fn choose_pivot(stretch: &[Candidate]) -> usize {
    let median = |first: usize, second: usize, third: usize| {
        let [a, b, c] = [first, second, third].map(|index| stretch[index].weight);
        match (a < b, b.cmp(&c), a < c) {
            (true, Ordering::Less, _) | (false, Ordering::Greater, _) => second,
            (true, _, true) | (false, _, false) => third,
            _ => first,
        }
    };
    let (middle, last, step) = (stretch.len() / 2, stretch.len() - 1, stretch.len() / 8);
    match stretch.len() {
        PARTITIONED_LEN_MIN => middle,
        ..=ONE_MEDIAN_LEN_MAX => median(0, middle, last),
        _ => median(
            median(0, step, 2 * step),
            median(middle - step, middle, middle + step),
            median(last - 2 * step, last - step, last),
        ),
    }
}

/// Partitions `stretch` around a pivot, and returns the range of the candidates that equal it.
/// Lower ones come before that range, and higher ones after it.
fn partition(stretch: &mut [Candidate]) -> Range<usize> {
    stretch.swap(0, choose_pivot(stretch));
    let pivot = stretch[0].weight;
    let len = stretch.len();
    // Equals gather at both ends:  equal | lower | unseen | higher | equal
    let mut unequal = 1..len;
    let mut unseen = 1..len;
    loop {
        while !unseen.is_empty() && stretch[unseen.start].weight <= pivot {
            if stretch[unseen.start].weight == pivot {
                stretch.swap(unequal.start, unseen.start);
                unequal.start += 1;
            }
            unseen.start += 1;
        }
        while !unseen.is_empty() && stretch[unseen.end - 1].weight >= pivot {
            unseen.end -= 1;
            if stretch[unseen.end].weight == pivot {
                unequal.end -= 1;
                stretch.swap(unseen.end, unequal.end);
            }
        }
        let (Some(higher), Some(lower)) = (unseen.next(), unseen.next_back()) else { break };
        stretch.swap(higher, lower);
    }
    let (front, back) = stretch.split_at_mut(unseen.start);
    let lower_len = front.len() - unequal.start;
    let higher_len = unequal.end - front.len();
    exchange_ends(front, lower_len.min(unequal.start));
    exchange_ends(back, higher_len.min(len - unequal.end));
    lower_len..len - higher_len
}

/// Exchanges the first `count` candidates with the last `count`.
fn exchange_ends(stretch: &mut [Candidate], count: usize) {
    let (front, back) = stretch.split_at_mut(stretch.len() - count);
    front[..count].swap_with_slice(back);
}
