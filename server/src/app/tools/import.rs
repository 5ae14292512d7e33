//! `thermocline import`: fills a data directory from an RDB.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use thermocline_storage::Store;

use super::{Job, Tool, with_store};
use crate::dump_files::input::{BUFFER_LEN, len_of, watched};
use crate::dump_files::{Expired, Holding, Loaded, RedisFiles, load_rdb, settle, takeover};
use crate::replication::role::forget_primary;
use crate::settings::Settings;

pub(super) const TOOL: Tool = Tool { name: "import", usage: USAGE, flags: &["--replace"], run };

const USAGE: &str = "\
Usage: thermocline import FILE [CONFIG] [--replace] [--name value ...]

Loads an RDB of Redis, Valkey or Thermocline into the data of a stopped server.
FILE may be compressed with zstd, and - reads standard input. The import is whole
or nothing: if it fails or is interrupted, the data stays as it was.

  --replace              Discard the keys and functions that are there
  --dir PATH             The server's `dir` (the working directory)
  --maxmemory SIZE       Memory for the whole process

CONFIG and the other options are the server's.
";

/// A diskless transfer ends with a mark of this many hexadecimal digits, which `redis-cli --rdb -`
/// cannot remove from its output.
const END_MARK_LEN: usize = 40;

fn run(Job { operand, flags, settings, .. }: Job) -> Result<()> {
    let name = if operand == Path::new("-") { Path::new("standard input") } else { &operand };
    let (named, started) = (|| name.display().to_string(), Instant::now());
    let file = open(&operand).with_context(named)?;
    let (keys, expired_keys) = with_store(&settings, |store| {
        let files = RedisFiles::find(store, &settings);
        ensure!(
            !flags.is_empty() || Holding::of(store, &files)? != Holding::Data,
            "{} holds data already. With --replace, the import takes its place",
            store.path().display()
        );
        let outcome = load(store, &settings, file).with_context(named).and_then(|loaded| {
            let counts = (loaded.key_count(), loaded.expired_keys);
            forget_primary(store, &settings)?;
            loaded.adopt(store)?;
            if let Some(dump) = files.dump.as_ref().filter(|_| files.include(&operand)) {
                takeover::record(store, dump)?;
            }
            settle(store, &files).map(|()| counts)
        });
        if let Err(failure) = store.sweep_now() {
            tracing::warn!("discarded data stays on disk until the server runs: {failure}");
        }
        outcome
    })?;
    tracing::info!(keys, expired_keys, seconds = started.elapsed().as_secs(), "imported");
    Ok(())
}

fn open(operand: &Path) -> io::Result<File> {
    match operand == Path::new("-") {
        true => io::stdin().as_fd().try_clone_to_owned().map(File::from),
        false => File::open(operand),
    }
}

fn load(store: &Arc<Store>, settings: &Settings, file: File) -> Result<Loaded> {
    let len = len_of(&file);
    let mut input = BufReader::with_capacity(
        BUFFER_LEN,
        plain(watched(file, "reading the RDB", len), settings)?,
    );
    let loaded = load_rdb(store, settings, &mut input, Expired::Drop)?;
    // Reaching the end also verifies zstd's checksum.
    let mut rest = Vec::new();
    input.take(END_MARK_LEN as u64 + 1).read_to_end(&mut rest)?;
    ensure!(
        rest.is_empty() || (rest.len() == END_MARK_LEN && rest.iter().all(u8::is_ascii_hexdigit)),
        "more follows the end of the RDB. If this is an append-only file, start the server beside it"
    );
    Ok(loaded)
}

/// Decompresses the input if its first bytes show that it is zstd. A pipe has no file extension to
/// go by.
fn plain(mut input: impl BufRead + 'static, settings: &Settings) -> Result<Box<dyn Read>> {
    let mut magic = Vec::new();
    (&mut input).take(4).read_to_end(&mut magic)?;
    // The second pattern is a skippable frame, with which the files of pzstd start.
    let is_zstd = matches!(*magic, [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18]);
    let input = io::Cursor::new(magic).chain(input);
    if !is_zstd {
        return Ok(Box::new(input));
    }
    let mut decoder = zstd::Decoder::with_buffer(input)?;
    decoder.window_log_max((settings.maxmemory / 4).ilog2().min(31))?;
    Ok(Box::new(Decompressed(decoder)))
}

struct Decompressed<R>(R);

impl<R: Read> Read for Decompressed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|error| {
            // The zstd library's errors can be told apart only by their text.
            let is_too_wide = error.to_string().contains("too much memory");
            let advice =
                if is_too_wide { ": raise --maxmemory, or pipe it through zstd -d" } else { "" };
            io::Error::new(error.kind(), format!("zstd: {error}{advice}"))
        })
    }
}
