//! Users in files: the ACL file, or `user` lines in the configuration file.
//!
//! Any word of a bad line could be a password. So an error message gives the word's position, and
//! quotes it only if it looks like a rule: a command's name, a pattern, or a keyword with at most
//! one typing error.

use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};

use super::user::{BadRule, KEYWORDS, Mistake, check_name, has_no_break_space, is_blank};
use super::{Acl, DEFAULT, User, Users};
use crate::settings::{Directive, Settings, spelling, text_file};

const MISTAKES_SHOWN_MAX: usize = 10;

const NO_BREAK_SPACE: &str = "the line has a no-break space (U+00A0) in place of a plain one";

/// Other accounts of the machine must not read the ACL file, which holds password hashes.
const PERMISSIONS_MAX: u32 = 0o660;

/// The users that the settings define, the default one among them.
pub fn configured_users(settings: &Settings) -> Result<Users> {
    let mut users = Users::new();
    let path = settings.locate(&settings.aclfile);
    for line in settings.statements("user") {
        let origin = &line.origin;
        ensure!(path.is_none(), "{origin}: users belong either in aclfile or here, not in both");
        add(&mut users, &words_of(line), settings)
            .map_err(|reason| anyhow!("{origin}: {reason}"))?;
    }
    if let Some(path) = path {
        users = load(&path, settings)?;
    }
    users.entry(DEFAULT.to_vec()).or_insert_with(|| User::unrestricted(&settings.requirepass));
    Ok(users)
}

/// The name and rules of a `user` directive. They may share one value, as in `--user "al on"`.
pub fn words_of(directive: &Directive) -> Vec<&[u8]> {
    match directive.values.as_slice() {
        [only] => split(only),
        words => words.iter().map(Vec::as_slice).collect(),
    }
}

/// Warns if the default user needs no password although the settings suggest that it does.
///
/// As in Redis, a definition of the default user overrides `requirepass`, and a file without one,
/// even an empty file, leaves that user all its permissions.
pub fn warn_if_open(acl: &Acl, settings: &Settings) {
    if !acl.default_user().is_open() {
        return;
    }
    if !settings.requirepass.is_empty() {
        tracing::warn!(
            "requirepass has no effect, since the user 'default' is defined with nopass"
        );
    } else if settings.locate(&settings.aclfile).is_some() {
        tracing::warn!("the ACL file neither gives the user 'default' a password nor turns it off");
    }
}

/// Splits a line of the ACL file, which has no quoting: a quote may be part of a password.
fn split(line: &[u8]) -> Vec<&[u8]> {
    line.split(|byte| is_blank(*byte)).filter(|word| !word.is_empty()).collect()
}

fn load(path: &Path, settings: &Settings) -> Result<Users> {
    let (name, text) = text_file::read_path(path)?;
    let mut users = Users::new();
    let mut mistakes = Vec::new();
    for (number, range) in (1_u32..).zip(text_file::lines(&text)) {
        let added = match split(&text[range]).as_slice() {
            [] | [[b'#', ..], ..] => continue,
            [keyword, words @ ..] if keyword.eq_ignore_ascii_case(b"user") => {
                add(&mut users, words, settings)
            }
            [first, ..] if has_no_break_space(first) => Err(NO_BREAK_SPACE.into()),
            [[first, ..], ..] if !first.is_ascii_graphic() => {
                Err(format!("the line starts with the byte {first:#04x}, not with user"))
            }
            _ => Err("the line should start with user keyword followed by the username".into()),
        };
        mistakes.extend(added.err().map(|reason| format!("{name}:{number}: {reason}.")));
        if mistakes.len() == MISTAKES_SHOWN_MAX {
            break;
        }
    }
    if !mistakes.is_empty() {
        bail!(mistakes.join(" "));
    }
    Ok(users)
}

fn add(users: &mut Users, words: &[&[u8]], settings: &Settings) -> Result<(), String> {
    let [name, rules @ ..] = words else { return Err("user needs a name".into()) };
    if words.iter().any(|word| has_no_break_space(word)) {
        return Err(NO_BREAK_SPACE.into());
    }
    check_name(name)?;
    if users.contains_key(*name) {
        return Err(format!("Duplicate user '{}' found", text_file::printable(name)));
    }
    let has_all_channels = settings.acl_pubsub_default_is_all;
    let user = User::new(has_all_channels).with_rules(rules, has_all_channels);
    users.insert(name.to_vec(), user.map_err(|bad| describe(&bad, rules[bad.index]))?);
    Ok(())
}

/// Explains a bad rule without showing a password. `word` is the rule's first word.
fn describe(BadRule { index, shown, mistake }: &BadRule, word: &[u8]) -> String {
    let number = index + 1;
    let named = format!("Error in applying operation '{}': {mistake}", text_file::printable(shown));
    let is_spelled = word.iter().all(|byte| byte.is_ascii_alphabetic() || b"-_".contains(byte));
    let meant = spelling::nearest(word, KEYWORDS, 1).filter(|_| is_spelled);
    match (mistake, meant) {
        (Mistake::Syntax, Some(meant)) => format!("{named}, in place of '{meant}'"),
        (Mistake::Syntax, None) if word.starts_with(b"%") && word.contains(&b'~') => named,
        (Mistake::Syntax, None) => {
            format!("rule {number}: {mistake} (it is not shown, since it may be a password)")
        }
        (Mistake::BadHash, _) if word.starts_with(b"#") && word.len() < 32 => {
            format!("rule {number} is no password hash, and a comment needs a line of its own")
        }
        (
            Mistake::UnknownName
            | Mistake::ArgumentOfSubcommand
            | Mistake::AfterAllKeys
            | Mistake::AfterAllChannels
            | Mistake::SomeDatabases,
            _,
        ) => named,
        _ => format!("rule {number}: {mistake}"),
    }
}

pub fn save(acl: &Acl, path: &Path) -> Result<()> {
    let mut text = Vec::new();
    for account in acl.accounts() {
        text.extend(account.user().line(&account.name));
        text.push(b'\n');
    }
    text_file::replace(path, &text, PERMISSIONS_MAX)
}
