//! A small data directory with every type, and the committed copies of it that guard each format.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use thermocline_tests::peers::skip_without;
use thermocline_tests::{Client, Program, Reply, Server};

use crate::support::{TINY, expect, files_under, noise};

/// In the year 2200.
const DEADLINE: u64 = 7_258_118_400_000;

const SIZES: [(&str, usize); 2] = [("packed", 2), ("large", 40)];

/// Keys that only the tables hold, that only the journal holds, and that the journal changes.
const PLACES: [&str; 3] = ["tables", "journal", "both"];

/// Makes the keys of `place`, or adds to them. A change here needs a new fixture.
fn writes(place: &str, round: usize) -> Vec<String> {
    let mut lines = Vec::new();
    for (size, len) in SIZES {
        let key = |kind| format!("{kind}:{size}:{place}");
        let [string, hash, zset, list, set, numbers, stream] =
            ["string", "hash", "zset", "list", "set", "numbers", "stream"].map(key);
        for number in round * len..(round + 1) * len {
            let text = noise(3, number as u64);
            lines.extend([
                format!("APPEND {string} {text}"),
                format!("HSET {hash} f{number} {text}"),
                format!("ZADD {zset} {}.5 {text}", number as i64 % 7 - 3),
                format!("LPUSH {list} {text}"),
                format!("SADD {set} {text}"),
                format!("SADD {numbers} {}", 50 - number as i64 * 3),
                format!("XADD {stream} {}-1 text {text}", number + 1),
            ]);
        }
        let (first, deadline) = (round * len, DEADLINE + round as u64);
        lines.extend([
            format!("PEXPIREAT {string} {deadline}"),
            format!("PEXPIREAT {zset} {deadline}"),
            format!("HPEXPIREAT {hash} {deadline} FIELDS 1 f{first}"),
            format!("XGROUP CREATE {stream} group{round} 0"),
            format!("XREADGROUP GROUP group{round} ann COUNT {} STREAMS {stream} >", len / 2),
            format!("XREADGROUP GROUP group0 bob COUNT {} STREAMS {stream} >", len / 2),
            format!("XDEL {stream} {}-1", first + 2),
            format!("SETBIT {} {} 1", key("bitmap"), len * len + round),
            format!("PFADD {} a b {round}", key("hyperloglog")),
            format!("GEOADD {} 13.4 5{round}.5 city{round}", key("geo")),
            // Garbage, which is yet to be swept.
            format!("COPY {hash} garbage"),
            "DEL garbage".into(),
        ]);
    }
    let function = format!("redis.register_function('{place}', function() return {round} end)");
    lines.extend([
        format!("FUNCTION LOAD REPLACE \"#!lua name={place}\\n{function}\""),
        "SELECT 3".into(),
        "SET flushed 1".into(),
        "FLUSHDB".into(),
        format!("SET \"binary\\x00\\xff\" {place}"),
        "SWAPDB 3 4".into(),
        "SELECT 0".into(),
    ]);
    lines
}

fn write(client: &mut Client, round: usize) -> Result<()> {
    for line in [writes(PLACES[round], 0), writes("both", round)].concat() {
        let reply = client.run(&line)?;
        ensure!(!reply.is_error(), "{line} => {reply}");
    }
    Ok(())
}

/// Commands that show all of the sample, each with whether its reply has an order.
fn reads() -> Vec<(String, bool)> {
    let mut reads = vec![("KEYS *".into(), false), ("DBSIZE".into(), true)];
    for place in PLACES {
        reads.push((format!("FCALL {place} 0"), true));
        for (size, _) in SIZES {
            let line = |text: &str| text.replace('%', &format!(":{size}:{place}"));
            let unordered = "HGETALL hash%,SMEMBERS set%,SMEMBERS numbers%";
            let ordered = "GET string%,PEXPIRETIME string%,HMGET hash% f0 f1 f39 f79,\
                HPEXPIRETIME hash% FIELDS 4 f0 f1 f2 f40,ZRANGE zset% 0 -1 WITHSCORES,\
                PEXPIRETIME zset%,LRANGE list% 0 -1,SISMEMBER numbers% 47,XRANGE stream% - +,\
                XINFO GROUPS stream%,XPENDING stream% group0,GET bitmap%,PFCOUNT hyperloglog%,\
                GEOHASH geo% city0 city1";
            reads.extend(unordered.split(',').map(|text| (line(text), false)));
            reads.extend(ordered.split(',').map(|text| (line(text), true)));
        }
    }
    for db in [3, 4] {
        let script = format!("redis.call('SELECT', {db}) return redis.call('MGET', unpack(KEYS))");
        reads.push((format!("EVAL \"{script}\" 2 flushed \"binary\\x00\\xff\""), true));
    }
    reads
}

