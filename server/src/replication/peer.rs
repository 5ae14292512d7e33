//! A connection on which this program is the client of another server.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use thermocline_proto::number::parse_i64;
use thermocline_proto::request;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};

use super::replica::handshake::{self, LINE_BYTES_MAX, Socket};
use crate::settings::text_file::printable;
use crate::settings::{Primary, Settings};
use crate::state::cluster::map::Address;

/// No reply that is asked for has more levels of arrays.
const DEPTH_MAX: usize = 5;

/// A reply in RESP2.
pub enum Reply {
    Null,
    Integer(i64),
    Text(Vec<u8>),
    /// It is escaped for printing.
    Error(String),
    List(Vec<Reply>),
}

impl Reply {
    pub fn number(&self) -> Result<u64> {
        match self {
            Self::Integer(number @ 0..) => Ok(*number as u64),
            _ => Err(self.instead_of("a number")),
        }
    }

    pub fn text(&self) -> Result<&[u8]> {
        if let Self::Text(text) = self { Ok(text) } else { Err(self.instead_of("a string")) }
    }

    pub fn list(&self) -> Result<&[Self]> {
        if let Self::List(items) = self { Ok(items) } else { Err(self.instead_of("an array")) }
    }

    pub fn fields<const N: usize>(&self) -> Result<&[Self; N]> {
        self.list()?.try_into().map_err(|_| self.instead_of("an array of another length"))
    }

    fn instead_of(&self, expected: &str) -> anyhow::Error {
        match self {
            Self::Error(error) => anyhow!("the server says: {error}"),
            _ => anyhow!("the server's reply should have been {expected}"),
        }
    }
}

pub struct Peer {
    socket: Socket,
    /// How long the server may take over one pipeline.
    pub patience: Duration,
}

impl Peer {
    /// Connects to a node of this server's cluster.
    pub async fn of_node(settings: &Settings, address: &Address) -> Result<Self> {
        Self::of_server(settings, &address.endpoint(settings.links_use_tls())).await
    }

    /// Connects and logs in as a replica with these settings would.
    pub async fn of_server(settings: &Settings, address: &Primary) -> Result<Self> {
        let patience = 3 * settings.node_timeout();
        let (socket, _) = (in_time(patience, handshake::connect(settings, address)).await)
            .with_context(|| format!("cannot connect to {}:{}", address.host, address.port))?;
        let mut peer = Self { socket, patience };
        if let Some(words) = settings.login() {
            peer.log_in(&words).await?;
        }
        Ok(peer)
    }

    pub async fn log_in(&mut self, words: &[&str]) -> Result<()> {
        if let Reply::Error(error) = self.call(words).await? {
            // A server without AUTH quotes the password back.
            bail!("cannot log in: {}", error.split("with args").next().unwrap_or_default());
        }
        Ok(())
    }

    pub async fn call(&mut self, words: &[impl AsRef<[u8]>]) -> Result<Reply> {
        let words = Vec::from_iter(words.iter().map(AsRef::as_ref));
        Ok(self.pipeline(&[words]).await?.remove(0))
    }

    pub async fn pipeline(&mut self, requests: &[Vec<&[u8]>]) -> Result<Vec<Reply>> {
        let mut bytes = Vec::new();
        requests.iter().for_each(|words| request::encode(words.iter().copied(), &mut bytes));
        in_time(self.patience, async {
            self.send(&bytes).await?;
            read_replies(&mut self.socket, requests.len(), 0).await
        })
        .await
    }

    /// Sends bytes as they are, however long that takes.
    pub async fn send(&mut self, bytes: &[u8]) -> Result<()> {
        self.socket.write_all(bytes).await?;
        Ok(self.socket.flush().await?)
    }

    /// Reads a reply, however long that takes.
    pub async fn read(&mut self) -> Result<Reply> {
        Ok(read_replies(&mut self.socket, 1, 0).await?.remove(0))
    }

    pub fn into_socket(self) -> Socket {
        self.socket
    }

    pub async fn info(&mut self, section: &str) -> Result<Info> {
        Info::read(&self.call(&["INFO", section]).await?)
    }

    /// The id of the server's replication stream, and its offset.
    pub async fn replication_offset(&mut self) -> Result<(String, u64)> {
        let info = self.info("replication").await?;
        let id = info.get("master_replid").context("the server has no replication id")?;
        Ok((id.to_owned(), info.number("master_repl_offset")))
    }
}

/// Fields of `INFO`, escaped for printing. Only `module` may have several values.
pub struct Info(Vec<(String, String)>);

impl Info {
    pub fn read(reply: &Reply) -> Result<Self> {
        let lines = reply.text()?.split(|byte| b"\r\n".contains(byte)).map(printable);
        let fields = lines.map(|it| it.split_once(':').map(|(a, b)| (a.to_owned(), b.to_owned())));
        Ok(Self(fields.flatten().collect()))
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(known, _)| known == name).map(|(_, value)| &**value)
    }

    pub fn number(&self, name: &str) -> u64 {
        self.get(name).and_then(|value| value.parse().ok()).unwrap_or(0)
    }

    /// The fields whose names start with `prefix`: the rest of each name, and the `name=value` pairs
    /// of its value.
    pub fn records(&self, prefix: &str) -> impl Iterator<Item = (&str, BTreeMap<&str, &str>)> {
        self.0.iter().filter_map(move |(name, value)| {
            let pairs = value.split(',').filter_map(|pair| pair.split_once('='));
            Some((name.strip_prefix(prefix)?, pairs.collect()))
        })
    }

    /// The keys in each database that has any.
    pub fn databases(&self) -> BTreeMap<u32, u64> {
        let counts = self.records("db").map(|(number, record)| {
            Some((number.parse().ok()?, record.get("keys")?.parse().ok()?))
        });
        counts.flatten().collect()
    }
}

async fn in_time<T>(patience: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    let outcome = tokio::time::timeout(patience, work).await;
    outcome.map_err(|_| anyhow!("the server has not answered in {patience:?}"))?
}

async fn read_replies(socket: &mut Socket, count: usize, depth: usize) -> Result<Vec<Reply>> {
    let mut replies = Vec::new();
    for _ in 0..count {
        let mut line = Vec::new();
        (&mut *socket).take(LINE_BYTES_MAX).read_until(b'\n', &mut line).await?;
        ensure!(!line.is_empty(), "the server has closed the connection");
        let foreign = || anyhow!("this is no reply of a Redis: {}", printable(&line));
        let (kind, rest) =
            line.strip_suffix(b"\r\n").and_then(<[u8]>::split_first).ok_or_else(foreign)?;
        replies.push(match (kind, parse_i64(rest)) {
            (b'+', _) => Reply::Text(rest.to_vec()),
            (b'-', _) => Reply::Error(printable(rest)),
            (b':', Some(number)) => Reply::Integer(number),
            (b'$' | b'*', Some(-1)) => Reply::Null,
            (b'$', Some(len @ 0..)) => {
                let mut text = Vec::new();
                (&mut *socket).take(len as u64).read_to_end(&mut text).await?;
                socket.read_exact(&mut [0; 2]).await?;
                Reply::Text(text)
            }
            (b'*', Some(len @ 0..)) if depth < DEPTH_MAX => {
                Reply::List(Box::pin(read_replies(socket, len as usize, depth + 1)).await?)
            }
            _ => return Err(foreign()),
        });
    }
    Ok(replies)
}
