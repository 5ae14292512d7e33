//! Each way into the server other than plain commands in RESP2, against Redis.
//!
//! Those that are a matter of requests are lines of `ways.txt`. The others are below.

use std::time::Instant;

use anyhow::{Result, ensure};
use thermocline_tests::Program::{self, Redis, Thermocline};
use thermocline_tests::identity::Identity;
use thermocline_tests::process::{Port, wait_for};

use super::rows::{Row, Trial};
use super::{HOT_SETUP, begin, hot_trial, measure_lines, peer_settings, table};
use crate::data::{self, Job, Profile, user};
use crate::load::Load;
use crate::machine;
use crate::sample::{Metric, Sample};
use crate::scenarios::{Scenario, import, replication};
use crate::stage::Stage;
use crate::subject::Subject;
use crate::target::Target;

pub const SCENARIO: Scenario = Scenario {
    name: "wide-ways",
    summary: "Each way in: resp3 multi lua pubsub tls blocking-queue save import replica-apply",
    peers: &[Redis],
    extras: &[],
    run,
};

fn target() -> Target {
    Target::rate(0.6, Redis)
}

fn run(stage: &mut Stage) -> Result<()> {
    begin(
        stage,
        "Each way in, on data that fits in memory. In `save` and `import` a key counts as a \
         request. Redis imports with DEBUG RELOAD.",
    );
    let lines = table::parse(table::WAYS)?;
    let of = |way: &'static str| lines.iter().filter(move |line| line.command() == way);
    let (trial, target) = (hot_trial(stage.plan), |_: &Row| target());

    let plain = lines.iter().filter(|line| !["tls", "cluster"].contains(&line.command()));
    measure_lines(stage, plain, peer_settings, trial, target)?;

    let identity = Identity::new()?;
    let config = identity.client_config(None)?;
    let ports = [Port::reserve()?, Port::reserve()?];
    let secured = |program: Program| {
        let mut settings = peer_settings(program);
        settings.extend([
            ("tls-port", ports[usize::from(program == Redis)].number.to_string()),
            ("tls-cert-file", identity.path("leaf.crt")),
            ("tls-key-file", identity.path("leaf.key")),
            ("tls-auth-clients", "no".to_owned()),
        ]);
        settings
    };
    measure_lines(stage, of("tls"), secured, Trial { tls: Some(&config), ..trial }, target)?;

    let clustered = |program: Program| {
        [peer_settings(program), vec![("cluster-enabled", "yes".to_owned())]].concat()
    };
    measure_lines(stage, of("cluster"), clustered, trial, target)?;

    measure_blocking_queue(stage);
    measure_files(stage);
    measure_replica(stage);
    stage.judge_ranked_mean(Target::rate(1.2, Redis));
    Ok(())
}

/// Makes a cluster of a node alone. Any other server is left as it is.
pub fn serve_all_slots(subject: &Subject) -> Result<()> {
    if !subject.has_setting("cluster-enabled") {
        return Ok(());
    }
    if subject.ask("CLUSTER SLOTS")?.items()?.is_empty() {
        subject.ask("CLUSTER ADDSLOTSRANGE 0 16383")?;
    }
    wait_for("the cluster", || {
        Ok(subject.ask("CLUSTER INFO")?.text()?.contains("cluster_state:ok").then_some(()))
    })
}

/// The rate of `work`, which handles so many `items`, and what each costs the process `pid`.
fn time(pid: u32, items: u64, work: impl FnOnce() -> Result<()>) -> Result<Sample> {
    let (cpu_before, started) = (machine::cpu_seconds(pid)?, Instant::now());
    work()?;
    let items = items as f64;
    Ok(Sample::default()
        .with(Metric::Rate, items / started.elapsed().as_secs_f64())
        .with(Metric::ServerCpu, (machine::cpu_seconds(pid)? - cpu_before) / items))
}

/// Each consumer is sent just before its producer, on another connection, so it mostly has to wait.
fn measure_blocking_queue(stage: &mut Stage) {
    if !stage.wants_row("blocking-queue") {
        return;
    }
    let requests = 2 * stage.plan.size(5000, 50_000);
    stage.start_with(HOT_SETUP, peer_settings);
    stage.note_size(format!("{} jobs", requests / 2));
    stage.measure("blocking-queue", &[target()], |subject| {
        time(subject.server.pid(), requests, || {
            let sent = subject.send(Load::new(16, 1).requests(requests), |request, turn| {
                let queue = ("queue:", turn.number / 2 % 64);
                if turn.number % 2 == 0 {
                    request.arg("BLPOP").arg(queue).arg(0);
                } else {
                    request.arg("RPUSH").arg(queue).arg(Job(turn.number));
                }
            });
            sent.map(drop)
        })
    });
}

fn measure_files(stage: &mut Stage) {
    if !stage.wants_row("save") && !stage.wants_row("import") {
        return;
    }
    let keys = stage.plan.size(200_000, 2_000_000);
    stage.start_with(HOT_SETUP, peer_settings);
    stage.note_size(format!("{keys} × {} B", Profile::BYTES));
    stage.prepare("loading", |subject| data::fill_profiles(subject, keys));
    stage.measure("save", &[target()], |subject| {
        time(subject.server.pid(), keys, || subject.ask("SAVE").map(drop))
    });
    stage.measure_once("import", &[target()], |subject| {
        subject.ask("SAVE")?;
        if subject.program == Thermocline {
            return import::import(subject, keys as f64);
        }
        subject.ask("FLUSHALL")?;
        let reload = || subject.ask("DEBUG RELOAD NOSAVE").map(drop);
        let sample = time(subject.server.pid(), keys, reload)?;
        subject.expect_count("DBSIZE", keys)?;
        Ok(sample)
    });
}

/// The replica is paused while its primary takes the writes, and is timed as it catches up.
fn measure_replica(stage: &mut Stage) {
    if !stage.wants_row("replica-apply") {
        return;
    }
    let keys = stage.plan.size(100_000, 100_000);
    let mut replicas = Vec::new();
    stage.start_with(HOT_SETUP, peer_settings);
    stage.note_size(format!("{keys} × {} B", Profile::BYTES));
    stage.prepare("loading", |primary| {
        data::fill_profiles(primary, keys)?;
        let program = primary.program;
        let replica = Subject::start_with(program, HOT_SETUP, peer_settings(program))?;
        let mut replica = replication::attach(primary, replica)?;
        replica.settle()?;
        replica.server.pause()?;
        replicas.push(replica);
        Ok(())
    });
    stage.measure("replica-apply", &[target()], |primary| {
        let at = replicas.iter().position(|it| it.program == primary.program);
        let replica = &mut replicas[at.expect("each primary has a replica")].server;
        primary.send(Load::PIPELINED.requests(keys), |request, turn| {
            request.arg("SET").arg(user(turn.below(keys))).arg(Profile(turn.below(1 << 24)));
        })?;
        let mut client = primary.client()?;
        client.run_ok("SET last 1")?;
        let sample = time(replica.pid(), keys, || {
            replica.resume()?;
            ensure!(client.run("WAIT 1 0")?.integer()? == 1, "the replica is gone");
            Ok(())
        })?;
        ensure!(client.info("stats", "sync_full")? == "1", "the replica took another full copy");
        replica.pause()?;
        Ok(sample)
    });
}
