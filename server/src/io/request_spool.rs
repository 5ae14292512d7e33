//! Requests that wait on the disk: the start of one that is still arriving, and the earlier ones of
//! a transaction that is too large for memory.

use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::path::Path;

use thermocline_proto::request::RequestQueue;
use thermocline_storage::{Failure, Stop};

use super::spool::{Share, Spool};

/// A transaction's requests go to the disk whenever they take this many bytes of memory.
pub const BATCH_BYTES: usize = 1 << 20;

const WRITE_BUFFER_LEN: usize = 64 << 10;

/// Moves what has arrived of the partial request in `requests` to `arriving`, which is created in
/// `directory`.
pub fn set_aside(
    requests: &mut RequestQueue,
    arriving: &mut Option<Spool>,
    directory: &Path,
) -> io::Result<()> {
    requests.set_aside(|bytes| match arriving {
        Some(spool) => spool.append(&[bytes], Share::Half),
        none => {
            let mut spool = Spool::create(directory)?;
            spool.append(&[bytes], Share::Half)?;
            *none = Some(spool);
            Ok(())
        }
    })
}

#[derive(Default)]
pub struct RequestSpool {
    spool: Option<Spool>,
    /// Where each batch lies. A failed write leaves a gap.
    batches: Vec<Range<u64>>,
}

/// Some whole requests in a [`RequestSpool`].
pub struct Batch<'s> {
    spool: &'s Spool,
    span: Range<u64>,
}

struct Appender<'s>(&'s mut Spool);

impl Write for Appender<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.append(&[bytes], Share::Half).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl RequestSpool {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    /// The bytes of all the requests.
    #[inline]
    pub fn size(&self) -> u64 {
        self.batches.iter().map(|span| span.end - span.start).sum()
    }

    /// Adds the whole requests that `write` gives in RESP, as one batch. The file is created in
    /// `directory`.
    pub fn append(
        &mut self,
        directory: &Path,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> io::Result<()> {
        let spool = match &mut self.spool {
            Some(spool) => spool,
            none => none.insert(Spool::create(directory)?),
        };
        let start = spool.len();
        let mut file = BufWriter::with_capacity(WRITE_BUFFER_LEN, Appender(spool));
        write(&mut file)?;
        file.flush()?;
        self.batches.push(start..file.get_ref().0.len());
        Ok(())
    }

    pub fn batches(&self) -> impl Iterator<Item = Batch<'_>> {
        self.spool.iter().flat_map(|spool| {
            self.batches.iter().map(move |span| Batch { spool, span: span.clone() })
        })
    }
}

impl Batch<'_> {
    /// Whether it has a request that is much larger than a usual batch.
    pub fn is_oversized(&self) -> bool {
        self.span.end - self.span.start > 3 * BATCH_BYTES as u64
    }

    pub fn read(&self) -> Result<RequestQueue, Stop> {
        self.try_read().map_err(|error| {
            Failure::new(format_args!("cannot read a transaction back: {error}")).into()
        })
    }

    fn try_read(&self) -> io::Result<RequestQueue> {
        let mut requests = RequestQueue::default();
        requests.set_limits(usize::MAX / 4, usize::MAX / 4);
        let input = requests.input();
        input.resize((self.span.end - self.span.start) as usize, 0);
        self.spool.read(input, self.span.start)?;
        requests.parse().map_err(io::Error::other)?;
        Ok(requests)
    }
}
