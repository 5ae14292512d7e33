//! Exactly uniform picks from a collection, as ranks.

use std::ops::Range;

use thermocline_storage::sample;

use crate::commands::prelude::*;

/// The largest count for picks that may repeat. Such a count is not limited by the collection's
/// size, so nothing else would bound the reply.
const REPEATING_MAX: u64 = 100_000_000;

const REPEATING_BYTES_MAX: u64 = 1 << 30;

/// Each time this many picks are written, the whole reply's size is estimated from their average.
const PICKS_PER_FORECAST: u64 = 1024;

/// The count of a command such as `HRANDFIELD`. A negative one allows picks to repeat.
#[derive(Clone, Copy)]
pub struct Picks(pub i64);

impl Picks {
    /// Reads `count [with]`, and tells whether the keyword `with` was there.
    pub fn parse(mut args: Args<'_>, with: &str) -> Outcome<(Self, bool)> {
        let count = args.within(-i64::MAX, i64::MAX)?;
        let is_with = args.eat(with);
        args.end()?;
        if is_with && count.abs() > i64::MAX / 2 {
            return Err("ERR value is out of range".into());
        }
        Ok((Self(count), is_with))
    }

    /// How many picks the reply has, if the collection has `len` elements.
    pub fn count(self, len: u64) -> Outcome<u64> {
        match self.0.unsigned_abs() {
            count if self.0 >= 0 || len == 0 => Ok(count.min(len)),
            count @ ..=REPEATING_MAX => Ok(count),
            _ => {
                Err(format!("ERR value is out of range, at most {REPEATING_MAX} picks may repeat")
                    .into())
            }
        }
    }

    /// Visits the picks, as runs of ranks.
    pub fn each(
        self,
        view: &mut View<'_>,
        out: &mut Output,
        len: u64,
        mut visit: impl FnMut(&mut View<'_>, &mut Output, Range<u64>) -> Outcome,
    ) -> Outcome {
        let count = self.count(len)?;
        if self.0 >= 0 && count == len {
            return visit(view, out, 0..len);
        }
        view.spend(count)?;
        let mut rng = view.rng().fork();
        if self.0 >= 0 {
            return sample(rng, len, count).try_for_each(|rank| visit(view, out, rank..rank + 1));
        }
        let start = out.mark();
        for done in 1..=count {
            let rank = rng.u64(..len);
            visit(view, out, rank..rank + 1)?;
            let bytes = out.len_since(start);
            let forecast =
                if done % PICKS_PER_FORECAST == 0 { bytes / done * count } else { bytes };
            if forecast > REPEATING_BYTES_MAX {
                return Err("ERR the reply is too large: picks that repeat may take 1 GB".into());
            }
        }
        Ok(())
    }
}
