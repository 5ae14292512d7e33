//! Files such as the pid file and the Unix socket, which are removed at exit.

use std::fs;
use std::path::{Path, PathBuf};

/// A file that lasts as long as the server runs.
pub struct RunFile(PathBuf);

impl RunFile {
    pub fn adopt(path: &Path) -> Self {
        Self(path.to_owned())
    }
}

impl Drop for RunFile {
    fn drop(&mut self) {
        if let Err(error) = fs::remove_file(&self.0) {
            tracing::warn!("cannot remove {:?}: {error}", self.0);
        }
    }
}
