//! Key locks keep others from changing a long writer's keys while it runs off the execution lock.
//!
//! A long command's writes stay private until it commits, so others go on reading locked keys and
//! only wait to write them. Keys are *hidden* from readers too while a commit comes in steps.
//!
//! A command that locks or waits gets a [`Ticket`], which it keeps across its retries. When two long
//! commands want one key, only the older may wait with its locks; the younger gives up its own. That
//! rules out deadlock, and the oldest command never has to start again. A waiting command also
//! *claims* the key, which keeps younger long commands off it. So nobody starves.
//!
//! A *reservation* keeps a key for a blocked client that cannot be served at once. Only sessions of
//! that [`QueuePosition`] or an earlier one may use the key, so the earliest holder never waits for another.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::base::row::{RowHasher, RowKey};
use crate::engine::key_set::KeySet;
use crate::engine::pattern::Matcher;
use crate::engine::session::{Intent, Obstacle, QueuePosition, Session, Ticket};

/// A holder with this many patterns locks whole keyspaces instead, since every writer checks each.
const PATTERNS_MAX: usize = 16;

/// A claim lapses once this many reviews in a row find nothing in its command's way. That command
/// has failed, or its client has gone or is held back.
const IDLE_REVIEWS_MAX: u8 = 3;

/// What one long command has locked.
struct Holder {
    ticket: Ticket,
    keys: Arc<KeySet>,
    patterns: Vec<Matcher>,
    /// It changes whole databases, so it holds every key.
    has_all: bool,
    /// It serves a blocked client, for whose reservation the claimants may be waiting.
    ignores_claims: bool,
    hidden: Option<Hidden>,
    loan: Option<Loan>,
}

/// The sources that a command has lent, while it computes what to store in `target`. See
/// [`crate::Txn::lend_sources`].
struct Loan {
    sources: Arc<KeySet>,
    target: RowKey,
    is_overtaken: bool,
    is_spoiled: Arc<AtomicBool>,
}

impl Holder {
    #[inline]
    fn covers(&self, key: &RowKey) -> bool {
        self.has_all || self.keys.may_contain(key) || self.patterns.iter().any(|it| it.matches(key))
    }
}

/// The keys whose rows hold only part of a commit.
#[derive(Clone)]
pub(crate) enum Hidden {
    /// The key of a bulk removal.
    One(RowKey),
    /// The keys of a spilled transaction, which may also be creating or deleting them.
    Many(Ticket, Arc<KeySet>),
}

impl Hidden {
    pub fn covers(&self, key: &RowKey) -> bool {
        match self {
            Self::One(hidden) => hidden == key,
            Self::Many(_, keys) => keys.may_contain(key),
        }
    }

    /// What a scan of keys has to wait for, if anything.
    pub fn obstacle_to_scans(&self) -> Option<Obstacle> {
        match self {
            Self::One(_) => None,
            Self::Many(ticket, _) => Some(Obstacle::LongCommand(*ticket)),
        }
    }
}

struct Claim {
    key: RowKey,
    /// The key for which the claim's command waited last.
    awaited: RowKey,
    idle_reviews: u8,
}

/// Why a long command cannot have a lock now.
pub(crate) struct Conflict {
    pub obstacle: Obstacle,
    /// Only younger commands are in the way, so it may keep its locks while it waits.
    pub may_keep_locks: bool,
}

#[derive(Default)]
pub(crate) struct KeyLocks {
    holders: Vec<Holder>,
    /// By the key's hash, and then from the oldest.
    claims: BTreeMap<(u64, Ticket), Claim>,
    reservations: HashMap<RowKey, QueuePosition, RowHasher>,
    last_ticket: Ticket,
    /// A command that changes whole databases is waiting for the long ones to end.
    is_draining: bool,
}

impl KeyLocks {
    pub fn admits_long_command(&self) -> bool {
        !self.is_draining && !self.holders.iter().any(|holder| holder.has_all)
    }

