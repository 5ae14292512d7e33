//! The life of the process: start, serve, shut down.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Context;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use thermocline_storage::{Misses, Store};
use tokio::runtime::Runtime;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::acl::{self, Acl};
use crate::governor::{self, Governor};
use crate::introspection::{SAMPLING_TICK, TTL_SAMPLING_TICK, sample_ttls, take_reading};
use crate::logging::Logging;
use crate::memory;
use crate::server::{self, Author, LONG_COMMANDS_MAX, Server, store_options};
use crate::service::Service;
use crate::settings::Settings;
use crate::{VERSION, command, disk, executor, files, limits, links, listener, scripting, tls};

/// The data has a folder of its own, since `dir` may hold Redis's files or anything else.
pub const DATA_FOLDER: &str = "thermocline";

const EXPIRY_TICK: Duration = Duration::from_millis(25);

/// Serves until a signal or `SHUTDOWN`.
pub fn serve(mut settings: Settings) -> anyhow::Result<()> {
    memory::choose_page_size(settings.maxmemory);
    crate::client_memory::set_maxmemory(settings.maxmemory);
    command::install_names(&settings)?;
    let tls = tls::load(&settings)?;
    let acl = Acl::new(acl::file::configured_users(&settings)?);
    let logging = Logging::start(&settings)?;
    let mut service = Service::start(&settings)?;
    settings.warn_of_unused(&Settings::default());
    acl::file::warn_if_open(&acl, &settings);
    fit_clients_to_open_files(&mut settings);
    let runtime = runtime(&settings)?;
    let (mut terminate, mut interrupt, listeners) = runtime.block_on(async {
        // As in Redis, a closed terminal does not stop the server. The handler outlives this.
        drop(signal(SignalKind::hangup())?);
        let signals = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        anyhow::Ok((signals.0, signals.1, listener::bind(&settings).await?))
    })?;
    let port = if settings.port == 0 { settings.tls_port } else { settings.port };

    let http = crate::http::start(&settings)?;

    let opening = Instant::now();
    let path = settings.dir.join(DATA_FOLDER);
    let store = Store::open(&path, settings.databases, store_options(&settings))?;
    let maxmemory = settings.maxmemory;
    let server =
        Arc::new(Server::new(store, settings, logging, acl, port).context("cannot read /proc")?);
    server.tls.replace(tls);
    scripting::load_libraries(&server);
    let opened_ms = opening.elapsed().as_millis() as u64;
    tracing::info!(
        path = &*path.to_string_lossy(),
        maxmemory,
        opened_ms,
        "Thermocline {VERSION} has opened its data"
    );

    // SAFETY: only resolving a name maps or unmaps a file, and no link or client exists yet.
    if let Err(error) = unsafe { memory::release_code_pages() } {
        tracing::debug!("cannot release the code of start-up: {error}");
    }

    let is_running = Arc::new(AtomicBool::new(true));
    governor::make_way_for_cuts(&server.store).context("cannot read /proc")?;
    let mut governor = Governor::default();
    repeat("memory", governor::TICK, &server, &is_running, move |server| governor.tick(server))?;
    runtime.block_on(import_redis_files(&server, &mut terminate, &mut interrupt))?;
    links::role::assume(&server)?;
    let mut hand = server.store.start_evicting();
    repeat("evictor", disk::EVICTION_TICK, &server, &is_running, move |server| {
        disk::evict(server, &mut hand)
    })?;
    repeat("sampler", SAMPLING_TICK, &server, &is_running, take_reading)?;
    repeat("ttl-sampler", TTL_SAMPLING_TICK, &server, &is_running, sample_ttls)?;
    repeat("expirer", EXPIRY_TICK, &server, &is_running, |server| {
        if server.pause.remaining().is_some() {
            return;
        }
        if let Err(failure) =
            server.store.expire_due(|locked| server.after_commit(locked, Author::default()))
        {
            tracing::error!("cannot expire keys: {failure}");
            std::thread::sleep(Duration::from_secs(5));
        }
    })?;
    tracing::info!(port, "Ready to accept connections");
    http.get_or_init(|| server.clone());
    service.announce_ready(&server.settings())?;
    runtime.block_on(async {
        // The first cold read need not wait for a thread to be created.
        server.loader.load(Misses::default()).await;
        tokio::spawn(limits::keep_time(server.clone()));
        tokio::spawn(links::follow(server.clone()));
        for listener in listeners {
            tokio::spawn(listener.accept_forever(server.clone()));
        }
        let mut signal = async || {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
        };
        loop {
            tokio::select! {
                () = signal() => {}
                () = server.shutdown.notified() => {}
            }
            // A second signal does not wait for replicas.
            tokio::select! {
                () = signal() => break,
                is_wanted = server.links.farewell.wait(&server) => if is_wanted { break },
            }
        }
    });

    tracing::info!("shutting down");
    service.announce_stopping();
    is_running.store(false, Relaxed);
    server.scripting.stall.shut_down();
    // A long command is not waited for: it was not answered, and is on disk whole or not at all.
    runtime.shutdown_timeout(Duration::from_secs(1));
    let saved = server.saves.at_exit().inspect_err(|error| tracing::error!("{error:#}"));
    let closed = server.store.close();
    match &closed {
        Ok(()) => tracing::info!("all data is saved"),
        Err(failure) => tracing::error!("the next start has to replay the journal: {failure}"),
    }
    drop(service);
    exit((saved.is_err() || closed.is_err()).into())
}

