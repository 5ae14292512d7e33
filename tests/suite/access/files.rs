//! Users in an ACL file, and in the configuration file.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use anyhow::Result;
use tempfile::TempDir;
use thermocline_tests::peers::skip_without;
use thermocline_tests::server::Settings;
use thermocline_tests::{Program, Server};

use super::{NO_AUTH, logged_in};
use crate::support::expect;

const USERS: &str = "user al on >p\"w ~a:* +@read (%W~b +set)\nuser bo off &c -@all +publish\n";

struct AclFile(TempDir);

impl AclFile {
    fn with(text: &str) -> Result<Self> {
        let file = Self(TempDir::new()?);
        fs::write(file.path(), text)?;
        Ok(file)
    }

    fn path(&self) -> PathBuf {
        self.0.path().join("users.acl")
    }

    fn serve(&self, program: Program, settings: Settings) -> Result<Server> {
        Server::start(
            program,
            &[&[("aclfile", &*self.path().to_string_lossy())], settings].concat(),
        )
    }
}

#[test]
fn a_file_means_the_same_however_it_was_saved() -> Result<()> {
    let file = AclFile::with(USERS)?;
    let server = file.serve(Program::Thermocline, &[])?;
    let mut root = server.client()?;
    let clean = root.run("ACL LIST")?.to_string();
    for text in [
        format!("\u{feff}{}", USERS.replace('\n', "\r\n")),
        format!("# Who may connect\n\n  # user cy on\n{}", USERS.trim_end()).replace('\n', "\r"),
        USERS.replace(' ', " \t").replace("user", "  USER").replace("+@read", "+@READ"),
    ] {
        root.run_ok("ACL SETUSER al reset")?;
        fs::write(file.path(), &text)?;
        root.run_ok("ACL LOAD")?;
        assert_eq!(root.run("ACL LIST")?.to_string(), clean, "{text:?}");
    }
    logged_in(&server, "al 'p\"w'").map(drop)
}

#[test]
fn a_bad_file_changes_nothing_and_shows_no_password() -> Result<()> {
    let file = AclFile::with(USERS)?;
    let mut server = file.serve(Program::Thermocline, &[])?;
    let mut root = server.client()?;
    for (line, message) in [
        (">sesame", "users.acl:2: the line should start with user keyword"),
        ("user cy >open sesame", "users.acl:2: rule 2: Syntax error"),
        ("user cy >sesame -flushal", "users.acl:2: Error in applying operation '-flushal'"),
        ("user cy >sesame allkey", "'allkey': Syntax error, in place of 'allkeys'"),
        ("user cy >sesame %X~a", "'%X~a': Syntax error"),
        ("user cy >sesame ~* ~a", "'~a': Adding a pattern after the * pattern"),
        ("user cy >sesame db=0,1", "'db=0,1': A user cannot be limited to some databases"),
        ("user cy (resetdbs +get) >sesame", "'(resetdbs +get)': A user cannot be limited"),
        ("user cy on # sesame", "a comment needs a line of its own"),
        ("user cy (+get >sesame", "Unmatched parenthesis"),
        ("user cy +@all ~a\u{a0}-flushall", "no-break space"),
        ("user\u{a0}cy", "no-break space"),
        ("\u{1b}[32muser cy", "the byte 0x1b"),
        ("user di >sesame", "Duplicate user 'di'"),
        ("u\0s\0e\0r\0", "not UTF-16"),
    ] {
        fs::write(file.path(), format!("user di on\n{line}\n"))?;
        let reply = root.run("ACL LOAD")?.to_string();
        assert!(reply.contains(message) && !reply.contains("sesame"), "{reply}");
        expect(&mut root, "ACL USERS", r#"["al", "bo", "default"]"#)?;
    }
    server.stop()?;
    assert!(server.start_again().is_err() && server.log()?.contains("not UTF-16"));
    Ok(())
}

#[test]
fn loading_keeps_the_clients_of_users_that_remain() -> Result<()> {
    let file = AclFile::with("user al on nopass +ping\nuser bo on nopass +ping")?;
    let server = file.serve(Program::Thermocline, &[("requirepass", "sesame")])?;
    let (mut al, mut bo) = (logged_in(&server, "al x")?, logged_in(&server, "bo x")?);
    fs::write(file.path(), "user al on nopass +echo")?;
    logged_in(&server, "sesame")?.run_ok("ACL LOAD")?;
    expect(&mut al, "ECHO hi", "\"hi\"")?;
    assert!(bo.is_closed()?);
    // A file that is silent about the default user does not take its password away.
    expect(&mut server.client()?, "PING", NO_AUTH)
}

#[test]
fn a_file_that_leaves_the_server_open_is_warned_of() -> Result<()> {
    for (text, password, warning) in [
        ("", "", "neither gives the user 'default' a password"),
        ("user default on nopass +@all", "sesame", "requirepass has no effect"),
    ] {
        let server =
            AclFile::with(text)?.serve(Program::Thermocline, &[("requirepass", password)])?;
        assert!(server.log()?.contains(warning), "{}", server.log_tail());
    }
    Ok(())
}

#[test]
fn a_saved_file_is_private_and_loads_here_and_in_redis() -> Result<()> {
    let file = AclFile::with(USERS)?;
    fs::set_permissions(file.path(), Permissions::from_mode(0o644))?;
    let mut server = file.serve(Program::Thermocline, &[])?;
    let mut root = server.client()?;
    root.run_ok(r#"ACL SETUSER "c\xff#" on ">open sesame" %R~* ~x %W~* "&'" +select|0 (~a\b) ()"#)?;
    for unsavable in ["'(~a) +get)'", "'+select|a b'", r#""(\"~'\")""#] {
        assert!(root.run(&format!("ACL SETUSER al {unsavable}"))?.is_error(), "{unsavable}");
    }
    root.run_ok("ACL SAVE")?;
    let mode = || anyhow::Ok(fs::metadata(file.path())?.permissions().mode() & 0o777);
    assert_eq!(mode()?, 0o640);
    fs::remove_file(file.path())?;
    root.run_ok("ACL SAVE")?;
    assert_eq!((mode()?, fs::read_dir(file.0.path())?.count()), (0o600, 1));
    assert!(!String::from_utf8_lossy(&fs::read(file.path())?).contains("sesame"));

    let users = root.run("ACL LIST")?.to_string();
    server.restart()?;
    expect(&mut server.client()?, "ACL LIST", &users)?;
    if !skip_without(Program::Redis)? {
        expect(&mut file.serve(Program::Redis, &[])?.client()?, "ACL LIST", &users)?;
    }
    Ok(())
}
