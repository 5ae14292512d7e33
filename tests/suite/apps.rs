//! Real clients and frameworks: each script in `apps/` gets a server of its own.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use thermocline_tests::peers::{installed_at, skip_unless};

use crate::support::on_both;

const APPS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/apps");

fn run_script(name: &str) -> Result<()> {
    let apps = Path::new(APPS);
    // The runner is in Python, whatever the script is in.
    let python = apps.join(".venv/bin/python");
    if skip_unless(installed_at(python.clone()))?
        || name.starts_with("js_")
            && skip_unless(installed_at(apps.join("node_modules/.bin/node")))?
    {
        return Ok(());
    }
    on_both(|server| {
        let mut runner = Command::new(&python);
        let output =
            runner.arg(apps.join("run")).arg(server.port().to_string()).arg(name).output()?;
        let text = [output.stdout, output.stderr].concat();
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&text));
        Ok(())
    })
}

macro_rules! scripts {
    ($($name:ident),* $(,)?) => {
        const SCRIPTS: &[&str] = &[$(stringify!($name)),*];
        $(
            #[test]
            fn $name() -> Result<()> {
                run_script(stringify!($name))
            }
        )*
    };
}

scripts! {
    js_bullmq, js_ioredis, js_node_redis,
    py_celery, py_django, py_limits, py_redis, py_redis_cache, py_rq, py_streams,
}

#[test]
fn every_script_has_a_test() -> Result<()> {
    for entry in fs::read_dir(APPS)? {
        let file = entry?.file_name().to_string_lossy().into_owned();
        if let Some((name, "py" | "mjs")) = file.split_once('.') {
            assert!(name == "common" || SCRIPTS.contains(&name), "{file} is not in `scripts!`");
        }
    }
    Ok(())
}
