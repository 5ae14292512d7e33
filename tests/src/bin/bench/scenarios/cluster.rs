//! A cluster: how fast slots move, how long clients wait, and what losing nothing costs.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use thermocline_tests::Program::{self, Kvrocks, Redis, Thermocline, Valkey};
use thermocline_tests::cluster::etcd::Etcd;
use thermocline_tests::cluster::router::Router;
use thermocline_tests::cluster::{address, join_redis_cluster, output_of, tool};
use thermocline_tests::process::{Port, wait_for};

use super::{BOTH_PEERS, Scenario};
use crate::data::{Profile, user};
use crate::load::{Load, PATIENCE};
use crate::sample::{Metric, Sample};
use crate::stage::Stage;
use crate::subject::{Fsync, MoreSettings, Setup, Subject};
use crate::target::{Base, Target};

pub const SCENARIO: Scenario = Scenario {
    name: "cluster",
    summary: "Nodes on one machine: move handover death freeze, and set- and get-async -lossless",
    peers: BOTH_PEERS,
    extras: &[],
    run,
};

const SETUP: Setup = Setup { memory_mb: 256, fsync: Fsync::EverySecond };

/// Each round of a move takes this many slots. A quarter of them stays to the end.
const SLOTS_PER_MOVE: u32 = 4096;
const MOVES: u32 = 3;

/// The pause between the writes of a client that times how long it is held.
const PACE: Duration = Duration::from_millis(1);

fn run(stage: &mut Stage) -> Result<()> {
    let keys = stage.plan.size(2_000_000, 10_000_000);
    stage.describe(format!(
        "`move` gives a second primary a quarter of the slots of {keys} JSON profiles, by each \
         server's fastest way and without a limit on the rate; each key counts as a request. \
         `handover` is the slowest write to a slot while it moves between shards that have a replica \
         each. `death` and `freeze` are the time from a primary's SIGKILL or SIGSTOP to the next \
         acknowledged write. The rest have 50 clients, 16 requests deep, on hot keys of a primary \
         with one replica. etcd has its default settings."
    ));
    let etcd = Etcd::start(1, &[])?;
    measure_moves(stage, &etcd, keys)?;
    stage.keep_only(Thermocline);
    measure_handover(stage, &etcd, keys / 10);
    measure_failovers(stage, &etcd);
    measure_modes(stage, &etcd);
    Ok(())
}

/// The settings of our nodes in the cluster called `name`.
fn node_settings(etcd: &Etcd, name: &str) -> MoreSettings {
    let settings =
        [("cluster-enabled", "yes"), ("cluster-etcd", &etcd.urls()), ("cluster-name", name)];
    settings.into_iter().map(|(name, value)| (name, value.to_owned())).collect()
}

fn run_tool(words: &str) -> Result<()> {
    output_of(tool(words)?).map(drop)
}

/// Starts one more of our nodes, and adds it as a replica of `primary` or else as an empty shard.
fn add_node(known: &Subject, primary: Option<&Subject>) -> Result<Subject> {
    let node = known.start_another()?;
    let role =
        primary.map(|it| format!("--replica-of {}", address(&it.server))).unwrap_or_default();
    run_tool(&format!("add-node {} {} {role}", address(&node.server), address(&known.server)))?;
    Ok(node)
}

/// Sends each key by itself, since they are of different slots.
fn fill(node: &mut Subject, keys: u64) -> Result<()> {
    node.fill_each("SET", keys, user, 1, |request, id, _| _ = request.arg(Profile(id)))
}

fn create(first: &Subject) -> Result<()> {
    run_tool(&format!("create {}", address(&first.server)))
}

