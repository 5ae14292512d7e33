//! Which arguments must not be shown to others.

use thermocline_proto::request::Request;

use crate::command::Command;
use crate::settings;

/// Whether the argument at `index` is a password or a user's name, or could be one in a request that
/// is mistyped. The command's name is at 0.
pub fn is_secret(command: &Command, request: Request<'_>, index: usize) -> bool {
    let is_auth = |word: &[u8]| word.eq_ignore_ascii_case(b"AUTH");
    match command.name {
        "auth" => index >= 1,
        "hello" => request.slice(index.saturating_sub(2)..index).iter().any(is_auth),
        "acl|setuser" | "acl|deluser" | "acl|getuser" | "acl|dryrun" => index >= 2,
        "config|set" => index >= 3 && request.get(index - 1).is_some_and(settings::is_secret),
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
            ("config get requirepass timeout", ""),
            ("set auth pw", ""),
        ] {
            let owned: OwnedRequest = line.split(' ').collect();
            let request = owned.as_request();
            let command = crate::command::resolve(request).unwrap();
            let words = line.split(' ').enumerate();
            let found = words.filter(|(index, _)| is_secret(command, request, *index));
            assert_eq!(found.map(|(_, word)| word).collect::<Vec<_>>().join(" "), secrets);
        }
    }
}
