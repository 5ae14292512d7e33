//! Reading the commands of one file. Unlike a client's requests they must be exact, so that damage
//! cannot pass for a command.

use std::io::{self, BufRead, Read, Write};

use crate::number::parse_u64;

/// The longest header line: a type marker, a 64-bit number and a line end.
const HEADER_BYTES_MAX: u64 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Item {
    Command,
    Multi,
    Exec,
    Annotation,
}

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("the file is cut off")]
    CutOff,
    #[error("the file is damaged")]
    Malformed,
}

pub struct Reader<R> {
    input: R,
    offset: u64,
    line: Vec<u8>,
}

impl<R: BufRead> Reader<R> {
    pub fn new(input: R) -> Self {
        Self { input, offset: 0, line: Vec::new() }
    }

    /// The number of bytes read.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Reads an item, or `None` at the end. Unless it is an annotation, its bytes go to `copy`.
    pub fn next_item(&mut self, copy: &mut impl Write) -> Result<Option<Item>, Fault> {
        match self.input.fill_buf()?.first() {
            None => return Ok(None),
            Some(b'#') => {
                self.offset += self.input.skip_until(b'\n')? as u64;
                return Ok(Some(Item::Annotation));
            }
            Some(_) => {}
        }
        let count = self.header(b'*', copy)?;
        let mut item = Item::Command;
        if count == 0 {
            return Err(Fault::Malformed);
        }
        for _ in 0..count {
            let len = self.header(b'$', copy)?;
            if count == 1 && len < HEADER_BYTES_MAX {
                let mut name = Vec::new();
                self.copy_bytes(len, &mut name)?;
                copy.write_all(&name)?;
                item = match &*name.to_ascii_uppercase() {
                    b"MULTI" => Item::Multi,
                    b"EXEC" => Item::Exec,
                    _ => Item::Command,
                };
            } else {
                self.copy_bytes(len, copy)?;
            }
            let mut end = [0; 2];
            self.copy_bytes(2, &mut &mut end[..])?;
            if end != *b"\r\n" {
                return Err(Fault::Malformed);
            }
            copy.write_all(&end)?;
        }
        Ok(Some(item))
    }

    /// Reads a line that starts with `marker`, and returns its number.
    fn header(&mut self, marker: u8, copy: &mut impl Write) -> Result<u64, Fault> {
        self.line.clear();
        let len = (&mut self.input).take(HEADER_BYTES_MAX).read_until(b'\n', &mut self.line)?;
        self.offset += len as u64;
        let rest = match self.line.split_first() {
            None => return Err(Fault::CutOff),
            Some((first, rest)) if *first == marker => rest,
            Some(_) => return Err(Fault::Malformed),
        };
        let (digits, end) = rest.split_at(rest.iter().take_while(|it| it.is_ascii_digit()).count());
        match end {
            b"\r\n" => copy.write_all(&self.line)?,
            b"" | b"\r" if (len as u64) < HEADER_BYTES_MAX => return Err(Fault::CutOff),
            _ => return Err(Fault::Malformed),
        }
        parse_u64(digits).ok_or(Fault::Malformed)
    }

    fn copy_bytes(&mut self, mut len: u64, copy: &mut impl Write) -> Result<(), Fault> {
        while len > 0 {
            let held = self.input.fill_buf()?;
            let step = held.len().min(usize::try_from(len).unwrap_or(usize::MAX));
            if step == 0 {
                return Err(Fault::CutOff);
            }
            copy.write_all(&held[..step])?;
            self.input.consume(step);
            self.offset += step as u64;
            len -= step as u64;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PARTS: [&str; 4] = [
        "#TS:1\r\n",
        "*1\r\n$5\r\nmulti\r\n",
        "*2\r\n$3\r\nDEL\r\n$11\r\n#\r\n*1\r\nEXEC\r\n",
        "*1\r\n$4\r\nEXEC\r\n",
    ];

    fn read(bytes: &[u8]) -> Result<(Vec<Item>, Vec<u8>), Fault> {
        let mut reader = Reader::new(io::BufReader::with_capacity(3, bytes));
        let (mut items, mut copy) = (Vec::new(), Vec::new());
        while let Some(item) = reader.next_item(&mut copy)? {
            items.push(item);
        }
        assert_eq!(reader.offset(), bytes.len() as u64);
        Ok((items, copy))
    }

    #[test]
    fn commands_are_copied_and_annotations_are_not() {
        let (items, copy) = read(PARTS.concat().as_bytes()).unwrap();
        assert_eq!(items, [Item::Annotation, Item::Multi, Item::Command, Item::Exec]);
        assert_eq!(copy, PARTS[1..].concat().as_bytes());
    }

    #[test]
    fn a_cut_anywhere_in_a_command_is_told_from_damage() {
        let command = PARTS[2].as_bytes();
        for len in 1..command.len() {
            assert!(matches!(read(&command[..len]), Err(Fault::CutOff)), "at {len}");
        }
        for text in ["\0\0", "SET a b\r\n", "*0\r\n", "*1\n", "*1\r\n:1\r\n", "*1\r\n$1\r\nab\r\n"]
        {
            assert!(matches!(read(text.as_bytes()), Err(Fault::Malformed)), "{text:?}");
        }
    }

    #[test]
    fn whatever_damaged_input_yields_is_a_run_of_requests() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let mut bytes = PARTS.concat().into_bytes();
            let at = rng.usize(..bytes.len());
            bytes.splice(at..at + rng.usize(..2), rng.choose_multiple(*b"*$#\r\n019-\0", 1));
            let Ok((items, copy)) = read(&bytes) else { continue };
            let mut requests = crate::request::RequestQueue::default();
            requests.input().extend(copy);
            // A number with leading zeros is refused there.
            if requests.parse().is_ok() {
                assert_eq!(
                    requests.len(),
                    items.iter().filter(|it| **it != Item::Annotation).count()
                );
            }
        }
    }
}
