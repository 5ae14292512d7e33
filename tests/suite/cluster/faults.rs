//! Kills, freezes and partitions of nodes and of etcd's leader, under clients and while slots move.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use fastrand::Rng;
use rustix::process::Signal;
use thermocline_tests::cluster::Cluster;
use thermocline_tests::cluster::etcd::{self, Etcd};
use thermocline_tests::cluster::router::Router;
use thermocline_tests::process::wait_for;
use thermocline_tests::server::Settings;
use thermocline_tests::{Client, Reply};

use super::history::{LISTS, Recorder, list_name, verify};
use super::network::{End, Network};
use super::{digest, lacks_etcd};
use crate::support::{knob, seed};

const CLIENTS: usize = 8;

/// Keys that no client uses. They make a move take long enough for a fault to hit it.
const BALLAST_KEYS: usize = 2000;

#[derive(Clone, Copy, Debug)]
enum Fault {
    Isolate,
    Kill,
    Freeze,
    CutFromNodes,
    KillEtcdLeader,
    CutFromEtcd,
    FreezeEtcdLeader,
    Switchover,
}

const FAULTS: [Fault; 8] = {
    use Fault::*;
    [Isolate, Kill, Freeze, CutFromNodes, KillEtcdLeader, CutFromEtcd, FreezeEtcdLeader, Switchover]
};

struct Rig {
    cluster: Cluster,
    network: Network,
    behind_proxy: HashMap<u16, u16>,
}

impl Rig {
    /// Two shards, of two nodes and of three.
    fn start(settings: Settings) -> Result<Self> {
        let (etcd, mut network) = (Etcd::start(3, etcd::QUICK)?, Network::default());
        let mut etcd_ports = Vec::new();
        for member in &etcd.members {
            let listener = network.listen()?;
            etcd_ports.push(listener.local_addr()?.port());
            network.proxy(listener, End::Etcd, member.port.number);
        }
        let urls = etcd::urls(etcd_ports.into_iter());
        let own = [
            ("cluster-etcd", &*urls),
            ("cluster-node-timeout", "1000"),
            ("max-dirty-size", "64kb"),
        ];
        let (mut cluster, mut behind_proxy) =
            (Cluster::on(etcd, &[&own, settings].concat()), HashMap::new());
        for _ in 0..5 {
            let listener = network.listen()?;
            let announced = listener.local_addr()?.port();
            let node = cluster.start_node(&[("cluster-announce-port", &announced.to_string())])?;
            // The links that it has opened so far cannot be told from a client's, so they must end.
            cluster.nodes[node].kill()?;
            network.proxy(listener, End::Node(node), cluster.nodes[node].port());
            behind_proxy.insert(announced, cluster.nodes[node].port());
        }
        let mut rig = Self { cluster, network, behind_proxy };
        rig.heal()?;
        rig.cluster.run("create #0 #1 #2 #3 #4 --replicas 1")?;
        let mut router = rig.router();
        for group in 0..BALLAST_KEYS / 100 {
            let pairs = (0..100).flat_map(|it| [format!("{{{group}}}{it}"), "x".repeat(100)]);
            let reply =
                router.call(&Vec::from_iter(["MSET".to_owned()].into_iter().chain(pairs)))?;
            ensure!(reply == Reply::ok(), "{reply}");
        }
        Ok(rig)
    }

    fn ports(&self) -> Vec<u16> {
        self.cluster.nodes.iter().map(|node| node.port()).collect()
    }

    fn router(&self) -> Router {
        let mut router = self.cluster.router(0);
        router.behind_proxy.clone_from(&self.behind_proxy);
        router
    }

    fn primaries(&self) -> Result<Vec<usize>> {
        let mut primaries = Vec::new();
        for (index, node) in self.cluster.nodes.iter().enumerate() {
            primaries
                .extend((node.client()?.info("replication", "role")? == "master").then_some(index));
        }
        Ok(primaries)
    }

    /// Returns the member of etcd that is to be started again, if it kills one.
    fn inflict(&mut self, fault: Fault, node: usize, leader: usize) -> Result<Option<usize>> {
        let (server, member) =
            (&mut self.cluster.nodes[node], &mut self.cluster.etcd.members[leader]);
        let cut_from_nodes =
            || (0..5).for_each(|other| self.network.cut(End::Node(node), End::Node(other)));
        match fault {
            Fault::Kill if server.is_running()? => server.kill()?,
            Fault::Kill => {}
            Fault::Freeze => server.pause()?,
            Fault::CutFromNodes => cut_from_nodes(),
            Fault::CutFromEtcd => self.network.cut(End::Node(node), End::Etcd),
            Fault::Isolate => {
                cut_from_nodes();
                self.network.cut(End::Node(node), End::Etcd);
            }
            Fault::KillEtcdLeader => return member.kill().map(|()| Some(leader)),
            Fault::FreezeEtcdLeader => member.signal(Signal::STOP)?,
            Fault::Switchover => self
                .ports()
                .into_iter()
                .take(node + 1)
                .for_each(|port| send_and_leave(port, "CLUSTER FAILOVER")),
        }
        Ok(None)
    }

