//! Redis 8's commands on streams, which only a primary may send.

use crate::families::prelude::*;

pub const COMMANDS: &[Command] = &[];
