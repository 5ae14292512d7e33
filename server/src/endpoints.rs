//! The two ends of a connection.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

#[derive(Clone, Debug)]
pub enum Endpoints {
    Tcp { peer: SocketAddr, local: SocketAddr, is_tls: bool },
    Unix { path: Arc<Path> },
}

impl Endpoints {
    /// The client's address, as `CLIENT LIST` prints it.
    pub fn peer(&self) -> String {
        match self {
            Self::Tcp { peer, .. } => peer.to_string(),
            Self::Unix { .. } => self.local(),
        }
    }

    /// The server's address, as `CLIENT LIST` prints it.
    pub fn local(&self) -> String {
        match self {
            Self::Tcp { local, .. } => local.to_string(),
            Self::Unix { path } => format!("{}:0", path.display()),
        }
    }

    /// Whether the client came over loopback or the Unix socket.
    pub fn is_local(&self) -> bool {
        match self {
            Self::Tcp { peer, .. } => peer.ip().is_loopback(),
            Self::Unix { .. } => true,
        }
    }
}
