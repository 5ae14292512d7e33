//! The backlog's files: the latest bytes of the stream, in segments named by where they start.
//!
//! ```text
//! LINEAGE-OFFSET.backlog    { payload length (4) | CRC (4) | payload } ...
//! ```
//!
//! Numbers are little-endian. The CRC also covers the lineage and the payload's offset. The files
//! are not synced as they grow: recovery rewrites what the journal holds, and older bytes that a
//! power cut has lost cost a replica a full copy, never a wrong byte.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::History;
use crate::base::directory::sync_directory;
use crate::base::error::Failure;

pub(super) const HEADER_LEN: usize = 8;
pub(super) const PAYLOAD_LEN_MAX: usize = 64 << 10;

const SEGMENT_SIZE_MIN: u64 = 16 << 10;
const SEGMENT_SIZE_MAX: u64 = 16 << 20;

#[derive(Clone, Copy)]
pub(super) struct Segment {
    pub lineage: u64,
    /// The offset of its first byte in the stream.
    pub start: u64,
    /// The bytes of its file that are written.
    pub size: u64,
}

impl Segment {
    pub fn path(self, directory: &Path) -> PathBuf {
        directory.join(format!("{:016x}-{:020}.backlog", self.lineage, self.start))
    }

    fn named(name: &str) -> Option<Self> {
        let (lineage, start) = name.strip_suffix(".backlog")?.split_once('-')?;
        let lineage = u64::from_str_radix(lineage, 16).ok()?;
        Some(Self { lineage, start: start.parse().ok()?, size: 0 })
    }

    fn checksum(self, offset: u64, payload: &[u8]) -> [u8; 4] {
        let mut crc = crc32fast::Hasher::new();
        crc.update([self.lineage, offset].map(u64::to_le_bytes).as_flattened());
        crc.update(payload);
        crc.finalize().to_le_bytes()
    }

    /// The payload of the frame at the start of `bytes`, if that is whole and belongs at `offset`.
    pub fn payload(self, bytes: &[u8], offset: u64) -> Option<&[u8]> {
        let (len, rest) = bytes.split_first_chunk()?;
        let (checksum, rest) = rest.split_first_chunk()?;
        let payload = rest.get(..u32::from_le_bytes(*len) as usize)?;
        (!payload.is_empty() && self.checksum(offset, payload) == *checksum).then_some(payload)
    }
}

pub(super) struct Backlog {
    directory: PathBuf,
    pub lineage: u64,
    /// Oldest first, each ending where the next starts.
    segments: VecDeque<Segment>,
    /// The offset up to which the stream is written.
    pub end: u64,
    /// The last segment's file, while this process is appending to it.
    file: Option<File>,
    frame: Vec<u8>,
}

impl Backlog {
    /// Opens the backlog, keeping the bytes that lead up to the offset of `history`. It durably
    /// deletes the rest, since after a crash the stream may have other bytes at those offsets.
    pub fn open(directory: PathBuf, history: Option<&History>) -> Result<Self, Failure> {
        let (lineage, end) = history.map_or((0, 0), |it| (it.lineage, it.offset));
        let segments = VecDeque::new();
        let frame = Vec::new();
        let mut backlog = Self { directory, lineage, segments, end, file: None, frame };
        if backlog.directory.exists() {
            backlog.recover().map_err(Failure::at(&backlog.directory))?;
            sync_directory(&backlog.directory)?;
        }
        Ok(backlog)
    }

