//! `tls-auto-reload-interval`: picking up renewed certificates without being told.

use std::sync::Arc;
use std::time::Instant;

use crate::state::server::Server;

/// Reads the files again if the interval has passed since `last_reload`.
pub fn reload_if_due(server: &Server, last_reload: &mut Instant) {
    let settings = server.settings();
    let interval = settings.tls_auto_reload_interval;
    if interval == 0 || last_reload.elapsed().as_secs() < interval {
        return;
    }
    *last_reload = Instant::now();
    match super::load(&settings) {
        Ok(config) => {
            // `CONFIG SET` runs under this lock, and what it has loaded meanwhile must stay.
            let _locked = server.store.lock();
            if Arc::ptr_eq(&settings, &server.settings()) {
                server.tls.replace(config);
            }
        }
        Err(error) => tracing::warn!("cannot reload TLS, so the old certificates stay: {error:#}"),
    }
}
