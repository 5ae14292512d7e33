//! The earlier requests of a transaction that is too large for memory, in batches on disk.

use std::io;
use std::path::Path;

use thermocline_proto::request::RequestQueue;
use thermocline_storage::{Failure, Stop};

use super::spool::{Share, Spool};

/// A transaction's requests go to the disk whenever they take this many bytes of memory.
pub const BATCH_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct RequestSpool {
    spool: Option<Spool>,
    /// Where each batch ends.
    ends: Vec<u64>,
}

impl RequestSpool {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    /// The bytes of all the requests.
    #[inline]
    pub fn size(&self) -> u64 {
        self.ends.last().copied().unwrap_or(0)
    }

    /// Adds a batch of whole requests, in RESP. The file is created in `directory`.
    pub fn append(&mut self, directory: &Path, requests: &[u8]) -> io::Result<()> {
        let spool = match &mut self.spool {
            Some(spool) => spool,
            none => none.insert(Spool::create(directory)?),
        };
        spool.append(&[requests], Share::Half)?;
        self.ends.push(spool.len());
        Ok(())
    }

    /// Reads the batches back, in order.
    pub fn batches(&self) -> impl Iterator<Item = Result<RequestQueue, Stop>> {
        let starts = [0].into_iter().chain(self.ends.iter().copied());
        starts.zip(&self.ends).map(|(start, end)| {
            self.read(start, *end).map_err(|error| {
                Failure::new(format_args!("cannot read a transaction back: {error}")).into()
            })
        })
    }

    fn read(&self, start: u64, end: u64) -> io::Result<RequestQueue> {
        let mut requests = RequestQueue::default();
        requests.set_limits(usize::MAX / 4, usize::MAX / 4);
        let input = requests.input();
        input.resize((end - start) as usize, 0);
        self.spool.as_ref().ok_or(io::ErrorKind::NotFound)?.read(input, start)?;
        requests.parse().map_err(io::Error::other)?;
        Ok(requests)
    }
}
