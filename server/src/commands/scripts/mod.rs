//! Scripts and functions.

pub mod eval;
pub mod function;

use crate::state::command::{Categories, Group};

pub const GROUP: Group = Group {
    name: "scripting",
    title: "Scripts and functions",
    categories: Categories::SCRIPTING,
    commands: &[eval::COMMANDS, function::COMMANDS],
    primary_only: &[],
    data_type: None,
};
