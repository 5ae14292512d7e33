//! The payload of `FUNCTION DUMP`: for each library, an opcode and its source as a string.

use super::{Payload, PayloadWriter, Version, codes};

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

pub fn dump_libraries<'a>(mut sources: impl Iterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut payload = PayloadWriter::new(Vec::new(), Version::FOR_LIBRARIES);
    let written = sources.try_for_each(|source| {
        payload.0.buffer.push(codes::LIBRARY);
        payload.0.string(source)
    });
    written.and_then(|()| payload.finish()).expect("writing to memory cannot fail")
}

/// The sources, each of which is decompressed only when it is asked for.
pub fn read_libraries(
    payload: &[u8],
) -> Result<impl Iterator<Item = Result<Vec<u8>, LibrariesError>>, LibrariesError> {
    let mut input = Payload::open(payload).ok_or(LibrariesError::Seal)?.0.input;
    Ok(std::iter::from_fn(move || {
        Some(match input.byte().ok()? {
            codes::LIBRARY => input.owned_string().map_err(|_| LibrariesError::Malformed),
            codes::FUNCTION_EARLY => Err(LibrariesError::Obsolete),
            _ => Err(LibrariesError::OtherType),
        })
    }))
}
