//! *Warms* the rows of coming requests: prefetches them into the processor's cache, many at a time.
//!
//! A pipeline brings enough requests of its own. On a busy thread, the lone requests of all ready
//! connections are *gathered* first, and whichever runs next warms the rows of them all.

use std::cell::RefCell;
use std::ops::Range;

use thermocline_proto::request::RequestQueue;
use thermocline_storage::{Glance, Guess, WARMED_MAX, warm};

use crate::state::guess::guess;
use crate::state::limits::client_memory;

/// Fewer requests than this gain nothing from being warmed together.
const WARMED_MIN: usize = 3;

/// A thread starts gathering once it has seen this many lone requests without going idle. It stops
/// when a round gathers fewer than [`WARMED_MIN`].
const BUSY_FROM: usize = 8;

const GATHERED_MAX: usize = 4 * WARMED_MAX;
const GATHERED_REQUEST_LEN_MAX: usize = 1024;

#[derive(Default)]
struct Gathering {
    /// The guesses without their key, field and member, and where those three lie in `names`.
    guesses: Vec<(Guess<'static>, [Range<usize>; 3])>,
    names: Vec<u8>,
    /// The lone requests since the thread was last idle, counted up to [`BUSY_FROM`].
    met: usize,
}

thread_local! {
    static GATHERING: RefCell<Gathering> = RefCell::default();
}

impl Gathering {
    /// Adds a request's guess to this round, unless the thread is not busy or the round is full.
    /// Returns whether it was added.
    fn offer(&mut self, Guess { db, key, field, member, is_at_back }: Guess<'_>) -> bool {
        if self.met < BUSY_FROM {
            self.met += 1;
            return false;
        }
        if self.guesses.len() == GATHERED_MAX {
            return false;
        }
        let places = [key, field, member].map(|name| {
            self.names.extend_from_slice(name);
            self.names.len() - name.len()..self.names.len()
        });
        self.guesses.push((Guess { db, is_at_back, ..Guess::default() }, places));
        true
    }

    fn warm(&mut self, data: Glance<'_>) {
        for chunk in self.guesses.chunks(WARMED_MAX) {
            warm(
                data,
                chunk.iter().map(|(rest, places)| {
                    let [key, field, member] = places.clone().map(|place| &self.names[place]);
                    Guess { key, field, member, ..*rest }
                }),
            );
        }
        self.end_round();
    }

    fn end_round(&mut self) {
        if (1..WARMED_MIN).contains(&self.guesses.len()) {
            self.met = 0;
        }
        self.guesses.clear();
        self.names.clear();
    }
}

/// Notes that this thread has gone idle. Unless it is gathering already, its count of lone requests
/// starts again.
pub fn note_rest() {
    GATHERING.with_borrow_mut(|it| {
        if it.met < BUSY_FROM {
            it.met = 0;
        }
    });
}

/// Lets the other ready connections go first if `requests` is a lone one on a busy thread, so that
/// the rows of them all are warmed together.
#[inline]
pub async fn gather(requests: &RequestQueue, db: u32) {
    if requests.len() == 1
        && requests.buffered_bytes() <= GATHERED_REQUEST_LEN_MAX
        && !client_memory::is_tight()
        && GATHERING.with_borrow_mut(|it| it.offer(guess(db, requests.get(0))))
    {
        tokio::task::yield_now().await;
    }
}

/// Warms the rows of up to [`WARMED_MAX`] requests from `next` on, or else those that were gathered.
#[inline]
pub fn warm_coming(data: Glance<'_>, requests: &RequestQueue, next: usize, db: u32) {
    let coming = next..requests.len();
    if coming.len() >= WARMED_MIN {
        warm(data, coming.map(|index| guess(db, requests.get(index))));
    } else {
        GATHERING.with_borrow_mut(|it| it.warm(data));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Offers `requests` lone requests in one round, and returns how many were gathered.
    fn round(requests: usize) -> usize {
        let offer = || GATHERING.with_borrow_mut(|it| it.offer(Guess::default()));
        let gathered = (0..requests).filter(|_| offer()).count();
        GATHERING.with_borrow_mut(Gathering::end_round);
        note_rest();
        gathered
    }

    #[test]
    fn only_a_busy_thread_gathers_and_only_so_many() {
        assert_eq!([7, 7, 20, 5, 500, 2, 2].map(round), [0, 0, 12, 5, GATHERED_MAX, 2, 0]);
    }
}
