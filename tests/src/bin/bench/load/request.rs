//! Commands, encoded into buffers that are reused.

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

    /// Moves the command's frame to `out`, and starts the next.
    pub(super) fn finish(&mut self, out: &mut Vec<u8>) {
        ("*", (self.count, "\r\n")).write(out);
        out.append(&mut self.body);
        self.count = 0;
    }
}
