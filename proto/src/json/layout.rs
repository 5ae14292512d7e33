//! Spaces out canonical text, as the options of `JSON.GET` ask.

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Spacing<'a> {
    /// Starts a line, once for each level.
    pub indent: &'a [u8],
    pub newline: &'a [u8],
    /// Follows a member's name and its colon.
    pub space: &'a [u8],
}

/// Takes a value's text in pieces that may end anywhere.
pub struct Layout<'a> {
    spacing: Spacing<'a>,
    depth: usize,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Outside,
    /// Right after an opening bracket, where it is not known yet whether the container is empty.
    Opened,
    InString,
    InEscape,
}

impl<'a> Layout<'a> {
    #[inline]
    pub fn new(spacing: Spacing<'a>) -> Self {
        Self { spacing, depth: 0, state: State::Outside }
    }

    #[inline]
    pub fn push<E>(
        &mut self,
        text: &[u8],
        out: &mut impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let Spacing { indent, newline, space } = self.spacing;
        if indent.is_empty() && newline.is_empty() && space.is_empty() {
            return out(text);
        }
        for byte in text {
            let is_closing = matches!(byte, b']' | b'}');
            let before = self.state;
            self.state = match (before, byte) {
                (State::InString, b'"') => State::Outside,
                (State::InString, b'\\') => State::InEscape,
                (State::InString | State::InEscape, _) | (_, b'"') => State::InString,
                (_, b'[' | b'{') => State::Opened,
                _ => State::Outside,
            };
            if before == State::Opened && !is_closing {
                self.depth += 1;
                self.break_line(out)?;
            } else if before == State::Outside && is_closing {
                self.depth -= 1;
                self.break_line(out)?;
            }
            out(std::slice::from_ref(byte))?;
            match (before, byte) {
                (State::Outside, b',') => self.break_line(out)?,
                (State::Outside, b':') => out(space)?,
                _ => {}
            }
        }
        Ok(())
    }

    fn break_line<E>(&self, out: &mut impl FnMut(&[u8]) -> Result<(), E>) -> Result<(), E> {
        out(self.spacing.newline)?;
        (0..self.depth).try_for_each(|_| out(self.spacing.indent))
    }
}
