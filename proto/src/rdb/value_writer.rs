//! Writing one value, in the plain encodings that need no look ahead. Redis packs small values as
//! it loads them.

use std::io::{self, Write};

use super::output::Output;
use super::{ModuleWriter, StreamWriter, Version, codes, module};
use crate::bloom::{Chain, Filter};

/// Starts a value of some type. Each method declares a length, and exactly that much must follow.
pub struct ValueWriter<'w, W> {
    pub(super) out: &'w mut Output<W>,
    /// The key and its deadline, which a `DUMP` payload does not have.
    pub(super) name: Option<&'w [u8]>,
    pub(super) deadline: Option<u64>,
}

impl<'w, W: Write> ValueWriter<'w, W> {
    pub fn text(self, len: u64) -> io::Result<TextWriter<'w, W>> {
        self.start_with_length(codes::STRING, len).map(TextWriter)
    }

    pub fn list(self, len: u64) -> io::Result<ElementWriter<'w, W>> {
        self.start_with_length(codes::LIST, len).map(ElementWriter)
    }

    pub fn set(self, len: u64) -> io::Result<ElementWriter<'w, W>> {
        self.start_with_length(codes::SET, len).map(ElementWriter)
    }

    /// Redis loads the members fastest from the highest score down.
    pub fn sorted_set(self, len: u64) -> io::Result<ElementWriter<'w, W>> {
        self.start_with_length(codes::SORTED_SET, len).map(ElementWriter)
    }

    /// `earliest` is the first deadline of any field.
    pub fn hash(self, len: u64, earliest: Option<u64>) -> io::Result<FieldWriter<'w, W>> {
        let out = if earliest.is_none() {
            self.start(codes::HASH)?
        } else if self.out.version == Version::Valkey9 {
            self.start(codes::VALKEY_EXPIRING_HASH)?
        } else {
            self.out.require(Version::Redis74, "the deadlines of hash fields")?;
            let out = self.start(codes::EXPIRING_HASH)?;
            out.time(earliest);
            out
        };
        out.length(len);
        Ok(FieldWriter { out, earliest })
    }

    /// Writes the type that came with `needed`, the oldest version that holds the stream.
    pub fn stream(self, nodes: u64, needed: Version) -> io::Result<StreamWriter<'w, W>> {
        self.out.require(needed, "all that a stream knows")?;
        let code = match needed {
            Version::Redis5 => codes::STREAM,
            Version::Redis7 => codes::STREAM_2,
            Version::Redis72 | Version::Redis74 | Version::Valkey9 => codes::STREAM_3,
            Version::Redis88 => codes::STREAM_5,
        };
        self.start_with_length(code, nodes).map(|out| StreamWriter::new(out, code))
    }

    /// `push_bits` is called for each filter of the chain in turn, to push its bytes.
    pub fn bloom<E: From<io::Error>>(
        self,
        chain: &Chain,
        push_bits: impl FnMut(&mut ModuleWriter<'w, W>, &Filter) -> Result<(), E>,
    ) -> Result<(), E> {
        ModuleWriter(self.start_with_length(codes::MODULE, module::BLOOM_ID)?)
            .bloom(chain, push_bits)
    }

    /// `push_text` must push the document's text, which is `len` bytes long.
    pub fn json<E: From<io::Error>>(
        self,
        len: u64,
        push_text: impl FnOnce(&mut ModuleWriter<'w, W>) -> Result<(), E>,
    ) -> Result<(), E> {
        ModuleWriter(self.start_with_length(codes::MODULE, module::JSON_TEXT_ID)?)
            .json(len, push_text)
    }

    fn start(self, code: u8) -> io::Result<&'w mut Output<W>> {
        if self.deadline.is_some() {
            self.out.buffer.push(codes::DEADLINE);
            self.out.time(self.deadline);
        }
        self.out.buffer.push(code);
        self.name.map_or(Ok(()), |name| self.out.string(name))?;
        Ok(self.out)
    }

    fn start_with_length(self, code: u8, len: u64) -> io::Result<&'w mut Output<W>> {
        let out = self.start(code)?;
        out.length(len);
        Ok(out)
    }
}

pub struct TextWriter<'w, W>(&'w mut Output<W>);

impl<W: Write> TextWriter<'_, W> {
    #[inline]
    pub fn push(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.bytes(bytes)
    }
}

pub struct ElementWriter<'w, W>(&'w mut Output<W>);

impl<W: Write> ElementWriter<'_, W> {
    /// For a list or a set.
    #[inline]
    pub fn push(&mut self, element: &[u8]) -> io::Result<()> {
        self.0.string(element)
    }

    /// For a sorted set.
    #[inline]
    pub fn push_scored(&mut self, member: &[u8], score: f64) -> io::Result<()> {
        self.0.string(member).map(|()| self.0.buffer.extend(score.to_le_bytes()))
    }
}

pub struct FieldWriter<'w, W> {
    out: &'w mut Output<W>,
    earliest: Option<u64>,
}

impl<W: Write> FieldWriter<'_, W> {
    #[inline]
    pub fn push(&mut self, name: &[u8], value: &[u8], deadline: Option<u64>) -> io::Result<()> {
        let is_valkey = self.out.version == Version::Valkey9;
        if let Some(earliest) = self.earliest.filter(|_| !is_valkey) {
            self.out.length(deadline.map_or(0, |deadline| deadline - earliest + 1));
        }
        self.out.string(name)?;
        self.out.string(value)?;
        if self.earliest.is_some() && is_valkey {
            self.out.time(deadline);
        }
        Ok(())
    }
}
