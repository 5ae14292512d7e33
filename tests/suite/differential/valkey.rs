//! The commands and options that Valkey has and Redis lacks, against Valkey.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use fastrand::Rng;
use thermocline_tests::peers::skip_without;
use thermocline_tests::{Client, Program, Reply, Server};

use crate::support::{NO_FSYNC, TINY, id_of, seed};

/// Runs `observe` on Valkey and on Thermocline, and compares the lines that it notes.
fn compare(observe: impl Fn(Program, &mut Vec<String>) -> Result<()>) -> Result<()> {
    if skip_without(Program::Valkey)? {
        return Ok(());
    }
    let (mut theirs, mut ours) = (Vec::new(), Vec::new());
    observe(Program::Valkey, &mut theirs).context("on Valkey")?;
    observe(Program::Thermocline, &mut ours)?;
    for (ours, theirs) in ours.iter().zip(&theirs) {
        assert_eq!(ours, theirs);
    }
    assert!(ours.len() == theirs.len() && !ours.is_empty());
    Ok(())
}

/// Runs commands that are separated by commas, and notes each with its reply.
fn note(client: &mut Client, lines: &str, seen: &mut Vec<String>) -> Result<()> {
    for line in lines.split(',').map(str::trim) {
        seen.push(format!("{line} => {}", client.run(line)?));
    }
    Ok(())
}

#[test]
fn conditions_and_scans() -> Result<()> {
    let lines = "SET s a, DELIFEQ s b, DELIFEQ s a, DELIFEQ s a, ZADD z 1 a 2 b, DELIFEQ z a,
        ZSCAN z 0 NOSCORES, ZSCAN z 0 MATCH b NOSCORES, HSETEX h XX FIELDS 1 a 1,
        HSETEX h NX FNX FIELDS 1 a 1, HSETEX h NX FIELDS 1 b 1, HSETEX h XX FNX FIELDS 1 b 1,
        HSETEX h XX NX FIELDS 1 c 1, HLEN h";
    compare(|program, seen| {
        let server = Server::start(program, &[])?;
        note(&mut server.client()?, lines, seen)
    })
}

#[test]
fn polygons() -> Result<()> {
    let refused = "GEOSEARCH g BYPOLYGON 2 0 0 4 0 ASC, GEOSEARCH g BYPOLYGON x 0 0 4 0,
        GEOSEARCH g BYPOLYGON 3 0 0 4 0 2, GEOSEARCH g BYPOLYGON 3 0 0 4 0 2 89,
        GEOSEARCH g FROMLONLAT 1 1 BYPOLYGON 3 0 0 4 0 2 4,
        GEOSEARCH g BYPOLYGON 3 0 0 4 0 2 4 BYRADIUS 1 km";
    compare(|program, seen| {
        let settings =
            if program == Program::Valkey { Vec::new() } else { [NO_FSYNC, TINY].concat() };
        let server = Server::start(program, &settings)?;
        let mut client = server.client()?;
        let mut rng = Rng::with_seed(seed()?);
        note(&mut client, refused, seen)?;
        for (longitude, latitude, span) in
            [(13.0, 52.0, 0.01), (-70.0, -30.0, 3.0), (-30.0, -30.0, 60.0)]
        {
            let mut point = || {
                format!("{:.6} {:.6}", longitude + span * rng.f64(), latitude + span * rng.f64())
            };
            let places: Vec<_> = (0..200).map(|it| format!("{} m{it}", point())).collect();
            note(&mut client, &format!("DEL g, GEOADD g {}", places.join(" ")), seen)?;
            for round in 0..30 {
                let vertices: Vec<_> = (0..3 + round % 5).map(|_| point()).collect();
                let polygon = format!("g BYPOLYGON {} {}", vertices.len(), vertices.join(" "));
                let lines = format!(
                    "GEOSEARCH {polygon}, GEOSEARCH {polygon} DESC COUNT 5 WITHDIST,
                    GEOSEARCHSTORE d {polygon}, ZRANGE d 0 -1"
                );
                note(&mut client, &lines, seen)?;
            }
        }
        Ok(())
    })
}