    fn heal(&mut self) -> Result<()> {
        self.network.heal();
        self.cluster.etcd.members.iter_mut().try_for_each(|it| it.signal(Signal::CONT))?;
        for (index, node) in self.cluster.nodes.iter_mut().enumerate() {
            if node.is_running()? {
                node.resume()?;
            } else {
                node.spawn_again()?;
                self.network.note_process(index, node.pid());
            }
        }
        Ok(())
    }

    /// Waits until both shards have all their replicas in sync, and every node knows it.
    fn wait_until_whole(&self) -> Result<()> {
        let is_whole = || {
            let mut synced = 0;
            for node in 0..5 {
                synced += self.cluster.info(node, "synced_replicas")?.parse::<usize>()?;
            }
            anyhow::Ok(synced == 2 + 3 * 2 && self.primaries()?.len() == 2)
        };
        wait_for("the cluster to heal", || Ok(is_whole().is_ok_and(|it| it).then_some(())))
    }

    /// Every key has exactly one owner, whose replicas equal it. Returns the lists.
    fn read_final_state(&self) -> Result<Vec<Vec<u64>>> {
        (0..5).try_for_each(|node| {
            self.cluster.wait_for_info(node, "slot_migration_active_tasks", "0")
        })?;
        self.wait_until_whole()?;
        wait_for("each shard's nodes to hold the same", || {
            let mut shards = BTreeMap::<_, Vec<_>>::new();
            for node in &self.cluster.nodes {
                let client = &mut node.client()?;
                let state = (digest(client)?, client.run("DBSIZE")?.integer()?);
                shards.entry(client.run("CLUSTER MYSHARDID")?).or_default().push(state);
            }
            let keys: i64 = shards.values().map(|states| states[0].1).sum();
            let agree = shards.values().all(|states| states.iter().all(|it| *it == states[0]));
            Ok((agree && keys == (BALLAST_KEYS + LISTS) as i64).then_some(()))
        })?;
        let mut router = self.router();
        let read = |list| {
            let reply = router.call(&["LRANGE", &list_name(list), "0", "-1"])?;
            reply.items()?.iter().map(|item| Ok(item.text()?.parse()?)).collect()
        };
        (0..LISTS).map(read).collect()
    }
}

fn send_and_leave(port: u16, line: &str) {
    let _ = Client::connect(port).and_then(|mut client| {
        client.set_timeout(Duration::from_millis(100))?;
        client.run(line)
    });
}

/// Keeps asking random nodes to import ranges of slots. Those that cannot just refuse.
fn keep_moving(recorder: &Recorder, ports: &[u16], mut rng: Rng) {
    while !recorder.is_over.load(SeqCst) {
        let first = 2048 * rng.u16(..8);
        let line = format!("CLUSTER MIGRATION IMPORT {first} {}", first + 2047);
        send_and_leave(ports[rng.usize(..ports.len())], &line);
        thread::sleep(Duration::from_millis(150));
    }
}

/// Runs clients beside `disturb`, and returns the verdict on their history.
fn record(
    rig: &mut Rig,
    rng: &mut Rng,
    disturb: impl FnOnce(&mut Rig, &Recorder, &mut Rng) -> Result<()>,
) -> Result<Result<()>> {
    let (recorder, ports) = (&Recorder::default(), &rig.ports());
    let events = thread::scope(|threads| {
        let mover = rng.fork();
        threads.spawn(|| keep_moving(recorder, ports, mover));
        let clients = Vec::from_iter((0..CLIENTS).map(|_| {
            let (router, rng) = (rig.router(), rng.fork());
            threads.spawn(move || recorder.work(router, ports, rng))
        }));
        let outcome = make_progress(recorder, 100).and_then(|()| disturb(rig, recorder, rng));
        recorder.is_over.store(true, SeqCst);
        let events =
            clients.into_iter().map(|it| it.join().map_err(|_| anyhow!("a client panicked")));
        outcome.and(events.collect::<Result<Vec<_>>>())
    })?;
    let (events, lists) = (Vec::from_iter(events.into_iter().flatten()), rig.read_final_state()?);
    println!(
        "{} requests, {} acknowledged writes",
        events.len(),
        recorder.acknowledged.load(SeqCst)
    );
    Ok(verify(&events, &lists))
}

