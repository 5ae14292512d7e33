//! The keys of one kind and size, whose names and exact size depend on the run's seed.

use std::cell::{Cell, OnceCell};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::LazyLock;

use anyhow::{Context, Result};

use super::kinds::{Fill, Kind, Members};
use super::template::{Draw, Template};
use crate::data::{Text, player, user};
use crate::load::{Argument, Load};
use crate::subject::Subject;

#[derive(Clone, Copy, PartialEq)]
pub enum Size {
    Small,
    Medium,
    Large,
}

/// How much data a run has.
#[derive(Clone, Copy)]
pub struct Scale {
    pub seed: u64,
    /// About how many elements each dataset has in all, where 100 bytes of a string count as one.
    pub elements: u64,
    /// What each key's size is divided by.
    pub divisor: u64,
}

const CLIENTS_MAX: u64 = 16;
const KEYS_MIN: u64 = 16;
const BATCH: u64 = 200;

/// Values are cut from this, which is much cheaper than making each.
static TEXT: LazyLock<Vec<u8>> = LazyLock::new(|| Text(0, 4 << 20).to_vec());

pub struct Dataset {
    pub kind: &'static Kind,
    /// Such as `hash-large`.
    pub name: String,
    /// The elements, or the bytes, of each key.
    pub size: u64,
    /// Each client has as many as the others, in pairs.
    pub keys: u64,
    pub clients: u64,
    /// Counts the turns of all rows.
    pub turns: Cell<u64>,
    /// Sets these keys' names apart from those of other datasets and seeds.
    salt: u64,
    document: OnceCell<Vec<u8>>,
}

impl Size {
    pub fn name(self) -> &'static str {
        ["small", "medium", "large"][self as usize]
    }
}

impl Dataset {
    pub fn new(kind: &'static Kind, size: Size, scale: Scale) -> Self {
        let name = format!("{}-{}", kind.name, size.name());
        let mut hasher = DefaultHasher::new();
        (scale.seed, &name).hash(&mut hasher);
        let mut random = fastrand::Rng::with_seed(hasher.finish());

        let usual = kind.sizes[size as usize];
        let whole = random.u64(usual - usual / 4..=usual + usual / 4);
        let elements = match kind.fill {
            _ if kind.value_bytes.is_none() => whole / 100,
            // A command for each element takes that much longer to load.
            [Fill::Each(_), ..] => 4 * whole,
            _ => whole,
        };
        // The floor keeps the smallest keys from being very many.
        let keys = (scale.elements / elements.max(20)).max(KEYS_MIN);
        let clients = CLIENTS_MAX.min(keys / 2);
        Self {
            kind,
            name,
            size: (whole / scale.divisor).max(whole.min(8)),
            keys: keys - keys % (2 * clients),
            clients,
            turns: Cell::new(0),
            salt: ((size as u64) << 30) + random.u64(..1 << 29) + scale.divisor * keys,
            document: OnceCell::new(),
        }
    }

    pub fn describe(&self) -> String {
        let unit = if self.kind.value_bytes.is_some() { "" } else { " B" };
        format!("{} × {}{unit}", self.keys, self.size)
    }

    /// In a server that sorts its keys, those of all datasets lie among the profiles.
    pub fn key(&self, id: u64) -> impl Argument {
        (user(self.salt + id), (":", self.kind.name))
    }

    pub fn write_member(&self, key: u64, rank: u64, out: &mut Vec<u8>) {
        let id = (self.salt + key / 2 * 7919) % (1 << 24) + key % 2 * (self.size / 2) + rank;
        match self.kind.members {
            Members::Text => player(id).write(out),
            Members::Integers => (7 * id).write(out),
            Members::Sorted => ("word:", 10_000_000 + rank).write(out),
        }
    }

    pub fn value(&self, choice: u64) -> &[u8] {
        let len = self.kind.value_bytes.unwrap_or(self.size) as usize;
        &TEXT[choice as usize % (TEXT.len() - len)..][..len]
    }

    pub fn document(&self) -> &[u8] {
        self.document.get_or_init(|| {
            let mut text = r#"{"name":"Ada","orders":["#.to_vec();
            for id in 0..self.size {
                write_order(id, &mut text);
                text.push(b',');
            }
            text.pop();
            "]}".write(&mut text);
            text
        })
    }

    /// How many turns can find their data cold: one for each key, or for each part of a large one.
    pub fn cold_turns(&self) -> u64 {
        let parts = if self.kind.value_bytes.is_some() { self.size / 200 } else { 1 };
        self.keys * parts.max(1)
    }

    pub fn load(&self, subject: &mut Subject) -> Result<()> {
        for &fill in self.kind.fill {
            let (text, batch) = match fill {
                Fill::Once(text) => (text, self.size),
                Fill::Each(text) => (text, 1),
                Fill::Batches(text) | Fill::Shuffled(text) => (text, BATCH),
            };
            let template = Template::parse(text)?;
            // A turn loads a whole key, so that its commands arrive in order.
            let sent = subject.send(Load::new(4, 16).requests(self.keys), |request, turn| {
                let mut draw = Draw::new(self, turn.number);
                draw.is_shuffled = matches!(fill, Fill::Shuffled(_));
                for index in (0..self.size).step_by(batch as usize) {
                    draw.index = index;
                    draw.batch = batch.min(self.size - index);
                    draw.random = turn.random.u64(..);
                    template.write(&draw, request);
                    request.end_command();
                }
            });
            sent.with_context(|| self.name.clone())?;
        }
        Ok(())
    }
}

pub fn write_order(id: u64, out: &mut Vec<u8>) {
    ((r#"{"id":"#, id), (r#","sku":"s"#, 1_000_000 + id)).write(out);
    r#"","quantity":1,"price":19.5,"paid":true,"state":"ordered","tags":["gift","rush"]}"#
        .write(out);
}
