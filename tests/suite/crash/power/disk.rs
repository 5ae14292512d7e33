//! A model of a disk, which follows the recorder's trace and knows what was synced.
//!
//! Of a file's unsynced writes, each sector keeps those up to a moment of its own, and so does the
//! file's size. A folder keeps its unsynced creations and renames up to some moment, and any of its
//! removals. Syncing a file does not save its name.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;

const SECTOR: usize = 512;

/// An index into [`Disk::nodes`].
type Id = usize;
type Names = BTreeMap<String, Id>;

const ROOT: Id = 0;

pub struct Disk {
    nodes: Vec<Node>,
    /// The records followed so far.
    clock: usize,
}

/// A file or a folder, with its unsynced changes and their times.
#[derive(Default)]
struct Node {
    is_folder: bool,
    synced_bytes: Vec<u8>,
    writes: Vec<(usize, Write)>,
    synced_names: Names,
    edits: Vec<(usize, Edit)>,
    names: Names,
}

struct Write {
    offset: usize,
    data: Vec<u8>,
    size: usize,
}

/// Both halves of a rename are one edit.
#[derive(Default)]
struct Edit {
    removed: Option<(String, Id)>,
    added: Option<(String, Id)>,
}

/// What becomes of a node's unsynced changes.
#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    Kept,
    Dropped,
    Torn,
    /// All is kept but the last sector that was written.
    Gapped,
}

fn resize(bytes: &mut Vec<u8>, size: usize) {
    // `Vec::resize` takes long over megabytes when it is not optimised.
    bytes.extend_from_slice(&vec![0; size.saturating_sub(bytes.len())]);
    bytes.truncate(size);
}

impl Write {
    fn apply(&self, bytes: &mut Vec<u8>) {
        resize(bytes, self.size);
        bytes[self.offset..][..self.data.len()].copy_from_slice(&self.data);
    }
}

impl Edit {
    fn apply(&self, names: &mut Names) {
        if let Some((name, id)) = &self.removed
            && names.get(name) == Some(id)
        {
            names.remove(name);
        }
        names.extend(self.added.clone());
    }
}

impl Node {
    fn sync(&mut self, before: usize) {
        for (_, write) in self.writes.extract_if(.., |(at, _)| *at < before) {
            write.apply(&mut self.synced_bytes);
        }
        for (_, edit) in self.edits.extract_if(.., |(at, _)| *at < before) {
            edit.apply(&mut self.synced_names);
        }
    }

    fn bytes(&self, fate: Fate, rng: &mut Rng) -> Vec<u8> {
        let mut bytes = self.synced_bytes.clone();
        match fate {
            Fate::Kept => self.writes.iter().for_each(|(_, write)| write.apply(&mut bytes)),
            Fate::Gapped => {
                bytes = self.bytes(Fate::Kept, rng);
                let last = self.writes.iter().rfind(|(_, write)| !write.data.is_empty());
                if let Some((_, Write { offset, data, .. })) = last {
                    let start = (offset + data.len() - 1) / SECTOR * SECTOR;
                    for (at, byte) in bytes.iter_mut().enumerate().skip(start).take(SECTOR) {
                        *byte = self.synced_bytes.get(at).copied().unwrap_or(0);
                    }
                }
            }
            Fate::Dropped => {}
            Fate::Torn => self.tear(&mut bytes, rng),
        }
        bytes
    }

    fn tear(&self, bytes: &mut Vec<u8>, rng: &mut Rng) {
        // Mostly late, or a long write would never keep a good stretch.
        let (count, odds) = (self.writes.len(), 1 << rng.u8(..6));
        let mut moment = || if rng.u8(..odds) == 0 { rng.usize(..=count) } else { count };
        let (size_moment, mut moments) = (moment(), BTreeMap::new());
        for (index, (_, write)) in self.writes.iter().enumerate() {
            if index < size_moment {
                resize(bytes, write.size);
            }
            let (mut at, end) = (write.offset, bytes.len().min(write.offset + write.data.len()));
            while at < end {
                let next = end.min((at + 1).next_multiple_of(SECTOR));
                if index < *moments.entry(at / SECTOR).or_insert_with(&mut moment) {
                    bytes[at..next].copy_from_slice(&write.data[at - write.offset..][..next - at]);
                }
                at = next;
            }
        }
    }

    fn names(&self, fate: Fate, rng: &mut Rng) -> Names {
        let (mut names, moment) = (self.synced_names.clone(), rng.usize(..=self.edits.len()));
        for (index, (_, edit)) in self.edits.iter().enumerate() {
            let is_lucky = if edit.added.is_some() { index < moment } else { rng.bool() };
            if fate != Fate::Dropped && (fate != Fate::Torn || is_lucky) {
                edit.apply(&mut names);
            }
        }
        names
    }
}

impl Disk {
    /// A disk on which all that is under `root` is synced.
    pub fn holding(root: &Path) -> Result<Self> {
        let mut disk = Self { nodes: Vec::new(), clock: 0 };
        disk.load(root).map(|_| disk)
    }

