//! Sorts any number of records within a bound on memory.
//!
//! Records are sorted in memory while they fit the budget, so a small job stays under the lock.
//! Beyond it, sorted *runs* go to an unnamed file in the data directory, and are merged on reading.
//!
//! ```text
//! a record, in memory and in a run:  key length (4) | value length (4) | key | value
//! ```

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use crate::base::error::{Failure, Result, Stop};
use crate::base::quota;
use crate::base::units::{KB, MB};
use crate::engine::txn::view::View;

const HEADER_LEN: usize = 8;
const READ_BUFFER_LEN: usize = 4 * KB;
const WRITE_BUFFER_LEN: usize = 64 * KB;

/// Scratch files leave this much of the disk free for data, or a sixteenth of a small one.
const FREE_DISK_MIN: u64 = 128 * MB as u64;

/// The bytes that scratch files beside `file` may still take, and leave the data enough room.
pub fn scratch_space(file: &File) -> io::Result<u64> {
    let disk = rustix::fs::fstatvfs(file)?;
    let free_min = FREE_DISK_MIN.min(disk.f_blocks * disk.f_frsize / 16);
    Ok(quota::free_bytes(file)?.saturating_sub(free_min))
}

fn failed(error: io::Error) -> Stop {
    Failure::new(format_args!("cannot sort on disk: {error}")).into()
}

/// The lengths of the key and the value of the record that starts `bytes`.
#[inline]
fn lengths(bytes: &[u8]) -> (usize, usize) {
    let both = u64::from_le_bytes(*bytes.first_chunk().expect("a record starts with its header"));
    (both as u32 as usize, (both >> u32::BITS) as usize)
}

/// The key and the value of the record that starts `bytes`.
#[inline]
fn fields(bytes: &[u8]) -> (&[u8], &[u8]) {
    let (key_len, value_len) = lengths(bytes);
    bytes[HEADER_LEN..][..key_len + value_len].split_at(key_len)
}

/// The first eight bytes of a key, padded with zeros, which settle most comparisons.
#[inline]
fn leading_word(key: &[u8]) -> u64 {
    let (mut word, len) = ([0; 8], key.len().min(8));
    word[..len].copy_from_slice(&key[..len]);
    u64::from_be_bytes(word)
}

/// Takes records in any order, and gives them back ordered by the bytes of key and then value.
pub struct Sorter {
    budget: usize,
    bytes: Vec<u8>,
    /// For each record in `bytes`, its leading word and its offset.
    index: Vec<(u64, usize)>,
    runs: Option<Runs>,
    len: u64,
    record_len_max: usize,
}

impl Sorter {
    pub fn new(txn: &View<'_>) -> Self {
        // A sorter gets half the workspace, since a command may fill one while it drains another.
        Self::with_budget(txn.options().budget().workspace / 2)
    }

