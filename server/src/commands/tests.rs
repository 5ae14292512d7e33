//! Checks over the whole table, for the facts that the compiler cannot ask a declaration for.

use thermocline_proto::request::OwnedRequest;

use crate::state::command::{self};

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
        let command = command::resolve(request).unwrap();
        let words = command.redacted(request).zip(line.split(' '));
        let found = words.filter(|(shown, _)| *shown == b"(redacted)");
        assert_eq!(found.map(|(_, word)| word).collect::<Vec<_>>().join(" "), secrets);
    }
}
