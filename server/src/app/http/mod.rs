//! The optional HTTP port: `/metrics`, `/health` and the status page. All are read-only, and show
//! nothing that a client wrote.
//!
//! It has a thread of its own, so it also answers during recovery and while a script runs long.

mod cluster_metrics;
mod metrics;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result};
use hyper::header::{self, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::settings::Settings;
use crate::state::cluster::Standing;
use crate::state::replication::{Phase, Refusals};
use crate::state::server::Server;

const CONNECTIONS_MAX: usize = 64;
const REQUEST_BYTES_MAX: usize = 16 << 10;
const CONNECTION_PATIENCE: Duration = Duration::from_secs(5);

/// A server whose execution lock is taken for this long is not healthy.
const LOCK_PATIENCE: Duration = Duration::from_secs(1);

const PAGE: &str = concat!(
    include_str!("status.html"),
    "<script type=\"module\">\n",
    include_str!("status.mjs"),
    "</script>\n"
);

const PAGE_POLICY: &str = "default-src 'none'; connect-src 'self'; img-src data:; \
    script-src 'unsafe-inline'; style-src 'unsafe-inline'";

const TEXT: &str = "text/plain; charset=utf-8";

/// The server that the HTTP port reports on. It is unset until the server is ready.
pub type Subject = Arc<OnceLock<Arc<Server>>>;

/// Starts to listen, if the settings ask for that. The port closes when `listening` is shut down.
pub fn start(settings: &Settings, listening: &mut JoinSet<()>) -> Result<Subject> {
    let subject = Subject::default();
    if settings.http_port == 0 {
        return Ok(subject);
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let seats = Arc::new(Semaphore::new(CONNECTIONS_MAX));
    for wanted in &settings.http_bind {
        let (address, _context) = (SocketAddr::new(wanted.ip, settings.http_port), runtime.enter());
        if let Some(listener) =
            crate::net::listener::listen_unless_absent(address, wanted.optional, 128)?
        {
            tracing::info!("the status page is at http://{address}/");
            listening.spawn(accept_forever(listener, seats.clone(), subject.clone()));
        }
    }
    let run = move || runtime.block_on(std::future::pending::<()>());
    std::thread::Builder::new().name("http".into()).spawn(run).context("cannot serve HTTP")?;
    Ok(subject)
}

async fn accept_forever(listener: TcpListener, seats: Arc<Semaphore>, subject: Subject) {
    while let Ok(seat) = seats.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let subject = subject.clone();
        let service = service_fn(move |request| {
            std::future::ready(Ok::<_, Infallible>(respond(&request, subject.get())))
        });
        let connection = (http1::Builder::new().keep_alive(false).half_close(true))
            .max_buf_size(REQUEST_BYTES_MAX)
            .serve_connection(TokioIo::new(stream), service);
        tokio::spawn(async move { (timeout(CONNECTION_PATIENCE, connection).await, seat) });
    }
}

/// The text for `/health`. It is an `Err` if the server cannot answer reads.
fn health(server: &Server) -> Result<String, String> {
    if server.scripting.stall.is_busy() {
        return Err("busy".into());
    }
    let _locked = server.store.try_lock_for(LOCK_PATIENCE).ok_or("busy")?;
    let cluster = server.cluster().filter(|cluster| cluster.registry.is_some());
    if cluster.is_some_and(|cluster| cluster.view().standing == Standing::Unknown) {
        return Err("waiting for its role from etcd".into());
    }
    let refusals = server.replication.refusals();
    let mut troubles = Vec::new();
    if refusals.contains(Refusals::LOADING) {
        troubles.push("loading".to_owned());
    }
    if cluster.and_then(|cluster| cluster.registry.as_ref()?.trouble()).is_some() {
        troubles.push("etcd down".to_owned());
    }
    if server.store.space().limit_reached().is_some() {
        troubles.push("disk full".to_owned());
    }
    if server.store.damage().is_some() {
        troubles.push("damaged".to_owned());
    }
    if let Some(link) = server.replication.upstream().map(|upstream| upstream.status())
        && link.phase != Phase::Connected
    {
        troubles.push(match (link.phase, link.last_error) {
            (Phase::Copying, _) => "link down: receiving a full copy".to_owned(),
            (_, Some(error)) => format!("link down: {error}"),
            (_, None) => "link down: connecting".to_owned(),
        });
    }
    let state = if troubles.is_empty() { "ok".to_owned() } else { troubles.join("; ") };
    if refusals.intersects(Refusals::LOADING | Refusals::DATA) { Err(state) } else { Ok(state) }
}

fn respond<B>(request: &Request<B>, server: Option<&Arc<Server>>) -> Response<String> {
    let unavailable = |why: &str| (StatusCode::SERVICE_UNAVAILABLE, TEXT, format!("{why}\n"));
    let (status, kind, body) = match (request.uri().path(), server) {
        _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
            (StatusCode::METHOD_NOT_ALLOWED, TEXT, "only GET and HEAD\n".into())
        }
        ("/", _) => (StatusCode::OK, "text/html; charset=utf-8", PAGE.into()),
        ("/health" | "/metrics", None) => unavailable("loading"),
        ("/health", Some(server)) => match health(server) {
            Ok(state) => (StatusCode::OK, TEXT, format!("{state}\n")),
            Err(why) => unavailable(&why),
        },
        ("/metrics", Some(server)) => match metrics::render(server, LOCK_PATIENCE) {
            Some(text) => (StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", text),
            None => unavailable("busy"),
        },
        _ => (StatusCode::NOT_FOUND, TEXT, "there are /, /metrics and /health\n".into()),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    for (name, value) in [
        (header::CONTENT_TYPE, kind),
        (header::ALLOW, "GET, HEAD"),
        (header::CACHE_CONTROL, "no-store"),
        (header::CONTENT_SECURITY_POLICY, PAGE_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}