    pub(crate) fn with_budget(budget: usize) -> Self {
        Self { budget, bytes: Vec::new(), index: Vec::new(), runs: None, len: 0, record_len_max: 0 }
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Adds a record whose key is the concatenation of `key`.
    #[inline]
    pub fn push(&mut self, txn: &mut View<'_>, key: &[&[u8]], value: &[u8]) -> Result<()> {
        let len = key.iter().map(|part| part.len()).sum::<usize>() + value.len();
        txn.spend(self.len % 2 + (len / KB) as u64)?;
        if self.hold(key, value)? {
            Ok(())
        } else if txn.is_inline() {
            Err(Stop::Detach)
        } else {
            self.spill(txn.store.path()).map_err(failed)
        }
    }

    /// Like [`Sorter::push`], without a transaction. Runs go to `directory`.
    #[inline]
    pub(crate) fn push_off_the_lock(
        &mut self,
        directory: &Path,
        key: &[&[u8]],
        value: &[u8],
    ) -> Result<()> {
        if self.hold(key, value)? { Ok(()) } else { self.spill(directory).map_err(failed) }
    }

    /// Adds a record to those in memory, and tells whether they still fit the budget.
    #[inline]
    fn hold(&mut self, key: &[&[u8]], value: &[u8]) -> Result<bool> {
        let (start, key_len) = (self.bytes.len(), key.iter().map(|part| part.len()).sum::<usize>());
        for len in [key_len, value.len()] {
            let len = u32::try_from(len).map_err(|error| failed(io::Error::other(error)))?;
            self.bytes.extend_from_slice(&len.to_le_bytes());
        }
        key.iter().chain([&value]).for_each(|part| self.bytes.extend_from_slice(part));
        self.index.push((leading_word(&self.bytes[start + HEADER_LEN..][..key_len]), start));
        self.len += 1;
        self.record_len_max = self.record_len_max.max(self.bytes.len() - start);
        Ok(self.bytes.len() + size_of_val(&self.index[..]) <= self.budget)
    }

    pub fn finish(self, txn: &View<'_>) -> Result<Sorted> {
        self.finish_in(txn.store.path())
    }

    pub(crate) fn finish_in(mut self, directory: &Path) -> Result<Sorted> {
        let source = match self.runs {
            None => {
                self.sort();
                Source::Memory(self.bytes, self.index.into_iter())
            }
            Some(_) => Source::Disk(self.merge(directory).map_err(failed)?),
        };
        Ok(Sorted(source))
    }

    fn sort(&mut self) {
        let record = |offset: usize| fields(&self.bytes[offset..]);
        self.index
            .sort_unstable_by(|a, b| a.0.cmp(&b.0).then_with(|| record(a.1).cmp(&record(b.1))));
    }

    /// Moves the records in memory to a new run.
    fn spill(&mut self, directory: &Path) -> io::Result<()> {
        self.sort();
        let runs = match &mut self.runs {
            Some(runs) => runs,
            none => none.insert(Runs::new(directory)?),
        };
        runs.add(self.bytes.len() as u64, |run| {
            self.index.drain(..).try_for_each(|(_, start)| {
                let (key_len, value_len) = lengths(&self.bytes[start..]);
                run.write_all(&self.bytes[start..][..HEADER_LEN + key_len + value_len])
            })
        })?;
        self.bytes.clear();
        Ok(())
    }

    /// Merges runs into longer ones until the budget allows reading all of them at once.
    fn merge(mut self, directory: &Path) -> io::Result<Merge> {
        self.spill(directory)?;
        drop((self.bytes, self.index));
        let mut runs = self.runs.expect("spilling makes a run");
        let width = (self.budget / (READ_BUFFER_LEN + self.record_len_max)).max(2);
        while runs.spans.len() > width {
            let mut longer = Runs::new(directory)?;
            for group in runs.spans.chunks(width) {
                let mut merge = Merge::new(&runs.file, group, READ_BUFFER_LEN)?;
                longer.add(group.iter().map(|span| span.end - span.start).sum(), |run| {
                    while let Some(record) = merge.next()? {
                        run.write_all(record)?;
                    }
                    Ok(())
                })?;
            }
            runs = longer;
        }
        // Fewer runs leave room for longer reads.
        let buffer_len =
            (self.budget / 4 / runs.spans.len()).clamp(READ_BUFFER_LEN, WRITE_BUFFER_LEN);
        Merge::new(&runs.file, &runs.spans, buffer_len)
    }
}

/// The records of a [`Sorter`], in order.
pub struct Sorted(Source);

enum Source {
    Memory(Vec<u8>, std::vec::IntoIter<(u64, usize)>),
    Disk(Merge),
}

impl Sorted {
    /// The next key and its value.
    #[inline]
    pub fn next_record(&mut self) -> Result<Option<(&[u8], &[u8])>> {
        let record = match &mut self.0 {
            Source::Memory(bytes, index) => index.next().map(|(_, start)| &bytes[start..]),
            Source::Disk(merge) => merge.next().map_err(failed)?,
        };
        Ok(record.map(fields))
    }
}

/// A file of runs, one after another.
struct Runs {
    file: Arc<File>,
    spans: Vec<Range<u64>>,
}

impl Runs {
    fn new(directory: &Path) -> io::Result<Self> {
        Ok(Self { file: Arc::new(tempfile::tempfile_in(directory)?), spans: Vec::new() })
    }

