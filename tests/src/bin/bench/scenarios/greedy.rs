//! What greedy clients cost in memory, and in delays for others.

use thermocline_tests::greedy::{ACTS, Scene};

use super::Scenario;
use super::isolation::hot_gets_beside;
use crate::data;
use crate::stage::Stage;
use crate::subject::{Fsync, Setup};

pub const SCENARIO: Scenario = Scenario {
    name: "greedy",
    summary: "Hot GETs beside greedy clients: declared-lengths endless-lines connections \
              large-requests deaf-subscribers deaf-pipelines hoarders hgetall random-picks globs lua",
    peers: &[],
    extras: &[],
    run,
};

fn run(stage: &mut Stage) -> anyhow::Result<()> {
    let (count, megabytes, connections) = (400_000, 256, 5000);
    stage.describe(format!(
        "8 clients GET hot keys among {count} JSON profiles, which fill the memory. Meanwhile \
         greedy clients ask for {megabytes} MB or more, over up to {connections} connections."
    ));
    stage.start(Setup { memory_mb: 128, fsync: Fsync::EverySecond });
    stage.prepare("loading", |subject| data::fill_profiles(subject, count));
    for (name, act) in ACTS {
        stage.measure_once(name, &[], |subject| {
            subject.forget_peak_rss()?;
            let scene = Scene { port: subject.server.port(), megabytes, connections };
            hot_gets_beside(subject, 20_000, move || act(scene))
        });
    }
    Ok(())
}
