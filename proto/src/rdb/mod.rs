//! Redis's RDB format, and the payloads of its `DUMP` commands. Values pass through in pieces, so
//! memory holds one element or one of Redis's packed nodes at a time.
//!
//! ```text
//! file      "REDIS" version (4 digits) | record ... | 0xff | CRC-64 of all that (8)
//! record    an opcode and its operands,  or  type (1) | key | value
//! payload   type (1) | value | version (2) | CRC-64 of all that (8)
//!
//! length    00xxxxxx  |  01xxxxxx (1)  |  0x80 (4)  |  0x81 (8)           big-endian
//! string    length, bytes  |  0xc0, 0xc1 or 0xc2, an integer (1, 2 or 4)
//!           |  0xc3, compressed length, length, LZF
//! ```
//!
//! Other numbers are little-endian, except in a stream's ids.

mod codes;
mod error;
mod input;
mod libraries;
mod listpack;
mod lzf;
mod module;
mod output;
mod packed;
mod payload;
mod piece;
mod reader;
mod stream_reader;
mod stream_writer;
mod template;
#[cfg(test)]
mod tests;
mod value_reader;
mod value_writer;
mod version;
mod writer;

use crc_fast::CrcAlgorithm;

pub use self::error::Error;
pub use self::libraries::{LibrariesError, dump_libraries, read_libraries};
pub use self::module::ModuleWriter;
pub use self::packed::{Text, Texts};
pub use self::payload::{Payload, PayloadWriter};
pub use self::piece::{
    Consumer, Fields, Group, History, Kind, MessageCounts, Node, Pending, Piece, ProducerLimits,
    StreamId,
};
pub use self::reader::{Reader, Record};
pub use self::stream_writer::StreamWriter;
pub use self::value_reader::Value;
pub use self::value_writer::{ElementWriter, FieldWriter, TextWriter, ValueWriter};
pub use self::version::Version;
pub use self::writer::Writer;

const CHECKSUM: CrcAlgorithm = CrcAlgorithm::Crc64Redis;

type Checksum = crc_fast::Digest;
