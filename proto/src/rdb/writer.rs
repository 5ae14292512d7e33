//! Writing a file.

use std::io::{self, Write};

use super::output::Output;
use super::{ValueWriter, Version, codes};

/// Writes an RDB file, through a buffer of its own. The version comes first in a file, so it must
/// be known in advance to hold all that follows; what it does not hold is an error.
pub struct Writer<W> {
    out: Output<W>,
    db: Option<u32>,
}

impl<W: Write> Writer<W> {
    pub fn new(sink: W, version: Version) -> io::Result<Self> {
        let header = match version {
            Version::Valkey9 => format!("VALKEY{:03}", version as u16),
            _ => format!("REDIS{:04}", version as u16),
        };
        let mut out = Output::new(sink, version);
        out.bytes(header.as_bytes()).map(|()| Self { out, db: None })
    }

    pub fn aux(&mut self, name: &[u8], value: &[u8]) -> io::Result<()> {
        self.out.buffer.push(codes::AUX);
        self.out.string(name)?;
        self.out.string(value)
    }

    pub fn library(&mut self, source: &[u8]) -> io::Result<()> {
        self.out.require(Version::FOR_LIBRARIES, "functions")?;
        self.out.buffer.push(codes::LIBRARY);
        self.out.string(source)
    }

    /// Only a reader [that expects them](super::Reader::accept_shipments) takes shipments.
    pub fn shipment(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.out.buffer.push(codes::SHIPMENT);
        self.out.string(bytes)
    }

    /// Starts a key. Nothing is written until its value is.
    pub fn key<'w>(
        &'w mut self,
        db: u32,
        name: &'w [u8],
        deadline: Option<u64>,
    ) -> ValueWriter<'w, W> {
        if self.db.replace(db) != Some(db) {
            self.out.buffer.push(codes::SELECT);
            self.out.length(db.into());
        }
        ValueWriter { out: &mut self.out, name: Some(name), deadline }
    }

    /// Ends the file, and flushes it.
    pub fn finish(mut self) -> io::Result<W> {
        self.out.buffer.push(codes::END);
        self.out.finish()
    }
}
