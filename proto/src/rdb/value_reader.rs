//! Reading one value, in any of its encodings.

use std::io::BufRead;

use super::error::{Error, Halt, Problem};
use super::input::Input;
use super::packed::{Container, Item, Items};
use super::template::Templates;
use super::version::Dialect;
use super::{Kind, Piece, codes, module, stream_reader};
use crate::number::parse_f64_bound;

/// The latest deadline that Redis gives a hash field.
const FIELD_DEADLINE_MAX: u64 = (1 << 48) - 1;

/// How a quicklist's node holds its elements.
const PLAIN_NODE: u64 = 1;
const PACKED_NODE: u64 = 2;

/// Buffers that one large element has grown beyond this are not kept for the next value.
const KEPT_CAPACITY_MAX: usize = 1 << 20;

/// An input, with what lasts from one value to the next.
pub(super) struct Source<R> {
    pub input: Input<R>,
    pub dialect: Dialect,
    pub templates: Templates,
    /// The key that is being read, for messages.
    pub key: Option<Vec<u8>>,
    /// The type of the value that comes next, if one does. For a module's value, the code is the
    /// version of its encoding.
    unread: Option<(u8, Kind)>,
    buffers: [Vec<u8>; 2],
}

/// A value that is yet to be read.
pub struct Value<'r, R> {
    source: &'r mut Source<R>,
    code: u8,
    kind: Kind,
}

impl<R: BufRead> Source<R> {
    pub fn new(input: Input<R>, dialect: Dialect) -> Self {
        let templates = Templates::default();
        Self { input, dialect, templates, key: None, unread: None, buffers: Default::default() }
    }

    pub fn locate(&self, problem: Problem) -> Error {
        Error::new(problem, self.key.as_deref(), Some(self.input.offset()))
    }

    /// Announces that a value of type `code` comes next.
    pub fn expect_value(&mut self, code: u8) -> Result<(), Problem> {
        let kind = match (kind_of(code, self.dialect), code, self.dialect) {
            (Some(kind), ..) => kind,
            (_, codes::MODULE, _) => {
                self.unread = Some(module::identify(self.input.length()?)?);
                return Ok(());
            }
            (_, codes::MODULE_EARLY, _) => {
                let name = module::name_of(self.input.length()?);
                return Err(Problem::Unsupported(format!("the module type {name}")));
            }
            (_, codes::ARRAY, Dialect::Redis) => {
                return Err(Problem::Unsupported("the type array".into()));
            }
            (_, codes::VALKEY_PATH_HASH, Dialect::Valkey) => {
                return Err(Problem::Unsupported("the type path hash".into()));
            }
            _ => return Err(Problem::UnknownType(code)),
        };
        self.unread = Some((code, kind));
        Ok(())
    }

    pub fn value(&mut self) -> Option<Value<'_, R>> {
        self.unread.map(|(code, kind)| Value { source: self, code, kind })
    }
}

fn kind_of(code: u8, dialect: Dialect) -> Option<Kind> {
    use codes::*;
    Some(match code {
        _ if dialect == Dialect::Valkey && code > VALKEY_EXPIRING_HASH => return None,
        STRING => Kind::String,
        LIST | LIST_ZIPLIST | LIST_QUICKLIST | LIST_QUICKLIST_2 => Kind::List,
        SET | SET_INTSET | SET_LISTPACK => Kind::Set,
        SORTED_SET | SORTED_SET_TEXT_SCORES => Kind::SortedSet,
        SORTED_SET_ZIPLIST | SORTED_SET_LISTPACK => Kind::SortedSet,
        HASH | HASH_ZIPMAP | HASH_ZIPLIST | HASH_LISTPACK => Kind::Hash,
        EXPIRING_HASH | EXPIRING_HASH_EARLY => Kind::Hash,
        EXPIRING_HASH_LISTPACK | EXPIRING_HASH_LISTPACK_EARLY => Kind::Hash,
        COMPACT_HASH | COMPACT_HASH_LISTPACK => Kind::Hash,
        TEMPLATED_HASH | TEMPLATED_HASH_LISTPACK => Kind::Hash,
        STREAM | STREAM_2 | STREAM_3 | STREAM_4 | STREAM_5 => Kind::Stream,
        _ => return None,
    })
}

impl<R: BufRead> Value<'_, R> {
    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// Passes each piece to `visit`. After an error, nothing more can be read from the source.
    pub fn read<E: From<Error>>(
        self,
        mut visit: impl FnMut(Piece<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let Self { source, code, kind } = self;
        let mut visit = |piece: Piece<'_>| visit(piece).map_err(Halt::Visitor);
        let input = &mut source.input;
        let buffers = &mut source.buffers;
        let result = match kind {
            Kind::String => input
                .pieces(&mut buffers[0], |bytes, is_last| visit(Piece::Text { bytes, is_last })),
            Kind::List | Kind::Set => read_elements(input, code, &mut buffers[0], &mut visit),
            Kind::SortedSet => read_scored(input, code, buffers, &mut visit),
            Kind::Hash if code >= codes::COMPACT_HASH_LISTPACK => {
                source.templates.read_hash(input, code, &mut buffers[0], &mut visit)
            }
            Kind::Hash => read_fields(input, code, source.dialect, buffers, &mut visit),
            Kind::Stream => stream_reader::read(input, code, &mut buffers[0], &mut visit),
            Kind::Json => module::read_json(input, code, &mut buffers[0], &mut visit),
            Kind::Bloom => module::read_bloom(input, &mut buffers[0], &mut visit),
        };
        source.unread = None;
        for buffer in buffers.iter_mut().filter(|buffer| buffer.capacity() > KEPT_CAPACITY_MAX) {
            *buffer = Vec::new();
        }
        result.map_err(|halt| match halt {
            Halt::Input(problem) => source.locate(problem).into(),
            Halt::Visitor(error) => error,
        })
    }
}

