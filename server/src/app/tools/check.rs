//! `thermocline check`: verifies a data directory.

use anyhow::{Result, ensure};
use thermocline_storage::{check, locate_data};

use super::{Job, Tool};

pub(super) const TOOL: Tool = Tool { name: "check", usage: USAGE, flags: &[], run };

const USAGE: &str = "\
Usage: thermocline check DIR

Verifies the data of a stopped server, whose `dir` is DIR, and changes nothing:
every checksum, the journal, key counts, indexes and sub-keys.

Prints a line for each problem, and exits with 1 if there is any. It needs room
in $TMPDIR for what the journal holds, and for a note on each large collection.
";

/// The most problems that are printed, since one lost file can damage millions of keys.
const SHOWN_MAX: u64 = 100;

fn run(job: Job) -> Result<()> {
    let path = locate_data(&job.operand)?;
    ensure!(path.is_dir(), "{}: holds no Thermocline data", job.operand.display());
    let mut seen = 0;
    let findings = check(&path, &mut |problem| {
        seen += 1;
        if seen <= SHOWN_MAX {
            println!("{problem}");
        }
    })?;
    if seen > SHOWN_MAX {
        println!("... and {} more", seen - SHOWN_MAX);
    }
    ensure!(seen == 0, "{} is damaged. Problems found: {seen}", path.display());
    for (count, jobs) in [
        (findings.unfinished_results, "Interrupted large results, which the next start discards"),
        (findings.unfinished_removals, "Interrupted bulk removals, which the next start finishes"),
    ] {
        if count > 0 {
            println!("{jobs}: {count}");
        }
    }
    println!("{} is sound. Keys checked: {}", path.display(), findings.keys);
    Ok(())
}
