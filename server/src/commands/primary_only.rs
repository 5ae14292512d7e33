//! Parsing that the primary-only commands of several types share.
//!
//! A primary sends a command only if its conditions, such as `NX`, held. So a replica does not test
//! them again.

use thermocline_storage::Millis;

use super::keys::expiry::Unit;
use super::prelude::*;

/// What becomes of the deadline of a key or a field that is set.
#[derive(Clone, Copy)]
pub enum Lifetime {
    Kept,
    Given(Option<Millis>),
}

impl Lifetime {
    /// Reads the option `keyword`, which may also be a condition.
    pub fn read(&mut self, view: &View<'_>, keyword: &[u8], args: &mut Args<'_>) -> Outcome {
        match (keyword, Unit::of_keyword(keyword)) {
            (b"NX" | b"XX" | b"FNX" | b"FXX", _) => {}
            (b"KEEPTTL", _) => *self = Self::Kept,
            (_, Some(unit)) => {
                let deadline = unit.deadline(args.integer()?, view.now()).filter(|at| *at > 0);
                *self = Self::Given(Some(deadline.ok_or("ERR invalid expire time")? as Millis));
            }
            (_, None) => return Err(Error::SYNTAX),
        }
        Ok(())
    }
}

/// Reads a count, and then that many items of `words` words each.
pub fn counted<'a>(args: &mut Args<'a>, words: usize) -> Outcome<Args<'a>> {
    let count = args.within(1, i32::MAX.into())? as usize;
    args.split(count * words).ok_or(Error::Arity)
}
