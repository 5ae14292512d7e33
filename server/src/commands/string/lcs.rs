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

/// Tells, for a byte of `a` and one of `b`, whether the prefixes that end with them have more in common
/// than they would without that byte of `b`.
///
/// This is the bit-parallel form of the usual table, with 64 bytes of the longer string in a word.
fn gains(a: &[u8], b: &[u8]) -> impl Fn(usize, usize) -> bool + use<> {
    let is_b_long = a.len() < b.len();
    let (long, short) = if is_b_long { (b, a) } else { (a, b) };
    let mut table = Vec::with_capacity(long.len().div_ceil(64) * short.len());
    let mut carries = vec![false; short.len()];
    let mut places = [0u64; 256];
    for stretch in long.chunks(64) {
        stretch.iter().zip(0..).for_each(|(byte, bit)| places[usize::from(*byte)] |= 1 << bit);
        // A bit is clear where its byte of the longer string is a gain. A carry out of it means that
        // the latest byte of the shorter string is one.
        let mut level = u64::MAX;
        for (byte, carry) in short.iter().zip(&mut carries) {
            let matching = level & places[usize::from(*byte)];
            let (sum, carry_out) = level.carrying_add(matching, *carry);
            let carried = matching | (level & !sum);
            level = sum | (level & !matching);
            *carry = carry_out;
            table.push(if is_b_long { !level } else { carried });
        }
        stretch.iter().for_each(|byte| places[usize::from(*byte)] = 0);
    }
    let short_len = short.len();
    move |in_a, in_b| {
        let (in_long, in_short) = if is_b_long { (in_b, in_a) } else { (in_a, in_b) };
        table[in_long / 64 * short_len + in_short] >> (in_long % 64) & 1 == 1
    }
}

/// The subsequence, last stretch first. Among equals it is the one that Redis picks.
fn common_stretches(a: &[u8], b: &[u8]) -> Vec<Match> {
    let is_gain = gains(a, b);
    let mut matches = Vec::<Match>::new();
    let mut i = a.len();
    let mut j = b.len();
    while i > 0 && j > 0 {
        if a[i - 1] == b[j - 1] {
            let len = matches.pop_if(|last| last.starts == [i, j]).map_or(0, |last| last.len) + 1;
            (i, j) = (i - 1, j - 1);
            matches.push(Match { starts: [i, j], len });
        } else if is_gain(i - 1, j - 1) {
            i -= 1;
        } else {
            j -= 1;
        }
    }
    matches
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gains_match_the_usual_table_across_words() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..30 {
            let mut text = || Vec::from_iter((0..rng.usize(..200)).map(|_| rng.u8(..4)));
            let (a, b) = (text(), text());
            let is_gain = gains(&a, &b);
            let mut lens = vec![vec![0; b.len() + 1]; a.len() + 1];
            for (i, j) in (0..a.len()).flat_map(|i| (0..b.len()).map(move |j| (i, j))) {
                let with_both = lens[i][j] + usize::from(a[i] == b[j]);
                lens[i + 1][j + 1] = with_both.max(lens[i][j + 1]).max(lens[i + 1][j]);
                assert_eq!(is_gain(i, j), lens[i + 1][j + 1] > lens[i + 1][j]);
            }
        }
    }
}