    fn recover(&mut self) -> io::Result<()> {
        for entry in fs::read_dir(&self.directory)? {
            let entry = entry?;
            match entry.file_name().to_str().and_then(Segment::named) {
                Some(it) if it.lineage == self.lineage && it.start < self.end => {
                    self.segments.push_back(Segment { size: entry.metadata()?.len(), ..it });
                }
                Some(_) => fs::remove_file(entry.path())?,
                None => {}
            }
        }
        self.segments.make_contiguous().sort_unstable_by_key(|segment| segment.start);
        let Some(last) = self.segments.back_mut() else { return Ok(()) };
        let path = last.path(&self.directory);
        let bytes = fs::read(&path)?;
        let mut offset = last.start;
        let mut size = 0;
        while let Some(payload) = last.payload(&bytes[size..], offset) {
            let wanted = (self.end - offset) as usize;
            if payload.len() >= wanted {
                let file = File::options().write(true).open(path)?;
                file.set_len(size as u64)?;
                file.sync_all()?;
                last.size = size as u64;
                self.end = offset;
                self.file = Some(file);
                return self.append(&payload[..wanted], u64::MAX);
            }
            offset += payload.len() as u64;
            size += HEADER_LEN + payload.len();
        }
        self.segments.drain(..).try_for_each(|it| fs::remove_file(it.path(&self.directory)))
    }

    /// The offset of the first byte that is kept.
    pub fn start(&self) -> u64 {
        self.segments.front().map_or(self.end, |segment| segment.start)
    }

    pub fn disk_bytes(&self) -> u64 {
        self.segments.iter().map(|segment| segment.size).sum()
    }

    pub fn segment_with(&self, offset: u64) -> Option<Segment> {
        self.segments.iter().rfind(|segment| segment.start <= offset).copied()
    }

    pub fn end_of(&self, segment: Segment) -> u64 {
        self.segments.iter().map(|it| it.start).find(|it| *it > segment.start).unwrap_or(self.end)
    }

    /// Deletes all segments, and continues the stream from `offset`.
    pub fn restart(&mut self, lineage: u64, offset: u64) {
        self.trim(u64::MAX);
        self.lineage = lineage;
        self.end = offset;
    }

    /// Appends bytes of the stream. `kept` is about how many the backlog is to hold, which sets the
    /// size of its segments.
    pub fn append(&mut self, bytes: &[u8], kept: u64) -> io::Result<()> {
        let size_max = (kept / 8).clamp(SEGMENT_SIZE_MIN, SEGMENT_SIZE_MAX);
        for payload in bytes.chunks(PAYLOAD_LEN_MAX) {
            let (Some(file), Some(last)) = (&self.file, self.segments.back_mut()) else {
                self.begin_segment()?;
                self.append(payload, kept)?;
                continue;
            };
            self.frame.clear();
            self.frame.extend((payload.len() as u32).to_le_bytes());
            self.frame.extend(last.checksum(self.end, payload));
            self.frame.extend_from_slice(payload);
            debug_assert_eq!(last.payload(&self.frame, self.end), Some(payload));
            file.write_all_at(&self.frame, last.size)?;
            last.size += self.frame.len() as u64;
            self.end += payload.len() as u64;
            if last.size >= size_max {
                self.file = None;
            }
        }
        Ok(())
    }

    fn begin_segment(&mut self) -> io::Result<()> {
        let segment = Segment { lineage: self.lineage, start: self.end, size: 0 };
        fs::create_dir_all(&self.directory)?;
        self.file = Some(File::create(segment.path(&self.directory))?);
        self.segments.push_back(segment);
        Ok(())
    }

    /// Where the backlog would start after [`Backlog::trim`].
    pub fn start_after_trim(&self, offset: u64) -> u64 {
        if offset >= self.end {
            return self.end;
        }
        self.segment_with(offset).map_or(self.start(), |segment| segment.start)
    }

    /// Deletes the segments that hold nothing from `offset` on.
    pub fn trim(&mut self, offset: u64) {
        let start = if offset >= self.end { u64::MAX } else { self.start_after_trim(offset) };
        while let Some(segment) = self.segments.pop_front_if(|segment| segment.start < start) {
            let path = segment.path(&self.directory);
            match fs::remove_file(&path) {
                Err(error) if error.kind() != ErrorKind::NotFound => {
                    tracing::warn!("cannot remove {}: {error}", path.display());
                }
                _ => {}
            }
        }
        if self.segments.is_empty() {
            self.file = None;
        }
    }
}