    /// Whether no long command can lock keys, and no key is reserved.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.holders.is_empty() && !self.has_reservations()
    }

    fn ticket_of(&mut self, session: &mut Session) -> Ticket {
        *session.ticket.get_or_insert_with(|| {
            self.last_ticket += 1;
            self.last_ticket
        })
    }

    pub fn begin_long_command(&mut self, session: &mut Session) -> Ticket {
        let ticket = self.ticket_of(session);
        let keys = Arc::default();
        self.holders.push(Holder {
            ticket,
            keys,
            patterns: Vec::new(),
            has_all: false,
            ignores_claims: session.queue_position != QueuePosition::MAX,
            hidden: None,
            loan: None,
        });
        ticket
    }

    pub fn end_long_command(&mut self, ticket: Ticket) {
        self.holders.retain(|holder| holder.ticket != ticket);
        self.is_draining &= !self.holders.is_empty();
    }

    /// How many long commands can lock keys.
    pub fn holder_count(&self) -> usize {
        self.holders.len()
    }

    pub fn is_running(&self, ticket: Ticket) -> bool {
        self.holders.iter().any(|holder| holder.ticket == ticket)
    }

    /// Tells whether no long command holds locks. If one does, no more start until all have ended.
    pub fn drain(&mut self) -> bool {
        self.is_draining = !self.holders.is_empty();
        !self.is_draining
    }

    fn holder(&mut self, ticket: Ticket) -> &mut Holder {
        let holder = self.holders.iter_mut().find(|holder| holder.ticket == ticket);
        holder.expect("only a running long command locks keys")
    }

    /// The oldest long command other than `ticket` for which `is_in_the_way` holds.
    fn rival(&self, ticket: Ticket, is_in_the_way: impl Fn(&Holder) -> bool) -> Option<Ticket> {
        let others = self.holders.iter().filter(|holder| holder.ticket != ticket);
        others.filter(|holder| is_in_the_way(holder)).map(|holder| holder.ticket).min()
    }

    /// Locks a key for a long command. See [`KeySet::insert`] for `budget`.
    pub fn try_lock(
        &mut self,
        ticket: Ticket,
        key: &RowKey,
        budget: Option<usize>,
    ) -> Result<(), Conflict> {
        let own = self.holder(ticket);
        if own.keys.surely_contains(key) {
            return Ok(());
        }
        // A command without locks waits as a short one does, which frees its thread.
        let has_locks = own.has_all || !own.keys.is_empty() || !own.patterns.is_empty();
        let ignores_claims = own.ignores_claims || own.covers(key);
        if let Some(rival) = self.rival(ticket, |holder| holder.covers(key)) {
            let may_keep_locks = has_locks && ticket < rival;
            return Err(Conflict { obstacle: Obstacle::KeyLock(key.clone()), may_keep_locks });
        }
        if !ignores_claims && self.is_claimed_before(key, ticket) {
            return Err(Conflict { obstacle: Obstacle::Claim(key.clone()), may_keep_locks: false });
        }
        Arc::make_mut(&mut self.holder(ticket).keys).insert(key, budget);
        self.note_use(key, Intent::Write);
        Ok(())
    }

    /// Locks the matching keys, present or not, against writers. Several commands may share them.
    /// The pattern counts from the first try, so that no newer command takes a matching key.
    pub fn try_lock_matching(&mut self, ticket: Ticket, matcher: &Matcher) -> Result<(), Conflict> {
        let mut matcher = matcher.clone();
        if self.holder(ticket).patterns.len() >= PATTERNS_MAX {
            matcher.widen();
        }
        if !self.holder(ticket).patterns.contains(&matcher) {
            let mut older = self.claims.iter().filter(|((_, claimant), _)| *claimant < ticket);
            if let Some((_, claim)) = older.find(|(_, claim)| matcher.matches(&claim.key)) {
                let obstacle = Obstacle::Claim(claim.key.clone());
                return Err(Conflict { obstacle, may_keep_locks: false });
            }
            self.holder(ticket).patterns.push(matcher.clone());
        }
        self.expect_no_rival(ticket, |holder| {
            holder.has_all || holder.keys.may_contain_any(|key| matcher.matches(key))
        })
    }

    /// Locks every key, for a command that flushes or swaps databases.
    pub fn try_lock_all(&mut self, ticket: Ticket) -> Result<(), Conflict> {
        if self.has_reservations() {
            return Err(Conflict { obstacle: Obstacle::Reservations, may_keep_locks: false });
        }
        self.holder(ticket).has_all = true;
        self.expect_no_rival(ticket, |_| true)
    }

    fn expect_no_rival(
        &self,
        ticket: Ticket,
        is_in_the_way: impl Fn(&Holder) -> bool,
    ) -> Result<(), Conflict> {
        let Some(rival) = self.rival(ticket, is_in_the_way) else { return Ok(()) };
        Err(Conflict { obstacle: Obstacle::LongCommand(rival), may_keep_locks: ticket < rival })
    }

    pub fn hide(&mut self, ticket: Ticket, key: &RowKey) {
        self.holder(ticket).hidden = Some(Hidden::One(key.clone()));
    }

    /// Hides all the keys that a long command has locked. It must lock no more.
    pub fn hide_all(&mut self, ticket: Ticket) {
        let holder = self.holder(ticket);
        holder.hidden = Some(Hidden::Many(ticket, holder.keys.clone()));
    }

    pub fn hidden(&self) -> impl Iterator<Item = &Hidden> {
        self.holders.iter().filter_map(|holder| holder.hidden.as_ref())
    }

    pub fn hides_any(&self) -> bool {
        self.hidden().next().is_some()
    }

    #[inline]
    pub fn is_locked(&self, key: &RowKey) -> bool {
        self.holders.iter().any(|holder| holder.covers(key))
    }

    /// Whether `key` is neither locked nor reserved.
    #[inline]
    pub fn ignores(&self, key: &RowKey) -> bool {
        !self.is_locked(key) && !self.is_reserved_before(key, QueuePosition::MAX)
    }

    /// Whether a command under the execution lock may use `key`.
    #[inline]
    pub fn allows(&self, key: &RowKey, intent: Intent, ticket: Option<Ticket>) -> bool {
        self.holders.iter().filter(|holder| Some(holder.ticket) != ticket).all(
            |holder| match intent {
                Intent::Read => holder.hidden.as_ref().is_none_or(|hidden| !hidden.covers(key)),
                Intent::Write => !holder.covers(key),
            },
        )
    }
}

