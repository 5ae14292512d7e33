//! Builds a data directory from an archive.

use std::fs;
use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use thermocline_storage::{Micros, NewDirectory, Options, Position, Progress, Restoration};

use super::inventory::{Route, manifest};
use super::layout::{self, Base, PIECE_LEN, SpanId, hex};
use super::{Inventory, Objects, Request, compression};
use crate::state::archive::timestamp;

pub struct Restored {
    /// The new data directory.
    pub path: PathBuf,
    pub keys: u64,
    /// The moment whose state it has.
    pub time: Micros,
    pub server: String,
}

/// An object of the journal, and which of its positions are wanted.
struct Piece {
    span: SpanId,
    positions: Range<Position>,
    wanted: Range<Position>,
}

/// Makes the data directory for the setting `dir`. After a failure there is none.
pub fn restore(
    objects: &Objects,
    request: &Request,
    dir: &Path,
    options: &Options,
) -> Result<Restored> {
    let inventory = Inventory::read(objects)?;
    let head = request.choose(&inventory)?;
    let until = request.until.unwrap_or(Micros::MAX);
    let mut routes = inventory.routes(head, until).peekable();
    // An earlier base copy leads to the same state, by more of the journal.
    let (mut restoration, route) = loop {
        let route = routes.next().context("there is no base copy")?;
        let directory = NewDirectory::begin(dir)?;
        let taken_at = timestamp(route.base.time);
        tracing::info!("restoring span {}, from the base copy of {taken_at}", hex(head.id));
        match fetch_base(objects, head.origin, route.base, directory, options) {
            Ok(restoration) => break (restoration, route),
            Err(error) if routes.peek().is_some() => tracing::warn!("{error:#}"),
            Err(error) => return Err(error.context("cannot restore the base copy")),
        }
    };
    replay(objects, &route, until, &mut restoration)?;
    let (path, keys) = restoration.finish()?;
    let time = request.until.unwrap_or(head.end_time.max(route.base.time));
    Ok(Restored { path, keys, time, server: head.server.clone() })
}

fn fetch_base(
    objects: &Objects,
    origin: u64,
    base: Base,
    directory: NewDirectory,
    options: &Options,
) -> Result<Restoration> {
    let manifest = manifest(objects, base)?;
    let total = manifest.files.iter().map(|file| file.size).sum();
    let progress = Progress::start("fetching the base copy", "bytes", Some(total));
    let pieces = manifest.files.iter().flat_map(|file| layout::file_pieces(origin, file));
    let mut fetched = objects.get_each(pieces.map(|(name, _)| name));
    for file in &manifest.files {
        let is_plain = Path::new(&file.name).file_name().is_some_and(|name| *name == *file.name);
        ensure!(is_plain, "{} lists the file {:?}", base.object(), file.name);
        let path = directory.cold().join(&file.name);
        let in_file = || path.display().to_string();
        let mut target = fs::File::create_new(&path).with_context(in_file)?;
        for bytes in fetched.by_ref().take(file.size.div_ceil(PIECE_LEN as u64) as usize) {
            let bytes = bytes?;
            target.write_all(&bytes).with_context(in_file)?;
            progress.advance(bytes.len() as u64);
        }
        // The archive then knows the file again, and the restored server need not send it.
        let modified = SystemTime::UNIX_EPOCH + Duration::from_nanos(file.modified);
        target.set_modified(modified).and_then(|()| target.sync_all()).with_context(in_file)?;
    }
    drop(progress);
    let restoration = Restoration::open(directory, &manifest.format, options.clone())?;
    ensure!(restoration.position() == base.position, "{} is not at its position", base.object());
    Ok(restoration)
}

/// The pieces along a route, as far as they go. If one is missing, also a sentence that says so.
fn pieces(objects: &Objects, route: &Route) -> Result<(Vec<Piece>, Option<String>)> {
    let mut pieces = Vec::new();
    for &(span, Range { start: mut reached, end }) in
        route.legs.iter().filter(|it| !it.1.is_empty())
    {
        let mut held = Vec::new();
        objects.each(&layout::journal(span), |name, _| {
            held.extend(layout::parse_journal_piece(name));
            Ok(())
        })?;
        // Pieces overlap where sending was tried again.
        held.sort_unstable_by_key(|positions| (positions.start, Position::MAX - positions.end));
        for positions in held {
            if positions.contains(&reached) && reached < end {
                let wanted = reached..positions.end.min(end);
                reached = wanted.end;
                pieces.push(Piece { span, positions, wanted });
            }
        }
        if reached < end {
            let (folder, position) = (layout::journal(span), hex(reached));
            let missing = format!("the piece of {folder} with position {position} is missing");
            return Ok((pieces, Some(missing)));
        }
    }
    Ok((pieces, None))
}

fn replay(objects: &Objects, route: &Route, until: Micros, target: &mut Restoration) -> Result<()> {
    let (pieces, missing) = pieces(objects, route)?;
    let total = pieces.iter().map(|piece| piece.wanted.end - piece.wanted.start).sum();
    let progress = Progress::start("replaying the journal", "bytes", Some(total));
    let name = |piece: &Piece| layout::journal_piece(piece.span, &piece.positions);
    let reached = |target: &Restoration| target.time().max(route.base.time);
    let held_until = |target: &Restoration| {
        format!("the archive can be restored only up to {}", timestamp(reached(target)))
    };
    for (piece, object) in pieces.iter().zip(objects.get_each(pieces.iter().map(name))) {
        // What comes after the moment does not matter, even if it is damaged.
        if reached(target) == until && object.is_err() {
            return Ok(());
        }
        let object = object.with_context(|| held_until(target))?;
        let Piece { positions, wanted, .. } = piece;
        let len = positions.end - positions.start;
        let bytes = compression::decompress(object, len).with_context(|| name(piece))?;
        let [start, end] = [wanted.start, wanted.end].map(|at| (at - positions.start) as usize);
        let bytes =
            bytes.get(start..end).with_context(|| format!("{} is too short", name(piece)))?;
        if target.replay(bytes, until)? {
            return Ok(());
        }
        progress.advance(bytes.len() as u64);
    }
    if let Some(missing) = missing.filter(|_| reached(target) != until) {
        bail!("{}: {missing}", held_until(target));
    }
    Ok(())
}
