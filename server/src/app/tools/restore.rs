//! `thermocline restore`: builds a data directory from an archive.

use anyhow::{Context, Result, anyhow, ensure};
use chrono::DateTime;
use thermocline_storage::Micros;

use super::{Job, Tool};
use crate::archive::{Inventory, Objects, Request, listing, restore};
use crate::settings::Location;
use crate::state::archive::timestamp;
use crate::state::server::store_options;

pub(super) const TOOL: Tool =
    Tool { name: "restore", usage: USAGE, flags: &["--list", "--until TIME", "--span ID"], run };

const USAGE: &str = "\
Usage: thermocline restore LOCATION [CONFIG] [--list] [--until TIME] [--dir PATH]

Builds a data directory from the archive at LOCATION, which is a folder or
s3://BUCKET/PREFIX. It verifies every checksum, and overwrites nothing.

  --list                 Show what can be restored, and do nothing else
  --until TIME           Restore the transactions up to then, as in
                         2030-01-31T12:00:00Z (the latest that there are)
  --span ID              Restore this server's data, where there is a choice
  --dir PATH             The new server's `dir` (the working directory)
  --maxmemory SIZE       Memory for the whole process

CONFIG and the other options are the server's, such as --archive-s3-endpoint.
";

fn run(job: Job) -> Result<()> {
    let text_of = |name| job.value_of(name).map(|value| value.to_string_lossy().into_owned());
    let until = text_of("--until").map(|text| parse_time(&text)).transpose()?;
    let request = Request { until, span: text_of("--span") };
    let Job { operand, settings, .. } = &job;
    let location =
        Location::parse(operand.as_os_str().as_encoded_bytes()).map_err(|it| anyhow!(it))?;
    let objects = Objects::open(&location, settings)?;
    if job.has("--list") {
        let inventory = Inventory::read(&objects)?;
        ensure!(!inventory.is_empty(), "there is no archive at {location}");
        print!("{}", listing(&inventory));
        ensure!(inventory.faults.is_empty(), "{}", inventory.faults.join("; "));
        return Ok(());
    }
    let restored = restore(&objects, &request, &settings.dir, &store_options(settings))
        .with_context(|| format!("cannot restore {location}"))?;
    println!(
        "{} has the data of {} as of {}. Keys: {}",
        restored.path.display(),
        restored.server.escape_debug(),
        timestamp(restored.time),
        restored.keys
    );
    Ok(())
}

fn parse_time(text: &str) -> Result<Micros> {
    let time = DateTime::parse_from_rfc3339(text.trim()).map_err(|_| {
        anyhow!("--until takes a time with its zone, such as 2030-01-31T12:00:00Z, not {text:?}")
    })?;
    Ok(time.timestamp_micros().max(0) as Micros)
}
