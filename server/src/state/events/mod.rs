//! What follows a commit: blocked clients, watched keys, messages and invalidations.

pub mod blocking;
pub mod channels;
pub mod notifications;
pub mod tracking;
pub mod watches;
