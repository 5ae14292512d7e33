//! HTTP requests that reach the RESP port.
//!
//! Each line of an HTTP request parses as an inline command, and a web page can make a browser send
//! such a request to loopback. So the connection must close before the body runs.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use thermocline_proto::request::Request;

use crate::sys::endpoints::Endpoints;

const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// Whether a request that is no valid command is an HTTP request line or a `Host` header.
pub fn is_http(request: Request<'_>) -> bool {
    let name = request.get(0).unwrap_or_default();
    let is_host = name.get(..5).is_some_and(|start| start.eq_ignore_ascii_case(b"Host:"));
    let has_version = request.get(2).is_some_and(|word| word.starts_with(b"HTTP/"));
    is_host || name.eq_ignore_ascii_case(b"POST") || (request.len() == 3 && has_version)
}

pub fn warn(endpoints: &Endpoints) {
    static WARNED_AT: Mutex<Option<Instant>> = Mutex::new(None);
    let mut warned_at = WARNED_AT.lock();
    if warned_at.is_none_or(|moment| moment.elapsed() >= WARNING_INTERVAL) {
        *warned_at = Some(Instant::now());
        tracing::warn!(
            peer = endpoints.peer(),
            "closed a connection that sent HTTP to the RESP port: it may be an attack through a \
             browser or another service"
        );
    }
}
