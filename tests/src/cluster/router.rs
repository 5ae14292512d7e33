//! A cluster client that follows redirections.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use crate::client::split;
use crate::process::PATIENCE;
use crate::{Client, Reply};

/// As few as the strictest of the common clients allows.
const REDIRECTIONS_MAX: usize = 3;

pub struct Router {
    /// The node that the next request goes to first.
    pub port: u16,
    pub timeout: Duration,
    /// The real port behind each announced one that is a proxy's.
    pub behind_proxy: HashMap<u16, u16>,
    connections: HashMap<u16, Client>,
}

/// The port that a reply redirects to, if it does.
pub fn redirection(reply: &Reply) -> Option<u16> {
    let Reply::Error(text) = reply else { return None };
    str::from_utf8(text).ok()?.strip_prefix("MOVED ")?.rsplit_once(':')?.1.parse().ok()
}

impl Router {
    pub fn new(port: u16) -> Self {
        Self { port, timeout: *PATIENCE, behind_proxy: HashMap::new(), connections: HashMap::new() }
    }

    /// After an `Err`, the request may or may not have run.
    pub fn call(&mut self, args: &[impl AsRef<[u8]>]) -> Result<Reply> {
        for _ in 0..=REDIRECTIONS_MAX {
            let client = match self.connections.entry(self.port) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(Client::connect(self.port)?),
            };
            let reply = client.set_timeout(self.timeout).and_then(|()| client.call(args));
            let reply = reply.inspect_err(|_| drop(self.connections.remove(&self.port)))?;
            let Some(port) = redirection(&reply) else { return Ok(reply) };
            self.port = self.behind_proxy.get(&port).copied().unwrap_or(port);
        }
        bail!("too many redirections")
    }

    pub fn run(&mut self, line: &str) -> Result<Reply> {
        self.call(&split(line)?).with_context(|| line.to_owned())
    }
}
