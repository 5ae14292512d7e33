//! `thermocline usage`: what a running server's keys take, by prefix.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::fmt::Write as _;
use std::io::{self, Write};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use thermocline_storage::Progress;

use super::remote::{Remote, connection_help};
use super::{Job, Tool};
use crate::replication::peer::Reply;
use crate::settings::text_file::printable;
use crate::sys::memory::for_people;

pub(super) const TOOL: Tool = Tool {
    name: "usage",
    usage: USAGE,
    flags: &["--depth N", "--separator TEXT", "--top N", "--seconds N", "--user NAME", "--tls"],
    run,
};

const USAGE: &str = concat!(
    "\
Usage: thermocline usage HOST:PORT [--option value ...]

Reports a running server's disk, hot memory and traffic by key prefix, and its
largest keys. It reads every key's name, and leaves the hot tier as it is.

  --depth N              A prefix has up to N separators (1)
  --separator TEXT       Each of its characters is one (:)
  --top N                Lines in each table (20)
  --seconds N            Watch the traffic for at least this long (5)
",
    connection_help!()
);

const KEYS_PER_PAGE: &str = "1024";

/// Keys with further prefixes are counted together, so that ids in prefixes cannot fill the memory.
const PREFIXES_MAX: usize = 200_000;
const PREFIX_LEN_MAX: usize = 128;

/// The server stops sampling if it is not asked for ten times as long.
const TRAFFIC_INTERVAL: Duration = Duration::from_secs(1);

/// The three sums of traffic are estimates for all the time that it was watched.
#[derive(Clone, Copy, Default)]
struct Sums {
    keys: u64,
    disk_bytes: u64,
    hot_bytes: u64,
    uses: f64,
    traffic_bytes: f64,
    nanos: f64,
}

impl Sums {
    fn and(self, more: Self) -> Self {
        Self {
            keys: self.keys + more.keys,
            disk_bytes: self.disk_bytes + more.disk_bytes,
            hot_bytes: self.hot_bytes + more.hot_bytes,
            uses: self.uses + more.uses,
            traffic_bytes: self.traffic_bytes + more.traffic_bytes,
            nanos: self.nanos + more.nanos,
        }
    }

