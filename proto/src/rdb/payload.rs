//! The payloads of `DUMP` and `FUNCTION DUMP`.

use std::io::{self, Write};

use super::error::Error;
use super::input::Input;
use super::output::Output;
use super::value_reader::Source;
use super::version::Dialect;
use super::{CHECKSUM, Value, ValueWriter, Version};

pub struct Payload<'p>(pub(super) Source<&'p [u8]>, Version);

impl<'p> Payload<'p> {
    /// Opens a payload, or returns `None` if its version is unknown or its checksum is wrong.
    pub fn open(payload: &'p [u8]) -> Option<Self> {
        let (checked, checksum) = payload.split_last_chunk()?;
        // Zero stands for no checksum, as in the `RESTORE` by which Redis passes `HIMPORT` on.
        Self::open_unchecked(payload).filter(|_| {
            *checksum == [0; 8]
                || crc_fast::checksum(CHECKSUM, checked) == u64::from_le_bytes(*checksum)
        })
    }

    /// Ignores the checksum, so the two ends of a payload tell its version and its value's kind.
    pub fn open_unchecked(payload: &'p [u8]) -> Option<Self> {
        let (body, [low, high, ..]) = payload.split_last_chunk::<10>()?;
        let version = u16::from_le_bytes([*low, *high]);
        Some(Self(Source::new(Input::new(body), Dialect::of(version)?), Version::up_to(version)))
    }

    pub fn version(&self) -> Version {
        self.1
    }

    /// As in Redis, whatever follows the value is ignored.
    pub fn value(&mut self) -> Result<Value<'_, &'p [u8]>, Error> {
        let source = &mut self.0;
        let outcome = source.input.byte().and_then(|code| source.expect_value(code));
        outcome.map_err(|problem| source.locate(problem))?;
        Ok(source.value().expect("a value has just been announced"))
    }
}

pub struct PayloadWriter<W>(pub(super) Output<W>);

impl<W: Write> PayloadWriter<W> {
    pub fn new(sink: W, version: Version) -> Self {
        Self(Output::new(sink, version))
    }

    pub fn value(&mut self) -> ValueWriter<'_, W> {
        ValueWriter { out: &mut self.0, name: None, deadline: None }
    }

    pub fn finish(mut self) -> io::Result<W> {
        self.0.buffer.extend((self.0.version as u16).to_le_bytes());
        self.0.finish()
    }
}
