//! The limits of the disk, and backups.

mod backup;
mod cap;
mod directory;
mod quota;
mod volume;

use std::ops::Range;
use std::path::Path;

use anyhow::{Result, bail};
use thermocline_tests::process::wait_for;
use thermocline_tests::{Client, Reply};

use crate::support::files_under;

/// Bytes that no compression shortens.
fn value(length: usize, number: u64) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(number).fill(&mut bytes);
    bytes
}

fn key(number: u64) -> Vec<u8> {
    format!("key:{number}").into()
}

/// Sets the keys with these numbers, with more `words` after each value.
fn set(
    client: &mut Client,
    numbers: Range<u64>,
    length: usize,
    words: &[&str],
) -> Result<Vec<Reply>> {
    client.pipeline(numbers.map(|number| {
        let head = [b"SET".to_vec(), key(number), value(length, number)];
        Vec::from_iter(head.into_iter().chain(words.iter().map(|word| word.as_bytes().to_vec())))
    }))
}

/// Sets keys from `first` on until one is refused. Returns its number, and the refusal.
fn fill_up(
    client: &mut Client,
    first: u64,
    length: usize,
    bytes_max: u64,
) -> Result<(u64, String)> {
    for start in (first..first + bytes_max / length as u64).step_by(16) {
        let replies = set(client, start..start + 16, length, &[])?;
        if let Some(index) = replies.iter().position(Reply::is_error) {
            return Ok((start + index as u64, replies[index].to_string()));
        }
    }
    bail!("{bytes_max} bytes were written, and none refused")
}

fn expect_values(client: &mut Client, numbers: Range<u64>, length: usize) -> Result<()> {
    for start in numbers.clone().step_by(64) {
        let batch = start..numbers.end.min(start + 64);
        let replies =
            client.pipeline(batch.clone().map(|number| [b"GET".to_vec(), key(number)]))?;
        for (number, reply) in batch.zip(replies) {
            assert!(reply == Reply::bulk(value(length, number)), "key:{number} is wrong");
        }
    }
    Ok(())
}

fn delete(client: &mut Client, numbers: Range<u64>) -> Result<()> {
    let replies = client.pipeline(numbers.map(|number| [b"DEL".to_vec(), key(number)]))?;
    assert_eq!(replies.iter().find(|reply| **reply != Reply::Integer(1)), None);
    Ok(())
}

fn wait_for_writes(client: &mut Client) -> Result<()> {
    wait_for("writes to resume", || Ok((!client.run("SET probe 1")?.is_error()).then_some(())))
}

/// A file may be removed while the others are being counted.
pub fn directory_bytes(dir: &Path) -> Result<u64> {
    Ok(files_under(dir)?.iter().filter_map(|file| Some(file.metadata().ok()?.len())).sum())
}
