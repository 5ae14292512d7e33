//! The estimates, against real tiers of those sizes under the same load.

use std::sync::Arc;

use fastrand::Rng;

use super::*;
use crate::base::row::{Value, key_row};
use crate::base::units::MB;
use crate::compression::tests::{document, trained};
use crate::hot::clean::CleanRows;

/// With these a tier of 4 MB holds about 6,500 rows, so even the smallest miniature has to sample.
const VALUE_LEN: usize = 600;
const ROOMS: [usize; 2] = [4 * MB, 10 * MB];

const LOOKUPS: u64 = 140_000;
const MEASURED_LOOKUPS: u64 = 40_000;

/// The real hashes differ from run to run, and with them the sample would.
fn hash_of(number: u64) -> u64 {
    xxhash_rust::xxh3::xxh3_64(&number.to_be_bytes())
}

fn real_hit_rate(room: usize, numbers: &[u64]) -> f64 {
    let mut rows = CleanRows::new(Arc::default());
    let value = Value::from(&[0; VALUE_LEN][..]);
    let mut user = CommandId::NONE;
    let mut hits = 0;
    for (turn, number) in (0..).zip(numbers) {
        let key = key_row(1, 1, &number.to_be_bytes());
        user = user.next();
        if let Some(held) = rows.find(&key) {
            held.note_use(user);
            hits += u64::from(turn >= LOOKUPS - MEASURED_LOOKUPS);
        } else {
            rows.admit(&key, &value);
            rows.find(&key).unwrap().note_use(user);
            rows.shrink(room, usize::MAX);
        }
    }
    hits as f64 / MEASURED_LOOKUPS as f64
}

fn estimate(
    rooms: PerFactor<usize>,
    numbers: &[u64],
    mut compressor: Option<Compressor>,
    value: impl Fn(u64) -> Vec<u8>,
) -> PerFactor<f64> {
    let curve = Curve::new();
    let key = key_row(1, 1, &[0; 8]);
    let mut user = CommandId::NONE;
    for (turn, number) in (0..).zip(numbers) {
        if turn % 1000 == 0 {
            curve.update(rooms, turn, compressor.as_mut());
        }
        let hash = hash_of(*number);
        user = user.next();
        if curve.wants(hash, user) {
            curve.note_use(hash, user, (key.identity(), &value(*number)), Source::Clean);
        }
    }
    // No real tier runs here, so each estimate is taken before the present size can bound it.
    let models = curve.models.lock();
    let uncounted = numbers.len() as u64 - models.lookups;
    models.miniatures.each_ref().map(|miniature| miniature.hit_rate(uncounted).unwrap())
}

#[track_caller]
fn assert_within_five_points(mut pick: impl FnMut(&mut Rng, u64) -> u64) {
    let mut rng = Rng::with_seed(1);
    let numbers = Vec::from_iter((0..LOOKUPS).map(|turn| pick(&mut rng, turn)));
    // The other miniatures are so large that they soon sample few rows.
    let mut rooms = [1 << 40; 8];
    [rooms[0], rooms[2]] = ROOMS;
    let estimates = estimate(rooms, &numbers, None, |_| vec![0; VALUE_LEN]);
    for (room, estimated) in ROOMS.into_iter().zip([estimates[0], estimates[2]]) {
        let real = real_hit_rate(room, &numbers);
        println!("{} MB: {estimated:.3} for {real:.3}", room / MB);
        assert!((estimated - real).abs() < 0.05, "{estimated} for {real} in {room} bytes");
    }
}

#[test]
fn a_uniform_load() {
    assert_within_five_points(|rng, _| rng.u64(..30_000));
}

#[test]
fn a_zipf_load() {
    assert_within_five_points(|rng, _| 200_000f64.powf(rng.f64()) as u64);
}

#[test]
fn a_shifting_load() {
    assert_within_five_points(|rng, turn| turn / 5 + rng.u64(..10_000));
}

#[test]
fn rows_that_are_held_plain_are_weighed_as_they_would_be_compressed() {
    let mut rng = Rng::with_seed(1);
    let numbers = Vec::from_iter((0..40_000).map(|_| rng.u64(..3000)));
    let room = 3000 * document(3000).len() + SLACK;
    let hit_rate = |compressor| estimate([room; 8], &numbers, compressor, document)[0];
    assert!(hit_rate(None) < 0.9);
    assert!(hit_rate(Some(Compressor::new(trained()))) > 0.99);
}

#[test]
fn the_sample_grows_again_after_rows_have_become_longer() {
    let (mut miniature, settled) = (Miniature::new(true), Settled::new());
    let mut rng = Rng::with_seed(1);
    let mut rate_after = |weight| {
        for turn in 0..150_000 {
            if turn % 500 == 0 {
                miniature.resize(4 * MB, &settled);
            }
            let point = Point::of(hash_of(rng.u64(..100_000)));
            if miniature.samples(point) {
                miniature.store(point, weight, Mark::USED, &settled);
            }
        }
        miniature.rate()
    };
    assert!(rate_after(50) < 0.06);
    assert!(rate_after(1000) > 0.3);
}

#[test]
fn there_is_no_estimate_before_a_lookup_and_a_reset_of_the_count_keeps_it() {
    let curve = Curve::new();
    assert_eq!(curve.hit_rates(0), None);
    curve.note_passing_reads(25);
    curve.restart_count(100);
    assert_eq!(curve.hit_rates(0), Some([0.75; 8]));
    assert_eq!(curve.hit_rates(100), Some([0.875; 8]));
}

#[test]
fn the_misses_that_filled_a_tier_are_soon_forgotten() {
    let mut rng = Rng::with_seed(1);
    let numbers = Vec::from_iter((0..80_000).map(|_| rng.u64(..20_000)));
    let hit_rate = estimate([1 << 30; 8], &numbers, None, |_| vec![0; VALUE_LEN])[0];
    assert!(hit_rate > 0.96, "{hit_rate}");
}

#[test]
fn the_present_size_has_its_real_hit_rate() {
    let curve = Curve::new();
    let key = key_row(1, 1, b"cold");
    for number in 0..50 {
        curve.note_use(hash_of(number), CommandId::new(), (key.identity(), &[0]), Source::Clean);
    }
    curve.note_loads(25);
    assert_eq!(curve.hit_rates(100).unwrap()[..=PRESENT], [0.5, 0.75]);
    curve.note_loads(50);
    assert_eq!(curve.hit_rates(100).unwrap()[..=PRESENT + 1], [0.25, 0.25, 0.5]);
}
