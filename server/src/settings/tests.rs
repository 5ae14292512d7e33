use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use tracing::level_filters::LevelFilter;

use super::*;

const SAMPLE: &str = include_str!("../../../config/thermocline.conf");

fn invoke(args: &[&str]) -> Result<Invocation, String> {
    from_command_line(args.iter().map(OsString::from)).map_err(|error| error.to_string())
}

/// Starts with a file that holds `text`. Errors call that file FILE.
fn start(text: &str, options: &[&str]) -> Result<Settings, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    let path = file.path().to_str().unwrap();
    match invoke(&[&[path], options].concat()).map_err(|error| error.replace(path, "FILE"))? {
        Invocation::Serve(settings) => Ok(Settings { file: None, ..*settings }),
        other => panic!("{other:?}"),
    }
}

fn config_get(settings: &Settings, patterns: &str) -> String {
    let patterns: Vec<_> = patterns.split(' ').map(str::as_bytes).collect();
    let pairs = settings.matching(&patterns).into_iter();
    pairs.map(|(name, value)| format!("{name}={value};")).collect()
}

fn config_set(pairs: &str) -> Result<Settings, String> {
    let words: Vec<_> = pairs.split(' ').map(str::as_bytes).collect();
    let pairs: Vec<_> = words.chunks(2).map(|pair| (pair[0], pair[1])).collect();
    Settings::default().with_changes(&pairs)
}

#[test]
fn the_sample_file_sets_every_setting_to_its_default() {
    assert_eq!(start(SAMPLE, &[]), Ok(Settings::default()));
    let mut loader = file::Loader::default();
    loader.load("sample", SAMPLE.as_bytes()).unwrap();
    for name in table::SETTINGS.iter().map(setting::Setting::name) {
        assert!(loader.mentions.iter().any(|mention| mention.0 == name), "{name}");
    }
}

#[test]
fn no_name_is_declared_twice() {
    let mut seen = std::collections::HashSet::new();
    for name in setting::all().flat_map(|setting| setting.names) {
        assert!(seen.insert(name), "{name} is declared twice: is it still in redis_only?");
    }
}

#[test]
fn every_printed_value_reads_back() {
    let settings = Settings { dir: "/data".into(), ..Settings::default() };
    let lines = settings.matching(&[b"*"]).into_iter();
    let text: String = lines.map(|(name, value)| format!("{name} {value:?}\n")).collect();
    assert_eq!(start(&text, &[]).unwrap().matching(&[b"*"]), settings.matching(&[b"*"]));
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let clean = "# it's a comment\nport 7000\n\nmaxmemory 1gb\nappendfsync no\ndir \"/my data\"\n";
    let expected = Settings {
        port: 7000,
        maxmemory: 1 << 30,
        appendfsync: Fsync::Never,
        dir: "/my data".into(),
        ..Settings::default()
    };
    for text in [
        clean,
        clean.trim_end(),
        &clean.replace('\n', "\r\n"),
        &clean.replace('\n', "\r"),
        &clean.replace('\n', " \t\n"),
        &format!("\u{feff}{clean}"),
        "\t# x\n  PORT\t\t'7000'\nMaxMemory 1024MB\nAPPENDFSYNC \"No\"\nDir '/my data'",
    ] {
        assert_eq!(start(text, &[]).as_ref(), Ok(&expected), "{text:?}");
    }
}

#[test]
fn options_override_the_file() {
    let options = ["--port", "2", "--loglevel WARNING", "--dir", "--a \"b", "--PORT", "3"];
    let settings = start("port 1\ndatabases 4\nhash-max-ziplist-value 2k", &options).unwrap();
    assert_eq!((settings.port, settings.databases), (3, 4));
    assert_eq!((settings.loglevel, settings.hash_max_listpack_value), (LevelFilter::WARN, 2000));
    assert_eq!(settings.dir.as_os_str(), "--a \"b");
}

