//! Reading a file while the log tells how far that has got, or only its start.

use std::fs::File;
use std::io::{
    BufReader, Read, {self},
};

use thermocline_proto::rdb::{Reader, Record};
use thermocline_storage::Progress;

pub const BUFFER_LEN: usize = 128 << 10;

pub struct Watched {
    file: File,
    /// Gone once the end is reached, though what was read may keep its reader busy for longer.
    progress: Option<Progress>,
    left: Option<u64>,
}

/// Reads `file` from where it stands, which is `len` bytes from the end of the job if that is known.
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
        self.progress.iter().for_each(|progress| progress.advance(len as u64));
        self.left = self.left.map(|left| left.saturating_sub(len as u64));
        self.progress.take_if(|_| len == 0 || self.left == Some(0));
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
