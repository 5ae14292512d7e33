//! Reading a dump file: all of it, with the progress in the log, or only an RDB's aux fields.

use std::fs::File;
use std::io::{self, BufReader, Read};

use thermocline_proto::rdb::{Reader, Record};
use thermocline_storage::Progress;

pub const BUFFER_LEN: usize = 128 << 10;

pub struct Watched {
    file: File,
    /// Dropped at the end of the input, so that no progress is logged while the caller works on.
    progress: Option<Progress>,
    left: Option<u64>,
}

/// Reads `file` from its current position, and logs the progress of `task`. `len` is the number of
/// bytes that will be read, if that is known.
pub fn watched(file: File, task: &'static str, len: Option<u64>) -> BufReader<Watched> {
    let progress = Some(Progress::start(task, "bytes", len));
    BufReader::with_capacity(BUFFER_LEN, Watched { file, progress, left: len })
}

/// The length of a file, unless it is a pipe or the like.
pub fn len_of(file: &File) -> Option<u64> {
    file.metadata().ok().filter(|it| it.is_file()).map(|it| it.len())
}

impl Read for Watched {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.file.read(buffer)?;
        if let Some(progress) = &self.progress {
            progress.advance(len as u64);
        }
        self.left = self.left.map(|left| left.saturating_sub(len as u64));
        if len == 0 || self.left == Some(0) {
            self.progress = None;
        }
        Ok(len)
    }
}

/// The value of one of the aux fields with which `rdb` starts.
pub fn aux_field(rdb: impl Read, wanted: &str) -> Option<Vec<u8>> {
    let mut reader = Reader::open(BufReader::new(rdb)).ok()?;
    while let Ok(Some(Record::Aux { name, value })) = reader.next_record() {
        if name == wanted.as_bytes() {
            return Some(value);
        }
    }
    None
}
