//! The crate-internal accessors through which the data plane and the server use a [`Mesh`].
//!
//! Each component takes the individual parts that it needs when it is built, and keeps only those.
//! A `…_part` method returns the trait object itself, whose methods take the partition as an
//! argument. The corresponding public handle, such as [`Mesh::catalog`], is bound to this mesh's
//! partition instead.

use std::sync::Arc;

use super::{
    Mesh, Origin, dialer::Dialer, effective_exports::EffectiveExports, issuer::Issuer,
    refusals::Refusals,
};
use crate::{
    model::{Action, ConfigKind, Partition},
    parts::{
        catalog::Catalog, collector::TrafficCollector, config::Config, exports::Exports,
        identity::Identity, intentions::Intentions, peering_streams::PeeringStreamRoutes,
        peerings::Peerings,
    },
    runtime::{budget::Budget, lifecycle::Lifecycle, limits::Limits},
};

impl Mesh {
    /// Returns the partition that this mesh is bound to.
    pub(crate) fn partition_name(&self) -> &Partition {
        &self.partition
    }

    /// Returns the budget for the traffic that other services send to this mesh's workloads.
    pub(crate) fn caller_budget(&self) -> &Budget {
        &self.environment.caller_budget
    }

    /// Returns the budget for the calls that this mesh's workloads make themselves.
    pub(crate) fn own_budget(&self) -> &Budget {
        &self.environment.own_budget
    }

    /// Returns the default action of the intentions that are derived from config entries.
    pub(crate) fn default_policy(&self) -> Action {
        self.environment.default_policy
    }

    pub(crate) fn dialer(&self) -> &Dialer {
        &self.environment.dialer
    }

    pub(crate) fn limits(&self) -> &Limits {
        &self.environment.limits
    }

    /// Returns the lifecycle under which workloads and proxies run. It is usually that of the
    /// `Cluster` or `Remote` that this mesh came from.
    pub(crate) fn lifecycle(&self) -> &Lifecycle {
        &self.environment.lifecycle
    }

    /// Returns the record of which watches are failing because the control plane refuses this
    /// process's ACL token.
    pub(crate) fn refusals(&self) -> &Refusals {
        &self.environment.refusals
    }

    pub(crate) fn catalog_part(&self) -> &Arc<dyn Catalog> {
        &self.parts.catalog
    }

    pub(crate) fn config_part(&self) -> &Arc<dyn Config> {
        &self.parts.config
    }

    pub(crate) fn identity_part(&self) -> &Arc<dyn Identity> {
        &self.parts.identity
    }

    /// Returns the source of the keys and certificates of this mesh's own workloads.
    pub(crate) fn issuer(&self) -> Issuer {
        Issuer::new(
            self.parts.identity.clone(),
            self.environment.key_source.clone(),
        )
    }

    pub(crate) fn intentions_part(&self) -> &Arc<dyn Intentions> {
        &self.parts.intentions
    }

    pub(crate) fn exports_part(&self) -> &Arc<dyn Exports> {
        &self.parts.exports
    }

    pub(crate) fn effective_exports(&self) -> &Arc<EffectiveExports> {
        &self.effective_exports
    }

    pub(crate) fn peerings_part(&self) -> &Arc<dyn Peerings> {
        &self.parts.peerings
    }

    pub(crate) fn streams_part(&self) -> Option<&Arc<dyn PeeringStreamRoutes>> {
        self.parts.stream_routes.as_ref()
    }

    pub(crate) fn collector_part(&self) -> Option<&Arc<dyn TrafficCollector>> {
        self.parts.traffic_collector.as_ref()
    }

    /// Returns whether config entries of `kind` take effect. The entries have no effect if the host
    /// application has replaced the part that would read them.
    pub(crate) fn reads_entries_of(&self, kind: ConfigKind) -> bool {
        match kind {
            ConfigKind::ServiceIntentions => {
                self.environment.intentions_origin != Origin::Independent
            }
            ConfigKind::ExportedServices => self.environment.exports_origin != Origin::Independent,
            _ => true,
        }
    }
}
