//! The payload of `FUNCTION DUMP`: for each library, an opcode and its source as a string.

use std::borrow::Cow;

use super::strings::{read_string, write_string};
use super::{open_payload, seal_payload};

const LIBRARY: u8 = 0xf5;

/// Written only by release candidates of Redis 7.0.
const EARLY_FUNCTION: u8 = 0xf6;

/// Displays as Redis's text after `ERR `.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum LibrariesError {
    #[error("DUMP payload version or checksum are wrong")]
    Seal,
    #[error("Pre-GA function format not supported")]
    Obsolete,
    #[error("given type is not a function")]
    OtherType,
    #[error("Failed loading library payload")]
    Malformed,
}

pub fn dump_libraries<'a>(sources: impl Iterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut body = Vec::new();
    for source in sources {
        body.push(LIBRARY);
        write_string(source, &mut body);
    }
    seal_payload(body)
}

/// The sources, each of which is decompressed only when it is asked for.
pub fn read_libraries(
    payload: &[u8],
) -> Result<impl Iterator<Item = Result<Cow<'_, [u8]>, LibrariesError>>, LibrariesError> {
    let mut body = open_payload(payload).ok_or(LibrariesError::Seal)?;
    Ok(std::iter::from_fn(move || {
        Some(match *body.split_off_first()? {
            LIBRARY => read_string(&mut body).ok_or(LibrariesError::Malformed),
            EARLY_FUNCTION => Err(LibrariesError::Obsolete),
            _ => Err(LibrariesError::OtherType),
        })
    }))
}
