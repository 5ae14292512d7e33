//! The image and the deployment files in `config/`, each in its own tools.

mod examples;
mod image;
mod prometheus;

use std::fs::File;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::Value;
use thermocline_tests::process::Process;

const CONFIG: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../config");

pub fn output_of(command: &mut Command) -> Result<String> {
    // Cargo sets this for the programs that it runs.
    let output = command.env_remove("LD_LIBRARY_PATH").output()?;
    ensure!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

fn json_of(command: &mut Command) -> Result<Value> {
    Ok(serde_json::from_str(&output_of(command)?)?)
}

fn items(array: &Value) -> &[Value] {
    array.as_array().unwrap_or_else(|| panic!("{array} is no array"))
}

fn text(string: &Value) -> &str {
    string.as_str().unwrap_or_else(|| panic!("{string} is no string"))
}

/// Starts a program, which writes all its output to `log`.
fn spawn(mut command: Command, log: &Path) -> Result<Process> {
    let log = File::create(log)?;
    command.stdout(log.try_clone()?).stderr(log);
    Process::spawn(command)
}
