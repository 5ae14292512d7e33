//! The background work. Each job has a thread of its own, and takes the execution lock only briefly.
//!
//! The owner of the store drives the [`evictor`] and the [`expirer`], since clients must hear of what
//! they delete, and says when the [`preloader`] starts. The store starts the others itself.

pub mod backlog_writer;
pub mod checkpointer;
pub mod compactor;
pub mod disk_monitor;
pub mod evictor;
pub mod expirer;
pub mod merger;
pub mod preloader;
pub mod sweeper;
