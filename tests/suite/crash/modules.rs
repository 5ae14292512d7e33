//! Workloads for the types that Redis has in modules.

use anyhow::{Result, ensure};
use fastrand::Rng;
use thermocline_tests::{Client, Reply};

use super::Workload;
use super::modelled::{Changes, Modelled, State, fresh_value};

pub fn workloads() -> Vec<Box<dyn Workload>> {
    vec![
        Modelled::boxed("a Bloom filter", write_filter, read_filter),
        Modelled::boxed("a document", write_document, read_document),
    ]
}

const ITEMS: u32 = 1500;

/// The filter scales. New items come in one order, in which none is a false positive: some other orders
/// have one, however low the error rate.
fn write_filter(state: &State, rng: &mut Rng) -> (String, Changes) {
    if rng.u32(..400) == 0 {
        return ("DEL filter".into(), state.keys().map(|item| (item.clone(), None)).collect());
    }
    let next = state.len() as u32;
    let numbers = (next..next + rng.u32(..3)).filter(|number| *number < ITEMS);
    let items: Vec<_> =
        numbers.chain([rng.u32(..=next.min(ITEMS - 1))]).map(|it| it.to_string()).collect();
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

/// The document is one object of strings, which grows too large for a row and shrinks again.
fn write_document(state: &State, rng: &mut Rng) -> (String, Changes) {
    let name = format!("m{}", rng.u32(..1000));
    let value = fresh_value(rng);
    match (rng.u32(..1000), state.get(&name)) {
        (0, _) => ("JSON.DEL document".into(), state.keys().map(|it| (it.clone(), None)).collect()),
        (1..300, _) => (format!("JSON.DEL document $.{name}"), vec![(name, None)]),
        (300..600, Some(old)) => {
            let line = format!("JSON.STRAPPEND document $.{name} '\"{value}\"'");
            (line, vec![(name, Some(old.clone() + &value))])
        }
        _ => {
            let patch: State =
                (0..8).map(|_| (format!("m{}", rng.u32(..1000)), fresh_value(rng))).collect();
            let line = format!("JSON.MERGE document $ '{patch:?}'");
            (line, patch.into_iter().map(|(name, value)| (name, Some(value))).collect())
        }
    }
}

fn read_document(client: &mut Client) -> Result<State> {
    let reply = client.run("JSON.RESP document")?;
    if reply.is_null() {
        return Ok(State::new());
    }
    let members = reply.items()?[1..].chunks(2);
    members.map(|member| Ok((member[0].text()?.into(), member[1].text()?.into()))).collect()
}
