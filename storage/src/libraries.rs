//! The sources of function libraries. They belong to no database, so a flush leaves them alone.
//!
//! ```text
//! Elements  collection 0 | name   source
//! Elements  collection 0          version (8)
//! ```

use crate::error::{Result, Stop};
use crate::hot::OnDisk;
use crate::row::{Id, RowKey, Slice, Value, read_u64};
use crate::txn::Txn;

/// Below the first id that is ever allocated.
pub(crate) const LIBRARIES: Id = 0;

impl Txn<'_> {
    /// A number that differs whenever the libraries do, even across a rollback.
    pub fn libraries_version(&mut self) -> Result<u64> {
        Ok(self.get(&RowKey::collection(LIBRARIES))?.map_or(0, |version| read_u64(&version)))
    }

    /// Every name with its source. The transaction runs alone from here on.
    pub fn libraries(&mut self) -> Result<Vec<(Vec<u8>, Slice)>> {
        self.run_alone();
        self.scan_libraries()
    }

    pub(crate) fn scan_libraries(&mut self) -> Result<Vec<(Vec<u8>, Slice)>> {
        let (prefix, mut libraries) = (RowKey::collection(LIBRARIES), Vec::new());
        self.scan_all(&prefix, |_, row, source| {
            if row != prefix {
                libraries.push((row[prefix.len()..].to_vec(), source.into()));
            }
            Ok::<_, Stop>(())
        })?;
        Ok(libraries)
    }

    /// Saves or deletes a library, and returns the new version. Neither name nor source is empty.
    pub fn set_library(&mut self, name: &[u8], source: Option<&[u8]>) -> Result<u64> {
        // Not the transaction's own randomness, which a retry repeats.
        let (prefix, version) = (RowKey::collection(LIBRARIES), fastrand::u64(1..));
        self.put(
            &prefix.join(&[name]),
            source.map_or(Value::ABSENT, Value::from),
            OnDisk::Unknown,
        )?;
        self.put(&prefix, Value::from_parts(&[&version.to_be_bytes()]), OnDisk::Unknown)?;
        Ok(version)
    }
}
