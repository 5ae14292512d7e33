//! Searches for an order of operations that agrees with their timing and with a model.

use std::collections::HashSet;
use std::hash::Hash;

/// One request with its reply. It took effect at some moment between the two times.
#[derive(Clone, Debug)]
pub struct Timed<Operation> {
    pub sent: u64,
    pub answered: u64,
    pub operation: Operation,
}

/// Tries every order in which each client's operations could have followed each other. `step` gives
/// the next state if the reply fits. An error tells how many of each client's the best order holds.
pub fn linearize<State: Clone + Eq + Hash, Operation>(
    clients: &[Vec<Timed<Operation>>],
    start: State,
    step: impl Fn(&State, &Operation) -> Option<State>,
    only_reads: impl Fn(&Operation) -> bool,
) -> Result<(), (Vec<usize>, State)> {
    let mut furthest = (vec![0; clients.len()], start);
    let (mut open, mut seen) = (vec![furthest.clone()], HashSet::new());
    while let Some((done, state)) = open.pop() {
        let next = |client: usize| Some((client, clients[client].get(done[client])?));
        let mut candidates: Vec<_> = (0..clients.len()).filter_map(next).collect();
        // The one that was answered first is the likeliest, so it is pushed last.
        candidates.sort_by_key(|(_, it)| u64::MAX - it.answered);
        let Some(deadline) = candidates.last().map(|(_, it)| it.answered) else { return Ok(()) };
        let mut moves = Vec::new();
        for (client, timed) in candidates.into_iter().filter(|(_, it)| it.sent < deadline) {
            let Some(state) = step(&state, &timed.operation) else { continue };
            // A read that fits now is in the way of no order, so nothing else need be tried.
            if only_reads(&timed.operation) {
                moves = vec![(client, state)];
                break;
            }
            moves.push((client, state));
        }
        for (client, state) in moves {
            let mut done = done.clone();
            done[client] += 1;
            if seen.insert((done.clone(), state.clone())) {
                open.push((done, state));
            }
        }
        if done.iter().sum::<usize>() > furthest.0.iter().sum() {
            furthest = (done, state);
        }
    }
    Err(furthest)
}
