//! Mutated input for the parsers that clients can reach. A debug build also checks for overflow.

use anyhow::{Context, Result};
use fastrand::Rng;
use thermocline_tests::client::split;
use thermocline_tests::{Program, Server};

use crate::support::{NO_FSYNC, expect, knob, seed};

/// Sound requests, whose last word is mutated. `;` separates requests that go together.
const SAMPLES: &[&str] = &[
    r#"EVAL "return cjson.encode(cjson.decode(ARGV[1]))" 0 "{\"a\":[1,-2.5e3,null,true],\"\\ud83d\\ude00\\n\":{}}""#,
    r#"EVAL "return cmsgpack.pack(cmsgpack.unpack(ARGV[1]))" 0 "\x82\xa1a\x93\x01\xcb@\x04\x00\x00\x00\x00\x00\x00\xc3\xd9\x01b\xdc\x00\x01\xd2\xff\xff\xff\x00""#,
    r#"EVAL "return {struct.unpack(ARGV[1], ('\\1\\0'):rep(20))}" 0 "<!4bi3>Hc2sxdBc0""#,
    r#"EVAL "return struct.pack(ARGV[1], 1, 2, 'ab', 'cd', 5)" 0 "<!8bI7c2sf""#,
    r#"EVAL "return {('ab (c(d)) 12 ab'):gsub(ARGV[1], '%0')}" 0 "(%a+)%s-%b()[^%d]*()%f[%d].?""#,
    r#"EVAL "return ('hello'):gsub('(l+)(o)', ARGV[1])" 0 "%2%%%1x%0""#,
    r#"EVAL "return ARGV[1]:format(1, 2.5, 'text', 'q')" 0 "%05d %-8.3g %.2s %q""#,
    r#"EVAL "return {tonumber(ARGV[1]), bit.tohex(ARGV[1])}" 0 "0x1.8p3""#,
    r##"SCRIPT LOAD "#!lua flags=no-writes,allow-oom\nreturn 1""##,
    r##"FUNCTION LOAD REPLACE "#!lua name=\"a\"\nredis.register_function('f', function() end)""##,
    r#"SET h "HYLL\x01\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x80`\xf3\x80P\xb1\x84K\xfb\x80BZ"; PFCOUNT h; PFMERGE m h; PFADD h a b; DEL m"#,
    r#"JSON.SET j $ '{"a":[1,-2.5e3,{"a":"x\n"}],"b":{"a":[[],true]}}'"#,
    r#"JSON.GET j '$..a[?(@.a =~ "x+" || @ >= 1 && $.b[*][0:2:1] != null)]["a","b"]'"#,
    r#"JSON.CLEAR j '..a[-1,0].*'; JSON.SET j $ '{"a":[1,[2],{"a":[{"a":3}]}]}'"#,
    r#"SET f "-1234.5678e-12"; INCRBYFLOAT f 0x1p-3"#,
    r#"ZADD z "1.7976931348623157e308" m"#,
    r#"ZRANGEBYSCORE z -inf "(1e-400""#,
    r#"XRANGE s - "(18446744073709551615-18446744073709551615""#,
    r##"BITFIELD b OVERFLOW SAT GET i63 "#100""##,
    r#"KEYS "*[^a-z\\]]?h*\\""#,
    r#"SORT z BY "w_*->field""#,
    r#"ACL SETUSER u reset "(%RW~a[b-c]* &news.* +config|get -@admin)"; ACL GETUSER u"#,
    r#"CONFIG SET client-output-buffer-limit "pubsub 32mb 8MB 60 slave 1gb 0 0""#,
    r#"CONFIG SET latency-tracking-info-percentiles "50 99.9""#,
    r#"CONFIG SET save "3600 1 300 100""#,
];

fn mutate(rng: &mut Rng, bytes: &mut Vec<u8>) {
    const NOTABLE: &[&[u8]] =
        &[b"\0", b"\xff", b"\x7f", b"\x80", b"-", b"\\", b"99999999999999999999"];
    let (start, other) = (rng.usize(..=bytes.len()), rng.usize(..=bytes.len()));
    let stretch = bytes[start.min(other)..start.max(other)].to_vec();
    let next = (start + 1).min(bytes.len());
    match rng.u8(..6) {
        0 => bytes.truncate(start),
        1 => drop(bytes.drain(start..next)),
        2 => drop(bytes.splice(start..next, [rng.u8(..)])),
        3 => drop(bytes.splice(start..next, stretch.first().copied())),
        4 => drop(bytes.splice(start..start, stretch)),
        _ => drop(bytes.splice(start..start, NOTABLE[rng.usize(..NOTABLE.len())].to_vec())),
    }
}

#[test]
fn mutated_input_gets_a_reply() -> Result<()> {
    let server = Server::start(Program::Thermocline, NO_FSYNC)?;
    let (mut client, mut rng) = (server.client()?, Rng::with_seed(seed()?));
    for sample in SAMPLES {
        let sound = sample.split("; ").map(split).collect::<Result<Vec<_>>>()?;
        let replies = client.pipeline(&sound)?;
        assert_eq!(replies.iter().find(|reply| reply.is_error()), None, "{sample}");
        let target = sound[0].len() - if sample.starts_with("ZADD") { 2 } else { 1 };
        for _ in 0..knob("THERMOCLINE_MUTATIONS", 500)? {
            let mut requests = sound.clone();
            (0..rng.usize(1..5)).for_each(|_| mutate(&mut rng, &mut requests[0][target]));
            let input = requests[0][target].escape_ascii();
            let outcome = client.pipeline(&requests);
            outcome.with_context(|| format!("{sample} with \"{input}\". {}", server.log_tail()))?;
        }
    }
    expect(&mut client, "PING", "+PONG")
}
