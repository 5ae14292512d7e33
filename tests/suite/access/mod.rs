//! Passwords, disconnections, the ACL log, and what a client can do before it authenticates.
//! `scenes/access.txt` and `differential::access` cover the rules.

mod files;

use std::time::Duration;

use anyhow::Result;
use thermocline_tests::{Client, Program, Server};

use crate::support::{expect, on_both, wait_for_info};

const NO_AUTH: &str = "-NOAUTH Authentication required.";

fn logged_in(server: &Server, credentials: &str) -> Result<Client> {
    let mut client = server.client()?;
    client.run_ok(&format!("AUTH {credentials}"))?;
    Ok(client)
}

#[test]
fn requirepass_keeps_out_new_clients() -> Result<()> {
    on_both(|server| {
        let mut early = server.client()?;
        early.run_ok("CONFIG SET requirepass sesame")?;
        expect(&mut early, "PING", "+PONG")?;
        let mut late = server.client()?;
        for line in ["PING", "GET k", "MULTI", "SUBSCRIBE c", "INFO", "ACL WHOAMI", "SHUTDOWN"] {
            expect(&mut late, line, NO_AUTH)?;
        }
        assert!(late.run("HELLO 3 SETNAME me")?.to_string().starts_with("-NOAUTH HELLO must be"));
        assert!(late.run("HELLO 3 AUTH default no")?.to_string().starts_with("-WRONGPASS"));
        late.run_ok("AUTH sesame")?;
        expect(&mut late, "GET k", "nil")?;
        expect(&mut late, "RESET", "+RESET")?;
        expect(&mut late, "PING", NO_AUTH)?;
        early.run_ok("CONFIG SET requirepass ''")?;
        expect(&mut late, "PING", "+PONG")?;
        early.run_ok("ACL SETUSER default off")?;
        expect(&mut late, "PING", NO_AUTH)
    })
}

#[test]
fn an_unauthenticated_client_can_run_nothing_else() -> Result<()> {
    let server = Server::start(Program::Thermocline, &[("requirepass", "sesame")])?;
    let (mut root, mut anonymous) = (logged_in(&server, "sesame")?, server.client()?);
    for category in ["fast", "slow"] {
        for name in root.call(&["ACL", "CAT", category])?.items()? {
            let mut words: Vec<_> = name.text()?.split('|').collect();
            if ["auth", "hello", "quit", "reset"].contains(&words[0]) {
                continue;
            }
            let mut reply = anonymous.call(&words)?.to_string();
            while reply.contains("wrong number of arguments") {
                words.push("1");
                reply = anonymous.call(&words)?.to_string();
            }
            assert!(reply.ends_with(&NO_AUTH[1..]), "{words:?} => {reply}");
        }
    }
    Ok(())
}

#[test]
fn an_unauthenticated_client_is_held_to_small_requests_until_it_authenticates() -> Result<()> {
    let password = "p".repeat(2048);
    let server = Server::start(Program::Thermocline, &[("requirepass", &password)])?;
    let large = "v".repeat(100_000);
    let mut client = server.client()?;
    let replies = client.pipeline([
        &["PING"][..],
        &["AUTH", &password],
        &["SET", "k", &large],
        &["STRLEN", "k"],
    ])?;
    assert_eq!(
        replies.iter().map(ToString::to_string).collect::<Vec<_>>(),
        [NO_AUTH, "+OK", "+OK", "100000"]
    );
    assert!(client.call(&["CONFIG", "SET", "requirepass", &large[..2049]])?.is_error());

    for (input, error) in [
        ("*11\r\n".to_owned(), "multibulk"),
        ("*2\r\n$4\r\nAUTH\r\n$5000\r\n".to_owned(), "bulk"),
        ("x".repeat(4096), "bulk"),
    ] {
        let mut anonymous = server.client()?;
        anonymous.send_raw(input.as_bytes());
        assert_eq!(
            anonymous.read()?.to_string(),
            format!("-ERR Protocol error: unauthenticated {error} length")
        );
        assert!(anonymous.is_closed()?);
    }
    Ok(())
}

#[test]
fn an_unauthenticated_client_that_does_not_read_is_disconnected() -> Result<()> {
    let server = Server::start(Program::Thermocline, &[("requirepass", "sesame")])?;
    let (mut root, mut anonymous) = (logged_in(&server, "sesame")?, server.client()?);
    anonymous.set_timeout(Duration::from_secs(20))?;
    // The replies would be 200 MB, far more than the sockets hold.
    anonymous.send_raw("HELLO\n".repeat(1_000_000).as_bytes());
    let _ = anonymous.flush();
    wait_for_info(&mut root, "connected_clients", 1)
}

#[test]
fn deleting_a_user_disconnects_its_clients() -> Result<()> {
    on_both(|server| {
        let mut root = server.client()?;
        root.run_ok("ACL SETUSER u on nopass +@all ~* &*")?;
        let [mut idle, mut blocked, mut own] =
            [logged_in(server, "u x")?, logged_in(server, "u x")?, logged_in(server, "u x")?];
        blocked.send(&["BLPOP", "q", "0"]);
        blocked.flush()?;
        wait_for_info(&mut root, "blocked_clients", 1)?;
        own.send(&["ACL", "DELUSER", "u", "u"]);
        own.send(&["SET", "k", "v"]);
        assert_eq!(own.read()?.to_string(), "1");
        expect(&mut root, "RPUSH q job", "1")?;
        assert!(own.is_closed()? && idle.is_closed()? && blocked.is_closed()?);
        expect(&mut root, "EXISTS q k", "1")
    })
}

