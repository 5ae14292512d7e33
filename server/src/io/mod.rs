//! Buffers for replies, their overflow on disk, and TLS.

pub mod reply_buffer;
pub mod spool;
pub mod tls;

use tokio::io::{AsyncRead, AsyncWrite};

/// A connection of any kind: TCP, TLS or a Unix socket.
pub trait Stream: AsyncRead + AsyncWrite + Unpin {}

impl<S: AsyncRead + AsyncWrite + Unpin> Stream for S {}
