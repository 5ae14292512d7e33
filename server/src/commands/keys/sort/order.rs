//! Puts the elements in order, and for a primary's `SORT` settles ties as Redis does.

use thermocline_proto::number::parse_f64;
use thermocline_storage::types::sortable_score;
use thermocline_storage::{Direction, Sorted, Sorter};

use super::Sort;
use super::source::{Found, Pattern, Source};
use crate::commands::collections::ties::{self, Candidate};
use crate::commands::prelude::*;

/// The longest string that may be a weight. Other uses of a long string read it in pieces, but a
/// weight is held whole in memory.
const WEIGHT_LEN_MAX: u64 = 1 << 20;

impl Sort<'_> {
    /// Writes the bytes that `element`, the `index`th of the source, sorts by.
    fn write_key(
        &self,
        view: &mut View<'_>,
        (index, element): (u64, &[u8]),
        key: &mut Vec<u8>,
    ) -> Outcome {
        let weight = self.look_up(view, self.by, element)?;
        if matches!(&weight, Some(found @ Found::String(_)) if found.len() > WEIGHT_LEN_MAX) {
            return Err("ERR BY cannot sort by a string of more than 1 MB".into());
        }
        let weight = weight.as_ref().map(|weight| weight.bytes(view)).transpose()?;
        key.clear();
        if self.is_alphabetical {
            key.push(u8::from(weight.is_some()));
            push_terminated(key, &weight.unwrap_or_default());
        } else {
            let score = weight.map_or(Some(0.0), |weight| parse_f64(&weight));
            let score = score.ok_or("ERR One or more scores can't be converted into double")?;
            key.extend(sortable_score(score).to_be_bytes());
            push_terminated(key, element);
        }
        if self.direction == Direction::Backward {
            for byte in key.iter_mut() {
                *byte = !*byte;
            }
        }
        // Equal weights keep the source's order, in either direction.
        if self.is_alphabetical {
            key.extend(index.to_be_bytes());
        }
        Ok(())
    }

    /// Visits what each `GET` finds for each element of the result.
    pub(super) fn each<'v, T: Reads<'v>>(
        &self,
        txn: &mut T,
        source: &Source,
        mut visit: impl FnMut(&mut T, Option<Found<'_>>) -> Outcome,
    ) -> Outcome {
        let places = self.places(source.len());
        let mut visit = |txn: &mut T, element: &[u8]| {
            self.gets.iter().try_for_each(|get| {
                let found = self.look_up(txn.view(), *get, element)?;
                txn.view().spend(1 + found.as_ref().map_or(0, Found::len) / 1024)?;
                visit(txn, found)
            })
        };
        if !self.is_sorted {
            return source.each(txn, places, self.direction, visit);
        }
        if txn.view().is_applying() && self.depends_on_ties(txn.view(), source)? {
            for index in self.choose_as_redis(txn.view(), source)? {
                source.each(txn, index..index + 1, Direction::Forward, &mut visit)?;
            }
            return Ok(());
        }
        let mut sorted = self.sorted(txn.view(), source)?;
        for place in 0..places.end {
            if let Some((_, element)) = sorted.next_record()?.filter(|_| place >= places.start) {
                visit(txn, element)?;
            }
        }
        Ok(())
    }

    /// Sorts all the source's elements by the keys that [`Sort::write_key`] gives them.
    fn sorted(&self, view: &mut View<'_>, source: &Source) -> Outcome<Sorted> {
        view.expect_work(source.len())?;
        let mut sorter = Sorter::new(view);
        let mut key = Vec::new();
        source.each(view, 0..source.len(), Direction::Forward, |view, element| {
            self.write_key(view, (sorter.len(), element), &mut key)?;
            Ok(sorter.push(view, &[&key], element)?)
        })?;
        Ok(sorter.finish(view)?)
    }

    /// Whether different elements with equal weights compete for a place in the result. That can
    /// happen only for `ALPHA` with `BY`: otherwise ties are broken by comparing the elements.
    fn depends_on_ties(&self, view: &mut View<'_>, source: &Source) -> Outcome<bool> {
        let places = self.places(source.len());
        if !self.is_alphabetical || !matches!(self.by, Pattern::Key(..)) || places.is_empty() {
            return Ok(false);
        }
        let mut sorted = self.sorted(view, source)?;
        let (mut run_weight, mut run_element) = (Vec::new(), Vec::new());
        let mut place = 0;
        let mut is_run_mixed = false;
        while let Some((key, element)) = sorted.next_record()? {
            let (weight, _) = weight_and_index(key);
            if weight == run_weight {
                is_run_mixed |= element != run_element;
            } else if place < places.end {
                weight.clone_into(&mut run_weight);
                element.clone_into(&mut run_element);
                is_run_mixed = false;
            } else {
                break;
            }
            if is_run_mixed && place >= places.start {
                return Ok(true);
            }
            place += 1;
        }
        Ok(false)
    }

    /// The indexes in the source of the elements that Redis keeps, in its order.
    fn choose_as_redis(&self, view: &mut View<'_>, source: &Source) -> Outcome<Vec<u64>> {
        let places = self.places(source.len());
        if !matches!(source, Source::List(_)) {
            return Err(Error::unrepeatable("the order of equal weights in a hash table"));
        }
        // Redis leaves a whole sort to `qsort`, which is stable in glibc but not in musl or BSD.
        if places == (0..source.len()) {
            return Err(Error::unrepeatable("the order that a C library gives equal weights"));
        }
        let mut candidates = ties::candidates(view, source.len())?;
        let mut sorted = self.sorted(view, source)?;
        let mut run_weight = Vec::new();
        let mut run = 0;
        while let Some((key, _)) = sorted.next_record()? {
            let (weight, index) = weight_and_index(key);
            if weight != run_weight {
                weight.clone_into(&mut run_weight);
                run += 1;
            }
            candidates.push(Candidate { weight: run, index });
        }
        candidates.sort_unstable_by_key(|candidate| candidate.index);
        let places = places.start as usize..places.end as usize;
        ties::sort_partly(&mut candidates, places.clone());
        Ok(candidates[places].iter().map(|candidate| candidate.index).collect())
    }
}

/// The parts of a key that [`Sort::write_key`] has written for `ALPHA`.
fn weight_and_index(key: &[u8]) -> (&[u8], u64) {
    let (weight, index) = key.split_last_chunk().expect("the key ends with an index");
    (weight, u64::from_be_bytes(*index))
}

/// Appends `text` so that order is kept and no result is a prefix of another. Inverting the bytes
/// then reverses the order.
fn push_terminated(key: &mut Vec<u8>, text: &[u8]) {
    for piece in text.split(|byte| *byte == 0) {
        key.extend_from_slice(piece);
        key.extend([0, 1]);
    }
    key.pop();
    key.push(0);
}
