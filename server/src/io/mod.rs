//! Buffers for replies, what overflows from them and from transactions to the disk, TLS, and
//! connections to etcd and other servers.

pub mod etcd;
pub mod idle_sockets;
pub mod reply_buffer;
pub mod request_spool;
pub mod spool;
pub mod tls;

use tokio::io::{AsyncRead, AsyncWrite};

/// A connection of any kind: TCP, TLS or a Unix socket.
pub trait Stream: AsyncRead + AsyncWrite + Unpin {}

impl<S: AsyncRead + AsyncWrite + Unpin> Stream for S {}