/// The reply to each command that reads the sample.
pub fn read(client: &mut Client) -> Result<BTreeMap<String, Reply>> {
    let mut answer = |(line, is_ordered): (String, bool)| {
        let mut reply = client.run(&line)?;
        if let (Reply::Array(items), false) = (&mut reply, is_ordered) {
            let width = if line.starts_with("HGETALL") { 2 } else { 1 };
            let mut groups: Vec<_> = items.chunks(width).collect();
            groups.sort();
            *items = groups.concat();
        }
        Ok((line, reply))
    };
    reads().into_iter().map(&mut answer).collect()
}

/// Files by their paths within a server's `dir`.
pub type Files = BTreeMap<PathBuf, Vec<u8>>;

pub fn read_files(dir: &Path) -> Result<Files> {
    let read = |path: PathBuf| Ok((path.strip_prefix(dir)?.into(), fs::read(&path)?));
    files_under(dir)?.into_iter().map(read).collect()
}

/// Replaces all that is in `dir`.
pub fn write_files(dir: &Path, files: &Files) -> Result<()> {
    if dir.exists() {
        fs::remove_dir_all(dir)?;
    }
    for (path, bytes) in files {
        fs::create_dir_all(dir.join(path).with_file_name(""))?;
        fs::write(dir.join(path), bytes)?;
    }
    Ok(())
}

/// Enough similar values that a dictionary is trained on them, and most are compressed with it.
const DOCUMENTS: Range<usize> = 0..2500;

fn document(number: usize) -> String {
    let plan = ["free", "standard", "premium"][number % 3];
    let token = noise(6, number as u64);
    format!(
        r#"{{"id":{number},"plan":"{plan}","token":"{token}","settings":{{"theme":"dark","language":"en"}}}}"#
    )
}

fn write_documents(server: &Server, numbers: Range<usize>) -> Result<()> {
    let mut client = server.client()?;
    client.run_ok("SELECT 5")?;
    let pairs = numbers.flat_map(|number| [format!("document:{number}"), document(number)]);
    let reply = client.call(&Vec::from_iter(["MSET".to_owned()].into_iter().chain(pairs)))?;
    ensure!(!reply.is_error(), "MSET => {reply}");
    Ok(())
}

fn expect_documents(server: &Server, numbers: Range<usize>) -> Result<()> {
    let mut client = server.client()?;
    client.run_ok("SELECT 5")?;
    for number in numbers {
        let reply = client.run(&format!("GET document:{number}"))?;
        ensure!(reply == Reply::bulk(document(number)), "document {number} is {reply}");
    }
    Ok(())
}

