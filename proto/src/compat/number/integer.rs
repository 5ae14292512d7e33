use super::{skip_spaces, split_sign, until_nul};

/// Reads an integer only in the form in which it prints: no plus, blanks, leading zeros or `-0`.
#[inline]
pub fn parse_i64(text: &[u8]) -> Option<i64> {
    match text {
        b"0" => Some(0),
        [b'1'..=b'9', ..] => i64::try_from(parse_digits(text)?).ok(),
        [b'-', b'1'..=b'9', ..] => 0_i64.checked_sub_unsigned(parse_digits(&text[1..])?),
        _ => None,
    }
}

/// Reads a `SCAN` cursor. Redis refuses a well-formed negative integer and leaves the rest to C's
/// `strtoull`, which allows leading blanks, zeros and a sign, and wraps a negative value around.
pub fn parse_u64(text: &[u8]) -> Option<u64> {
    let text = until_nul(text);
    if let Some(value) = parse_i64(text) {
        return u64::try_from(value).ok();
    }
    let (negative, digits) = split_sign(skip_spaces(text));
    let value = parse_digits(digits).filter(|_| !digits.is_empty())?;
    Some(if negative { value.wrapping_neg() } else { value })
}

#[inline]
fn parse_digits(digits: &[u8]) -> Option<u64> {
    digits.iter().try_fold(0_u64, |value, &digit| {
        value.checked_mul(10)?.checked_add(char::from(digit).to_digit(10)?.into())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_are_strict() {
        for value in [0, 7, -7, 10, i64::MAX, i64::MIN] {
            assert_eq!(parse_i64(value.to_string().as_bytes()), Some(value));
        }
        let out_of_range = ["9223372036854775808", "-9223372036854775809", "18446744073709551617"];
        let malformed = ["", "-", "-0", "+1", "01", "-01", " 1", "1 ", "1.0", "1e3", "1\0"];
        for text in out_of_range.into_iter().chain(malformed) {
            assert_eq!(parse_i64(text.as_bytes()), None, "{text:?}");
        }
    }

    #[test]
    fn cursors_are_lax() {
        for (text, value) in [("-0", 0), ("+1", 1), (" 01", 1), ("1\0x", 1), ("-01", u64::MAX)] {
            assert_eq!(parse_u64(text.as_bytes()), Some(value), "{text:?}");
        }
        assert_eq!(parse_u64(b"18446744073709551615"), Some(u64::MAX));
        for text in ["", "\0", "+", "-1", "1 ", "0x1", "18446744073709551616"] {
            assert_eq!(parse_u64(text.as_bytes()), None, "{text:?}");
        }
    }
}
