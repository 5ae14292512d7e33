//! The forms in which a reply lists members and their scores.

use thermocline_storage::types::ScoredMembers;

use crate::commands::prelude::*;

/// How a list of members is replied.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Listing {
    Names,
    /// One flat array, in which each name is followed by its score.
    Flat,
    /// Flat in RESP2, nested in RESP3.
    Paired,
    Nested,
}

impl Listing {
    pub fn with_scores_if(is_wanted: bool) -> Self {
        if is_wanted { Self::Paired } else { Self::Names }
    }

    pub fn aggregate(self) -> Aggregate {
        if self == Self::Paired { Aggregate::Pairs } else { Aggregate::Array }
    }

    pub fn begin(self, out: &mut Output, members: u64) {
        out.aggregate(self.aggregate(), if self == Self::Flat { 2 * members } else { members });
    }

    #[inline]
    pub fn member(self, out: &mut Output, name: &[u8], score: f64) {
        match self {
            Self::Names => return out.bulk(name),
            Self::Flat => {}
            Self::Paired => out.pair(),
            Self::Nested => out.array(2),
        }
        out.bulk(name);
        out.double(score);
    }

    pub fn members(
        self,
        view: &mut View<'_>,
        out: &mut Output,
        mut members: ScoredMembers<'_>,
    ) -> Outcome {
        while let Some((name, score)) = members.next(view)? {
            self.member(out, name, score);
            out.check()?;
        }
        Ok(())
    }
}
