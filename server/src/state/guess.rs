//! Guesses which rows a request will use, without looking its command up.

use thermocline_proto::request::Request;
use thermocline_storage::Guess;

/// Guesses the key, hash field, sorted-set member and list end from the argument positions that
/// most commands use. A wrong guess only prefetches rows in vain.
#[inline]
pub fn guess(db: u32, request: Request<'_>) -> Guess<'_> {
    // The default slice has no address, and then takes some processors a hundred cycles to compare.
    let at = |index| request.get(index).unwrap_or(&b" "[..0]);
    let is_at_back = matches!(at(0), [b'R' | b'r', ..]);
    Guess { db, key: at(1), field: at(2), member: at(request.len() - 1), is_at_back }
}
