//! Floats in the syntax of C's `strtod`: decimal, hexadecimal, `inf` and `infinity`.

use rustc_apfloat::Float;
use rustc_apfloat::ieee::Double;

use super::{parse_i64, skip_spaces, split_sign, until_nul};

/// Reads a score. Blanks, NaN, and most values that overflow or vanish are refused.
#[inline]
pub fn parse_f64(text: &[u8]) -> Option<f64> {
    if let Some(integer) = parse_i64(text) {
        return Some(integer as f64);
    }
    let value = read_f64(text)?;
    let is_refused =
        is_out_of_range(text, value.is_infinite(), value == 0.0) && !is_short_decimal(text);
    (!is_refused).then_some(value)
}

/// Whether the text is at most 19 significant digits times a power of ten from -342 to 308. Redis
/// reads those without `strtod`, and so without its range errors: `2e308` is `inf`, `1e309` is not.
fn is_short_decimal(text: &[u8]) -> bool {
    let Some(Parts { whole, fraction, exponent }) = Parts::split(split_sign(text).1, b'e') else {
        return false;
    };
    let digits = || whole.iter().chain(fraction);
    digits().all(u8::is_ascii_digit)
        && digits().skip_while(|&&digit| digit == b'0').count() <= 19
        && (-342..=308).contains(&(exponent - fraction.len() as i64))
}

/// Reads one end of a score range, after its optional `(`. Unlike a score it may be empty (zero),
/// start with blanks, end at a NUL, or be out of range.
pub fn parse_f64_bound(text: &[u8]) -> Option<f64> {
    match until_nul(text) {
        b"" => Some(0.0),
        text => read_f64(skip_spaces(text)),
    }
}

fn read_f64(text: &[u8]) -> Option<f64> {
    match read_hexadecimal::<Double>(text) {
        Some(value) => Some(f64::from_bits(value.to_bits() as u64)),
        None => read_decimal(text),
    }
}

/// Rust's syntax for floats is C's without the hexadecimal form.
pub(super) fn read_decimal(text: &[u8]) -> Option<f64> {
    str::from_utf8(text).ok()?.parse().ok().filter(|value: &f64| !value.is_nan())
}

/// Whether a well-formed number was read as infinity or zero though it spells neither.
pub(super) fn is_out_of_range(text: &[u8], is_infinite: bool, is_zero: bool) -> bool {
    let (_, text) = split_sign(text);
    if is_infinite {
        return !matches!(text, [b'i' | b'I', ..]);
    }
    // A number that spells zero has its exponent, or nothing, after the zeros.
    let exponent_markers = if matches!(text, [_, b'x' | b'X', ..]) { b"pP" } else { b"eE" };
    let after_zeros = || text.iter().find(|byte| !b"0.xX".contains(byte));
    is_zero && after_zeros().is_some_and(|byte| !exponent_markers.contains(byte))
}

/// Reads `[sign]0xH.H[pEXPONENT]`, correctly rounded.
pub(super) fn read_hexadecimal<F: Float>(text: &[u8]) -> Option<F> {
    let (negative, [b'0', b'x' | b'X', text @ ..]) = split_sign(text) else {
        return None;
    };
    let Parts { whole, fraction, mut exponent } = Parts::split(text, b'p')?;
    exponent -= 4 * fraction.len() as i64;
    let mut significand = 0_u128;
    for &digit in whole.iter().chain(fraction) {
        let digit = u128::from(char::from(digit).to_digit(16)?);
        if significand >> 120 == 0 {
            significand = significand << 4 | digit;
        } else {
            // This far down, rounding only needs to know whether any bit is set.
            significand |= u128::from(digit != 0);
            exponent += 4;
        }
    }
    // The library rounds. It demands an exponent, and one that cannot overflow its `i32`.
    let exponent = exponent.clamp(-100_000, 100_000);
    let value: F = format!("0x{significand:x}p{exponent}").parse().ok()?;
    Some(if negative { -value } else { value })
}

/// An unsigned number, cut at its point and at the letter before its exponent.
struct Parts<'a> {
    whole: &'a [u8],
    fraction: &'a [u8],
    exponent: i64,
}

impl<'a> Parts<'a> {
    fn split(text: &'a [u8], exponent_marker: u8) -> Option<Self> {
        let mut parts = text.splitn(2, |byte| byte.eq_ignore_ascii_case(&exponent_marker));
        let mut digits = parts.next()?.splitn(2, |&byte| byte == b'.');
        let whole = digits.next()?;
        let fraction = digits.next().unwrap_or_default();
        let exponent = parts.next().map_or(Some(0), read_exponent)?;
        (whole.len() + fraction.len() > 0).then_some(Self { whole, fraction, exponent })
    }
}

/// Saturates far beyond what the digits of any argument could offset.
fn read_exponent(text: &[u8]) -> Option<i64> {
    let (negative, digits) = split_sign(text);
    let value = digits.iter().try_fold(0, |value: i64, &digit| {
        Some((value * 10 + i64::from(char::from(digit).to_digit(10)?)).min(1 << 40))
    })?;
    (!digits.is_empty()).then_some(if negative { -value } else { value })
}

#[cfg(test)]
mod tests {
    use super::*;

    const INFINITY: f64 = f64::INFINITY;

    fn read_both_ways(text: &str) -> [Option<u64>; 2] {
        [parse_f64, parse_f64_bound].map(|parse| parse(text.as_bytes()).map(f64::to_bits))
    }

    #[test]
    fn scores_and_bounds_share_a_syntax() {
        for (text, value) in [
            ("-12", -12.0),
            ("+00012", 12.0),
            ("-0", -0.0),
            ("1.", 1.0),
            ("-.5E1", -5.0),
            ("0e999999", 0.0),
            ("9007199254740993", 9007199254740992.0),
            ("3e-324", 5e-324),
            ("2e308", INFINITY),
            ("-0.1e-341", -0.0),
            ("+inf", INFINITY),
            ("-Infinity", -INFINITY),
            ("0x10", 16.0),
            ("0X.8P1", 1.0),
            ("-0x0p9", -0.0),
            ("0x1.1p-1075", 5e-324),
            ("0x1.00000000000008", 1.0),
            ("0x1.000000000000080000000000000000000001", 1.0 + f64::EPSILON),
        ] {
            assert_eq!(read_both_ways(text), [Some(value.to_bits()); 2], "{text:?}");
        }
        let words = ["nan", "-NaN", "nan(1)", "infinit", "e5", "1f", "1_0"];
        let fragments = [" ", "1 ", "-", "+-1", ".", "1e", "1e+", "0x", "0x.", "0x1p", "0x1.2.3"];
        for text in words.into_iter().chain(fragments) {
            assert_eq!(read_both_ways(text), [None; 2], "{text:?}");
        }
    }

    #[test]
    fn only_bounds_are_lax() {
        for (text, value) in [
            ("", 0.0),
            (" \t1", 1.0),
            ("1\0x", 1.0),
            ("1e309", INFINITY),
            ("-0x1p1024", -INFINITY),
            ("0x1p99999999999999999999", INFINITY),
            ("1e-343", 0.0),
            ("1.00000000000000000000e-330", 0.0),
            ("0x1p-1075", 0.0),
            ("0x0.ep-2000", 0.0),
        ] {
            assert_eq!(read_both_ways(text), [None, Some(value.to_bits())], "{text:?}");
        }
    }
}
