//! Writes `docs/commands.md` from the command table. `make docs` runs it.

use thermocline::GROUPS;
use thermocline::command::{Command, Group};

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/commands.md");

const INTRODUCTION: &str = r#"# Commands

<!-- Generated from the command table by `make docs`. Do not edit. -->

These are all the commands that the server has, in Redis's syntax. The last column is what a command costs when none of
its data is in memory. The unit is a *row*: a key, a field, a node of an index or a chunk of a string, each of which
takes one lookup on disk.

| Term | Meaning |
|---|---|
| n | The number of elements in the collection: its fields, members or entries |
| keys, fields, members, elements, count | How many the command names or asks for, unless the entry says otherwise |
| read together | The rows are fetched in batches, rather than each after the last has arrived |
| read in order | The rows lie side by side on disk, and are read in one sweep |
| chunk | A piece of a long string, `string-chunk-size` bytes long. A chunk of zeros is not stored |
| path | For each large array or object that a JSON path passes through, O(log n). A wildcard, a filter or `..` also reads all the values that it tries |
| probes | The bits that stand for an item in a Bloom filter: 8 at an error rate of 1%, and as many again each time that the filter has scaled |

A short string or a small collection is packed in its key's row, so one lookup brings all of it.
"#;

fn main() -> std::io::Result<()> {
    std::fs::write(PATH, page())
}

fn page() -> String {
    let link = |group: &Group| {
        format!(
            "[{}](#{})",
            group.title,
            group.title.to_lowercase().replace(' ', "-").replace('/', "")
        )
    };
    let links: Vec<_> = GROUPS.iter().map(link).collect();
    let sections: String = GROUPS.iter().map(section).collect();
    format!("{INTRODUCTION}\n{}\n{sections}", links.join(" · "))
}

fn section(group: &Group) -> String {
    let mut commands: Vec<_> = group.commands().collect();
    commands.sort_by_key(|command| command.name);
    let rows: String = commands.into_iter().map(row).collect();
    format!(
        "\n## {}\n\n| Command | Summary | Cost on cold data |\n|---|---|---|\n{rows}",
        group.title
    )
}

fn row(command: &Command) -> String {
    let usage = format!("{} {}", command.name.to_uppercase().replace('|', " "), command.syntax);
    let cost = if command.cost.is_empty() { "Reads no data" } else { command.cost };
    let cells = [&format!("`{}`", usage.trim_end()), command.summary, cost];
    format!("| {} |\n", cells.map(|cell| cell.replace('|', r"\|")).join(" | "))
}

#[test]
fn the_page_is_up_to_date() -> std::io::Result<()> {
    let stored = std::fs::read_to_string(PATH)?;
    assert!(stored.lines().eq(page().lines()), "docs/commands.md is stale: run `make docs`");
    Ok(())
}

#[test]
fn every_command_is_described() {
    for command in GROUPS.iter().flat_map(Group::commands) {
        assert!(!command.summary.is_empty(), "{} has no summary", command.name);
        assert!(
            command.keys.is_empty() || !command.cost.is_empty(),
            "{} has no cost",
            command.name
        );
    }
}
