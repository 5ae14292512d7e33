//! Keeps a replica supplied with the list of its primary's working set, which it preloads if it is
//! promoted. The stream carries only writes, and so says nothing of what is read.
//!
//! The replica opens a short connection of its own, and asks as one does for a part of a full copy. So
//! its user needs no further permission, and only a user who may copy the data learns these names.
//!
//! ```text
//! REPLCONF working-set STAMP      +OK
//! PSYNC ? -1                      +STAMP LENGTH, and then that many bytes; or +UNCHANGED
//! ```

use std::convert::Infallible;
use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use thermocline_proto::reply::ReplyWriter;
use thermocline_storage::{ListOf, list_interval};
use tokio::io::AsyncReadExt;

use super::replica::{handshake, within_timeout};
use crate::state::clients::output::Output;
use crate::state::command::Outcome;
use crate::state::replication::{Phase, Upstream};
use crate::state::server::Server;

/// How a primary answers `REPLCONF capa thermocline`, to say that it can be asked.
pub const OFFER: &str = "OK working-set";

const UNCHANGED: &str = "UNCHANGED";
const CHUNK_LEN: usize = 64 << 10;

/// Replies with this server's list, unless there is none or it has the stamp `known`. It blocks.
pub fn send(server: &Server, known: i64, out: &mut Output) -> Outcome {
    let failed = |error| format!("ERR cannot read the working set: {error}");
    let Some(mut file) = server.store.open_list(ListOf::Own).map_err(failed)? else {
        out.status(UNCHANGED);
        return Ok(());
    };
    let metadata = file.metadata().map_err(failed)?;
    let stamp = metadata.mtime() * 1_000_000 + metadata.mtime_nsec() / 1000;
    if stamp == known {
        out.status(UNCHANGED);
        return Ok(());
    }
    out.status(format!("{stamp} {}", metadata.len()));
    let mut chunk = vec![0; CHUNK_LEN];
    while let len @ 1.. = file.read(&mut chunk).map_err(failed)? {
        out.raw(&chunk[..len]);
        out.check()?;
    }
    Ok(())
}

/// Fetches the primary's list whenever it may have changed, for as long as the link lasts.
pub async fn keep_fetching(server: &Server, upstream: &Upstream) -> Infallible {
    let started = Instant::now();
    let mut stamp = 0;
    let mut has_warned = false;
    loop {
        tokio::time::sleep(list_interval(started.elapsed())).await;
        if !server.settings().warm_start || upstream.status().phase != Phase::Connected {
            continue;
        }
        match fetch(server, upstream, stamp).await {
            Ok(latest) => stamp = latest,
            // A primary that has gone is the link's news.
            Err(error) if has_warned || error.is::<std::io::Error>() => {
                tracing::debug!("cannot fetch the primary's working set: {error:#}");
            }
            Err(error) => {
                tracing::warn!("cannot fetch the primary's working set: {error:#}");
                has_warned = true;
            }
        }
    }
}

/// Returns the stamp of the list that the replica then has.
async fn fetch(server: &Server, upstream: &Upstream, known: i64) -> Result<i64> {
    let settings = server.settings();
    let connecting = handshake::connect(&settings, &upstream.primary);
    let (mut socket, _) = within_timeout(server, connecting).await?;
    handshake::log_in(server, &mut socket).await?;
    let wish = ["REPLCONF", "working-set", &known.to_string()];
    let reply = handshake::ask(server, &mut socket, &wish).await?;
    ensure!(reply.starts_with('+'), "REPLCONF was answered with {reply}");
    let reply = handshake::ask(server, &mut socket, &["PSYNC", "?", "-1"]).await?;
    let heading = reply.strip_prefix('+');
    if heading == Some(UNCHANGED) {
        return Ok(known);
    }
    let (stamp, len) = (heading.and_then(|it| it.split_once(' ')))
        .and_then(|(stamp, len)| Some((stamp.parse().ok()?, len.parse().ok()?)))
        .with_context(|| format!("PSYNC was answered with {reply}"))?;

    let mut draft = server.store.draft_list(ListOf::Primary)?;
    let mut list = socket.take(len);
    let mut chunk = vec![0; CHUNK_LEN];
    while let len @ 1.. = within_timeout(server, list.read(&mut chunk)).await? {
        draft.write_all(&chunk[..len])?;
    }
    ensure!(list.limit() == 0, "the primary has closed the connection");
    draft.publish()?;
    Ok(stamp)
}
