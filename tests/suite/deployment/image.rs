//! The image is unpacked as a container runtime would, and run with nothing else in its root.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result};
use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;
use thermocline_tests::peers::{binary, on_path, skip_unless};
use thermocline_tests::process::{Port, wait_for};
use thermocline_tests::{Client, Program};

use super::{items, json_of, output_of, spawn, text};
use crate::support::{expect, skip_without_namespaces, unshare};

#[test]
fn the_image_runs_as_its_own_user_and_keeps_its_data_on_the_volume() -> Result<()> {
    if skip_unless(on_path("umoci"))? || skip_unless(on_path("jq"))? || skip_without_namespaces()? {
        return Ok(());
    }
    let folder = TempDir::with_prefix("an image ")?;
    let run = |program: &str| {
        let mut command = Command::new(program);
        command.current_dir(folder.path());
        command
    };
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/image");
    output_of(run(script).arg(binary(Program::Thermocline)?).arg("."))?;
    output_of(run("umoci").args(["unpack", "--rootless", "--image", "oci:latest", "bundle"]))?;

    let listed = json_of(run("tar").args(["-xOf", "thermocline.tar", "manifest.json"]))?;
    let image = json_of(run("tar").args(["-xOf", "thermocline.tar", text(&listed[0]["Config"])]))?;
    assert_eq!(image["config"]["User"], "999:999");
    assert!(image["config"]["Volumes"]["/data"].is_object());
    let layer = format!("oci/{}", text(&listed[0]["Layers"][0]));
    assert!(output_of(run("tar").args(["-tvf", &layer, "./data"]))?.contains(" 999/999 "));

    let spec: Value = serde_json::from_slice(&fs::read(folder.path().join("bundle/config.json"))?)?;
    fs::create_dir(folder.path().join("volume"))?;
    let in_container = || {
        let script =
            "mount --bind bundle/rootfs bundle/rootfs && mount -o remount,bind,ro bundle/rootfs &&
            mount --rbind /proc bundle/rootfs/proc && mount --bind volume bundle/rootfs/data &&
            exec unshare --map-user=999 --map-group=999 --root=bundle/rootfs --wd=/data \"$@\"";
        let mut command = unshare();
        command.args(["sh", "-c", script, "sh"]).current_dir(folder.path());
        command.env_remove("LD_LIBRARY_PATH").env("PATH", "/usr/bin:/bin");
        command
    };
    let (port, log) = (Port::reserve()?, folder.path().join("log"));
    for count in ["1", "2"] {
        let mut command = in_container();
        command.args(items(&spec["process"]["args"]).iter().map(text));
        command.args(["--port", &port.number.to_string(), "--bind", "127.0.0.1"]);
        let mut server = spawn(command, &log)?;
        // By name, which needs the C library's resolver.
        fs::write(folder.path().join("bundle/rootfs/etc/hosts"), "127.0.0.1 localhost\n")?;
        let address = format!("localhost:{}", port.number);
        let ping = || Ok(output_of(in_container().args(["thermocline", "ping", &address])).ok());
        wait_for("the server", ping)
            .with_context(|| fs::read_to_string(&log).unwrap_or_default())?;
        let mut client = Client::connect(port.number)?;
        expect(&mut client, "INCR starts", count)?;
        expect(&mut client, "CONFIG GET protected-mode", r#"["protected-mode", "yes"]"#)?;
        server.signal(Signal::TERM)?;
        assert!(server.wait()?.success());
    }
    assert!(folder.path().join("volume/thermocline/FORMAT").is_file());
    Ok(())
}
