//! The two ends of a connection.

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::path::Path;
use std::sync::Arc;

#[derive(Clone, Debug)]
pub enum Endpoints {
    Tcp { peer: SocketAddr, local: SocketAddr, is_tls: bool, descriptor: RawFd },
    Unix { path: Arc<Path>, descriptor: RawFd },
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
            Self::Unix { path, .. } => format!("{}:0", path.display()),
        }
    }

    pub fn descriptor(&self) -> RawFd {
        let (Self::Tcp { descriptor, .. } | Self::Unix { descriptor, .. }) = self;
        *descriptor
    }

    pub fn is_tls(&self) -> bool {
        matches!(self, Self::Tcp { is_tls: true, .. })
    }

    /// Whether the client came over loopback or the Unix socket.
    pub fn is_local(&self) -> bool {
        match self {
            Self::Tcp { peer, .. } => peer.ip().is_loopback(),
            Self::Unix { .. } => true,
        }
    }
}