    /// Appends the `len` bytes that `write` writes.
    fn add(
        &mut self,
        len: u64,
        write: impl FnOnce(&mut BufWriter<&File>) -> io::Result<()>,
    ) -> io::Result<()> {
        if len > scratch_space(&self.file)? {
            return Err(io::ErrorKind::StorageFull.into());
        }
        let mut run = BufWriter::with_capacity(WRITE_BUFFER_LEN, &*self.file);
        write(&mut run)?;
        let start = self.spans.last().map_or(0, |last| last.end);
        self.spans.push(start..start + len);
        run.flush()
    }
}

/// The unread part of a run.
struct Unread(Arc<File>, Range<u64>);

impl Read for Unread {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self(file, span) = self;
        let len = buffer.len().min((span.end - span.start) as usize);
        file.read_exact_at(&mut buffer[..len], span.start)?;
        span.start += len as u64;
        Ok(len)
    }
}

/// One run's lowest unread record.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord)]
struct Head {
    word: u64,
    record: Record,
    run: usize,
}

#[derive(Default, PartialEq, Eq)]
struct Record(Vec<u8>);

impl Ord for Record {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        fields(&self.0).cmp(&fields(&other.0))
    }
}

impl PartialOrd for Record {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl Head {
    /// Moves to the next record of the run, and tells whether there is one.
    #[inline]
    fn advance(&mut self, run: &mut BufReader<Unread>) -> io::Result<bool> {
        if run.fill_buf()?.is_empty() {
            return Ok(false);
        }
        let record = &mut self.record.0;
        record.resize(HEADER_LEN, 0);
        run.read_exact(record)?;
        let (key_len, value_len) = lengths(record);
        record.resize(HEADER_LEN + key_len + value_len, 0);
        run.read_exact(&mut record[HEADER_LEN..])?;
        self.word = leading_word(fields(record).0);
        Ok(true)
    }
}

struct Merge {
    runs: Vec<BufReader<Unread>>,
    heads: BinaryHeap<Reverse<Head>>,
    /// Whether the lowest head has been handed out.
    is_started: bool,
}

impl Merge {
    fn new(file: &Arc<File>, spans: &[Range<u64>], buffer_len: usize) -> io::Result<Self> {
        let mut merge = Self { runs: Vec::new(), heads: BinaryHeap::new(), is_started: false };
        for (index, span) in spans.iter().enumerate() {
            let mut run = BufReader::with_capacity(buffer_len, Unread(file.clone(), span.clone()));
            let mut head = Head { run: index, ..Head::default() };
            if head.advance(&mut run)? {
                merge.heads.push(Reverse(head));
            }
            merge.runs.push(run);
        }
        Ok(merge)
    }

    #[inline]
    fn next(&mut self) -> io::Result<Option<&[u8]>> {
        if std::mem::replace(&mut self.is_started, true)
            && let Some(mut lowest) = self.heads.peek_mut()
        {
            let run = &mut self.runs[lowest.0.run];
            if !lowest.0.advance(run)? {
                PeekMut::pop(lowest);
            }
        }
        Ok(self.heads.peek().map(|lowest| &lowest.0.record.0[..]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::TestStore;

    #[test]
    fn sorts_in_memory_in_one_merge_and_in_many() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut bytes = |len_max: usize| -> Vec<u8> {
            let len_max = if rng.u16(..500) == 0 { 3 * READ_BUFFER_LEN } else { len_max };
            (0..rng.usize(..len_max)).map(|_| rng.u8(..2)).collect()
        };
        let records: Vec<_> = (0..6000).map(|_| (bytes(14), bytes(4))).collect();
        let mut expected = records.clone();
        expected.sort();
        for (dirty_size, spills) in [(8 * MB, false), (400 * KB, true), (4 * KB, true)] {
            let store = TestStore::with(|options| options.dirty_size = Some(dirty_size));
            let found = store.write(|txn| {
                let mut sorter = Sorter::new(txn);
                for (key, value) in &records {
                    sorter.push(txn, &<[_; 2]>::from(key.split_at(key.len() / 2)), value)?;
                }
                assert_eq!((sorter.runs.is_some(), txn.is_detached()), (spills, spills));
                let (mut sorted, mut found) = (sorter.finish(txn)?, Vec::new());
                while let Some((key, value)) = sorted.next_record()? {
                    found.push((key.to_vec(), value.to_vec()));
                }
                Ok(found)
            });
            assert!(found == expected, "with {dirty_size} dirty bytes");
        }
    }
}
