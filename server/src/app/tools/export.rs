//! `thermocline export`: writes a data directory as an RDB.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use thermocline_storage::{Snapshot, Store, locate_data};

use super::{Job, Tool, with_store};
use crate::dump_files::output::{Draft, is_signed, signed};
use crate::dump_files::{Contents, Holding, RedisFiles, write_rdb};

pub(super) const TOOL: Tool = Tool { name: "export", usage: USAGE, flags: &["--valkey"], run };

const USAGE: &str = "\
Usage: thermocline export FILE [CONFIG] [--valkey] [--name value ...]

Writes the data of a stopped server as an RDB, in the oldest version that holds
it. A FILE that ends in .zst is compressed, and - writes to standard output.
It replaces only a FILE that this server wrote.
For a running server, use BGSAVE or `redis-cli --rdb`.

  --valkey               Write the deadlines of hash fields as Valkey does
  --dir PATH             The server's `dir` (the working directory)
  --maxmemory SIZE       Memory for the whole process

CONFIG and the other options are the server's.
";

fn run(Job { operand, flags, settings, .. }: Job) -> Result<()> {
    let (folder, started) = (locate_data(&settings.dir)?, Instant::now());
    ensure!(folder.is_dir(), "there is no {}: is --dir the server's?", folder.display());
    let keys = with_store(&settings, |store| {
        let files = RedisFiles::find(store, &settings);
        ensure!(
            Holding::of(store, &files)? != Holding::AwaitsImport,
            "Redis's data in {} has yet to be imported: start the server first",
            settings.dir.display()
        );
        ensure!(
            !files.include(&operand),
            "{} is Redis's, and is never overwritten",
            operand.display()
        );
        let contents = Contents { is_for_valkey: !flags.is_empty(), ..signed(store) };
        export(store, &contents, &operand)
            .with_context(|| format!("cannot write {}", operand.display()))
    })?;
    tracing::info!(keys, seconds = started.elapsed().as_secs(), "exported");
    Ok(())
}

fn is_compressed(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("zst"))
}

/// Whether `path` holds nothing, or this store's own RDB.
fn is_replaceable(store: &Store, path: &Path) -> io::Result<bool> {
    let file = match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(true),
        file => file?,
    };
    Ok(file.metadata()?.len() == 0
        || match is_compressed(path) {
            true => is_signed(store, zstd::Decoder::new(file)?),
            false => is_signed(store, file),
        })
}

/// Writes the RDB to `path`, and returns the number of keys in it.
fn export(store: &Arc<Store>, contents: &Contents, path: &Path) -> Result<u64> {
    let (snapshot, ()) = Snapshot::take(store, |_| ())?;
    let write = |out: &mut dyn Write| {
        if !is_compressed(path) {
            return write_rdb(&snapshot, contents, out);
        }
        let mut encoder = zstd::Encoder::new(out, zstd::DEFAULT_COMPRESSION_LEVEL)?;
        encoder.include_checksum(true)?;
        write_rdb(&snapshot, contents, &mut encoder)?;
        Ok(encoder.finish().map(drop)?)
    };
    if path == Path::new("-") {
        ensure!(!io::stdout().is_terminal(), "standard output is a terminal");
        // Not through `Stdout`, which would flush at every newline.
        write(&mut File::from(io::stdout().as_fd().try_clone_to_owned()?))?;
    } else if path.metadata().is_ok_and(|it| !it.is_file()) {
        write(&mut File::options().write(true).open(path)?)?;
    } else {
        ensure!(
            is_replaceable(store, path)?,
            "it was not written by this server, and is never overwritten"
        );
        let mut draft = Draft::new(path)?;
        write(&mut draft)?;
        draft.publish()?;
    }
    Ok(snapshot.databases().map(|(_, counts)| counts.keys).sum())
}