impl KeyLocks {
    /// Keeps younger long commands off `key`, for which the session's command has to wait.
    pub fn claim(&mut self, session: &mut Session, key: &RowKey) {
        let ticket = self.ticket_of(session);
        if !session.claims.contains(&key.hash_word()) {
            session.claims.push(key.hash_word());
        }
        let new = Claim { key: key.clone(), awaited: key.clone(), idle_reviews: 0 };
        self.claims.insert((key.hash_word(), ticket), new);
        for hash in &session.claims {
            if let Some(claim) = self.claims.get_mut(&(*hash, ticket)) {
                claim.awaited = key.clone();
                claim.idle_reviews = 0;
            }
        }
    }

    /// Ends the claims of a command that has got through.
    pub fn withdraw_claims(&mut self, session: &mut Session) {
        let Some(ticket) = session.ticket else { return };
        for hash in session.claims.drain(..) {
            self.claims.remove(&(hash, ticket));
        }
    }

    pub fn is_claimed_before(&self, key: &RowKey, ticket: Ticket) -> bool {
        self.claims.range((key.hash_word(), 0)..(key.hash_word(), ticket)).next().is_some()
    }

    /// Drops the claims of commands that no longer wait, and tells whether there were any. This is to
    /// be called a few times a second.
    pub fn review_claims(&mut self) -> bool {
        let is_waiting = |((_, ticket), claim): (&(u64, Ticket), &Claim)| {
            self.is_locked(&claim.awaited) || self.is_claimed_before(&claim.awaited, *ticket)
        };
        let waiting = Vec::from_iter(self.claims.iter().map(is_waiting));
        for (claim, is_waiting) in self.claims.values_mut().zip(&waiting) {
            claim.idle_reviews = if *is_waiting { 0 } else { claim.idle_reviews + 1 };
        }
        self.claims.retain(|_, claim| claim.idle_reviews < IDLE_REVIEWS_MAX);
        self.claims.len() < waiting.len()
    }
}

