use std::ffi::OsString;

use tracing::level_filters::LevelFilter;

use super::*;

const SAMPLE: &str = include_str!("../../../config/thermocline.conf");

fn invoke(args: &[&str]) -> Result<Invocation, String> {
    from_command_line(args.iter().map(OsString::from)).map_err(|error| error.to_string())
}

/// Starts with a file that holds `text`. Errors call that file FILE.
fn start(text: &str, options: &[&str]) -> Result<Settings, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    let path = file.path().to_str().unwrap();
    match invoke(&[&[path], options].concat()).map_err(|error| error.replace(path, "FILE"))? {
        Invocation::Serve(settings) => Ok(settings),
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
    let directives = startup::read_file("sample", Ok(SAMPLE.as_bytes())).unwrap();
    for name in table::SETTINGS.iter().map(|setting| setting.names[0]) {
        assert!(directives.iter().any(|directive| directive.name == name.as_bytes()), "{name}");
    }
}

#[test]
fn every_printed_value_reads_back() {
    let settings = Settings { dir: "/data".into(), ..Settings::default() };
    let lines = settings.matching(&[b"*"]).into_iter();
    let text: String = lines.map(|(name, value)| format!("{name} {value:?}\n")).collect();
    assert_eq!(start(&text, &[]), Ok(settings));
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
fn bind_takes_a_list_in_one_argument_or_several() {
    let several = start("", &["--bind", "*", "-::*", "localhost", "-10.0.0.1"]).unwrap();
    assert_eq!(start("", &["--bind", "* -::* localhost -10.0.0.1"]).as_ref(), Ok(&several));
    assert_eq!(several.bind[1], BindAddress { ip: "::".parse().unwrap(), optional: true });
    assert_eq!(config_get(&several, "bind"), "bind=* -::* 127.0.0.1 -10.0.0.1;");
}

#[test]
fn help_and_version_need_no_valid_settings() {
    assert_eq!(invoke(&[]), Ok(Invocation::Serve(Settings::default())));
    assert_eq!(invoke(&["missing.conf", "--help"]), Ok(Invocation::Help));
    assert_eq!(invoke(&["-v"]), Ok(Invocation::Version));
}

#[test]
fn a_bad_file_is_named_with_the_line() {
    for (text, message) in [
        ("# a\r\n\r\nprot 1", "FILE:3: unknown setting 'prot'"),
        ("port=1", "FILE:1: unknown setting 'port=1' (a space separates name and value)"),
        ("port\u{a0}1", r"FILE:1: unknown setting 'port\u{a0}1'"),
        ("port", "FILE:1: port needs a value"),
        ("dir \"a", "FILE:1: unbalanced quotes"),
        ("maxmemory 1 gb", "FILE:1: bad maxmemory '1 gb': expected one value, found 2"),
        ("maxmemory gb", "FILE:1: bad maxmemory 'gb': argument must be a memory value"),
        ("port 1 # x", "FILE:1: bad port '1 # x': a comment needs a line of its own"),
        ("bind 1.2.3", "FILE:1: bad bind '1.2.3': \"1.2.3\" is not an IP address"),
        ("bind ''", "FILE:1: bad bind '': argument must name at least one address"),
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
        (&["--appendonly", "no"], "command line: bad appendonly 'no': argument must be 'yes'"),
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
    assert_eq!(config_get(&settings, "PORT p?rt nope"), "port=6379;");
    assert_eq!(config_get(&settings, "save append*"), "appendfsync=always;save=;appendonly=yes;");
    assert_eq!(
        config_get(&settings, "list-*"),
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
