//! Reading and replacing the files that people edit: the configuration and the ACL file.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};

/// The most text that is read, from one file or from all together. Anything larger is probably not
/// a configuration, but a dump given by mistake.
pub(super) const BYTES_MAX: usize = 16 << 20;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub(super) fn read(name: &str, file: io::Result<impl Read>) -> Result<Vec<u8>> {
    let mut text = Vec::new();
    file.and_then(|file| file.take(BYTES_MAX as u64 + 1).read_to_end(&mut text))
        .map_err(|error| anyhow!("cannot read the configuration from {name}: {error}"))?;
    ensure!(text.len() <= BYTES_MAX, "{name} is too large to be a configuration file");
    ensure!(!text.contains(&0), "{name} holds NUL bytes: save it as UTF-8 text, not UTF-16");
    Ok(text)
}

/// The file's name for messages, and its text.
pub fn read_path(path: &Path) -> Result<(String, Vec<u8>)> {
    let name = printable(path.as_os_str().as_bytes());
    read(&name, File::open(path)).map(|text| (name, text))
}

/// Where each line lies, without its end. A lone CR ends a line too, or a comment would swallow the
/// settings after it.
pub fn lines(text: &[u8]) -> impl Iterator<Item = Range<usize>> {
    let mut start = if text.starts_with(BYTE_ORDER_MARK) { BYTE_ORDER_MARK.len() } else { 0 };
    std::iter::from_fn(move || {
        let rest = text.get(start..)?;
        let line = start..start + rest.iter().take_while(|byte| !b"\r\n".contains(byte)).count();
        start = line.end + line_end(&text[line.end..]).len().max(1);
        Some(line)
    })
}

/// The line end that `text` starts with.
pub(super) fn line_end(text: &[u8]) -> &[u8] {
    &text[..if text.starts_with(b"\r\n") { 2 } else { text.len().min(1) }]
}

/// Keeps a message on one short line, and makes invisible characters visible.
pub fn printable(text: &[u8]) -> String {
    String::from_utf8_lossy(&text[..text.len().min(512)]).escape_debug().to_string()
}

/// Replaces a file atomically and durably. It keeps its group, and those of its permissions that are
/// in `mode_max`, and is never readable by anyone who could not read the old one.
pub fn replace(path: &Path, text: &[u8], mode_max: u32) -> Result<()> {
    // A symbolic link is resolved, so that the rename replaces the file and not the link.
    let (path, old) = match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => (path.to_owned(), None),
        old => (fs::canonicalize(path)?, Some(old?)),
    };
    let folder = path.parent().context("the file is in no folder")?;
    // The temporary file is hidden, so that no `include` pattern matches it. At first only its
    // owner can read it.
    let mut new = tempfile::Builder::new().prefix(".thermocline-").tempfile_in(folder)?;
    if let Some(old) = old {
        ensure!(old.is_file(), "it is not a regular file");
        // Only root can keep the old file's owner. Any other user becomes the owner of the new
        // file, but must still keep the old group.
        fchown(&new, Some(old.uid()), Some(old.gid()))
            .or_else(|_| fchown(&new, None, Some(old.gid())))
            .context("cannot keep the file's group")?;
        new.as_file().set_permissions(Permissions::from_mode(old.mode() & mode_max))?;
    }
    new.write_all(text)?;
    new.as_file().sync_all()?;
    new.persist(&path)?;
    Ok(thermocline_storage::sync_directory(folder)?)
}