/// The values that format 1 lacks: a write, a read and its reply.
const FORMAT_2_VALUES: [(&str, &str, &str); 5] = [
    (
        r#"EVAL "redis.call('HSET', KEYS[1], 'a', ('a'):rep(100), 'b', ('b'):rep(100), 'c', 3)" 1 divided"#,
        "HMGET divided c d",
        r#"["3", nil]"#,
    ),
    ("JSON.SET json:packed $ [1.0]", "JSON.GET json:packed", r#""[1.0]""#),
    (
        r#"JSON.SET json:large $ '{"z":[1,2,3,4,5,6,7,8,9,{}],"a":"longer than sixteen bytes"}'"#,
        "JSON.GET json:large $['a','z']",
        r#""[\"longer than sixteen bytes\",[1,2,3,4,5,6,7,8,9,{}]]""#,
    ),
    ("BF.INSERT bloom:packed CAPACITY 1 ITEMS a b", "BF.MEXISTS bloom:packed a b c", "[1, 1, 0]"),
    ("BF.INSERT bloom:large CAPACITY 999 ITEMS a b", "BF.MEXISTS bloom:large a b c", "[1, 1, 0]"),
];

/// A killed server, and those of its files that the sample needs.
pub fn make() -> Result<(Server, Files)> {
    make_on(Server::start(Program::Thermocline, TINY)?)
}

fn make_on(mut server: Server) -> Result<(Server, Files)> {
    write(&mut server.client()?, 0)?;
    server.restart()?;
    write(&mut server.client()?, 1)?;
    server.kill()?;
    let files = needed_files(server.dir())?;
    Ok((server, files))
}

/// The files of a stopped server, without what it does not need to start again.
pub fn needed_files(dir: &Path) -> Result<Files> {
    let mut files = read_files(dir)?;
    files.retain(|path, _| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        !["LOG", "LOCK", "OPTIONS", "IDENTITY"].iter().any(|start| name.starts_with(start))
    });
    for (path, bytes) in &mut files {
        if path.extension().is_some_and(|extension| extension == "journal") {
            // Preallocated zeros go, but for any that end the last frame.
            let used = bytes.chunks(64).rposition(|chunk| chunk != [0; 64]).unwrap_or(0);
            bytes.truncate(64 * (used + 2));
        }
    }
    Ok(files)
}

fn fixture(version: u32) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("fixtures/format-{version}"))
}

#[test]
#[ignore = "replaces the committed files"]
fn remake_the_fixture() -> Result<()> {
    let server = Server::start(Program::Thermocline, TINY)?;
    // The tiny settings would put each document in chunks, which are not compressed one by one.
    server.client()?.run_ok("CONFIG SET string-max-inline-size 1024")?;
    write_documents(&server, DOCUMENTS)?;
    server.client()?.run_ok("CONFIG SET string-max-inline-size 16")?;
    let mut client = server.client()?;
    client.run_ok("SELECT 6")?;
    for (write, read, reply) in FORMAT_2_VALUES {
        client.run(write)?;
        expect(&mut client, read, reply)?;
    }
    write_files(&fixture(2), &make_on(server)?.1)
}

#[test]
fn format_1_is_upgraded_and_holds_what_redis_would() -> Result<()> {
    open_fixture(1, 0..0)
}

#[test]
fn format_2_holds_what_redis_would() -> Result<()> {
    open_fixture(2, DOCUMENTS)
}

fn open_fixture(version: u32, documents: Range<usize>) -> Result<()> {
    let mut server = Server::start(Program::Thermocline, &[])?;
    server.kill()?;
    let files = read_files(&fixture(version))?;
    write_files(server.dir(), &files)?;
    server.check()?;
    assert!(read_files(server.dir())? == files, "the check has changed the directory");
    server.start_again()?;
    assert_eq!(fs::read_to_string(server.dir().join("thermocline/FORMAT"))?, "2\n");
    expect_documents(&server, documents.clone())?;
    if version > 1 {
        let mut client = server.client()?;
        client.run_ok("SELECT 6")?;
        FORMAT_2_VALUES.iter().try_for_each(|(_, read, reply)| expect(&mut client, read, reply))?;
    }
    let mut client = server.client()?;
    let found = read(&mut client)?;
    for (key, encoding) in [("hash:packed:both", "listpackex"), ("hash:large:both", "hashtable")] {
        expect(&mut client, &format!("OBJECT ENCODING {key}"), &format!("{encoding:?}"))?;
    }
    if !skip_without(Program::Redis)? {
        let redis = Server::start(Program::Redis, &[])?;
        (0..2).try_for_each(|round| write(&mut redis.client()?, round))?;
        for (line, expected) in read(&mut redis.client()?)? {
            assert!(!expected.is_error(), "{line} => {expected}");
            assert_eq!(found[&line], expected, "{line}");
        }
    }
    // Old data must also take new writes.
    writes("both", 2).iter().try_for_each(|line| client.run(line).map(drop))?;
    expect(&mut client, "LLEN list:large:both", "120")?;
    let end = documents.end + DOCUMENTS.len();
    write_documents(&server, documents.end..end)?;
    server.restart()?;
    expect_documents(&server, 0..end)?;
    server.kill_and_check()
}
