//! Walks the keys of a Redis, and estimates from them what this server would need.

use std::collections::BTreeMap;

use anyhow::Result;
use thermocline_storage::Progress;

use crate::app::tools::remote::Remote;
use crate::replication::peer::{Info, Reply};
use crate::settings::text_file::printable;
use crate::sys::memory::for_people;

/// Each key takes three commands, and Redis runs a page's without serving others in between.
const KEYS_PER_PAGE: &str = "100";

/// The working set is the keys that were used within so many seconds.
const RECENT_SECONDS: u64 = 3600;

/// A larger key is not dumped, which would hold Redis up. It mostly has rows for its elements here,
/// which take about what they do in Redis's memory.
const SMALL_BYTES_MAX: u64 = 4 << 10;

/// The small keys that are dumped, to learn how far they shrink.
const SAMPLE_LEN: u64 = 2000;

/// They are compressed in blocks of about this size, which does about as well as a dictionary.
const BLOCK_LEN: usize = 16 << 10;

/// What a key's row and its share of RocksDB's index and filter add to a name and a value.
const ROW_OVERHEAD: u64 = 10;

/// The table files' room to grow before compactions, and the disk's reserve.
const DISK_HEADROOM: u64 = 2;

const MB: u64 = 1 << 20;

/// What the server takes besides rows, and what RocksDB's filters want of `maxmemory` for each key.
const FIXED_MEMORY: u64 = 64 * MB;
const MEMORY_PER_KEY: u64 = 5;

/// Sizes are those in Redis's memory.
#[derive(Default)]
pub struct Census {
    pub keys: u64,
    /// For each type, its keys and the name of one.
    pub types: BTreeMap<String, (u64, String)>,
    sized_keys: u64,
    small_bytes: u64,
    large_bytes: u64,
    /// `None` if Redis does not tell idle times, as under an LFU policy.
    recent_bytes: Option<u64>,
    sample: Sample,
}

#[derive(Default)]
struct Sample {
    bytes: u64,
    /// What the same keys would take on disk, but for those in `block`.
    stored_bytes: u64,
    block: Vec<u8>,
}

impl Sample {
    fn add(&mut self, name: &[u8], payload: &[u8], bytes: u64) -> Result<()> {
        // A payload ends with its version and a checksum, which would not compress.
        self.block.extend(name.iter().chain(&payload[..payload.len().saturating_sub(10)]));
        self.bytes += bytes;
        self.stored_bytes += ROW_OVERHEAD;
        if self.block.len() >= BLOCK_LEN { self.end_block() } else { Ok(()) }
    }

    fn end_block(&mut self) -> Result<()> {
        self.stored_bytes += zstd::bulk::compress(&self.block, 1)?.len() as u64;
        self.block.clear();
        Ok(())
    }
}

impl Census {
    pub fn take(remote: &mut Remote, info: &Info) -> Result<Self> {
        // Where these are known, they keep `DUMP` from counting as a use, and let a cluster's replica
        // answer. `SCAN` and the rest need neither.
        remote.call(&["CLIENT", "NO-TOUCH", "ON"])?;
        if info.number("cluster_enabled") == 1 {
            remote.call(&["READONLY"])?;
        }
        let total = info.databases().values().sum();
        let progress = Progress::start("reading the keys", "keys", Some(total));
        let mut census = Self::default();
        for db in info.databases().into_keys() {
            remote.select(db)?;
            remote.walk((&["SCAN"], &["COUNT", KEYS_PER_PAGE]), |remote, names| {
                progress.advance(names.len() as u64);
                let names: Result<Vec<_>> = names.iter().map(Reply::text).collect();
                census.add(remote, &names?, total.div_ceil(SAMPLE_LEN))
            })?;
        }
        census.sample.end_block()?;
        Ok(census)
    }

    /// One key in `stride` is sampled.
    fn add(&mut self, remote: &mut Remote, names: &[&[u8]], stride: u64) -> Result<()> {
        let questions = names.iter().flat_map(|name| {
            [
                vec![b"TYPE", *name],
                vec![b"MEMORY", b"USAGE", *name],
                vec![b"OBJECT", b"IDLETIME", *name],
            ]
        });
        let replies = remote.pipeline(questions)?;
        let mut sampled = Vec::new();
        for (name, [kind, bytes, idle]) in names.iter().zip(replies.as_chunks().0) {
            let kind = printable(kind.text()?);
            if kind == "none" {
                continue;
            }
            self.keys += 1;
            self.types.entry(kind).or_insert_with(|| (0, printable(name))).0 += 1;
            let Ok(bytes) = bytes.number() else { continue };
            self.sized_keys += 1;
            if let Ok(idle) = idle.number() {
                *self.recent_bytes.get_or_insert(0) +=
                    if idle < RECENT_SECONDS { bytes } else { 0 };
            }
            if bytes > SMALL_BYTES_MAX {
                self.large_bytes += bytes;
                continue;
            }
            self.small_bytes += bytes;
            if self.keys.is_multiple_of(stride) {
                sampled.push((*name, bytes));
            }
        }
        let payloads = remote.pipeline(sampled.iter().map(|(name, _)| vec![b"DUMP", *name]))?;
        for ((name, bytes), payload) in sampled.into_iter().zip(payloads) {
            if let Reply::Text(payload) = payload {
                self.sample.add(name, &payload, bytes)?;
            }
        }
        Ok(())
    }

    /// The lines of advice.
    pub fn plan(&self, info: &Info) -> Vec<String> {
        // A service may refuse `MEMORY USAGE`.
        let unsized_bytes = if self.sized_keys == 0 { info.number("used_memory") } else { 0 };
        let shrinkage = match self.sample.bytes {
            0 => 1.0,
            bytes => self.sample.stored_bytes as f64 / bytes as f64,
        };
        let other_bytes = self.large_bytes + unsized_bytes;
        let data = (self.small_bytes as f64 * shrinkage) as u64 + other_bytes;
        let memory_for = |hot_bytes: u64| {
            let bytes = FIXED_MEMORY + hot_bytes + MEMORY_PER_KEY * self.keys;
            bytes.next_multiple_of(FIXED_MEMORY) / MB
        };
        let all = self.small_bytes + other_bytes;
        let volume = (DISK_HEADROOM * data + all).div_ceil(1024 * MB).max(1);
        let [data, in_redis] = [data, all].map(|bytes| for_people(bytes as usize));
        let mut lines = vec![
            format!("Data on disk: about {data}, for {in_redis} in memory now"),
            format!("Volume: {volume}gb, with room for the import, the journal and compactions"),
            format!("maxmemory {}mb keeps all of it hot", memory_for(all)),
        ];
        let is_old_enough = info.number("uptime_in_seconds") >= RECENT_SECONDS;
        let (hot_bytes, what) = match self.recent_bytes.filter(|_| is_old_enough) {
            Some(bytes) => (bytes, "keeps the keys of the last hour hot"),
            None => (0, "is the least. The status page will say what more would gain"),
        };
        if memory_for(hot_bytes) < memory_for(all) {
            lines.push(format!("maxmemory {}mb {what}", memory_for(hot_bytes)));
        }
        lines
    }
}