fn read_elements<E: From<Problem>>(
    input: &mut Input<impl BufRead>,
    code: u8,
    buffer: &mut Vec<u8>,
    visit: &mut impl FnMut(Piece<'_>) -> Result<(), E>,
) -> Result<(), E> {
    let is_one_string =
        matches!(code, codes::LIST_ZIPLIST | codes::SET_INTSET | codes::SET_LISTPACK);
    for _ in 0..if is_one_string { 1 } else { input.length()? } {
        let container = match code {
            codes::LIST_ZIPLIST | codes::LIST_QUICKLIST => Some(Container::Ziplist),
            codes::SET_INTSET => Some(Container::Intset),
            codes::SET_LISTPACK => Some(Container::Listpack),
            codes::LIST_QUICKLIST_2 => match input.length()? {
                PLAIN_NODE => None,
                PACKED_NODE => Some(Container::Listpack),
                _ => return Err(Problem::Damaged("a list's node is of no known kind").into()),
            },
            _ => None,
        };
        let bytes = input.string(buffer)?;
        let Some(container) = container else {
            visit(Piece::Element(bytes))?;
            continue;
        };
        let mut items = Items::of(container, bytes)?;
        while let Some(item) = items.next()? {
            visit(Piece::Element(&item.text()))?;
        }
    }
    Ok(())
}

fn read_scored<E: From<Problem>>(
    input: &mut Input<impl BufRead>,
    code: u8,
    [first, second]: &mut [Vec<u8>; 2],
    visit: &mut impl FnMut(Piece<'_>) -> Result<(), E>,
) -> Result<(), E> {
    let mut visit = |member: &[u8], score: Option<f64>| match score {
        Some(score) if !score.is_nan() => visit(Piece::Scored { member, score }),
        _ => Err(Problem::Damaged("a score is not a number").into()),
    };
    let container = match code {
        codes::SORTED_SET_ZIPLIST => Container::Ziplist,
        codes::SORTED_SET_LISTPACK => Container::Listpack,
        _ => {
            return (0..input.length()?).try_for_each(|_| {
                let member = input.string(first)?;
                match code {
                    codes::SORTED_SET => visit(member, Some(f64::from_le_bytes(input.array()?))),
                    _ => visit(member, read_text_score(input, second)?),
                }
            });
        }
    };
    let mut items = Items::of(container, input.string(first)?)?;
    while let Some(member) = items.next()? {
        let score = match items.expect()? {
            Item::Integer(score) => Some(score as f64),
            Item::Bytes(text) => parse_f64_bound(text),
        };
        visit(&member.text(), score)?;
    }
    Ok(())
}

fn read_text_score(
    input: &mut Input<impl BufRead>,
    buffer: &mut Vec<u8>,
) -> Result<Option<f64>, Problem> {
    Ok(match input.byte()? {
        253 => None,
        254 => Some(f64::INFINITY),
        255 => Some(f64::NEG_INFINITY),
        len => {
            buffer.clear();
            input.append(len.into(), buffer)?;
            parse_f64_bound(buffer)
        }
    })
}

fn read_fields<E: From<Problem>>(
    input: &mut Input<impl BufRead>,
    code: u8,
    dialect: Dialect,
    [first, second]: &mut [Vec<u8>; 2],
    visit: &mut impl FnMut(Piece<'_>) -> Result<(), E>,
) -> Result<(), E> {
    let is_expiring = code >= codes::EXPIRING_HASH_EARLY;
    let earliest = match code {
        codes::EXPIRING_HASH | codes::EXPIRING_HASH_LISTPACK => u64::from_le_bytes(input.array()?),
        _ => 1,
    };
    let container = match code {
        codes::HASH_ZIPMAP => Container::Zipmap,
        codes::HASH_ZIPLIST => Container::Ziplist,
        codes::HASH | codes::EXPIRING_HASH_EARLY | codes::EXPIRING_HASH => {
            return (0..input.length()?).try_for_each(|_| {
                let leads = is_expiring && dialect == Dialect::Redis;
                let deadline =
                    if leads { field_deadline(earliest, input.length()?)? } else { None };
                let name = input.string(first)?;
                let value = input.string(second)?;
                let deadline = if is_expiring && !leads { input.time()? } else { deadline };
                visit(Piece::Field { name, value, deadline })
            });
        }
        _ => Container::Listpack,
    };
    let mut items = Items::of(container, input.string(first)?)?;
    while let Some(name) = items.next()? {
        let value = items.expect()?;
        let deadline = if is_expiring { field_deadline(1, items.integer()? as u64)? } else { None };
        visit(Piece::Field { name: &name.text(), value: &value.text(), deadline })?;
    }
    Ok(())
}

/// Redis writes 0 for no deadline, and otherwise counts from 1 at `earliest`.
fn field_deadline(earliest: u64, stored: u64) -> Result<Option<u64>, Problem> {
    match stored.checked_sub(1).map(|after| earliest.saturating_add(after)) {
        Some(deadline) if deadline > FIELD_DEADLINE_MAX => {
            Err(Problem::Damaged("a field's deadline is out of range"))
        }
        deadline => Ok(deadline),
    }
}
