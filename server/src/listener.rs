//! Listening sockets.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{bail, ensure};
use rustix::net::sockopt;
use tokio::net::{TcpListener, TcpSocket};

use crate::connection;
use crate::server::Server;
use crate::settings::Settings;

const BACKLOG: u32 = 1024;

/// Returns at least one listener.
pub fn bind(settings: &Settings) -> anyhow::Result<Vec<TcpListener>> {
    ensure!(settings.port != 0, "port is 0, so there is nothing to listen on");
    let mut listeners = Vec::new();
    for wanted in &settings.bind {
        let address = SocketAddr::new(wanted.ip, settings.port);
        match listen(address) {
            Ok(listener) => listeners.push(listener),
            Err(error) if wanted.optional && error.kind() != ErrorKind::AddrInUse => {
                tracing::debug!("not listening on {address}: {error}");
            }
            Err(error) => bail!("cannot listen on {address}: {error}"),
        }
    }
    ensure!(!listeners.is_empty(), "this machine has none of the addresses in 'bind'");
    Ok(listeners)
}

fn listen(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, true)?;
    }
    socket.set_reuseaddr(true)?;
    // Accepted sockets inherit these.
    socket.set_nodelay(true)?;
    socket.set_keepalive(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

pub async fn accept(listener: TcpListener, server: Arc<Server>) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => drop(tokio::spawn(connection::serve(stream, server.clone()))),
            Err(error) => {
                // Usually the limit on open files, which only time relieves.
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}
