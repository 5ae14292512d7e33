//! `SIGTERM`, `SIGINT` and `SIGHUP`.

use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::state::server::Server;

/// The signals that stop the server.
pub struct Signals {
    terminate: Signal,
    interrupt: Signal,
}

impl Signals {
    pub fn install() -> std::io::Result<Self> {
        // Ignore `SIGHUP`, as Redis does, so that a closed terminal does not stop the server. The
        // handler stays installed after its stream is dropped.
        drop(signal(SignalKind::hangup())?);
        let terminate = signal(SignalKind::terminate())?;
        Ok(Self { terminate, interrupt: signal(SignalKind::interrupt())? })
    }

    /// Waits for a signal, and returns the options of `SHUTDOWN` that it stands for.
    pub async fn next(&mut self, server: &Server) -> Vec<&'static str> {
        tokio::select! {
            _ = self.terminate.recv() => server.settings().shutdown_on_sigterm.clone(),
            _ = self.interrupt.recv() => server.settings().shutdown_on_sigint.clone(),
        }
    }
}
