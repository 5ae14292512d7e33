//! Cluster mode: one node alone, and several on a real etcd.

mod alone;
mod clients;
mod failover;
mod faults;
mod history;
mod moving;
mod moving_in;
mod network;
mod operating;

use anyhow::{Context, Result};
use thermocline_tests::cluster::Cluster;
use thermocline_tests::cluster::router::Router;
use thermocline_tests::peers::{self, skip_unless};
use thermocline_tests::process::wait_for;
use thermocline_tests::server::Settings;
use thermocline_tests::{Client, Reply};

/// For tests without faults: no pause of a busy machine is taken for one.
const PATIENT: Settings = &[("cluster-node-timeout", "30000"), ("appendfsync", "no")];

/// Keys of the slots 5061 and 12182, which are the first and the second of two shards'.
const LOW: &str = "bar";
const HIGH: &str = "foo";

fn lacks_etcd() -> Result<bool> {
    skip_unless(peers::etcd())
}

fn digest(client: &mut Client) -> Result<Reply> {
    client.run("DEBUG DIGEST")
}

#[track_caller]
fn expect_routed(router: &mut Router, line: &str, reply: &str) -> Result<()> {
    assert_eq!(router.run(line)?.to_string(), reply, "{line}");
    Ok(())
}

fn wait_for_equal_data(cluster: &Cluster, a: usize, b: usize) -> Result<()> {
    let digest_of = |node: usize| digest(&mut cluster.nodes[node].client()?);
    wait_for("two nodes to hold the same", || Ok((digest_of(a)? == digest_of(b)?).then_some(())))
        .with_context(|| cluster.log_tails())
}

/// What the tool prints as it fails.
#[track_caller]
fn expect_refusal(cluster: &Cluster, words: &str, reason: &str) -> Result<()> {
    let printed =
        thermocline_tests::cluster::output_of(cluster.tool(words)?).expect_err(words).to_string();
    assert!(printed.contains(reason), "{words}: {printed}");
    Ok(())
}
