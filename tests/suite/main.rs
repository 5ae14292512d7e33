//! Tests of the `thermocline` binary, from outside. `tests/README.md` says how to extend them.

mod access;
mod algebra;
mod apps;
mod blocking;
mod crash;
mod differential;
mod geo;
mod inspection;
mod introspection;
mod lifecycle;
mod limits;
mod long_strings;
mod protocol;
mod pubsub;
mod reclaiming;
mod scans;
mod scenes;
mod scripting;
mod service;
mod settings;
mod support;
mod tls;
mod tracking;
mod transactions;
mod transcripts;
mod uniformity;
