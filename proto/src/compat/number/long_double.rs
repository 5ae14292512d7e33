//! The arithmetic of `INCRBYFLOAT`: x86's 80-bit `long double`, whatever the machine.

use std::fmt::Write;

use rustc_apfloat::ieee::{Double, X87DoubleExtended};
use rustc_apfloat::{Float, FloatConvert};

use super::parse_i64;
use super::strtod::{is_out_of_range, read_decimal, read_hexadecimal};

/// Redis reads no longer text as a number.
const TEXT_BYTES_MAX: usize = 5 * 1024 - 1;

/// An extended-precision float. It may be infinite, but is never NaN.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub struct LongDouble(X87DoubleExtended);

impl LongDouble {
    pub const ZERO: Self = Self(X87DoubleExtended::ZERO);

    /// Takes the syntax of a score, with this type's range and precision.
    pub fn parse(text: &[u8]) -> Option<Self> {
        if text.len() > TEXT_BYTES_MAX {
            return None;
        }
        let value = if let Some(integer) = parse_i64(text) {
            X87DoubleExtended::from_i128(integer.into()).value
        } else if let Some(value) = read_hexadecimal(text) {
            value
        } else {
            // The library's syntax differs from C's, so the reading as a double decides what is
            // well-formed, and supplies the infinities.
            let double = read_decimal(text)?;
            if text.last().is_some_and(u8::is_ascii_alphabetic) {
                Double::from_bits(double.to_bits().into()).convert(&mut false).value
            } else {
                str::from_utf8(text).ok()?.parse().ok()?
            }
        };
        (!is_out_of_range(text, value.is_infinite(), value.is_zero())).then_some(Self(value))
    }

    /// The greatest finite number.
    pub fn largest() -> Self {
        Self(X87DoubleExtended::largest())
    }

    pub fn negated(self) -> Self {
        Self(-self.0)
    }

    pub fn is_finite(self) -> bool {
        self.0.is_finite()
    }

    /// The sum, unless it is infinite or NaN.
    pub fn checked_add(self, other: Self) -> Option<Self> {
        let sum = (self.0 + other.0).value;
        sum.is_finite().then_some(Self(sum))
    }

    /// The product, rounded up to an integer. One beyond the range of `i64` saturates.
    pub fn ceil_times(self, factor: u32) -> i64 {
        let product = (self.0 * X87DoubleExtended::from_u128(factor.into()).value).value;
        product.to_i128_r(64, rustc_apfloat::Round::TowardPositive, &mut true).value as i64
    }

    /// The value as Redis stores it: rounded to 17 decimal places, without trailing zeros.
    pub fn to_text(self) -> Vec<u8> {
        let bits = self.0.to_bits();
        let significand = bits as u64;
        let exponent = ((bits >> 64) as i32 & 0x7fff) - 16383 - 63;
        let mut text = if !self.is_finite() {
            "inf".to_owned()
        } else if exponent >= 0 {
            print_whole(significand, exponent.unsigned_abs())
        } else {
            print_fixed(significand, exponent.unsigned_abs())
        };
        if self.0.is_negative() && text != "0" {
            text.insert(0, '-');
        }
        text.into_bytes()
    }
}

/// Prints `significand / 2^shift`, rounding a tie to the even digit.
fn print_fixed(significand: u64, shift: u32) -> String {
    const SCALE: u128 = 10_u128.pow(17);
    // The product is below 2^121, so any shift from 122 up gives zero.
    let scaled = u128::from(significand) * SCALE;
    let shift = shift.min(122);
    let is_odd = (scaled >> shift) & 1;
    let rounded = (scaled + (1 << (shift - 1)) - 1 + is_odd) >> shift;
    let mut text = format!("{}.{:017}", rounded / SCALE, rounded % SCALE);
    text.truncate(text.trim_end_matches('0').trim_end_matches('.').len());
    text
}

/// Prints `significand * 2^shift` in full, which can take 4933 digits.
fn print_whole(significand: u64, mut shift: u32) -> String {
    const BASE: u128 = 10_u128.pow(19);
    let mut limbs = vec![u128::from(significand) % BASE, u128::from(significand) / BASE];
    while shift > 0 {
        let step = shift.min(63);
        let mut carry = 0;
        for limb in &mut limbs {
            let product = (*limb << step) + carry;
            carry = product / BASE;
            *limb = product % BASE;
        }
        if carry > 0 {
            limbs.push(carry);
        }
        shift -= step;
    }
    let digits = limbs.iter().rev().fold(String::new(), |mut digits, limb| {
        let _ = write!(digits, "{limb:019}");
        digits
    });
    digits.trim_start_matches('0').to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Option<LongDouble> {
        LongDouble::parse(text.as_bytes())
    }

    fn add(left: &str, right: &str) -> Option<String> {
        let sum = parse(left).unwrap().checked_add(parse(right).unwrap())?;
        Some(String::from_utf8(sum.to_text()).unwrap())
    }

    #[test]
    fn sums_print_as_in_redis() {
        for (left, right, sum) in [
            ("0.1", "0.2", "0.3"),
            ("10.50", "0.1", "10.6"),
            ("5.0e3", "2.0e2", "5200"),
            ("1000", "1.8", "1001.79999999999999999"),
            ("1", "-1", "0"),
            ("-0", "-1e-30", "0"),
            ("0", "1e-4950", "0"),
            ("1.", "-0x1.8", "-0.5"),
            ("0", "0x1p-18", "0.00000381469726562"),
            ("0", "0x3p-18", "0.00001144409179688"),
            ("9223372036854775807", "2", "9223372036854775809"),
            ("0", "1e30", "1000000000000000000024696061952"),
        ] {
            assert_eq!(add(left, right).as_deref(), Some(sum), "{left} + {right}");
        }
        let largest = add("0", "1e4932").unwrap();
        assert_eq!((largest.len(), &largest[..30]), (4933, "100000000000000000000601894938"));
    }

    #[test]
    fn infinity_parses_but_is_no_sum() {
        let infinity = parse("-Infinity").unwrap();
        assert!(!infinity.is_finite());
        assert_eq!(infinity.to_text(), b"-inf");
        for (left, right) in [("inf", "1"), ("inf", "-inf"), ("1e4932", "1e4932")] {
            assert_eq!(add(left, right), None);
        }
    }

    #[test]
    fn refuses_what_redis_refuses() {
        for text in ["", " 1", "1 ", "1e", "1\0", "nan", "2e4932", "1e-4952", "1e-99999999999"] {
            assert_eq!(parse(text), None, "{text:?}");
        }
        assert_eq!(parse(&"0".repeat(TEXT_BYTES_MAX)), Some(LongDouble::ZERO));
        assert_eq!(parse(&"0".repeat(TEXT_BYTES_MAX + 1)), None);
    }
}
