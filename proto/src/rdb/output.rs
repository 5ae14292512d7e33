//! Writing lengths and strings. Nothing is compressed.

use std::io::{self, Write};

use super::input::PIECE_LEN_MAX;
use super::{CHECKSUM, Checksum, Version};

/// A buffered writer. Only [`Output::bytes`] and its callers write to the sink, so the other
/// methods cannot fail.
pub(super) struct Output<W> {
    pub version: Version,
    pub buffer: Vec<u8>,
    sink: W,
    checksum: Checksum,
}

impl<W: Write> Output<W> {
    pub fn new(sink: W, version: Version) -> Self {
        Self { version, buffer: Vec::new(), sink, checksum: Checksum::new(CHECKSUM) }
    }

    #[inline]
    pub fn length(&mut self, len: u64) {
        let (marker, width) = match len {
            ..0x40 => return self.buffer.push(len as u8),
            0x40..0x4000 => (0x40 | (len >> 8) as u8, 1),
            0x4000..=0xffff_ffff => (0x80, 4),
            _ => (0x81, 8),
        };
        self.buffer.push(marker);
        self.buffer.extend(&len.to_be_bytes()[8 - width..]);
    }

    pub fn time(&mut self, time: Option<u64>) {
        self.buffer.extend(time.unwrap_or(u64::MAX).to_le_bytes());
    }

    #[inline]
    pub fn bytes(&mut self, bytes: &[u8]) -> io::Result<()> {
        if self.buffer.len() + bytes.len() > PIECE_LEN_MAX {
            self.drain()?;
            if bytes.len() > PIECE_LEN_MAX {
                self.checksum.update(bytes);
                return self.sink.write_all(bytes);
            }
        }
        self.buffer.extend_from_slice(bytes);
        Ok(())
    }

    #[inline]
    pub fn string(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.length(bytes.len() as u64);
        self.bytes(bytes)
    }

    /// Fails unless the version being written holds data that needs `needed`.
    pub fn require(&self, needed: Version, what: &str) -> io::Result<()> {
        if self.version.holds(needed) {
            return Ok(());
        }
        Err(io::Error::other(format!("RDB version {} cannot hold {what}", self.version as u16)))
    }

    fn drain(&mut self) -> io::Result<()> {
        self.checksum.update(&self.buffer);
        self.sink.write_all(&self.buffer)?;
        self.buffer.clear();
        Ok(())
    }

    /// Appends the checksum, and flushes.
    pub fn finish(mut self) -> io::Result<W> {
        self.checksum.update(&self.buffer);
        self.buffer.extend(self.checksum.finalize().to_le_bytes());
        self.sink.write_all(&self.buffer)?;
        self.sink.flush().map(|()| self.sink)
    }
}
