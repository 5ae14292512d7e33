//! Tests of the `thermocline` binary, from outside. `tests/README.md` says how to extend them.

mod algebra;
mod crash;
mod differential;
mod lifecycle;
mod long_strings;
mod missing;
mod protocol;
mod reclaiming;
mod scans;
mod settings;
mod support;
mod transcripts;
mod uniformity;
