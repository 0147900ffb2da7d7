//! The reference model: what each cluster should have imported, computed without the library.

use std::collections::{BTreeMap, BTreeSet};

use meshpact::model::Health;

/// An export from the cluster `owner` to the cluster `peer`. `service` may be the wildcard `*`.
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

/// The expected state of all clusters.
#[derive(Default)]
pub struct Model {
    /// The registered instances, keyed by port. Every instance in a simulation has a unique port.
    pub instances: BTreeMap<u16, ModelInstance>,
    pub exports: BTreeSet<Export>,
    /// Every `(owner, peer, service name)` that has ever been exported.
    exported_names_history: BTreeSet<(usize, usize, String)>,
    /// Every instance, identified by its port, that has ever been exported.
    exported_instances_history: BTreeSet<(Export, u16)>,
    /// A description of each import that a cluster should never have had.
    pub violations: Vec<String>,
}

pub struct ModelInstance {
    pub owner: usize,
    pub service: &'static str,
    pub health: Health,
}

impl Model {
    /// Applies `change`, and adds everything that is now exported to the histories. Call this
    /// before changing the clusters, or a valid import could be reported as a violation.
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

    /// Returns the port and service of the `nth` instance of `owner`, wrapping around at the end.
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

    /// Returns whether `export` is in effect, either by name or through a wildcard.
    pub fn is_exported(&self, export: Export) -> bool {
        [export.service, "*"]
            .into_iter()
            .any(|service| self.exports.contains(&Export { service, ..export }))
    }

    /// Returns the health of each instance that the peer should import under `export`, by port.
    pub fn exported_instances(&self, export: Export) -> BTreeMap<u16, Health> {
        let owned = self.instances.iter().filter(|(_, instance)| {
            (instance.owner, instance.service) == (export.owner, export.service)
        });
        owned
            .filter(|_| self.is_exported(export))
            .map(|(port, instance)| (*port, instance.health))
            .collect()
    }

    /// Records a violation if `owner` has never exported the service `name` to `peer`.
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

    /// Records a violation if the instance on `port` has never been exported under `export`.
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
