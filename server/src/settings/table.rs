//! Every setting, declared once. `config/thermocline.conf` explains them to users.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::PathBuf;

use thermocline_storage::Eviction;
use tracing::level_filters::LevelFilter;

use super::LUA_MEMORY_LIMIT_MAX;
use super::archive::{ArchiveLocation, Location, Period};
use super::cluster::{EtcdUrls, PlainName};
use super::eviction::POLICIES;
use super::format::*;
use super::output_limits::ByClass;
use super::primary::{HostAndPort, Primary};
use super::save_points::{SavePoint, SavePoints};
use super::setting::{Access, Setting, Value};
use super::{
    BindAddress, ClientCertificates, Directive, Fsync, ImportFrom, OutputLimits, Supervision,
    machine,
};
use crate::settings::keyspace_events::Classes;
use crate::settings::logging::LogFormat;

/// Directives that add up rather than override, and that only a file or a command-line option may
/// give. The code that needs them reads them through [`Settings::statements`].
pub(super) const STATEMENTS: &[&str] = &["rename-command", "user"];

/// Derives the struct, its defaults and the table from one list. A row is
/// `"name" | "alias" => field: Type = default, access, format;`.
macro_rules! settings {
    ($($(#[$doc:meta])* $($name:literal)|+ =>
        $field:ident: $type:ty = $default:expr, $access:ident, $format:expr;)*
    ) => {
        #[derive(Clone, Debug, PartialEq)]
        pub struct Settings {
            $($(#[$doc])* pub $field: $type,)*
            /// The file that the server was started with.
            pub file: Option<PathBuf>,
            pub(super) statements: Vec<Directive>,
            /// The values that were given to settings that only Redis uses.
            pub(super) unused: BTreeMap<&'static str, String>,
        }

        impl Default for Settings {
            fn default() -> Self {
                Self {
                    $($field: $default,)*
                    file: None,
                    statements: Vec::new(),
                    unused: BTreeMap::new(),
                }
            }
        }

        pub(super) static SETTINGS: &[Setting] = &[$(Setting {
            names: &[$($name),+],
            access: Access::$access,
            is_list: is_list::<$type, _>(&$format),
            is_secret: is_secret::<$type, _>(&$format),
            is_hidden: false,
            value: Value::Field {
                parse: |settings, text| $format.update(&mut settings.$field, text),
                print: |settings| $format.print(&settings.$field),
            },
        },)*];
    };
}

const fn is_list<T, F: Format<T>>(_: &F) -> bool {
    F::IS_LIST
}

const fn is_secret<T, F: Format<T>>(_: &F) -> bool {
    F::IS_SECRET
}

const KB: i64 = 1 << 10;
const MB: i64 = 1 << 20;

const COUNT: Integer = Integer(0..=i64::MAX);
const SIZE: Size = Size(0..=i64::MAX);
const PORT: Integer = Integer(0..=65535);
const SECONDS: Integer = Integer(0..=i32::MAX as i64);
const HOST: PlainName = PlainName { may_be_empty: true };

const LOOPBACK: [BindAddress; 2] = [
    BindAddress { ip: IpAddr::V4(Ipv4Addr::LOCALHOST), optional: false },
    BindAddress { ip: IpAddr::V6(Ipv6Addr::LOCALHOST), optional: true },
];

const FSYNC_POLICIES: Choice<Fsync> =
    Choice(&[("everysec", Fsync::EverySecond), ("always", Fsync::Always), ("no", Fsync::Never)]);

const LOG_LEVELS: Choice<LevelFilter> = Choice(&[
    ("debug", LevelFilter::TRACE),
    ("verbose", LevelFilter::DEBUG),
    ("notice", LevelFilter::INFO),
    ("warning", LevelFilter::WARN),
    ("nothing", LevelFilter::OFF),
]);

const SUPERVISORS: Choice<Supervision> = Choice(&[
    ("systemd", Supervision::Systemd),
    ("auto", Supervision::Auto),
    ("no", Supervision::None),
]);

const CLIENT_CERTIFICATES: Choice<ClientCertificates> = Choice(&[
    ("no", ClientCertificates::Ignored),
    ("yes", ClientCertificates::Required),
    ("optional", ClientCertificates::Optional),
]);

/// `legacy` and `logfmt` are Valkey's.
const LOG_FORMATS: Choice<LogFormat> = Choice(&[
    ("text", LogFormat::Text),
    ("json", LogFormat::Json),
    ("legacy", LogFormat::Text),
    ("logfmt", LogFormat::Text),
]);

const IMPORT_SOURCES: Choice<ImportFrom> = Choice(&[
    ("auto", ImportFrom::Newer),
    ("rdb", ImportFrom::Dump),
    ("aof", ImportFrom::AppendOnly),
]);

/// `safe` and `failover` are Valkey's, and concern only a cluster.
const SHUTDOWN_OPTIONS: SeveralOf =
    SeveralOf(&["default", "save", "nosave", "now", "force", "safe", "failover"]);

settings! {
    /// 0 turns plain TCP off.
    "port" => port: u16 = 6379, Immutable, PORT;
    "bind" => bind: Vec<BindAddress> = LOOPBACK.into(), Immutable, Addresses;
    "dir" => dir: PathBuf = ".".into(), Protected, Directory;
    /// The memory of the whole process, in bytes. It is never 0, since parsing replaces 0 with the
    /// default.
    "maxmemory" => maxmemory: u64 = machine::default_maxmemory(), Changeable, Budget;
    /// The limit on the journal and the table files together, in bytes. With 0, only the volume's
    /// size limits them.
    "maxdisk" => maxdisk: u64 = 0, Changeable, DiskCap;
    "maxmemory-policy" => maxmemory_policy: Option<Eviction> = None, Changeable, Choice(POLICIES);
    "warm-start" => warm_start: bool = true, Changeable, YesNo;
    "hit-rate-curve" => hit_rate_curve: bool = true, Changeable, YesNo;
    "backup-dir" => backup_dir: PathBuf = "backups".into(), Protected, FilePath;
    "appendfsync" => appendfsync: Fsync = Fsync::Always, Changeable, FSYNC_POLICIES;
    "dbfilename" => dbfilename: PathBuf = "dump.rdb".into(), Protected, FileName;
    "save" => save: Vec<SavePoint> = Vec::new(), Changeable, SavePoints;
    "import-from" => import_from: ImportFrom = ImportFrom::Newer, Immutable, IMPORT_SOURCES;
    "appenddirname" => appenddirname: PathBuf = "appendonlydir".into(), Immutable, FileName;
    "appendfilename" => appendfilename: PathBuf = "appendonly.aof".into(), Immutable, FileName;
    "aof-load-truncated" => aof_load_truncated: bool = true, Changeable, YesNo;
    "aof-load-corrupt-tail-max-size" => aof_load_corrupt_tail_max_size: u64 = 0, Changeable, COUNT;
    "databases" => databases: u32 = 16, Immutable, Integer(1..=65536);
    "loglevel" => loglevel: LevelFilter = LevelFilter::INFO, Changeable, LOG_LEVELS;
    /// 0 means chosen from the core count.
    "io-threads" => io_threads: usize = 0, Immutable, Integer(0..=256);

    "archive" => archive: Option<Location> = None, Protected, ArchiveLocation;
    /// In seconds. 0 means for ever.
    "archive-retention" => archive_retention: u64 = 7 * 86_400, Changeable, Period;
    /// In milliseconds.
    "archive-interval" => archive_interval: u64 = 2000, Changeable, Integer(10..=3_600_000);
    "archive-journal-size" => archive_journal_size: u64 = 1 << 30, Changeable, SIZE;
    "archive-s3-endpoint" => archive_s3_endpoint: String = String::new(), Protected, TEXT;
    "archive-s3-region" => archive_s3_region: String = String::new(), Protected, TEXT;
    "archive-s3-access-key" => archive_s3_access_key: String = String::new(), Changeable, PASSWORD;
    "archive-s3-secret-key" => archive_s3_secret_key: String = String::new(), Changeable, PASSWORD;
    "archive-s3-machine-role" => archive_s3_machine_role: bool = false, Protected, YesNo;

    "tcp-backlog" => tcp_backlog: u32 = 511, Immutable, Integer(0..=i32::MAX as i64);
    "tcp-keepalive" => tcp_keepalive: u64 = 300, Changeable, SECONDS;
    "unixsocket" => unixsocket: PathBuf = PathBuf::new(), Immutable, FilePath;
    "unixsocketperm" => unixsocketperm: u32 = 0, Immutable, Permissions;
    "unixsocketgroup" => unixsocketgroup: String = String::new(), Immutable, TEXT;
    "maxclients" => maxclients: u64 = 10_000, Changeable, Integer(1..=u32::MAX as i64);
    "timeout" => timeout: u64 = 0, Changeable, SECONDS;
    "proto-max-bulk-len" => proto_max_bulk_len: usize = 512 << 20, Changeable, Size(MB..=512 * MB);
    "client-query-buffer-limit" =>
        client_query_buffer_limit: usize = 1 << 30, Changeable, Size(MB..=1024 * MB);
    "client-output-buffer-limit" =>
        output_limits: OutputLimits = OutputLimits::default(), Changeable, ByClass;

    /// Empty for none. Unlike the users' passwords it is kept as text, for `CONFIG GET` and `REWRITE`.
    "requirepass" => requirepass: String = String::new(), Changeable, UserPassword;
    "protected-mode" => protected_mode: bool = true, Changeable, YesNo;
    "aclfile" => aclfile: PathBuf = PathBuf::new(), Immutable, FilePath;
    "acllog-max-len" => acllog_max_len: usize = 128, Changeable, COUNT;
    "acl-pubsub-default" => acl_pubsub_default_is_all: bool = false,
        Changeable, Choice(&[("allchannels", true), ("resetchannels", false)]);

    "tls-port" => tls_port: u16 = 0, Immutable, PORT;
    "tls-cert-file" => tls_cert_file: PathBuf = PathBuf::new(), Changeable, FilePath;
    "tls-key-file" => tls_key_file: PathBuf = PathBuf::new(), Changeable, FilePath;
    "tls-ca-cert-file" => tls_ca_cert_file: PathBuf = PathBuf::new(), Changeable, FilePath;
    "tls-ca-cert-dir" => tls_ca_cert_dir: PathBuf = PathBuf::new(), Changeable, FilePath;
    "tls-auth-clients" => tls_auth_clients: ClientCertificates = ClientCertificates::Required,
        Changeable, CLIENT_CERTIFICATES;
    "tls-protocols" => tls_protocols: String = String::new(), Changeable, WORDS;
    "tls-ciphersuites" => tls_ciphersuites: String = String::new(), Changeable, TEXT;
    "tls-prefer-server-ciphers" => tls_prefer_server_ciphers: bool = false, Changeable, YesNo;
    "tls-session-caching" => tls_session_caching: bool = true, Changeable, YesNo;
    "tls-handshake-timeout" => tls_handshake_timeout: u64 = 10, Changeable, Integer(1..=3600);
    /// In seconds. 0 means never.
    "tls-auto-reload-interval" => tls_auto_reload_interval: u64 = 0, Changeable, SECONDS;
    "tls-replication" => tls_replication: bool = false, Changeable, YesNo;
    "tls-client-cert-file" => tls_client_cert_file: PathBuf = PathBuf::new(), Changeable, FilePath;
    "tls-client-key-file" => tls_client_key_file: PathBuf = PathBuf::new(), Changeable, FilePath;

    /// `REPLICAOF` changes it, so it is always the primary that is being followed.
    "replicaof" | "slaveof" => replicaof: Option<Primary> = None, Immutable, HostAndPort;
    "masteruser" | "primaryuser" => masteruser: String = String::new(), Changeable, TEXT;
    "masterauth" | "primaryauth" => masterauth: String = String::new(), Changeable, PASSWORD;
    "replica-serve-stale-data" | "slave-serve-stale-data" =>
        replica_serve_stale_data: bool = true, Changeable, YesNo;
    "replica-priority" | "slave-priority" =>
        replica_priority: u32 = 100, Changeable, Integer(0..=i32::MAX as i64);
    "replica-announced" => replica_announced: bool = true, Changeable, YesNo;
    "replica-announce-ip" | "slave-announce-ip" =>
        replica_announce_ip: String = String::new(), Changeable, TEXT;
    "replica-announce-port" | "slave-announce-port" =>
        replica_announce_port: u16 = 0, Changeable, PORT;
    /// The modules that all Redis and Valkey replicas have.
    "replica-modules" => replica_modules: Vec<&'static str> = vec!["none"],
        Changeable, SeveralOf(&["none", "json", "bloom"]);
    "repl-timeout" => repl_timeout: u64 = 60, Changeable, Integer(1..=i32::MAX as i64);
    "repl-ping-replica-period" | "repl-ping-slave-period" =>
        repl_ping_period: u64 = 10, Changeable, Integer(1..=i32::MAX as i64);
    "min-replicas-to-write" | "min-slaves-to-write" =>
        min_replicas_to_write: usize = 0, Changeable, Integer(0..=i32::MAX as i64);
    "min-replicas-max-lag" | "min-slaves-max-lag" =>
        min_replicas_max_lag: u64 = 10, Changeable, SECONDS;
    "shutdown-timeout" => shutdown_timeout: u64 = 10, Changeable, SECONDS;
    "shutdown-on-sigterm" =>
        shutdown_on_sigterm: Vec<&'static str> = vec!["default"], Changeable, SHUTDOWN_OPTIONS;
    "shutdown-on-sigint" =>
        shutdown_on_sigint: Vec<&'static str> = vec!["default"], Changeable, SHUTDOWN_OPTIONS;

    "cluster-enabled" => cluster_enabled: bool = false, Immutable, YesNo;
    "cluster-etcd" => cluster_etcd: Vec<String> = Vec::new(), Immutable, EtcdUrls;
    "cluster-name" => cluster_name: String = "default".into(), Immutable, PlainName { may_be_empty: false };
    "cluster-etcd-user" => cluster_etcd_user: String = String::new(), Immutable, TEXT;
    "cluster-etcd-password" => cluster_etcd_password: String = String::new(), Immutable, PASSWORD;
    "cluster-etcd-ca-file" => cluster_etcd_ca_file: PathBuf = PathBuf::new(), Immutable, FilePath;
    "cluster-etcd-cert-file" => cluster_etcd_cert_file: PathBuf = PathBuf::new(), Immutable, FilePath;
    "cluster-etcd-key-file" => cluster_etcd_key_file: PathBuf = PathBuf::new(), Immutable, FilePath;
    "cluster-replication" => cluster_is_lossless: bool = true,
        Changeable, Choice(&[("lossless", true), ("async", false)]);
    /// In milliseconds.
    "cluster-node-timeout" => cluster_node_timeout: u64 = 2000, Changeable, Integer(100..=3_600_000);
    "cluster-replica-no-failover" | "cluster-slave-no-failover" =>
        cluster_replica_no_failover: bool = false, Changeable, YesNo;
    "cluster-announce-ip" => cluster_announce_ip: String = String::new(), Immutable, HOST;
    "cluster-announce-hostname" => cluster_announce_hostname: String = String::new(), Immutable, HOST;
    "cluster-announce-port" => cluster_announce_port: u16 = 0, Immutable, PORT;
    "cluster-announce-tls-port" => cluster_announce_tls_port: u16 = 0, Immutable, PORT;
    "tls-cluster" => tls_cluster: bool = false, Changeable, YesNo;
    "cluster-source-user" => cluster_source_user: String = String::new(), Changeable, TEXT;
    "cluster-source-password" => cluster_source_password: String = String::new(), Changeable, PASSWORD;
    "cluster-source-tls" => cluster_source_tls: bool = false, Changeable, YesNo;

    "daemonize" => daemonize: bool = false, Immutable, YesNo;
    "supervised" => supervised: Supervision = Supervision::None, Immutable, SUPERVISORS;
    "pidfile" => pidfile: PathBuf = PathBuf::new(), Immutable, FilePath;
    "logfile" => logfile: PathBuf = PathBuf::new(), Immutable, FilePath;
    "log-format" => log_format: LogFormat = LogFormat::Text, Immutable, LOG_FORMATS;
    /// 0 turns it off.
    "http-port" => http_port: u16 = 0, Immutable, PORT;
    "http-bind" => http_bind: Vec<BindAddress> = LOOPBACK.into(), Immutable, Addresses;
    "multi-max-size" => multi_max_size: usize = 1 << 30, Changeable, Size(KB..=i64::MAX);
    /// In milliseconds. 0 means never.
    "busy-reply-threshold" | "lua-time-limit" => busy_reply_threshold: u64 = 5000, Changeable, COUNT;
    /// 0 means derived from `maxmemory`.
    "lua-memory-limit" => lua_memory_limit: usize = 0, Changeable, Size(0..=LUA_MEMORY_LIMIT_MAX as i64);

    "notify-keyspace-events" =>
        notify_keyspace_events: Classes = Classes::empty(), Changeable, EventClasses;
    /// 0 means no limit.
    "tracking-table-max-keys" => tracking_table_max_keys: usize = 1_000_000, Changeable, COUNT;

    /// In microseconds. Negative turns the slow log off.
    "slowlog-log-slower-than" | "commandlog-execution-slower-than" =>
        slowlog_log_slower_than: i64 = 10_000, Changeable, Integer(-1..=i64::MAX);
    "slowlog-max-len" | "commandlog-slow-execution-max-len" =>
        slowlog_max_len: usize = 128, Changeable, COUNT;
    "commandlog-request-larger-than" =>
        commandlog_request_larger_than: i64 = 1 << 20, Changeable, Integer(-1..=i64::MAX);
    "commandlog-reply-larger-than" =>
        commandlog_reply_larger_than: i64 = 1 << 20, Changeable, Integer(-1..=i64::MAX);
    "commandlog-large-request-max-len" => commandlog_large_request_max_len: usize = 128, Changeable, COUNT;
    "commandlog-large-reply-max-len" => commandlog_large_reply_max_len: usize = 128, Changeable, COUNT;
    "slowlog-entry-max-argc" =>
        slowlog_entry_max_argc: usize = 32, Changeable, Integer(2..=i32::MAX as i64);
    "slowlog-entry-max-string-len" =>
        slowlog_entry_max_string_len: usize = 128, Changeable, Integer(1..=i64::MAX);
    /// In milliseconds. 0 records no events.
    "latency-monitor-threshold" => latency_monitor_threshold: u64 = 0, Changeable, COUNT;
    "latency-tracking" => latency_tracking: bool = true, Changeable, YesNo;
    "latency-tracking-info-percentiles" =>
        latency_percentiles: Vec<f64> = vec![50.0, 99.0, 99.9], Changeable, Percentiles;

    "repl-backlog-size" => repl_backlog_size: u64 = 64 << 20, Changeable, Size(1..=i64::MAX);
    /// In seconds. 0 means for ever.
    "repl-backlog-ttl" => repl_backlog_ttl: u64 = 3600, Changeable, COUNT;

    "hash-max-listpack-entries" | "hash-max-ziplist-entries" =>
        hash_max_listpack_entries: usize = 512, Changeable, COUNT;
    "hash-max-listpack-value" | "hash-max-ziplist-value" =>
        hash_max_listpack_value: usize = 64, Changeable, SIZE;
    "zset-max-listpack-entries" | "zset-max-ziplist-entries" =>
        zset_max_listpack_entries: usize = 128, Changeable, COUNT;
    "zset-max-listpack-value" | "zset-max-ziplist-value" =>
        zset_max_listpack_value: usize = 64, Changeable, SIZE;
    "set-max-listpack-entries" => set_max_listpack_entries: usize = 128, Changeable, COUNT;
    "set-max-listpack-value" => set_max_listpack_value: usize = 64, Changeable, COUNT;
    "set-max-intset-entries" => set_max_intset_entries: usize = 512, Changeable, COUNT;
    /// A number of elements, or if negative a size: -1 is 4 KB, doubling up to -5.
    "list-max-listpack-size" | "list-max-ziplist-size" => list_max_listpack_size: i64 = -2,
        Changeable, Integer(i32::MIN as i64..=i32::MAX as i64);
    "stream-node-max-entries" => stream_node_max_entries: u64 = 100, Changeable, COUNT;
    "stream-node-max-bytes" => stream_node_max_bytes: u64 = 4096, Changeable, SIZE;
    "stream-idmp-duration" => stream_idmp_duration: u64 = 100, Changeable, Integer(1..=86_400);
    "stream-idmp-maxsize" => stream_idmp_maxsize: u64 = 100, Changeable, Integer(1..=10_000);
    "hll-sparse-max-bytes" => hll_sparse_max_bytes: usize = 3000, Changeable, SIZE;

    /// The bytes in one node of the on-disk index of a large collection.
    "index-node-size" => index_node_size: usize = 1024, Changeable, Size(32..=64 * KB);
    /// Longer strings are stored in chunks.
    "string-max-inline-size" => string_max_inline_size: usize = 32 << 10, Changeable, Size(0..=MB);
    "string-chunk-size" => string_chunk_size: usize = 8 << 10, Changeable, Size(4..=MB);
    /// The bytes of changed rows that trigger a checkpoint. 0 means derived from `maxmemory`.
    "max-dirty-size" => max_dirty_size: usize = 0, Changeable, SIZE;
    /// The rows that a command may touch before it moves off the execution lock.
    "inline-work-limit" => inline_work_limit: usize = 8192, Changeable, Integer(1..=i64::MAX);
}
