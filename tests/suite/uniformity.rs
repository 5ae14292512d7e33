//! Random picks favour no member, whatever the collection's form and history.
//!
//! The server draws its own seeds, so each chi-squared test is set at a level where a fair server
//! fails it less than once in a billion runs.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use thermocline_tests::server::Settings;
use thermocline_tests::{Client, Program, Reply, Server};

use crate::support::{NO_FSYNC, TINY, fill, seed};

const MEMBERS: usize = 60;
const DRAWS: usize = 12_000;
const DRAWS_PER_ROUND: usize = 20;

struct Collection {
    add: &'static str,
    /// What follows `add` for one member.
    element: fn(usize) -> [String; 2],
    list: &'static str,
    /// Removes and returns random members.
    pop: fn(&mut Client, usize) -> Result<()>,
    picks: &'static [&'static str],
}

const COLLECTIONS: &[Collection] = &[
    Collection {
        add: "SADD k",
        element: |number| [number.to_string(), number.to_string()],
        list: "SMEMBERS k",
        pop: |client, count| client.run(&format!("SPOP k {count}"))?.items().map(drop),
        picks: &["SRANDMEMBER", "SPOP"],
    },
    Collection {
        add: "HSET k",
        element: |number| [format!("m{number}"), "value".into()],
        list: "HKEYS k",
        pop: |client, count| pick_and_remove(client, "HRANDFIELD", "HDEL k", count),
        picks: &["HRANDFIELD"],
    },
    Collection {
        add: "ZADD k",
        element: |number| [(number % 7).to_string(), format!("m{number}")],
        list: "ZRANGE k 0 -1",
        pop: |client, count| {
            client.run(&format!("ZPOPMIN k {}", count / 2))?.items()?;
            pick_and_remove(client, "ZRANDMEMBER", "ZREM k", count - count / 2)
        },
        picks: &["ZRANDMEMBER"],
    },
];

#[test]
fn when_packed() -> Result<()> {
    picks_are_uniform(&[], 0)
}

#[test]
fn when_sub_keyed() -> Result<()> {
    picks_are_uniform(TINY, 0)
}

#[test]
fn after_many_pops() -> Result<()> {
    picks_are_uniform(TINY, 3000)
}

#[test]
fn a_bias_of_a_third_would_be_noticed() -> Result<()> {
    let (mut rng, mut counts) = (Rng::with_seed(seed()?), [0; MEMBERS]);
    // The first half of the members have four chances each, and the others two.
    (0..DRAWS).for_each(|_| counts[rng.usize(..MEMBERS * 3 / 2) % MEMBERS] += 1);
    assert!(check_chi_squared(counts.into_iter()).is_err());
    Ok(())
}

fn picks_are_uniform(settings: Settings, popped: usize) -> Result<()> {
    let server = Server::start(Program::Thermocline, &[settings, NO_FSYNC].concat())?;
    let (mut client, mut rng) = (server.client()?, Rng::with_seed(seed()?));
    for collection in COLLECTIONS {
        client.run_ok("FLUSHDB")?;
        let mut numbers: Vec<_> = (0..MEMBERS + popped).collect();
        rng.shuffle(&mut numbers);
        fill(&mut client, collection.add, numbers.into_iter().map(collection.element))?;
        (0..popped / 50).try_for_each(|_| (collection.pop)(&mut client, 50))?;
        let members = client.run(collection.list)?.items()?.to_vec();
        assert_eq!(members.len(), MEMBERS);
        for &pick in collection.picks {
            let mut forms = vec![
                vec![format!("{pick} k"); DRAWS_PER_ROUND],
                vec![format!("{pick} k {DRAWS_PER_ROUND}")],
            ];
            forms.extend((pick != "SPOP").then(|| vec![format!("{pick} k -{DRAWS_PER_ROUND}")]));
            for round in forms {
                draw(&mut client, &round, &members).with_context(|| round[0].clone())?;
            }
        }
    }
    Ok(())
}

/// Runs the commands of `round` over and over, and puts back whatever they pop.
fn draw(client: &mut Client, round: &[String], members: &[Reply]) -> Result<()> {
    let mut counts: BTreeMap<_, _> = members.iter().map(|member| (member.clone(), 0)).collect();
    let commands: Vec<Vec<_>> = round.iter().map(|line| line.split(' ').collect()).collect();
    for _ in 0..DRAWS / DRAWS_PER_ROUND {
        let replies = Reply::Array(client.pipeline(&commands)?);
        assert_eq!(replies.leaves().len(), DRAWS_PER_ROUND);
        for pick in replies.leaves() {
            *counts.get_mut(pick).with_context(|| format!("{pick} is no member"))? += 1;
        }
        if commands[0][0] == "SPOP" {
            send_back(client, "SADD k", &replies)?;
        }
    }
    check_chi_squared(counts.into_values())
}

fn pick_and_remove(client: &mut Client, pick: &str, remove: &str, count: usize) -> Result<()> {
    let picks = client.run(&format!("{pick} k {count}"))?;
    send_back(client, remove, &picks)
}

fn send_back(client: &mut Client, prefix: &str, picks: &Reply) -> Result<()> {
    let picks = picks.leaves().into_iter().map(|pick| Ok([pick.text()?.to_owned()]));
    fill(client, prefix, picks.collect::<Result<Vec<_>>>()?)
}

/// With k degrees of freedom, the statistic exceeds k + 2√(kx) + 2x with a chance below e^-x.
/// Picks that cannot repeat only make it smaller.
fn check_chi_squared(counts: impl Iterator<Item = u32>) -> Result<()> {
    let (expected, k, x) = ((DRAWS / MEMBERS) as f64, (MEMBERS - 1) as f64, 21.0);
    let statistic: f64 = counts.map(|count| (f64::from(count) - expected).powi(2) / expected).sum();
    let bound = k + 2.0 * (k * x).sqrt() + 2.0 * x;
    ensure!(statistic < bound, "chi-squared is {statistic:.0}, above {bound:.0}");
    Ok(())
}

/// Keys with one hash tag share a cluster slot, and so lie in a tiny part of the keyspace.
#[test]
fn randomkey_is_fair_within_and_beside_hash_tags() -> Result<()> {
    const PICKS: usize = 3000;
    let server = Server::start(Program::Thermocline, NO_FSYNC)?;
    let mut client = server.client()?;
    let groups = [("{large}", 6000), ("{small}", 1000), ("plain", 3000)];
    for (prefix, count) in groups {
        fill(&mut client, "MSET", (0..count).map(|it| [format!("{prefix}{it}"), "v".into()]))?;
        client.run("RANDOMKEY")?;
    }
    client.run_ok("DEBUG EVICT")?;
    let picks = client.pipeline([["RANDOMKEY"]; PICKS])?;
    for (prefix, count) in groups {
        let is_in_group = |pick: &&Reply| pick.text().is_ok_and(|it| it.starts_with(prefix));
        let mut own = Vec::from_iter(picks.iter().filter(is_in_group));
        // The size of a tag is only estimated, to within a fifth or so.
        let fair = PICKS * count / 10_000;
        assert!((fair / 3..fair * 3).contains(&own.len()), "{prefix} got {} picks", own.len());
        let len = own.len();
        own.sort();
        own.dedup();
        assert!(own.len() > len / 2, "{prefix}: {} distinct keys in {len} picks", own.len());
    }
    Ok(())
}
