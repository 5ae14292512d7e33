//! One write to the journal: the transactions that were waiting at that moment.
//!
//! ```text
//! magic (3) | codec (1) | start (8) | synced (8) | payload length (8)
//!           | payload CRC (4) | header CRC (4) | payload
//! ```
//!
//! Numbers are little-endian. The payload is a protobuf `Record`, compressed if it is large.
//! The header CRC also covers the frame's [`Place`], so neither a client's data nor what a reused
//! file held before can pass for a frame.

use std::borrow::Cow;

use super::Position;

pub(super) const HEADER_LEN: usize = 36;
pub(super) const MAGIC: &[u8; 3] = b"\xF7TJ";

const PLAIN: u8 = 0;
const ZSTD: u8 = 1;

/// The shortest payload that is compressed. An SSD writes faster than zstd compresses, so this is
/// only to spare the disk's reserve a huge transaction.
const COMPRESSED_LEN_MIN: usize = 16 << 20;
const ZSTD_LEVEL: i32 = -1;

/// Where a frame lies: in which data directory (by its seed), which segment, and at which offset.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub seed: u64,
    pub segment: u64,
    pub offset: u64,
}

impl Place {
    fn checksum(self, header: &[u8]) -> [u8; 4] {
        let mut crc = crc32fast::Hasher::new();
        crc.update([self.seed, self.segment, self.offset].map(u64::to_le_bytes).as_flattened());
        crc.update(header);
        crc.finalize().to_le_bytes()
    }
}

pub(super) struct Frame<'a> {
    /// The position of the record's first byte.
    pub start: Position,
    /// How much of the journal was known to be on the disk when this frame was written.
    pub synced: Position,
    pub payload: &'a [u8],
    codec: u8,
}

/// Turns [`HEADER_LEN`] spare bytes followed by a record into a frame.
pub(super) fn seal(buffer: &mut Vec<u8>, place: Place, start: Position, synced: Position) {
    assert!(buffer.len() > HEADER_LEN, "a frame holds at least one effect");
    let record = &buffer[HEADER_LEN..];
    let mut codec = PLAIN;
    if record.len() >= COMPRESSED_LEN_MIN
        && let Ok(compressed) = zstd::bulk::compress(record, ZSTD_LEVEL)
        && compressed.len() < record.len()
    {
        buffer.truncate(HEADER_LEN);
        buffer.extend_from_slice(&compressed);
        codec = ZSTD;
    }
    let (header, payload) = buffer.split_at_mut(HEADER_LEN);
    header[..3].copy_from_slice(MAGIC);
    header[3] = codec;
    let numbers = [start, synced, payload.len() as u64].map(u64::to_le_bytes);
    header[4..28].copy_from_slice(numbers.as_flattened());
    header[28..32].copy_from_slice(&crc32fast::hash(payload).to_le_bytes());
    let checksum = place.checksum(&header[..32]);
    header[32..].copy_from_slice(&checksum);
    debug_assert!(Frame::read(buffer, place).is_some_and(|frame| frame.start == start));
}

/// The length of the payload that follows, if `bytes` start with an intact header.
pub(super) fn payload_len(bytes: &[u8], place: Place) -> Option<usize> {
    let header = bytes.first_chunk::<HEADER_LEN>()?;
    let is_intact = header.starts_with(MAGIC) && place.checksum(&header[..32]) == header[32..];
    is_intact.then(|| u64::from_le_bytes(header[4..].as_chunks().0[2]) as usize)
}

impl<'a> Frame<'a> {
    /// The frame at the start of `bytes`, if an intact one was written there.
    pub fn read(bytes: &'a [u8], place: Place) -> Option<Self> {
        let (header, rest) = bytes.split_first_chunk::<HEADER_LEN>()?;
        let payload = rest.get(..payload_len(header, place)?)?;
        let number = |index: usize| u64::from_le_bytes(header[4..].as_chunks().0[index]);
        let frame = Self { start: number(0), synced: number(1), payload, codec: header[3] };
        (crc32fast::hash(payload).to_le_bytes() == header[28..32]).then_some(frame)
    }

    pub fn record(&self) -> std::io::Result<Cow<'a, [u8]>> {
        Ok(match self.codec {
            PLAIN => self.payload.into(),
            _ => zstd::decode_all(self.payload)?.into(),
        })
    }
}
