//! What the server remembers about one connection.

pub struct Client {
    pub id: u64,
    pub name: Option<Vec<u8>>,
    /// No further request is run, and the connection closes once its replies are sent.
    pub is_closing: bool,
}

impl Client {
    pub fn new(id: u64) -> Self {
        Self { id, name: None, is_closing: false }
    }
}
