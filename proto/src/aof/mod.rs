//! Redis's append-only files: commands as RESP arrays, which an RDB may precede and lines that start
//! with `#` may separate. Since Redis 7, a manifest lists the files.

mod commands;
mod manifest;

pub use self::commands::{Fault, Item, Reader};
pub use self::manifest::{Manifest, ManifestError};

/// Whether a file that starts with these five bytes starts with an RDB.
pub fn has_preamble(start: &[u8]) -> bool {
    matches!(start, b"REDIS" | b"VALKE")
}
