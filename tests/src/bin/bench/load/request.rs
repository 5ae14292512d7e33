//! Commands, encoded into buffers that are reused.

/// A command's name and arguments.
pub type Command = Vec<Vec<u8>>;

pub trait Argument {
    fn write(&self, out: &mut Vec<u8>);

    fn to_vec(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.write(&mut bytes);
        bytes
    }
}

impl Argument for &str {
    fn write(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(self.as_bytes());
    }
}

impl Argument for &[u8] {
    fn write(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(self);
    }
}

impl Argument for u64 {
    fn write(&self, out: &mut Vec<u8>) {
        itoa::Buffer::new().format(*self).write(out);
    }
}

/// Two parts, joined.
impl<A: Argument, B: Argument> Argument for (A, B) {
    fn write(&self, out: &mut Vec<u8>) {
        self.0.write(out);
        self.1.write(out);
    }
}

#[derive(Default)]
pub struct Request {
    count: u64,
    body: Vec<u8>,
    scratch: Vec<u8>,
    /// The commands that have been ended, and how many they are.
    frames: Vec<u8>,
    commands: u64,
}

impl Request {
    pub fn arg(&mut self, argument: impl Argument) -> &mut Self {
        self.scratch.clear();
        argument.write(&mut self.scratch);
        ("$", (self.scratch.len() as u64, "\r\n")).write(&mut self.body);
        self.body.extend_from_slice(&self.scratch);
        "\r\n".write(&mut self.body);
        self.count += 1;
        self
    }

    /// Starts the next command, unless this one has no arguments yet.
    pub fn end_command(&mut self) {
        if self.count > 0 {
            ("*", (self.count, "\r\n")).write(&mut self.frames);
            self.frames.append(&mut self.body);
            self.count = 0;
            self.commands += 1;
        }
    }

    pub(super) fn commands(&self) -> u64 {
        self.commands
    }

    /// Swaps the ended commands into the empty `out`, and returns how many they are.
    pub fn take(&mut self, out: &mut Vec<u8>) -> u64 {
        std::mem::swap(&mut self.frames, out);
        std::mem::take(&mut self.commands)
    }
}
