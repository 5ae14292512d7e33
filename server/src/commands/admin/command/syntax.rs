//! Reads a command's `syntax` as the tree of arguments that `COMMAND DOCS` gives.
//!
//! `[a]` is optional, `<a b>` is a group, and `|` separates the choices within either. `[a b ...]`
//! repeats; if it follows `a b`, the two become one repeating argument. A word that does not start
//! in lower case is literal.

use std::iter::Peekable;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Argument {
    pub shape: Shape,
    /// The literal word that comes first.
    pub token: Option<&'static str>,
    pub is_optional: bool,
    pub is_multiple: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Shape {
    /// Nothing but the token.
    #[default]
    Token,
    Value(&'static str),
    Block(Vec<Argument>),
    OneOf(Vec<Argument>),
}

impl Argument {
    fn of(shape: Shape) -> Self {
        Self { shape, ..Self::default() }
    }

    fn is_plain(&self) -> bool {
        !self.is_optional && !self.is_multiple
    }

    pub fn name(&self) -> String {
        match (&self.shape, self.token) {
            (Shape::Value(name), _) => (*name).into(),
            (Shape::Block(parts) | Shape::OneOf(parts), None) => {
                parts.iter().map(Self::name).collect::<Vec<_>>().join("-")
            }
            (_, token) => token.unwrap_or_default().to_lowercase(),
        }
    }
}

pub fn parse(syntax: &'static str) -> Vec<Argument> {
    let pieces = syntax.split(' ').flat_map(|word| word.split_inclusive(['[', '<']));
    let pieces = pieces.flat_map(|piece| {
        let (word, closers) = piece.split_at(piece.trim_end_matches([']', '>']).len());
        [word].into_iter().chain(closers.split_inclusive([']', '>']))
    });
    attach_tokens(sequence(&mut pieces.filter(|piece| !piece.is_empty()).peekable()))
}

/// Reads up to a `|`, a `...` or a closing bracket.
fn sequence(pieces: &mut Peekable<impl Iterator<Item = &'static str>>) -> Vec<Argument> {
    let mut arguments: Vec<Argument> = Vec::new();
    while let Some(piece) = pieces.next_if(|piece| !matches!(*piece, "|" | "..." | "]" | ">")) {
        let argument = match piece {
            "<" => group(pieces),
            "[" => Argument { is_optional: true, ..group(pieces) },
            _ if piece.starts_with(char::is_lowercase) => Argument::of(Shape::Value(piece)),
            _ => Argument { token: Some(piece), ..Argument::default() },
        };
        let repeated = match &argument.shape {
            Shape::Block(parts) => parts.clone(),
            shape => vec![Argument::of(shape.clone())],
        };
        if argument.is_multiple && arguments.ends_with(&repeated) {
            arguments.truncate(arguments.len() - repeated.len());
            arguments.push(Argument { is_optional: false, ..argument });
        } else {
            arguments.push(argument);
        }
    }
    arguments
}

/// Reads up to and including the closing bracket.
fn group(pieces: &mut Peekable<impl Iterator<Item = &'static str>>) -> Argument {
    let mut choices = vec![joined(sequence(pieces), Shape::Block)];
    while pieces.next_if_eq(&"|").is_some() {
        choices.push(joined(sequence(pieces), Shape::Block));
    }
    let mut group = joined(choices, Shape::OneOf);
    group.is_multiple |= pieces.next_if_eq(&"...").is_some();
    pieces.next();
    group
}

fn joined(parts: Vec<Argument>, shape: fn(Vec<Argument>) -> Shape) -> Argument {
    match <[Argument; 1]>::try_from(parts) {
        Ok([only]) => only,
        Err(parts) => Argument::of(shape(parts)),
    }
}

/// Joins each literal word to the value after it, as in `COUNT count`, since clients expect an
/// option to be one argument.
fn attach_tokens(arguments: Vec<Argument>) -> Vec<Argument> {
    let mut attached: Vec<Argument> = Vec::new();
    for mut argument in arguments.into_iter().map(attach_inner_tokens) {
        if argument.token.is_none() && !argument.is_optional {
            let token = attached.pop_if(|last| last.shape == Shape::Token && last.is_plain());
            argument.token = token.and_then(|token| token.token);
        }
        attached.push(argument);
    }
    attached
}

fn attach_inner_tokens(argument: Argument) -> Argument {
    let shape = match argument.shape {
        Shape::OneOf(parts) => Shape::OneOf(parts.into_iter().map(attach_inner_tokens).collect()),
        // A token repeats only as part of a block.
        Shape::Block(parts) if argument.is_multiple => Shape::Block(attach_tokens(parts)),
        Shape::Block(parts) => {
            let whole = joined(attach_tokens(parts), Shape::Block);
            return Argument { is_optional: argument.is_optional, ..whole };
        }
        shape => shape,
    };
    Argument { shape, ..argument }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Writes `arguments` as a syntax line, with `joint` between them. If `is_brief`, `[a [a ...]]`
    /// is shortened to `[a ...]`.
    fn hint(arguments: &[Argument], joint: &str, is_brief: bool) -> String {
        let one = |argument: &Argument| {
            let value = match &argument.shape {
                Shape::Token => None,
                Shape::Value(name) => Some((*name).to_owned()),
                Shape::Block(parts) => Some(hint(parts, " ", is_brief)),
                Shape::OneOf(parts) => Some(hint(parts, " | ", is_brief)),
            };
            let again = value.as_ref().filter(|_| argument.is_multiple).map(|value| {
                if is_brief && argument.is_optional {
                    "...".into()
                } else {
                    format!("[{value} ...]")
                }
            });
            let words = [argument.token.map(str::to_owned), value, again];
            let text = words.into_iter().flatten().collect::<Vec<_>>().join(" ");
            if argument.is_optional { format!("[{text}]") } else { text }
        };
        arguments.iter().map(one).collect::<Vec<_>>().join(joint)
    }

    #[test]
    fn options_and_repeats_become_single_arguments() {
        let arguments = parse("key [NX | XX] [COUNT count] score member [score member ...]");
        let shapes: Vec<_> = arguments
            .iter()
            .map(|it| (it.name(), it.token, it.is_optional, it.is_multiple))
            .collect();
        let expected = [
            ("key".to_owned(), None, false, false),
            ("nx-xx".to_owned(), None, true, false),
            ("count".to_owned(), Some("COUNT"), true, false),
            ("score-member".to_owned(), None, false, true),
        ];
        assert_eq!(shapes, expected);
    }

    #[test]
    fn every_declared_syntax_survives_parsing() {
        let changed: Vec<_> = (crate::commands::GROUPS.iter().flat_map(|group| group.commands()))
            .map(|command| (command.syntax.replace(['<', '>'], ""), parse(command.syntax)))
            .map(|(declared, parsed)| (declared, [true, false].map(|it| hint(&parsed, " ", it))))
            .filter(|(declared, written)| !written.contains(declared))
            .collect();
        assert!(changed.is_empty(), "{changed:#?}");
    }
}
