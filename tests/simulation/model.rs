//! What should be where, worked out without the library.

use std::collections::{BTreeMap, BTreeSet};

use meshpact::model::Health;

/// An owner, the peer that it exports to, and a service or `*`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Export {
    pub owner: usize,
    pub peer: usize,
    pub service: &'static str,
}

impl Export {
    pub fn new(owner: usize, peer: usize, service: &'static str) -> Self {
        Self {
            owner,
            peer,
            service,
        }
    }
}

/// An instance is known by its port, which no other has.
#[derive(Default)]
pub struct Model {
    pub instances: BTreeMap<u16, ModelInstance>,
    pub exports: BTreeSet<Export>,
    /// Every name, and every instance, that has been exported at some time.
    exported_names_history: BTreeSet<(usize, usize, String)>,
    exported_instances_history: BTreeSet<(Export, u16)>,
    pub violations: Vec<String>,
}

pub struct ModelInstance {
    pub owner: usize,
    pub service: &'static str,
    pub health: Health,
}

impl Model {
    /// Call it before the clusters make the change.
    pub fn change(&mut self, change: impl FnOnce(&mut Self)) {
        change(self);
        for Export {
            owner,
            peer,
            service: name,
        } in self.exports.iter().copied()
        {
            self.exported_names_history
                .insert((owner, peer, name.into()));
            for (port, instance) in self.instances.iter().filter(|(_, instance)| {
                instance.owner == owner && [instance.service, "*"].contains(&name)
            }) {
                self.exported_names_history
                    .insert((owner, peer, instance.service.into()));
                self.exported_instances_history
                    .insert((Export::new(owner, peer, instance.service), *port));
            }
        }
    }

    pub fn nth_instance(&self, owner: usize, nth: usize) -> Option<(u16, &'static str)> {
        let owned = self
            .instances
            .iter()
            .filter(|(_, instance)| instance.owner == owner);
        owned
            .cycle()
            .nth(nth)
            .map(|(port, instance)| (*port, instance.service))
    }

    pub fn is_exported(&self, export: Export) -> bool {
        [export.service, "*"]
            .into_iter()
            .any(|service| self.exports.contains(&Export { service, ..export }))
    }

    pub fn exported_instances(&self, export: Export) -> BTreeMap<u16, Health> {
        let owned = self.instances.iter().filter(|(_, instance)| {
            (instance.owner, instance.service) == (export.owner, export.service)
        });
        owned
            .filter(|_| self.is_exported(export))
            .map(|(port, instance)| (*port, instance.health))
            .collect()
    }

    pub fn check_imported_name(&mut self, owner: usize, peer: usize, name: &str) {
        if !self.exported_names_history.contains(&(
            owner,
            peer,
            name.trim_end_matches("-sidecar-proxy").into(),
        )) {
            self.violations.push(format!(
                "{peer} holds {name}, which {owner} never exported to it"
            ));
        }
    }

    pub fn check_imported_instance(&mut self, export: Export, port: u16) {
        let Export {
            owner,
            peer,
            service,
        } = export;
        if !self.exported_instances_history.contains(&(export, port)) {
            self.violations.push(format!(
                "{peer} holds {service}:{port}, which {owner} never exported to it"
            ));
        }
    }
}