#[test]
fn save_points_add_up_until_an_empty_value_clears_them() {
    let cases: &[(&[&str], &str)] = &[
        (&[], "900 1 300 10 60 0"),
        (&["--save", "5", "1"], "900 1 300 10 60 0 5 1"),
        (&["--save", "", "--save", "5 1"], "5 1"),
        (&["--save", "--appendonly", "yes"], ""),
        (&["--appendonly", "yes", "--save"], ""),
    ];
    for (options, points) in cases {
        let settings = start("save 900 1\nSAVE 300 10 60 0", options).unwrap();
        assert_eq!(config_get(&settings, "save"), format!("save={points};"), "{options:?}");
    }
}

#[test]
fn valkey_s_names_reach_the_same_settings() {
    let valkey = "primaryuser al\nprimaryauth pw\ncommandlog-execution-slower-than 5\n\
                  commandlog-slow-execution-max-len 6\nlog-format legacy";
    let redis = "masteruser al\nmasterauth pw\nslowlog-log-slower-than 5\nslowlog-max-len 6";
    assert_eq!(start(valkey, &[]).unwrap(), start(redis, &[]).unwrap());
    assert!(is_secret(b"primaryauth"));
}

#[test]
fn bind_takes_a_list_in_one_argument_or_several() {
    let several = start("", &["--bind", "*", "-::*", "localhost", "-10.0.0.1"]).unwrap();
    assert_eq!(start("", &["--bind", "* -::* localhost -10.0.0.1"]).as_ref(), Ok(&several));
    assert_eq!(several.bind[1], BindAddress { ip: "::".parse().unwrap(), optional: true });
    assert_eq!(config_get(&several, "bind"), "bind=* -::* 127.0.0.1 -10.0.0.1;");
}

#[test]
fn help_and_version_need_no_valid_settings() {
    assert_eq!(invoke(&[]), Ok(Invocation::Serve(Box::default())));
    assert_eq!(invoke(&["missing.conf", "--help"]), Ok(Invocation::Help));
    assert_eq!(invoke(&["-v"]), Ok(Invocation::Version));
}

#[test]
fn a_bad_file_is_named_with_the_line() {
    for (text, message) in [
        ("# a\r\n\r\nprot 1", "FILE:3: unknown setting 'prot': did you mean 'port'?"),
        (
            "Max_Memory_Policy x",
            "FILE:1: unknown setting 'Max_Memory_Policy': did you mean 'maxmemory-policy'?",
        ),
        ("inculde a", "FILE:1: unknown setting 'inculde': did you mean 'include'?"),
        ("daemonise", "FILE:1: one word alone is not a setting: did you mean 'daemonize'?"),
        ("colour blue", "FILE:1: unknown setting 'colour'"),
        ("port=1", "FILE:1: port must be followed by a space, not '='"),
        ("port = 1", "FILE:1: bad port: only a space separates name and value"),
        ("port\u{a0}1", r"FILE:1: port must be followed by a space, not '\u{a0}'"),
        ("port", "FILE:1: port needs a value"),
        ("dir \"a", "FILE:1: unbalanced quotes"),
        ("maxmemory 1 gb", "FILE:1: bad maxmemory: expected one value, found 2"),
        ("maxmemory gb", "FILE:1: bad maxmemory 'gb': argument must be a memory value"),
        ("port 1 # x", "FILE:1: bad port: a comment needs a line of its own"),
        ("bind 1.2.3", "FILE:1: bad bind '1.2.3': \"1.2.3\" is not an IP address"),
        ("hz fast", "FILE:1: bad hz 'fast': argument couldn't be parsed into an integer"),
        ("save 60", "FILE:1: bad save '60': Invalid save parameters"),
        ("p\0o\0", "FILE holds NUL bytes: save it as UTF-8 text, not UTF-16"),
    ] {
        assert_eq!(start(text, &[]).unwrap_err(), message);
    }
}