fn measure_moves(stage: &mut Stage, etcd: &Etcd, keys: u64) -> Result<()> {
    if !stage.wants_row("move") {
        return Ok(());
    }
    let buses = [Port::reserve()?, Port::reserve()?];
    let settings = |program: Program, node: usize| match program {
        Thermocline => node_settings(etcd, "move"),
        Redis | Valkey => {
            vec![
                ("cluster-enabled", "yes".into()),
                ("cluster-port", buses[node].number.to_string()),
            ]
        }
        Kvrocks => vec![
            ("cluster-enabled", "yes".into()),
            ("migrate-type", "raw-key-value".into()),
            ("migrate-batch-rate-limit-mb", "100000".into()),
        ],
    };
    // Each program's target, and the moves to it so far.
    let mut targets = Vec::new();
    stage.start_with(SETUP, |program| settings(program, 0));
    stage.prepare("loading", |source| {
        let target = if source.program == Thermocline {
            create(source)?;
            add_node(source, None)?
        } else {
            let target = Subject::start_with(source.program, SETUP, settings(source.program, 1))?;
            join_peers(source, &target, buses[0].number)?;
            target
        };
        targets.push((target, 0));
        fill(source, keys).and_then(|()| source.rest())
    });
    let twice = [Target::rate(2.0, Redis), Target::rate(2.0, Kvrocks)];
    stage.measure_rounds("move", &twice, MOVES, |source| {
        let (target, moves) =
            targets.iter_mut().find(|(it, _)| it.program == source.program).context("no target")?;
        let started = Instant::now();
        move_slots(source, target, *moves)?;
        let seconds = started.elapsed().as_secs_f64();
        *moves += 1;
        // The source's deleting must not run on in another server's turn.
        source.rest()?;
        target.settle()?;
        let moved = keys as f64 * f64::from(SLOTS_PER_MOVE) / 16384.0;
        expect_about(target, moved * f64::from(*moves))?;
        Ok(Sample::default().with(Metric::Rate, moved / seconds).with(Metric::OtherWork, seconds))
    });
    Ok(())
}

fn kvrocks_id(node: &Subject) -> String {
    format!("{:040}", node.server.port())
}

/// Makes a cluster of two of a peer's servers, in which `source` has every slot.
fn join_peers(source: &Subject, target: &Subject, bus: u16) -> Result<()> {
    if source.program != Kvrocks {
        source.ask("CLUSTER ADDSLOTSRANGE 0 16383")?;
        return join_redis_cluster(
            &mut [source.client()?, target.client()?],
            source.server.port(),
            bus,
        );
    }
    let line =
        |node: &Subject| format!("{} 127.0.0.1 {} master -", kvrocks_id(node), node.server.port());
    let map = format!("{} 0-16383\n{}", line(source), line(target));
    for node in [source, target] {
        node.ask(&format!("CLUSTERX SETNODEID {}", kvrocks_id(node)))?;
        let reply = node.client()?.call(&["CLUSTERX", "SETNODES", &map, "1"])?;
        ensure!(!reply.is_error(), "{reply}");
    }
    Ok(())
}

/// Moves the slots that follow those of `earlier` moves, and returns once `target` serves them.
fn move_slots(source: &Subject, target: &Subject, earlier: u32) -> Result<()> {
    ensure!(earlier < MOVES, "there are slots for only {MOVES} rounds");
    let (first, last) = (earlier * SLOTS_PER_MOVE, (earlier + 1) * SLOTS_PER_MOVE - 1);
    if source.program == Kvrocks {
        let (id, version) = (kvrocks_id(target), earlier + 2);
        source.ask(&format!("CLUSTERX MIGRATE {first}-{last} {id} SYNC"))?;
        let assign = format!("CLUSTERX SETSLOT {first}-{last} NODE {id} {version}");
        return [source, target].iter().try_for_each(|node| node.ask(&assign).map(drop));
    }
    target.ask(&format!("CLUSTER MIGRATION IMPORT {first} {last}"))?;
    let (mut client, started, owned) = (target.client()?, Instant::now(), format!(" 0-{last}"));
    loop {
        let nodes = client.run("CLUSTER NODES")?;
        if nodes.text()?.lines().any(|line| line.contains("myself") && line.ends_with(&owned)) {
            return Ok(());
        }
        ensure!(started.elapsed() < PATIENCE, "no slots came. {}", target.server.log_tail());
        thread::sleep(Duration::from_millis(5));
    }
}

/// Fails unless `node` has about as many keys.
fn expect_about(node: &Subject, keys: f64) -> Result<()> {
    if node.program == Kvrocks {
        // It counts in the background, and only when asked.
        node.ask("DBSIZE SCAN")?;
    }
    wait_for("the keys to be counted", || {
        Ok(((node.ask("DBSIZE")?.integer()? as f64 / keys - 1.0).abs() < 0.02).then_some(()))
    })
}

