//! The life of the process: start, serve, shut down.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Context;
use thermocline_storage::{Misses, Storage, expire_due};
use tokio::runtime::Runtime;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::app::service::Service;
use crate::io::tls;
use crate::net::listener;
use crate::settings::Settings;
use crate::settings::logging::Logging;
use crate::state::acl::{
    Acl, {self},
};
use crate::state::introspection::{SAMPLING_TICK, TTL_SAMPLING_TICK, sample_ttls, take_reading};
use crate::state::limits::disk;
use crate::state::limits::governor::{self, Governor};
use crate::state::server::{
    Author, LONG_COMMANDS_MAX, Server, store_options, {self},
};
use crate::state::{command, limits, shutdown};
use crate::sys::memory;
use crate::{VERSION, dump_files, executor, replication, scripting};

const EXPIRY_TICK: Duration = Duration::from_millis(25);
/// Save points and the interval for reloading certificates are given in seconds.
const SCHEDULE_TICK: Duration = Duration::from_millis(250);

/// Serves until a signal or `SHUTDOWN`.
pub fn serve(mut settings: Settings) -> anyhow::Result<()> {
    memory::choose_page_size(settings.maxmemory);
    crate::state::limits::client_memory::set_maxmemory(settings.maxmemory);
    command::declare(crate::commands::GROUPS);
    command::install_names(&settings)?;
    let tls = tls::load(&settings)?;
    let acl = Acl::new(acl::file::configured_users(&settings)?);
    let logging = Logging::start(&settings)?;
    let mut service = Service::start(&settings)?;
    settings.warn_of_unused(&Settings::default());
    acl::file::warn_if_open(&acl, &settings);
    listener::raise_open_files_limit()?;
    fit_clients_to_open_files(&mut settings);
    let runtime = runtime(&settings)?;
    let (mut signals, listeners) = runtime
        .block_on(async { anyhow::Ok((Signals::install()?, listener::bind(&settings).await?)) })?;
    let port = if settings.port == 0 { settings.tls_port } else { settings.port };
    let mut listening = JoinSet::new();
    let http = crate::app::http::start(&settings, &mut listening)?;
    let server = Arc::new(Server::new(settings, logging, acl, port)?);
    server.tls.replace(tls);
    runtime.spawn(limits::keep_time(server.clone()));
    for listener in listeners {
        listening.spawn_on(listener.accept_forever(server.clone()), runtime.handle());
    }

    match runtime.block_on(unless_stopped(&server, &mut signals, open_store)) {
        Some(opened) => opened?,
        None => exit_while_loading(runtime, listening, service),
    }
    service.write_pid_file(&server.settings());

    // SAFETY: only resolving a name maps or unmaps a file, and nothing that does so runs yet.
    if let Err(error) = unsafe { memory::release_code_pages() } {
        tracing::debug!("cannot release the code of start-up: {error}");
    }

    let is_running = Arc::new(AtomicBool::new(true));
    governor::make_way_for_checkpoints(&server.store).context("cannot read /proc")?;
    let mut governor = Governor::default();
    repeat("memory", governor::TICK, &server, &is_running, move |server| governor.tick(server))?;
    match runtime.block_on(unless_stopped(&server, &mut signals, dump_files::import_redis_files)) {
        Some(imported) => imported.inspect_err(|_| drop(server.store.close()))?,
        None => exit_while_loading(runtime, listening, service),
    }
    replication::role::assume(&server)?;
    let mut evictor = server.store.start_evicting();
    repeat("evictor", disk::EVICTION_TICK, &server, &is_running, move |server| {
        disk::evict(server, &mut evictor)
    })?;
    repeat("sampler", SAMPLING_TICK, &server, &is_running, take_reading)?;
    repeat("ttl-sampler", TTL_SAMPLING_TICK, &server, &is_running, sample_ttls)?;
    let mut last_reload = Instant::now();
    repeat("scheduler", SCHEDULE_TICK, &server, &is_running, move |server| {
        server.saves.save_if_due(&server.settings().save);
        tls::reload_if_due(server, &mut last_reload);
    })?;
    repeat("expirer", EXPIRY_TICK, &server, &is_running, |server| {
        if let Err(failure) =
            expire_due(&server.store, |locked| server.after_commit(locked, Author::default()))
        {
            tracing::error!("cannot expire keys: {failure}");
            std::thread::sleep(Duration::from_secs(5));
        }
    })?;
    http.get_or_init(|| server.clone());
    disk::log_limits(&server);
    server.loading.end();
    tracing::info!(port, "Ready to accept connections");
    service.announce_ready(&server.settings())?;
    runtime.block_on(async {
        // The first cold read need not wait for a thread to be created.
        server.loader.load(Misses::default()).await;
        tokio::spawn(replication::follow(server.clone()));
        loop {
            tokio::select! {
                options = signals.next(&server) => {
                    // The data is safe without a dump, and a service manager cannot be told no.
                    shutdown::ask(&server, |name| name == "force" || options.contains(&name));
                }
                () = server.shutdown.requested() => {}
            }
            tokio::select! {
                // A second signal does not wait for replicas.
                _ = signals.next(&server) => {
                    server.saves.want_at_exit(shutdown::wants_save(&server));
                    break;
                }
                may_stop = shutdown::prepare(&server) => if may_stop { break },
            }
        }
    });

    tracing::info!("shutting down");
    service.announce_stopping();
    is_running.store(false, Relaxed);
    server.scripting.stall.shut_down();
    stop_listening(&runtime, listening);
    runtime.block_on(server.shutdown.make_final());
    // A long command is not waited for: it was not answered, and is on disk whole or not at all.
    runtime.shutdown_timeout(Duration::from_secs(1));
    let saved = server.saves.at_exit().inspect_err(|error| tracing::error!("{error:#}"));
    let closed = server.store.close();
    match &closed {
        Ok(()) => tracing::info!("all data is saved"),
        Err(failure) => tracing::error!("the next start has to replay the journal: {failure}"),
    }
    drop(service);
    // The system may close the socket of a client that waits for the exit before it frees the lock.
    if let Err(failure) = server.store.release_directory() {
        tracing::debug!("cannot release the data directory: {failure}");
    }
    exit((saved.is_err() || closed.is_err()).into())
}

