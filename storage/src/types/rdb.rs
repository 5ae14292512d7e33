//! What the types share in reading and writing Redis's RDB format.

use std::io;

use thermocline_proto::rdb::{self, Piece};

use crate::base::error::Stop;
use crate::base::units::Millis;
use crate::engine::entry::Entry;
use crate::engine::txn::Txn;

#[derive(Debug)]
pub enum TransferError {
    Stop(Stop),
    /// The RDB is not valid, or its source or sink has failed.
    Rdb(rdb::Error),
}

pub type Transfer<T = ()> = Result<T, TransferError>;

impl From<Stop> for TransferError {
    #[inline]
    fn from(stop: Stop) -> Self {
        Self::Stop(stop)
    }
}

impl From<rdb::Error> for TransferError {
    fn from(error: rdb::Error) -> Self {
        Self::Rdb(error)
    }
}

impl From<io::Error> for TransferError {
    fn from(error: io::Error) -> Self {
        Self::Rdb(error.into())
    }
}

/// Ends the load of a collection by setting its deadline. Fails if `len` is `None`, which is how a
/// builder reports a repeated name.
pub(super) fn finish_load(
    txn: &mut Txn<'_>,
    entry: &mut Entry,
    len: Option<u64>,
    deadline: Option<Millis>,
) -> Transfer {
    if len.is_none() {
        return Err(
            rdb::Error::inconsistent(entry.name(), "a member or a field comes twice").into()
        );
    }
    if deadline.is_some() {
        entry.set_deadline(txn, deadline)?;
    }
    Ok(())
}

/// Panics: the RDB reader passes a type only the kinds of piece that belong to it.
pub(super) fn misplaced(piece: Piece<'_>) -> ! {
    unreachable!("{piece:?} is no part of a value of this kind")
}
