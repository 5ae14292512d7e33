//! Making a full copy for a replica, on a thread of its own.
//!
//! The thread runs only a few pieces ahead of the socket, and ends if the link does.

use std::fs::File;
use std::io::{self, BufReader, Seek, Write};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use thermocline_proto::rdb::Version;
use thermocline_proto::slot::SlotSet;
use thermocline_storage::{
    History, LogReader, ReplicationId, RoleChange, Snapshot, Store, scratch_space,
};
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::{self, Receiver, Sender};

use super::vetting;
use crate::dump_files::{Contents, explain, find_needs, write_rdb};
use crate::settings::Settings;
use crate::state::replication::ReplconfOptions;
use crate::state::server::Server;

const PIECE_LEN_MAX: usize = 64 << 10;
const PIECES_AHEAD: usize = 8;

pub enum Piece {
    /// The first piece: the replication stream's id and offset at the time of the copy's snapshot.
    Point(ReplicationId, u64),
    Bytes(Vec<u8>),
    /// The last piece.
    End(Result<Sent>),
}

/// A copy's RDB version, and a reader of the stream that follows it, if the replica wants that.
pub type Sent = (Version, Option<LogReader>);

pub fn start(
    server: &Server,
    replconf: ReplconfOptions,
    version_min: Version,
    slot: OwnedSemaphorePermit,
) -> io::Result<Receiver<Piece>> {
    let (store, settings) = (server.store.clone(), server.settings());
    let (sender, pieces) = mpsc::channel(PIECES_AHEAD);
    std::thread::Builder::new().name("copy".into()).spawn(move || {
        let end = make(&store, &settings, &replconf, version_min, &sender);
        drop(slot);
        let _ = sender.blocking_send(Piece::End(end));
    })?;
    Ok(pieces)
}

fn make(
    store: &Arc<Store>,
    settings: &Settings,
    replconf: &ReplconfOptions,
    version_min: Version,
    pieces: &Sender<Piece>,
) -> Result<Sent> {
    const CHANGED: &str = "the data was replaced or the role changed";
    let mut stream = None;
    if !replconf.wants_no_stream {
        let mut locked = store.lock();
        locked.change_role(RoleChange::Serve);
        let (id, offset) = locked.history().map(|it| (it.id, it.offset)).context(CHANGED)?;
        drop(locked);
        stream = Some(store.log_reader(id, offset, u64::MAX).context(CHANGED)?);
    }
    let (mut snapshot, history) = Snapshot::take(store, |locked| locked.history().cloned())?;
    // A replica also needs the slots that are arriving, since the stream writes to them.
    if !replconf.wants_no_stream {
        snapshot.show_slots(replconf.slots.clone().unwrap_or_else(SlotSet::all));
    }
    let (id, offset) = history.as_ref().map_or((ReplicationId::NONE, 0), |it| (it.id, it.offset));
    if let Some(stream) = &mut stream {
        ensure!(stream.id() == id, CHANGED);
        stream.skip_to(offset);
    }
    let (mut contents, mut out) =
        (contents(history, replconf), ToReplica { pieces, heading: None });
    out.send(Piece::Point(id, offset))?;
    // A node of the same cluster reads everything, so no pass is spent on what the data needs.
    let mut version = Version::NEWEST;
    if replconf.node.is_none() && replconf.slots.is_none() {
        let needs = find_needs(&snapshot, &contents)?;
        needs
            .kinds
            .into_iter()
            .try_for_each(|kind| vetting::check_kind(kind, replconf, settings))?;
        version = needs.version.max(version_min);
    }
    vetting::check_copy(replconf, version, &snapshot.libraries().map_err(explain)?, settings)?;
    contents.version = Some(version);
    if replconf.takes_mark {
        let mark = ReplicationId::random().to_string();
        out.heading = Some(format!("$EOF:{mark}\r\n"));
        write_rdb(&snapshot, &contents, &mut out)?;
        out.write_all(mark.as_bytes())?;
    } else {
        let mut file = tempfile::tempfile_in(store.path())?;
        write_rdb(&snapshot, &contents, Scratch { file: &file, pieces })?;
        drop(snapshot);
        out.heading = Some(format!("${}\r\n", file.stream_position()?));
        file.rewind()?;
        io::copy(&mut BufReader::with_capacity(PIECE_LEN_MAX, file), &mut out)?;
    }
    Ok((version, stream))
}

fn contents(history: Option<History>, replconf: &ReplconfOptions) -> Contents {
    let aux = history.into_iter().flat_map(|History { id, offset, db, .. }| {
        [
            ("repl-stream-db", db.to_string()),
            ("repl-id", id.to_string()),
            ("repl-offset", offset.to_string()),
        ]
    });
    Contents {
        aux: aux.collect(),
        omits_keys: replconf.wants_no_keys,
        omits_libraries: replconf.wants_no_functions,
        is_for_valkey: replconf.is_valkey(),
        version: None,
        ships_rows: replconf.slots.is_some() && replconf.shares_format,
    }
}

struct ToReplica<'p> {
    pieces: &'p Sender<Piece>,
    /// The line that announces the RDB. It is held back until the RDB's first bytes are ready,
    /// because no heartbeat may come between the two.
    heading: Option<String>,
}

impl ToReplica<'_> {
    fn send(&self, piece: Piece) -> io::Result<()> {
        self.pieces.blocking_send(piece).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}

impl Write for ToReplica<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if let Some(heading) = self.heading.take() {
            self.send(Piece::Bytes(heading.into()))?;
        }
        let bytes = &bytes[..bytes.len().min(PIECE_LEN_MAX)];
        self.send(Piece::Bytes(bytes.to_vec())).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A temporary file that holds the copy for a replica that must be told its length first.
struct Scratch<'a> {
    file: &'a File,
    pieces: &'a Sender<Piece>,
}

impl Write for Scratch<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.pieces.is_closed() {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        if scratch_space(self.file)? < bytes.len() as u64 {
            return Err(io::ErrorKind::StorageFull.into());
        }
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
