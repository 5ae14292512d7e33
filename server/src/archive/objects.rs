//! Objects with checksums, in a folder or on S3. Every call blocks.

use std::fs::{DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::{StreamExt, stream};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{Error, ObjectMeta, ObjectStore, ObjectStoreExt};
use rustix::fs::{Advice, fadvise};
use tokio::runtime::Runtime;
use tokio::task::JoinSet;

use super::layout::PIECE_LEN;
use super::s3::{self, explain};
use crate::settings::{Location, Settings};
use crate::state::server::Server;

/// Each object ends in a CRC-32 of its name and its bytes.
pub const CHECKSUM_LEN: usize = 4;

const DELETIONS_PER_CALL: usize = 1000;

pub struct Objects {
    store: Arc<dyn ObjectStore>,
    runtime: Runtime,
    /// How many pieces may be on their way at once.
    in_flight_max: usize,
    /// Present if a server writes to a folder.
    folder: Option<(PathBuf, Arc<Server>)>,
}

/// What lies directly in a folder, by name.
pub struct Children {
    pub folders: Vec<String>,
    pub objects: Vec<String>,
}

fn checksum(name: &str, bytes: &[u8]) -> [u8; CHECKSUM_LEN] {
    let mut crc = crc32fast::Hasher::new();
    crc.update(name.as_bytes());
    crc.update(bytes);
    crc.finalize().to_le_bytes()
}

fn last_part(path: &Path) -> &str {
    path.filename().unwrap_or_default()
}

/// Creates a folder that is closed to other users, unless it exists.
fn create_folder(path: &std::path::Path) -> Result<()> {
    if let Err(error) = DirBuilder::new().mode(0o770).create(path) {
        ensure!(path.is_dir(), "cannot create {}: {error}", path.display());
    }
    Ok(())
}

async fn get(store: Arc<dyn ObjectStore>, name: String) -> Result<Vec<u8>> {
    let bytes = async { store.get(&name.as_str().into()).await?.bytes().await };
    let mut bytes = Vec::from(bytes.await.map_err(|error| match error {
        Error::NotFound { .. } => anyhow!("{name} is missing from the archive"),
        error => explain(error),
    })?);
    let stored = bytes.split_off(bytes.len().saturating_sub(CHECKSUM_LEN));
    ensure!(stored == checksum(&name, &bytes), "{name} is damaged: its checksum is wrong");
    Ok(bytes)
}

impl Objects {
    pub fn open(location: &Location, settings: &Settings) -> Result<Self> {
        let store = match location {
            Location::S3 { bucket, prefix } => s3::open(bucket, prefix, settings)?,
            Location::Folder(path) => {
                ensure!(path.is_dir(), "there is no folder {}", path.display());
                let store = LocalFileSystem::new_with_prefix(path).map_err(explain)?;
                Arc::new(store.with_fsync(true).with_automatic_cleanup(true))
            }
        };
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = runtime.worker_threads(1).thread_name("archive io").enable_all().build()?;
        let in_flight_max = (settings.maxmemory as usize / (64 * PIECE_LEN)).clamp(1, 8);
        Ok(Self { store, runtime, in_flight_max, folder: None })
    }

    /// Opens a server's archive. A missing folder may be on a volume that is not mounted. So its parent
    /// is never created, nor is the folder once this process has used it.
    pub fn for_server(server: &Arc<Server>) -> Result<Self> {
        let settings = server.settings();
        let location = settings.archive.as_ref().context("there is no archive")?;
        let Location::Folder(path) = location else { return Self::open(location, &settings) };
        let path = settings.dir.join(path);
        if server.archive.status.lock().breaks == 0 {
            create_folder(&path)?;
        }
        let objects = Self::open(&Location::Folder(path.clone()), &settings)?;
        Ok(Self { folder: Some((path, server.clone())), ..objects })
    }

    pub fn uploads(&self) -> Uploads<'_> {
        Uploads { objects: self, tasks: JoinSet::new() }
    }

    pub fn put(&self, name: String, bytes: Vec<u8>) -> Result<()> {
        let mut uploads = self.uploads();
        uploads.start(name, bytes)?;
        uploads.finish()
    }

    pub fn get(&self, name: String) -> Result<Vec<u8>> {
        self.runtime.block_on(get(self.store.clone(), name))
    }

    pub fn has(&self, name: String) -> Result<bool> {
        match self.runtime.block_on(self.store.head(&name.into())) {
            Err(Error::NotFound { .. }) => Ok(false),
            found => found.map(|_| true).map_err(explain),
        }
    }

    /// The bytes of each object, in order. The next few are fetched ahead.
    pub fn get_each(
        &self,
        names: impl Iterator<Item = String>,
    ) -> impl Iterator<Item = Result<Vec<u8>>> {
        let start = |name| self.runtime.spawn(get(self.store.clone(), name));
        let mut fetches = stream::iter(names).map(start).buffered(2 * self.in_flight_max);
        std::iter::from_fn(move || {
            Some(self.runtime.block_on(fetches.next())?.unwrap_or_else(|it| Err(it.into())))
        })
    }

    pub fn children(&self, folder: &str) -> Result<Children> {
        let listing = self.runtime.block_on(self.store.list_with_delimiter(Some(&folder.into())));
        let listing = listing.map_err(explain)?;
        Ok(Children {
            folders: listing.common_prefixes.iter().map(|it| last_part(it).into()).collect(),
            objects: listing.objects.iter().map(|it| last_part(&it.location).into()).collect(),
        })
    }

    /// Visits every object under `folder`, in any order, with the last part of its name.
    pub fn each(
        &self,
        folder: &str,
        mut visit: impl FnMut(&str, &ObjectMeta) -> Result<()>,
    ) -> Result<()> {
        let mut listing = self.runtime.block_on(async { self.store.list(Some(&folder.into())) });
        while let Some(object) = self.runtime.block_on(listing.next()) {
            let object = object.map_err(explain)?;
            visit(last_part(&object.location), &object)?;
        }
        Ok(())
    }

    /// Deletes the objects under `folder` that `is_spare` picks, given what [`Objects::each`] gives.
    pub fn delete_under(
        &self,
        folder: &str,
        is_spare: impl Fn(&str, &ObjectMeta) -> bool,
    ) -> Result<()> {
        let mut names = Vec::new();
        self.each(folder, |name, object| {
            names.extend(is_spare(name, object).then(|| object.location.to_string()));
            if names.len() < DELETIONS_PER_CALL { Ok(()) } else { self.delete(names.drain(..)) }
        })?;
        self.delete(names)
    }

    /// An object that is gone already is no error, since several servers may be pruning.
    pub fn delete(&self, names: impl IntoIterator<Item = String>) -> Result<()> {
        let paths = Vec::from_iter(names.into_iter().map(|name| Ok(Path::from(name))));
        self.runtime.block_on(async {
            let mut outcomes = self.store.delete_stream(stream::iter(paths).boxed());
            while let Some(outcome) = outcomes.next().await {
                match outcome {
                    Ok(_) | Err(Error::NotFound { .. }) => {}
                    Err(error) => return Err(explain(error)),
                }
            }
            Ok(())
        })
    }
}

