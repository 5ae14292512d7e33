//! Creating filters, and adding and testing items.

use thermocline_proto::bloom::{Chain, Flaw};
use thermocline_proto::number::{parse_f64, parse_i64};
use thermocline_storage::types::{Addition, Bloom};
use thermocline_storage::{Entry, Kind};

use super::{NOT_FOUND, TOO_LARGE};
use crate::commands::prelude::*;

const INSERT_SYNTAX: &str = "key [CAPACITY capacity] [ERROR error] [EXPANSION expansion] \
    [NOCREATE] [NONSCALING] ITEMS item [item ...]";

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::write("bf.reserve", -4, reserve).emits("bf.reserve").grows().fast()
        .doc("key error-rate capacity [EXPANSION expansion] [NONSCALING]", "Creates an empty filter.", "O(1)"),
    Command::write("bf.add", 3, add).emits("bf.add").grows().also_reads()
        .doc("key item", "Adds an item, and tells whether it is new.", "O(probes), read together"),
    Command::write("bf.madd", -3, madd).emits("bf.madd").grows().also_reads()
        .doc("key item [item ...]", "Adds items, and tells which are new.", "O(items × probes), read together"),
    Command::write("bf.insert", -4, insert).emits("bf.insert").grows().also_reads()
        .doc(INSERT_SYNTAX, "Adds items, and says how to create the filter if there is none.", "O(items × probes), read together"),
    Command::read("bf.exists", 3, exists)
        .doc("key item", "Tells whether an item may have been added.", "O(probes), read together"),
    Command::read("bf.mexists", -3, mexists)
        .doc("key item [item ...]", "Tells which items may have been added.", "O(items × probes), read together"),
];

const CAPACITY_MAX: i64 = 1 << 30;
const EXPANSION_MAX: i64 = 1 << 15;

/// A higher error rate is accepted, and lowered to this.
const ERROR_RATE_MAX: f64 = 0.25;

/// How to create a filter.
struct Shape {
    error_rate: f64,
    capacity: i64,
    expansion: i64,
    is_scaling: bool,
}

impl Shape {
    const DEFAULT: Self = Self { error_rate: 0.01, capacity: 100, expansion: 2, is_scaling: true };

    fn read_error_rate(&mut self, argument: &[u8]) -> Outcome {
        let rate = parse_f64(argument).ok_or("ERR bad error rate")?;
        if rate <= 0.0 || rate >= 1.0 {
            return Err("ERR error rate must be in the range (0.000000, 1.000000)".into());
        }
        self.error_rate = rate.min(ERROR_RATE_MAX);
        Ok(())
    }

    fn read_capacity(&mut self, argument: &[u8]) -> Outcome {
        self.capacity = parse_i64(argument).ok_or("ERR bad capacity")?;
        if !(1..=CAPACITY_MAX).contains(&self.capacity) {
            return Err(format!("ERR capacity must be in the range [1, {CAPACITY_MAX}]").into());
        }
        Ok(())
    }

    fn read_expansion(&mut self, argument: &[u8]) -> Outcome {
        self.expansion = parse_i64(argument).ok_or("ERR bad expansion")?;
        if !(0..=EXPANSION_MAX).contains(&self.expansion) {
            return Err(format!("ERR expansion must be in the range [0, {EXPANSION_MAX}]").into());
        }
        Ok(())
    }

    fn create(&self, txn: &mut Txn<'_>, entry: Entry) -> Outcome<Bloom> {
        let is_scaling = self.is_scaling && self.expansion > 0;
        match Chain::new(self.capacity as u64, self.error_rate, self.expansion as u32, is_scaling) {
            Ok(chain) => Ok(Bloom::create(txn, entry, chain)?),
            Err(Flaw::TooLarge) => Err(TOO_LARGE),
            Err(Flaw::Invalid | Flaw::Outdated) => Err("ERR could not create filter".into()),
        }
    }

    #[inline]
    fn open_or_create(&self, txn: &mut Txn<'_>, key: &[u8]) -> Outcome<Bloom> {
        let entry = txn.open(key)?;
        if entry.exists() { Bloom::of(entry)?.ok_or(NOT_FOUND) } else { self.create(txn, entry) }
    }
}