#[test]
fn losing_a_channel_disconnects_its_subscribers() -> Result<()> {
    on_both(|server| {
        let mut root = server.client()?;
        root.run_ok("ACL SETUSER u on nopass +@all &a* &b*")?;
        let subscriber = |line: &str| {
            let mut client = logged_in(server, "u x")?;
            client.run(line).map(|_| client)
        };
        let mut kept = subscriber("SUBSCRIBE a1")?;
        let lost = ["SUBSCRIBE b1", "SSUBSCRIBE b1", "PSUBSCRIBE a*"].map(subscriber);
        root.send(&["ACL", "SETUSER", "u", "resetchannels", "&a?"]);
        root.send(&["PUBLISH", "b1", "m"]);
        expect(&mut root, "PUBLISH a1 m", "+OK")?;
        for client in lost {
            assert!(client?.is_closed()?);
        }
        assert_eq!(kept.read()?.to_string(), r#"["message", "a1", "m"]"#);
        Ok(())
    })
}

/// Redis 8.8 checks the commands and channels again, but not the keys.
#[test]
fn a_key_that_is_taken_away_before_exec_is_not_written() -> Result<()> {
    let server = Server::start(Program::Thermocline, &[])?;
    let mut root = server.client()?;
    root.run_ok("ACL SETUSER u on nopass +@all ~k")?;
    let mut client = logged_in(&server, "u x")?;
    client.pipeline([&["MULTI"][..], &["SET", "k", "v"]])?;
    root.run_ok("ACL SETUSER u resetkeys")?;
    assert!(
        client.run("EXEC")?.to_string().ends_with("no permission to touch the specified keys]")
    );
    expect(&mut root, "EXISTS k", "0")
}

/// The count, reason, context, object and user of each entry.
fn log(client: &mut Client) -> Result<Vec<String>> {
    let entries = client.run("ACL LOG")?;
    let summary = |entry: &thermocline_tests::Reply| {
        let values: Vec<_> = entry.pairs()?.iter().take(5).map(|(_, it)| it.to_string()).collect();
        Ok(values.join(" ").replace('"', ""))
    };
    entries.items()?.iter().map(summary).collect()
}

#[test]
fn denials_are_logged_and_counted() -> Result<()> {
    on_both(|server| {
        let mut root = server.client()?;
        root.run_ok("ACL SETUSER u on >pw +@all -del ~a")?;
        let mut client = logged_in(server, "u pw")?;
        for line in ["GET z", "DEL a", "GET z", "AUTH u no", "EVAL 'redis.call(\"get\", \"y\")' 0"]
        {
            assert!(client.run(line)?.is_error());
        }
        client.run_ok("MULTI")?;
        assert!(client.run("PUBLISH c m")?.is_error());
        let expected = [
            "1 channel multi c u",
            "1 key lua y u",
            "1 auth toplevel AUTH u",
            "2 key toplevel z u",
            "1 command toplevel del u",
        ];
        assert_eq!(log(&mut root)?, expected);
        let entries = root.run("ACL LOG")?;
        for (entry, command) in entries.items()?.iter().zip(["publish", "eval", "auth", "get"]) {
            assert!(entry.to_string().contains(&format!(" cmd={command} user=u ")), "{entry}");
        }
        for (reason, total) in [("auth", "1"), ("cmd", "1"), ("key", "3"), ("channel", "1")] {
            assert_eq!(root.info("stats", &format!("acl_access_denied_{reason}"))?, total);
        }
        root.run_ok("CONFIG SET acllog-max-len 2")?;
        client.run("GET x")?;
        assert_eq!(log(&mut root)?, ["1 key multi x u", expected[0]]);
        root.run_ok("ACL LOG RESET")?;
        expect(&mut root, "ACL LOG", "[]")
    })
}

#[test]
fn the_log_is_small_and_blind_to_the_tiers() -> Result<()> {
    let server = Server::start(Program::Thermocline, &[])?;
    let mut client = server.client()?;
    for line in ["SET cold v", "DEBUG EVICT", "MULTI"] {
        client.run_ok(line)?;
    }
    client.pipeline([&["AUTH", &"n".repeat(3000), "pw"][..], &["GET", "cold"], &["EXEC"]])?;
    assert_eq!(log(&mut client)?, [format!("1 auth multi AUTH {}", "n".repeat(256))]);
    Ok(())
}

#[test]
fn no_error_repeats_a_password() -> Result<()> {
    let server = Server::start(Program::Thermocline, &[("loglevel", "debug")])?;
    let mut client = server.client()?;
    for rules in [
        "<sesame",
        "#sesame",
        "!sesame",
        "(>sesame)",
        "(+get >sesame)",
        "'(~a >sesame'",
        "'on >sesame'",
    ] {
        let reply = client.run(&format!("ACL SETUSER u {rules}"))?.to_string();
        assert!(reply.contains("(redacted)") && !reply.contains("sesame"), "{reply}");
    }
    client.run("AUTH u sesame")?;
    client.run_ok("CONFIG SET requirepass sesame")?;
    assert!(!client.run("ACL LOG")?.to_string().contains("sesame"));
    assert!(!server.log()?.contains("sesame"));
    Ok(())
}

#[test]
fn generated_passwords_have_the_length_asked_for() -> Result<()> {
    on_both(|server| {
        let mut client = server.client()?;
        for (line, len) in [
            ("ACL GENPASS", 64),
            ("ACL GENPASS 5", 2),
            ("ACL GENPASS 9", 3),
            ("ACL GENPASS 4096", 1024),
        ] {
            let reply = client.run(line)?;
            assert!(
                reply.bytes()?.len() == len && reply.bytes()?.iter().all(u8::is_ascii_hexdigit)
            );
        }
        assert!(client.run("ACL GENPASS")? != client.run("ACL GENPASS")?);
        Ok(())
    })
}