#[test]
fn a_bad_option_is_named() {
    let cases: &[(&[&str], &str)] = &[
        (&["--port", "65536"], "command line: bad port '65536': argument must be between 0 and"),
        (&["--port", "1\n"], r"command line: bad port '1\n': argument couldn't be parsed"),
        (&["--maxmemory", "64m"], "command line: bad maxmemory '64m': argument must be at least"),
        (&["--dir", "--port", "1"], "command line: dir needs a value"),
        (&["--dir", ""], "command line: bad dir '': argument must not be empty"),
        (&["--nope", "1"], "command line: unknown setting 'nope'"),
        (&["-p", "1"], "unexpected argument '-p'"),
        (&["--"], "unexpected argument '--'"),
        (&["/no/such.conf"], "cannot read the configuration from /no/such.conf: No such file"),
    ];
    for (args, start) in cases {
        let message = invoke(args).unwrap_err();
        assert!(message.starts_with(start) && !message.contains('\n'), "{message}");
    }
}

#[test]
fn config_get_lists_each_matching_name_once() {
    let settings = Settings::default();
    assert_eq!(config_get(&settings, "PORT p?rt nope"), "PORT=6379;");
    assert_eq!(config_get(&settings, "save appendo* watchdog-*"), "save=;appendonly=yes;");
    assert_eq!(
        config_get(&settings, "list-max-*"),
        "list-max-listpack-size=-2;list-max-ziplist-size=-2;"
    );
    let directory = std::env::current_dir().unwrap();
    assert_eq!(config_get(&settings, "dir"), format!("dir={};", directory.display()));
}

#[test]
fn config_set_changes_several_settings() {
    let changed = config_set("MaxMemory 64mb loglevel verbose string-chunk-size 4").unwrap();
    assert_eq!(
        config_get(&changed, "maxmemory loglevel string-chunk-size"),
        "maxmemory=67108864;loglevel=verbose;string-chunk-size=4;"
    );
    let reset = changed.with_changes(&[(b"maxmemory", b"0")]).unwrap();
    assert_eq!(reset.maxmemory, Settings::default().maxmemory);
}

#[test]
fn config_set_refuses_in_the_words_of_redis() {
    let any_size = "argument must be between 0 and 9223372036854775807 inclusive";
    for (pairs, name, reason) in [
        ("dir /tmp", "dir", "can't set protected config"),
        ("maxmemory x Databases 1", "Databases", "can't set immutable config"),
        ("maxmemory 0 MAXMEMORY 0", "MAXMEMORY", "duplicate parameter"),
        ("loglevel debug MaxMemory 1.5gb", "maxmemory", "argument must be a memory value"),
        ("hash-max-ziplist-value 17179869184gb", "hash-max-ziplist-value", any_size),
        ("set-max-intset-entries -1", "set-max-intset-entries", any_size),
        (
            "appendfsync x",
            "appendfsync",
            "argument(s) must be one of the following: everysec, always, no",
        ),
    ] {
        assert_eq!(
            config_set(pairs).unwrap_err(),
            format!("ERR CONFIG SET failed (possibly related to argument '{name}') - {reason}")
        );
    }
    assert_eq!(
        config_set("maxmemory x a\r\nb 1").unwrap_err(),
        "ERR Unknown option or number of arguments for CONFIG SET - 'a  b'"
    );
}

#[test]
fn settings_that_only_redis_uses_never_misreport_the_server() {
    let text = "HZ 50\nslave-priority 7\nappendonly no\n\
                replicaof NO ONE\ncluster-enabled no\nrepl-backlog-size 1kb\n\
                loadmodule /usr/lib/redis/modules/rejson.so\nloadmodule redisbloom.so";
    let settings = start(text, &[]).unwrap();
    for (name, value) in [
        ("hz", "50"),
        ("replica-priority", "7"),
        ("repl-backlog-size", "1024"),
        ("appendonly", "yes"),
        ("replicaof", ""),
    ] {
        assert_eq!(config_get(&settings, name), format!("{name}={value};"));
    }
    for (line, cause) in [
        ("cluster-etcd http://al:pw@host:2379", "without a user or a path"),
        ("slaveof 127.0.0.1:6380", "a host, a space and a port"),
        ("loadmodule search.so", "no modules"),
        ("loadmodule /opt/redisbloom.so ERROR_RATE 0.1", "no modules"),
        ("replica-read-only no", "never takes writes"),
        ("tls-auth-clients-user CN", "never selects a user"),
        ("tls-auth-clients-user URI", "never selects a user"),
        ("lua-enable-insecure-api yes", "deprecated functions"),
        ("import-mode yes", "always expires"),
        ("rdma-port 6379", "no RDMA"),
    ] {
        let message = start(&format!("port 1\n{line}"), &[]).unwrap_err();
        assert!(message.starts_with("FILE:2: ") && message.contains(cause), "{message}");
    }
}

