//! Carries backends over from one version of a route table to the next.
//!
//! A backend must survive for as long as its endpoint is unchanged, because it holds connections and
//! ejection state. And a change to one instance of a large service should not cost the work of building
//! every other instance's endpoint again.

use std::{collections::HashMap, sync::Arc};

use super::{
    backend::Backend,
    discovery::{LocalCluster, is_in_subset},
    endpoint::Endpoint,
    inputs::RoutingInputs,
};
use crate::{
    model::{Instance, Protocol, instance::Instances},
    policy::{chain::Destination, config_snapshot::ConfigReader},
    runtime::persistent_map::differing_ranges,
};

/// For this many lookups, searching the previous backends is cheaper than indexing them.
const LOOKUPS_WITHOUT_INDEX: usize = 8;

/// The backends that one compilation can reuse.
pub(super) struct BackendCache<'a, P> {
    /// The backends of the previous table, until they are moved into `indexed`.
    unindexed: Vec<&'a Arc<Backend<P>>>,
    /// The backends created so far, so that each endpoint has only one.
    indexed: HashMap<Endpoint, Arc<Backend<P>>>,
    lookups: usize,
    previous: &'a [LocalBackends<P>],
    /// The local destinations of the new table, which it keeps for the next compilation.
    pub(super) destinations: Vec<LocalBackends<P>>,
}

/// The backends of one destination in the caller's own partition.
pub(super) struct LocalBackends<P> {
    destination: Destination,
    protocol: Protocol,
    instances: Arc<Instances>,
    /// The backend of each of `instances`, or `None` if that instance takes no calls.
    backends: Vec<Option<Arc<Backend<P>>>>,
}

impl<'a, P: Default> BackendCache<'a, P> {
    pub(super) fn new(
        backends: impl Iterator<Item = &'a Arc<Backend<P>>>,
        previous: &'a [LocalBackends<P>],
    ) -> Self {
        Self {
            unindexed: backends.collect(),
            indexed: HashMap::new(),
            lookups: 0,
            previous,
            destinations: Vec::new(),
        }
    }

    /// Returns the backend of `endpoint`, with the endpoint's current labels.
    pub(super) fn get_or_create(&mut self, endpoint: Endpoint) -> Arc<Backend<P>> {
        self.lookups += 1;
        if self.lookups == LOOKUPS_WITHOUT_INDEX {
            let backends = self.unindexed.drain(..);
            self.indexed
                .extend(backends.map(|backend| (backend.endpoint.clone(), backend.clone())));
        }
        let labels = endpoint.labels.0.clone();
        let create = |endpoint: &Endpoint| Arc::new(Backend::new(endpoint.clone()));
        let backend = match self
            .unindexed
            .iter()
            .find(|backend| backend.endpoint == endpoint)
        {
            Some(backend) => backend,
            None => &*self.indexed.entry(endpoint).or_insert_with_key(create),
        };
        *backend.labels.lock() = labels;
        backend.clone()
    }

    /// Returns the backends of `destination`, which must be in the caller's own partition. Only the
    /// instances that have changed since the previous table are looked at.
    pub(super) fn local_backends(
        &mut self,
        inputs: &RoutingInputs<'_>,
        local: &LocalCluster,
        destination: &Destination,
    ) -> Vec<Arc<Backend<P>>> {
        let instances = inputs.mesh_instances(&destination.service);
        let protocol = inputs.protocol(&destination.service);
        let is_same =
            |it: &&LocalBackends<P>| it.destination == *destination && it.protocol == protocol;
        let previous = self.destinations.iter().chain(self.previous).find(is_same);
        let (removed, added) =
            differing_ranges(previous.map_or(&[][..], |it| &it.instances), &instances);
        let mut backends = previous.map(|it| it.backends.clone()).unwrap_or_default();

        let endpoint = local.local_endpoint(destination, protocol);
        let backend = |instance: &Arc<Instance>| {
            let takes_calls = instance.weight() > 0 && is_in_subset(instance, destination);
            let endpoint = takes_calls.then(|| endpoint(instance).ok())??;
            Some(self.get_or_create(endpoint))
        };
        backends.splice(
            removed,
            Vec::from_iter(instances[added].iter().map(backend)),
        );
        let mut usable = Vec::with_capacity(backends.len());
        usable.extend(backends.iter().flatten().cloned());
        if !self.destinations.iter().any(|it| is_same(&it)) {
            self.destinations.push(LocalBackends {
                destination: destination.clone(),
                protocol,
                instances,
                backends,
            });
        }
        usable
    }
}
