//! Union, intersection and difference of sets and sorted sets, within a bound on memory.
//!
//! An input is used in one of two ways. *Merged* inputs are read whole, to bring each member's
//! occurrences together. What comes out are *candidates*, which are then looked up, a batch at a
//! time, in the *probed* inputs. A union merges everything. The other operations probe any input
//! that is much larger than the first, so their cost follows the first input's size.
//!
//! Large sets are all in one order, so a few of them are merged by walking them side by side. Other
//! inputs are merged in a [`Table`] if they fit in memory, and otherwise by a [`Sorter`].
//!
//! Either way a member's scores are combined in the order of the inputs, which is Redis's order.

mod input;
mod table;

use std::cmp::Ordering;
use std::ops::Range;

use self::input::{Input, SEARCHES_MAX};
use self::table::{MEMBER_OVERHEAD, Table};
use super::names;
use crate::base::error::Result;
use crate::base::row::read_u64;
use crate::base::units::KB;
use crate::engine::sorter::Sorter;
use crate::engine::txn::view::{PREFETCH_MAX, View};

/// About this many members can be merged for the price of one probe.
const MERGED_PER_PROBE: u64 = 8;

const BATCH_LEN_MAX: usize = PREFETCH_MAX;
const BATCH_BYTES_MAX: usize = 128 * KB;

/// The most sets that are walked side by side. Each member is compared with every set's next one.
const WALKED_INPUTS_MAX: usize = 16;

/// A table may take this much however small the workspace is, so that small results keep Redis's order.
const TABLE_BYTES_MIN: usize = 256 * KB;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Union,
    Intersection,
    /// What the first input has and no other does.
    Difference,
}

/// How a member's scores in several inputs are combined into one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Combine {
    Sum,
    Min,
    Max,
    /// The sum of the weights of the inputs that have the member.
    Count,
}

fn zero_if_nan(score: f64) -> f64 {
    if score.is_nan() { 0.0 } else { score }
}

pub struct Algebra<'k> {
    pub combine: Combine,
    /// The result is cut short after this many members.
    pub limit: u64,
    operation: Operation,
    is_scored: bool,
    inputs: Vec<Input<'k>>,
}

type Visit<'v> = dyn FnMut(&mut View<'_>, &[u8], f64) -> Result<()> + 'v;

impl<'k> Algebra<'k> {
    /// Opens `keys`, which must hold sets, or if `is_scored`, sets or sorted sets.
    pub fn open(
        view: &mut View<'_>,
        operation: Operation,
        keys: impl ExactSizeIterator<Item = &'k [u8]> + Clone,
        is_scored: bool,
    ) -> Result<Self> {
        view.prefetch_keys(keys.clone())?;
        let mut memory_left = view.options().budget().workspace / 4;
        let inputs = keys
            .map(|key| Input::open(view, key, is_scored, &mut memory_left))
            .collect::<Result<_>>()?;
        Ok(Self { combine: Combine::Sum, limit: u64::MAX, operation, is_scored, inputs })
    }

    /// What each input's scores are multiplied by.
    pub fn weights(&mut self) -> impl ExactSizeIterator<Item = &mut f64> {
        self.inputs.iter_mut().map(|input| &mut input.weight)
    }