#[test]
fn no_message_repeats_a_password() {
    let files = [
        "masterauth hunter2 hunter2",
        "masterauth \"hunter2",
        "masterauth \"hunter2\\xff\"",
        "masterauth=hunter2",
        "masterauth\u{a0}hunter2",
        "masterauht hunter2",
        "primaryauth \"hunter2\\xff\"",
        "masterauht=hunter2 x",
        "tls-key-file-pass hunter2",
        "port 1 masterauth hunter2",
        "bind ::1 masterauth hunter2",
        "hunter2",
        ">hunter2 ~* +@all",
    ];
    let options: [&[&str]; 4] = [
        &["--masterauth=hunter2"],
        &["-a=hunter2"],
        &["hunter2"],
        &["--port", "--masterauth=hunter2"],
    ];
    let results = files.map(|text| start(text, &[])).into_iter();
    for result in results.chain(options.map(|options| start("", options))) {
        let message = result.unwrap_err();
        assert!(!message.contains("hunter2"), "{message}");
    }
}

/// A folder of files. `DIR` in their text stands for it.
struct Folder(tempfile::TempDir);

impl Folder {
    fn with(files: &[(&str, &str)]) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        for (name, text) in files {
            let text = text.replace("DIR", folder.0.path().to_str().unwrap());
            fs::write(folder.path(name), text).unwrap();
        }
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn read(&self, name: &str) -> String {
        let text = fs::read_to_string(self.path(name)).unwrap();
        text.replace(self.0.path().to_str().unwrap(), "DIR")
    }

    fn load(&self) -> Result<Settings, String> {
        let mut loader = file::Loader::default();
        loader.load_file(&self.path("main")).map_err(|error| format!("{error:#}"))?;
        Ok(loader.settings)
    }

    fn rewrite(&self, changes: &[(&str, &str)]) {
        let pairs: Vec<_> = changes.iter().map(|(a, b)| (a.as_bytes(), b.as_bytes())).collect();
        let settings = self.load().unwrap().with_changes(&pairs).unwrap();
        settings.rewrite(&self.path("main"), |_| Ok(UserEdits::default())).unwrap();
        assert_eq!(self.load().unwrap().matching(&[b"*"]), settings.matching(&[b"*"]));
    }
}

#[test]
fn includes_are_read_in_place_and_in_order() {
    let main = "port 1\ndir DIR\nINCLUDE *.conf\ninclude DIR/none/*\ninclude DIR/last\ntimeout 9";
    let folder = Folder::with(&[
        ("main", main),
        ("b.conf", "port 3\ntimeout 3"),
        ("a.conf", "\u{feff}port 2\r\ndatabases 2"),
        (".c.conf", "nonsense"),
        ("last", "maxclients 4"),
    ]);
    let Settings { port, databases, timeout, maxclients, .. } = folder.load().unwrap();
    assert_eq!((port, databases, timeout, maxclients), (3, 2, 9, 4));
}

