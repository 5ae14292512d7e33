//! HyperLogLogs, which are strings.

use thermocline_proto::hyperloglog::{Invalid, LEN_READ_MAX, Sketch, Union};
use thermocline_storage::types::StringValue;

use crate::commands::prelude::*;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::write("pfadd", -2, pfadd).emits("pfadd").fast().grows()
        .doc("key [element ...]", "Adds elements, and tells whether the estimate may have changed.", "O(elements)"),
    Command::caching_read("pfcount", -2, pfcount).keys(&[Keys::from(1, Access::Read)])
        .doc("key [key ...]", "Estimates the number of distinct elements.", "O(keys), read together"),
    Command::write("pfmerge", -2, pfmerge)
        .emits("pfadd").grows().keys(&[Keys::at(1, Access::ReadWrite), Keys::from(2, Access::Read)]).counts_lookups()
        .doc("destination [key ...]", "Adds the elements of other HyperLogLogs.", "O(keys), read together"),
];

pub const PRIMARY_ONLY: &[Command] = &[Command::write("pfdebug", 3, pfdebug)
    .emits("pfdebug")
    .keys(&[Keys::at(2, Access::ReadWrite)])];

/// Scanning this many bytes of registers counts as one unit of work, like finding a row.
const BYTES_PER_WORK: usize = 256;

impl From<Invalid> for Error {
    fn from(invalid: Invalid) -> Self {
        invalid.to_string().into()
    }
}

/// Reads a string as a HyperLogLog. A missing key gives an empty one.
fn sketch<'t>(view: &mut View<'_>, text: &'t StringValue) -> Outcome<Sketch<'t>> {
    if !text.exists() {
        return Ok(Sketch::created());
    }
    Ok(Sketch::parse(text.head(view, LEN_READ_MAX as u64)?)?)
}

/// Counts `passes` scans of the registers towards the command's work limit.
fn spend(view: &mut View<'_>, sketch: &Sketch<'_>, passes: usize) -> Outcome {
    Ok(view.spend((passes * sketch.bytes().len() / BYTES_PER_WORK) as u64)?)
}

/// Runs `change` on a key's HyperLogLog, and stores whatever that changed.
fn update<T>(
    txn: &mut Txn<'_>,
    text: StringValue,
    change: impl FnOnce(&mut Txn<'_>, &mut Sketch<'_>) -> Outcome<T>,
) -> Outcome<T> {
    let mut sketch = sketch(txn, &text)?;
    let result = change(txn, &mut sketch)?;
    if let Some(sketch) = sketch.into_changed() {
        text.patch(txn, sketch.bytes(), sketch.edits())?;
    }
    Ok(result)
}

fn pfadd(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let text = StringValue::open(txn, args.bytes()?)?;
    let mut is_changed = !text.exists();
    update(txn, text, |txn, sketch| {
        for element in args {
            txn.spend(1 + (element.len() / 1024) as u64)?;
            spend(txn, sketch, usize::from(!sketch.is_dense()))?;
            is_changed |= sketch.add(element, txn.options().sparse_hyperloglog_size)?;
        }
        if is_changed && sketch.cached_estimate().is_some() {
            sketch.mark_stale();
        }
        out.flag(is_changed);
        Ok(())
    })
}

fn union(view: &mut View<'_>, keys: Args<'_>) -> Outcome<Union> {
    view.prefetch_keys(keys.clone())?;
    let mut union = Union::default();
    for key in keys {
        let text = StringValue::open(view, key)?;
        let sketch = sketch(view, &text)?;
        spend(view, &sketch, 1)?;
        union.add(&sketch)?;
    }
    Ok(union)
}

fn pfcount(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    if args.len() > 1 {
        out.integer(union(txn, args)?.estimate());
        return Ok(());
    }
    let text = StringValue::open(txn, args.bytes()?)?;
    if !text.exists() {
        out.integer(0);
        return Ok(());
    }
    let estimate = |txn: &mut Txn<'_>, sketch: &mut Sketch<'_>| match sketch.cached_estimate() {
        Some(estimate) => Ok(estimate),
        None => spend(txn, sketch, 1).and_then(|()| Ok(sketch.estimate()?)),
    };
    // The cached estimate is part of the value, so a read-only transaction, as on a replica, must
    // not update it.
    let estimate = match txn.is_read_only() {
        true => sketch(txn, &text).and_then(|mut sketch| estimate(txn, &mut sketch)),
        false => update(txn, text, estimate),
    };
    estimate.map(|estimate| out.integer(estimate))
}

fn pfmerge(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let union = union(txn, args.clone())?;
    let text = StringValue::of(txn.open_target(args.bytes()?)?)?;
    update(txn, text, |txn, sketch| {
        sketch.absorb(&union, txn.options().sparse_hyperloglog_size)?;
        spend(txn, sketch, 1)
    })?;
    out.ok();
    Ok(())
}

/// Makes a sparse HyperLogLog dense. A primary propagates `PFDEBUG` only if it did that.
fn pfdebug(txn: &mut Txn<'_>, mut args: Args<'_>, _: &mut Output) -> Outcome {
    if !args.eat("GETREG") && !args.eat("TODENSE") {
        return Err(Error::SYNTAX);
    }
    let text = StringValue::open(txn, args.bytes()?)?;
    if !text.exists() {
        return Err("ERR The specified key does not exist".into());
    }
    update(txn, text, |_, sketch| Ok(sketch.turn_dense()?))
}
