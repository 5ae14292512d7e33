//! Real cluster clients and BullMQ, while a shard is added and another is removed.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use thermocline_tests::cluster::Cluster;
use thermocline_tests::peers::{installed_at, skip_unless};
use thermocline_tests::process::Process;

use super::{PATIENT, lacks_etcd};

const SCRIPTS: [(&str, &str); 2] =
    [(".venv/bin/python", "redis_py.py"), ("node_modules/.bin/node", "node.mjs")];

#[test]
fn they_see_no_error() -> Result<()> {
    let apps = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/apps"));
    for (interpreter, _) in SCRIPTS {
        if lacks_etcd()? || skip_unless(installed_at(apps.join(interpreter)))? {
            return Ok(());
        }
    }
    let mut cluster = Cluster::create(2, 0, PATIENT)?;
    let mut runs = Vec::new();
    for (interpreter, script) in SCRIPTS {
        let ((input, stop), (printed, output)) = (std::io::pipe()?, std::io::pipe()?);
        let mut command = Command::new(apps.join(interpreter));
        command.arg(apps.join("resharding").join(script)).arg(cluster.nodes[0].port().to_string());
        command.stdin(input).stdout(output.try_clone()?).stderr(output);
        runs.push((Process::spawn(command)?, stop, BufReader::new(printed), String::new()));
    }
    for (_, _, printed, text) in &mut runs {
        while printed.read_line(text)? > 0 && !text.ends_with("ready\n") {}
    }
    (0..2).try_for_each(|_| cluster.start_node(&[]).map(drop))?;
    for words in ["add-node #2 #0", "add-node #3 #0 --replica-of #2", "rebalance #0", "del-node #1"]
    {
        cluster.run(words)?;
    }
    for (mut process, stop, mut printed, mut text) in runs {
        drop(stop);
        let status = process.wait().with_context(|| cluster.log_tails())?;
        printed.read_to_string(&mut text)?;
        ensure!(status.success() && text.contains("ready"), "{text}");
    }
    Ok(())
}
