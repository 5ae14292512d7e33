//! The file in a node's data directory that says which node it is, and of which cluster.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::map::{Id, Map, Shard};
use crate::settings::text_file;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub node: Id,
    /// The cluster that the data has come from. It stays when the node is removed.
    pub cluster: Option<Id>,
    /// The latest epoch of the node's shard. A map with an earlier one is out of date.
    pub epoch: u64,
    /// A membership revision at which the node was a member. Only a later map can show its removal.
    pub membership: u64,
}

impl Identity {
    pub fn as_member(self, map: &Map, shard: &Shard) -> Self {
        Self { cluster: map.id, epoch: shard.epoch, membership: map.membership_revision, ..self }
    }

    pub fn path(directory: &Path) -> PathBuf {
        directory.join("CLUSTER")
    }

    pub fn read(directory: &Path) -> Result<Option<Self>> {
        let path = Self::path(directory);
        match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            text => serde_json::from_slice(&text.with_context(|| format!("cannot read {path:?}"))?)
                .with_context(|| format!("{path:?} is damaged")),
        }
    }

    pub fn write(&self, directory: &Path) -> Result<()> {
        let (path, text) = (Self::path(directory), serde_json::to_string(self)? + "\n");
        text_file::replace(&path, text.as_bytes(), 0o644)
            .with_context(|| format!("cannot write {path:?}"))
    }
}
