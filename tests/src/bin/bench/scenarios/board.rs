//! Ranks, pages and counts on a board that is not in memory.

use std::fs::{self, File};
use std::io::{BufWriter, Write};

use anyhow::{Result, ensure};
use thermocline_tests::Program::{Kvrocks, Redis};
use thermocline_tests::Reply;

use super::Scenario;
use crate::data::{self, player, score};
use crate::load::{Argument, Load};
use crate::machine::{self, PageCache};
use crate::random::{Shuffle, spread};
use crate::sample::{Metric, Sample};
use crate::stage::Stage;
use crate::subject::{Fsync, Setup, Subject};
use crate::target::{Base, Target};

pub const RANK: Scenario = Scenario {
    name: "rank",
    summary: "The first queries after a restart, on 1 million members: zrevrank page zcount",
    peers: &[Kvrocks],
    extras: &[Redis],
    run: rank,
};

pub const HUGE: Scenario = Scenario {
    name: "huge-board",
    summary: "100 million members with --full: zrevrank-1m page-1m zrevrank-warm page-warm \
              zrevrank-dropped page-dropped",
    // Redis would need over 10 GB, and Kvrocks 20 s for each query.
    peers: &[],
    extras: &[],
    run: huge,
};

const PAGE: u64 = 10;

#[derive(Clone, Copy)]
enum Query {
    Rank,
    Page,
    Count,
}

fn rank(stage: &mut Stage) -> Result<()> {
    let (members, requests) = (stage.plan.size(1_000_000, 1_000_000), stage.plan.pick(7, 25));
    stage.describe(format!(
        "One board of {members} members. Each round restarts the server and times its first \
         {requests} queries, from one client, at evenly spread depths. A page is {PAGE} members \
         with scores."
    ));
    load(stage, 128, members, |subject, members| data::fill_board(subject, "board", members));
    for (name, query) in
        [("zrevrank", Query::Rank), ("page", Query::Page), ("zcount", Query::Count)]
    {
        stage.measure(name, &[Target::rate(300.0, Kvrocks)], |subject| {
            query.after_restart(subject, members, requests, PageCache::Warm)
        });
    }
    Ok(())
}

fn huge(stage: &mut Stage) -> Result<()> {
    const REQUESTS: u64 = 2000;
    let plan = stage.plan;
    let full = if machine::free_disk_bytes()? < 30 << 30 { 50_000_000 } else { 100_000_000 };
    let (baseline, members) = (plan.size(1_000_000, 1_000_000), plan.size(2_000_000, full));
    stage.describe(format!(
        "One board of {members} members, and in the `1m` rows one of {baseline}, each imported from \
         an RDB in random order. Each round restarts the server and times its first {REQUESTS} \
         queries, from one client, at evenly spread depths."
    ));
    let queries = [("zrevrank", Query::Rank), ("page", Query::Page)];
    for (size, variants) in [
        (baseline, &[("1m", PageCache::Warm)][..]),
        (members, &[("warm", PageCache::Warm), ("dropped", PageCache::Dropped)]),
    ] {
        let rows = || variants.iter().flat_map(|variant| queries.map(|query| (query, *variant)));
        if !rows().any(|((name, _), (variant, _))| stage.wants_row(&format!("{name}-{variant}"))) {
            continue;
        }
        load(stage, plan.pick(128, 1024), size, import_board);
        for ((name, query), (variant, cache)) in rows() {
            let targets = [
                Target::at_most(Metric::P99, 0.002, Base::Nothing),
                Target::at_most(Metric::Median, 3.0, Base::Row(format!("{name}-1m"))),
            ];
            let targets = if variant == "warm" { &targets[..] } else { &[] };
            stage.measure(&format!("{name}-{variant}"), targets, |subject| {
                query.after_restart(subject, size, REQUESTS, cache)
            });
        }
    }
    Ok(())
}

fn load(
    stage: &mut Stage,
    memory_mb: u64,
    members: u64,
    fill: fn(&mut Subject, u64) -> Result<()>,
) {
    stage.start(Setup { memory_mb, fsync: Fsync::EverySecond });
    stage.prepare("loading", |subject| {
        fill(subject, members)?;
        subject.settle()?;
        subject.restart()?;
        check(subject, members)
    });
}

/// ZADD would take an hour for the largest board.
fn import_board(subject: &mut Subject, members: u64) -> Result<()> {
    let (path, order) = (subject.server.dir().join("board.rdb"), Shuffle::new(members));
    let mut file = BufWriter::new(File::create(&path)?);
    // The version, a sorted set's type, its name, and the mark of a 64-bit length.
    file.write_all(b"REDIS0009\x05\x05board\x81")?;
    file.write_all(&members.to_be_bytes())?;
    for rank in (0..members).map(|at| order.at(at)) {
        let name = player(rank).to_vec();
        file.write_all(
            &[&[name.len() as u8], &name[..], &(score(rank) as f64).to_le_bytes()].concat(),
        )?;
    }
    // The end, and no checksum.
    file.write_all(b"\xff\0\0\0\0\0\0\0\0")?;
    file.flush()?;
    subject.server.stop()?;
    subject.run_tool("import", &path)?;
    fs::remove_file(path)?;
    subject.server.start_again()
}

/// The load generator does not read answers, so one of each kind is checked here.
fn check(subject: &Subject, members: u64) -> Result<()> {
    let (rank, depth) = (members / 3, members - 1 - members / 3);
    let name = String::from_utf8(player(rank).to_vec())?;
    subject.expect_count("ZCARD board", members)?;
    subject.expect_count(&format!("ZREVRANK board {name}"), depth)?;
    subject.expect_count(&format!("ZCOUNT board {} +inf", score(rank)), depth + 1)?;
    let page = subject.ask(&format!("ZREVRANGE board {depth} {depth}"))?;
    ensure!(page.items()? == [Reply::bulk(&name)], "depth {depth} holds {page}, not {name}");
    Ok(())
}

impl Query {
    fn after_restart(
        self,
        subject: &mut Subject,
        members: u64,
        requests: u64,
        cache: PageCache,
    ) -> Result<Sample> {
        subject.restart()?;
        cache.apply(subject.server.dir())?;
        subject.run(Load::SINGLE.requests(requests), |request, turn| {
            let at = spread(turn.number, members - PAGE);
            match self {
                Self::Rank => request.arg("ZREVRANK").arg("board").arg(player(at)),
                Self::Page => request
                    .arg("ZREVRANGE")
                    .arg("board")
                    .arg(at)
                    .arg(at + PAGE - 1)
                    .arg("WITHSCORES"),
                Self::Count => request.arg("ZCOUNT").arg("board").arg(score(at)).arg("+inf"),
            };
        })
    }
}
