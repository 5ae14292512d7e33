//! What the unions, intersections and differences of sets and of sorted sets share.

use thermocline_storage::types::{Algebra, Operation};

use crate::commands::prelude::*;

pub const UNITING: &str = "O(n log n) for n members in all";
pub const INTERSECTING: &str = "O(m log n) for each key, where the smallest has m members";
pub const SUBTRACTING: &str = "O(m log n) for each key, where the first has m members";

pub const COUNTED: &[Keys] = &[Keys::counted(1, Access::Read)];

pub const CARD: &str = "numkeys key [key ...] [LIMIT limit]";

/// Reads any number of `LIMIT limit`, of which the last counts. A union may also have `APPROX`,
/// which the exact count satisfies.
pub fn limit(mut args: Args<'_>, operation: Operation) -> Outcome<u64> {
    let mut limit = 0;
    while let Some(keyword) = args.keyword() {
        match &*keyword {
            b"LIMIT" => limit = args.at_least(0, "ERR LIMIT can't be negative")?,
            b"APPROX" if operation == Operation::Union => {}
            _ => return Err(Error::SYNTAX),
        }
    }
    Ok(if limit == 0 { u64::MAX } else { limit })
}

pub fn count(
    view: &mut View<'_>,
    out: &mut Output,
    limit: u64,
    mut algebra: Algebra<'_>,
) -> Outcome {
    algebra.limit = limit;
    out.integer(algebra.run(view, |_, _, _| Ok(()))?);
    Ok(())
}
