//! The limit on a name: that of a key, a field, a member, a consumer or its group.
//!
//! A value of any size is stored in chunks. A name is compared and hashed whole, and is held up to
//! twelve times on its way to the disk, so a huge one would take the process beyond `maxmemory`.

use thermocline_proto::request::Request;

use super::{Categories, Command, Outcome};
use crate::settings::MAXMEMORY_MIN;
use crate::state::server::Server;

/// A name may take this fraction of `maxmemory`.
const NAME_MEMORY_SHARE: u64 = 32;

impl Command {
    /// Fails if the request has a name beyond the limit.
    #[inline]
    pub(super) fn check_names(&self, server: &Server, request: Request<'_>) -> Outcome {
        if request.encoded_len_bound() as u64 <= MAXMEMORY_MIN / NAME_MEMORY_SHARE {
            return Ok(());
        }
        self.check_long_request(server.settings().maxmemory / NAME_MEMORY_SHARE, request)
    }

    #[cold]
    fn check_long_request(&self, limit: u64, request: Request<'_>) -> Outcome {
        let is_too_long = |name: &[u8]| name.len() as u64 > limit;
        let subjects = self.subjects.unwrap_or(Categories::empty());
        let of_members = Categories::SET | Categories::SORTEDSET | Categories::GEO;
        let has_long_element = if subjects.contains(Categories::HASH) && self.grows_data() {
            // These end with pairs of a field and its value.
            request.iter().rev().skip(1).step_by(2).any(is_too_long)
        } else {
            subjects.intersects(of_members | Categories::HASH | Categories::STREAM)
                && self.name != "xadd"
                && request.iter().any(is_too_long)
        };
        if has_long_element || self.keys.iter().flat_map(|keys| keys.of(request)).any(is_too_long) {
            let share = format!("1/{NAME_MEMORY_SHARE} of maxmemory ({limit} bytes)");
            return Err(format!("ERR a key, field or member may take only {share}").into());
        }
        Ok(())
    }
}
