//! The archive: a continuous copy of the data, from which any moment can be restored.
//!
//! It holds *base copies*, which are the cold tier's files as of one journal position, and the
//! journal, in *spans*. A span has a random id, and only the process that began it writes to it. So
//! servers need no lock to share a location, and none can overwrite what another has sent.
//!
//! Two threads do the sending, from files alone. No client waits for either.

mod bases;
mod choice;
mod compression;
mod inventory;
mod journal;
mod layout;
mod objects;
mod pruning;
mod restore;
mod s3;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

pub use self::choice::{Request, listing};
pub use self::inventory::Inventory;
pub use self::objects::Objects;
pub use self::restore::restore;
use crate::settings::{Location, Settings};
use crate::state::archive::Status;
use crate::state::server::Server;

/// How often the threads look for work.
const POLL: Duration = Duration::from_millis(50);

const FIRST_RETRY_AFTER: Duration = Duration::from_millis(250);

/// A failure that lasts is logged this often.
const REMINDER_INTERVAL: Duration = Duration::from_secs(60);

/// Refuses settings that can never work. An archive that is merely absent does not stop a start.
pub fn check_settings(settings: &Settings) -> Result<()> {
    if let Some(Location::S3 { bucket, prefix }) = &settings.archive {
        s3::open(bucket, prefix, settings).context("cannot use the archive")?;
    }
    Ok(())
}

/// Starts to archive, if the settings ask for that. The threads end with the process.
pub fn start(server: &Arc<Server>) -> Result<()> {
    let Some(location) = &server.settings().archive else { return Ok(()) };
    tracing::info!("archiving to {location}");
    spawn(server, journal::Sender::new(server.clone()))?;
    spawn(server, bases::Sender::new(server.clone()))
}

/// At a shutdown, waits for the archive to get the last writes, unless it is failing.
pub fn finish(server: &Server) {
    if server.settings().archive.is_none() {
        return;
    }
    let deadline = Instant::now() + Duration::from_secs(server.settings().shutdown_timeout);
    let end = server.store.synced_moment().position;
    loop {
        let status = server.archive.status.lock().clone();
        if status.has(end) {
            return;
        }
        let lacks_base = status.base.is_none() && status.base_error.is_some();
        if status.journal_error.is_some() || lacks_base || Instant::now() >= deadline {
            return tracing::warn!("the archive lacks the last writes until the next start");
        }
        server.archive.is_urgent.store(true, Relaxed);
        sleep(POLL);
    }
}

/// The work of one thread.
trait Job: Send + 'static {
    const THREAD: &str;
    /// What it does, to follow "cannot".
    const TASK: &str;
    const RETRY_PAUSE_MAX: Duration;

    fn error(status: &mut Status) -> &mut Option<String>;
    fn is_due(&mut self) -> bool;
    fn work(&mut self, objects: &Objects) -> Result<()>;
}

fn spawn<J: Job>(server: &Arc<Server>, job: J) -> Result<()> {
    let server = server.clone();
    thread::Builder::new().name(J::THREAD.into()).spawn(move || run(&server, job))?;
    Ok(())
}

fn run<J: Job>(server: &Arc<Server>, mut job: J) {
    // The archive is opened anew after a failure, with the keys that the settings have by then.
    let mut opened = None;
    let mut pause = FIRST_RETRY_AFTER;
    // While it is failing, this is when the log last said so.
    let mut logged_at: Option<Instant> = None;
    loop {
        if !job.is_due() && logged_at.is_none() {
            sleep(POLL);
            continue;
        }
        let objects = opened.take().map_or_else(|| Objects::for_server(server), Ok);
        match objects.and_then(|objects| job.work(&objects).map(|()| objects)) {
            Ok(objects) => {
                (opened, pause) = (Some(objects), FIRST_RETRY_AFTER);
                *J::error(&mut server.archive.status.lock()) = None;
                if logged_at.take().is_some() {
                    tracing::info!("able to {} again", J::TASK);
                }
            }
            Err(error) => {
                let text = format!("cannot {}: {error:#}", J::TASK).replace(char::is_control, " ");
                if logged_at.is_none_or(|at| at.elapsed() > REMINDER_INTERVAL) {
                    tracing::warn!("{text}");
                    logged_at = Some(Instant::now());
                }
                let mut status = server.archive.status.lock();
                *J::error(&mut status) = Some(text);
                status.errors += 1;
                drop(status);
                sleep(pause);
                pause = (2 * pause).min(J::RETRY_PAUSE_MAX);
            }
        }
    }
}
