//! Numbers as Redis reads and prints them, byte for byte.

mod float_text;
mod grisu;
mod integer;
mod long_double;
mod strtod;

pub use float_text::{FloatText, format_f64, format_f64_short};
pub use integer::{parse_i64, parse_u64};
pub use long_double::LongDouble;
pub use strtod::{parse_f64, parse_f64_bound};

/// What C sees of an argument that it takes for a string.
fn until_nul(text: &[u8]) -> &[u8] {
    &text[..memchr::memchr(0, text).unwrap_or(text.len())]
}

fn skip_spaces(text: &[u8]) -> &[u8] {
    &text[text.iter().take_while(|&&byte| crate::words::is_space(byte)).count()..]
}

/// Whether the text starts with a minus, and what follows its optional sign.
fn split_sign(text: &[u8]) -> (bool, &[u8]) {
    match text {
        [b'-', rest @ ..] => (true, rest),
        [b'+', rest @ ..] | rest => (false, rest),
    }
}
