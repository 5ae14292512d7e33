//! What `SCAN` and the scans of collections share: their options and the shape of their reply.

use thermocline_proto::glob;
use thermocline_proto::number::parse_u64;

use crate::commands::prelude::*;

/// Matching a name against this much of a pattern may take as long as finding a row.
const PATTERN_BYTES_PER_WORK: usize = 8;

pub fn cursor(args: &mut Args<'_>) -> Outcome<u64> {
    parse_u64(args.bytes()?).ok_or("ERR invalid cursor".into())
}

/// The option that a scan takes besides `MATCH` and `COUNT`.
#[derive(Clone, Copy)]
pub enum Extra {
    None,
    Type,
    NoValues,
    NoScores,
}

pub struct Scan<'a> {
    pub cursor: u64,
    pub count: u64,
    pub type_name: Option<&'a [u8]>,
    pub omits_values: bool,
    pub pattern: Option<&'a [u8]>,
}

impl<'a> Scan<'a> {
    pub fn parse(cursor: u64, mut args: Args<'a>, extra: Extra) -> Outcome<Self> {
        let mut scan =
            Self { cursor, count: 10, type_name: None, omits_values: false, pattern: None };
        while let Some(keyword) = args.keyword() {
            match (&*keyword, extra) {
                (b"COUNT", _) => match args.integer()? {
                    count @ 1.. => scan.count = count as u64,
                    _ => return Err(Error::SYNTAX),
                },
                (b"MATCH", _) => {
                    scan.pattern = Some(crate::state::command::pattern(args.bytes()?)?)
                }
                (b"TYPE", Extra::Type) => scan.type_name = Some(args.bytes()?),
                (b"NOVALUES", Extra::NoValues) | (b"NOSCORES", Extra::NoScores) => {
                    scan.omits_values = true
                }
                (b"NOVALUES", _) => {
                    return Err("ERR NOVALUES option can only be used in HSCAN".into());
                }
                _ => return Err(Error::SYNTAX),
            }
        }
        Ok(scan)
    }

    /// Parses the options of a collection's scan. As in Redis, they are ignored if the key is missing.
    pub fn parse_unless(
        is_missing: bool,
        cursor: u64,
        mut args: Args<'a>,
        extra: Extra,
    ) -> Outcome<Self> {
        if is_missing {
            args.split(args.len());
        }
        Self::parse(cursor, args, extra)
    }

    pub fn matches(&self, name: &[u8]) -> bool {
        self.pattern.is_none_or(|pattern| glob::matches(pattern, name))
    }

    /// Writes the reply. `step` scans, passes each name to [`Found`], and returns the next cursor.
    /// The whole walk has `len` names.
    pub fn reply<'v>(
        &self,
        view: &mut View<'v>,
        len: u64,
        out: &mut Output,
        step: impl FnOnce(&mut View<'v>, &mut Found<'_>) -> Outcome<u64>,
    ) -> Outcome {
        let work_per_name = self.pattern.map_or(0, <[u8]>::len) / PATTERN_BYTES_PER_WORK;
        view.spend(self.count.min(len).min(u32::MAX.into()) * work_per_name as u64)?;
        page(out, |out| {
            let mut found = Found { scan: self, out, len: 0 };
            Ok((step(view, &mut found)?, found.len))
        })
    }
}

/// Writes a cursor and a list. `step` writes the items, and returns that cursor and their number.
pub fn page(out: &mut Output, step: impl FnOnce(&mut Output) -> Outcome<(u64, u64)>) -> Outcome {
    out.array(2);
    let mark = out.mark();
    let (cursor, len) = step(out)?;
    let cursor = cursor.to_string();
    out.insert(mark, format!("${}\r\n{cursor}\r\n*{len}\r\n", cursor.len()).as_bytes());
    Ok(())
}

/// Adds to the reply those names that match the pattern.
pub struct Found<'a> {
    scan: &'a Scan<'a>,
    out: &'a mut Output,
    len: u64,
}

impl Found<'_> {
    pub fn name(&mut self, name: &[u8]) {
        self.offer(&[name]);
    }

    pub fn pair(&mut self, name: &[u8], value: &[u8]) {
        self.offer(&[name, value]);
    }

    /// Adds a name that is known to match, and what goes with it.
    pub fn accept(&mut self, strings: &[&[u8]]) {
        for string in strings {
            self.out.bulk(string);
        }
        self.len += strings.len() as u64;
    }

    fn offer(&mut self, strings: &[&[u8]]) {
        if self.scan.matches(strings[0]) {
            self.accept(strings);
        }
    }
}
