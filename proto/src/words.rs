//! Redis's quoting rules, shared by inline commands and configuration files.
//!
//! Blanks separate words. Double quotes allow `\n`, `\r`, `\t`, `\b`, `\a` and `\xHH`, and a
//! backslash before anything else stands for that byte. Single quotes allow only `\'`. A quote may
//! open in the middle of a word, but must close at its end.

use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("unbalanced quotes")]
pub struct UnbalancedQuotes;

/// Splits a line into words, with quotes and escapes resolved.
pub fn split(line: &[u8]) -> Result<Vec<Vec<u8>>, UnbalancedQuotes> {
    let mut line = line.to_vec();
    let mut words = Vec::new();
    split_in_place(&mut line, |word| words.push(word))?;
    Ok(words.into_iter().map(|word| line[word].to_vec()).collect())
}

/// Appends `word` in double quotes, as printable ASCII that [`split`] reads back.
pub fn quote(word: &[u8], text: &mut Vec<u8>) {
    text.push(b'"');
    for &byte in word {
        match byte {
            b'\'' => text.push(byte),
            0x07 => text.extend_from_slice(b"\\a"),
            0x08 => text.extend_from_slice(b"\\b"),
            _ => text.extend(byte.escape_ascii()),
        }
    }
    text.push(b'"');
}

/// Overwrites each word with its decoded form, which is never longer, and reports where that lies.
pub(crate) fn split_in_place(
    line: &mut [u8],
    mut on_word: impl FnMut(Range<usize>),
) -> Result<(), UnbalancedQuotes> {
    let mut read = 0;
    loop {
        read += line[read..].iter().take_while(|&&byte| is_space(byte)).count();
        if read == line.len() {
            return Ok(());
        }
        let start = read;
        read += line[read..].iter().take_while(|byte| !b" \t\r\n\"'".contains(byte)).count();
        let mut write = read;
        if let Some(&quote @ (b'"' | b'\'')) = line.get(read) {
            read += 1;
            while line.get(read) != Some(&quote) {
                let (byte, width) = decode(&line[read..], quote).ok_or(UnbalancedQuotes)?;
                line[write] = byte;
                write += 1;
                read += width;
            }
            read += 1;
            if line.get(read).is_some_and(|&byte| !is_space(byte)) {
                return Err(UnbalancedQuotes);
            }
        }
        on_word(start..write);
    }
}

/// The first byte that `text` stands for inside quotes, and how many bytes spell it.
fn decode(text: &[u8], quote: u8) -> Option<(u8, usize)> {
    let hex = |digit: u8| char::from(digit).to_digit(16).map(|value| value as u8);
    Some(match (quote, text) {
        (b'"', &[b'\\', b'x', high, low, ..]) => match (hex(high), hex(low)) {
            (Some(high), Some(low)) => (high << 4 | low, 4),
            _ => (b'x', 2),
        },
        (b'"', [b'\\', b'n', ..]) => (b'\n', 2),
        (b'"', [b'\\', b'r', ..]) => (b'\r', 2),
        (b'"', [b'\\', b't', ..]) => (b'\t', 2),
        (b'"', [b'\\', b'b', ..]) => (0x08, 2),
        (b'"', [b'\\', b'a', ..]) => (0x07, 2),
        (b'"', &[b'\\', byte, ..]) | (b'\'', &[b'\\', byte @ b'\'', ..]) => (byte, 2),
        _ => (*text.first()?, 1),
    })
}

/// C's `isspace`, which unlike `u8::is_ascii_whitespace` includes the vertical tab.
pub fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t'..=b'\r')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resolves_quotes_and_escapes() {
        let cases: &[(&[u8], &[&[u8]])] = &[
            (b"", &[]),
            (b" \t\r\n", &[]),
            (b"  set\tkey  value\r", &[b"set", b"key", b"value"]),
            (br#"a "b c" '' """#, &[b"a", b"b c", b"", b""]),
            (br#"a"b c" d'e f'"#, &[b"ab c", b"de f"]),
            (br#""\n\r\t\b\a\\\"\q""#, &[b"\n\r\t\x08\x07\\\"q"]),
            (br#""\x41\xfF\x4g\x4""#, &[b"A\xffx4gx4"]),
            (br#"'it\'s \n "x"'"#, &[br#"it's \n "x""#]),
            (br"a\nb", &[br"a\nb"]),
            (b"\x0ba\x0bb", &[b"a\x0bb"]),
        ];
        for (line, words) in cases {
            assert_eq!(split(line).unwrap(), *words, "{}", line.escape_ascii());
        }
    }

    #[test]
    fn a_quoted_word_is_printable_and_reads_back() {
        let (word, mut text): (Vec<u8>, _) = ((0..=255).collect(), Vec::new());
        quote(&word, &mut text);
        assert!(text.iter().all(|byte| (b' '..=b'~').contains(byte)));
        assert_eq!(split(&text).unwrap(), [word]);
    }

    #[test]
    fn refuses_unbalanced_quotes() {
        for line in [r#""a"#, "'a", r#""a"b"#, "'a''b'", r#""a\""#, r#""a\"#, r"'a\'", "it's"] {
            assert_eq!(split(line.as_bytes()), Err(UnbalancedQuotes), "{line}");
        }
    }
}
