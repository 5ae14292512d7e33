//! The tool's connections to the nodes, and its waits for them.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};

use crate::app::tools::Job;
use crate::app::tools::remote::{Remote, link_settings};
use crate::cluster::changes::Change;
use crate::cluster::report::Report;
use crate::replication::peer::Reply;
use crate::settings::{Primary, Settings};
use crate::state::cluster::Standing;
use crate::state::cluster::map::{Address, Id, Map};

const POLL: Duration = Duration::from_millis(20);
const PROGRESS_PERIOD: Duration = Duration::from_secs(2);

/// How long a node may take to start and reach etcd.
const START_PATIENCE: Duration = Duration::from_secs(3);

/// A wait fails once it has met nothing but errors for this long, which is longer than a failover.
const FAILURE_PATIENCE: Duration = Duration::from_secs(30);

/// An answer that waiting would not change.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Refusal(String);

pub(super) struct Nodes {
    settings: Settings,
    connections: HashMap<(String, u16), Remote>,
}

pub(super) fn name(node: &Primary) -> String {
    format!("{}:{}", node.host, node.port)
}

impl Nodes {
    pub fn new(job: &Job) -> Self {
        Self { settings: link_settings(job), connections: HashMap::new() }
    }

    pub fn endpoint(&self, address: &Address) -> Primary {
        address.endpoint(self.settings.links_use_tls())
    }

    /// Sends a command. An error in reply is an `Err`.
    pub fn call(&mut self, node: &Primary, words: &[&str]) -> Result<Reply> {
        let key = (node.host.clone(), node.port);
        let mut remote = match self.connections.remove(&key) {
            Some(remote) => remote,
            None => Remote::at(&self.settings, node)?,
        };
        let reply = remote.call(words).with_context(|| name(node))?;
        self.connections.insert(key, remote);
        let Reply::Error(error) = reply else { return Ok(reply) };
        let (node, error) = (name(node), error.trim_start_matches("ERR ").replace("\\'", "'"));
        Err(match error.split(' ').next() {
            Some("LOADING" | "BUSY") => anyhow!("{node}: {error}"),
            Some("NOAUTH") => {
                Refusal(format!("{node} needs a password: put it in $REDISCLI_AUTH")).into()
            }
            _ if error.contains("cluster support disabled") => {
                Refusal(format!("{node} was started without --cluster-enabled yes")).into()
            }
            _ => Refusal(format!("{node}: {error}")).into(),
        })
    }

    pub fn report(&mut self, node: &Primary) -> Result<Report> {
        Ok(serde_json::from_slice(self.call(node, &["CLUSTER", "REPORT"])?.text()?)?)
    }

    /// The report of a node that is in touch with etcd. One that has just started gets a moment for that.
    pub fn sound_report(&mut self, node: &Primary) -> Result<Report> {
        let started = Instant::now();
        loop {
            let outcome = self.report(node).and_then(|report| match &report.trouble {
                Some(trouble) => bail!("{}: {trouble}", name(node)),
                None if report.standing == Standing::Unknown => bail!("{} is starting", name(node)),
                None => Ok(report),
            });
            let is_final = outcome.as_ref().err().is_none_or(|error| error.is::<Refusal>());
            if is_final || started.elapsed() > START_PATIENCE {
                return outcome;
            }
            std::thread::sleep(POLL);
        }
    }

    /// The map of the cluster that `node` is in, or has been.
    pub fn map(&mut self, node: &Primary) -> Result<Map> {
        let Report { node: id, cluster, map, .. } = self.sound_report(node)?;
        let is_in_cluster = cluster.is_some() || map.shard_of(id).is_some();
        ensure!(is_in_cluster, "{} is in no cluster: see 'create' and 'add-node'", name(node));
        Ok(map)
    }

    /// Makes a change by way of `node`, whose next report shows it.
    pub fn change(&mut self, node: &Primary, change: &Change) -> Result<()> {
        self.call(node, &["CLUSTER", "CHANGE", &serde_json::to_string(change)?]).map(drop)
    }

    /// Waits until `step` has nothing more to say about what is awaited, and prints what it says meanwhile.
    /// Its inner error ends the wait at once.
    pub fn wait(
        &mut self,
        mut step: impl FnMut(&mut Self) -> Result<Result<Option<String>>>,
    ) -> Result<()> {
        let (mut printed_at, mut answered_at) = (Instant::now(), Instant::now());
        loop {
            let state = match step(self) {
                Ok(state) => {
                    answered_at = Instant::now();
                    let Some(state) = state? else { return Ok(()) };
                    state
                }
                Err(error) if answered_at.elapsed() > FAILURE_PATIENCE => return Err(error),
                Err(error) => format!("{error:#}"),
            };
            if printed_at.elapsed() >= PROGRESS_PERIOD {
                println!("  {state}");
                printed_at = Instant::now();
            }
            std::thread::sleep(POLL);
        }
    }

    /// Waits until every running node goes by the map that `node` has now, so that no client finds an older one.
    pub fn wait_for_agreement(&mut self, node: &Primary) -> Result<()> {
        let map = self.map(node)?;
        for (_, id, address) in map.nodes() {
            let member = self.endpoint(address);
            self.wait(|nodes| {
                if !nodes.map(node)?.is_present(id) {
                    return Ok(Ok(None));
                }
                let report = nodes.sound_report(&member)?;
                let lags = report.adopted_revision < map.revision;
                Ok(Ok(lags.then(|| format!("waiting for {address} to learn the new map"))))
            })?;
        }
        Ok(())
    }

    /// The member that an id or an address names. One that the map knows by another address is asked.
    pub fn identify(&mut self, map: &Map, text: &str) -> Result<Id> {
        let is_meant = |address: &Address| text == name(&self.endpoint(address));
        let listed = map.nodes().find(|(.., address)| is_meant(address)).map(|(_, id, _)| id);
        match listed.or(Id::parse(text.as_bytes())) {
            Some(id) => Ok(id),
            None => {
                let node = crate::app::tools::remote::parse_address(text.as_ref())?;
                let report = self.report(&node);
                Ok(report
                    .map_err(|error| anyhow!("the cluster has no node {text}: {error:#}"))?
                    .node)
            }
        }
    }
}
