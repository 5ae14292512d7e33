//! Sends base copies to the archive, each with only the files that it lacks, and prunes it.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use prost::Message;
use thermocline_proto::schema::archive::{File, Head, Manifest};
use thermocline_storage::{BaseCopy, Micros, Moment, fine_clock};

use super::layout::{self, Base};
use super::objects::CHECKSUM_LEN;
use super::{Inventory, Job, Objects, POLL, pruning};
use crate::state::archive::Status;
use crate::state::server::Server;

/// A base copy is due after this much journal, or four times the data if that is more. That bounds
/// the time of a restore.
const JOURNAL_BYTES_MIN: u64 = 4 << 30;

const PERIOD_MAX: Duration = Duration::from_secs(86_400);
const REVIEW_INTERVAL_MAX: Duration = Duration::from_secs(600);

/// See [`File::end_checksum`].
const END_LEN: u64 = 8 << 10;

pub struct Sender {
    server: Arc<Server>,
    /// When the archive was last looked at, and the status at that time.
    reviewed: Option<(Instant, Status)>,
}

impl Job for Sender {
    const THREAD: &str = "base copy";
    const TASK: &str = "keep the archive's base copies";
    const RETRY_PAUSE_MAX: Duration = Duration::from_secs(60);

    fn error(status: &mut Status) -> &mut Option<String> {
        &mut status.base_error
    }

    fn is_due(&mut self) -> bool {
        let status = self.status();
        let Some(head) = status.head.as_ref().filter(|_| status.journal_error.is_none()) else {
            return false;
        };
        let Some((reviewed_at, known)) = &self.reviewed else { return true };
        // After an error the archive may be another than it was, such as a new disk.
        (status.breaks, status.errors) != (known.breaks, known.errors)
            || reviewed_at.elapsed() > (self.period() / 2).min(REVIEW_INTERVAL_MAX)
            || status.base.is_some_and(|base| self.is_outgrown(base, head))
    }

    fn work(&mut self, objects: &Objects) -> Result<()> {
        let status = self.status();
        self.reviewed = Some((Instant::now(), status.clone()));
        let Status { head: Some(head), breaks, .. } = status else { return Ok(()) };
        let mut inventory = Inventory::read(objects)?;
        let is_old = |base: Moment| {
            let age = Duration::from_micros(fine_clock().saturating_sub(base.time));
            self.is_outgrown(base, &head) || (head.end > base.position && age > self.period())
        };
        let mut sent = Ok(());
        if self.note_newest(&inventory, &head, breaks).is_none_or(is_old) {
            self.server.archive.status.lock().is_sending_base = true;
            sent = self.send(objects, &head);
            self.server.archive.status.lock().is_sending_base = false;
            inventory = Inventory::read(objects)?;
            if let Status { head: Some(head), breaks, .. } = self.status() {
                self.note_newest(&inventory, &head, breaks);
            }
        }
        // Pruning may make room for a base copy that has failed. The files that such a one has sent
        // stay for the next try.
        let pruned = pruning::prune(objects, &inventory, &head, sent.is_ok());
        sent.and(pruned)
    }
}

impl Sender {
    pub fn new(server: Arc<Server>) -> Self {
        Self { server, reviewed: None }
    }

    fn status(&self) -> Status {
        self.server.archive.status.lock().clone()
    }

    /// The age at which a base copy is due. The archive holds up to so much more than the retention.
    fn period(&self) -> Duration {
        match self.server.settings().archive_retention {
            0 => PERIOD_MAX,
            seconds => (Duration::from_secs(seconds) / 4).min(PERIOD_MAX),
        }
    }

    fn is_outgrown(&self, base: Moment, head: &Head) -> bool {
        let bytes = head.end.saturating_sub(base.position);
        bytes > JOURNAL_BYTES_MIN && bytes / 4 > self.server.store.disk().data
    }

    /// Finds the newest base copy that serves `head`, and tells the server unless a break came since.
    fn note_newest(&self, inventory: &Inventory, head: &Head, breaks: u64) -> Option<Moment> {
        let route = inventory.routes(head, Micros::MAX).next();
        let newest = route.map(|it| Moment { position: it.base.position, time: it.base.time });
        let mut status = self.server.archive.status.lock();
        if status.breaks == breaks {
            status.base = newest;
            status.review();
        }
        newest
    }

