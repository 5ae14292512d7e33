//! `maxmemory-policy`: which keys are deleted when the data reaches `maxdisk`.

use thermocline_storage::{Eviction, Ranking};

const fn evicting(ranking: Ranking, needs_deadline: bool) -> Option<Eviction> {
    Some(Eviction { ranking, needs_deadline })
}

pub(super) const POLICIES: &[(&str, Option<Eviction>)] = &[
    ("volatile-lru", evicting(Ranking::LastUse, true)),
    ("volatile-lfu", evicting(Ranking::Frequency, true)),
    ("volatile-random", evicting(Ranking::Chance, true)),
    ("volatile-ttl", evicting(Ranking::Deadline, true)),
    ("volatile-lrm", evicting(Ranking::LastWrite, true)),
    ("allkeys-lru", evicting(Ranking::LastUse, false)),
    ("allkeys-lfu", evicting(Ranking::Frequency, false)),
    ("allkeys-random", evicting(Ranking::Chance, false)),
    ("allkeys-lrm", evicting(Ranking::LastWrite, false)),
    ("noeviction", None),
];

pub fn policy_name(policy: Option<Eviction>) -> &'static str {
    POLICIES.iter().find(|(_, known)| *known == policy).map_or("", |(name, _)| name)
}
