//! Start-up: the ports open first, so that clients are told `LOADING`, and then the data is loaded.

use std::sync::Arc;
use std::time::Instant;

use thermocline_storage::Storage;
use tokio::runtime::Runtime;
use tokio::task::JoinSet;

use super::service::Service;
use super::shutdown::exit_while_loading;
use super::signals::Signals;
use super::ticks::Ticks;
use super::{App, http};
use crate::io::tls;
use crate::net::listener;
use crate::settings::Settings;
use crate::settings::logging::Logging;
use crate::state::acl::{self, Acl};
use crate::state::command;
use crate::state::limits::{self, client_memory, disk};
use crate::state::server::{self, LONG_COMMANDS_MAX, Server, store_options};
use crate::sys::{descriptors, memory};
use crate::{VERSION, archive, cluster, commands, dump_files, executor, scripting};

/// Returns once the server is ready. A signal or `SHUTDOWN` before that ends the process.
pub fn start(settings: Settings) -> anyhow::Result<App> {
    let mut app = listen(settings)?;
    let server = app.server.clone();

    let Some(opened) = unless_stopped(&mut app, open_store) else { exit_while_loading(app) };
    opened?;
    app.service.write_pid_file(&server.settings());
    #[expect(unsafe_code, reason = "only start-up knows that every mapped file stays")]
    // SAFETY: only looking up a name maps a file for a while, and no code that looks up names is running.
    // The libraries that libc has loaded for earlier lookups stay.
    if let Err(error) = unsafe { memory::release_startup_code() } {
        tracing::debug!("cannot release the code of start-up: {error}");
    }

    app.ticks.start_governor()?;
    let Some(imported) = unless_stopped(&mut app, dump_files::import_redis_files) else {
        exit_while_loading(app)
    };
    if let Err(error) = imported {
        // A failure to close is ignored, so that the import's error is the one reported.
        let _ = server.store.close();
        return Err(error);
    }
    cluster::assume_role(&server, app.runtime.handle())?;
    app.ticks.start_maintenance()?;
    server.store.start_preloading()?;
    archive::start(&server)?;

    app.http.get_or_init(|| server.clone());
    disk::log_limits(&server);
    server.loading.end();
    tracing::info!(port = server.port, "Ready to accept connections");
    app.service.announce_ready(&server.settings())?;
    Ok(app)
}

/// Sets the process up and starts to accept connections, with the store still closed.
fn listen(mut settings: Settings) -> anyhow::Result<App> {
    cluster::fit_settings(&mut settings)?;
    memory::choose_page_size(settings.maxmemory);
    client_memory::set_maxmemory(settings.maxmemory);
    command::declare(commands::GROUPS);
    command::install_names(&settings)?;
    let tls = tls::load(&settings)?;
    archive::check_settings(&settings)?;
    let acl = Acl::new(acl::file::configured_users(&settings)?);
    let logging = Logging::start(&settings)?;
    let service = Service::start(&settings)?;
    settings.warn_of_unused(&Settings::default());
    acl::file::warn_if_open(&acl, &settings);
    descriptors::raise_open_files_limit()?;
    fit_clients_to_open_files(&mut settings);
    let runtime = runtime(&settings)?;
    let (signals, listeners) = runtime
        .block_on(async { anyhow::Ok((Signals::install()?, listener::bind(&settings).await?)) })?;
    let port = if settings.port == 0 { settings.tls_port } else { settings.port };
    let mut listening = JoinSet::new();
    let http = http::start(&settings, &mut listening)?;
    let server = Arc::new(Server::new(settings, logging, acl, port)?);
    server.tls.replace(tls);
    runtime.spawn(limits::keep_time(server.clone()));
    for listener in listeners {
        listening.spawn_on(listener.accept_forever(server.clone()), runtime.handle());
    }
    let ticks = Ticks::new(server.clone());
    Ok(App { ticks, server, http, listening, signals, runtime, service })
}

fn open_store(server: &Server) -> anyhow::Result<()> {
    let (settings, opening) = (server.settings(), Instant::now());
    server.attach(Storage::open(&server.data_path, settings.databases, store_options(&settings))?);
    dump_files::discard_unfinished_save(server);
    scripting::load_libraries(server);
    server.store.forget_lookups();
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
fn unless_stopped(
    app: &mut App,
    step: fn(&Server) -> anyhow::Result<()>,
) -> Option<anyhow::Result<()>> {
    let App { server, signals, runtime, .. } = app;
    let subject = server.clone();
    runtime.block_on(async {
        tokio::select! {
            outcome = tokio::task::spawn_blocking(move || step(&subject)) => {
                Some(outcome.unwrap_or_else(|failure| Err(failure.into())))
            }
            _ = signals.next(server) => None,
            () = server.shutdown.requested() => None,
        }
    })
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
    let maxclients = descriptors::clients_max();
    if settings.maxclients > maxclients {
        tracing::warn!(maxclients, "maxclients is reduced to fit the limit on open files");
        settings.maxclients = maxclients;
    }
}
