//! Following a path.

use std::cell::Cell;
use std::cmp::Ordering::{Equal, Greater, Less};
use std::ops::ControlFlow::{Break, Continue};

use smallvec::SmallVec;
use thermocline_proto::json::path::{Operand, Pattern, Relation, Step, Test, rank_of, ranks_of};
use thermocline_proto::json::{self, Kind};

use super::node::Place;
use super::{Child, Flow, Json, Node};
use crate::base::error::{Result, Stop};
use crate::engine::txn::view::View;

/// The ranks of the children that lead from the root to a value.
pub(super) type Address = SmallVec<[u32; 8]>;

/// A path such as `$..*..*..*` takes exponential time. So a search gets this many steps, and more
/// for each byte of the document.
const STEPS_MIN: u64 = 100_000_000;
const STEPS_PER_BYTE: u64 = 16;

/// Compiling a regular expression counts as this many steps.
const STEPS_PER_PATTERN: u64 = 4096;

/// The levels that a search may have open, with those of its filters' paths. It bounds the stack.
const LEVELS_MAX: usize = json::DEPTH_MAX + 64;

const ALL: std::ops::Range<u64> = 0..u64::MAX;

type Visit<'v, E> = &'v mut dyn FnMut(&mut View<'_>, Node<'_>, &[u32]) -> Flow<E>;

