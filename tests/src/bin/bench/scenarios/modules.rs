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
              bf-small- or bf-large-, then exists add",
    peers: &[Kvrocks],
    extras: &[],
    run,
};

const SETUP: Setup = Setup { memory_mb: 512, fsync: Fsync::EverySecond };

fn run(stage: &mut Stage) -> Result<()> {
    stage.describe(
        "A document has an array of orders of 100 bytes. Each request picks a document and an order \
         evenly: among 10,000 documents of 1 KB, or among 20 of 1 MB. Filters have an error rate of \
         1%: 1,000 for 10,000 items each, or one for a million. Half of the lookups find their \
         item, and nearly every item that is added is new. There are 50 clients, 16 requests deep \
         except on the large documents and in adding to the large filter."
            .into(),
    );
    measure_json(stage, "json-1kb", 10_000, 10, Load::PIPELINED, 2.0);
    measure_json(stage, "json-1mb", 20, 10_000, Load::UNPIPELINED, 20.0);
    measure_filters(stage, "bf-small", 1000, 10_000, Load::PIPELINED);
    measure_filters(stage, "bf-large", 1, 1_000_000, Load::UNPIPELINED);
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

fn measure_filters(stage: &mut Stage, prefix: &str, keys: u64, capacity: u64, adding: Load) {
    if !stage.wants(prefix) {
        return;
    }
    stage.start(SETUP);
    let present = capacity / 50;
    stage.prepare("loading", |subject| {
        subject.send(Load::SINGLE.requests(keys), |request, turn| {
            request.arg("BF.RESERVE").arg(user(turn.number)).arg("0.01").arg(capacity);
        })?;
        subject.fill_each("BF.MADD", keys, user, present, |request, _, item| _ = request.arg(item))
    });
    for (row, command, items, load) in
        [("exists", "BF.EXISTS", 2 * present, Load::PIPELINED), ("add", "BF.ADD", u64::MAX, adding)]
    {
        let load = load.lasting(stage.plan.trial_time());
        stage.measure(&format!("{prefix}-{row}"), &[Target::rate(2.0, Kvrocks)], |subject| {
            subject.run(load, |request, turn| {
                request.arg(command).arg(user(turn.below(keys))).arg(turn.below(items));
            })
        });
    }
}
