//! Hides passwords from logs, monitors and error messages.

use thermocline_proto::request::Request;

use super::{Command, Flags, all};

/// Whether a request that begins with `name` may hold a password, even if `rename-command` has taken
/// that name away.
pub(super) fn may_hold_secrets(name: &[u8]) -> bool {
    let mut with_secrets = all().iter().filter(|command| command.is_secret.is_some());
    with_secrets.any(|command| name.eq_ignore_ascii_case(command.container().as_bytes()))
}

/// A command's name as it was sent, unless that is from `rename-command` and so a secret.
pub fn public_name<'a>(declared: &'a str, sent: &'a [u8]) -> &'a [u8] {
    if sent.eq_ignore_ascii_case(declared.as_bytes()) { sent } else { declared.as_bytes() }
}

impl Command {
    /// The request's words, as others may see them.
    pub fn redacted<'r>(&self, request: Request<'r>) -> impl Iterator<Item = &'r [u8]> {
        request.iter().enumerate().map(move |(index, word)| match index {
            0 => public_name(self.container(), word),
            _ if self.hides(request, index) => b"(redacted)",
            _ => word,
        })
    }

    fn hides(&self, request: Request<'_>, index: usize) -> bool {
        if self.flags.contains(Flags::QUOTES_REQUEST) {
            return index >= 3 && request.get(2).is_some_and(may_hold_secrets);
        }
        self.is_secret.is_some_and(|is_secret| is_secret(request, index))
    }
}
