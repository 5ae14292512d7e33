//! Finds where RESP2 replies end, without building them.

use anyhow::{Result, bail};

/// Nearly every load reads only what exists, so an error, a null or an empty array is a failure: a server
/// must not look fast by answering nothing.
#[derive(Default)]
pub struct Scanner {
    /// The load asks for absent keys.
    accepts_null: bool,
    /// Values still to come in the current reply, the one being skipped included.
    values: u64,
    /// Bytes still to come of a bulk string and its line end.
    skip: usize,
}

impl Scanner {
    pub fn new(accepts_null: bool) -> Self {
        Self { accepts_null, ..Self::default() }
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
                self.values = self.values.max(1);
                match line {
                    [b'+' | b':', ..] => {}
                    b"$-1" if self.accepts_null => {}
                    [b'$', digits @ ..] if let Some(bytes) = length(digits) => {
                        self.skip = bytes as usize + 2;
                        continue;
                    }
                    [b'*', digits @ ..] if let Some(items @ 1..) = length(digits) => {
                        self.values += u64::from(items);
                    }
                    b"$-1" | b"*-1" | b"*0" => bail!("the server found nothing where data is due"),
                    _ => bail!("the server answered {}", String::from_utf8_lossy(line)),
                }
            }
            self.values -= 1;
            replies += u64::from(self.values == 0);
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
        let input = b"+OK\r\n$5\r\n\n-a\r\n\r\n*2\r\n*1\r\n:-1\r\n$0\r\n\r\n:7\r\n";
        for size in 1..=input.len() {
            let (mut scanner, mut unread, mut total) = (Scanner::default(), Vec::new(), 0);
            for chunk in input.chunks(size) {
                unread.extend(chunk);
                let (replies, rest) = scanner.scan(&unread).unwrap();
                (total, unread) = (total + replies, rest.to_vec());
            }
            assert_eq!((total, unread.len()), (4, 0), "in chunks of {size}");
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
