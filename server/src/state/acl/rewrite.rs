//! The users' part of `CONFIG REWRITE`.

use anyhow::Result;

use super::file::{configured_users, words_of};
use super::{User, Users};
use crate::settings::{Settings, UserEdit, UserEdits};

/// Compares the `user` lines in a file's settings with the running `users`.
pub fn user_edits(saved: &Settings, users: &Users) -> Result<UserEdits> {
    let saved_users = configured_users(saved)?;
    let is_saved =
        |name: &[u8]| saved_users.get(name).map(User::rules) == users.get(name).map(User::rules);
    let words = |name: &[u8], user: &User| [vec![name.to_vec()], user.rules()].concat();

    let mut edits = UserEdits::default();
    let mut unplaced = users.clone();
    for statement in saved.statements("user") {
        let name = words_of(statement).first().copied().unwrap_or_default();
        edits.existing.push(match unplaced.remove(name) {
            _ if is_saved(name) => UserEdit::Keep,
            Some(user) => UserEdit::Replace(words(name, &user)),
            None => UserEdit::Remove,
        });
    }
    for (name, user) in &unplaced {
        if !is_saved(name) {
            edits.added.push(words(name, user));
        }
    }
    Ok(edits)
}
