//! The connection by which a tool asks a running server.

use std::collections::BTreeMap;
use std::env;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use thermocline_proto::request;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tokio::runtime::Runtime;

use super::Job;
use crate::replication::replica::handshake::{self, LINE_BYTES_MAX, Socket};
use crate::settings::Primary;
use crate::settings::text_file::printable;

/// The end of the help text of each tool that connects.
macro_rules! connection_help {
    () => {
        "  --user NAME            Log in as this user. $REDISCLI_AUTH has the password
  --tls                  Use TLS, with the server's options: --tls-ca-cert-file,
                         and if need be --tls-cert-file and --tls-key-file
"
    };
}
pub(super) use connection_help;

/// How long the server may take over one pipeline.
const PATIENCE: Duration = Duration::from_secs(60);

/// No reply that a tool asks for has more levels of arrays.
const DEPTH_MAX: usize = 4;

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

/// The fields of `INFO`, escaped for printing. Only `module` may have several values.
pub struct Info(Vec<(String, String)>);

impl Info {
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

pub struct Remote {
    socket: Socket,
    runtime: Runtime,
    db: u32,
}

impl Remote {
    /// Connects to the job's operand, and logs in if there is a password or a user.
    pub fn connect(job: &Job) -> Result<Self> {
        let operand = job.operand.as_os_str().as_bytes();
        let address = address(operand).context("the server must be given as HOST:PORT")?;
        let mut settings = job.settings.clone();
        settings.tls_replication = job.has("--tls");
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (socket, _) = (runtime.block_on(in_time(handshake::connect(&settings, &address))))
            .with_context(|| format!("cannot connect to {}", printable(operand)))?;
        let mut remote = Self { socket, runtime, db: 0 };

        let password = env::var_os("REDISCLI_AUTH").unwrap_or_default();
        let user = job.value_of("--user").map(OsStrExt::as_bytes);
        if user.is_some() || !password.is_empty() {
            let words = [&b"AUTH"[..]].into_iter().chain(user).chain([password.as_bytes()]);
            if let Reply::Error(error) = remote.call(&Vec::from_iter(words))? {
                // A server without AUTH quotes the password back.
                bail!("cannot log in: {}", error.split("with args").next().unwrap_or_default());
            }
        }
        Ok(remote)
    }

    pub fn call(&mut self, words: &[impl AsRef<[u8]>]) -> Result<Reply> {
        let words = Vec::from_iter(words.iter().map(AsRef::as_ref));
        Ok(self.pipeline([words])?.remove(0))
    }

    pub fn pipeline<'w>(
        &mut self,
        requests: impl IntoIterator<Item = Vec<&'w [u8]>>,
    ) -> Result<Vec<Reply>> {
        let mut bytes = Vec::new();
        let requests = requests.into_iter();
        let count = requests.map(|words| request::encode(words.into_iter(), &mut bytes)).count();
        let socket = &mut self.socket;
        self.runtime.block_on(in_time(async {
            socket.write_all(&bytes).await?;
            socket.flush().await?;
            read_replies(socket, count, 0).await
        }))
    }

    pub fn info(&mut self) -> Result<Info> {
        let reply = self.call(&["INFO", "all"])?;
        if matches!(&reply, Reply::Error(error) if error.starts_with("NOAUTH")) {
            bail!("the server needs a password: put it in $REDISCLI_AUTH");
        }
        let lines = reply.text()?.split(|byte| b"\r\n".contains(byte)).map(printable);
        let fields = lines.map(|it| it.split_once(':').map(|(a, b)| (a.to_owned(), b.to_owned())));
        Ok(Info(fields.flatten().collect()))
    }

    /// A node of a cluster has only database 0, and is never asked for another.
    pub fn select(&mut self, db: u32) -> Result<()> {
        if db != self.db {
            self.call(&["SELECT", &db.to_string()])?.text()?;
            self.db = db;
        }
        Ok(())
    }

    /// Repeats a command that takes a cursor between `before` and `after`, and visits each page.
    pub fn walk(
        &mut self,
        (before, after): (&[&str], &[&str]),
        mut visit: impl FnMut(&mut Self, &[Reply]) -> Result<()>,
    ) -> Result<()> {
        let mut cursor = "0".to_owned();
        loop {
            let reply = self.call(&[before, &[&cursor], after].concat())?;
            let [next, page] = reply.fields()?;
            visit(self, page.list()?)?;
            cursor = printable(next.text()?);
            if cursor == "0" {
                return Ok(());
            }
        }
    }
}

/// Reads `HOST:PORT`, where an IPv6 address may be in brackets.
fn address(text: &[u8]) -> Option<Primary> {
    let (host, port) = str::from_utf8(text).ok()?.trim().rsplit_once(':')?;
    Primary::parse(host.trim_matches(['[', ']']).as_bytes(), port.as_bytes()).ok()?
}

async fn in_time<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let outcome = tokio::time::timeout(PATIENCE, work).await;
    outcome.map_err(|_| anyhow!("the server has not answered in {PATIENCE:?}"))?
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
        replies.push(match (kind, thermocline_proto::number::parse_i64(rest)) {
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