    /// Takes a base copy and sends it. `head` was the current one before.
    fn send(&self, objects: &Objects, head: &Head) -> Result<()> {
        let (store, started) = (&self.server.store, Instant::now());
        ensure!(store.damage().is_none(), "the data is damaged");
        let copy = store.base_copy()?;
        let outcome = send_files(objects, head.origin, &copy);
        ensure!(
            outcome.is_ok() || copy.folder().exists(),
            "a base copy took too much of the disk while it was sent; the next one has less to send"
        );
        let (manifest, sent_bytes) = outcome?;
        let Moment { position, time } = copy.moment;
        drop(copy);

        let current = self.wait_for_journal(position)?;
        let inventory = Inventory::read(objects)?;
        let mut spans = inventory.ancestry(&current);
        let span = spans.find(|it| it.start <= position).filter(|it| position <= it.end);
        let span = span.context("the journal has a gap where the base copy was taken")?.id;
        let held = held_bytes(objects, head.origin)?;
        let is_whole = manifest.files.iter().all(|file| is_held(&held, file));
        ensure!(is_whole, "files of a base copy were deleted while it was sent");
        objects.put(Base { span, position, time }.object(), manifest.encode_to_vec())?;
        let bytes: u64 = manifest.files.iter().map(|file| file.size).sum();
        let seconds = started.elapsed().as_secs();
        tracing::info!(bytes, sent_bytes, seconds, "the archive has a new base copy");
        Ok(())
    }

    /// Waits until the journal is sent as far as `position`, and returns the current head.
    fn wait_for_journal(&self, position: u64) -> Result<Head> {
        loop {
            let status = self.status();
            if let Some(head) = status.head.filter(|head| head.end >= position) {
                return Ok(head);
            }
            ensure!(status.journal_error.is_none(), "the journal is not being sent");
            self.server.archive.is_urgent.store(true, Relaxed);
            sleep(POLL);
        }
    }
}

/// How many bytes the archive has of each file, by its id.
fn held_bytes(objects: &Objects, origin: u64) -> Result<HashMap<String, u64>> {
    let mut held = HashMap::new();
    objects.each(&layout::files(origin), |name, object| {
        if let Some(id) = layout::file_id_of_piece(name) {
            *held.entry(id.into()).or_default() += object.size.saturating_sub(CHECKSUM_LEN as u64);
        }
        Ok(())
    })?;
    Ok(held)
}

fn is_held(held: &HashMap<String, u64>, file: &File) -> bool {
    held.get(&layout::file_id(file)).copied().unwrap_or(0) == file.size
}

/// Sends the files that the archive lacks. Returns the list of all, and the bytes that were sent.
fn send_files(objects: &Objects, origin: u64, copy: &BaseCopy) -> Result<(Manifest, u64)> {
    let held = held_bytes(objects, origin)?;
    let mut manifest = Manifest { format: copy.format.into(), files: Vec::new() };
    let (mut uploads, mut sent_bytes) = (objects.uploads(), 0);
    for path in &copy.files {
        let in_file = || path.display().to_string();
        let (source, file) = describe(path).with_context(in_file)?;
        if !is_held(&held, &file) {
            for (name, range) in layout::file_pieces(origin, &file) {
                let mut bytes =
                    Vec::with_capacity((range.end - range.start) as usize + CHECKSUM_LEN);
                bytes.resize((range.end - range.start) as usize, 0);
                source.read_exact_at(&mut bytes, range.start).with_context(in_file)?;
                uploads.start(name, bytes)?;
            }
            sent_bytes += file.size;
        }
        // If RocksDB has replaced the file meanwhile, this frees its space.
        fs::remove_file(path).with_context(in_file)?;
        manifest.files.push(file);
    }
    uploads.finish()?;
    Ok((manifest, sent_bytes))
}

fn describe(path: &Path) -> Result<(fs::File, File)> {
    let source = fs::File::open(path)?;
    let metadata = source.metadata()?;
    let size = metadata.len();
    let mut end = vec![0; size.min(END_LEN) as usize];
    source.read_exact_at(&mut end, size.saturating_sub(END_LEN))?;
    let file = File {
        name: path.file_name().unwrap_or_default().to_string_lossy().into(),
        size,
        modified: (metadata.mtime() * 1_000_000_000 + metadata.mtime_nsec()) as u64,
        end_checksum: crc32fast::hash(&end),
    };
    Ok((source, file))
}
