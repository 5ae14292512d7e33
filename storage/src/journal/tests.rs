use std::fs::OpenOptions;
use std::path::Path;

use super::segment::SEGMENT_SIZE;
use super::*;

const SEED: u64 = 7;

fn create(path: &Path) -> Journal {
    Journal::create(&Directory::open(path).unwrap(), SEED, 0, Fsync::Never, SEGMENT_SIZE, false)
        .unwrap()
}

/// Writes `one`, `two` and `three` as a frame each, and syncs them one by one if asked.
fn three_frames(syncs: bool) -> tempfile::TempDir {
    let directory = tempfile::tempdir().unwrap();
    let journal = create(directory.path());
    for record in ["one", "two", "three"] {
        journal.append(record.as_bytes());
        if syncs { journal.sync(Position::MAX) } else { journal.write(Position::MAX) }
    }
    directory
}

fn damage_frame(directory: &Path, index: usize) {
    let (_, path) = &segment::list(&directory.join("journal")).unwrap()[0];
    let offset = index * (HEADER_LEN + 3) + HEADER_LEN;
    OpenOptions::new().write(true).open(path).unwrap().write_all_at(b"!", offset as u64).unwrap();
}

fn replayed(directory: &Path, from: Position) -> Result<Vec<u8>, Failure> {
    let mut all = Vec::new();
    replay(&Directory::open(directory)?, SEED, from, |record, end| {
        all.extend(record);
        assert_eq!(end, from + all.len() as u64);
        Ok(())
    })?;
    Ok(all)
}

#[test]
fn replay_starts_inside_a_frame() {
    assert_eq!(replayed(three_frames(true).path(), 4).unwrap(), b"wothree");
}

#[test]
fn a_torn_last_frame_is_dropped() {
    let directory = three_frames(false);
    damage_frame(directory.path(), 2);
    assert_eq!(replayed(directory.path(), 0).unwrap(), b"onetwo");
}

#[test]
fn an_unsynced_hole_ends_the_journal() {
    let directory = three_frames(false);
    damage_frame(directory.path(), 1);
    assert_eq!(replayed(directory.path(), 0).unwrap(), b"one");
}

#[test]
fn a_synced_hole_is_damage_unless_the_cold_tier_covers_it() {
    let directory = three_frames(true);
    damage_frame(directory.path(), 1);
    // Without the `SYNCED` file, only the next frame shows that the hole had been synced.
    std::fs::remove_file(directory.path().join("SYNCED")).unwrap();
    let message = replayed(directory.path(), 0).unwrap_err().to_string();
    assert!(message.contains("000000000001.journal: the journal is damaged"), "{message}");
    assert_eq!(replayed(directory.path(), 6).unwrap(), b"three");
}

#[test]
fn a_missing_or_emptied_segment_is_named() {
    for (number, is_removed) in (1..=3).flat_map(|number| [(number, true), (number, false)]) {
        let directory = tempfile::tempdir().unwrap();
        let locked = Directory::open(directory.path()).unwrap();
        let journal = Journal::create(&locked, SEED, 0, Fsync::Never, 1000, false).unwrap();
        drop(locked);
        while journal.writer.lock().full.len() < 2 || journal.writer.lock().offset == 0 {
            journal.append(&[1; 200]);
            journal.sync(Position::MAX);
            journal.prepare_spare();
        }
        let path = segment::path(&journal.directory, number);
        if is_removed { std::fs::remove_file(&path) } else { std::fs::write(&path, "") }.unwrap();
        let message = replayed(directory.path(), 0).unwrap_err().to_string();
        assert!(message.starts_with(&format!("{}: ", path.display())), "{number}: {message}");
    }
}

#[test]
fn large_records_are_compressed() {
    let directory = tempfile::tempdir().unwrap();
    let journal = create(directory.path());
    let record = b"a bulk load ".repeat(1_500_000);
    journal.append(&record);
    journal.write(Position::MAX);
    assert!(journal.writer.lock().offset < record.len() as u64 / 10);
    assert_eq!(replayed(directory.path(), 0).unwrap(), record);
}

#[test]
fn segments_follow_each_other_and_are_trimmed() {
    let directory = tempfile::tempdir().unwrap();
    let journal = create(directory.path());
    let record = vec![1; SEGMENT_SIZE as usize / 32];
    for _ in 0..40 {
        journal.append(&record);
        journal.write(Position::MAX);
        journal.prepare_spare();
    }
    journal.sync(Position::MAX);
    let first_end = journal.writer.lock().full[0].end;
    let first_len = segment::path(&journal.directory, 1).metadata().unwrap().len();
    assert_eq!(first_len, SEGMENT_SIZE, "a full volume would have refused more");
    journal.trim(first_end - 1);
    assert_eq!(replayed(directory.path(), 0).unwrap().len(), 40 * record.len());
    journal.trim(first_end);
    assert_eq!(segment::list(&journal.directory).unwrap().len(), 1);
    assert_eq!(replayed(directory.path(), first_end).unwrap().len(), 9 * record.len());
}
