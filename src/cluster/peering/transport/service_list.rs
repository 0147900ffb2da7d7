//! The list of services that a peer last sent on one stream, which decides which imports are deleted.
//!
//! The peer sends the list again for every new name. Only the part that differs is decoded, and only
//! the imports that the change can affect are looked at.

use std::collections::{HashMap, HashSet};

use bytes::Bytes;

use crate::{
    cluster::peering::{
        protocol::wire::decode,
        state::{import_table::ImportTable, record::PeeringKey},
    },
    runtime::{error::Result, persistent_map::differing_ranges},
};

/// The peer's latest service list.
pub(super) struct ServiceList {
    peering: PeeringKey,
    payload: Bytes,
    /// The names in `payload`, each parsed or `None` if it is invalid.
    names: Vec<Option<ListedService>>,
    /// The store keys of the listed services and of their sidecars, with how often each is listed.
    listed_keys: HashMap<String, usize>,
    /// The store keys that may hold an import which is not listed. `None` means any key, because
    /// nothing is known about the imports of earlier streams.
    suspects: Option<HashSet<String>>,
}

struct ListedService {
    qualified_name: String,
    store_keys: [String; 2],
}

impl ServiceList {
    pub(super) fn new(peering: PeeringKey) -> Self {
        Self {
            peering,
            payload: Bytes::new(),
            names: Vec::new(),
            listed_keys: HashMap::new(),
            suspects: None,
        }
    }

    pub(super) fn payload(&self) -> &Bytes {
        &self.payload
    }

    /// Replaces the list. An invalid name is skipped rather than failing the whole list, because the
    /// list must still take effect for the other services.
    pub(super) fn update(&mut self, payload: Bytes) -> Result<()> {
        let new_names = decode::list(&payload)?;
        let (removed, added) = differing_ranges(&decode::list(&self.payload)?, &new_names);
        let added: Vec<_> = new_names[added]
            .iter()
            .map(|name| self.parse(name))
            .collect();
        for key in added.iter().flatten().flat_map(|name| &name.store_keys) {
            *self.listed_keys.entry(key.clone()).or_default() += 1;
        }
        let removed = self.names.splice(removed, added).flatten();
        for key in removed.flat_map(|name| name.store_keys) {
            let count = self.listed_keys.remove(&key).unwrap_or_default();
            if count > 1 {
                self.listed_keys.insert(key, count - 1);
            } else if let Some(suspects) = &mut self.suspects {
                suspects.insert(key);
            }
        }
        self.payload = payload;
        Ok(())
    }

    pub(super) fn qualified_names(&self) -> Vec<&str> {
        let names = self.names.iter().flatten();
        names.map(|name| name.qualified_name.as_str()).collect()
    }

    pub(super) fn lists_key(&self, key: &str) -> bool {
        self.listed_keys.contains_key(key)
    }

    /// Notes that an import is about to be stored at `key`, which the next list may not name.
    pub(super) fn note_stored(&mut self, key: &str) {
        if !self.lists_key(key) {
            // An unlisted import is rare, and a peer must not be able to make the set grow.
            self.suspects = None;
        }
    }

    /// Returns the store keys that may hold unlisted imports, or `None` if any key may. The caller
    /// must delete those imports.
    pub(super) fn take_suspects(&mut self) -> Option<HashSet<String>> {
        self.suspects.replace(HashSet::new())
    }

    fn parse(&self, name: &[u8]) -> Option<ListedService> {
        let service = self
            .peering
            .scope()
            .parse_qualified_name(str::from_utf8(name).ok()?)
            .ok()?;
        let sidecar = service.with_name(service.name.sidecar());
        Some(ListedService {
            qualified_name: service.qualified_name(),
            store_keys: [service, sidecar]
                .map(|name| ImportTable::record_key(&self.peering, &name)),
        })
    }
}
