//! `thermocline salvage`: copies what is intact of a damaged data directory.

use anyhow::{Result, ensure};
use thermocline_storage::{Salvaged, locate_data, salvage};

use super::{Job, Tool};
use crate::state::server::store_options;

pub(super) const TOOL: Tool = Tool { name: "salvage", usage: USAGE, flags: &[], run };

const USAGE: &str = "\
Usage: thermocline salvage DAMAGED [CONFIG] [--dir PATH]

Copies every intact key of a stopped server, whose `dir` is DAMAGED, to a new
data directory. It changes nothing in DAMAGED, and overwrites nothing.

Prints a line for each key that is lost, and for each damaged range in which
there may have been more. A key is copied whole or not at all.

  --dir PATH             The new server's `dir` (the working directory)
  --maxmemory SIZE       Memory for the whole process
";

fn run(Job { operand, settings, .. }: Job) -> Result<()> {
    let damaged = locate_data(&operand)?;
    ensure!(damaged.is_dir(), "{}: holds no Thermocline data", operand.display());
    let Salvaged { path, keys, lost_keys } =
        salvage(&damaged, &settings.dir, store_options(&settings), &mut |loss| println!("{loss}"))?;
    println!("{} has what was intact. Keys copied: {keys}. Keys lost: {lost_keys}", path.display());
    Ok(())
}
