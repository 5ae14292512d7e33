//! What `make build` and `make install` do with the binary.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use tempfile::TempDir;
use thermocline_tests::{Program, peers};

use crate::deployment::output_of;

fn install(root: &Path) -> Result<()> {
    let mut script = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/install"));
    script.arg(peers::binary(Program::Thermocline)?).env("DESTDIR", root).env("PREFIX", "/opt/t");
    output_of(&mut script).map(drop)
}

#[test]
fn an_installed_server_needs_nothing_of_the_builder_s() -> Result<()> {
    let folder = TempDir::new()?;
    let (staged, root) = (folder.path().join("staged here"), folder.path().join("root"));
    install(&staged)?;
    let settings = staged.join("etc/thermocline/thermocline.conf");
    assert!(fs::read_to_string(&settings)?.contains("\ndir /var/lib/thermocline\n"));
    fs::write(&settings, "port 7000\n")?;
    install(&staged)?;
    assert_eq!(fs::read_to_string(&settings)?, "port 7000\n");

    fs::rename(&staged, &root)?;
    let unit = fs::read_to_string(root.join("opt/t/lib/systemd/system/thermocline.service"))?;
    assert!(unit.contains("\nExecStart=/opt/t/bin/thermocline /etc/thermocline/"), "{unit}");
    let binary = root.join("opt/t/bin/thermocline");
    assert!(output_of(Command::new(&binary).arg("--version"))?.starts_with("Thermocline"));
    let libraries = output_of(Command::new("ldd").arg(&binary))?;
    for (_, path) in libraries.lines().filter_map(|line| line.split_once(" => ")) {
        let is_the_system_s = path.starts_with("/lib") || path.starts_with("/usr/");
        assert!(is_the_system_s || Path::new(path).starts_with(&root), "{libraries}");
    }
    Ok(())
}