/// Objects that are on their way.
pub struct Uploads<'a> {
    objects: &'a Objects,
    tasks: JoinSet<Result<()>>,
}

impl Uploads<'_> {
    /// Starts to send an object, once few enough others are on their way.
    pub fn start(&mut self, name: String, mut bytes: Vec<u8>) -> Result<()> {
        let Objects { store, runtime, in_flight_max, folder } = self.objects;
        if let Some((folder, server)) = folder {
            // The library would create any missing folder, and leave it open to all.
            create_folder(&folder.join(name.split('/').next().unwrap_or_default()))?;
            let room = server.store.room_beside(folder)?;
            let has_room = room.is_none_or(|room| room > bytes.len() as u64);
            ensure!(has_room, "its folder is on the data's volume, which is nearly full");
        }
        self.wait_for(in_flight_max - 1)?;
        let store = store.clone();
        bytes.extend(checksum(&name, &bytes));
        let file = folder.as_ref().map(|(folder, _)| folder.join(&name));
        let put = async move {
            store.put(&name.into(), bytes.into()).await.map_err(explain)?;
            // Nobody reads it soon, and it would push the data's files out of the page cache.
            if let Some(Ok(file)) = file.map(File::open) {
                let _ = fadvise(file, 0, None, Advice::DontNeed);
            }
            Ok(())
        };
        self.tasks.spawn_on(put, runtime.handle());
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        self.wait_for(0)
    }

    fn wait_for(&mut self, left_max: usize) -> Result<()> {
        while self.tasks.len() > left_max
            && let Some(outcome) = self.objects.runtime.block_on(self.tasks.join_next())
        {
            outcome??;
        }
        Ok(())
    }
}
