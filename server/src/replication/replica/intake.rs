//! Passes what a primary sends to the link's thread.
//!
//! While it loads a full copy, that thread may spend long sorting one huge collection, and takes no
//! input meanwhile. Redis drops a replica that reads nothing for `repl-timeout`. So the socket is
//! still read into a spool, slowly enough not to fill the disk.

use std::io::{self, BufRead, Read, Take};
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use thermocline_proto::number::parse_i64;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::mpsc::Sender;
use tokio::time::{Instant, sleep_until};

use super::handshake::LINE_BYTES_MAX;
use crate::io::spool::{Share, Spool};
use crate::replication::MARK_LEN;
use crate::settings::text_file::printable;

/// What one read of the socket gave.
pub type Chunk = io::Result<Vec<u8>>;

pub const CHUNKS_AHEAD: usize = 8;

const CHUNK_LEN: usize = 64 << 10;

/// The longest pause between reads during a copy. It lets the primary write 1.3 MB a second, which
/// empties the buffers of both kernels many times within the default timeout.
const PAUSE_MAX: Duration = Duration::from_millis(50);

/// What has been read but not passed on.
#[derive(Default)]
struct Overflow {
    spool: Option<Spool>,
    passed: u64,
    /// A chunk to pass on after the spool's bytes: either the end of the socket's input, or bytes
    /// that did not fit on the disk.
    last: Option<Chunk>,
}

impl Overflow {
    fn push(&mut self, chunk: Chunk, directory: &Path) {
        let mut append = |bytes: &[u8]| {
            let spool = match &mut self.spool {
                Some(spool) => spool,
                none => none.insert(Spool::create(directory)?),
            };
            spool.append(&[bytes], Share::Eighth)
        };
        if is_end(&chunk) || chunk.as_ref().is_ok_and(|bytes| append(bytes).is_err()) {
            self.last = Some(chunk);
        }
    }

    fn pop(&mut self) -> Option<Chunk> {
        let Some(spool) = self.spool.as_mut().filter(|spool| spool.len() > self.passed) else {
            self.spool = None;
            self.passed = 0;
            return self.last.take();
        };
        let mut bytes = vec![0; (spool.len() - self.passed).min(CHUNK_LEN as u64) as usize];
        let outcome = spool.read(&mut bytes, self.passed);
        self.passed += bytes.len() as u64;
        spool.release(self.passed);
        Some(outcome.map(|()| bytes))
    }
}

fn is_end(chunk: &Chunk) -> bool {
    !chunk.as_ref().is_ok_and(|bytes| !bytes.is_empty())
}

/// Returns once the socket's end has been passed on, or nobody takes `chunks` any more.
pub async fn pump(
    mut socket: impl AsyncRead + Unpin,
    chunks: Sender<Chunk>,
    directory: &Path,
    is_copying: impl Fn() -> bool,
    note_read: impl Fn(usize),
) {
    let (mut buffer, mut overflow) = (vec![0; CHUNK_LEN], Overflow::default());
    let mut read_at = Instant::now();
    let to_chunk = |read: io::Result<usize>, buffer: &[u8]| {
        let len = read?;
        note_read(len);
        Ok(buffer[..len].to_vec())
    };
    loop {
        let overdue_read = async {
            sleep_until(read_at + PAUSE_MAX).await;
            socket.read(&mut buffer).await
        };
        let place = tokio::select! {
            biased;
            read = overdue_read, if overflow.last.is_none() && is_copying() => {
                overflow.push(to_chunk(read, &buffer), directory);
                read_at = Instant::now();
                continue;
            }
            place = chunks.reserve() => place,
        };
        let Ok(place) = place else { return };
        let chunk = match overflow.pop() {
            Some(chunk) => chunk,
            None => {
                let read = socket.read(&mut buffer).await;
                read_at = Instant::now();
                to_chunk(read, &buffer)
            }
        };
        let has_ended = is_end(&chunk);
        place.send(chunk);
        if has_ended {
            return;
        }
    }
}

