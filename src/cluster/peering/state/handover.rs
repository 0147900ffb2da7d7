//! Tracks which imports a peer has sent again after it has used a new token.

use std::collections::HashSet;

/// The records that the holder of a new token has sent, while its predecessor's may still be there.
#[derive(Default)]
pub(crate) struct ResentKeys {
    epoch: u64,
    keys: HashSet<String>,
}

impl ResentKeys {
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
