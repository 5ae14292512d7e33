//! Tests that need the command table, including rules for declarations that the compiler cannot
//! enforce.

use std::path::Path;

use thermocline_proto::request::OwnedRequest;

use super::GROUPS;
use crate::settings::Settings;
use crate::state::acl::{Acl, DEFAULT, User};
use crate::state::command::{self, Command, Flags, Run};
use crate::sys::endpoints::Endpoints;

/// Fails with the names of the commands that break `rule`.
#[track_caller]
fn assert_all(rule: impl Fn(&Command) -> bool) {
    command::declare(GROUPS);
    let broken: Vec<_> = command::all().iter().filter(|it| !rule(it)).map(|it| it.name).collect();
    assert!(broken.is_empty(), "{broken:?}");
}

#[test]
fn a_command_that_takes_a_password_declares_its_secrets() {
    assert_all(|it| it.is_secret.is_some() || !it.syntax.contains("password"));
}

#[test]
fn a_command_that_publishes_declares_its_channels() {
    assert_all(|it| it.channels.is_some() || !it.flags.contains(Flags::PUBLISHES));
}

#[test]
fn a_data_command_that_takes_a_timeout_declares_that_it_waits() {
    assert_all(|it| {
        let has_timeout = it.syntax.contains("timeout") || it.syntax.contains("BLOCK");
        !(it.is_data() && has_timeout) || it.flags.intersects(Flags::BLOCKING | Flags::CONNECTS_OUT)
    });
}

#[test]
fn a_command_that_stores_a_result_counts_the_lookups_of_its_sources() {
    assert_all(|it| {
        let is_storing = it.event.ends_with("store") && it.event != "restore";
        !is_storing || it.flags.contains(Flags::COUNTS_LOOKUPS)
    });
}

#[test]
fn no_write_is_served_without_current_data() {
    assert_all(|it| {
        !it.is_write() || !it.flags.intersects(Flags::WHILE_STALE | Flags::WHILE_LOADING)
    });
}

#[test]
fn only_a_command_that_needs_no_lock_overrides_a_busy_script() {
    assert_all(|it| it.overrides_busy_script.is_none() || matches!(it.run, Run::Unlocked(_)));
}

#[test]
fn no_primary_only_command_is_hidden_by_one_for_clients() {
    let primary_only = || GROUPS.iter().flat_map(|group| group.primary_only);
    assert_all(|it| primary_only().all(|other| other.name != it.container()));
}

#[test]
fn passwords_and_names_are_secret() {
    command::declare(GROUPS);
    for (line, secrets) in [
        ("auth pw", "pw"),
        ("AUTH al pw", "al pw"),
        ("hello 3 setname me Auth al pw", "al pw"),
        ("hello 3 auth al pw setname me", "al pw"),
        ("hello auth al pw", "al pw"),
        ("acl setuser al on >pw", "al on >pw"),
        ("acl dryrun al auth al pw", "al auth al pw"),
        ("config set timeout 1 RequirePass pw", "pw"),
        ("config set requirepas pw", "pw"),
        ("config set requirepass two words", "two words"),
        ("hello 3 al pw", "al pw"),
        ("hello 3 auth al two words", "al two words"),
        ("command getkeys auth al pw", "al pw"),
        ("command getkeys get auth", ""),
        ("config get requirepass timeout", ""),
        ("set auth pw", ""),
        ("migrate h 1 k 0 5 copy Auth keys replace", "keys"),
        ("migrate h 1  0 5 auth2 al pw keys auth k", "al pw"),
        ("migrate h 1 k 0 5 auht pw", "auht pw"),
    ] {
        let owned: OwnedRequest = line.split(' ').collect();
        let request = owned.as_request();
        let command = command::resolve(request).unwrap();
        let words = command.redacted(request).zip(line.split(' '));
        let found = words.filter(|(shown, _)| *shown == b"(redacted)");
        assert_eq!(found.map(|(_, word)| word).collect::<Vec<_>>().join(" "), secrets);
    }
}

#[test]
fn protected_mode_turns_away_only_remote_clients_of_a_server_without_a_password() {
    command::declare(GROUPS);
    let from = |peer: &str| {
        let peer = peer.parse().unwrap();
        Endpoints::Tcp { peer, local: peer, is_tls: false, descriptor: 0 }
    };
    let admits = |endpoints: &Endpoints, password: &str, protected_mode: bool| {
        let mut settings = Settings::default();
        settings.protected_mode &= protected_mode;
        let acl = Acl::new([(DEFAULT.to_vec(), User::unrestricted(password))].into());
        acl.admits(endpoints, &settings)
    };
    for local in [
        from("127.0.0.1:1"),
        from("[::1]:1"),
        Endpoints::Unix { path: Path::new("s").into(), descriptor: 0 },
    ] {
        assert!(admits(&local, "", true), "{local:?}");
    }
    for remote in [from("192.0.2.1:1"), from("[2001:db8::1]:1")] {
        assert!(!admits(&remote, "", true), "{remote:?}");
        assert!(admits(&remote, "secret", true) && admits(&remote, "", false), "{remote:?}");
    }
}
