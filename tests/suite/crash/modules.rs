//! Workloads for the types that Redis has in modules.

use anyhow::{Result, ensure};
use fastrand::Rng;
use thermocline_tests::{Client, Reply};

use super::Workload;
use super::modelled::{Changes, Modelled, State};

pub fn workloads() -> Vec<Box<dyn Workload>> {
    vec![Modelled::boxed("a Bloom filter", write_filter, read_filter)]
}

const ITEMS: u32 = 1500;

/// The filter scales, and its error rate is too low for a false positive to happen.
fn write_filter(state: &State, rng: &mut Rng) -> (String, Changes) {
    if rng.u32(..400) == 0 {
        return ("DEL filter".into(), state.keys().map(|item| (item.clone(), None)).collect());
    }
    let items: Vec<_> = (0..rng.u8(1..4)).map(|_| rng.u32(..ITEMS).to_string()).collect();
    let line = format!("BF.INSERT filter ERROR 1e-12 CAPACITY 200 ITEMS {}", items.join(" "));
    (line, items.into_iter().map(|item| (item, Some(String::new()))).collect())
}

fn read_filter(client: &mut Client) -> Result<State> {
    let items: Vec<_> = (0..ITEMS).map(|item| item.to_string()).collect();
    let replies = client.call(&[&["BF.MEXISTS".into(), "filter".into()], &items[..]].concat())?;
    let mut state = State::new();
    for (item, reply) in items.into_iter().zip(replies.items()?) {
        if *reply == Reply::Integer(1) {
            state.insert(item, String::new());
        }
    }
    let count = client.run("BF.CARD filter")?.integer()?;
    ensure!(count == state.len() as i64, "it counts {count} items, but has {}", state.len());
    Ok(state)
}
