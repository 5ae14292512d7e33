//! TLS, with certificates that are made for each test.

use std::fs;
use std::io::{BufReader, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use rustls::{CipherSuite, ClientConnection, ProtocolVersion, StreamOwned};
use thermocline_tests::client::encode;
use thermocline_tests::identity::Identity;
use thermocline_tests::peers::{redis_tool, skip_without};
use thermocline_tests::process::{Port, wait_for};
use thermocline_tests::server::Settings;
use thermocline_tests::{Client, Program, Reply, Server};

use crate::support::noise;

struct Secured {
    server: Server,
    port: Port,
    identity: Identity,
}

struct Session(BufReader<StreamOwned<ClientConnection, TcpStream>>);

impl Session {
    fn call(&mut self, args: &[&str]) -> Result<Reply> {
        let mut frame = Vec::new();
        encode(args, &mut frame);
        self.0.get_mut().write_all(&frame)?;
        Reply::read(&mut self.0)
    }

    fn is_served(&mut self) -> bool {
        self.call(&["PING"]).is_ok_and(|reply| reply == Reply::simple("PONG"))
    }
}

impl Secured {
    fn start(settings: Settings) -> Result<Self> {
        let (identity, port) = (Identity::new()?, Port::reserve()?);
        let [cert, key, ca] = ["leaf.crt", "leaf.key", "ca.crt"].map(|name| identity.path(name));
        let base = [
            ("tls-port", &*port.number.to_string()),
            ("tls-cert-file", &cert),
            ("tls-key-file", &key),
            ("tls-ca-cert-file", &ca),
        ];
        let server = Server::start(Program::Thermocline, &[&base, settings].concat())?;
        Ok(Self { server, port, identity })
    }

    /// A session that trusts the server's current authority, and shows the certificate of `client`.
    fn connect(&self, client: Option<&Identity>) -> Result<Session> {
        let config = self.identity.client_config(client)?;
        let connection = ClientConnection::new(config, "localhost".try_into()?)?;
        let socket = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port.number))?;
        socket.set_read_timeout(Some(Duration::from_secs(60)))?;
        Ok(Session(BufReader::new(StreamOwned::new(connection, socket))))
    }

    fn set(&self, name: &str, value: &str) -> Result<Reply> {
        self.server.client()?.call(&["CONFIG", "SET", name, value])
    }
}

#[test]
fn client_certificates_are_checked_as_configured() -> Result<()> {
    let (secured, untrusted) = (Secured::start(&[])?, Identity::new()?);
    let served = || -> Result<Vec<bool>> {
        let clients = [Some(&secured.identity), Some(&untrusted), None];
        clients.into_iter().map(|client| Ok(secured.connect(client)?.is_served())).collect()
    };
    assert_eq!(served()?, [true, false, false]);
    secured.set("tls-auth-clients", "optional")?;
    assert_eq!(served()?, [true, false, true]);
    secured.set("tls-auth-clients", "no")?;
    assert_eq!(served()?, [true, true, true]);

    secured.set("tls-auth-clients", "yes")?;
    assert_eq!(secured.set("tls-ca-cert-dir", &untrusted.path(""))?, Reply::ok());
    assert_eq!(served()?, [true, false, false], "only a hashed name is trusted");
    fs::copy(untrusted.path("ca.crt"), untrusted.path("0123abcd.0"))?;
    secured.set("tls-ca-cert-dir", &untrusted.path(""))?;
    assert_eq!(served()?, [true, true, false]);
    Ok(())
}

#[test]
fn large_values_cross_in_either_version() -> Result<()> {
    let secured = Secured::start(&[("tls-ciphersuites", "TLS_CHACHA20_POLY1305_SHA256")])?;
    let value = noise(3 << 20, 1);
    for (protocols, version) in
        [("", ProtocolVersion::TLSv1_3), ("TLSv1.1 TLSv1.2", ProtocolVersion::TLSv1_2)]
    {
        assert_eq!(secured.set("tls-protocols", protocols)?, Reply::ok());
        let mut session = secured.connect(Some(&secured.identity))?;
        assert_eq!(session.call(&["SET", "k", &value])?, Reply::ok());
        assert!(session.call(&["GET", "k"])?.text()? == value);
        let connection = &session.0.get_ref().conn;
        assert_eq!(connection.protocol_version(), Some(version));
        let suite = connection.negotiated_cipher_suite().map(|suite| suite.suite());
        assert_eq!(
            suite == Some(CipherSuite::TLS13_CHACHA20_POLY1305_SHA256),
            protocols.is_empty()
        );
    }
    assert!(secured.set("tls-protocols", "TLSv1.1")?.is_error());
    Ok(())
}

