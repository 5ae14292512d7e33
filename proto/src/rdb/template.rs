//! Redis 8.10's compact hashes, whose fields' names are in a *template* that many hashes share.
//! They are read as plain hashes.
//!
//! ```text
//! template   id | names: name ...                      a record of its own, before the keys
//! type 30    listpack: id, value ...                   in a file
//! type 32    id | value ...
//! type 29    own names | listpack: id, value ...       in a payload; the id is the writer's own
//! type 31    own names | value ...
//! own names  0 | listpack: name ...  or  1 | names: name ...
//! ```

use std::collections::HashMap;
use std::io::BufRead;
use std::ops::Range;

use super::error::Problem;
use super::input::Input;
use super::packed::{Container, Items};
use super::{Piece, codes};

const PACKED_NAMES: u64 = 0;
const PLAIN_NAMES: u64 = 1;

/// A file's templates are all held in memory, since any key may refer to any of them.
const HELD_BYTES_MAX: usize = 64 << 20;

const MALFORMED: Problem = Problem::Damaged("a hash does not match its template");

/// The names of fields, one after the other.
#[derive(Default)]
struct Names {
    bytes: Vec<u8>,
    ends: Vec<u32>,
}

impl Names {
    fn push(&mut self, name: &[u8]) -> Result<(), Problem> {
        if self.bytes.len() + size_of_val(&self.ends[..]) + name.len() > HELD_BYTES_MAX {
            return Err(Problem::Unsupported("over 64 MB of names in templates of hashes".into()));
        }
        self.bytes.extend_from_slice(name);
        self.ends.push(self.bytes.len() as u32);
        Ok(())
    }

    fn get(&self, index: usize) -> &[u8] {
        let start = index.checked_sub(1).map_or(0, |previous| self.ends[previous]);
        &self.bytes[start as usize..self.ends[index] as usize]
    }

    /// Adds a count of plain names, and returns their indexes.
    fn read_plain(&mut self, input: &mut Input<impl BufRead>) -> Result<Range<usize>, Problem> {
        let (start, mut buffer) = (self.ends.len(), Vec::new());
        for _ in 0..input.length()? {
            self.push(input.string(&mut buffer)?)?;
        }
        Ok(start..self.ends.len())
    }

    /// Reads the names that a value brings along.
    fn read_own(input: &mut Input<impl BufRead>, buffer: &mut Vec<u8>) -> Result<Self, Problem> {
        let mut names = Self::default();
        match input.length()? {
            PLAIN_NAMES => _ = names.read_plain(input)?,
            PACKED_NAMES => {
                let mut items = Items::of(Container::Listpack, input.string(buffer)?)?;
                while let Some(name) = items.next()? {
                    names.push(&name.text())?;
                }
            }
            _ => return Err(Problem::Damaged("a template is of no known kind")),
        }
        Ok(names)
    }
}

/// The templates that a file has declared so far.
#[derive(Default)]
pub(super) struct Templates {
    names: Names,
    by_id: HashMap<u64, Range<usize>>,
}

impl Templates {
    pub fn read_template(&mut self, input: &mut Input<impl BufRead>) -> Result<(), Problem> {
        let id = input.length()?;
        let indexes = self.names.read_plain(input)?;
        if indexes.is_empty() || self.by_id.insert(id, indexes).is_some() {
            return Err(Problem::Damaged("a template of hashes is empty or declared twice"));
        }
        Ok(())
    }

    fn find(&self, id: u64) -> Result<(&Names, Range<usize>), Problem> {
        let indexes =
            self.by_id.get(&id).ok_or(Problem::Damaged("a hash's template is missing"))?;
        Ok((&self.names, indexes.clone()))
    }

    /// Reads a hash of type `code`.
    pub fn read_hash<E: From<Problem>>(
        &self,
        input: &mut Input<impl BufRead>,
        code: u8,
        buffer: &mut Vec<u8>,
        visit: &mut impl FnMut(Piece<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let has_own_names = matches!(code, codes::COMPACT_HASH | codes::COMPACT_HASH_LISTPACK);
        let own = has_own_names.then(|| Names::read_own(input, buffer)).transpose()?;
        let own = own.as_ref().map(|names| (names, 0..names.ends.len()));
        let mut visit =
            |name: &[u8], value: &[u8]| visit(Piece::Field { name, value, deadline: None });
        if matches!(code, codes::COMPACT_HASH | codes::TEMPLATED_HASH) {
            let (names, mut indexes) = own.map_or_else(|| self.find(input.length()?), Ok)?;
            return indexes.try_for_each(|index| visit(names.get(index), input.string(buffer)?));
        }
        let mut values = Items::of(Container::Listpack, input.string(buffer)?)?;
        let id = values.integer()? as u64;
        let (names, indexes) = own.map_or_else(|| self.find(id), Ok)?;
        for index in indexes {
            visit(names.get(index), &values.next()?.ok_or(MALFORMED)?.text())?;
        }
        if values.next()?.is_some() { Err(MALFORMED.into()) } else { Ok(()) }
    }
}
