//! Accepting a replica's request for the replication stream.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use thermocline_proto::rdb::Version;
use thermocline_storage::{LogReader, ReplicationId, RoleChange};

use super::{Peer, Replica, Replicas};
use crate::state::clients::Client;
use crate::state::server::Server;

/// A `PSYNC` or `SYNC` that was accepted. The replica is listed for as long as this lives.
pub struct AcceptedPsync {
    pub replica: Arc<Replica>,
    replicas: Arc<Replicas>,
    /// The stream from where the replica resumes. Without it the replica gets a full copy.
    pub resumed: Option<LogReader>,
    /// The oldest RDB version that a full copy for this replica may have.
    pub version_min: Version,
}

impl AcceptedPsync {
    /// Lists the client as a replica, and decides whether it can resume. `asked` is the id and the
    /// next offset of a `PSYNC`. This takes the execution lock.
    pub fn new(server: &Server, client: &Client, asked: Option<(&[u8], i64)>) -> Self {
        let (replication, replconf) =
            (&server.replication, client.replconf.as_deref().cloned().unwrap_or_default());
        let replica = Arc::new(Replica::new(client.mailbox.clone(), replconf, asked.is_some()));
        let stop = replication.replicas.records.take_stop(&replica);
        let may_resume = !replica.replconf.wants_no_stream && stop.is_none();
        let resumed = asked.filter(|_| may_resume).and_then(|(id, next)| {
            let (id, offset) = (ReplicationId::parse(id)?, u64::try_from(next).ok()?);
            server.store.lock().change_role(RoleChange::Serve);
            server.store.log_reader(id, offset.checked_sub(1)?, u64::MAX)
        });
        if resumed.is_some() {
            replication.totals.resumptions.fetch_add(1, Relaxed);
        } else {
            replication.totals.copies.fetch_add(1, Relaxed);
            let was_refused = asked.is_some_and(|(id, _)| !id.starts_with(b"?"));
            replication.totals.resumptions_refused.fetch_add(was_refused.into(), Relaxed);
        }
        client.mailbox.profile.set_peer(Peer::Replica);
        // Forget the last request for acknowledgements: the stream's offsets may have restarted.
        replication.replicas.asked_at.store(0, Relaxed);
        replication.replicas.all.lock().insert(client.id(), replica.clone());
        let version_min = stop.unwrap_or(Version::OLDEST);
        Self { replica, replicas: replication.replicas.clone(), resumed, version_min }
    }
}

impl Drop for AcceptedPsync {
    fn drop(&mut self) {
        self.replicas.all.lock().remove(&self.replica.mailbox.id);
    }
}
