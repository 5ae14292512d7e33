//! What the commands of several collection types share.

pub mod algebra;
pub mod ordered;
pub mod random;
pub mod scan;
pub mod stored;
pub mod ties;
