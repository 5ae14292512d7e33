//! The settings that Valkey 7.2 to 9.1 has added and this server does not use, with Valkey's range.

use super::Kind::{Bytes, Custom, Flag, Number, OneOf, Text};
use super::{INT, LONG, Setting, required, size_or_unlimited, unused};

#[rustfmt::skip]
pub static SETTINGS: &[Setting] = &[
    // Ignoring any other value would lose keys that should be kept, or leave clients without a port.
    required(&["import-mode"], &["no"], Flag, "a primary always expires its keys"),
    required(&["rdma-port"], &["0"], Number(0, 65535), "there is no RDMA"),

    // Networking and replication.
    unused(&["availability-zone"], "", Text),
    unused(&["dual-channel-replication-enabled"], "no", Flag),
    unused(&["mptcp"], "no", Flag).immutable(),
    unused(&["rdb-version-check"], "strict", OneOf(&["strict", "relaxed"])),
    unused(&["rdma-bind"], "", Custom(super::words)),
    unused(&["rdma-completion-vector"], "-1", Number(-1, 1024)).immutable(),
    unused(&["rdma-rx-size"], "1048576", Bytes(64 << 10, 16 << 20)).immutable(),
    unused(&["repl-mptcp"], "no", Flag).immutable(),

    // Cluster mode.
    unused(&["cluster-announce-client-ipv4"], "", Text),
    unused(&["cluster-announce-client-ipv6"], "", Text),
    unused(&["cluster-announce-client-port"], "0", Number(0, 65535)),
    unused(&["cluster-announce-client-tls-port"], "0", Number(0, 65535)),
    unused(&["cluster-blacklist-ttl"], "60", Number(0, LONG)),
    unused(&["cluster-config-save-behavior"], "sync", OneOf(&["sync", "best-effort"])),
    unused(&["cluster-databases"], "1", Number(1, INT)).immutable(),
    unused(&["cluster-manual-failover-timeout"], "5000", Number(1, INT)),
    unused(&["cluster-message-gossip-perc"], "10", Number(1, 100)).hidden(),
    unused(&["cluster-slot-migration-log-max-len"], "1000", Number(0, LONG)),
    unused(&["slot-migration-max-failover-repl-bytes"], "0", Custom(size_or_unlimited)),

    // Valkey's logs of large requests and replies. Its log of slow commands is this server's slow
    // log, so those settings are aliases in the main table.

    // Valkey's process, memory and threads.
    unused(&["active-defrag-cycle-us"], "500", Number(0, 100_000)),
    unused(&["debug-context"], "", Text).hidden(),
    unused(&["enable-debug-assert"], "no", Flag).immutable().hidden(),
    unused(&["events-per-io-thread"], "2", Number(0, INT)).hidden(),
    unused(&["extended-redis-compatibility"], "no", Flag),
    unused(&["hash-seed"], "", Text).immutable(),
    unused(&["io-threads-always-active"], "no", Flag).hidden(),
    unused(&["log-timestamp-format"], "iso8601", OneOf(&["legacy", "iso8601", "milliseconds"])),
    unused(&["min-io-threads-avoid-copy-reply"], "7", Number(0, INT)).hidden(),
    unused(&["min-string-size-avoid-copy-reply"], "16384", Number(0, INT)).hidden(),
    unused(&["min-string-size-avoid-copy-reply-threaded"], "65536", Number(0, INT)).hidden(),
];
