//! The list of append-only files.
//!
//! ```text
//! file NAME seq NUMBER type b|h|i [other pairs]
//! ```

use crate::number::parse_u64;
use crate::words;

/// The files to load. Those that a rewrite has superseded are left out.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Manifest {
    pub base: Option<Vec<u8>>,
    /// The incremental files, in the order in which they are to be replayed.
    pub increments: Vec<Vec<u8>>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {problem}")]
pub struct ManifestError {
    line: usize,
    problem: &'static str,
}

impl Manifest {
    pub fn parse(text: &[u8]) -> Result<Self, ManifestError> {
        let mut manifest = Self::default();
        let mut sequence = 0;
        let lines =
            text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text).split(|it| *it == b'\n');
        let mut lines = (lines.map(<[u8]>::trim_ascii).zip(1..))
            .filter(|(text, _)| !matches!(text, [] | [b'#', ..]))
            .peekable();
        if lines.peek().is_none() {
            return Err(ManifestError { line: 1, problem: "it lists no file" });
        }
        for (text, line) in lines {
            manifest.add(text, &mut sequence).map_err(|problem| ManifestError { line, problem })?;
        }
        Ok(manifest)
    }

    /// Adds the file that `line` lists. `latest` is the sequence number of the last incremental
    /// file.
    fn add(&mut self, line: &[u8], latest: &mut u64) -> Result<(), &'static str> {
        const MALFORMED: &str = "expected 'file NAME seq NUMBER type LETTER'";
        let words = words::split(line).ok().filter(|it| it.len() % 2 == 0).ok_or(MALFORMED)?;
        let field = |name: &[u8]| {
            let pair = words.chunks(2).rfind(|pair| pair[0].eq_ignore_ascii_case(name));
            pair.map(|pair| &pair[1]).ok_or(MALFORMED)
        };
        let name = field(b"file")?;
        let sequence = parse_u64(field(b"seq")?).ok_or(MALFORMED)?;
        if name.is_empty() || name.contains(&b'/') {
            return Err("a file must be given by its name, not by a path");
        }
        match &field(b"type")?[..] {
            b"b" if self.base.is_some() => return Err("there is a second base file"),
            b"b" => self.base = Some(name.clone()),
            b"i" if sequence <= *latest => return Err("the sequence numbers do not ascend"),
            b"i" => {
                self.increments.push(name.clone());
                *latest = sequence;
            }
            b"h" => {}
            _ => return Err("the type is none of b, h and i"),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_base_comes_first_and_history_is_left_out() {
        let text = "# note\r\nfile a.2 seq 2 type i startoffset 0\r\n\r\n\
            file \"a b\" seq 7 type b\nfile a.1 seq 1 type h\nTYPE i  SEQ 3 FILE a.3";
        let increments = vec![b"a.2".to_vec(), b"a.3".to_vec()];
        let expected = Manifest { base: Some(b"a b".to_vec()), increments };
        assert_eq!(Manifest::parse(text.as_bytes()), Ok(expected));
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        for (text, message) in [
            ("", "line 1: it lists no file"),
            ("file a seq 1 type b\nfile a seq", "line 2: expected"),
            ("file a seq x type b", "line 1: expected"),
            ("file ../a seq 1 type b", "line 1: a file must be given by its name"),
            ("file a seq 1 type b\nfile b seq 2 type b", "line 2: there is a second base"),
            ("file a seq 2 type i\nfile b seq 2 type i", "line 2: the sequence numbers"),
            ("file a seq 1 type x", "line 1: the type"),
        ] {
            let error = Manifest::parse(text.as_bytes()).unwrap_err().to_string();
            assert!(error.starts_with(message), "{text:?}: {error}");
        }
    }
}
