//! A replica's handshake with its primary: `AUTH`, `REPLCONF` and `PSYNC`.

use std::os::fd::AsRawFd;

use anyhow::{Context, Result, bail, ensure};
use rustls::pki_types::ServerName;
use thermocline_proto::request;
use thermocline_storage::ReplicationId;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use super::within_timeout;
use crate::io::Stream;
use crate::io::tls;
use crate::replication::working_set;
use crate::settings::text_file::printable;
use crate::settings::{Primary, Settings};
use crate::state::server::Server;
use crate::sys::endpoints::Endpoints;

pub const LINE_BYTES_MAX: u64 = 4 << 10;

/// The Valkey version that this server claims as a replica: the latest whose data types are all
/// supported here. To a replica that names no version, Valkey sends only what Redis 7.2 could hold,
/// and fails if it has other data.
const VALKEY_VERSION: &str = "9.1.0";

pub type Socket = BufReader<Box<dyn Stream + Send>>;

/// The primary's answer to `PSYNC`.
#[derive(Clone, Copy)]
pub enum Offer {
    Copy {
        id: ReplicationId,
        offset: u64,
    },
    /// The stream goes on, perhaps under a new id.
    Resume {
        id: ReplicationId,
    },
}

pub async fn connect(settings: &Settings, primary: &Primary) -> Result<(Socket, Endpoints)> {
    let socket = TcpStream::connect((&*primary.host, primary.port)).await?;
    socket.set_nodelay(true)?;
    let (peer, local, is_tls) =
        (socket.peer_addr()?, socket.local_addr()?, settings.links_use_tls());
    let endpoints = Endpoints::Tcp { peer, local, is_tls, descriptor: socket.as_raw_fd() };
    let socket: Box<dyn Stream + Send> = if is_tls {
        let name = ServerName::try_from(primary.host.clone()).unwrap_or(peer.ip().into());
        Box::new(tls::connector(settings)?.connect(name, socket).await.map_err(tls::explain)?)
    } else {
        Box::new(socket)
    };
    Ok((BufReader::new(socket), endpoints))
}

pub fn encode(words: &[&str]) -> Vec<u8> {
    let mut bytes = Vec::new();
    request::encode(words.iter().map(|word| word.as_bytes()), &mut bytes);
    bytes
}

pub async fn log_in(server: &Server, socket: &mut Socket) -> Result<()> {
    if let Some(words) = server.settings().login() {
        let reply = ask(server, socket, &words).await?;
        // A server without `AUTH` quotes the arguments in its error, and the password must not be logged.
        let reason = reply.split("with args").next().unwrap_or_default();
        ensure!(reply.starts_with('+'), "AUTH was answered with {reason}");
    }
    Ok(())
}

/// Tells the primary about this replica. Returns whether the primary offers its working set.
pub async fn introduce(server: &Server, socket: &mut Socket) -> Result<bool> {
    let settings = server.settings();
    // Errors in answer to `REPLCONF` are ignored: a primary that lacks an option does without it.
    let port = match settings.replica_announce_port {
        0 if settings.links_use_tls() && settings.tls_port != 0 => settings.tls_port,
        0 => server.port,
        announced => announced,
    };
    ask(server, socket, &["REPLCONF", "listening-port", &port.to_string()]).await?;
    if !settings.replica_announce_ip.is_empty() {
        ask(server, socket, &["REPLCONF", "ip-address", &settings.replica_announce_ip]).await?;
    }
    let capabilities = ["REPLCONF", "capa", "eof", "capa", "psync2", "capa", "thermocline"];
    let answer = ask(server, socket, &capabilities).await?;
    ask(server, socket, &["REPLCONF", "version", VALKEY_VERSION]).await?;
    Ok(answer.strip_prefix('+') == Some(working_set::OFFER))
}

pub async fn negotiate(server: &Server, socket: &mut Socket) -> Result<Offer> {
    if let Some(cluster) = server.cluster() {
        let [primary, own] = [cluster.view().shard.primary, cluster.node].map(|id| id.to_string());
        let reply =
            ask(server, socket, &["REPLCONF", "primary-id", &primary, "node-id", &own]).await?;
        ensure!(reply.starts_with('+'), "it does not lead this shard, and says {reply}");
    }
    if server.replication.failover.is_in_progress()
        && let Some(offer) = ask_to_take_over(server, socket).await?
    {
        return Ok(offer);
    }
    ask_to_resume(server, socket, server.store.replication().resumable()).await
}

/// Sends `PSYNC`. Without a `known` id and offset, that asks for a full copy.
pub async fn ask_to_resume(
    server: &Server,
    socket: &mut Socket,
    known: Option<(ReplicationId, u64)>,
) -> Result<Offer> {
    let (id, next) = match known {
        Some((id, offset)) => (id.to_string(), (offset + 1).to_string()),
        None => ("?".into(), "-1".into()),
    };
    let reply = ask(server, socket, &["PSYNC", &id, &next]).await?;
    read_offer(&reply, known.map(|(id, _)| id))
        .with_context(|| format!("PSYNC was answered with {reply}"))
}

/// Asks a failover's target to become the primary. Returns no offer if it has already done so at an
/// earlier request, whose answer was lost.
async fn ask_to_take_over(server: &Server, socket: &mut Socket) -> Result<Option<Offer>> {
    let history =
        server.store.replication().history().context("the replication stream has ended")?;
    let (id, next) = (history.id.to_string(), (history.offset + 1).to_string());
    let was_in_doubt = server.replication.failover.note_doubt(true);
    let reply = ask(server, socket, &["PSYNC", &id, &next, "FAILOVER"]).await?;
    if was_in_doubt && reply.starts_with(&printable(b"-ERR PSYNC FAILOVER can't be sent to a")) {
        return Ok(None);
    }
    if reply.starts_with('-') {
        server.replication.failover.note_doubt(was_in_doubt);
    }
    let offer = read_offer(&reply, Some(history.id));
    offer.map(Some).with_context(|| format!("PSYNC FAILOVER was answered with {reply}"))
}

fn read_offer(reply: &str, known: Option<ReplicationId>) -> Option<Offer> {
    let parse_id = |text: &str| ReplicationId::parse(text.as_bytes());
    Some(match reply.split(' ').collect::<Vec<_>>()[..] {
        ["+FULLRESYNC", id, offset] => {
            Offer::Copy { id: parse_id(id)?, offset: offset.parse::<i64>().ok()?.try_into().ok()? }
        }
        ["+CONTINUE", id] => Offer::Resume { id: known.and(parse_id(id))? },
        ["+CONTINUE"] => Offer::Resume { id: known? },
        _ => return None,
    })
}

/// Sends a command and returns its one-line reply, escaped for the log. A busy primary sends empty
/// lines first, as heartbeats.
pub async fn ask(server: &Server, socket: &mut Socket, words: &[&str]) -> Result<String> {
    socket.write_all(&encode(words)).await?;
    socket.flush().await?;
    loop {
        let (mut line, mut limited) = (Vec::new(), (&mut *socket).take(LINE_BYTES_MAX));
        within_timeout(server, limited.read_until(b'\n', &mut line)).await?;
        match (line.trim_ascii(), line.ends_with(b"\n")) {
            ([], true) => {}
            ([], false) => bail!("the primary has closed the connection"),
            (reply @ [b'+' | b'-', ..], true) if !reply.starts_with(b"-DENIED") => {
                return Ok(printable(reply));
            }
            (other, _) => bail!("{} was answered with {}", words[0], printable(other)),
        }
    }
}
