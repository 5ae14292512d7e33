//! Numbers as C treats them, which is what scripts written for Redis expect.

use std::ffi::CStr;

/// A cast as on x86-64, where whatever does not fit becomes `i64::MIN`.
pub fn truncate(number: f64) -> i64 {
    if number < -(i64::MIN as f64) { number as i64 } else { i64::MIN }
}

/// The number that starts `text`, and its length, which is 0 if there is none.
pub fn parse_prefix(text: &CStr) -> (f64, usize) {
    let mut end = std::ptr::null_mut();
    // SAFETY: `text` ends with a zero, and `end` is left pointing into it.
    unsafe { (libc::strtod(text.as_ptr(), &mut end), end.offset_from(text.as_ptr()) as usize) }
}

/// Formats `number` as C's `%g` does, with this many significant `digits`, up to 17. Lua itself
/// uses 14.
pub fn format_general(number: f64, digits: i32, space: &mut [u8; 32]) -> &[u8] {
    let start = space.as_mut_ptr().cast();
    // SAFETY: the arguments match the format, and the length is that of `space`.
    let len = unsafe { libc::snprintf(start, space.len(), c"%.*g".as_ptr(), digits, number) };
    &space[..len as usize]
}
