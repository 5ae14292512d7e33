//! Chooses the span to restore from. It never guesses between two histories, and never settles for
//! an older state than the one that was asked for.

use std::fmt::Write;

use anyhow::{Context, Result, bail, ensure};
use thermocline_proto::schema::archive::{Head, Role};
use thermocline_storage::Micros;

use super::Inventory;
use super::inventory::tips;
use super::layout::{hex, parse_hex};
use crate::state::archive::timestamp;

/// A replica's span is taken for the latest only if it ends this much after every primary's, since
/// servers send at different moments.
const REPLICA_HANDICAP: Micros = 10_000_000;

const CHOOSE: &str = "choose with --span; --list shows the spans";

pub struct Request {
    /// The latest moment if `None`.
    pub until: Option<Micros>,
    pub span: Option<String>,
}

fn role_at(head: &Head, time: Micros) -> Role {
    if (head.role_since..=head.role_until).contains(&time) { head.role() } else { Role::Detached }
}

/// The first moment of a span that can be restored, if there is any.
fn restorable_from(inventory: &Inventory, head: &Head) -> Option<Micros> {
    let from_start = inventory.routes(head, head.start_time).next().map(|_| head.start_time);
    from_start.or_else(|| inventory.routes(head, Micros::MAX).map(|route| route.base.time).min())
}

/// A table of what can be restored, with a blank line between unrelated servers.
pub fn listing(inventory: &Inventory) -> String {
    let mut text = format!("{:18}{:29}{:29}{:10}SERVER\n", "SPAN", "FROM", "UNTIL", "ROLE");
    for (index, family) in inventory.families().into_iter().enumerate() {
        text += if index > 0 { "\n" } else { "" };
        for head in family {
            let Some(from) = restorable_from(inventory, head) else { continue };
            let (from, until) = (timestamp(from), timestamp(head.end_time.max(from)));
            let (id, role) = (hex(head.id), head.role().as_str_name().to_lowercase());
            // Writing to a string cannot fail.
            let _ =
                writeln!(text, "{id}  {from}  {until}  {role:10}{}", head.server.escape_debug());
        }
    }
    text
}

impl Request {
    /// The span that holds the moment. It has a route to that.
    pub(super) fn choose<'a>(&self, inventory: &'a Inventory) -> Result<&'a Head> {
        let named = self.span.as_deref().map(|name| {
            let head = parse_hex(name).and_then(|id| inventory.heads.get(&id));
            head.with_context(|| format!("there is no span {name:?}: --list shows those that are"))
        });
        let head = match (named.transpose()?, self.until) {
            (Some(head), None) => head,
            (Some(head), Some(time)) => {
                let holder = inventory.ancestry(head).find(|it| holds(inventory, it, time));
                holder.ok_or_else(|| not_held(inventory, inventory.ancestry(head), time))?
            }
            (None, None) => latest(inventory, &only_family(inventory)?)?,
            (None, Some(time)) => at(inventory, &only_family(inventory)?, time)?,
        };
        ensure!(
            inventory.routes(head, self.until.unwrap_or(Micros::MAX)).next().is_some(),
            "the writes since {} lack a base copy, which had yet to be sent or is missing: \
             give an earlier moment with --until; --list shows what can be restored",
            timestamp(head.start_time)
        );
        match role_at(head, self.until.unwrap_or(head.role_until.max(head.role_since))) {
            _ if self.until.is_none() && head.role() == Role::Primary => {}
            Role::Primary => {}
            Role::Replica => tracing::warn!("restoring a replica, which may have lagged"),
            Role::Detached => {
                tracing::warn!(
                    "restoring a server that was then stopped, or cut off from its primary"
                )
            }
        }
        Ok(head)
    }
}

fn only_family(inventory: &Inventory) -> Result<Vec<&Head>> {
    if let Some(fault) = inventory.faults.first() {
        bail!("{fault}, so it is not known what that span held: {CHOOSE}");
    }
    let mut families = inventory.families();
    ensure!(families.len() < 2, "the archive holds the data of unrelated servers: {CHOOSE}");
    families.pop().context("there is no archive here")
}

