//! Listening sockets, and a connection's way in: `maxclients`, socket options and the TLS handshake.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{FileTypeExt, PermissionsExt, chown};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use rustix::net::{SendFlags, sockopt};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpSocket, TcpStream, UnixListener, UnixSocket, UnixStream};
use tokio::time::timeout;

use crate::io::Stream;
use crate::net::connection::{self, Closing};
use crate::settings::Settings;
use crate::state::limits::governor;
use crate::state::server::Server;
use crate::sys::descriptors::Descriptor;
use crate::sys::endpoints::Endpoints;
use crate::sys::process::group_id;
use crate::sys::run_file::RunFile;

/// The memory that a connection takes before it has any buffers, and what TLS adds to that.
const CONNECTION_BYTES: u64 = 4 << 10;
const TLS_BYTES: u64 = 24 << 10;

/// Connections may take this fraction of `maxmemory`, not counting their buffers.
const CONNECTIONS_MEMORY_SHARE: u64 = 4;

/// With up to this many clients, a new connection never waits for memory.
const FEW_CLIENTS: u64 = 256;

static CONNECTION_BYTES_TAKEN: AtomicU64 = AtomicU64::new(0);

pub enum Listener {
    Tcp { socket: TcpListener, is_tls: bool },
    Unix { socket: UnixListener, path: Arc<Path>, _file: RunFile },
}

/// Listens on all configured addresses, and fails unless there is at least one.
pub async fn bind(settings: &Settings) -> anyhow::Result<Vec<Listener>> {
    let mut listeners = Vec::new();
    for (port, is_tls) in [(settings.port, false), (settings.tls_port, true)] {
        for wanted in settings.bind.iter().filter(|_| port != 0) {
            let address = SocketAddr::new(wanted.ip, port);
            let socket = listen_unless_absent(address, wanted.optional, settings.tcp_backlog)?;
            listeners.extend(socket.map(|socket| Listener::Tcp { socket, is_tls }));
        }
    }
    if let Some(path) = settings.locate(&settings.unixsocket) {
        let listener = listen_unix(&path, settings).await;
        listeners.push(listener.with_context(|| format!("cannot listen on {path:?}"))?);
    }
    ensure!(
        !listeners.is_empty(),
        "nothing to listen on: set unixsocket, or port or tls-port with an address in bind that \
         this machine has"
    );
    Ok(listeners)
}

/// Listens on `address`. Returns `None` if the address is optional and the machine lacks it.
pub fn listen_unless_absent(
    address: SocketAddr,
    is_optional: bool,
    backlog: u32,
) -> anyhow::Result<Option<TcpListener>> {
    match listen_tcp(address, backlog) {
        Ok(socket) => Ok(Some(socket)),
        Err(error) if is_optional && error.kind() != ErrorKind::AddrInUse => {
            tracing::debug!("not listening on {address}: {error}");
            Ok(None)
        }
        Err(error) => bail!("cannot listen on {address}: {error}"),
    }
}

fn listen_tcp(address: SocketAddr, backlog: u32) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, true)?;
    }
    socket.set_reuseaddr(true)?;
    // Accepted sockets inherit this.
    socket.set_nodelay(true)?;
    socket.bind(address)?;
    socket.listen(backlog)
}

async fn listen_unix(path: &Path, settings: &Settings) -> anyhow::Result<Listener> {
    // A killed server leaves its socket behind. Anything else at that path is not ours to remove.
    if let Ok(metadata) = fs::symlink_metadata(path) {
        ensure!(metadata.file_type().is_socket(), "a file that is not a socket is in the way");
        let refusal = UnixStream::connect(path).await.err().map(|error| error.kind());
        ensure!(refusal == Some(ErrorKind::ConnectionRefused), "the socket is in use");
        fs::remove_file(path)?;
    }
    let socket = UnixSocket::new_stream()?;
    socket.bind(path)?;
    let _file = RunFile::adopt(path);
    // This comes before listening, so that nobody connects under the wrong permissions.
    if !settings.unixsocketgroup.is_empty() {
        let group = &settings.unixsocketgroup;
        chown(path, None, Some(group_id(group)?))
            .with_context(|| format!("cannot give it to the unixsocketgroup {group:?}"))?;
    }
    if settings.unixsocketperm != 0 {
        fs::set_permissions(path, Permissions::from_mode(settings.unixsocketperm))?;
    }
    let socket = socket.listen(settings.tcp_backlog)?;
    Ok(Listener::Unix { socket, path: std::path::absolute(path)?.into(), _file })
}

