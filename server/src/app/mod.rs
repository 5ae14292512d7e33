//! The program: start-up, the background tasks, shutdown, the HTTP port and the command-line tools.

mod http;
mod service;
mod shutdown;
mod signals;
mod startup;
mod ticks;
pub mod tools;

use std::sync::Arc;

use thermocline_storage::Misses;
use tokio::runtime::Runtime;
use tokio::task::JoinSet;

use self::service::Service;
use self::signals::Signals;
use self::ticks::Ticks;
use crate::replication;
use crate::settings::Settings;
use crate::state::server::Server;

/// A running server. If start-up fails, the fields are dropped in this order, so the pid file
/// outlasts the ports and the store.
struct App {
    ticks: Ticks,
    server: Arc<Server>,
    http: http::Subject,
    /// The tasks that accept connections.
    listening: JoinSet<()>,
    signals: Signals,
    runtime: Runtime,
    service: Service,
}

/// Serves until a signal or `SHUTDOWN`, and then ends the process. It returns only if start-up fails.
pub fn serve(settings: Settings) -> anyhow::Result<()> {
    let mut app = startup::start(settings)?;
    run(&mut app);
    shutdown::shut_down(app)
}

fn run(App { server, signals, runtime, .. }: &mut App) {
    runtime.block_on(async {
        // An empty load starts a loader thread, so the first cold read need not wait for that.
        server.loader.load(Misses::default()).await;
        tokio::spawn(replication::follow(server.clone()));
        shutdown::wait_until_final(server, signals).await;
    });
}
