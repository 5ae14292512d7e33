//! A cluster of real processes, for tests and the benchmark.

pub mod etcd;
pub mod router;

use std::process::Command;

use anyhow::{Context, Result, ensure};

use self::etcd::Etcd;
use self::router::{Router, redirection};
use crate::process::wait_for;
use crate::server::Settings;
use crate::{Client, Program, Server, peers};

pub struct Cluster {
    pub nodes: Vec<Server>,
    pub etcd: Etcd,
    /// What each node is started with.
    settings: Vec<(String, String)>,
}

pub fn address(server: &Server) -> String {
    format!("127.0.0.1:{}", server.port())
}

/// `thermocline cluster`, with these words after it.
pub fn tool(words: &str) -> Result<Command> {
    let mut command = Command::new(peers::binary(Program::Thermocline)?);
    command.arg("cluster").args(words.split_whitespace());
    Ok(command)
}

/// Runs a command, and returns what it has printed. That is an error unless it succeeds.
pub fn output_of(mut command: Command) -> Result<String> {
    let output = command.output()?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    ensure!(output.status.success(), "{text}");
    Ok(text)
}

impl Cluster {
    /// Has no nodes yet.
    pub fn on(etcd: Etcd, settings: Settings) -> Self {
        let base = [("cluster-enabled", "yes"), ("cluster-etcd", &etcd.urls())];
        let settings =
            base.iter().chain(settings).map(|(name, it)| (name.to_string(), it.to_string()));
        Self { nodes: Vec::new(), settings: settings.collect(), etcd }
    }

    /// A cluster with one member of etcd. Its first nodes are the primaries.
    pub fn create(shards: usize, replicas: usize, settings: Settings) -> Result<Self> {
        let mut cluster = Self::on(Etcd::start(1, etcd::QUICK)?, settings);
        let count = shards * (1 + replicas);
        (0..count).try_for_each(|_| cluster.start_node(&[]).map(drop))?;
        let all = String::from_iter((0..count).map(|index| format!("#{index} ")));
        cluster.run(&format!("create {all} --replicas {replicas}"))?;
        Ok(cluster)
    }

    /// Starts a node that has not joined, and returns its index.
    pub fn start_node(&mut self, more: Settings) -> Result<usize> {
        let settings = self.settings.iter().map(|(name, value)| (&**name, &**value));
        let settings = Vec::from_iter(settings.chain(more.iter().copied()));
        self.nodes.push(Server::start(Program::Thermocline, &settings)?);
        Ok(self.nodes.len() - 1)
    }

    /// `thermocline cluster`, where a word such as `#0` stands for that node's address.
    pub fn tool(&self, words: &str) -> Result<Command> {
        let node = |word: &str| self.nodes.get(word.strip_prefix('#')?.parse::<usize>().ok()?);
        let words = words.split_whitespace().map(|word| node(word).map_or(word.into(), address));
        tool(&Vec::from_iter(words).join(" "))
    }

    pub fn run(&self, words: &str) -> Result<String> {
        output_of(self.tool(words)?).with_context(|| format!("{words}\n{}", self.log_tails()))
    }

    pub fn router(&self, node: usize) -> Router {
        Router::new(self.nodes[node].port())
    }

    /// The node that serves `key`, as node `asked` sees it.
    pub fn owner(&self, asked: usize, key: &str) -> Result<usize> {
        let reply = self.nodes[asked].client()?.call(&["EXISTS", key])?;
        let port = redirection(&reply).unwrap_or(self.nodes[asked].port());
        self.nodes.iter().position(|node| node.port() == port).context("an unknown node")
    }

    /// A field of a node's `CLUSTER INFO`, without its prefix.
    pub fn info(&self, node: usize, field: &str) -> Result<String> {
        let (info, prefix) =
            (self.nodes[node].client()?.run("CLUSTER INFO")?, format!("cluster_{field}:"));
        let value = info.text()?.lines().find_map(|line| line.strip_prefix(&prefix));
        Ok(value.with_context(|| format!("no {field} in {info}"))?.to_owned())
    }

    pub fn wait_for_info(&self, node: usize, field: &str, value: &str) -> Result<()> {
        let what = format!("{field} of node {node} to be {value}");
        wait_for(&what, || Ok((self.info(node, field)? == value).then_some(())))
            .with_context(|| self.log_tails())
    }

    pub fn log_tails(&self) -> String {
        let tails = self.nodes.iter().enumerate();
        tails.map(|(index, node)| format!("Node {index}: {}\n", node.log_tail())).collect()
    }
}

/// Starts a Redis Cluster of as many primaries, with evenly divided slots.
pub fn start_redis_cluster(count: usize, settings: Settings) -> Result<Vec<Server>> {
    let (mut nodes, mut clients, mut buses) = (Vec::new(), Vec::new(), Vec::new());
    for index in 0..count {
        let bus = crate::process::Port::reserve()?;
        let own = [("cluster-enabled", "yes"), ("cluster-port", &bus.number.to_string())];
        let node = Server::start(Program::Redis, &[&own, settings].concat())?;
        let mut client = node.client()?;
        if let Some((_, password)) = settings.iter().find(|(name, _)| *name == "requirepass") {
            client.call(&["AUTH", password])?;
        }
        let [first, end] = [index, index + 1].map(|it| it * 16384 / count);
        client.run_ok(&format!("CLUSTER ADDSLOTSRANGE {first} {}", end - 1))?;
        nodes.push(node);
        clients.push(client);
        buses.push(bus);
    }
    join_redis_cluster(&mut clients, nodes[0].port(), buses[0].number)?;
    Ok(nodes)
}

/// Has nodes of Redis that have their slots meet the one with these ports, and waits for their cluster.
pub fn join_redis_cluster(nodes: &mut [Client], port: u16, bus: u16) -> Result<()> {
    for (index, node) in nodes.iter_mut().enumerate() {
        node.run_ok(&format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1))?;
        node.run_ok(&format!("CLUSTER MEET 127.0.0.1 {port} {bus}"))?;
    }
    let marks = ["cluster_state:ok".to_owned(), format!("cluster_known_nodes:{}", nodes.len())];
    nodes.iter_mut().try_for_each(|node| {
        wait_for("Redis Cluster to form", || {
            let info = node.run("CLUSTER INFO")?;
            let info = info.text()?;
            Ok(marks.iter().all(|mark| info.contains(mark)).then_some(()))
        })
    })
}
