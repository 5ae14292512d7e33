//! What the server does not have yet. Transcript cases, generators and crash workloads that need
//! any of it are left out, and deleting a name here turns them on.

use anyhow::Result;
use thermocline_tests::{Program, Server};

const COMMANDS: &str = "
";

const SETTINGS: &str = "
";

/// Whether the server lacks the command or setting called `name`.
pub fn is_missing(name: &str) -> bool {
    let mut missing = COMMANDS.split_whitespace().chain(SETTINGS.split_whitespace());
    missing.any(|missing| missing.eq_ignore_ascii_case(name))
}

#[test]
fn nothing_that_the_server_has_is_listed() -> Result<()> {
    let server = Server::start(Program::Thermocline, &[])?;
    let mut present = Vec::new();
    for command in COMMANDS.split_whitespace() {
        if !server.client()?.run(command)?.to_string().starts_with("-ERR unknown command") {
            present.push(command);
        }
    }
    for setting in SETTINGS.split_whitespace() {
        if !server.client()?.call(&["CONFIG", "GET", setting])?.items()?.is_empty() {
            present.push(setting);
        }
    }
    assert!(present.is_empty(), "delete {present:?} from {}, so that they are tested", file!());
    Ok(())
}