/// Not a return, after which RocksDB's globals would be destroyed under a thread that still reads.
fn exit(code: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(code) }
}

/// The signals that stop the server.
struct Signals {
    terminate: Signal,
    interrupt: Signal,
}

impl Signals {
    fn install() -> std::io::Result<Self> {
        // As in Redis, a closed terminal does not stop the server. The handler outlives this.
        drop(signal(SignalKind::hangup())?);
        let terminate = signal(SignalKind::terminate())?;
        Ok(Self { terminate, interrupt: signal(SignalKind::interrupt())? })
    }

    /// Waits for one, and returns the options of `SHUTDOWN` that it stands for.
    async fn next(&mut self, server: &Server) -> Vec<&'static str> {
        tokio::select! {
            _ = self.terminate.recv() => server.settings().shutdown_on_sigterm.clone(),
            _ = self.interrupt.recv() => server.settings().shutdown_on_sigint.clone(),
        }
    }
}

fn open_store(server: &Server) -> anyhow::Result<()> {
    let (settings, opening) = (server.settings(), Instant::now());
    server.attach(Storage::open(&server.data_path, settings.databases, store_options(&settings))?);
    scripting::load_libraries(server);
    let path = &*server.data_path.to_string_lossy();
    let maxmemory = settings.maxmemory;
    if server.store.is_new() {
        tracing::info!(
            path,
            maxmemory,
            "Thermocline {VERSION} has created a new, empty data directory"
        );
    } else {
        let keys = server.store.key_count();
        let opened_ms = opening.elapsed().as_millis() as u64;
        tracing::info!(
            path,
            keys,
            maxmemory,
            opened_ms,
            "Thermocline {VERSION} has opened its data"
        );
    }
    server.loading.note_store();
    Ok(())
}

/// Runs a step of loading on a thread of its own. `None` if a signal or `SHUTDOWN` comes first.
async fn unless_stopped(
    server: &Arc<Server>,
    signals: &mut Signals,
    step: fn(&Server) -> anyhow::Result<()>,
) -> Option<anyhow::Result<()>> {
    let subject = server.clone();
    tokio::select! {
        outcome = tokio::task::spawn_blocking(move || step(&subject)) => {
            Some(outcome.unwrap_or_else(|failure| Err(failure.into())))
        }
        _ = signals.next(server) => None,
        () = server.shutdown.requested() => None,
    }
}

/// Ends the process as a crash would, which recovery and an import are built to survive.
fn exit_while_loading(runtime: Runtime, listening: JoinSet<()>, service: Service) -> ! {
    tracing::info!("shutting down without saving: loading begins again at the next start");
    stop_listening(&runtime, listening);
    drop(service);
    exit(0)
}

/// Frees the ports, and removes the Unix socket.
fn stop_listening(runtime: &Runtime, mut listening: JoinSet<()>) {
    // Should every worker be stuck, the ports are freed with the process.
    let _ = runtime.block_on(async { timeout(Duration::from_secs(2), listening.shutdown()).await });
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

fn fit_clients_to_open_files(settings: &mut Settings) {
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
