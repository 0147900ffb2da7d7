//! What should be where, worked out without the library.

use std::collections::{BTreeMap, BTreeSet};

use meshpact::model::Health;

/// An owner, the peer that it exports to, and a service or `*`.
pub type Export = (usize, usize, &'static str);

/// An instance is known by its port, which no other has.
#[derive(Default)]
pub struct Model {
    pub instances: BTreeMap<u16, Registered>,
    pub exports: BTreeSet<Export>,
    /// Every name, and every instance, that has been exported at some time.
    names_ever: BTreeSet<(usize, usize, String)>,
    instances_ever: BTreeSet<(Export, u16)>,
    pub breaches: Vec<String>,
}

pub struct Registered {
    pub owner: usize,
    pub service: &'static str,
    pub health: Health,
}

impl Model {
    /// Call it before the clusters make the change.
    pub fn change(&mut self, change: impl FnOnce(&mut Self)) {
        change(self);
        for (owner, peer, name) in self.exports.iter().copied() {
            self.names_ever.insert((owner, peer, name.into()));
            for (port, it) in self
                .instances
                .iter()
                .filter(|(_, it)| it.owner == owner && [it.service, "*"].contains(&name))
            {
                self.names_ever.insert((owner, peer, it.service.into()));
                self.instances_ever
                    .insert(((owner, peer, it.service), *port));
            }
        }
    }

    pub fn nth_of(&self, owner: usize, nth: usize) -> Option<(u16, &'static str)> {
        let own = self.instances.iter().filter(|(_, it)| it.owner == owner);
        own.cycle().nth(nth).map(|(port, it)| (*port, it.service))
    }

    pub fn is_exported(&self, (owner, peer, service): Export) -> bool {
        [service, "*"]
            .iter()
            .any(|name| self.exports.contains(&(owner, peer, name)))
    }

    pub fn exported(&self, export @ (owner, _, service): Export) -> BTreeMap<u16, Health> {
        let own = self
            .instances
            .iter()
            .filter(|(_, it)| (it.owner, it.service) == (owner, service));
        own.filter(|_| self.is_exported(export))
            .map(|(port, it)| (*port, it.health))
            .collect()
    }

    pub fn saw_name(&mut self, owner: usize, peer: usize, name: &str) {
        if !self
            .names_ever
            .contains(&(owner, peer, name.trim_end_matches("-sidecar-proxy").into()))
        {
            self.breaches.push(format!(
                "{peer} holds {name}, which {owner} never exported to it"
            ));
        }
    }

    pub fn saw_instance(&mut self, export @ (owner, peer, service): Export, port: u16) {
        if !self.instances_ever.contains(&(export, port)) {
            self.breaches.push(format!(
                "{peer} holds {service}:{port}, which {owner} never exported to it"
            ));
        }
    }
}
