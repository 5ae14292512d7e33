//! Settings and small tools that several tests share.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::str::FromStr;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use thermocline_tests::peers::{skip_unless, skip_without};
use thermocline_tests::process::wait_for;
use thermocline_tests::server::Settings;
use thermocline_tests::{Client, Program, Reply, Server};

/// Every collection is sub-keyed and every string is chunked, in the smallest pieces.
pub const SUB_KEYED: Settings = &[
    ("hash-max-listpack-entries", "0"),
    ("zset-max-listpack-entries", "0"),
    ("set-max-listpack-entries", "0"),
    ("set-max-intset-entries", "0"),
    ("list-max-listpack-size", "1"),
    ("index-node-size", "48"),
    ("string-max-inline-size", "0"),
    ("string-chunk-size", "4"),
];

/// Values change their form after a few elements, and trees are several levels deep.
pub const TINY: Settings = &[
    ("hash-max-listpack-entries", "4"),
    ("zset-max-listpack-entries", "4"),
    ("set-max-listpack-entries", "4"),
    ("set-max-intset-entries", "6"),
    ("list-max-listpack-size", "3"),
    ("index-node-size", "64"),
    ("string-max-inline-size", "16"),
    ("string-chunk-size", "32"),
];

pub const CONSTANT_CUTS: Settings = &[("max-dirty-size", "8kb")];

/// For tests that are not about durability. It still survives `kill -9`.
pub const NO_FSYNC: Settings = &[("appendfsync", "no")];

/// The value of an environment variable that tunes a test.
pub fn knob<T: FromStr>(name: &str, default: T) -> Result<T> {
    match env::var(name) {
        Ok(text) => text.parse().ok().with_context(|| format!("{name} cannot be {text:?}")),
        Err(_) => Ok(default),
    }
}

pub fn seed() -> Result<u64> {
    knob("THERMOCLINE_SEED", 1)
}

/// Asserts a reply, written as in a transcript.
#[track_caller]
pub fn expect(client: &mut Client, line: &str, reply: &str) -> Result<()> {
    assert_eq!(client.run(line)?.to_string(), reply, "{line}");
    Ok(())
}

pub fn id_of(client: &mut Client) -> Result<String> {
    let hello = client.run("HELLO")?;
    let mut after_name = hello.leaves().into_iter().skip_while(|it| **it != Reply::bulk("id"));
    Ok(after_name.nth(1).context("HELLO lacks the id")?.to_string())
}

/// Waits until a field of `INFO` has a value.
pub fn wait_for_info(client: &mut Client, field: &str, value: usize) -> Result<()> {
    wait_for(&format!("{field} to be {value}"), || {
        Ok((client.info("all", field)? == value.to_string()).then_some(()))
    })
}

/// Runs `prefix` (such as `HSET key`) on all the items, a few hundred to a command.
pub fn fill<const N: usize>(
    client: &mut Client,
    prefix: &str,
    items: impl IntoIterator<Item = [String; N]>,
) -> Result<()> {
    let items: Vec<_> = items.into_iter().collect();
    for chunk in items.chunks(500) {
        let items = chunk.iter().flatten().map(String::as_str);
        let reply = client.call(&prefix.split(' ').chain(items).collect::<Vec<_>>())?;
        ensure!(!reply.is_error(), "{prefix} => {reply}");
    }
    Ok(())
}

/// Splits a reply of the SCAN family into its cursor and its elements.
pub fn scan_page(reply: &Reply) -> Result<(u64, &[Reply])> {
    let Reply::Array(parts) = reply else { bail!("not a page of a scan: {reply}") };
    let [cursor @ Reply::Bulk(_), Reply::Array(elements)] = parts.as_slice() else {
        bail!("not a page of a scan: {reply}")
    };
    let cursor = cursor.text()?.parse()?;
    ensure!(cursor < 1 << 53, "cursor {cursor} does not survive a client that uses doubles");
    Ok((cursor, elements))
}

/// All that `prefix` (such as `SCAN` or `HSCAN key`) returns on a whole walk.
pub fn scan_all(client: &mut Client, prefix: &str) -> Result<Vec<Reply>> {
    let (mut cursor, mut found) = (0, Vec::new());
    loop {
        let reply = client.run(&format!("{prefix} {cursor} COUNT 300"))?;
        let elements;
        (cursor, elements) = scan_page(&reply)?;
        found.extend_from_slice(elements);
        if cursor == 0 {
            return Ok(found);
        }
    }
}

/// The start of a text that may be too long for a failure message.
pub fn abridged(text: impl ToString, length_max: usize) -> String {
    let text = text.to_string();
    match text.char_indices().nth(length_max) {
        Some((end, _)) => format!("{}… ({} bytes)", &text[..end], text.len()),
        None => text,
    }
}

/// Text that compression cannot shorten much.
pub fn noise(length: usize, seed: u64) -> String {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..length).map(|_| rng.alphanumeric()).collect()
}

/// Compiles C `source` into a library for `LD_PRELOAD`, in `folder`.
pub fn build_preload(folder: &Path, source: &str) -> Result<PathBuf> {
    fs::write(folder.join("preload.c"), source)?;
    let mut cc = Command::new("cc");
    cc.args("-shared -fPIC -U_FORTIFY_SOURCE -o preload.so preload.c".split(' '));
    let status = cc.current_dir(folder).status().context("cannot run cc")?;
    ensure!(status.success(), "cannot build a library to preload");
    Ok(folder.join("preload.so"))
}

/// Runs a program as root of a namespace in which it may mount.
pub fn unshare() -> Command {
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--mount"]);
    command
}

pub fn skip_without_namespaces() -> Result<bool> {
    let is_allowed = unshare().arg("true").status().is_ok_and(|status| status.success());
    skip_unless(is_allowed.then(|| "unshare".into()).context("`unshare` is not allowed"))
}

pub fn files_under(dir: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(dir)? {
        let path = entry?.path();
        files.extend(if path.is_dir() { files_under(&path)? } else { vec![path] });
    }
    Ok(files)
}

/// Runs a check on Redis, to show that it expects the right things, and then on Thermocline.
pub fn on_both(check: impl Fn(&Server) -> Result<()>) -> Result<()> {
    for program in [Program::Redis, Program::Thermocline] {
        if program == Program::Thermocline || !skip_without(program)? {
            println!("on {program:?}");
            let server = Server::start(program, &[])?;
            check(&server).with_context(|| server.log_tail())?;
        }
    }
    Ok(())
}