fn reserve(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    if args.len() > 6 {
        return Err(Error::Arity);
    }
    let key = args.bytes()?;
    let mut shape = Shape::DEFAULT;
    shape.read_error_rate(args.bytes()?)?;
    shape.read_capacity(args.bytes()?)?;
    let mut is_expanding = false;
    while let Some(keyword) = args.keyword() {
        match &*keyword {
            b"NONSCALING" => shape.is_scaling = false,
            b"EXPANSION" => {
                shape.read_expansion(args.next().ok_or("ERR no expansion")?)?;
                is_expanding = shape.expansion > 0;
            }
            // RedisBloom ignores other words, so a primary may pass them on.
            _ if txn.is_applying() => {}
            _ => return Err(Error::SYNTAX),
        }
    }
    if is_expanding && !shape.is_scaling {
        return Err("ERR Nonscaling filters cannot expand".into());
    }
    let entry = txn.open(key)?;
    if Bloom::of(entry.clone())?.is_some() {
        return Err("ERR item exists".into());
    }
    shape.create(txn, entry)?;
    out.ok();
    Ok(())
}

/// Tells whether the item was new, or else why there is no room for it.
fn verdict(view: &View<'_>, addition: Addition) -> Result<bool, &'static str> {
    match addition {
        Addition::Added => Ok(true),
        Addition::Present => Ok(false),
        // RedisBloom passes on the additions that it has refused, which must not end the link.
        _ if view.is_applying() => Ok(false),
        Addition::Full => Err("ERR non scaling filter is full"),
        Addition::CannotGrow => Err("ERR problem inserting into filter"),
    }
}

fn add(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let mut bloom = Shape::DEFAULT.open_or_create(txn, args.bytes()?)?;
    let addition = bloom.add(txn, args.bytes()?)?;
    out.boolean(verdict(txn, addition)?);
    Ok(())
}

fn madd(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let bloom = Shape::DEFAULT.open_or_create(txn, args.bytes()?)?;
    add_all(txn, bloom, args, out)
}

/// As in RedisBloom, an option is known by as many letters as tell it from the others.
fn insert(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key = args.bytes()?;
    let mut shape = Shape::DEFAULT;
    let mut may_create = true;
    loop {
        let keyword = args.keyword().ok_or(Error::Arity)?;
        match *keyword {
            [b'I', ..] => break,
            [b'E', b'R', ..] => shape.read_error_rate(args.next().ok_or(Error::Arity)?)?,
            [b'E', ..] => shape.read_expansion(args.next().ok_or(Error::Arity)?)?,
            [b'C', ..] => shape.read_capacity(args.next().ok_or(Error::Arity)?)?,
            [b'N', _, b'C', ..] => may_create = false,
            [b'N', ..] => shape.is_scaling = false,
            _ => return Err("ERR Unknown argument received".into()),
        }
    }
    if args.is_empty() {
        return Err(Error::Arity);
    }
    let bloom =
        if may_create { shape.open_or_create(txn, key)? } else { super::open_existing(txn, key)? };
    add_all(txn, bloom, args, out)
}

/// Replies for each item, up to the first for which a filter that does not scale has no room.
fn add_all(txn: &mut Txn<'_>, mut bloom: Bloom, mut items: Args<'_>, out: &mut Output) -> Outcome {
    txn.expect_work(items.len() as u64)?;
    out.deferred(Aggregate::Array, |out| {
        let mut count = 0;
        while !items.is_empty() {
            let batch_len = bloom.batch_len();
            bloom.prefetch(txn, items.clone().take(batch_len))?;
            for item in items.by_ref().take(batch_len) {
                let addition = bloom.add(txn, item)?;
                match verdict(txn, addition) {
                    Ok(is_new) => out.boolean(is_new),
                    Err(reason) => out.error(reason),
                }
                count += 1;
                if addition == Addition::Full {
                    return Ok(count);
                }
            }
        }
        Ok(count)
    })
}

/// As in RedisBloom, a key of another type has no items.
#[inline]
fn open_to_test(view: &mut View<'_>, key: &[u8]) -> Outcome<Option<Bloom>> {
    let entry = view.open(key)?;
    Ok(if entry.kind() == Some(Kind::Bloom) { Bloom::of(entry)? } else { None })
}

fn exists(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    match open_to_test(view, args.bytes()?)? {
        Some(bloom) => out.boolean(bloom.contains(view, args.bytes()?)?),
        None => out.boolean(false),
    }
    Ok(())
}

fn mexists(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let bloom = open_to_test(view, args.bytes()?)?;
    view.expect_work(args.len() as u64)?;
    out.array(args.len() as u64);
    let Some(bloom) = bloom else {
        args.for_each(|_| out.boolean(false));
        return Ok(());
    };
    let batch_len = bloom.batch_len();
    while !args.is_empty() {
        bloom.prefetch(view, args.clone().take(batch_len))?;
        for item in args.by_ref().take(batch_len) {
            out.boolean(bloom.contains(view, item)?);
        }
    }
    Ok(())
}
