//! Tracks what a dialer has sent during a handover.
//!
//! A *handover* begins when a dialer opens a stream to an existing peering with a new token. The
//! dialer may be the same cluster as before or a different one, and the acceptor cannot tell which
//! until the dialer's trust bundle arrives. Until then, the previous dialer's roots and imports
//! stay in force, so that the same cluster can reconnect without interrupting traffic.
//!
//! If the bundle names a different cluster, is rejected or does not arrive in time, the previous
//! dialer's state is deleted. Whatever the new dialer has already sent must survive that deletion,
//! because the dialer will not send it again.

use std::collections::HashSet;

/// The store keys that the new dialer has written during a handover.
#[derive(Default)]
pub(crate) struct ResentKeys {
    /// The value of `PeeringRecord::epoch`, which identifies the handover that `keys` belong to.
    epoch: u64,
    keys: HashSet<String>,
}

impl ResentKeys {
    /// Returns the keys written in `epoch`, discarding any that were recorded in another epoch.
    pub(crate) fn for_epoch(&mut self, epoch: u64) -> &mut HashSet<String> {
        if self.epoch != epoch {
            *self = Self {
                epoch,
                keys: HashSet::new(),
            };
        }
        &mut self.keys
    }
}
