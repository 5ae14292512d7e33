//! The sparse encoding: runs of registers with one value. Lengths and values are stored less one.
//!
//! ```text
//! 00llllll            up to 64 zeros
//! 01llllll llllllll   up to 16384 zeros
//! 1vvvvvll            up to 4 registers with a value of up to 32
//! ```
//!
//! The same registers can be written in many ways. Runs are split and joined exactly where Redis
//! does, so that the bytes are the same.

use std::ops::Range;

use smallvec::SmallVec;

use super::{HEADER_LEN, Invalid, LEN_READ_MAX, REGISTERS, Sketch};

const VALUE_MAX: u8 = 32;
const VALUE_RUN_MAX: usize = 4;
const SHORT_ZEROS_MAX: usize = 64;

/// How many steps Redis takes in looking for runs to join, from the one before a change.
const JOIN_STEPS: usize = 5;

#[derive(Clone, Copy)]
struct Run {
    value: u8,
    len: usize,
    /// In bytes.
    size: usize,
}

impl Run {
    /// Like Redis, this reads a missing second byte as zero.
    #[inline]
    fn read(bytes: &[u8], at: usize) -> Option<Self> {
        let first = *bytes.get(at)?;
        let low = usize::from(first & 0x3f);
        Some(match first >> 6 {
            0 => Self { value: 0, len: low + 1, size: 1 },
            1 => {
                let second = bytes.get(at + 1).map_or(0, |byte| usize::from(*byte));
                Self { value: 0, len: (low << 8 | second) + 1, size: 2 }
            }
            _ => Self { value: (first >> 2 & 0x1f) + 1, len: (low & 3) + 1, size: 1 },
        })
    }
}

/// Encodes runs, given as values and lengths. Empty ones are left out.
fn encode(runs: &[(u8, usize)]) -> SmallVec<[u8; 8]> {
    let mut bytes = SmallVec::new();
    for &(value, len) in runs {
        match (value, len) {
            (_, 0) => {}
            (0, ..=SHORT_ZEROS_MAX) => bytes.push(len as u8 - 1),
            (0, _) => bytes.extend((0x4000 | (len as u16 - 1)).to_be_bytes()),
            _ => bytes.push(0x80 | (value - 1) << 2 | (len as u8 - 1)),
        }
    }
    bytes
}

/// Fails, perhaps after some visits, unless the runs cover exactly all the registers.
#[inline]
pub fn for_each_run(runs: &[u8], mut visit: impl FnMut(Range<usize>, u8)) -> Result<(), Invalid> {
    let mut at = 0;
    let mut index = 0;
    while let Some(run) = Run::read(runs, at) {
        if index + run.len > REGISTERS {
            return Err(Invalid::Registers);
        }
        visit(index..index + run.len, run.value);
        at += run.size;
        index += run.len;
    }
    if index == REGISTERS { Ok(()) } else { Err(Invalid::Registers) }
}

/// Where a run starts. Remembering one lets a merge go through the runs only once.
#[derive(Clone, Copy)]
pub struct Place {
    at: usize,
    first_register: usize,
    /// Where the run before it starts, if there is one.
    previous_at: usize,
}

impl Place {
    pub const FIRST: Self = Self { at: HEADER_LEN, first_register: 0, previous_at: HEADER_LEN };
}

impl Sketch<'_> {
    /// Tells whether the register changed, or gives `None` if the string must turn dense first.
    pub(super) fn raise_sparse(
        &mut self,
        index: usize,
        value: u8,
        len_max: usize,
    ) -> Result<Option<bool>, Invalid> {
        if value > VALUE_MAX {
            return Ok(None);
        }
        let (place, run) = self.find_run(index).ok_or(Invalid::Registers)?;
        if run.value >= value {
            return Ok(Some(false));
        }
        let before = index - place.first_register;
        let split = encode(&[(run.value, before), (value, 1), (run.value, run.len - before - 1)]);
        if split.len() > run.size && self.bytes.len() + split.len() - run.size > len_max {
            return Ok(None);
        }
        self.splice(place.at..place.at + run.size, &split);
        self.join_runs(place.previous_at);
        Ok(Some(true))
    }

    fn find_run(&mut self, index: usize) -> Option<(Place, Run)> {
        let bytes = Some(&*self.bytes).filter(|bytes| bytes.len() < LEN_READ_MAX)?;
        let start = if index >= self.place.first_register { self.place } else { Place::FIRST };
        // A change may join its run to the one before, but that one still starts where it did.
        let mut place = start;
        let mut steady = Place::FIRST;
        loop {
            let run = Run::read(bytes, place.at)?;
            let first_register = place.first_register + run.len;
            if index < first_register {
                self.place = steady;
                return (place.at + run.size <= bytes.len()).then_some((place, run));
            }
            steady = place;
            place = Place { at: place.at + run.size, first_register, previous_at: place.at };
        }
    }

    fn join_runs(&mut self, mut at: usize) {
        for _ in 0..JOIN_STEPS {
            let Some(run) = Run::read(&self.bytes, at) else { return };
            let joinable = Run::read(&self.bytes, at + run.size).filter(|next| {
                run.value > 0 && next.value == run.value && run.len + next.len <= VALUE_RUN_MAX
            });
            match joinable {
                Some(next) => self.splice(at..at + 2, &encode(&[(run.value, run.len + next.len)])),
                None => at += run.size,
            }
        }
    }
}
