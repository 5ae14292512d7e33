//! What a full disk and `maxdisk` mean to commands. The rules are Redis's for `maxmemory`.

use std::time::Duration;

use thermocline_storage::{Evictor, Failure, Fsync, Limit, Space};

use crate::settings::policy_name;
use crate::state::command::{Error, Outcome};
use crate::state::server::{Author, Server};
use crate::sys::memory;

pub const EVICTION_TICK: Duration = Duration::from_millis(25);

#[cold]
fn refusal(limit: Limit) -> Error {
    format!("OOM {}", Failure::from(limit)).into()
}

/// Fails if the data has reached its limit. This guards all that may make the data larger.
#[inline]
pub fn expect_space(server: &Server) -> Outcome {
    server.store.space().limit_reached().map_or(Ok(()), |limit| Err(refusal(limit)))
}

/// Fails once half the disk reserve is used, when even a script that may pass the limit must stop.
/// An ordinary error would leave its work half done, so this one rolls the whole script back.
pub fn expect_reserve(server: &Server) -> Outcome {
    match server.store.space() {
        Space::Overfull(limit) => Err(Error::Stop(Failure::from(limit).into())),
        _ => Ok(()),
    }
}

/// Logs what happens as the disk fills, and what a power cut may take.
pub fn log_limits(server: &Server) {
    let settings = server.settings();
    let disk = server.store.disk();
    let limit = match disk.limit() {
        Limit::Cap => "maxdisk",
        Limit::Volume => "the volume",
    };
    let (action, bytes) = match settings.maxmemory_policy {
        Some(_) => ("eviction begins", disk.eviction_start()),
        None => ("nothing is evicted, and growing writes are refused", disk.data_max()),
    };
    let size = memory::for_people(bytes as usize);
    let policy = policy_name(settings.maxmemory_policy);
    let fsync = match settings.appendfsync {
        Fsync::Always => "always: every reply waits for the disk",
        Fsync::EverySecond => "everysec: a power cut can take a second of writes",
        Fsync::Never => "no: a power cut can take a minute of writes",
    };
    tracing::info!(
        "{action} at {size} of data, a limit set by {limit} ({policy}); appendfsync {fsync}"
    );
}

/// One tick of the evictor's thread.
pub fn evict(server: &Server, evictor: &mut Evictor) {
    if server.pause.remaining().is_some() {
        return;
    }
    let outcome = evictor.evict(|locked| {
        server.after_commit(locked, Author::default());
        server.pause.remaining().is_none()
    });
    if let Err(failure) = outcome {
        tracing::error!("cannot evict keys: {failure}");
        std::thread::sleep(Duration::from_secs(5));
    }
}
