//! Which of a request's arguments are keys.

use std::ops::Range;

use thermocline_proto::number::parse_i64;
use thermocline_proto::request::Request;

/// What a command does with a key, as far as a client can tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    /// Changes it, and reveals nothing of what it held.
    Write,
    ReadWrite,
}

#[derive(Clone, Copy)]
enum Place {
    /// `last` counts from the end if negative: -1 is the last argument.
    Span {
        first: usize,
        last: isize,
        step: usize,
    },
    /// The argument at this index says how many keys follow it.
    Counted(usize),
    Found(fn(Request<'_>) -> Range<usize>),
}

/// Indexes count the command's name as 0.
#[derive(Clone, Copy)]
pub struct Keys {
    place: Place,
    pub access: Access,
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
        Self { place: Place::Span { first, last, step }, access }
    }

    pub const fn counted(count_index: usize, access: Access) -> Self {
        Self { place: Place::Counted(count_index), access }
    }

    /// For keys that follow a keyword.
    pub const fn found_by(find: fn(Request<'_>) -> Range<usize>, access: Access) -> Self {
        Self { place: Place::Found(find), access }
    }

    /// A malformed request has fewer keys or none.
    pub fn of<'a>(
        &self,
        request: Request<'a>,
    ) -> impl ExactSizeIterator<Item = &'a [u8]> + use<'a> {
        let (indexes, step) = match self.place {
            Place::Span { first, last: last @ 0.., step } => (first..last as usize + 1, step),
            Place::Span { first, last, step } => {
                (first..request.len().saturating_add_signed(last + 1), step)
            }
            Place::Counted(index) => {
                let count = request.get(index).and_then(parse_i64).unwrap_or(0).max(0);
                (index + 1..(index + 1).saturating_add(count as usize), 1)
            }
            Place::Found(find) => (find(request), 1),
        };
        request.iter().take(indexes.end).skip(indexes.start).step_by(step)
    }
}