/// Reads the chunks that a function gives. Their end is an error, since a primary's stream never ends.
pub struct Input<F> {
    next: F,
    chunk: Vec<u8>,
    consumed: usize,
}

impl<F: FnMut() -> Chunk> Input<F> {
    pub fn new(next: F) -> Self {
        Self { next, chunk: Vec::new(), consumed: 0 }
    }

    /// What has arrived and is unread.
    pub fn into_rest(mut self) -> Vec<u8> {
        self.chunk.split_off(self.consumed)
    }

    #[cold]
    fn refill(&mut self) -> io::Result<()> {
        self.chunk = (self.next)()?;
        self.consumed = 0;
        if self.chunk.is_empty() {
            return Err(io::Error::other("the primary has closed the connection"));
        }
        Ok(())
    }
}

impl<F: FnMut() -> Chunk> BufRead for Input<F> {
    #[inline]
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.consumed == self.chunk.len() {
            self.refill()?;
        }
        Ok(&self.chunk[self.consumed..])
    }

    #[inline]
    fn consume(&mut self, len: usize) {
        self.consumed += len;
    }
}

impl<F: FnMut() -> Chunk> Read for Input<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = Read::read(&mut self.fill_buf()?, buffer)?;
        self.consume(len);
        Ok(len)
    }
}

/// Reads a full copy, whose RDB goes to `load`. If the copy begins with its length, `note_len` gets that.
pub fn read_copy<R: BufRead, T>(
    input: &mut R,
    note_len: impl FnOnce(u64),
    load: impl FnOnce(&mut Take<&mut R>) -> Result<T>,
) -> Result<T> {
    let mut line = Vec::new();
    while line.trim_ascii().is_empty() {
        line.clear();
        input.take(LINE_BYTES_MAX).read_until(b'\n', &mut line)?;
    }
    let heading = line.trim_ascii();
    if let Some(mark) = heading.strip_prefix(b"$EOF:").filter(|it| it.len() == MARK_LEN) {
        let loaded = load(&mut input.take(u64::MAX))?;
        let mut end = [0; MARK_LEN];
        input.read_exact(&mut end)?;
        ensure!(end == mark, "it does not end with its mark");
        return Ok(loaded);
    }
    let len = heading.strip_prefix(b"$").and_then(parse_i64).map(u64::try_from);
    let Some(Ok(len)) = len else { bail!("it begins with {}", printable(heading)) };
    note_len(len);
    let mut file = input.take(len);
    let loaded = load(&mut file)?;
    ensure!(file.limit() == 0, "it is shorter than was announced");
    Ok(loaded)
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;

    #[tokio::test]
    async fn a_copy_is_read_on_while_nothing_is_taken_and_keeps_its_order() {
        let directory = tempfile::tempdir().unwrap();
        let mut sent = vec![0; 20 * CHUNK_LEN + 7];
        fastrand::Rng::with_seed(1).fill(&mut sent);
        let (mut primary, socket) = tokio::io::duplex(CHUNK_LEN);
        let (chunks, mut taken) = tokio::sync::mpsc::channel::<Chunk>(2);
        let exchange = async {
            // This is several times what the socket and the channel hold.
            let (stalled, rest) = sent.split_at(10 * CHUNK_LEN);
            let writing = tokio::time::timeout(Duration::from_secs(60), primary.write_all(stalled));
            writing.await.expect("the socket is no longer read").unwrap();
            let finish = async move { primary.write_all(rest).await.unwrap() };
            let take = async {
                let mut received = Vec::new();
                while let Some(chunk) = taken.recv().await {
                    received.extend(chunk.unwrap());
                }
                received
            };
            tokio::join!(finish, take).1
        };
        let pumping = pump(socket, chunks, directory.path(), || true, |_| ());
        assert!(tokio::join!(exchange, pumping).0 == sent);
    }
}
