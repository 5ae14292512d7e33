//! Starting from the configuration and ACL files that Valkey writes.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use anyhow::Result;
use tempfile::TempDir;
use thermocline_tests::peers::skip_without;
use thermocline_tests::process::wait_for;
use thermocline_tests::{Program, Server};

use crate::support::expect;

#[test]
fn every_setting_of_valkey_may_be_in_the_file() -> Result<()> {
    if skip_without(Program::Valkey)? {
        return Ok(());
    }
    let (valkey, folder) = (Server::start(Program::Valkey, &[])?, TempDir::new()?);
    let mut text = String::new();
    for (name, value) in valkey.client()?.run("CONFIG GET *")?.pairs()? {
        text += &format!("{} {:?}\n", name.text()?, value.text()?);
    }
    let file = folder.path().join("valkey.conf");
    fs::write(&file, text)?;
    let ours = Server::start_with_file(Program::Thermocline, Some(file), &[])?;
    expect(&mut ours.client()?, "CONFIG GET appendfsync", r#"["appendfsync", "everysec"]"#)
}

#[test]
fn a_rewritten_file_keeps_the_users_and_the_login_to_the_primary() -> Result<()> {
    if skip_without(Program::Valkey)? {
        return Ok(());
    }
    let primary = Server::start(Program::Thermocline, &[])?;
    let mut writer = primary.client()?;
    writer.run_ok("SET a:1 copied")?;
    writer.run_ok("ACL SETUSER follower on >sesame +@all ~*")?;
    writer.run_ok("CONFIG SET requirepass other")?;

    let folder = TempDir::new()?;
    let file = folder.path().join("valkey.conf");
    fs::write(&file, "")?;
    let mut valkey = Server::start_with_file(Program::Valkey, Some(file.clone()), &[])?;
    let mut client = valkey.client()?;
    client.run_ok("CONFIG SET masteruser follower masterauth sesame slowlog-max-len 7")?;
    client.run_ok("ACL SETUSER al on >pw ~a:* +get (~b +strlen)")?;
    client.run_ok(&format!("REPLICAOF 127.0.0.1 {}", primary.port()))?;
    client.run_ok("CONFIG REWRITE")?;
    valkey.kill()?;

    let ours = Server::start_with_file(Program::Thermocline, Some(file), &[])?;
    let mut client = ours.client()?;
    wait_for("the copy", || {
        Ok((client.info("replication", "master_link_status")? == "up").then_some(()))
    })?;
    expect(&mut client, "CONFIG GET slowlog-max-len", r#"["slowlog-max-len", "7"]"#)?;
    client.run_ok("AUTH al pw")?;
    expect(&mut client, "GET a:1", r#""copied""#)?;
    expect(&mut client, "STRLEN b", "0")?;
    expect(&mut client, "GET b", "-NOPERM No permissions to access a key")
}

#[test]
fn a_saved_acl_file_may_name_every_command_of_valkey() -> Result<()> {
    if skip_without(Program::Valkey)? {
        return Ok(());
    }
    let folder = TempDir::new()?;
    let path = folder.path().join("users.acl");
    fs::write(&path, "")?;
    let settings = [("aclfile", &*path.to_string_lossy())];
    let valkey = Server::start(Program::Valkey, &settings)?;
    let mut client = valkey.client()?;
    client.run_ok("ACL SETUSER al on >pw ~* +@all")?;
    for (list, sign) in [("ACL CAT", "-@"), ("COMMAND LIST", "-")] {
        for name in client.run(list)?.items()? {
            client.run_ok(&format!("ACL SETUSER al {sign}{}", name.text()?))?;
        }
    }
    client.run_ok("ACL SETUSER al +get")?;
    client.run_ok("ACL SAVE")?;

    let ours = Server::start(Program::Thermocline, &settings)?;
    let mut client = ours.client()?;
    client.run_ok("AUTH al pw")?;
    expect(&mut client, "GET a", "nil")?;
    expect(&mut client, "DEL a", "-NOPERM User al has no permissions to run the 'del' command")
}

#[test]
fn unixsocketgroup_owns_the_socket() -> Result<()> {
    let id =
        |option| anyhow::Ok(String::from_utf8(Command::new("id").arg(option).output()?.stdout)?);
    // Root may give a file to any group, and other users only to one of their own.
    let groups = if id("-u")?.trim() == "0" { "daemon".to_owned() } else { id("-Gn")? };
    let group = groups.split_whitespace().last().unwrap_or_default();
    let with = |group| {
        Server::start(Program::Thermocline, &[("unixsocket", "socket"), ("unixsocketgroup", group)])
    };
    let server = with(group)?;
    let owner = server.dir().join("socket").metadata()?.gid().to_string();
    let entry = Command::new("getent").args(["group", &owner]).output()?.stdout;
    assert_eq!(String::from_utf8(entry)?.split(':').next(), Some(group));

    let refusal = with("no-such-group").err().map(|error| format!("{error:#}")).unwrap_or_default();
    assert!(refusal.contains(r#""no-such-group" does not exist"#), "{refusal}");
    Ok(())
}