#[test]
fn a_certificate_is_renewed_whole_or_not_at_all() -> Result<()> {
    let (secured, renewed) = (Secured::start(&[("tls-auth-clients", "no")])?, Identity::new()?);
    let mut old_session = secured.connect(None)?;
    assert!(old_session.is_served());
    let install = |name| fs::copy(renewed.path(name), secured.identity.path(name));
    let reload = || secured.set("tls-cert-file", &secured.identity.path("leaf.crt"));

    install("leaf.crt")?;
    assert!(reload()?.to_string().ends_with("Check server logs."), "the key is the old one");
    assert!(secured.connect(None)?.is_served());
    install("leaf.key")?;
    install("ca.crt")?;
    assert!(!secured.connect(None)?.is_served());
    assert_eq!(reload()?, Reply::ok());
    assert!(secured.connect(None)?.is_served() && old_session.is_served());
    Ok(())
}

#[test]
fn a_renewed_certificate_is_picked_up_after_the_interval() -> Result<()> {
    let secured = Secured::start(&[("tls-auth-clients", "no"), ("tls-auto-reload-interval", "1")])?;
    let renewed = Identity::new()?;
    for name in ["leaf.crt", "leaf.key", "ca.crt"] {
        fs::copy(renewed.path(name), secured.identity.path(name))?;
    }
    wait_for("the new certificate", || Ok(secured.connect(None)?.is_served().then_some(())))
}

#[test]
fn a_handshake_is_bounded_in_time_and_size() -> Result<()> {
    let secured = Secured::start(&[("tls-handshake-timeout", "1")])?;
    assert!(Client::connect(secured.port.number)?.is_closed()?, "a silent client stays");

    secured.set("tls-handshake-timeout", "3600")?;
    let mut client = Client::connect(secured.port.number)?;
    // A record of 16 KB, which starts a hello of 60 KB.
    client.send_raw(&[0x16, 3, 1, 0x40, 0, 1, 0, 0xf0, 0]);
    client.send_raw(&[0; (16 << 10) - 4]);
    client.flush()?;
    assert!(client.is_closed()?);
    assert!(secured.connect(Some(&secured.identity))?.is_served());
    Ok(())
}

/// Requests that arrived with the end of the handshake once counted towards its size limit.
#[test]
fn a_large_request_may_follow_the_handshake_at_once() -> Result<()> {
    let secured = Secured::start(&[("tls-auth-clients", "no")])?;
    let (mut session, mut frame) = (secured.connect(None)?, Vec::new());
    encode(&["APPEND", "k", &"v".repeat(50_000)], &mut frame);
    session.0.get_mut().conn.writer().write_all(&frame)?;
    assert_eq!(Reply::read(&mut session.0)?.integer()?, 50_000);
    assert!(session.is_served());
    Ok(())
}

#[test]
fn redis_cli_connects() -> Result<()> {
    if skip_without(Program::Redis)? {
        return Ok(());
    }
    let secured = Secured::start(&[])?;
    let mut cli = Command::new(redis_tool("redis-cli")?);
    cli.args(["--tls", "-h", "127.0.0.1", "-p", &secured.port.number.to_string()]);
    for (option, name) in [("--cacert", "ca.crt"), ("--cert", "leaf.crt"), ("--key", "leaf.key")] {
        cli.arg(option).arg(secured.identity.path(name));
    }
    let output = cli.args(["INCRBY", "k", "42"]).output()?;
    assert_eq!(output.stdout, b"42\n", "{}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

#[test]
fn an_https_request_runs_nothing() -> Result<()> {
    let secured = Secured::start(&[("tls-auth-clients", "no")])?;
    let mut session = secured.connect(None)?;
    session.0.get_mut().write_all(b"POST / HTTP/1.1\r\n\r\nSET stray 1\r\n")?;
    assert!(!session.is_served());
    assert_eq!(secured.server.client()?.run("EXISTS stray")?, Reply::Integer(0));
    Ok(())
}
