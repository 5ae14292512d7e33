//! JSON documents and Bloom filters that fit in memory, against Kvrocks.

use anyhow::Result;
use thermocline_tests::Program::Kvrocks;

use super::Scenario;
use crate::data::user;
use crate::load::Load;
use crate::stage::Stage;
use crate::subject::{Fsync, Setup};
use crate::target::Target;

pub const SCENARIO: Scenario = Scenario {
    name: "modules",
    summary: "JSON by path and Bloom filters, hot: json-1kb- or json-1mb-, then get set numincrby; \
              bf-add bf-exists",
    peers: &[Kvrocks],
    extras: &[],
    run,
};

const SETUP: Setup = Setup { memory_mb: 512, fsync: Fsync::EverySecond };

/// The number of items for which the filter is made, and of those that are in it from the start.
const CAPACITY: u64 = 10_000_000;
const PRESENT: u64 = 100_000;

fn run(stage: &mut Stage) -> Result<()> {
    stage.describe(format!(
        "A document has an array of orders of 100 bytes, and each request picks a document and an \
         order evenly: among 10,000 documents of 1 KB from 50 clients, 16 requests deep, and among \
         20 of 1 MB from 50 clients, one request at a time. The filter is made for {CAPACITY} \
         items at an error rate of 1%, and half of the lookups find theirs."
    ));
    measure_json(stage, "json-1kb", 10_000, 10, Load::PIPELINED, 2.0);
    measure_json(stage, "json-1mb", 20, 10_000, Load::UNPIPELINED, 20.0);
    measure_filter(stage);
    Ok(())
}

fn document(orders: u64) -> String {
    let order = |id: u64| {
        format!(
            r#"{{"id":{id},"sku":"sku-{id:08}","quantity":1,"price":19.5,"state":"ordered","tags":["gift","rush"]}}"#
        )
    };
    format!(r#"{{"name":"Ada","orders":[{}]}}"#, Vec::from_iter((0..orders).map(order)).join(","))
}

fn measure_json(stage: &mut Stage, prefix: &str, keys: u64, orders: u64, load: Load, times: f64) {
    if !stage.wants(prefix) {
        return;
    }
    stage.start(SETUP);
    let document = document(orders);
    stage.prepare("loading", |subject| {
        let sent = subject.send(Load::new(4, 1).requests(keys), |request, turn| {
            request.arg("JSON.SET").arg(user(turn.number)).arg("$").arg(document.as_str());
        });
        sent.map(drop)
    });
    for (row, command, field, value) in [
        ("get", "JSON.GET", "].state", None),
        ("set", "JSON.SET", "].state", Some("\"shipped\"")),
        ("numincrby", "JSON.NUMINCRBY", "].quantity", Some("1")),
    ] {
        let load = load.lasting(stage.plan.trial_time());
        stage.measure(&format!("{prefix}-{row}"), &[Target::rate(times, Kvrocks)], |subject| {
            subject.run(load, |request, turn| {
                request.arg(command).arg(user(turn.below(keys)));
                request.arg(("$.orders[", (turn.below(orders), field)));
                if let Some(value) = value {
                    request.arg(value);
                }
            })
        });
    }
}

fn measure_filter(stage: &mut Stage) {
    if !stage.wants("bf") {
        return;
    }
    stage.start(SETUP);
    stage.prepare("loading", |subject| {
        subject.ask(&format!("BF.RESERVE seen 0.01 {CAPACITY}"))?;
        subject.fill(&["BF.MADD", "seen"], PRESENT, |request, id| _ = request.arg(user(id)))
    });
    for (row, command, items) in
        [("bf-exists", "BF.EXISTS", 2 * PRESENT), ("bf-add", "BF.ADD", 100 * CAPACITY)]
    {
        let load = Load::PIPELINED.lasting(stage.plan.trial_time());
        stage.measure(row, &[Target::rate(2.0, Kvrocks)], |subject| {
            subject.run(load, |request, turn| {
                request.arg(command).arg("seen").arg(user(turn.below(items)));
            })
        });
    }
}
