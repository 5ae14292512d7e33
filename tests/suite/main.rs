//! Tests of the `thermocline` binary, from outside.