    /// The largest share that it has of any resource, so that a small but busy prefix is shown too.
    fn share_of(self, all: Self) -> f64 {
        let disk = self.disk_bytes as f64 / all.disk_bytes as f64;
        let hot = self.hot_bytes as f64 / all.hot_bytes as f64;
        [disk, hot, self.uses / all.uses].into_iter().fold(0.0, f64::max)
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct LargeKey {
    disk_bytes: u64,
    hot_bytes: u64,
    db: u32,
    kind: String,
    name: String,
}

#[derive(Default)]
struct Survey {
    separators: Vec<u8>,
    depth: usize,
    top: usize,
    prefixes: HashMap<Vec<u8>, Sums>,
    others: Sums,
    largest: BinaryHeap<Reverse<LargeKey>>,
    /// The bytes that each collection has in the hot tier, by its id.
    hot_collections: HashMap<u64, u64>,
    watched: Duration,
}

fn run(job: Job) -> Result<()> {
    let mut survey = Survey {
        separators: job
            .value_of("--separator")
            .map_or(&b":"[..], |it| it.as_encoded_bytes())
            .into(),
        depth: job.number("--depth", 1)?,
        top: job.number("--top", 20)?,
        ..Survey::default()
    };
    let least = Duration::from_secs(job.number("--seconds", 5)? as u64);
    let mut remote = Remote::connect(&job)?;
    let info = remote.info()?;
    ensure!(
        info.get("thermocline_version").is_some(),
        "this is no Thermocline server: `thermocline preflight` reads Redis and Valkey"
    );
    // Any sample so far is another watcher's.
    remote.call(&["USAGE", "TRAFFIC"])?.list()?;
    survey.walk(&mut remote, (&["USAGE", "HOT"], &[]), Survey::add_hot_collection)?;
    let progress =
        Progress::start("reading the keys", "keys", Some(info.databases().values().sum()));
    for db in info.databases().into_keys() {
        remote.select(db)?;
        survey.walk(&mut remote, (&["USAGE", "KEYS"], &[KEYS_PER_PAGE]), |survey, key| {
            progress.advance(1);
            survey.add_key(db, key)
        })?;
    }
    drop(progress);
    let watched_until = Instant::now() + least.saturating_sub(survey.watched);
    while let Some(left) = watched_until.checked_duration_since(Instant::now()) {
        thread::sleep(left.min(TRAFFIC_INTERVAL));
        survey.add_traffic(&mut remote)?;
    }
    let [files, hot] = ["disk_data_bytes", "hot_bytes"].map(|field| size(info.number(field)));
    let footer = format!("The table files take {files} in all, and the hot tier {hot}.");
    writeln!(io::stdout(), "{}\n{footer}", survey.report()?).context("cannot print the report")
}

impl Survey {
    /// Visits the items of all pages. It rests as long as each took, to leave the server to its clients.
    fn walk(
        &mut self,
        remote: &mut Remote,
        command: (&[&str], &[&str]),
        mut visit: impl FnMut(&mut Self, &Reply) -> Result<()>,
    ) -> Result<()> {
        let (mut asked, mut sampled) = (Instant::now(), Instant::now());
        remote.walk(command, |remote, page| {
            thread::sleep(asked.elapsed().min(TRAFFIC_INTERVAL));
            page.iter().try_for_each(|item| visit(self, item))?;
            if sampled.elapsed() >= TRAFFIC_INTERVAL {
                self.add_traffic(remote)?;
                sampled = Instant::now();
            }
            asked = Instant::now();
            Ok(())
        })?;
        self.add_traffic(remote)
    }

    fn add(&mut self, name: &[u8], more: Sums) {
        let start = name.iter().take(PREFIX_LEN_MAX).enumerate();
        let separators = start.filter(|(_, byte)| self.separators.contains(byte));
        let prefix = separators.take(self.depth).last().map_or(&[][..], |(at, _)| &name[..=at]);
        if self.prefixes.len() < PREFIXES_MAX && !self.prefixes.contains_key(prefix) {
            self.prefixes.insert(prefix.to_vec(), Sums::default());
        }
        let sums = self.prefixes.get_mut(prefix).unwrap_or(&mut self.others);
        *sums = sums.and(more);
    }

    fn add_hot_collection(&mut self, item: &Reply) -> Result<()> {
        let [id, bytes] = item.fields()?;
        *self.hot_collections.entry(id.number()?).or_default() += bytes.number()?;
        Ok(())
    }

    fn add_key(&mut self, db: u32, item: &Reply) -> Result<()> {
        let [name, kind, disk_bytes, own_hot_bytes, collection] = item.fields()?;
        let (name, disk_bytes) = (name.text()?, disk_bytes.number()?);
        let hot_elements = self.hot_collections.remove(&collection.number()?).unwrap_or(0);
        let hot_bytes = own_hot_bytes.number()? + hot_elements;
        self.add(name, Sums { keys: 1, disk_bytes, hot_bytes, ..Sums::default() });
        if self.largest.len() < self.top
            || self.largest.peek().is_some_and(|Reverse(least)| least.disk_bytes < disk_bytes)
        {
            let (kind, name) = (printable(kind.text()?), printable(name));
            self.largest.push(Reverse(LargeKey { disk_bytes, hot_bytes, db, kind, name }));
            if self.largest.len() > self.top {
                self.largest.pop();
            }
        }
        Ok(())
    }

    fn add_traffic(&mut self, remote: &mut Remote) -> Result<()> {
        let reply = remote.call(&["USAGE", "TRAFFIC"])?;
        let [micros, use_count, sample] = reply.fields()?;
        self.watched += Duration::from_micros(micros.number()?);
        let uses = use_count.number()? as f64 / sample.list()?.len() as f64;
        for item in sample.list()? {
            let [name, bytes, nanos] = item.fields()?;
            let traffic_bytes = bytes.number()? as f64 * uses;
            let nanos = nanos.number()? as f64 * uses;
            self.add(name.text()?, Sums { uses, traffic_bytes, nanos, ..Sums::default() });
        }
        Ok(())
    }

    fn report(self) -> Result<String> {
        let all = self.prefixes.values().fold(self.others, |all, sums| all.and(*sums));
        let mut prefixes = Vec::from_iter(self.prefixes);
        prefixes.sort_by(|(a_name, a), (b_name, b)| {
            b.share_of(all).total_cmp(&a.share_of(all)).then(a_name.cmp(b_name))
        });
        let unlisted = prefixes.split_off(self.top.min(prefixes.len()));
        let others = unlisted.iter().fold(self.others, |others, (_, sums)| others.and(*sums));
        let mut rows = Vec::from_iter(prefixes.iter().map(|(prefix, sums)| match &prefix[..] {
            [] => ("(no prefix)".to_owned(), *sums),
            _ => (printable(prefix) + "*", *sums),
        }));
        if others.share_of(all) > 0.0 {
            rows.push(("(others)".into(), others));
        }
        rows.push(("(all)".into(), all));

        let seconds = self.watched.as_secs_f64().max(1e-6);
        let mut text = String::new();
        writeln!(text, "       Keys      Disk       Hot    Uses/s   Bytes/s    Time  Prefix")?;
        for (name, Sums { keys, disk_bytes, hot_bytes, uses, traffic_bytes, nanos }) in rows {
            let [disk, hot, traffic] =
                [disk_bytes, hot_bytes, (traffic_bytes / seconds) as u64].map(size);
            let (rate, time) = (uses / seconds, 100.0 * nanos / all.nanos.max(1.0));
            writeln!(
                text,
                "{keys:11} {disk:>9} {hot:>9} {rate:9.0} {traffic:>9} {time:6.1}%  {name}"
            )?;
        }
        writeln!(text, "\n       Disk       Hot  DB  Type       Largest keys")?;
        for Reverse(LargeKey { disk_bytes, hot_bytes, db, kind, name }) in
            self.largest.into_sorted_vec()
        {
            let [disk, hot] = [disk_bytes, hot_bytes].map(size);
            writeln!(text, "{disk:>11} {hot:>9} {db:3}  {kind:9}  {name}")?;
        }
        write!(text, "\nTraffic was watched for {seconds:.1} s.")?;
        Ok(text)
    }
}

fn size(bytes: u64) -> String {
    for_people(bytes as usize)
}
