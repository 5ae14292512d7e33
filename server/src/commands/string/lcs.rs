//! The longest common subsequence of two strings.

use thermocline_storage::types::StringValue;

use super::LEN_MAX;
use crate::commands::prelude::*;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::read("lcs", -3, lcs).keys(&[Keys::span(1, 2, 1, Access::Read)]).doc(
        "key1 key2 [LEN] [IDX] [MINMATCHLEN min-match-len] [WITHMATCHLEN]",
        "Finds the longest common subsequence of two strings.",
        "O(product of the lengths)",
    ),
];

/// The most cells in the dynamic-programming table. The limit is Redis's, where a cell takes four
/// bytes; here it takes one bit.
const CELLS_MAX: u64 = LEN_MAX / 4;

/// A stretch that both strings have: where it starts in each, and its length.
struct Match {
    starts: [usize; 2],
    len: usize,
}

fn lcs(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let mut open = || -> Outcome<StringValue> {
        let entry = view.open(args.bytes()?)?;
        StringValue::of(entry)
            .map_err(|_| "ERR The specified keys must contain string values".into())
    };
    let (a, b) = (open()?, open()?);
    let mut wants_len = false;
    let mut wants_indexes = false;
    let mut with_lens = false;
    let mut len_min = 0;
    while let Some(keyword) = args.keyword() {
        match &*keyword {
            b"LEN" => wants_len = true,
            b"IDX" => wants_indexes = true,
            b"WITHMATCHLEN" => with_lens = true,
            b"MINMATCHLEN" => len_min = args.integer()?.max(0) as usize,
            _ => return Err(Error::SYNTAX),
        }
    }
    if wants_len && wants_indexes {
        return Err("ERR If you want both the length and indexes, please just use IDX.".into());
    }
    let cells = (a.len() + 1) * (b.len() + 1);
    if cells > CELLS_MAX {
        return Err(
            "ERR Insufficient memory, transient memory for LCS exceeds proto-max-bulk-len".into()
        );
    }
    view.spend(cells / 64)?;
    let a = a.bytes(view)?;
    let b = b.bytes(view)?;
    let mut matches = common_stretches(&a, &b);
    let len: usize = matches.iter().map(|found| found.len).sum();
    if wants_len {
        out.integer(len);
    } else if wants_indexes {
        matches.retain(|found| found.len >= len_min);
        out.map(2);
        out.bulk("matches");
        reply_matches(&matches, with_lens, out);
        out.bulk("len");
        out.integer(len);
    } else {
        out.begin_bulk(len as u64);
        for found in matches.iter().rev() {
            out.raw(&a[found.starts[0]..][..found.len]);
        }
        out.end_bulk();
    }
    Ok(())
}

fn reply_matches(matches: &[Match], with_lens: bool, out: &mut Output) {
    out.array(matches.len() as u64);
    for found in matches {
        out.array(2 + u64::from(with_lens));
        for start in found.starts {
            out.array(2);
            out.integer(start);
            out.integer(start + found.len - 1);
        }
        if with_lens {
            out.integer(found.len);
        }
    }
}

/// The subsequence, last stretch first. Among equals it is the one that Redis picks.
fn common_stretches(a: &[u8], b: &[u8]) -> Vec<Match> {
    // For each pair of prefixes that end differently: whether dropping `a`'s last byte is better.
    let mut drops_a = vec![0u64; (a.len() * b.len()).div_ceil(64)];
    // The table is filled along the shorter string, whose length the limit keeps within a u16.
    let is_swapped = a.len() < b.len();
    let (long, short) = if is_swapped { (b, a) } else { (a, b) };
    let mut lens = vec![0u16; short.len() + 1];
    for (row, long_byte) in long.iter().enumerate() {
        let mut diagonal = 0;
        for (column, short_byte) in short.iter().enumerate() {
            let above = lens[column + 1];
            let left = lens[column];
            lens[column + 1] = if long_byte == short_byte { diagonal + 1 } else { above.max(left) };
            diagonal = above;
            let (cell, is_better) = match is_swapped {
                true => (column * b.len() + row, left > above),
                false => (row * b.len() + column, above > left),
            };
            drops_a[cell / 64] |= u64::from(is_better) << (cell % 64);
        }
    }

    let mut matches = Vec::<Match>::new();
    let mut i = a.len();
    let mut j = b.len();
    while i > 0 && j > 0 {
        let cell = (i - 1) * b.len() + j - 1;
        if a[i - 1] == b[j - 1] {
            let len = matches.pop_if(|last| last.starts == [i, j]).map_or(0, |last| last.len) + 1;
            (i, j) = (i - 1, j - 1);
            matches.push(Match { starts: [i, j], len });
        } else if drops_a[cell / 64] >> (cell % 64) & 1 == 1 {
            i -= 1;
        } else {
            j -= 1;
        }
    }
    matches
}
