//! Links and clients with the certificates that `openssl req -x509` makes.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};
use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair};
use tempfile::TempDir;
use thermocline_tests::Program::{self, Redis, Thermocline};
use thermocline_tests::peers::{redis_tool, skip_without};
use thermocline_tests::process::Port;

use super::Node;

const P_256: &[&str] = &["ec", "-pkeyopt", "ec_paramgen_curve:P-256"];

/// A folder with `self.crt` and `self.key`.
struct SelfSigned(TempDir);

impl SelfSigned {
    fn new(key_kind: &[&str]) -> Result<Self> {
        let folder = TempDir::new()?;
        let mut openssl = Command::new(redis_tool("openssl")?);
        openssl.args("req -x509 -nodes -subj /CN=test -keyout self.key -out self.crt".split(' '));
        let output = openssl.arg("-newkey").args(key_kind).current_dir(&folder).output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(Self(folder))
    }

    fn expired() -> Result<Self> {
        let (mut authority, key) = (CertificateParams::new([])?, KeyPair::generate()?);
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.not_after = rcgen::date_time_ymd(2001, 1, 1);
        let expired = Self(TempDir::new()?);
        fs::write(expired.path("self.crt"), authority.self_signed(&key)?.pem())?;
        fs::write(expired.path("self.key"), key.serialize_pem())?;
        Ok(expired)
    }

    fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    /// A server that shows this certificate, and trusts only `trusted`.
    fn start(&self, program: Program, trusted: &Self) -> Result<(Node, Port)> {
        let port = Port::reserve()?;
        let settings = [
            ("tls-port", &*port.number.to_string()),
            ("tls-cert-file", &self.path("self.crt")),
            ("tls-key-file", &self.path("self.key")),
            ("tls-ca-cert-file", &trusted.path("self.crt")),
            ("tls-replication", "yes"),
        ];
        Ok((Node::start(program, &settings)?, port))
    }
}

#[test]
fn a_self_signed_certificate_serves_either_end_of_a_link() -> Result<()> {
    if skip_without(Redis)? {
        return Ok(());
    }
    let (one, other) = (SelfSigned::new(&["rsa:2048"])?, SelfSigned::new(P_256)?);
    for (first, second) in [(Redis, Thermocline), (Thermocline, Redis)] {
        let (mut primary, port) = one.start(first, &other)?;
        let (mut replica, _port) = other.start(second, &one)?;
        primary.client.run_ok("SET a 1")?;
        replica.point_at(port.number)?;
        replica.catch_up(&mut primary)?;
        replica.expect("GET a", r#""1""#)?;
    }
    Ok(())
}

#[test]
fn a_self_signed_certificate_must_be_the_trusted_one_and_in_date() -> Result<()> {
    if skip_without(Redis)? {
        return Ok(());
    }
    let (good, untrusted) = (SelfSigned::new(P_256)?, SelfSigned::new(P_256)?);
    let expired = SelfSigned::expired()?;
    for (shown, trusted, cause) in
        [(&untrusted, &good, "CaUsedAsEndEntity"), (&expired, &expired, "expired")]
    {
        for is_primary_at_fault in [true, false] {
            let (mut faulty, faulty_port) = shown.start(Thermocline, &good)?;
            let (mut judge, judge_port) = good.start(Thermocline, trusted)?;
            judge.client.run_ok("CONFIG SET loglevel verbose")?;
            if is_primary_at_fault {
                judge.point_at(faulty_port.number)?;
            } else {
                faulty.point_at(judge_port.number)?;
            }
            judge.wait_for_log(cause)?;
            assert_eq!([judge.syncs()?, faulty.syncs()?], [(0, 0); 2]);
        }
    }
    Ok(())
}

#[test]
fn a_key_of_an_unsupported_kind_is_named_as_the_cause() -> Result<()> {
    if skip_without(Redis)? {
        return Ok(());
    }
    let unusual = SelfSigned::new(&["ec", "-pkeyopt", "ec_paramgen_curve:P-521"])?;
    let refusal = unusual.start(Thermocline, &unusual).err().map(|error| format!("{error:#}"));
    assert!(refusal.as_ref().is_some_and(|it| it.contains("ECDSA P-256 or P-384")), "{refusal:?}");

    let (_primary, port) = unusual.start(Redis, &unusual)?;
    let usual = SelfSigned::new(P_256)?;
    let (mut replica, _port) = usual.start(Thermocline, &unusual)?;
    replica.point_at(port.number)?;
    replica.wait_for_log("ECDSA P-256 or P-384")
}