fn holds(inventory: &Inventory, head: &Head, time: Micros) -> bool {
    restorable_from(inventory, head)
        .is_some_and(|from| (from..=head.end_time.max(from)).contains(&time))
}

/// Says that no span holds `time`, and which moments nearest to it can be restored.
fn not_held<'a>(
    inventory: &Inventory,
    heads: impl Iterator<Item = &'a Head>,
    time: Micros,
) -> anyhow::Error {
    let edges = |head| restorable_from(inventory, head).map(|from| [from, head.end_time.max(from)]);
    let edges = Vec::from_iter(heads.filter_map(edges).flatten());
    let before = edges.iter().filter(|edge| **edge < time).max().map(|it| timestamp(*it));
    let after = edges.iter().filter(|edge| **edge > time).min().map(|it| timestamp(*it));
    let reason = match (before, after) {
        (Some(before), Some(after)) => format!("it has a gap from {before} to {after}"),
        (Some(end), None) => format!("it ends at {end}; without --until, all of it is restored"),
        (None, Some(start)) => format!("it begins at {start}"),
        (None, None) => "it has no base copy".to_owned(),
    };
    anyhow::anyhow!("the archive does not hold {}: {reason}", timestamp(time))
}

fn at<'a>(inventory: &Inventory, family: &[&'a Head], time: Micros) -> Result<&'a Head> {
    let moment = timestamp(time);
    let was_primary =
        |head: &&&Head| role_at(head, time) == Role::Primary && time > head.start_time;
    let primaries = family.iter().filter(was_primary).count();
    ensure!(primaries < 2, "{primaries} servers were primaries at {moment}: {CHOOSE}");
    let holders = Vec::from_iter(family.iter().copied().filter(|it| holds(inventory, it, time)));
    let Some(best) = holders.iter().copied().max_by_key(|head| role_at(head, time)) else {
        return Err(not_held(inventory, family.iter().copied(), time));
    };
    // A detached server's data is current only if it is the only one.
    let is_alone = primaries == 0
        && family.iter().all(|head| head.origin == best.origin)
        && holders
            .iter()
            .all(|head| head.id == best.parent || head.parent == best.id || head.id == best.id);
    ensure!(
        role_at(best, time) != Role::Detached || is_alone,
        "only servers that were stopped or cut off from their primary hold {moment}: {CHOOSE}"
    );
    Ok(best)
}

fn latest<'a>(inventory: &Inventory, family: &[&'a Head]) -> Result<&'a Head> {
    let current_until = |head: &Head| match head.role() {
        Role::Primary => head.role_until.max(head.role_since),
        Role::Replica => head.role_until.saturating_sub(REPLICA_HANDICAP),
        Role::Detached => 0,
    };
    let tips = tips(family);
    let rank = |tip: &&Head| (inventory.ancestry(tip).map(current_until).max(), tip.end_time);
    let best = tips.iter().copied().max_by_key(rank).context("there is no archive here")?;
    // A primary that has never followed another may have come back unaware of that one's writes.
    let has_followed = |tip: &Head| {
        let mut own = family.iter().filter(|head| head.origin == best.origin);
        tip.origin == best.origin
            || own.any(|head| head.role() == Role::Replica && head.role_until >= tip.role_since)
    };
    let is_rival = |tip: &&Head| {
        tip.id != best.id
            && [tip.role(), best.role()] == [Role::Primary; 2]
            && (tip.role_until > best.role_since || !has_followed(tip))
    };
    if let Some(rival) = tips.iter().copied().find(is_rival) {
        let [one, other] = [best, rival].map(|head| head.server.escape_debug());
        bail!("{one} and {other} were both primaries at the end: {CHOOSE}");
    }
    let is_later = |tip: &&&Head| tip.role() == Role::Replica && tip.role_until > best.end_time;
    if let Some(later) = tips.iter().filter(is_later).max_by_key(|tip| tip.role_until) {
        let (span, end) = (hex(later.id), timestamp(later.role_until));
        tracing::warn!(
            "a replica has archived until {end}, and may have more: --span {span} takes that"
        );
    }
    Ok(best)
}