#[test]
fn client_filters() -> Result<()> {
    let filters = "NAME b, NOT-NAME b, NAME '', LIB-NAME lib, NOT-LIB-NAME lib, LIB-VER 1, NOT-LIB-VER 1,
        DB 3, NOT-DB 3, DB 99, NOT-DB x, FLAGS P, FLAGS NP, NOT-FLAGS N, FLAGS q, NOT-FLAGS q, CAPA r,
        NOT-CAPA r, CAPA x, IP 127.0.0.1, IP 127.0.0, NOT-IP 127.0.0.1, TYPE primary, NOT-TYPE pubsub,
        USER default SKIPME yes, NOT-USER default, NOT-USER x, IDLE 9999, IDLE 0, MAXAGE 9999,
        NOT-ADDR x, NOT-LADDR x, ID $B $C NOT-DB 3, NOT-ID $B $C, NOT-ID 0, NOT-IDLE 1, NAME";
    compare(|program, seen| {
        let server = Server::start(program, &[])?;
        let mut clients = [server.client()?, server.client()?, server.client()?];
        let [b, c] = [id_of(&mut clients[1])?, id_of(&mut clients[2])?];
        let setups = [
            "CLIENT SETNAME a",
            "CLIENT SETNAME b, SELECT 3, CLIENT SETINFO LIB-NAME lib, CLIENT CAPA other redirect",
            "CLIENT SETNAME c, CLIENT SETINFO LIB-VER 1, SUBSCRIBE news",
        ];
        for (client, lines) in clients.iter_mut().zip(setups) {
            note(client, lines, seen)?;
        }
        let mut run = |line: String| clients[0].run(&line.replace("$B", &b).replace("$C", &c));
        for filter in filters.split(',') {
            let reply = run(format!("CLIENT LIST {}", filter.trim()))?;
            let text = if reply.is_error() { reply.to_string() } else { reply.text()?.to_owned() };
            let names = text
                .split(' ')
                .filter(|field| reply.is_error() || field.len() == 6 && field.starts_with("name="));
            seen.push(format!("{filter} => {:?}", names.collect::<BTreeSet<_>>()));
        }
        for filter in ["NAME a", "NAME b DB 0", "ID $B $C NOT-FLAGS P", "NAME c"] {
            seen.push(run(format!("CLIENT KILL {filter}"))?.to_string());
        }
        Ok(())
    })
}

#[test]
fn a_replica_redirects_those_who_ask() -> Result<()> {
    let lines = "CLIENT CAPA redirect, GET a, SET a 1, DBSIZE, PING, PUBLISH a b, MULTI, GET a, EXEC,
        READONLY, GET a, SET a 1, READWRITE, GET a, READONLY, RESET, GET a, REPLICAOF NO ONE, GET a";
    compare(|program, seen| {
        let (primary, replica) = (Server::start(program, &[])?, Server::start(program, &[])?);
        let mut client = replica.client()?;
        client.run_ok("SET own 1")?;
        client.run_ok(&format!("REPLICAOF 127.0.0.1 {}", primary.port()))?;
        note(&mut client, lines, seen)?;
        for line in seen {
            *line = line.replace(&primary.port().to_string(), "PORT");
        }
        Ok(())
    })
}

#[test]
fn large_requests_and_replies_are_logged() -> Result<()> {
    compare(|program, seen| {
        let server = Server::start(program, &[])?;
        let mut client = server.client()?;
        let lines = format!(
            "CONFIG SET commandlog-request-larger-than 300 commandlog-reply-larger-than 900,
            CONFIG SET commandlog-large-request-max-len 2, SET a {0}, SET b {0}, SET c 1, APPEND a {0},
            GET b, GET a, COMMANDLOG LEN large-request, COMMANDLOG LEN other, COMMANDLOG GET -2 slow",
            "x".repeat(500)
        );
        note(&mut client, &lines, seen)?;
        for log in ["large-reply", "large-request"] {
            for entry in client.run(&format!("COMMANDLOG GET -1 {log}"))?.items()? {
                let fields: Vec<&Reply> =
                    [0, 2, 3].iter().filter_map(|at| entry.items().ok()?.get(*at)).collect();
                seen.push(format!("{fields:?}"));
            }
        }
        note(&mut client, "COMMANDLOG RESET large-reply, COMMANDLOG LEN large-reply", seen)
    })
}