fn measure_handover(stage: &mut Stage, etcd: &Etcd, keys: u64) {
    if !stage.wants_row("handover") {
        return;
    }
    let (mut nodes, mut moves) = (Vec::new(), 0);
    stage.start_with(SETUP, |_| node_settings(etcd, "handover"));
    stage.prepare("loading", |source| {
        create(source)?;
        let target = add_node(source, None)?;
        let replicas = [add_node(source, Some(source))?, add_node(source, Some(&target))?];
        nodes.extend([target].into_iter().chain(replicas));
        fill(source, keys)
    });
    let target = [Target::at_most(Metric::Slowest, 0.1, Base::Nothing)];
    stage.measure_rounds("handover", &target, MOVES, |source| {
        let is_moving = |key: &String| {
            let slot = source.ask(&format!("CLUSTER KEYSLOT {key}")).and_then(|it| it.integer());
            slot.is_ok_and(|slot| slot as u32 / SLOTS_PER_MOVE == moves)
        };
        let key = (0..1000).map(|it| it.to_string()).find(is_moving).context("no slot moves")?;
        let (mut router, mut slowest) = (Router::new(source.server.port()), Duration::ZERO);
        thread::scope(|scope| {
            let mover = scope.spawn(|| move_slots(source, &nodes[0], moves));
            while !mover.is_finished() {
                let sent = Instant::now();
                router.call(&["INCR", &key])?.integer()?;
                slowest = slowest.max(sent.elapsed());
                thread::sleep(PACE);
            }
            mover.join().ok().context("the move has panicked")?
        })?;
        moves += 1;
        source.rest()?;
        Ok(Sample::default().with(Metric::Slowest, slowest.as_secs_f64()))
    });
}

/// The server under measurement is the replica that takes over.
fn measure_failovers(stage: &mut Stage, etcd: &Etcd) {
    for name in ["death", "freeze"] {
        if !stage.wants_row(name) {
            continue;
        }
        let mut others = Vec::new();
        stage.start_with(SETUP, |_| node_settings(etcd, name));
        stage.prepare("joining", |first| {
            create(first)?;
            others.push(add_node(first, Some(first))?);
            fill(first, 100_000)
        });
        stage.measure(name, &[Target::at_most(Metric::Slowest, 5.0, Base::Nothing)], |replica| {
            let primary = &mut others[0];
            wait_for("the replica to be in sync", || {
                Ok(replica.ask("CLUSTER INFO")?.text()?.contains("synced_replicas:1").then_some(()))
            })?;
            run_tool(&format!("failover {}", address(&primary.server)))?;
            // The failure may come at any point between two renewals of the lease.
            thread::sleep(Duration::from_millis(fastrand::u64(1000..2000)));
            let (before, mut client) = (primary.ask("INCR count")?.integer()?, replica.client()?);
            let failed = Instant::now();
            if name == "death" { primary.server.kill() } else { primary.server.pause() }?;
            let after =
                wait_for("writes to resume", || Ok(client.run("INCR count")?.integer().ok()))?;
            let seconds = failed.elapsed().as_secs_f64();
            ensure!(after == before + 1, "{before} was acknowledged, and then {after}");
            if name == "death" { primary.server.start_again() } else { primary.server.resume() }?;
            Ok(Sample::default().with(Metric::Recovery, seconds).with(Metric::Slowest, seconds))
        });
    }
}

fn measure_modes(stage: &mut Stage, etcd: &Etcd) {
    if !stage.wants("set-") && !stage.wants("get-") {
        return;
    }
    let (keys, mut replicas) = (100_000, Vec::new());
    let load = Load::PIPELINED.lasting(3 * stage.plan.trial_time());
    stage.start_with(Setup { memory_mb: 1024, ..SETUP }, |_| node_settings(etcd, "modes"));
    stage.prepare("loading", |primary| {
        create(primary)?;
        replicas.push(add_node(primary, Some(primary))?);
        fill(primary, keys)
    });
    for command in ["set", "get"] {
        let base = Base::Row(format!("{command}-async"));
        for (mode, targets) in
            [("async", vec![]), ("lossless", vec![Target::at_least(Metric::Rate, 0.7, base)])]
        {
            stage.measure(&format!("{command}-{mode}"), &targets, |primary| {
                primary.ask(&format!("CONFIG SET cluster-replication {mode}"))?;
                replicas[0].settle()?;
                let sample = primary.run(load, |request, turn| {
                    request.arg(command).arg(user(turn.below(keys)));
                    if command == "set" {
                        request.arg(Profile(turn.below(1 << 24)));
                    }
                })?;
                let info = primary.ask("CLUSTER INFO")?;
                let is_guarded = info.text()?.contains("synced_replicas:1");
                ensure!(is_guarded || mode == "async", "the primary went on without its replica");
                Ok(sample)
            });
        }
    }
}