impl Json {
    /// Visits the values to which `steps` lead, in RedisJSON's order.
    #[inline]
    pub fn each_match<E: From<Stop> + From<json::Error>>(
        &self,
        view: &mut View<'_>,
        steps: &[Step<'_>],
        mut visit: impl FnMut(&mut View<'_>, Node<'_>) -> Flow<E>,
    ) -> Result<(), E> {
        self.search(view, steps, &mut |view, node, _| visit(view, node))
    }

    /// Calls `read` with the first match, if there is one.
    #[inline]
    pub fn first_match<T, E: From<Stop> + From<json::Error>>(
        &self,
        view: &mut View<'_>,
        steps: &[Step<'_>],
        mut read: impl FnMut(&mut View<'_>, Node<'_>) -> Result<T, E>,
    ) -> Result<Option<T>, E> {
        let mut result = None;
        self.each_match::<E>(view, steps, |view, node| {
            result = Some(read(view, node)?);
            Ok(Break(()))
        })?;
        Ok(result)
    }

    /// Like [`Json::each_match`], with each match's [`Address`].
    #[inline]
    pub(super) fn search<E: From<Stop> + From<json::Error>>(
        &self,
        view: &mut View<'_>,
        steps: &[Step<'_>],
        visit: Visit<'_, E>,
    ) -> Result<(), E> {
        let steps_left = (STEPS_MIN + STEPS_PER_BYTE * self.text_len()).into();
        let search = Search { root: self.root(), steps_left, levels: 0.into() };
        search.follow(view, self.root(), steps, &mut Address::new(), visit).map(drop)
    }
}

struct Search<'a> {
    root: Node<'a>,
    steps_left: Cell<u64>,
    levels: Cell<usize>,
}

impl Search<'_> {
    #[inline]
    fn spend<E: From<Stop> + From<json::Error>>(
        &self,
        view: &mut View<'_>,
        steps: u64,
    ) -> Result<(), E> {
        self.steps_left
            .set(self.steps_left.get().checked_sub(steps).ok_or(json::Error::TooComplex)?);
        Ok(view.spend(steps)?)
    }

    fn follow<E: From<Stop> + From<json::Error>>(
        &self,
        view: &mut View<'_>,
        node: Node<'_>,
        steps: &[Step<'_>],
        address: &mut Address,
        visit: Visit<'_, E>,
    ) -> Flow<E> {
        self.spend::<E>(view, 1)?;
        let Some((step, mut rest)) = steps.split_first() else { return visit(view, node, address) };
        if matches!(step, Step::Descendants) {
            if self.follow(view, node, rest, address, visit)?.is_break() {
                return Ok(Break(()));
            }
            rest = steps;
        }
        let mut enter = |view: &mut View<'_>, child: Child<'_>| -> Flow<E> {
            if self.levels.replace(self.levels.get() + 1) == LEVELS_MAX {
                return Err(json::Error::TooComplex.into());
            }
            let passes = match step {
                Step::Filter(test) => self.holds::<E>(view, child.value, test)?,
                _ => true,
            };
            address.push(child.rank as u32);
            let flow = if passes {
                self.follow(view, child.value, rest, address, visit)?
            } else {
                Continue(())
            };
            address.pop();
            self.levels.update(|levels| levels - 1);
            Ok(flow)
        };
        // Only an index from the end needs the length, which may take a scan of the array.
        let len_for =
            |view: &mut View<'_>, index: i64| if index < 0 { node.len(view) } else { Ok(u64::MAX) };
        match step {
            Step::Children | Step::Descendants | Step::Filter(_) => {
                return node.each_child(view, ALL, enter);
            }
            Step::Names(names) => {
                self.spend::<E>(view, names.len() as u64 - 1)?;
                for name in names {
                    if node.member(view, name, &mut enter)? == Some(Break(())) {
                        return Ok(Break(()));
                    }
                }
            }
            Step::Indexes(_) | Step::Slice { .. } if node.kind() != Kind::Array => {}
            Step::Indexes(indexes) => {
                self.spend::<E>(view, indexes.len() as u64 - 1)?;
                for index in indexes {
                    let rank = rank_of(*index, len_for(view, *index)?);
                    if node.child(view, rank, &mut enter)? == Some(Break(())) {
                        return Ok(Break(()));
                    }
                }
            }
            Step::Slice { start, end, stride: 1 } => {
                let ranks = ranks_of(*start, *end, len_for(view, *start.min(end))?);
                return node.each_child(view, ranks, enter);
            }
            Step::Slice { start, end, stride } => {
                for rank in ranks_of(*start, *end, node.len(view)?).step_by(*stride as usize) {
                    if node.child(view, rank, &mut enter)? == Some(Break(())) {
                        return Ok(Break(()));
                    }
                }
            }
        }
        Ok(Continue(()))
    }

    fn holds<E: From<Stop> + From<json::Error>>(
        &self,
        view: &mut View<'_>,
        current: Node<'_>,
        test: &Test<'_>,
    ) -> Result<bool, E> {
        match test {
            Test::Any(tests) | Test::All(tests) => {
                let decisive = matches!(test, Test::Any(_));
                for test in tests {
                    if self.holds::<E>(view, current, test)? == decisive {
                        return Ok(decisive);
                    }
                }
                Ok(!decisive)
            }
            Test::Not(test) => Ok(!self.holds::<E>(view, current, test)?),
            Test::Exists(operand) => self.any(view, current, operand, &mut |_, _| Ok(true)),
            Test::Compare(left, _, Operand::Pattern(pattern)) => {
                self.any(view, current, left, &mut |view, left| Ok(is_found(view, pattern, left)?))
            }
            Test::Compare(left, relation, right) => {
                self.any(view, current, left, &mut |view, left| {
                    self.any(view, current, right, &mut |view, right| {
                        self.relates(view, left, *relation, right)
                    })
                })
            }
        }
    }

    /// Whether `test` holds for any of an operand's values.
    fn any<E: From<Stop> + From<json::Error>>(
        &self,
        view: &mut View<'_>,
        current: Node<'_>,
        operand: &Operand<'_>,
        test: &mut dyn FnMut(&mut View<'_>, Node<'_>) -> Result<bool, E>,
    ) -> Result<bool, E> {
        let (origin, steps) = match operand {
            Operand::Literal(piece) => (Node { piece, place: Place::ROOT, ..current }, &[][..]),
            Operand::FromCurrent(steps) => (current, &steps[..]),
            Operand::FromRoot(steps) => (self.root, &steps[..]),
            Operand::Pattern(_) => return Ok(false),
        };
        let flow =
            self.follow::<E>(view, origin, steps, &mut Address::new(), &mut |view, node, _| {
                Ok(if test(view, node)? { Break(()) } else { Continue(()) })
            })?;
        Ok(flow.is_break())
    }

    fn relates<E: From<Stop> + From<json::Error>>(
        &self,
        view: &mut View<'_>,
        left: Node<'_>,
        relation: Relation,
        right: Node<'_>,
    ) -> Result<bool, E> {
        let orders: &[_] = match relation {
            Relation::Equal => return Ok(left.equals(view, right, false)?),
            Relation::Less => &[Less],
            Relation::LessOrEqual => &[Less, Equal],
            Relation::Greater => &[Greater],
            Relation::GreaterOrEqual => &[Greater, Equal],
            Relation::Matches if right.kind() != Kind::String => return Ok(false),
            Relation::Matches => {
                self.spend::<E>(view, STEPS_PER_PATTERN)?;
                let pattern = Pattern::new(&right.string(view, u64::MAX)?);
                return Ok(pattern.map_or(Ok(false), |pattern| is_found(view, &pattern, left))?);
            }
        };
        Ok(left.compare(view, right)?.is_some_and(|order| orders.contains(&order)))
    }
}

fn is_found(view: &mut View<'_>, pattern: &Pattern, node: Node<'_>) -> Result<bool> {
    if node.kind() != Kind::String {
        return Ok(false);
    }
    let string = node.string(view, u64::MAX)?;
    view.spend(string.len() as u64 / 4)?;
    Ok(pattern.is_in(&string))
}
