//! Deciding which shard gets which slots.

use thermocline_proto::slot::{SLOT_COUNT, SlotSet};

/// Shards within this share of their due count as balanced, since the sizes are estimates.
const TOLERANCE: f64 = 0.02;

/// A move has about this many bytes at most, so that an interruption undoes little.
const MOVE_BYTES_MAX: u64 = 1 << 30;

/// Gives out all slots as evenly as can be, where each shard keeps those in `kept`. `None` if two keep the same.
pub(super) fn divide(kept: &[SlotSet]) -> Option<Vec<SlotSet>> {
    let taken = kept.iter().fold(SlotSet::default(), |all, slots| all.union(slots));
    if taken.len() != kept.iter().map(SlotSet::len).sum::<usize>() {
        return None;
    }
    let (mut shares, free) = (kept.to_vec(), SlotSet::all().difference(&taken));
    let mut free = free.iter();
    for (index, share) in shares.iter_mut().enumerate() {
        let boundary = |index: usize| usize::from(SLOT_COUNT) * index / kept.len();
        let lacking = (boundary(index + 1) - boundary(index)).saturating_sub(share.len());
        free.by_ref().take(lacking).for_each(|slot| share.insert(slot));
    }
    Some(shares)
}

#[derive(Debug)]
pub(super) struct Move {
    /// Indexes of shards.
    pub from: usize,
    pub to: usize,
    pub slots: SlotSet,
    pub bytes: u64,
}

/// The moves that even out the bytes of `shards`, each a list of slots with their sizes. The one that is
/// `leaving` gives up all its slots, and then no other does.
pub(super) fn rebalance(shards: &[Vec<(u16, u64)>], leaving: Option<usize>) -> Vec<Move> {
    // An empty slot weighs a little, so that an empty cluster is divided by the number of slots.
    let weight = |bytes: u64| bytes as f64 + 1.0;
    let mut loads =
        Vec::from_iter(shards.iter().map(|it| it.iter().map(|it| weight(it.1)).sum::<f64>()));
    let staying = Vec::from_iter((0..shards.len()).filter(|index| Some(*index) != leaving));
    let due = loads.iter().sum::<f64>() / staying.len() as f64;
    let mut moves: Vec<Move> = Vec::new();
    if leaving.is_none() && loads.iter().all(|load| (load - due).abs() <= due * TOLERANCE) {
        return moves;
    }
    for from in (0..shards.len()).filter(|index| leaving.is_none_or(|it| it == *index)) {
        for &(slot, bytes) in shards[from].iter().rev() {
            // One shard is filled before the next, which keeps the slots in ranges.
            let has_room = |to: &usize| due - loads[*to] >= weight(bytes) / 2.0;
            let lightest =
                || staying.iter().copied().min_by(|a, b| loads[*a].total_cmp(&loads[*b]));
            let Some(to) = moves.last().map(|it| it.to).filter(has_room).or_else(lightest) else {
                break;
            };
            let helps =
                loads[from] - due > weight(bytes) / 2.0 && loads[to] + weight(bytes) < loads[from];
            if leaving.is_none() && !(helps && has_room(&to)) {
                continue;
            }
            loads[from] -= weight(bytes);
            loads[to] += weight(bytes);
            match moves.last_mut() {
                Some(last) if (last.from, last.to) == (from, to) && last.bytes < MOVE_BYTES_MAX => {
                    last.slots.insert(slot);
                    last.bytes += bytes;
                }
                _ => moves.push(Move { from, to, slots: [slot].into_iter().collect(), bytes }),
            }
        }
    }
    moves
}

#[cfg(test)]
mod tests {
    use super::*;

    fn texts(shares: Option<Vec<SlotSet>>) -> Vec<String> {
        shares.unwrap().iter().map(SlotSet::to_string).collect()
    }

    #[test]
    fn slots_are_divided_evenly_around_those_that_are_kept() {
        let sets = |texts: &[&str]| Vec::from_iter(texts.iter().map(|it| it.parse().unwrap()));
        assert_eq!(texts(divide(&sets(&["", "", ""]))), ["0-5460", "5461-10921", "10922-16383"]);
        assert_eq!(texts(divide(&sets(&["0-16383", ""]))), ["0-16383", ""]);
        assert_eq!(texts(divide(&sets(&["", "0-9999"]))), ["10000-16383", "0-9999"]);
        assert!(divide(&sets(&["5", "1-9"])).is_none());
    }

    /// Returns each shard's bytes.
    fn carry_out(shards: &mut [Vec<(u16, u64)>], leaving: Option<usize>) -> Vec<u64> {
        for Move { from, to, slots, .. } in rebalance(shards, leaving) {
            let moved =
                Vec::from_iter(shards[from].extract_if(.., |(slot, _)| slots.contains(*slot)));
            assert_eq!(moved.len(), slots.len());
            shards[to].extend(moved);
        }
        shards.iter().map(|slots| slots.iter().map(|(_, bytes)| bytes).sum()).collect()
    }

    #[test]
    fn shards_end_with_equal_bytes_and_a_second_run_moves_nothing() {
        let mut rng = fastrand::Rng::with_seed(1);
        for count in [2, 3, 7, 40] {
            let mut shards = vec![Vec::new(); count];
            for slot in 0..SLOT_COUNT {
                let index = usize::from(slot) * (count - 1) / usize::from(SLOT_COUNT);
                shards[index]
                    .push((slot, rng.u64(..if slot < 2000 { 9_000_000 } else { 1_000_000 })));
            }
            let is_even =
                |sizes: &[u64]| sizes.iter().all(|it| it.abs_diff(sizes[0]) < sizes[0] / 20);
            assert!(is_even(&carry_out(&mut shards, None)), "{count}");
            assert!(rebalance(&shards, None).is_empty(), "{count}");
            assert!(is_even(&carry_out(&mut shards, Some(0))[1..]) && shards[0].is_empty());
        }
    }

    #[test]
    fn an_empty_cluster_is_divided_by_slots_and_a_huge_slot_stays() {
        let mut shards = vec![Vec::from_iter((0..SLOT_COUNT).map(|slot| (slot, 0))), Vec::new()];
        carry_out(&mut shards, None);
        assert_eq!(shards[1].len(), 8192);
        let mut shards = vec![vec![(0, 10), (1, 1 << 40), (2, 10)], Vec::new()];
        assert_eq!(carry_out(&mut shards, None), [1 << 40, 20]);
    }
}
