//! Turns tokens into canonical text.

use std::ops::Range;

use super::text::{self, Child};
use super::{Kind, Token};

/// Objects with no more members are searched for repeated names without sorting.
const FEW_MEMBERS: usize = 12;

#[derive(Default)]
pub struct Encoder {
    text: Vec<u8>,
    open: Vec<Open>,
    /// The members of all open objects.
    members: Vec<Child>,
    /// The text of the values that later members of the same name have replaced. A caller that has
    /// put placeholders into values looks for them here.
    pub replaced: Vec<u8>,
}

/// An array or an object that has not ended yet.
struct Open {
    start: usize,
    first_member: usize,
}

impl Encoder {
    pub fn with_capacity(len: usize) -> Self {
        Self { text: Vec::with_capacity(len), ..Self::default() }
    }

    #[inline]
    pub fn push(&mut self, token: Token<'_>) {
        let is_first = matches!(self.text.last(), None | Some(b'[' | b'{' | b':'));
        if !is_first && !matches!(token, Token::End) {
            self.text.push(b',');
        }
        let start = self.text.len();
        match token {
            Token::Text(value) => self.text.extend_from_slice(value),
            Token::String(bytes) => text::push_string(&mut self.text, bytes),
            Token::Name(name) => {
                text::push_string(&mut self.text, name);
                self.text.push(b':');
                self.members.push(Child { start, value_start: self.text.len() });
            }
            Token::Begin(kind) => {
                self.open.push(Open { start, first_member: self.members.len() });
                self.text.push(kind.delimiters()[0]);
            }
            Token::End => {
                let Open { start, first_member } = self.open.pop().expect("a container is open");
                self.text.push(Kind::of(self.text[start]).delimiters()[1]);
                if self.may_repeat_names(first_member) {
                    self.merge_repeats(start, first_member);
                }
                self.members.truncate(first_member);
            }
        }
    }

    #[inline]
    fn may_repeat_names(&self, first_member: usize) -> bool {
        let members = &self.members[first_member..];
        let name = |index: usize| members[index].name(&self.text);
        members.len() > FEW_MEMBERS
            || (1..members.len()).any(|later| (0..later).any(|index| name(index) == name(later)))
    }

    /// Where the object that ends the text has a name more than once, puts the last of those members
    /// in the place of the first, and drops the others.
    fn merge_repeats(&mut self, start: usize, first_member: usize) {
        let members = &self.members[first_member..];
        let name = |index: usize| members[index].name(&self.text);
        let span = |index: usize| -> Range<usize> {
            let end = members.get(index + 1).map_or(self.text.len(), |next| next.start);
            members[index].start..end - 1
        };
        let mut by_name: Vec<_> = (0..members.len()).collect();
        by_name.sort_by_key(|index| name(*index));
        let mut kept = Vec::with_capacity(members.len());
        for same in by_name.chunk_by(|a, b| name(*a) == name(*b)) {
            let (earlier, last) = same.split_at(same.len() - 1);
            for index in earlier {
                self.replaced.extend_from_slice(&self.text[span(*index)]);
            }
            kept.push((same[0], last[0]));
        }
        if kept.len() < members.len() {
            kept.sort_unstable();
            let spans: Vec<_> = kept.iter().map(|(_, last)| &self.text[span(*last)]).collect();
            let merged = spans.join(&b',');
            self.text.splice(start + 1..self.text.len() - 1, merged);
        }
    }

    /// The kind of the innermost open container, and the length of its text so far.
    #[inline]
    pub fn innermost(&self) -> Option<(Kind, usize)> {
        let start = self.open.last()?.start;
        Some((Kind::of(self.text[start]), self.text.len() - start))
    }

    /// Takes the children of the innermost open container away, as a container of their own, in
    /// which a name may repeat. Its last child must be complete.
    pub fn take_children(&mut self) -> Vec<u8> {
        let Open { start, first_member } = *self.open.last().expect("a container is open");
        let closer = Kind::of(self.text[start]).delimiters()[1];
        let taken = [&self.text[start..], &[closer]].concat();
        self.text.truncate(start + 1);
        self.members.truncate(first_member);
        taken
    }

    /// Ends the innermost open container, which must be empty, and puts `value` in its place.
    pub fn end_as(&mut self, value: &[u8]) {
        let start = self.open.pop().expect("a container is open").start;
        self.text.truncate(start);
        self.text.extend_from_slice(value);
    }

    pub fn finish(self) -> Vec<u8> {
        self.text
    }
}
