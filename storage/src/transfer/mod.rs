//! One key to and from Redis's RDB format. Memory holds a workspace and a few elements, however
//! large the value is.

mod load;
mod save;
#[cfg(test)]
mod tests;

use std::io;

use thermocline_proto::rdb;

use crate::error::Stop;

#[derive(Debug)]
pub enum TransferError {
    Stop(Stop),
    /// The RDB is not valid, or its source or sink has failed.
    Rdb(rdb::Error),
}

pub(crate) type Transfer<T = ()> = Result<T, TransferError>;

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
