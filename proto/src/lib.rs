//! Bytes on the wire and on disk. This crate knows nothing of storage or sockets.
