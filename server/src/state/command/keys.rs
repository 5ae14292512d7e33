//! Which of a request's arguments are keys.

use std::ops::Range;

use thermocline_proto::number::parse_i64;
use thermocline_proto::request::Request;

/// What a command does with a key, as far as a client can tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Reveals at most whether it or an element exists, its type or its size.
    Metadata,
    Read,
    /// Changes it, and reveals nothing of what it held.
    Write,
    ReadWrite,
}

#[derive(Clone, Copy)]
pub enum Place {
    /// `last` counts from the end if negative: -1 is the last argument.
    Span {
        first: usize,
        last: isize,
        step: usize,
    },
    /// The argument at `index` says how many keys follow it.
    Counted {
        index: usize,
        step: usize,
    },
    Found(fn(Request<'_>) -> Range<usize>),
}

/// Where some of a command's keys are, and what it does with them. The command's name is index 0.
#[derive(Clone, Copy)]
pub struct Keys {
    pub place: Place,
    /// The widest access that any request of the command needs.
    pub access: Access,
    /// Works out the access that one request needs, where that depends on its options.
    pub narrowing: Option<fn(Request<'_>) -> Access>,
}

impl Keys {
    pub const fn at(index: usize, access: Access) -> Self {
        Self::span(index, index as isize, 1, access)
    }

    /// Every argument from `first` on.
    pub const fn from(first: usize, access: Access) -> Self {
        Self::span(first, -1, 1, access)
    }

    pub const fn span(first: usize, last: isize, step: usize, access: Access) -> Self {
        Self { place: Place::Span { first, last, step }, access, narrowing: None }
    }

    pub const fn counted(count_index: usize, access: Access) -> Self {
        Self { place: Place::Counted { index: count_index, step: 1 }, access, narrowing: None }
    }

    /// Like [`Keys::counted`], where a value follows each key.
    pub const fn counted_pairs(count_index: usize, access: Access) -> Self {
        Self { place: Place::Counted { index: count_index, step: 2 }, access, narrowing: None }
    }

    /// For keys that follow a keyword.
    pub const fn found_by(find: fn(Request<'_>) -> Range<usize>, access: Access) -> Self {
        Self { place: Place::Found(find), access, narrowing: None }
    }

    /// For a first key whose access depends on the options.
    pub const fn varying(narrowing: fn(Request<'_>) -> Access) -> Self {
        Self { narrowing: Some(narrowing), ..Self::at(1, Access::ReadWrite) }
    }

    pub fn access_in(&self, request: Request<'_>) -> Access {
        self.narrowing.map_or(self.access, |narrow| narrow(request))
    }

    /// Whether the request's count of keys, if it has one, is a number, and that many keys follow.
    pub fn fits(&self, request: Request<'_>) -> bool {
        let Place::Counted { index, .. } = self.place else { return true };
        request.get(index).and_then(parse_i64) == Some(self.of(request).len() as i64)
    }

    /// The keys in `request`. A malformed request has fewer or none.
    pub fn of<'a>(
        &self,
        request: Request<'a>,
    ) -> impl ExactSizeIterator<Item = &'a [u8]> + use<'a> {
        let (indexes, step) = match self.place {
            Place::Span { first, last: last @ 0.., step } => (first..last as usize + 1, step),
            Place::Span { first, last, step } => {
                (first..request.len().saturating_add_signed(last + 1), step)
            }
            Place::Counted { index, step } => {
                let count = request.get(index).and_then(parse_i64).unwrap_or(0).max(0);
                (index + 1..(index + 1).saturating_add(step.saturating_mul(count as usize)), step)
            }
            Place::Found(find) => (find(request), 1),
        };
        request.iter().take(indexes.end).skip(indexes.start).step_by(step)
    }
}
