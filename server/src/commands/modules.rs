//! The modules of Redis 8 whose types are built in. Clients look for their names before they use
//! their commands.

use super::prelude::*;

pub struct Module {
    pub name: &'static str,
    /// The ACL category of its commands.
    pub category: Categories,
}

pub const MODULES: &[Module] = &[
    Module { name: "bf", category: Categories::BLOOM },
    Module { name: "ReJSON", category: Categories::JSON },
];

/// The release whose behaviour they have, 8.8.0, as modules number it.
pub const VERSION: u32 = 80800;

/// Writes the list that `MODULE LIST` and `HELLO` give.
pub fn list(out: &mut Output) {
    out.array(MODULES.len() as u64);
    for module in MODULES {
        out.map(4);
        for text in ["name", module.name, "ver"] {
            out.bulk(text);
        }
        out.integer(VERSION);
        for text in ["path", "", "args"] {
            out.bulk(text);
        }
        out.array(0);
    }
}
