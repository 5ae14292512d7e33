//! The segments by number, their two LRU orders, and the totals of their sizes.

use std::sync::Arc;

use lru::LruCache;

use super::index::{Place, SEGMENT_BITS};
use super::segment::{Queue, SEGMENT_BYTES, Segment, record_len_max};
use crate::base::row::{Identity, Value};

const SEGMENTS_MAX: usize = 1 << SEGMENT_BITS;

/// Segment numbers that are kept free, so that rows can be added and moved while others are
/// dropped.
const SPARE_NUMBERS: usize = SEGMENTS_MAX / 8;

struct Order {
    /// Every segment of the queue but the one that is being emptied.
    segments: LruCache<usize, ()>,
    /// The one that takes new records.
    open: Option<usize>,
    bytes: usize,
}

pub(super) struct Segments {
    by_number: Vec<Option<Segment>>,
    free_numbers: Vec<usize>,
    /// A freed segment's memory, kept for reuse. A full tier soon needs a new segment, and fresh
    /// memory costs page faults.
    spare: Option<Arc<[u8]>>,
    orders: [Order; 2],
    garbage: usize,
    /// Where the latest search for garbage ended.
    searched: usize,
}

impl Default for Segments {
    fn default() -> Self {
        let order = || Order { segments: LruCache::unbounded(), open: None, bytes: 0 };
        Self {
            by_number: Vec::new(),
            free_numbers: Vec::new(),
            spare: None,
            orders: [order(), order()],
            garbage: 0,
            searched: 0,
        }
    }
}

impl Segments {
    #[inline]
    pub fn get(&self, number: usize) -> &Segment {
        self.by_number[number].as_ref().expect("the segment has been freed")
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes_in(Queue::Probation) + self.bytes_in(Queue::Protected)
    }

    #[inline]
    pub fn bytes_in(&self, queue: Queue) -> usize {
        self.orders[queue as usize].bytes
    }

    /// The bytes of the records that the index no longer points to.
    pub fn garbage(&self) -> usize {
        self.garbage
    }

    #[inline]
    pub fn is_short_of_numbers(&self) -> bool {
        self.by_number.len() - self.free_numbers.len() > SEGMENTS_MAX - SPARE_NUMBERS
    }

    /// Changes a segment, and keeps the totals right.
    #[inline]
    pub fn change<T>(&mut self, number: usize, change: impl FnOnce(&mut Segment) -> T) -> T {
        let segment = self.by_number[number].as_mut().expect("the segment has been freed");
        let order = &mut self.orders[segment.queue as usize];
        order.bytes -= segment.weight();
        self.garbage -= segment.garbage;
        let result = change(segment);
        order.bytes += segment.weight();
        self.garbage += segment.garbage;
        result
    }

    /// Like [`Segments::append`], but the value stays where it is, beside the segment.
    pub fn append_beside(&mut self, queue: Queue, identity: Identity<'_>, value: &Value) -> Place {
        let segment = self.open_segment(queue, record_len_max(identity, 0));
        let offset = self.change(segment, |open| open.append_large(identity, value.clone()));
        Place { segment, offset }
    }

    /// Adds a record to the front of `queue`.
    pub fn append(&mut self, queue: Queue, identity: Identity<'_>, value: &[u8]) -> Place {
        let segment = self.open_segment(queue, record_len_max(identity, value.len()));
        Place { segment, offset: self.change(segment, |open| open.append(identity, value)) }
    }

    #[inline]
    fn open_segment(&mut self, queue: Queue, record_len: usize) -> usize {
        match self.orders[queue as usize].open {
            Some(open) if self.get(open).has_space_for(record_len) => open,
            _ => self.open_next(queue, record_len),
        }
    }

    #[cold]
    fn open_next(&mut self, queue: Queue, record_len: usize) -> usize {
        self.seal_open(queue);
        let number = self.free_numbers.pop().unwrap_or_else(|| {
            self.by_number.push(None);
            self.by_number.len() - 1
        });
        assert!(number < SEGMENTS_MAX, "rows are dropped before the numbers run out");
        let order = &mut self.orders[queue as usize];
        order.bytes += self.by_number[number]
            .insert(Segment::new(queue, record_len, self.spare.take()))
            .weight();
        order.segments.push(number, ());
        order.open = Some(number);
        number
    }

    fn seal(&mut self, number: usize) {
        self.spare = self.change(number, Segment::seal).or(self.spare.take());
    }

    fn seal_open(&mut self, queue: Queue) {
        if let Some(open) = self.orders[queue as usize].open.take() {
            self.seal(open);
            self.free_if_unused(open);
        }
    }

    /// Makes a record garbage, and returns its value if that is large.
    #[inline]
    pub fn retire(&mut self, place: Place) -> Option<Value> {
        let large = self.change(place.segment, |segment| segment.retire(place.offset));
        self.free_if_unused(place.segment);
        large
    }

    /// Frees a sealed segment that has no live rows. One that is being emptied is in no LRU order,
    /// and is freed by the code that empties it.
    #[inline]
    fn free_if_unused(&mut self, number: usize) {
        let segment = self.get(number);
        if segment.live_rows == 0 && segment.is_sealed {
            let order = &mut self.orders[segment.queue as usize];
            if order.segments.pop(&number).is_some() {
                self.free(number);
            }
        }
    }

    /// Frees an empty segment, which must already be out of its LRU order.
    pub fn free(&mut self, number: usize) {
        let segment = self.by_number[number].take().expect("a segment is freed once");
        assert_eq!(segment.live_rows, 0, "the index still points into the segment");
        self.orders[segment.queue as usize].bytes -= segment.weight();
        self.garbage -= segment.garbage;
        self.free_numbers.push(number);
        self.spare = segment.into_spare().or(self.spare.take());
    }

    pub fn oldest(&self, queue: Queue) -> Option<usize> {
        self.orders[queue as usize].segments.peek_lru().map(|(number, ())| *number)
    }

    /// Moves a segment to the front of its queue.
    pub fn promote(&mut self, number: usize) {
        let queue = self.change(number, |segment| {
            *segment.used_rows.get_mut() = 0;
            segment.queue
        });
        self.orders[queue as usize].segments.promote(&number);
    }

    /// Takes a segment out of its order, sealed, for the caller to empty and to free.
    pub fn take_out(&mut self, number: usize) {
        let order = &mut self.orders[self.get(number).queue as usize];
        order.segments.pop(&number);
        if order.open.take_if(|open| *open == number).is_some() {
            self.seal(number);
        }
    }

    /// Finds a sealed segment that is over a third garbage, but only once all segments together
    /// are.
    #[inline]
    pub fn find_wasteful(&mut self) -> Option<usize> {
        // The margin covers any garbage in the open segments, so some sealed segment must qualify.
        if self.garbage <= self.bytes() / 3 + self.orders.len() * SEGMENT_BYTES {
            return None;
        }
        let len = self.by_number.len();
        let is_wasteful = |number: &usize| {
            let segment = self.by_number[*number].as_ref();
            segment.is_some_and(|it| it.is_sealed && it.garbage > it.weight() / 3)
        };
        self.searched = (self.searched..len).chain(0..self.searched).find(is_wasteful)?;
        Some(self.searched)
    }
}
