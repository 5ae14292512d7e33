//! Setting a cluster up, what its clients see, and the commands that must be refused.

use std::process::Command;

use anyhow::Result;
use thermocline_tests::cluster::etcd::{self, Etcd};
use thermocline_tests::cluster::{Cluster, address, output_of};
use thermocline_tests::identity::Identity;
use thermocline_tests::peers::{redis_tool, skip_without};
use thermocline_tests::process::{Port, wait_for};
use thermocline_tests::{Program, Server};

use super::{HIGH, LOW, PATIENT, expect_refusal, expect_routed, lacks_etcd};
use crate::support::expect;

#[test]
fn clients_and_redis_tools_see_a_redis_cluster() -> Result<()> {
    if lacks_etcd()? || skip_without(Program::Redis)? {
        return Ok(());
    }
    let cluster = Cluster::create(2, 1, PATIENT)?;
    let [low, high, replica, _] = [0, 1, 2, 3].map(|node| cluster.nodes[node].client());
    let (mut low, mut high, mut replica) = (low?, high?, replica?);
    let [to_low, to_high] = [(5061, 0), (12182, 1)]
        .map(|(slot, node)| format!("-MOVED {slot} {}", address(&cluster.nodes[node])));
    assert_eq!(low.run("CLUSTER SLOTS")?, replica.run("CLUSTER SLOTS")?);
    assert_eq!(low.run("CLUSTER SLOTS")?.items()?[1].items()?.len(), 4);
    assert_eq!(high.run("CLUSTER SHARDS")?.items()?.len(), 2);
    let own = low.run("CLUSTER MYID")?.text()?.to_owned();
    assert!(
        high.run(&format!("CLUSTER REPLICAS {own}"))?
            .to_string()
            .contains(&address(&cluster.nodes[2]))
    );

    low.run_ok("SET bar 1")?;
    expect(&mut low, "GET foo", &to_high)?;
    expect(&mut low, "SPUBLISH foo hello", &to_high)?;
    let non_local = low.run(r#"EVAL "return redis.call('GET', 'foo')" 0"#)?.to_string();
    assert!(
        non_local.starts_with("-ERR Script attempted to access a non local key"),
        "{non_local}"
    );
    low.run_ok("MULTI")?;
    expect(&mut low, "GET foo", &to_high)?;
    expect(&mut low, "EXEC", "-EXECABORT Transaction discarded because of previous errors.")?;
    expect(&mut replica, "GET bar", &to_low)?;
    replica.run_ok("READONLY")?;
    // The reply to SET has waited for the replica.
    expect(&mut replica, "GET bar", r#""1""#)?;
    expect(&mut replica, r#"EVAL "return redis.call('GET', KEYS[1])" 1 bar"#, r#""1""#)?;
    expect(&mut replica, "SET bar 2", &to_low)?;
    expect(&mut replica, "FLUSHALL", "-READONLY You can't write against a read only replica.")?;

    // A message reaches each node once, wherever it was published. A shard's stays in its shard.
    let mut subscribers = cluster.nodes.iter().map(Server::client).collect::<Result<Vec<_>>>()?;
    for (node, subscriber) in subscribers.iter_mut().enumerate() {
        subscriber.run("SUBSCRIBE news")?;
        subscriber.run(&format!("SSUBSCRIBE {}", [LOW, HIGH][node % 2]))?;
    }
    for (publisher, text) in [(&mut low, "first"), (&mut replica, "second")] {
        expect(publisher, &format!("SPUBLISH bar {text}"), "1")?;
        expect(publisher, &format!("PUBLISH news {text}"), "1")?;
        for (node, subscriber) in subscribers.iter_mut().enumerate() {
            if node % 2 == 0 {
                assert_eq!(
                    subscriber.read()?.to_string(),
                    format!(r#"["smessage", "bar", "{text}"]"#)
                );
            }
            assert_eq!(subscriber.read()?.to_string(), format!(r#"["message", "news", "{text}"]"#));
        }
    }

    let (first, port) = (address(&cluster.nodes[0]), cluster.nodes[0].port());
    for (program, words, printed) in [
        ("redis-cli", format!("-c -p {port} INCRBY foo 77"), "77"),
        ("redis-cli", format!("--cluster check {first}"), "All 16384 slots covered"),
        ("redis-cli", format!("--cluster info {first}"), "2 keys in 2 masters"),
        ("redis-cli", format!("--cluster call {first} DBSIZE"), &format!("{first}: 1")),
        (
            "redis-benchmark",
            format!("--cluster -p {port} -t set,get -n 200 -c 4 --csv"),
            r#""GET","#,
        ),
    ] {
        let mut command = Command::new(redis_tool(program)?);
        command.args(words.split(' '));
        let output = output_of(command)?;
        assert!(output.contains(printed) && !output.contains("ERR"), "{words}: {output}");
    }
    let status = cluster.run("status #3")?;
    assert_eq!(
        [status.matches(" primary ").count(), status.matches("replica, in sync").count()],
        [2, 2],
        "{status}"
    );
    Ok(())
}

#[test]
fn a_wrong_command_is_refused_and_changes_nothing() -> Result<()> {
    if lacks_etcd()? {
        return Ok(());
    }
    let mut cluster = Cluster::on(Etcd::start(1, etcd::QUICK)?, PATIENT);
    let nowhere = Port::reserve()?;
    cluster.start_node(&[])?;
    cluster.start_node(&[("cluster-enabled", "no"), ("cluster-etcd", "")])?;
    cluster.start_node(&[("cluster-etcd", "")])?;
    cluster.start_node(&[("cluster-name", "other")])?;
    cluster.start_node(&[("cluster-etcd", &format!("127.0.0.1:{}", nowhere.number))])?;
    expect(&mut cluster.nodes[0].client()?, "GET a", "-CLUSTERDOWN Hash slot not served")?;
    expect_refusal(&cluster, "create #0 #1", "without --cluster-enabled yes")?;
    expect_refusal(&cluster, "create #0 #2", "without cluster-etcd")?;
    expect_refusal(&cluster, "create #0 #3", "has the cluster-name 'other'")?;
    expect_refusal(
        &cluster,
        "create #0 #4",
        &format!("etcd at http://127.0.0.1:{}", nowhere.number),
    )?;
    expect_refusal(&cluster, "create #0 #0", "given twice")?;
    expect_refusal(&cluster, "create #0 --replicas 1", "at least 2 nodes")?;
    expect_refusal(&cluster, "rebalance #0", "is in no cluster")?;

    cluster.nodes[1].client()?.run_ok("SET mine 1")?;
    cluster.nodes[1].set("cluster-enabled", "yes");
    cluster.nodes[1].set("cluster-etcd", &cluster.etcd.urls());
    cluster.nodes[1].restart()?;
    expect_refusal(&cluster, "create #0 #1", "holds 1 keys")?;
    assert_eq!(cluster.info(0, "state")?, "fail");
    // Two clusters share one etcd, and creating one again changes nothing.
    ["create #0", "create #3", "create #0"]
        .into_iter()
        .try_for_each(|it| cluster.run(it).map(drop))?;
    expect_refusal(&cluster, "create #1", "already has a cluster called 'default'")?;
    expect_refusal(&cluster, "add-node #1 #0", "holds 1 keys")?;
    expect_refusal(&cluster, "add-node #3 #0", "has the cluster-name 'other'")?;
    expect_refusal(&cluster, "del-node #0", "the cluster's last node")?;
    expect_refusal(&cluster, "failover #0", "no synced replica")?;
    assert_eq!([cluster.info(0, "known_nodes")?, cluster.info(3, "known_nodes")?], ["1", "1"]);
    expect(&mut cluster.nodes[1].client()?, "GET mine", r#""1""#)?;

    // A member's data is not served outside its cluster, nor deleted for another's.
    cluster.nodes[0].client()?.run_ok("SET kept 1")?;
    cluster.nodes[0].set("cluster-etcd", "");
    assert!(
        cluster.nodes[0].restart().is_err()
            && cluster.nodes[0].log()?.contains("the data is a cluster's")
    );
    cluster.nodes[0].set("cluster-etcd", &cluster.etcd.urls());
    cluster.nodes[0].set("cluster-name", "other");
    cluster.nodes[0].start_again()?;
    expect_refusal(&cluster, "add-node #0 #3", "etcd has another cluster of that name")?;
    expect(&mut cluster.nodes[0].client()?, "GET kept", "-CLUSTERDOWN The cluster is down")?;
    expect(&mut cluster.nodes[0].client()?, "FLUSHALL", "-CLUSTERDOWN The cluster is down")?;
    cluster.nodes[0].set("cluster-name", "default");
    cluster.nodes[0].restart()?;
    cluster.wait_for_info(0, "state", "ok")?;
    expect_routed(&mut cluster.router(0), "GET kept", r#""1""#)
}

#[test]
fn etcd_and_the_links_between_nodes_take_tls_and_passwords() -> Result<()> {
    if lacks_etcd()? {
        return Ok(());
    }
    let (identity, secure) = (Identity::new()?, Port::reserve()?);
    let [authority, certificate, key] =
        ["ca.crt", "leaf.crt", "leaf.key"].map(|it| identity.path(it));
    let urls =
        format!("--listen-client-urls=http://127.0.0.1:$PORT,https://127.0.0.1:{}", secure.number);
    let options = [
        urls,
        format!("--cert-file={certificate}"),
        format!("--key-file={key}"),
        "--bcrypt-cost=4".into(),
    ];
    let etcd = Etcd::start(1, &options.each_ref().map(String::as_str))?;
    for (path, body) in [
        ("user/add", r#"{"name": "root", "password": "etcd-secret"}"#),
        ("role/add", r#"{"name": "root"}"#),
        ("user/grant", r#"{"user": "root", "role": "root"}"#),
        ("enable", "{}"),
    ] {
        assert!(
            etcd.members[0].request(&format!("POST /v3/auth/{path}"), body)?.contains("200 OK"),
            "{path}"
        );
    }
    let url = format!("https://localhost:{}", secure.number);
    let files = [
        ("tls-ca-cert-file", &*authority),
        ("tls-cert-file", &certificate),
        ("tls-key-file", &key),
    ];
    let login = [
        ("cluster-etcd-user", "root"),
        ("cluster-etcd-password", "etcd-secret"),
        ("requirepass", "node-secret"),
    ];
    let own =
        [("cluster-etcd", &*url), ("cluster-etcd-ca-file", &authority), ("tls-cluster", "yes")];
    let mut cluster = Cluster::on(etcd, &[PATIENT, &files, &login, &own].concat());
    let ports = [Port::reserve()?, Port::reserve()?, Port::reserve()?];
    for port in &ports {
        cluster.start_node(&[("tls-port", &port.number.to_string())])?;
    }
    cluster.start_node(&[("cluster-etcd-password", "wrong")])?;
    let [first, second, third] = ports.each_ref().map(|port| format!("127.0.0.1:{}", port.number));
    let run = |words: String, is_tls: bool| {
        let mut command = cluster.tool(&words)?;
        command.env("REDISCLI_AUTH", "node-secret").args(is_tls.then_some("--tls"));
        command.args(files.iter().flat_map(|(name, path)| [format!("--{name}"), path.to_string()]));
        output_of(command)
    };
    expect_refusal(&cluster, "status #0", "needs a password")?;
    assert!(
        run("create #3".into(), false).unwrap_err().to_string().contains("authentication failed")
    );
    run(format!("create {first} {second} --replicas 1"), true)?;
    let mut client = cluster.nodes[0].client()?;
    ["AUTH node-secret", "SET foo 1"].into_iter().try_for_each(|line| client.run_ok(line))?;
    run(format!("add-node {third} {first}"), true)?;
    run(format!("rebalance {first}"), true)?;
    // A client is sent to the port of its own kind.
    expect(&mut client, "GET foo", &format!("-MOVED 12182 {}", address(&cluster.nodes[2])))?;
    assert!(run(format!("status {second}"), true)?.contains(" 1 keys"));
    wait_for("the wrong password to be logged", || {
        Ok(cluster.nodes[3].log()?.contains("authentication").then_some(()))
    })?;
    assert!(!cluster.log_tails().contains("secret"));
    Ok(())
}
