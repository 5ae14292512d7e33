//! Real input: Debian's package index, through `redis-cli --pipe` and a `kill -9`.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use thermocline_tests::Program::Redis;
use thermocline_tests::{Reply, client, peers};

use super::Scenario;
use crate::sample::{Metric, Sample};
use crate::stage::Stage;
use crate::subject::{Fsync, Setup, Subject};
use crate::target::{Base, Target};

pub const SCENARIO: Scenario = Scenario {
    name: "debian",
    summary: "Debian's package index, compared with Redis after kill -9: pipe answers",
    peers: &[Redis],
    extras: &[],
    run,
};

const BOARD: &str = "by-installed-size";

fn run(stage: &mut Stage) -> Result<()> {
    let dump = output_of(Command::new("apt-cache").arg("dumpavail"))?;
    let mut packages: Vec<_> = dump.split("\n\n").filter_map(Package::parse).collect();
    packages.truncate(packages.len() * stage.plan.percent as usize / 100);
    ensure!(!packages.is_empty(), "apt-cache knows no packages: run apt-get update");
    stage.describe(format!(
        "{} packages from `apt-cache dumpavail`, as a hash each and a board by installed size, go \
         through `redis-cli --pipe`, and the server is killed at once. Then every key, field, score \
         and rank is compared with Redis's. One round.",
        packages.len()
    ));
    let commands: Vec<_> = packages.iter().flat_map(Package::commands).collect();
    let mut frames = Vec::new();
    commands.iter().for_each(|args| client::encode(args, &mut frames));
    let input = tempfile::NamedTempFile::new()?;
    fs::write(&input, frames)?;

    stage.start(Setup { memory_mb: 64, fsync: Fsync::Always });
    let load = |subject: &mut Subject| pipe_and_crash(subject, input.path(), commands.len());
    stage.measure_or_prepare("pipe", &[], load);

    let names: BTreeSet<_> = packages.iter().map(|it| it.name).collect();
    let questions = questions(&names);
    let mut expected = None;
    stage.prepare("reading back", |subject| {
        subject.expect_count("DBSIZE", names.len() as u64 + 1)?;
        if subject.program == Redis {
            expected = Some(answers(subject, &questions)?);
        }
        Ok(())
    });
    let identical = Target::at_most(Metric::Differences, 0.0, Base::Nothing);
    stage.measure_once("answers", &[identical], |subject| {
        let answers = answers(subject, &questions)?;
        let sample = Sample::default().with(Metric::Requests, answers.len() as f64);
        let Some(expected) = &expected else { return Ok(sample) };
        let wrong: Vec<_> = (0..answers.len()).filter(|&at| answers[at] != expected[at]).collect();
        if let Some(&first) = wrong.first() {
            bail!("{} answers differ from Redis's, first {:?}", wrong.len(), questions[first]);
        }
        Ok(sample.with(Metric::Differences, wrong.len() as f64))
    });
    Ok(())
}

struct Package<'a> {
    name: &'a str,
    fields: Vec<(&'a str, String)>,
}

impl<'a> Package<'a> {
    fn parse(paragraph: &'a str) -> Option<Self> {
        let mut fields: Vec<(&str, String)> = Vec::new();
        for line in paragraph.lines() {
            if line.starts_with([' ', '\t']) {
                fields.last_mut()?.1.extend(["\n", line]);
            } else if let Some((field, value)) = line.split_once(':') {
                fields.push((field, value.trim().to_owned()));
            }
        }
        Some(Self { name: paragraph.lines().find_map(|it| it.strip_prefix("Package: "))?, fields })
    }

    fn commands(&self) -> [Vec<String>; 2] {
        let mut hset = vec!["HSET".to_owned(), key(self.name)];
        hset.extend(
            self.fields.iter().flat_map(|(field, value)| [field.to_string(), value.clone()]),
        );
        let size = self.fields.iter().find(|(field, _)| *field == "Installed-Size");
        [hset, words(&["ZADD", BOARD, size.map_or("0", |(_, size)| size), self.name])]
    }
}

fn key(name: &str) -> String {
    format!("package:{name}")
}

fn words(words: &[&str]) -> Vec<String> {
    words.iter().map(|&it| it.to_owned()).collect()
}

fn output_of(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{:?} failed: {complaint}", command.get_program());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

fn pipe_and_crash(subject: &mut Subject, input: &Path, commands: usize) -> Result<Sample> {
    let mut cli = Command::new(peers::redis_tool("redis-cli")?);
    cli.args(["-h", "127.0.0.1", "-p", &subject.server.port().to_string(), "--pipe"]);
    let started = Instant::now();
    let said = output_of(cli.stdin(File::open(input)?))?;
    let rate = commands as f64 / started.elapsed().as_secs_f64();
    let last = said.lines().last().unwrap_or_default();
    ensure!(last == format!("errors: 0, replies: {commands}"), "redis-cli said {last}");
    let recovery = subject.crash()?;
    subject.settle()?;
    Ok(Sample::default()
        .with(Metric::Requests, commands as f64)
        .with(Metric::Rate, rate)
        .with(Metric::Recovery, recovery))
}

fn questions(names: &BTreeSet<&str>) -> Vec<Vec<String>> {
    let whole = [words(&["KEYS", "*"]), words(&["ZRANGE", BOARD, "0", "-1", "WITHSCORES"])];
    let counts = (0..24).map(|power| words(&["ZCOUNT", BOARD, &(1 << power).to_string(), "+inf"]));
    let each = names.iter().flat_map(|name| {
        let of_board = |command| words(&[command, BOARD, name]);
        [words(&["HGETALL", &key(name)]), of_board("ZSCORE"), of_board("ZREVRANK")]
    });
    whole.into_iter().chain(counts).chain(each).collect()
}

/// The replies, sorted where Redis promises no order.
fn answers(subject: &Subject, questions: &[Vec<String>]) -> Result<Vec<Reply>> {
    let mut client = subject.client()?;
    let mut answers = Vec::new();
    for batch in questions.chunks(300) {
        for (question, mut reply) in batch.iter().zip(client.pipeline(batch)?) {
            ensure!(!reply.is_error(), "{question:?} => {reply}");
            match (question[0].as_str(), &mut reply) {
                ("KEYS", Reply::Array(keys)) => keys.sort(),
                ("HGETALL", Reply::Array(items)) => items.as_chunks_mut::<2>().0.sort(),
                _ => {}
            }
            answers.push(reply);
        }
    }
    Ok(answers)
}