    /// Visits each member of the result once, and returns their number. `visit` must not write to
    /// any input.
    pub fn run(
        mut self,
        view: &mut View<'_>,
        mut visit: impl FnMut(&mut View<'_>, &[u8], f64) -> Result<()>,
    ) -> Result<u64> {
        match self.operation {
            Operation::Difference => {}
            Operation::Union if !self.is_scored => {}
            _ => self.inputs.sort_by_key(|input| input.len),
        }
        if self.operation != Operation::Union && self.inputs.first().is_some_and(|it| it.len == 0) {
            return Ok(0);
        }
        self.inputs.retain(|input| input.len > 0);
        let are_ordered = self.inputs.len() <= WALKED_INPUTS_MAX
            && self.inputs.iter().all(|input| input.ordered_set().is_some());
        let merges =
            are_ordered || self.inputs.first().is_some_and(|it| is_worth_merging(it, self.limit));
        let merged_count = arrange(&mut self.inputs, self.operation, merges);
        let (merged, probed) = self.inputs.split_at(merged_count);
        let mut candidates = Candidates {
            algebra: &self,
            probed,
            bytes: Vec::new(),
            batch: Vec::new(),
            offered: 0,
            found: 0,
            visit: &mut visit,
        };
        match merged {
            [] => {}
            [only] => only.each(view, |view, member, score| {
                candidates.offer(view, member, self.fold(None, only, score))
            })?,
            _ if are_ordered => self.walk_together(view, merged, &mut candidates)?,
            _ => match self.tabulate(view, merged)? {
                Some(table) => self.offer_table(view, merged, table, &mut candidates)?,
                None => self.merge(view, merged, &mut candidates)?,
            },
        }
        candidates.flush(view)?;
        Ok(candidates.found)
    }

    /// Combines a member's score `so_far` with its `score` in `input`. Infinity times zero, and the
    /// sum of both infinities, count as zero exactly where they do in Redis.
    #[inline]
    fn fold(&self, so_far: Option<f64>, input: &Input<'_>, score: f64) -> f64 {
        let mut score = if self.combine == Combine::Count { 1.0 } else { score } * input.weight;
        let Some(so_far) = so_far else { return zero_if_nan(score) };
        if self.operation == Operation::Union {
            score = zero_if_nan(score);
        }
        match self.combine {
            Combine::Sum | Combine::Count => zero_if_nan(so_far + score),
            Combine::Min if score < so_far => score,
            Combine::Max if score > so_far => score,
            _ => so_far,
        }
    }

    /// Merges `inputs` in a table, unless that would take more memory than a sorter may.
    fn tabulate(&self, view: &mut View<'_>, inputs: &[Input<'_>]) -> Result<Option<Table>> {
        let total: u64 = inputs.iter().map(|input| input.len).sum();
        let is_union = self.operation == Operation::Union;
        let len_max = if is_union { total } else { inputs[0].len } as usize;
        let budget = (view.options().budget().workspace / 2).max(TABLE_BYTES_MIN);
        let Some(name_bytes_max) = budget.checked_sub(len_max.saturating_mul(MEMBER_OVERHEAD))
        else {
            return Ok(None);
        };
        // The walk spends as much again.
        view.expect_work(total / 2)?;
        view.spend(total / 4)?;
        let mut table = Table::with_capacity(len_max);
        let mut fits = true;
        for (index, input) in (0..).zip(inputs) {
            let adds = is_union || index == 0;
            input.each(view, |_, member, score| {
                fits = !adds || table.name_bytes() + member.len() <= name_bytes_max;
                let tally =
                    if adds && fits { Some(table.find_or_add(member)) } else { table.find(member) };
                if let Some(tally) = tally {
                    tally.score = Some(self.fold(tally.score, input, score));
                    tally.occurrences += 1;
                    tally.last_index = index;
                }
                Ok(fits)
            })?;
            if !fits {
                return Ok(None);
            }
        }
        Ok(Some(table))
    }

