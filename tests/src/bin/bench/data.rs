//! Keys and values, each a function of its id, so that any of them can be checked later.

use anyhow::Result;

use crate::load::{Argument, Request};
use crate::random::Shuffle;
use crate::subject::Subject;

/// A prefix and an id. Ids are scrambled, as session ids and UUIDs are, so that neighbours in
/// popularity or age are not neighbours on disk.
pub struct Name(pub &'static str, pub u64);

impl Argument for Name {
    fn write(&self, out: &mut Vec<u8>) {
        (self.0, Shuffle::new(1 << 32).at(self.1)).write(out);
    }
}

pub fn user(id: u64) -> Name {
    Name("user:", id)
}

pub fn player(id: u64) -> Name {
    Name("player:", id)
}

pub fn counter(id: u64) -> Name {
    Name("hits", id)
}

/// So many bytes of profiles, one after the other.
pub struct Text(pub u64, pub usize);

impl Argument for Text {
    fn write(&self, out: &mut Vec<u8>) {
        let end = out.len() + self.1;
        let mut ids = fastrand::Rng::with_seed(self.0);
        while out.len() < end {
            Profile(ids.u64(..1 << 24)).write(out);
        }
        out.truncate(end);
    }
}

/// A job for a queue: about 50 bytes of JSON.
pub struct Job(pub u64);

impl Argument for Job {
    fn write(&self, out: &mut Vec<u8>) {
        let kind = ["email", "resize", "invoice", "webhook"][self.0 as usize % 4];
        (r#"{"job":"#, self.0).write(out);
        (r#","kind":""#, kind).write(out);
        (Name(r#"","user":"#, self.0), "}").write(out);
    }
}

/// A user's profile: JSON with fixed field names, words from short lists, and random digits.
///
/// The target for disk bytes depends on how well it compresses: keep it no easier than real data.
pub struct Profile(pub u64);

impl Profile {
    pub const BYTES: usize = 250;
}

#[rustfmt::skip]
const SYLLABLES: [&str; 32] = [
    "al", "an", "bar", "be", "ca", "chen", "da", "del", "el", "fi", "gar", "ha", "is", "jo", "ka",
    "kim", "la", "li", "ma", "mi", "na", "ni", "ol", "pe", "ra", "ro", "sa", "son", "ta", "to", "vi",
    "yu",
];
#[rustfmt::skip]
const CITIES: [&str; 16] = [
    "Amsterdam", "Austin", "Bangalore", "Berlin", "Cairo", "Jakarta", "Lagos", "Lima", "London",
    "Madrid", "Nairobi", "Osaka", "Seoul", "Sydney", "Toronto", "Warsaw",
];
#[rustfmt::skip]
const WORDS: [&str; 32] = [
    "and", "at", "baking", "books", "building", "chess", "coffee", "cycling", "design", "dogs",
    "engineer", "fan", "films", "football", "garden", "hiking", "home", "in", "jazz", "learning",
    "loves", "maps", "music", "of", "parent", "photos", "running", "student", "teacher", "the",
    "travel", "writer",
];
const TOKEN_DIGITS: &[u8; 64] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_";
const DOMAINS: [&str; 4] = ["example.com", "example.org", "mail.example", "post.example"];
const PLANS: [&str; 4] = ["free", "free", "pro", "team"];

impl Argument for Profile {
    fn write(&self, out: &mut Vec<u8>) {
        let end = out.len() + Self::BYTES - 2;
        let mut random = fastrand::Rng::with_seed(self.0);
        let mut dice = random.u128(..);
        let mut pick = |list: &[&'static str]| {
            dice = dice.rotate_right(5);
            list[dice as usize % list.len()]
        };
        let first = (pick(&SYLLABLES), pick(&SYLLABLES));
        let last = (pick(&SYLLABLES), (pick(&SYLLABLES), pick(&SYLLABLES)));
        (r#"{"id":"#, self.0).write(out);
        ((r#","name":""#, first), (" ", last)).write(out);
        ((r#"","email":""#, first), (".", last)).write(out);
        (random.u64(..100), ("@", pick(&DOMAINS))).write(out);
        (r#"","phone":"+"#, random.u64(10_000_000_000..100_000_000_000)).write(out);
        (r#"","city":""#, pick(&CITIES)).write(out);
        (r#"","plan":""#, pick(&PLANS)).write(out);
        (r#"","created":"#, random.u64(1_500_000_000..1_800_000_000)).write(out);
        (r#","seen":"#, random.u64(1_800_000_000..1_830_000_000)).write(out);
        (r#","logins":"#, random.u64(..2000)).write(out);
        r#","token":""#.write(out);
        let token = random.u128(..);
        out.extend((0..21).map(|at| TOKEN_DIGITS[(token >> (6 * at)) as usize % 64]));
        r#"","bio":""#.write(out);
        while out.len() < end {
            (pick(&WORDS), " ").write(out);
        }
        out.truncate(end);
        r#""}"#.write(out);
    }
}

/// The bytes of the keys and values of `count` profiles.
pub fn raw_profile_bytes(count: u64) -> f64 {
    (0..count).map(|id| user(id).to_vec().len() + Profile::BYTES).sum::<usize>() as f64
}

pub fn set_profile(request: &mut Request, id: u64) {
    request.arg(user(id)).arg(Profile(id));
}

pub fn fill_profiles(subject: &mut Subject, count: u64) -> Result<()> {
    subject.fill(&["MSET"], count, set_profile)
}

pub fn fill_counters(subject: &mut Subject, count: u64) -> Result<()> {
    subject
        .fill(&["MSET"], count, |request, id| _ = request.arg(counter(id)).arg(id * 7919 % 100_000))
}

/// The score of the player whose rank is `rank`, lowest first.
pub fn score(rank: u64) -> u64 {
    rank * 100 + Shuffle::new(100).at(rank)
}

pub fn score_player(request: &mut Request, rank: u64) {
    request.arg(score(rank)).arg(player(rank));
}

/// Adds `count` players in random order. A player's id is its rank.
pub fn fill_board(subject: &mut Subject, key: &str, count: u64) -> Result<()> {
    let order = Shuffle::new(count);
    subject.fill(&["ZADD", key], count, |request, at| score_player(request, order.at(at)))
}

pub fn fill_queue(subject: &mut Subject, key: &str, count: u64) -> Result<()> {
    subject.fill(&["RPUSH", key], count, |request, id| _ = request.arg(Job(id)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_profile_has_its_stated_size_and_all_its_fields() {
        for id in (0..1000).chain([u64::from(u32::MAX)]) {
            let text = String::from_utf8(Profile(id).to_vec()).unwrap();
            assert_eq!(text.len(), Profile::BYTES);
            assert!(text.contains(r#","bio":""#) && text.ends_with(r#""}"#), "{text}");
            assert_eq!(text.matches('"').count(), 36, "{text}");
        }
    }
}
