//! The connection by which a tool asks a running server.

use std::env;
use std::ffi::OsStr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::runtime::Runtime;

use super::Job;
use crate::replication::peer::{Info, Peer, Reply};
use crate::settings::text_file::printable;
use crate::settings::{Primary, Settings};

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

pub struct Remote {
    peer: Peer,
    runtime: Runtime,
    db: u32,
}

/// The settings with which a job connects and logs in.
pub fn link_settings(job: &Job) -> Settings {
    let mut settings = job.settings.clone();
    settings.tls_replication = job.has("--tls");
    settings.masteruser = job.value_of("--user").unwrap_or_default().to_string_lossy().into_owned();
    settings.masterauth = env::var("REDISCLI_AUTH").unwrap_or_default();
    settings
}

/// Reads `HOST:PORT`, where an IPv6 address may be in brackets.
pub fn parse_address(text: &OsStr) -> Result<Primary> {
    let read = |text: &str| {
        let (host, port) = text.trim().rsplit_once(':')?;
        Primary::parse(host.trim_matches(['[', ']']).as_bytes(), port.as_bytes()).ok()?
    };
    text.to_str().and_then(read).with_context(|| format!("{text:?} is not of the form HOST:PORT"))
}

impl Remote {
    /// Connects to the job's operand.
    pub fn connect(job: &Job) -> Result<Self> {
        Self::at(&link_settings(job), &parse_address(job.operand.as_os_str())?)
    }

    /// Connects, and logs in if there is a password or a user.
    pub fn at(settings: &Settings, address: &Primary) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let mut peer = runtime.block_on(Peer::of_server(settings, address))?;
        peer.patience = PATIENCE;
        if settings.masterauth.is_empty() && !settings.masteruser.is_empty() {
            runtime.block_on(peer.log_in(&["AUTH", &settings.masteruser, ""]))?;
        }
        Ok(Self { peer, runtime, db: 0 })
    }

    pub fn with_peer<T>(&mut self, work: impl AsyncFnOnce(&mut Peer) -> T) -> T {
        self.runtime.block_on(work(&mut self.peer))
    }

    pub fn call(&mut self, words: &[impl AsRef<[u8]>]) -> Result<Reply> {
        self.runtime.block_on(self.peer.call(words))
    }

    pub fn pipeline<'w>(
        &mut self,
        requests: impl IntoIterator<Item = Vec<&'w [u8]>>,
    ) -> Result<Vec<Reply>> {
        self.runtime.block_on(self.peer.pipeline(&Vec::from_iter(requests)))
    }

    pub fn info(&mut self) -> Result<Info> {
        let reply = self.call(&["INFO", "all"])?;
        let is_refused = matches!(&reply, Reply::Error(error) if error.starts_with("NOAUTH"));
        ensure!(!is_refused, "the server needs a password: put it in $REDISCLI_AUTH");
        Info::read(&reply)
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