fn make_progress(recorder: &Recorder, writes: u64) -> Result<()> {
    let goal = recorder.acknowledged.load(SeqCst) + writes;
    wait_for("writes to be acknowledged", || {
        Ok((recorder.acknowledged.load(SeqCst) >= goal).then_some(()))
    })
}

fn count_in_logs(rig: &Rig, text: &str) -> Result<usize> {
    rig.cluster.nodes.iter().map(|node| Ok(node.log()?.matches(text).count())).sum()
}

#[test]
fn histories_are_linearizable_and_nothing_acknowledged_is_lost() -> Result<()> {
    if lacks_etcd()? {
        return Ok(());
    }
    let (count, mut rng) = (knob("THERMOCLINE_FAULTS", 5)?, Rng::with_seed(seed()?));
    let mut rig = Rig::start(&[])?;
    let verdict = record(&mut rig, &mut rng, |rig, recorder, rng| {
        for round in 0..count {
            // The first rounds have one fault each, of a primary and for long. Later ones may have two.
            let is_plain = round < FAULTS.len();
            let (leader, primaries, mut killed) =
                (rig.cluster.etcd.leader()?, rig.primaries()?, None);
            for _ in 0..if is_plain { 1 } else { rng.u8(1..=2) } {
                let fault = FAULTS[if is_plain { round } else { rng.usize(..FAULTS.len()) }];
                let primary =
                    rng.choice(&primaries).copied().filter(|_| is_plain || rng.u8(..3) > 0);
                let (node, millis) = (
                    primary.unwrap_or(rng.usize(..5)),
                    if is_plain { 2200 } else { rng.u64(..2500) },
                );
                println!("round {round}: {fault:?} of node {node} for {millis} ms");
                killed = killed.or(rig.inflict(fault, node, leader)?);
                thread::sleep(Duration::from_millis(millis));
            }
            killed.map(|member| rig.cluster.etcd.members[member].start_again()).transpose()?;
            rig.heal()?;
            rig.wait_until_whole()?;
            make_progress(recorder, 20)?;
        }
        Ok(())
    });
    verdict.and_then(|verdict| verdict).with_context(|| rig.cluster.log_tails())?;
    let [failovers, moves] =
        ["so this replica takes over", "slots have moved here"].map(|it| count_in_logs(&rig, it));
    println!("{} failovers, {} moves", failovers?, moves?);
    rig.cluster.nodes.iter_mut().try_for_each(|node| node.kill_and_check())
}

/// Asynchronous mode is the same server without the fencing.
#[test]
fn without_fencing_the_same_check_fails() -> Result<()> {
    if lacks_etcd()? {
        return Ok(());
    }
    let mut rig = Rig::start(&[("cluster-replication", "async")])?;
    let verdict = record(&mut rig, &mut Rng::with_seed(seed()?), |rig, _, _| {
        for node in rig.primaries()? {
            rig.inflict(Fault::Isolate, node, 0)?;
        }
        wait_for("two failovers", || {
            Ok((count_in_logs(rig, "so this replica takes over")? >= 2).then_some(()))
        })?;
        rig.heal()
    });
    let flaw = verdict
        .with_context(|| rig.cluster.log_tails())?
        .expect_err("writes should have been lost");
    assert!(flaw.to_string().contains("lost"), "{flaw}");
    Ok(())
}

#[test]
fn a_replica_without_etcd_never_says_that_a_key_which_has_moved_is_absent() -> Result<()> {
    if lacks_etcd()? {
        return Ok(());
    }
    let rig = Rig::start(&[("cluster-node-timeout", "30000")])?;
    rig.router().run("SET foo 1")?;
    (2..5).for_each(|replica| rig.network.cut(End::Node(replica), End::Etcd));
    rig.cluster.nodes[0].client()?.run("CLUSTER MIGRATION IMPORT 12182 12182")?;
    (2..5).try_for_each(|replica| {
        let mut client = rig.cluster.nodes[replica].client()?;
        client.run_ok("READONLY")?;
        wait_for("the replica to redirect", || {
            let reply = client.run("GET foo")?;
            ensure!(reply.is_error() || reply == Reply::bulk("1"), "{reply}");
            Ok(reply.is_error().then_some(()))
        })
    })
}
