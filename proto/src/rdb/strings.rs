//! RDB's lengths and strings.
//!
//! ```text
//! length   00xxxxxx  |  01xxxxxx (1)  |  0x80 (4)  |  0x81 (8)            big-endian
//! string   length bytes  |  0xc0, 0xc1 or 0xc2, an integer (1, 2 or 4)    little-endian
//!          |  0xc3, compressed length, length, LZF
//! ```

use std::borrow::Cow;

const STRING_LEN_MAX: usize = 512 << 20;

/// LZF's longest copy is 264 bytes, and takes 3.
const EXPANSION_MAX: usize = 88;

fn write_length(len: u64, out: &mut Vec<u8>) {
    let (marker, width) = match len {
        ..0x40 => (len as u8, 0),
        0x40..0x4000 => (0x40 | (len >> 8) as u8, 1),
        0x4000..=0xffff_ffff => (0x80, 4),
        _ => (0x81, 8),
    };
    out.push(marker);
    out.extend(&len.to_be_bytes()[8 - width..]);
}

pub fn write_string(bytes: &[u8], out: &mut Vec<u8>) {
    write_length(bytes.len() as u64, out);
    out.extend(bytes);
}

fn take<const N: usize>(input: &mut &[u8]) -> Option<[u8; N]> {
    input.split_off(..N)?.try_into().ok()
}

fn read_length(input: &mut &[u8]) -> Option<usize> {
    match take(input)? {
        [marker @ ..0x40] => Some(marker.into()),
        [marker @ 0x40..0x80] => {
            Some(u16::from_be_bytes([marker & 0x3f, take::<1>(input)?[0]]).into())
        }
        [0x80] => u32::from_be_bytes(take(input)?).try_into().ok(),
        [0x81] => u64::from_be_bytes(take(input)?).try_into().ok(),
        _ => None,
    }
}

/// Takes a string off the front of `input`, unless that is malformed.
pub fn read_string<'a>(input: &mut &'a [u8]) -> Option<Cow<'a, [u8]>> {
    if *input.first()? < 0xc0 {
        let len = read_length(input)?;
        return input.split_off(..len).map(Cow::Borrowed);
    }
    let integer = match take(input)? {
        [0xc0] => i8::from_le_bytes(take(input)?).into(),
        [0xc1] => i16::from_le_bytes(take(input)?).into(),
        [0xc2] => i32::from_le_bytes(take(input)?),
        [0xc3] => return read_compressed(input).map(Cow::Owned),
        _ => return None,
    };
    Some(integer.to_string().into_bytes().into())
}

fn read_compressed(input: &mut &[u8]) -> Option<Vec<u8>> {
    let (compressed_len, len) = (read_length(input)?, read_length(input)?);
    let compressed = input.split_off(..compressed_len)?;
    // The decompressor allocates whatever length is claimed.
    if len > STRING_LEN_MAX.min(compressed_len * EXPANSION_MAX) {
        return None;
    }
    lzf::decompress(compressed, len).ok().filter(|bytes| bytes.len() == len)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn strings_of_every_length_form_come_back() {
        for len in [0, 63, 64, 16_383, 16_384] {
            let (string, mut encoded) = (vec![7; len], Vec::new());
            write_string(&string, &mut encoded);
            assert_eq!(read_string(&mut &*encoded).unwrap(), string);
            assert_eq!(read_string(&mut &encoded[..encoded.len() - 1]), None);
        }
    }

    #[test]
    fn special_encodings_are_read_and_checked() {
        let read = |mut bytes: &'static [u8]| read_string(&mut bytes).map(Cow::into_owned);
        assert_eq!(read(b"\xc1\xfe\xff").unwrap(), b"-2");
        assert_eq!(read(b"\xc3\x04\x05\x00a\x40\x00").unwrap(), b"aaaaa");
        assert_eq!(read(b"\xc3\x04\x06\x00a\x40\x00"), None);
        assert_eq!(read(b"\xc3\x04\x80\x10\x00\x00\x00\x00a\x40\x00"), None);
    }

    #[test]
    fn damaged_compressed_strings_never_panic() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let (compressed_len, len) = (rng.u8(..12), rng.u8(..64));
            let mut bytes = vec![0xc3, compressed_len, len];
            bytes.extend((0..compressed_len).map(|_| rng.u8(..) & 0xe3));
            assert!(read_string(&mut &*bytes).is_none_or(|string| string.len() == len.into()));
        }
    }
}