impl Listener {
    pub async fn accept_forever(self, server: Arc<Server>) {
        loop {
            if server.seats_taken.load(Relaxed) > FEW_CLIENTS {
                governor::let_catch_up(&server).await;
            }
            if let Err(error) = self.accept(&server).await {
                // The cause is usually the limit on open files, which only time relieves.
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }

    async fn accept(&self, server: &Arc<Server>) -> io::Result<()> {
        match self {
            &Self::Tcp { ref socket, is_tls } => {
                let (stream, peer) = socket.accept().await?;
                let Some(seat) = Seat::take(server, &stream, is_tls) else { return Ok(()) };
                keep_alive(&stream, server.settings().tcp_keepalive)?;
                let local = stream.local_addr()?;
                let endpoints =
                    Endpoints::Tcp { peer, local, is_tls, descriptor: stream.as_raw_fd() };
                if is_tls {
                    tokio::spawn(seat.serve_tls(stream, endpoints));
                } else {
                    tokio::spawn(seat.serve(stream, endpoints));
                }
            }
            Self::Unix { socket, path, .. } => {
                let (stream, _) = socket.accept().await?;
                let Some(seat) = Seat::take(server, &stream, false) else { return Ok(()) };
                let endpoints =
                    Endpoints::Unix { path: path.clone(), descriptor: stream.as_raw_fd() };
                tokio::spawn(seat.serve(stream, endpoints));
            }
        }
        Ok(())
    }
}

/// As in Redis, a dead peer is noticed after about twice the interval.
fn keep_alive(stream: &TcpStream, seconds: u64) -> io::Result<()> {
    if seconds > 0 {
        // Linux refuses a longer interval.
        let seconds = seconds.min(i16::MAX as u64);
        sockopt::set_socket_keepalive(stream, true)?;
        sockopt::set_tcp_keepidle(stream, Duration::from_secs(seconds))?;
        sockopt::set_tcp_keepintvl(stream, Duration::from_secs(seconds.div_ceil(3)))?;
        sockopt::set_tcp_keepcnt(stream, 3)?;
    }
    Ok(())
}

/// A place among the `maxclients` connections. It is taken before the TLS handshake.
struct Seat {
    server: Arc<Server>,
    bytes: u64,
    descriptor: Option<Descriptor>,
}

impl Seat {
    fn take(server: &Arc<Server>, stream: impl AsFd, is_tls: bool) -> Option<Self> {
        let settings = server.settings();
        let bytes = CONNECTION_BYTES + TLS_BYTES * u64::from(is_tls);
        let seat = Self { server: server.clone(), bytes, descriptor: Descriptor::for_client() };
        let bytes_taken = CONNECTION_BYTES_TAKEN.fetch_add(bytes, Relaxed);
        if server.seats_taken.fetch_add(1, Relaxed) < settings.maxclients
            && bytes_taken < settings.maxmemory / CONNECTIONS_MEMORY_SHARE
            && seat.descriptor.is_some()
        {
            return Some(seat);
        }
        server.stats.traffic.connections_rejected.fetch_add(1, Relaxed);
        if !is_tls {
            // This cannot block, since a new socket's buffer is empty.
            let reply = b"-ERR max number of clients reached\r\n";
            let _ = rustix::net::send(stream, reply, SendFlags::NOSIGNAL);
        }
        None
    }

    async fn serve(self, mut stream: impl Stream, endpoints: Endpoints) {
        if connection::serve(&mut stream, &self.server, endpoints).await == Closing::AtExit {
            std::mem::forget(stream);
        }
        // Free the seat before the socket closes, so that a client can reconnect straight away.
        drop(self);
    }

    async fn serve_tls(self, stream: TcpStream, endpoints: Endpoints) {
        let patience = Duration::from_secs(self.server.settings().tls_handshake_timeout);
        let handshake = timeout(patience, self.server.tls.handshake(stream)).await;
        match handshake.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            Ok(mut stream) => {
                if connection::serve(&mut stream, &self.server, endpoints).await == Closing::AtExit
                {
                    return std::mem::forget(stream);
                }
                // Without TLS's `close_notify`, a client cannot tell a close from a broken
                // connection.
                let _ = timeout(Duration::from_secs(1), stream.shutdown()).await;
            }
            Err(error) => tracing::debug!(peer = endpoints.peer(), "TLS handshake failed: {error}"),
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.server.seats_taken.fetch_sub(1, Relaxed);
        CONNECTION_BYTES_TAKEN.fetch_sub(self.bytes, Relaxed);
    }
}
