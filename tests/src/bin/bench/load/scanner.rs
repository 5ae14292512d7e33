//! Finds where replies end, without building them. A push is no reply.

use anyhow::{Result, bail, ensure};

/// Where a null or an empty array may stand. Nearly every load reads only what exists, and a server
/// must not look fast by answering nothing. An error is always a failure.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Nulls {
    #[default]
    Refused,
    /// As a part of a reply.
    Nested,
    Accepted,
}

#[derive(Default)]
pub struct Scanner {
    nulls: Nulls,
    is_in_push: bool,
    /// Values still to come in the current reply, the one being skipped included.
    values: u64,
    /// Bytes still to come of a bulk string and its line end.
    skip: usize,
}

impl Scanner {
    pub fn new(nulls: Nulls) -> Self {
        Self { nulls, ..Self::default() }
    }

    /// Returns how many replies ended in `input`, and its unfinished last line, to be passed again.
    pub fn scan<'a>(&mut self, mut input: &'a [u8]) -> Result<(u64, &'a [u8])> {
        let mut replies = 0;
        loop {
            if self.skip > 0 {
                let Some(rest) = input.get(self.skip..) else {
                    self.skip -= input.len();
                    return Ok((replies, &[]));
                };
                (input, self.skip) = (rest, 0);
            } else {
                let Some(end) = input.iter().position(|&byte| byte == b'\n') else {
                    return Ok((replies, input));
                };
                let line = input[..end].trim_ascii_end();
                input = &input[end + 1..];
                let is_nested = self.values > 0;
                if !is_nested {
                    self.values = 1;
                    self.is_in_push = line.starts_with(b">");
                }
                match line {
                    [b'+' | b':' | b',' | b'#', ..] => {}
                    [b'$' | b'=', digits @ ..] if let Some(bytes) = length(digits) => {
                        self.skip = bytes as usize + 2;
                        continue;
                    }
                    [b'*' | b'~' | b'>', digits @ ..] if let Some(items @ 1..) = length(digits) => {
                        self.values += u64::from(items);
                    }
                    [b'%', digits @ ..] if let Some(pairs @ 1..) = length(digits) => {
                        self.values += 2 * u64::from(pairs);
                    }
                    b"$-1" | b"*-1" | b"_" | b"*0" | b"~0" | b"%0" => ensure!(
                        self.nulls == Nulls::Accepted || self.nulls == Nulls::Nested && is_nested,
                        "the server found nothing where data is due"
                    ),
                    _ => bail!("the server answered {}", String::from_utf8_lossy(line)),
                }
            }
            self.values -= 1;
            replies += u64::from(self.values == 0 && !self.is_in_push);
        }
    }
}

fn length(digits: &[u8]) -> Option<u32> {
    digits.iter().try_fold(0_u32, |length, &digit| {
        length.checked_mul(10)?.checked_add(char::from(digit).to_digit(10)?)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replies_are_counted_however_they_are_split() {
        let input = b"+OK\r\n$5\r\n\n-a\r\n\r\n*2\r\n*1\r\n:-1\r\n$0\r\n\r\n:7\r\n\
                      >2\r\n+a\r\n+b\r\n%1\r\n,1.5\r\n~1\r\n#t\r\n";
        for size in 1..=input.len() {
            let (mut scanner, mut unread, mut total) = (Scanner::default(), Vec::new(), 0);
            for chunk in input.chunks(size) {
                unread.extend(chunk);
                let (replies, rest) = scanner.scan(&unread).unwrap();
                (total, unread) = (total + replies, rest.to_vec());
            }
            assert_eq!((total, unread.len()), (5, 0), "in chunks of {size}");
        }
    }

    #[test]
    fn errors_and_missing_data_fail() {
        for input in ["-ERR no\r\n", "$-1\r\n", "*-1\r\n", "*0\r\n", "*2\r\n:1\r\n$-1\r\n", "?\r\n"]
        {
            assert!(Scanner::default().scan(input.as_bytes()).is_err(), "{input}");
        }
    }
}