    /// Members come out as from a packed set: in order of arrival, or a union of integers by value.
    fn offer_table(
        &self,
        view: &mut View<'_>,
        inputs: &[Input<'_>],
        mut table: Table,
        candidates: &mut Candidates<'_>,
    ) -> Result<()> {
        if self.operation == Operation::Union && !self.is_scored {
            table.sort_if_integers();
        }
        for (member, tally) in table.iter() {
            if self.is_candidate(inputs, tally.occurrences as usize, tally.last_index as usize)
                && !candidates.offer(view, member, tally.score.unwrap_or_default())?
            {
                break;
            }
        }
        Ok(())
    }

    /// Whether a member qualifies that is in so many of `inputs`, of which the last has `last_index`.
    #[inline]
    fn is_candidate(&self, inputs: &[Input<'_>], occurrences: usize, last_index: usize) -> bool {
        match self.operation {
            Operation::Union => true,
            Operation::Intersection => occurrences == inputs.len(),
            Operation::Difference => last_index == 0,
        }
    }

    /// Like [`Algebra::merge`], for inputs that are each an [`Input::ordered_set`].
    fn walk_together(
        &self,
        view: &mut View<'_>,
        inputs: &[Input<'_>],
        candidates: &mut Candidates<'_>,
    ) -> Result<()> {
        let sets = inputs.iter().filter_map(Input::ordered_set);
        let mut walks = Vec::from_iter(sets.map(|set| set.members(0..set.len())));
        // The walks that stand at the least item, a bit for each. At first all have yet to begin.
        let mut at_least = (1u32 << walks.len()) - 1;
        loop {
            for (index, walk) in walks.iter_mut().enumerate() {
                if at_least & 1 << index != 0 {
                    walk.advance(view)?;
                }
            }
            let mut least: Option<&[u8]> = None;
            for (index, walk) in walks.iter().enumerate() {
                let Some(item) = walk.item() else { continue };
                match least.map_or(Ordering::Less, |least| names::compare_items(item, least)) {
                    Ordering::Less => {
                        least = Some(item);
                        at_least = 1 << index;
                    }
                    Ordering::Equal => at_least |= 1 << index,
                    Ordering::Greater => {}
                }
            }
            let Some(item) = least else { return Ok(()) };
            if self.is_candidate(inputs, at_least.count_ones() as usize, at_least.ilog2() as usize)
            {
                let holders =
                    inputs.iter().enumerate().filter(|(index, _)| at_least & 1 << index != 0);
                let score =
                    holders.fold(None, |score, (_, input)| Some(self.fold(score, input, 1.0)));
                if !candidates.offer(view, names::name_of(item), score.unwrap_or_default())? {
                    return Ok(());
                }
            }
        }
    }

    /// Sorts the members of `inputs` together, and offers each that qualifies as a candidate. They
    /// come in hash order, which is also the order of a large input's rows.
    fn merge(
        &self,
        view: &mut View<'_>,
        inputs: &[Input<'_>],
        candidates: &mut Candidates<'_>,
    ) -> Result<()> {
        view.expect_work(inputs.iter().map(|input| input.len).sum())?;
        let mut sorter = Sorter::new(view);
        for (index, input) in (0u64..).zip(inputs) {
            input.each(view, |view, member, score| {
                let value = [index.to_be_bytes(), score.to_be_bytes()];
                sorter
                    .push(view, &[&names::item(view, member)], value.as_flattened())
                    .map(|()| true)
            })?;
        }
        let mut records = sorter.finish(view)?;
        let mut record = records.next_record()?;
        let mut item = Vec::new();
        while let Some((key, _)) = record {
            key.clone_into(&mut item);
            let mut score = None;
            let mut occurrences = 0;
            let mut last_index = 0;
            while let Some((_, value)) = record.filter(|(key, _)| *key == item) {
                last_index = read_u64(value) as usize;
                let own = f64::from_bits(read_u64(&value[8..]));
                score = Some(self.fold(score, &inputs[last_index], own));
                occurrences += 1;
                record = records.next_record()?;
            }
            if let Some(score) =
                score.filter(|_| self.is_candidate(inputs, occurrences, last_index))
                && !candidates.offer(view, names::name_of(&item), score)?
            {
                break;
            }
        }
        Ok(())
    }
}

/// Whether merging can beat probing. It must read all its inputs first, which does not pay if `first`
/// is tiny or `limit` is low.
fn is_worth_merging(first: &Input<'_>, limit: u64) -> bool {
    first.len > SEARCHES_MAX as u64 && limit > first.len / MERGED_PER_PROBE
}

/// Puts the inputs that are to be merged before those to be probed, and returns their number.
fn arrange(inputs: &mut [Input<'_>], operation: Operation, merges: bool) -> usize {
    let Some((first, others)) = inputs.split_first_mut() else { return 0 };
    let mut affordable = first.len * MERGED_PER_PROBE;
    1 + match operation {
        Operation::Union => others.len(),
        _ if !merges => 0,
        // Each input thins out the candidates, which makes probing the next one cheaper. So all
        // merged inputs share one budget.
        Operation::Intersection => others
            .iter()
            .map_while(|other| affordable.checked_sub(other.len).map(|left| affordable = left))
            .count(),
        Operation::Difference => {
            others.sort_by_key(|other| other.len);
            others.partition_point(|other| other.len <= affordable)
        }
    }
}

/// A batch of members that join the result if they pass the lookups in the probed inputs.
struct Candidates<'a> {
    algebra: &'a Algebra<'a>,
    probed: &'a [Input<'a>],
    bytes: Vec<u8>,
    /// Where each member is in `bytes`, and its score so far.
    batch: Vec<(Range<usize>, f64)>,
    offered: u64,
    found: u64,
    visit: &'a mut Visit<'a>,
}

impl Candidates<'_> {
    /// Adds a candidate to the batch, and returns whether the result still needs more members.
    #[inline]
    fn offer(&mut self, view: &mut View<'_>, member: &[u8], score: f64) -> Result<bool> {
        if self.probed.is_empty() {
            self.found += 1;
            return (self.visit)(view, member, score).map(|()| self.found < self.algebra.limit);
        }
        self.batch.push((self.bytes.len()..self.bytes.len() + member.len(), score));
        self.bytes.extend_from_slice(member);
        self.offered += 1;
        // Under a low limit batches start small, and grow if few candidates get through.
        let worthwhile = (self.algebra.limit - self.found).max(self.offered / 2);
        if self.batch.len() as u64 >= worthwhile.min(BATCH_LEN_MAX as u64)
            || self.bytes.len() >= BATCH_BYTES_MAX
        {
            self.flush(view)?;
        }
        Ok(self.found < self.algebra.limit)
    }

    /// Looks the batch up in the probed inputs, and visits the members that pass.
    fn flush(&mut self, view: &mut View<'_>) -> Result<()> {
        let Self { algebra, bytes, batch, .. } = self;
        for input in self.probed {
            if batch.is_empty() {
                break;
            }
            let members = batch.iter().map(|(span, _)| &bytes[span.clone()]);
            let mut scores = input.scores(view, members)?.into_iter();
            batch.retain_mut(|(_, so_far)| {
                let score = scores.next().flatten();
                if let Some(score) = score {
                    *so_far = algebra.fold(Some(*so_far), input, score);
                }
                score.is_some() == (algebra.operation == Operation::Intersection)
            });
        }
        batch.truncate((algebra.limit - self.found) as usize);
        self.found += batch.len() as u64;
        batch.drain(..).try_for_each(|(span, score)| (self.visit)(view, &bytes[span], score))?;
        bytes.clear();
        Ok(())
    }
}