/// Not a return, after which RocksDB's globals would be destroyed under a thread that still reads.
fn exit(code: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(code) }
}

/// A signal ends the process as a crash would, which an import is built to survive.
async fn import_redis_files(
    server: &Arc<Server>,
    terminate: &mut Signal,
    interrupt: &mut Signal,
) -> anyhow::Result<()> {
    let importer = server.clone();
    let import = tokio::task::spawn_blocking(move || files::import_redis_files(&importer));
    tokio::select! {
        imported = import => return imported?.inspect_err(|_| drop(server.store.close())),
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    tracing::info!(
        "shutting down: an unfinished import of Redis's data begins again at the next start"
    );
    exit(0)
}

fn runtime(settings: &Settings) -> std::io::Result<Runtime> {
    let cores = server::cores();
    // Commands run under one lock, so beyond a few threads more only contend for it.
    let workers = match settings.io_threads {
        0 => (cores / 2).clamp(1, 8),
        chosen => chosen,
    };
    tokio::runtime::Builder::new_multi_thread()
        .worker_threads(workers)
        // Each long command hands its worker's other tasks to one more thread.
        .max_blocking_threads(4 * LONG_COMMANDS_MAX)
        .thread_name("worker")
        .on_thread_park(executor::note_rest)
        .enable_all()
        .build()
}

/// Clients and table files both need descriptors, and the usual soft limit is 1024.
fn fit_clients_to_open_files(settings: &mut Settings) {
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::warn!("cannot raise the limit on open files: {error}");
    }
    let maxclients = listener::clients_max();
    if settings.maxclients > maxclients {
        tracing::warn!(maxclients, "maxclients is reduced to fit the limit on open files");
        settings.maxclients = maxclients;
    }
}

fn repeat(
    name: &str,
    tick: Duration,
    server: &Arc<Server>,
    is_running: &Arc<AtomicBool>,
    mut work: impl FnMut(&Server) + Send + 'static,
) -> std::io::Result<()> {
    let (server, is_running) = (server.clone(), is_running.clone());
    let thread = std::thread::Builder::new().name(name.into()).spawn(move || {
        while is_running.load(Relaxed) {
            work(&server);
            std::thread::sleep(tick);
        }
    });
    thread.map(drop)
}