    fn load(&mut self, path: &Path) -> Result<Id> {
        let id = self.add(path.is_dir());
        if path.is_dir() {
            for entry in fs::read_dir(path)? {
                let entry = entry?;
                let child = self.load(&entry.path())?;
                self.nodes[id].names.insert(entry.file_name().to_string_lossy().into(), child);
            }
            self.nodes[id].synced_names = self.nodes[id].names.clone();
        } else {
            self.nodes[id].synced_bytes = fs::read(path)?;
        }
        Ok(id)
    }

    fn add(&mut self, is_folder: bool) -> Id {
        self.nodes.push(Node { is_folder, ..Node::default() });
        self.nodes.len() - 1
    }

    fn find(&self, path: &str) -> Result<Id> {
        let child = |id: Id, name| self.nodes[id].names.get(name).copied();
        let found = path.split('/').skip(1).try_fold(ROOT, child);
        found.with_context(|| format!("the recorder missed the creation of {path}"))
    }

    /// The folder of a path, and its last part.
    fn place(&self, path: &str) -> Result<(Id, String)> {
        let (folder, name) = path.rsplit_once('/').context("the root has no place")?;
        Ok((self.find(folder)?, name.into()))
    }

    fn edit(&mut self, folder: Id, edit: Edit) {
        edit.apply(&mut self.nodes[folder].names);
        self.nodes[folder].edits.push((self.clock, edit));
    }

    /// Follows the trace of one process, up to any record that its death cut short.
    pub fn follow(&mut self, mut trace: &[u8]) -> Result<()> {
        let start = self.clock;
        while let Some(end) = trace.iter().position(|byte| *byte == b'\n') {
            let header: Vec<_> = str::from_utf8(&trace[..end])?.splitn(5, ' ').collect();
            let [kind, offset, size, len, path] = header[..] else {
                bail!("bad record {header:?}")
            };
            let (offset, size) = (offset.parse()?, size.parse()?);
            let Some((data, rest)) = trace[end + 1..].split_at_checked(len.parse()?) else { break };
            if kind == "mkdir" || (kind == "create" && self.find(path).is_err()) {
                let ((folder, name), id) = (self.place(path)?, self.add(kind == "mkdir"));
                self.edit(folder, Edit { added: Some((name, id)), removed: None });
            }
            let id = self.find(path)?;
            match kind {
                "mkdir" => {}
                "create" | "resize" | "write" => {
                    self.nodes[id]
                        .writes
                        .push((self.clock, Write { offset, data: data.into(), size }));
                }
                "sync" => self.nodes[id].sync(start + offset),
                _ => self.move_name(kind, path, str::from_utf8(data)?)?,
            }
            (trace, self.clock) = (rest, self.clock + 1);
        }
        Ok(())
    }

    fn move_name(&mut self, kind: &str, path: &str, target: &str) -> Result<()> {
        let (id, (folder, name)) = (self.find(path)?, self.place(path)?);
        let mut edit = Edit { removed: (kind != "link").then_some((name, id)), added: None };
        if kind != "remove" {
            let (target_folder, name) = self.place(target)?;
            if target_folder == folder {
                edit.added = Some((name, id));
            } else {
                self.edit(target_folder, Edit { added: Some((name, id)), removed: None });
            }
        }
        self.edit(folder, edit);
        Ok(())
    }

    /// Fails unless the model has the files that are under `root`, but for preallocated zeros.
    pub fn compare(&self, root: &Path) -> Result<()> {
        self.compare_node(ROOT, root)
    }

    fn compare_node(&self, id: Id, path: &Path) -> Result<()> {
        let node = &self.nodes[id];
        let is_same = if node.is_folder {
            for (name, child) in &node.names {
                self.compare_node(*child, &path.join(name))?;
            }
            fs::read_dir(path)?.count() == node.names.len()
        } else {
            let real =
                fs::read(path).with_context(|| format!("the recorder missed {path:?} going"))?;
            let mut modelled = node.bytes(Fate::Kept, &mut Rng::new());
            let size = real.len().max(modelled.len());
            resize(&mut modelled, size);
            modelled == real
        };
        ensure!(is_same, "the recorder missed a change to {path:?}");
        Ok(())
    }

    /// Replaces what is under `root` by what a power cut leaves, if each node meets one of `fates`.
    pub fn lose_power(&mut self, root: &Path, fates: &[Fate], rng: &mut Rng) -> Result<()> {
        fs::remove_dir_all(root)?;
        self.write_out(ROOT, root, fates, rng)?;
        *self = Self::holding(root)?;
        Ok(())
    }

    fn write_out(&self, id: Id, path: &Path, fates: &[Fate], rng: &mut Rng) -> Result<()> {
        let (node, fate) = (&self.nodes[id], fates[rng.usize(..fates.len())]);
        if !node.is_folder {
            return Ok(fs::write(path, node.bytes(fate, rng))?);
        }
        fs::create_dir(path)?;
        let mut names = node.names(fate, rng).into_iter();
        names.try_for_each(|(name, child)| self.write_out(child, &path.join(name), fates, rng))
    }
}
