//! The server's periodic background work, each kind on a thread of its own.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Context;
use thermocline_storage::expire_due;

use crate::dump_files;
use crate::io::{idle_sockets, tls};
use crate::state::limits::disk;
use crate::state::limits::governor::{self, Governor};
use crate::state::server::{Author, Server};
use crate::state::stats::{SAMPLING_TICK, TTL_SAMPLING_TICK, sample_ttls, take_reading};

const EXPIRY_TICK: Duration = Duration::from_millis(25);
/// How often save points and certificate reloads are checked. Both are configured in whole seconds,
/// so this is often enough.
const SCHEDULE_TICK: Duration = Duration::from_millis(250);

pub struct Ticks {
    server: Arc<Server>,
    is_running: Arc<AtomicBool>,
}

impl Ticks {
    pub fn new(server: Arc<Server>) -> Self {
        Self { server, is_running: Arc::new(AtomicBool::new(true)) }
    }

    /// Starts the memory governor, which an import already needs.
    pub fn start_governor(&self) -> anyhow::Result<()> {
        governor::make_way_for_checkpoints(&self.server.store).context("cannot read /proc")?;
        let mut governor = Governor::default();
        Ok(self.repeat("memory", governor::TICK, move |server| governor.tick(server))?)
    }

    /// Starts all threads other than the governor. Some delete keys, so the data must be loaded and
    /// the replication role known.
    pub fn start_maintenance(&self) -> io::Result<()> {
        let mut evictor = self.server.store.start_evicting();
        self.repeat("evictor", disk::EVICTION_TICK, move |server| {
            disk::evict(server, &mut evictor)
        })?;
        self.repeat("sampler", SAMPLING_TICK, |server| {
            take_reading(server);
            server.store.update_curve(governor::target);
        })?;
        self.repeat("ttl-sampler", TTL_SAMPLING_TICK, sample_ttls)?;
        let mut last_reload = Instant::now();
        self.repeat("scheduler", SCHEDULE_TICK, move |server| {
            dump_files::save_if_due(server);
            idle_sockets::close_unused();
            reload_tls_if_due(server, &mut last_reload);
        })?;
        self.repeat("expirer", EXPIRY_TICK, expire)
    }

    /// Has each thread end after its current tick, without waiting for that.
    pub fn stop(&self) {
        self.is_running.store(false, Relaxed);
    }

    fn repeat(
        &self,
        name: &str,
        tick: Duration,
        mut work: impl FnMut(&Server) + Send + 'static,
    ) -> io::Result<()> {
        let (server, is_running) = (self.server.clone(), self.is_running.clone());
        std::thread::Builder::new().name(name.into()).spawn(move || {
            while is_running.load(Relaxed) {
                work(&server);
                std::thread::sleep(tick);
            }
        })?;
        Ok(())
    }
}

fn expire(server: &Server) {
    if let Err(failure) =
        expire_due(&server.store, |locked| server.after_commit(locked, Author::default()))
    {
        tracing::error!("cannot expire keys: {failure}");
        std::thread::sleep(Duration::from_secs(5));
    }
}

/// Reads the TLS files again if `tls-auto-reload-interval` has passed since `last_reload`.
fn reload_tls_if_due(server: &Server, last_reload: &mut Instant) {
    let settings = server.settings();
    let interval = settings.tls_auto_reload_interval;
    if interval == 0 || last_reload.elapsed().as_secs() < interval {
        return;
    }
    *last_reload = Instant::now();
    match tls::load(&settings) {
        Ok(config) => {
            // Keep any certificates that a `CONFIG SET` has loaded meanwhile. It runs under this
            // lock, so the settings cannot change between the check and the replacement.
            let _locked = server.store.lock();
            if Arc::ptr_eq(&settings, &server.settings()) {
                server.tls.replace(config);
            }
        }
        Err(error) => tracing::warn!("cannot reload TLS, so the old certificates stay: {error:#}"),
    }
}
