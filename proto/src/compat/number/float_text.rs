//! The layout of a printed double.

use std::ops::Deref;

use super::grisu::{self, Decimal};

/// Whole numbers up to this magnitude print as integers, with every digit.
const INTEGER_MAX: f64 = (1_u64 << 62) as f64;

/// A printed double, held on the stack.
#[derive(Clone, Copy, Debug)]
pub struct FloatText {
    bytes: [u8; 31],
    length: u8,
}

/// Prints a double as Redis prints a score.
pub fn format_f64(value: f64) -> FloatText {
    format(value, INTEGER_MAX)
}

/// Prints a double as Redis does for a digest, where a round number takes an exponent too.
pub fn format_f64_short(value: f64) -> FloatText {
    format(value, 0.0)
}

#[inline]
fn format(value: f64, integer_max: f64) -> FloatText {
    let mut text = FloatText { bytes: [b'0'; 31], length: 0 };
    if value.is_sign_negative() && !value.is_nan() {
        text.push("-");
    }
    let magnitude = value.abs();
    if magnitude <= integer_max && magnitude as i64 as f64 == magnitude {
        text.push(itoa::Buffer::new().format(magnitude as i64));
    } else if magnitude.is_finite() {
        text.push_decimal(grisu::to_decimal(magnitude));
    } else {
        text.push(if value.is_nan() { "nan" } else { "inf" });
    }
    text
}

impl FloatText {
    fn push_decimal(&mut self, Decimal { digits, exponent }: Decimal) {
        let mut buffer = itoa::Buffer::new();
        let digits = buffer.format(digits);
        let whole_digits = digits.len() as i32 + exponent;
        let scientific_exponent = whole_digits - 1;

        if (0..8).contains(&exponent) {
            self.push(digits);
            self.push_zeros(exponent);
        } else if exponent < 0 && (exponent > -7 || scientific_exponent.abs() < 4) {
            let (whole, fraction) = digits.split_at(whole_digits.max(0) as usize);
            self.push(if whole.is_empty() { "0" } else { whole });
            self.push(".");
            self.push_zeros((-whole_digits).max(0));
            self.push(fraction);
        } else {
            let (first, rest) = digits.split_at(1);
            self.push(first);
            if !rest.is_empty() {
                self.push(".");
                self.push(rest);
            }
            self.push(if scientific_exponent < 0 { "e" } else { "e+" });
            self.push(itoa::Buffer::new().format(scientific_exponent));
        }
    }

    fn push(&mut self, text: &str) {
        self.bytes[self.length.into()..][..text.len()].copy_from_slice(text.as_bytes());
        self.length += text.len() as u8;
    }

    /// Unwritten bytes already hold the digit zero.
    fn push_zeros(&mut self, count: i32) {
        self.length += count as u8;
    }
}

impl Deref for FloatText {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes[..self.length.into()]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::number::parse_f64;

    #[test]
    fn prints_what_redis_prints() {
        for (value, text) in [
            (0.0, "0"),
            (-0.0, "-0"),
            (f64::NEG_INFINITY, "-inf"),
            (-f64::NAN, "nan"),
            (-1.5, "-1.5"),
            (0.1 + 0.2, "0.30000000000000004"),
            (1e18, "1000000000000000000"),
            (INTEGER_MAX, "4611686018427387904"),
            (5e18, "5e+18"),
            (u64::MAX as f64, "18446744073709552000"),
            (0.000001, "0.000001"),
            (0.0000001, "1e-7"),
            (0.0012345678, "0.0012345678"),
            (0.00012345678, "1.2345678e-4"),
            (1234.1234567, "1234.1234567"),
            (12345.1234567, "1.23451234567e+4"),
            (5e-324, "5e-324"),
            (f64::MAX, "1.7976931348623157e+308"),
        ] {
            assert_eq!(str::from_utf8(&format_f64(value)), Ok(text));
        }
    }

    #[test]
    fn every_double_reads_back() {
        let mut random = fastrand::Rng::with_seed(1);
        let powers_of_two = (0..2048).map(|exponent| exponent << 52);
        for bits in powers_of_two.chain((0..50_000).map(|_| random.u64(..))) {
            let value = f64::from_bits(bits);
            if !value.is_nan() {
                assert_eq!(parse_f64(&format_f64(value)), Some(value));
            }
        }
    }
}
