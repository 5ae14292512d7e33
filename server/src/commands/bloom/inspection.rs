//! A filter's figures, and its bits in chunks.

use thermocline_proto::bloom::{Chain, Flaw};
use thermocline_proto::number::parse_i64;
use thermocline_storage::types::Bloom;

use super::{NOT_FOUND, TOO_LARGE, open_existing};
use crate::commands::prelude::*;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::read("bf.card", 2, card).fast()
        .doc("key", "Returns how many items were new when they were added.", "O(1)"),
    Command::read("bf.info", -2, info).fast()
        .doc("key [CAPACITY | SIZE | FILTERS | ITEMS | EXPANSION]", "Returns a filter's figures.", "O(1)"),
    Command::read("bf.debug", 2, debug)
        .doc("key", "Describes each of the filters by which a key has scaled.", "O(1)"),
    Command::read("bf.scandump", 3, scandump)
        .doc("key iterator", "Returns a filter's header, and then its bits, up to 16 MB at a time.", "O(bytes returned), read in order"),
    Command::write("bf.loadchunk", 4, loadchunk).emits("bf.loadchunk").grows()
        .doc("key iterator data", "Restores a filter from what BF.SCANDUMP returned.", "O(bytes given)"),
];

/// The bytes that RedisBloom counts for a chain and for each of its filters, besides their bits.
const CHAIN_OVERHEAD: u64 = 32;
const FILTER_OVERHEAD: u64 = 64;

const DUMPED_LEN_MAX: u64 = 16 << 20;

/// The iterator that goes with the header. That of a chunk is this much more than the chunk's end.
const HEADER_ITERATOR: u64 = 1;

const BAD_DATA: Error = Error::fixed("ERR received bad data");

fn card(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let bloom = Bloom::of(view.open(args.bytes()?)?)?;
    out.integer(bloom.map_or(0, |bloom| bloom.chain().items()));
    Ok(())
}

fn info(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    if args.len() > 2 {
        return Err(Error::Arity);
    }
    let bloom = open_existing(view, args.bytes()?)?;
    let chain = bloom.chain();
    let filters = chain.filters.len() as u64;
    let figures = [
        ("CAPACITY", "Capacity", Some(chain.capacity())),
        ("SIZE", "Size", Some(CHAIN_OVERHEAD + filters * FILTER_OVERHEAD + chain.bytes())),
        ("FILTERS", "Number of filters", Some(filters)),
        ("ITEMS", "Number of items inserted", Some(chain.items())),
        ("EXPANSION", "Expansion rate", chain.is_scaling().then_some(chain.expansion.into())),
    ];
    let mut shown = &figures[..];
    if let Some(wanted) = args.keyword() {
        let figure = figures.iter().find(|(keyword, ..)| keyword.as_bytes() == &*wanted);
        shown = std::slice::from_ref(figure.ok_or("ERR Invalid information value")?);
    }
    let has_titles = shown.len() > 1 || out.is_resp3();
    out.aggregate(if has_titles { Aggregate::Map } else { Aggregate::Array }, shown.len() as u64);
    for (_, title, figure) in shown {
        if has_titles {
            out.status(title);
        }
        match figure {
            Some(figure) => out.integer(*figure),
            None => out.null(),
        }
    }
    Ok(())
}

fn debug(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let bloom = open_existing(view, args.bytes()?)?;
    let chain = bloom.chain();
    out.array(1 + chain.filters.len() as u64);
    out.bulk(format!("size:{}", chain.items()));
    for filter in &chain.filters {
        out.bulk(format!(
            "bytes:{} bits:{} hashes:{} hashwidth:64 capacity:{} size:{} ratio:{}",
            filter.bytes,
            filter.bytes * 8,
            filter.hashes,
            filter.capacity,
            filter.items,
            format_rate(filter.error_rate),
        ));
    }
    Ok(())
}

/// Prints a number between 0 and 1 as C's `%g` does.
fn format_rate(rate: f64) -> String {
    let rounded: f64 = format!("{rate:.5e}").parse().unwrap_or(rate);
    let scientific = format!("{rounded:e}");
    match scientific.split_once("e-") {
        Some((digits, exponent)) if rounded < 1e-4 => format!("{digits}e-{exponent:0>2}"),
        _ => rounded.to_string(),
    }
}

fn iterator(argument: &[u8]) -> Outcome<i64> {
    Ok(parse_i64(argument).ok_or("ERR Second argument must be numeric")?)
}

fn scandump(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let bloom = open_existing(view, args.bytes()?)?;
    let iterator = iterator(args.bytes()?)?;
    out.array(2);
    if iterator == 0 {
        out.integer(HEADER_ITERATOR);
        out.bulk(bloom.chain().header());
        return Ok(());
    }
    let offset = u64::try_from(iterator).ok().map(|iterator| iterator - HEADER_ITERATOR);
    let Some(rest) = offset.and_then(|offset| bloom.chain().rest_of_filter(offset)) else {
        out.integer(0);
        out.bulk("");
        return Ok(());
    };
    let end = rest.end.min(rest.start + DUMPED_LEN_MAX);
    out.integer(end + HEADER_ITERATOR);
    out.begin_bulk(end - rest.start);
    bloom.read(view, rest.start..end, |piece| {
        out.raw(piece);
        out.check()
    })?;
    out.end_bulk();
    Ok(())
}

fn loadchunk(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key = args.bytes()?;
    let iterator = u64::try_from(iterator(args.bytes()?)?).unwrap_or(0);
    let data = args.bytes()?;
    let entry = txn.open(key)?;
    match Bloom::of(entry.clone())? {
        None if iterator == HEADER_ITERATOR => {
            let chain = Chain::from_header(data).map_err(|flaw| match flaw {
                Flaw::Invalid => BAD_DATA,
                Flaw::Outdated => "ERR the filter is of an early RedisBloom".into(),
                Flaw::TooLarge => TOO_LARGE,
            })?;
            Bloom::create(txn, entry, chain)?;
        }
        None => return Err(NOT_FOUND),
        Some(mut bloom) => {
            let len = data.len() as u64;
            let offset = iterator.checked_sub(len + HEADER_ITERATOR).ok_or(BAD_DATA)?;
            let rest = bloom.chain().rest_of_filter(offset);
            if offset + len > rest.ok_or("ERR invalid offset - no link found")?.end {
                return Err("ERR invalid chunk - Too big for current filter".into());
            }
            bloom.write(txn, offset, data)?;
        }
    }
    out.ok();
    Ok(())
}
