use std::collections::HashMap;
use std::ops::Range;

use super::*;
use crate::base::row::{Part, key_row};
use crate::base::units::{KB, MB};
use crate::compression::tests::{document, trained};

fn key(number: u64) -> RowKey {
    key_row(1, 1, format!("user:{number}").as_bytes())
}

/// Reads documents through a tier of a fixed size.
struct Reader {
    rows: CleanRows,
    limit: usize,
    command: CommandId,
}

impl Reader {
    fn new(limit: usize) -> Self {
        Self { rows: CleanRows::new(trained()), limit, command: CommandId::NONE }
    }

    fn read(&mut self, numbers: Range<u64>) {
        for number in numbers {
            let key = key(number);
            if self.rows.find(&key).is_none() {
                self.rows.admit(&key, &document(number)[..].into());
            }
            self.command = self.command.next();
            // One command may look at a row twice, which is still one use.
            self.rows.find(&key).unwrap().note_use(self.command);
            self.rows.find(&key).unwrap().note_use(self.command);
            assert!(self.rows.shrink(self.limit, usize::MAX));
            assert!(self.rows.bytes() <= self.limit);
        }
    }

    fn held(&self, numbers: Range<u64>) -> usize {
        numbers.filter(|number| self.rows.find(&key(*number)).is_some()).count()
    }
}

#[test]
fn a_sweep_leaves_the_working_set() {
    let mut reader = Reader::new(4 * MB);
    (0..4).for_each(|_| reader.read(0..2000));
    reader.read(100_000..300_000);
    assert_eq!((reader.held(0..2000), reader.held(200_000..210_000) / 100), (2000, 0));
}

#[test]
fn keys_outlast_the_leaves_and_chunks_among_which_they_are_read() {
    let held = |part_len: usize, keys: u64| {
        let mut reader = Reader::new(4 * MB);
        let part = Value::from(&vec![1; part_len][..]);
        for number in 0..keys {
            let row = Part::Chunk.numbered_row(number, 0);
            reader.rows.admit(&row, &part);
            reader.rows.find(&row).unwrap().note_use(CommandId::new());
            reader.read(number..number + 1);
        }
        reader.held(0..keys)
    };
    assert_eq!(held(100 * KB, 500), 500);
    let among_leaves = held(4 * KB, 3000);
    assert!(among_leaves > 2700, "{among_leaves}");
}

#[test]
fn data_that_only_fits_compressed_stays_from_its_first_read() {
    let mut reader = Reader::new(6 * MB);
    assert!(48_000 * (document(48_000).len() + 30) > reader.limit);
    reader.read(0..48_000);
    assert_eq!(reader.held(0..48_000), 48_000);
}

#[test]
fn a_working_set_that_only_fits_compressed_displaces_an_old_one() {
    let mut reader = Reader::new(5 * MB);
    for first in (100_000..150_000).step_by(1000) {
        (0..2).for_each(|_| reader.read(first..first + 1000));
    }
    assert!(39_000 * (document(0).len() + 30) > reader.limit);
    (0..8).for_each(|_| reader.read(0..39_000));
    assert!(reader.held(0..39_000) > 37_000, "{}", reader.held(0..39_000));
}

#[test]
fn a_small_row_takes_little_more_than_its_name_and_value() {
    let mut rows = CleanRows::new(Arc::default());
    for number in 100_000..400_000 {
        rows.admit(&key(number), &b"\x0042"[..].into());
    }
    let overhead = rows.bytes() / rows.len() - b"user:100000\x0042".len();
    assert!(overhead <= 16, "{overhead}");
}

#[test]
fn rewriting_rows_leaves_bounded_garbage() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut rows = CleanRows::new(Arc::default());
    for _ in 0..100_000 {
        let value = Value::from(&vec![0; rng.usize(1..400)][..]);
        rows.replace(&key(rng.u64(..5000)), &value, Mark::UNUSED);
        rows.shrink(usize::MAX / 2, 64);
    }
    assert_eq!(rows.len(), 5000);
    assert!(rows.bytes() < 4 * MB, "{}", rows.bytes());
}

#[test]
fn a_held_row_always_has_its_latest_value() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut rows = CleanRows::new(trained());
    let mut model = HashMap::<u64, Vec<u8>>::new();
    let mut lent = Vec::new();
    let mut command = CommandId::NONE;
    let row_key = |number: u64| match number {
        0 => key_row(1, 1, &[b'k'; 300 * KB]),
        _ if number.is_multiple_of(3) => Part::SubKey.row(number % 500, &number.to_be_bytes(), &[]),
        _ => key(number),
    };
    for step in 0..60_000 {
        let most = rng.choice([100, 20_000]).unwrap();
        let number = rng.u64(..most);
        let key = row_key(number);
        command = command.next();
        if rng.bool() {
            let value = match rng.u8(..100) {
                0 => vec![step as u8 & 0x7f; rng.usize(10 * KB..40 * KB)],
                1..10 => Vec::new(),
                10..40 => vec![step as u8 & 0x7f; 60],
                _ => document(step),
            };
            rows.replace(&key, &value[..].into(), Mark(rng.u8(..8)));
            model.insert(number, value);
        } else {
            let expected = model.entry(number).or_default();
            if rows.find(&key).is_none() {
                rows.admit(&key, &expected[..].into());
            }
            let held = rows.find(&key).unwrap();
            held.note_use(command);
            lent.push((held.value().unwrap(), expected.clone()));
        }
        // What was lent stays as it was, whatever has become of its row.
        if lent.len() > rng.usize(..20) {
            assert!(lent.drain(..).all(|(value, expected)| *value == *expected), "step {step}");
        }
        let limit = [3 * MB, 2 * MB, 8 * MB][step as usize / 5000 % 3];
        rows.shrink(limit, rng.usize(1..200));
    }
    assert!(rows.shrink(0, usize::MAX));
    assert_eq!((rows.len(), rows.segments.bytes()), (0, 0));
}
