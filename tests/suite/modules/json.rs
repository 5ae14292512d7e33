//! JSON documents: what a path costs in a large one, their limits, and their encodings.

use anyhow::Result;
use thermocline_tests::{Client, Program, Reply, Server};

use super::{cost, payload, restore};
use crate::support::{NO_FSYNC, TINY, expect, noise};

fn set(client: &mut Client, path: &str, value: &str) -> Result<String> {
    Ok(client.call(&["JSON.SET", "k", path, value])?.to_string())
}

/// About 1.3 MB, in a large array, a large object and a long string.
fn large_document() -> String {
    let orders: Vec<_> =
        (0..10_000).map(|id| format!(r#"{{"id":{id},"note":"{}"}}"#, noise(60, id))).collect();
    let users: Vec<_> = (0..10_000).map(|id| format!(r#""u{id}":{{"visits":{id}}}"#)).collect();
    let (orders, users, log) = (orders.join(","), users.join(","), noise(300_000, 1));
    format!(r#"{{"version":1,"orders":[{orders}],"users":{{{users}}},"log":"{log}"}}"#)
}

#[test]
fn a_path_touches_only_what_it_needs() -> Result<()> {
    let mut server = Server::start(Program::Thermocline, NO_FSYNC)?;
    let client = &mut server.client()?;
    let document = large_document();
    assert_eq!(set(client, "$", &document)?, "+OK");
    client.run_ok("DEBUG EVICT")?;
    assert!(client.run("JSON.GET k")? == Reply::bulk(&document));
    for (line, reply, rows_max, journal_max) in [
        ("JSON.GET k .version", r#""1""#, 1, 0),
        ("JSON.NUMINCRBY k .version 1", r#""2""#, 1, 100),
        ("JSON.GET k $.orders[7777].id", r#""[7777]""#, 4, 0),
        ("JSON.SET k $.orders[-2].id true", "+OK", 4, 150),
        ("JSON.ARRLEN k .orders", "10000", 2, 0),
        ("JSON.ARRAPPEND k .orders 5", "10001", 4, 1500),
        ("JSON.ARRPOP k .orders 0", "*", 6, 1500),
        ("JSON.NUMINCRBY k .users.u4321.visits 1", r#""4322""#, 5, 100),
        ("JSON.SET k $.users.new 1", "+OK", 5, 1500),
        ("JSON.DEL k $.users.u17", "1", 6, 1500),
        ("JSON.STRLEN k .log", "300000", 1, 0),
        (r#"JSON.STRAPPEND k .log '"more"'"#, "300004", 3, 500),
        ("JSON.DEL k", "1", 1, 100),
    ] {
        let [rows, journaled] = cost(client, |client| {
            let found = client.run(line)?;
            assert!(
                found.to_string() == reply || (reply == "*" && !found.is_error()),
                "{line} => {found}"
            );
            Ok(())
        })?;
        assert!(rows <= rows_max && journaled <= journal_max, "{line}: {rows}, {journaled}");
    }
    server.kill_and_check()
}

/// A journal that stays short shows that the rows went to the cold tier, rather than piling up in
/// memory until the commit.
#[test]
fn an_edit_of_a_whole_large_document_does_not_stay_in_memory() -> Result<()> {
    let mut server =
        Server::start(Program::Thermocline, &[NO_FSYNC, &[("max-dirty-size", "64kb")]].concat())?;
    let client = &mut server.client()?;
    assert_eq!(set(client, "$", &large_document())?, "+OK");
    for (line, reply) in [
        ("JSON.NUMINCRBY k .orders[*].id 1", r#""10000""#),
        ("JSON.DEL k $.orders[?(@.id>5000)]", "5000"),
        ("JSON.CLEAR k $.users", "1"),
    ] {
        let [_, journaled] = cost(client, |client| expect(client, line, reply))?;
        assert!(journaled < 200_000, "{line}: {journaled}");
    }
    expect(client, "JSON.GET k $.orders[0,-1].id", r#""[1,5000]""#)?;
    expect(client, "JSON.GET k .users", r#""{}""#)?;
    server.kill_and_check()
}

#[test]
fn a_name_that_repeats_keeps_its_first_place_and_its_last_value() -> Result<()> {
    for settings in [&[], TINY, &[("string-max-inline-size", "100")]] {
        let mut server = Server::start(Program::Thermocline, &[NO_FSYNC, settings].concat())?;
        let client = &mut server.client()?;
        let long = format!("[\"{}\",{}0]", "x".repeat(200), "1,".repeat(100));
        let member = |number: usize, value: &str| format!("\"n{}\":{value}", number % 20);
        let repeating: Vec<_> =
            (0..60).map(|it| member(it, if it < 40 { &long } else { "1" })).collect();
        let input = format!(r#"{{"a":{long},"b":{{{}}},"a":2}}"#, repeating.join(","));
        assert_eq!(set(client, "$", &input)?, "+OK");
        let expected = format!(r#"{{"a":2,"b":{{{}}}}}"#, repeating[40..].join(","));
        assert_eq!(client.run("JSON.GET k")?, Reply::bulk(expected));
        server.kill_and_check()?;
    }
    Ok(())
}

#[test]
fn a_document_is_at_most_128_deep() -> Result<()> {
    let nested = |depth: usize| "[".repeat(depth) + &"]".repeat(depth);
    for settings in [&[], TINY] {
        let mut server = Server::start(Program::Thermocline, &[NO_FSYNC, settings].concat())?;
        let client = &mut server.client()?;
        assert_eq!(set(client, "$", &nested(128))?, "+OK");
        let innermost = format!("${}", "[0]".repeat(127));
        for request in [
            ["JSON.SET", "k", "$", &nested(129)],
            ["JSON.SET", "k", "$", &nested(100_000)],
            ["JSON.SET", "k", "$[0]", &nested(128)],
            ["JSON.ARRAPPEND", "k", &innermost, "{}"],
            ["JSON.MERGE", "k", &innermost, r#"{"a":{}}"#],
        ] {
            assert!(
                client.call(&request)?.to_string().starts_with("-ERR recursion limit exceeded")
            );
        }
        assert_eq!(client.run("JSON.GET k")?, Reply::bulk(nested(128)));
        expect(client, &format!("JSON.ARRAPPEND k {innermost} 7"), "[1]")?;
        let too_complex = "-ERR the path is too complex for this document";
        expect(client, "JSON.GET k $..[?(@==7)]", r#""[7]""#)?;
        expect(client, "JSON.GET k $..[?(@==7&&$..[?(@==7)])]", too_complex)?;
        let compared = format!("$..[?(@==7&&${}[?(@==$)])]", "[0]".repeat(60));
        expect(client, &format!("JSON.GET k {compared}"), r#""[]""#)?;
        let dump = client.run("DUMP k")?;
        assert_eq!(restore(client, "copy", dump.bytes()?)?, "+OK");
        assert_eq!(client.run("JSON.RESP copy")?, client.run("JSON.RESP k")?);
        server.kill_and_check()?;
    }
    Ok(())
}

#[test]
fn payloads_have_the_encodings_of_redisjson() -> Result<()> {
    const TEXT: u64 = 0x45e2_5238_df91_2c03;
    const CBOR: u64 = TEXT + 1;
    let server = Server::start(Program::Thermocline, NO_FSYNC)?;
    let client = &mut server.client()?;
    let encode = |id: u64, string: &[u8]| payload(id, &[&[5, string.len() as u8], string]);
    let text = br#"{"z":[1,2],"a":1.5}"#;
    for (bytes, expected) in [
        (encode(TEXT, br#"{"z": [1, 2], "a": 15e-1}"#), &text[..]),
        (encode(CBOR, b"\xa2\x61z\xd8\x40\x42\x01\x02\x61a\xf9\x3e\x00"), text),
        // Redis saves a string of digits as an integer, and compresses a long one.
        (payload(TEXT, &[b"\x05\xc0\x07"]), b"7"),
        (payload(TEXT, &[b"\x05\xc3\x07\x0b\x01\"a\xc0\x00\x00\""]), br#""aaaaaaaaa""#),
    ] {
        assert_eq!(restore(client, "k", &bytes)?, "+OK");
        assert_eq!(client.run("JSON.GET k")?, Reply::bulk(expected));
        assert_eq!(client.run("DUMP k")?, Reply::bulk(encode(TEXT, expected)));
    }
    for (bytes, reason) in [
        (encode(TEXT, b"[1,"), "Bad data format"),
        (encode(TEXT, b"[1] 2"), "Bad data format"),
        (encode(CBOR, b"\x82\x01"), "Bad data format"),
        (encode(TEXT - 3, b"1"), "version 0 of the module type ReJSON-RL"),
    ] {
        let reply = restore(client, "k", &bytes)?;
        assert!(reply.ends_with(reason), "{reply}");
    }
    expect(client, "JSON.STRLEN k", "9")
}

#[test]
fn resp3_has_replies_of_its_own() -> Result<()> {
    let server = Server::start(Program::Thermocline, NO_FSYNC)?;
    let client = &mut server.client()?;
    set(client, "$", r#"{"a":[1,2.5,"x",{"b":true}]}"#)?;
    client.run("HELLO 3")?;
    let double = |text: &str| Reply::Double(text.into());
    let object = Reply::Map(vec![(Reply::bulk("b"), Reply::Boolean(true))]);
    for (line, expected) in [
        ("JSON.TYPE k .a", vec![Reply::bulk("array")]),
        ("JSON.NUMINCRBY k .a[:3] 1", vec![Reply::Integer(2), double("3.5"), Reply::Null]),
        (
            "JSON.GET k FORMAT EXPAND1 $.a[1:3] .b",
            vec![Reply::Array(vec![double("3.5"), Reply::bulk("\"x\"")]), Reply::Array(vec![])],
        ),
        ("JSON.ARRPOP k FORMAT EXPAND $.a", vec![object]),
        ("BF.MADD f a a", vec![Reply::Boolean(true), Reply::Boolean(false)]),
    ] {
        assert_eq!(client.run(line)?, Reply::Array(expected), "{line}");
    }
    Ok(())
}
