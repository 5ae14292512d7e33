//! An archive on SeaweedFS's S3.
//!
//! Every server and tool here is given an endpoint on loopback and static keys, so none asks any
//! other host.

use std::fs::{self, File};
use std::io::Write;
use std::net::{Ipv4Addr, TcpStream};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use tempfile::TempDir;
use thermocline_tests::peers::{seaweedfs, skip_unless};
use thermocline_tests::process::{Port, Process, wait_for};

use super::moments::undo_a_flushall;
use super::{Archive, archived, info, wait_until};

const ACCESS_KEY: &str = "hushed-access-key";
const SECRET_KEY: &str = "hushed-secret-key";

struct Seaweed {
    _process: Process,
    /// Two for each part: S3's, the filer's, and then the rest.
    ports: Vec<Port>,
    folder: TempDir,
}

impl Seaweed {
    fn start() -> Result<Self> {
        let folder = TempDir::new()?;
        let identities = format!(
            r#"{{"identities": [{{"name": "test", "actions": ["Admin", "Read", "Write", "List"],
            "credentials": [{{"accessKey": "{ACCESS_KEY}", "secretKey": "{SECRET_KEY}"}}]}}]}}"#
        );
        fs::write(folder.path().join("s3.json"), identities)?;
        let mut command = Command::new(seaweedfs()?);
        command.current_dir(folder.path()).args(
            "server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.peers=none \
             -master.volumeSizeLimitMB=64 -volume.max=32 -volume.minFreeSpace=0 -s3 -s3.config=s3.json \
             -s3.port.iceberg=0 -s3.localSocket=s3.sock -filer.localSocket=filer.sock"
                .split(' '),
        );
        let mut ports = Vec::new();
        for part in ["s3", "filer", "master", "volume"] {
            for option in ["port", "port.grpc"] {
                let port = Port::reserve()?;
                command.arg(format!("-{part}.{option}={}", port.number));
                ports.push(port);
            }
        }
        let log = File::create(folder.path().join("log"))?;
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        let seaweed = Self { _process: Process::spawn(command)?, ports, folder };
        let connect = |port: &Port| TcpStream::connect((Ipv4Addr::LOCALHOST, port.number)).ok();
        wait_for("SeaweedFS to listen", || Ok(connect(&seaweed.ports[0]))).with_context(|| {
            fs::read_to_string(seaweed.folder.path().join("log")).unwrap_or_default()
        })?;
        // A bucket is a folder of the filer, which needs no keys.
        let mut filer = connect(&seaweed.ports[2]).context("the filer does not listen")?;
        filer.write_all(b"POST /buckets/bucket/ HTTP/1.0\r\nContent-Length: 0\r\n\r\n")?;
        std::io::copy(&mut filer, &mut std::io::sink())?;
        Ok(seaweed)
    }

    fn archive(&self, prefix: &str) -> Result<Archive> {
        let settings = vec![
            ("archive-s3-endpoint", format!("http://127.0.0.1:{}", self.ports[0].number)),
            ("archive-s3-access-key", ACCESS_KEY.into()),
            ("archive-s3-secret-key", SECRET_KEY.into()),
        ];
        Archive::at(format!("s3://bucket/{prefix}"), settings)
    }
}

/// One test, since SeaweedFS takes seconds to start.
#[test]
fn a_flushall_is_undone_from_s3_and_no_key_is_logged() -> Result<()> {
    if skip_unless(seaweedfs())? {
        return Ok(());
    }
    let seaweed = Seaweed::start()?;
    undo_a_flushall(&mut seaweed.archive("first")?)?;

    let mut archive = seaweed.archive("second/deeper")?;
    let server =
        archive.spawn(&[("archive-s3-secret-key", "hushed-but-wrong"), ("loglevel", "debug")])?;
    wait_until(&server, "archive_last_error", |error| error.ends_with("SignatureDoesNotMatch"))?;
    let mut client = server.client()?;
    let shown = client.run("INFO everything")?.to_string();
    client.run_ok("CONFIG SET slowlog-log-slower-than 0")?;
    client.run_ok(&format!("CONFIG SET archive-s3-secret-key {SECRET_KEY} archive-retention 1"))?;
    let shown = shown + &client.run("SLOWLOG GET")?.to_string();
    let first = archived(&server)?;
    wait_for("pruning", || {
        client.run("INCR count")?;
        let list = archive.run(&["--list"]).unwrap_or_default();
        let from = list.lines().nth(1).and_then(|line| line.split("  ").nth(1));
        Ok(from.is_some_and(|from| *from > *first.time).then_some(()))
    })?;
    client.run_ok("CONFIG SET archive-retention 0")?;
    let last = archived(&server)?;
    assert_eq!(info(&server, "archive_last_error")?, "");
    let shown = shown + &archive.restore(&["--loglevel", "debug"])? + &server.log()?;
    assert!(!shown.contains("hushed") && !shown.contains("AWS4"), "{shown}");
    archive.expect_moment(&last)
}