impl KeyLocks {
    /// Unlocks all of a command's keys but `target`. Returns the flag that is set if it is spoiled.
    pub fn lend(&mut self, ticket: Ticket, target: &RowKey) -> Arc<AtomicBool> {
        let mut kept = KeySet::default();
        kept.insert(target, None);
        let holder = self.holder(ticket);
        let sources = std::mem::replace(&mut holder.keys, Arc::new(kept));
        let is_spoiled = Arc::<AtomicBool>::default();
        let loan = Loan { sources, target: target.clone(), is_overtaken: false, is_spoiled };
        holder.loan.insert(loan).is_spoiled.clone()
    }

    /// Undoes [`KeyLocks::lend`], unless the command has been overtaken. Tells whether it did.
    pub fn take_back(&mut self, ticket: Ticket) -> bool {
        let holder = self.holder(ticket);
        if let Some(loan) = holder.loan.take_if(|loan| !loan.is_overtaken) {
            holder.keys = loan.sources;
        }
        holder.loan.is_none()
    }

    /// Notes that a transaction has been let at `key`, which may overtake or spoil a lender.
    #[inline]
    pub fn note_use(&mut self, key: &RowKey, intent: Intent) {
        for loan in self.holders.iter_mut().filter_map(|holder| holder.loan.as_mut()) {
            if loan.is_overtaken && loan.target == *key {
                loan.is_spoiled.store(true, Relaxed);
            }
            loan.is_overtaken |= intent == Intent::Write && loan.sources.may_contain(key);
        }
    }

    /// The targets of the lenders that have been overtaken and not yet spoiled.
    pub fn overdue_targets(&self) -> impl Iterator<Item = &RowKey> {
        let loans = self.holders.iter().filter_map(|holder| holder.loan.as_ref());
        loans.filter(|it| it.is_overtaken && !it.is_spoiled.load(Relaxed)).map(|it| &it.target)
    }
}

impl KeyLocks {
    pub fn reserve(&mut self, key: RowKey, position: QueuePosition) {
        self.reservations.insert(key, position);
    }

    pub fn release(&mut self, key: &RowKey) {
        self.reservations.remove(key);
    }

    #[inline]
    pub fn has_reservations(&self) -> bool {
        !self.reservations.is_empty()
    }

    pub fn reserved_keys(&self) -> impl Iterator<Item = &RowKey> {
        self.reservations.keys()
    }

    #[inline]
    pub fn is_reserved_before(&self, key: &RowKey, position: QueuePosition) -> bool {
        self.has_reservations()
            && self.reservations.get(key).is_some_and(|holder| *holder < position)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::row::key_row;

    fn begin(locks: &mut KeyLocks) -> Ticket {
        locks.begin_long_command(&mut Session::default())
    }

    #[test]
    fn of_two_that_want_each_others_keys_only_the_older_keeps_its_locks() {
        let (mut locks, [x, y]) = (KeyLocks::default(), [b"x", b"y"].map(|it| key_row(1, 0, it)));
        let (older, younger) = (begin(&mut locks), begin(&mut locks));
        assert!(locks.try_lock(older, &x, None).is_ok());
        assert!(locks.try_lock(younger, &y, None).is_ok());
        assert!(locks.try_lock(older, &y, None).is_err_and(|it| it.may_keep_locks));
        assert!(locks.try_lock(younger, &x, None).is_err_and(|it| !it.may_keep_locks));
    }

    #[test]
    fn a_waiting_writer_comes_before_later_long_commands_until_its_claim_lapses() {
        let (mut locks, [x, y]) = (KeyLocks::default(), [b"x", b"y"].map(|it| key_row(1, 0, it)));
        let (holder, mut writer) = (begin(&mut locks), Session::default());
        assert!(locks.try_lock(holder, &y, None).is_ok());
        locks.claim(&mut writer, &x);
        locks.claim(&mut writer, &y);
        let later = begin(&mut locks);
        assert!((0..10).all(|_| !locks.review_claims()), "the writer still waits for y");
        assert!(locks.try_lock(later, &x, None).is_err());
        locks.end_long_command(holder);
        assert!(locks.try_lock(later, &y, None).is_err());
        assert!((0..IDLE_REVIEWS_MAX).any(|_| locks.review_claims()));
        assert!(locks.try_lock(later, &x, None).is_ok());
    }
}