#[test]
fn bad_includes_are_named() {
    let many = "include DIR/empty\n".repeat(1001);
    for (main, cause) in [
        ("include DIR/main", "main:1: includes are more than 16 deep"),
        ("\ninclude DIR/absent", "main:2: cannot read the configuration from"),
        ("include DIR/bad", "bad:2: unknown setting 'prot'"),
        (&many, "main:1001: more than 1000 includes"),
    ] {
        let folder = Folder::with(&[("main", main), ("bad", "\nprot 1"), ("empty", "")]);
        let message = folder.load().unwrap_err();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_rewrite_changes_only_what_differs() {
    let old = "\u{feff}hz 1\r\n# Why.\r\nMaxMemory 1GB\r\ntimeout 1\r\ninclude DIR/more\r\n\
               rename-command KEYS \"\"\r\nsave 60 1\r\nHZ 2\r\nslave-priority 1";
    let folder = Folder::with(&[("main", old), ("more", "timeout 2")]);
    folder.rewrite(&[("maxmemory", "1024mb")]);
    assert_eq!(folder.read("main"), old);

    folder.rewrite(&[("hz", "3"), ("timeout", "4"), ("replica-priority", "5")]);
    folder.rewrite(&[("loglevel", "debug"), ("timeout", "6")]);
    let new = "\u{feff}# Why.\r\nMaxMemory 1GB\r\ninclude DIR/more\r\n\
               rename-command KEYS \"\"\r\nsave 60 1\r\nhz 3\r\nreplica-priority 5\r\n\r\n\
               # Generated by CONFIG REWRITE\r\ntimeout 6\r\nloglevel debug\r\n";
    assert_eq!((folder.read("main"), folder.read("more")), (new.into(), "timeout 2".into()));
}

#[test]
fn a_rewrite_replaces_save_points_wherever_they_were_given() {
    for main in ["save 1 1\nsave 2 2\n", "include DIR/more\nsave 2 2\n"] {
        let folder = Folder::with(&[("main", main), ("more", "save 1 1")]);
        for points in ["3 3", "4 4 5 5", ""] {
            folder.rewrite(&[("save", points)]);
        }
        assert_eq!(folder.read("main").matches("save").count(), 1);
    }
}

#[test]
fn a_rewritten_value_stays_one_value() {
    let folder = Folder::with(&[("main", "")]);
    for value in ["x\nlogfile /tmp/x", "x\rdir /", "\"", "it's", "\\", "# a", "a b", "é\0", "=", ""]
    {
        folder.rewrite(&[("masterauth", value), ("tls-protocols", value)]);
    }
    folder.rewrite(&[("client-output-buffer-limit", "pubsub 1 2 3")]);
}

#[test]
fn a_rewrite_keeps_the_link_and_the_permissions() {
    let folder = Folder::with(&[("real", "timeout 1\n")]);
    symlink("real", folder.path("main")).unwrap();
    fs::set_permissions(folder.path("real"), fs::Permissions::from_mode(0o640)).unwrap();
    folder.rewrite(&[("timeout", "2")]);
    assert_eq!(folder.read("real"), "timeout 2\n");
    assert_eq!(fs::metadata(folder.path("real")).unwrap().permissions().mode() & 0o777, 0o640);
    assert_eq!(fs::read_dir(folder.0.path()).unwrap().count(), 2);
}

#[test]
fn a_rewrite_leaves_a_broken_file_alone() {
    let folder = Folder::with(&[("main", "prot 1\n")]);
    let settings = Settings { timeout: 5, ..Settings::default() };
    let message = settings
        .rewrite(&folder.path("main"), |_| Ok(UserEdits::default()))
        .unwrap_err()
        .to_string();
    assert!(message.contains("main:1: unknown setting 'prot'"), "{message}");
    assert_eq!(folder.read("main"), "prot 1\n");
}

#[test]
fn a_mangled_file_is_read_or_refused_with_its_line() {
    let mut rng = fastrand::Rng::with_seed(1);
    let lines: Vec<_> =
        SAMPLE.lines().filter(|it| !it.is_empty() && !it.starts_with('#')).collect();
    for _ in 0..1000 {
        let mut line = rng.choice(&lines).unwrap().to_string();
        for _ in 0..rng.usize(1..4) {
            let pieces =
                ["\"", "'", "\\", "\\x", " ", "\t", "\r", "\0", "-", "9999999999999999999"];
            line.insert_str(rng.usize(..=line.len()), rng.choice(pieces).unwrap());
        }
        if let Err(error) = start(&format!("# A comment.\n{line}\n"), &[]) {
            assert!(error.contains("FILE"), "{line:?}: {error}");
        }
    }
}
