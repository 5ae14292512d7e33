//! Which arguments must not be shown to others.

use thermocline_proto::request::Request;

use crate::settings;
use crate::state::command::{Command, Keyword};

/// Whether a request that begins with `name` may hold a password, even if no command is called that
/// here.
pub fn may_hold_secrets(name: &[u8]) -> bool {
    matches!(&*Keyword::of(name), b"AUTH" | b"HELLO" | b"ACL" | b"CONFIG" | b"MIGRATE")
}

/// A command's name as it was sent, unless that is from `rename-command` and so a secret.
pub fn public_name<'a>(declared: &'a str, sent: &'a [u8]) -> &'a [u8] {
    if sent.eq_ignore_ascii_case(declared.as_bytes()) { sent } else { declared.as_bytes() }
}

/// Whether the argument at `index` is a password or a user's name, or could be one in a request that
/// is mistyped. The command's name is at 0.
pub fn is_secret(command: &Command, request: Request<'_>, index: usize) -> bool {
    let is =
        |at: usize, word: &[u8]| request.get(at).is_some_and(|it| it.eq_ignore_ascii_case(word));
    match command.name {
        "auth" => index >= 1,
        "hello" if index >= 2 => {
            let is_harmless =
                is(index, b"AUTH") || is(index, b"SETNAME") || is(index - 1, b"SETNAME");
            is(index - 2, b"AUTH") || is(index - 1, b"AUTH") || !is_harmless
        }
        "command|getkeys" | "command|getkeysandflags" => {
            index >= 3 && request.get(2).is_some_and(may_hold_secrets)
        }
        "migrate" => crate::commands::is_migration_secret(request, index),
        "acl|setuser" | "acl|deluser" | "acl|getuser" | "acl|dryrun" => index >= 2,
        "config|set" if index >= 3 => {
            // Where a setting's name belongs, anything else is a value that is out of place.
            let name = request.get(index - index % 2).unwrap_or_default();
            !settings::is_known(name) || request.get(index - 1).is_some_and(settings::is_secret)
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use thermocline_proto::request::OwnedRequest;

    use super::*;

    #[test]
    fn passwords_and_names_are_secret() {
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
            let command = crate::state::command::resolve(request).unwrap();
            let words = line.split(' ').enumerate();
            let found = words.filter(|(index, _)| is_secret(command, request, *index));
            assert_eq!(found.map(|(_, word)| word).collect::<Vec<_>>().join(" "), secrets);
        }
    }
}
