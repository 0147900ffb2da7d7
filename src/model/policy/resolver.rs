//! The builder of `service-resolver` entries.

use std::collections::BTreeMap;

use super::{
    accessors::accessors,
    entry::{self, TypedEntry, default_is_new, typed_entry},
    fields::Fields,
    resolver_hash::HashPolicy,
};
use crate::model::{
    config::{
        locality::{BALANCE_BY_LATENCY, NEAREST_FIRST, NO_PRIORITY},
        resolver::Balancing,
    },
    name::{Pattern, SubsetName},
    target::Target,
};

const POLICY: &str = "LoadBalancer.Policy";
const LOCALITY_MODE: &str = "PrioritizeByLocality.Mode";
const FAILOVER_MODE: &str = "Policy.Mode";
const CHOICE_COUNT: &str = "LoadBalancer.LeastRequestConfig.ChoiceCount";

/// A `service-resolver` entry, which defines a service's subsets, redirect, failover, timeouts and
/// load balancing.
///
/// ```
/// use meshpact::model::policy::{Destination, ServiceResolver, Subset};
///
/// ServiceResolver::new("api")
///     .subset("v1", Subset::new().filter("Service.Meta.version == v1"))
///     .default_subset("v1")
///     .failover("*", [Destination::new().peer("east")])
///     .build()?;
/// # Ok::<_, meshpact::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ServiceResolver(Fields);

/// Some of a service's instances. See [`ServiceResolver::subset`].
#[derive(Clone, Debug)]
pub struct Subset(Fields);

/// Where a [`ServiceResolver`] redirects calls or fails over to.
///
/// A destination that names a peer or a sameness group cannot also name a subset or a partition. It
/// also cannot name both a peer and a sameness group.
#[derive(Clone, Debug)]
pub struct Destination(Fields);

typed_entry!(ServiceResolver, ServiceResolver);
default_is_new!(Subset, Destination);

impl ServiceResolver {
    /// Starts the entry of `service`. Pass a [`Target`] to name a namespace or a partition.
    pub fn new(service: impl Into<Target>) -> Self {
        Self(entry::for_service(Self::KIND, &service.into()))
    }

    accessors! {
        /// Names the subset for the calls that do not ask for one.
        default_subset, get_default_subset: text = "DefaultSubset";
        /// Sends every call to another destination, which must name a service or a sameness group.
        /// An entry cannot have both a redirect and a failover.
        redirect, get_redirect: block(Destination) = "Redirect";
        /// Limits one connection attempt, including its TLS handshake.
        connect_timeout, get_connect_timeout: timeout = "ConnectTimeout";
        /// Limits the time until the whole response has arrived, unless the request's route sets
        /// its own timeout.
        request_timeout, get_request_timeout: timeout = "RequestTimeout";
        /// Sets what [`Balancing::RingHash`] and [`Balancing::Maglev`] hash. The hashes of all the
        /// policies that apply to a call are combined.
        hash_policies, get_hash_policies: list(HashPolicy, hash_policy) =
            "LoadBalancer.HashPolicies";
        /// Sets the least number of points on the ring of [`Balancing::RingHash`], up to 262,144.
        minimum_ring_size, get_minimum_ring_size: option(u64) =
            "LoadBalancer.RingHashConfig.MinimumRingSize";
        /// Sets the greatest number of points on the ring of [`Balancing::RingHash`].
        maximum_ring_size, get_maximum_ring_size: option(u64) =
            "LoadBalancer.RingHashConfig.MaximumRingSize";
    }

    /// Sends the calls that do not ask for a subset to all of the service's instances.
    #[must_use]
    pub fn remove_default_subset(self) -> Self {
        Self(self.0.without("DefaultSubset"))
    }

    /// Defines the subset `name`, in place of any subset with that name.
    ///
    /// In a file, this field is `Subsets`.
    #[must_use]
    pub fn subset(self, name: &str, subset: Subset) -> Self {
        Self(self.0.with_keyed_block("Subsets", name, subset.0))
    }

    /// Removes the subset `name`, if there is one. If `name` is malformed, the entry fails to
    /// build with `Invalid`.
    #[must_use]
    pub fn remove_subset(self, name: &str) -> Self {
        let check = |name: &str| name.parse::<SubsetName>().map(drop);
        Self(self.0.without_checked_key("Subsets", name, check))
    }

    /// Returns the subsets by name.
    pub fn get_subsets(&self) -> BTreeMap<&str, Subset> {
        let blocks = self.0.keyed_blocks("Subsets");
        blocks.map(|(name, block)| (name, Subset(block))).collect()
    }

    /// Sets where calls go, in order, when `subset` has no working endpoint. Pass `*` for the whole
    /// service and any of its subsets. A destination that names a sameness group must be the only
    /// one in `to`.
    ///
    /// In a file, this field is `Failover`.
    #[must_use]
    pub fn failover(self, subset: &str, to: impl IntoIterator<Item = Destination>) -> Self {
        Self(
            self.0
                .with_keyed_block("Failover", subset, failover_block(to)),
        )
    }

    /// Works as [`failover`](Self::failover) does, but uses `subset` and all the destinations in `to`
    /// at once. Calls go to whichever endpoint is fastest, by [`Balancing::PeakEwma`].
    ///
    /// In a file, this is a `Failover` whose `Policy.Mode` is `balance-by-latency`.
    #[must_use]
    pub fn balance_across(self, subset: &str, to: impl IntoIterator<Item = Destination>) -> Self {
        let block = failover_block(to).with(FAILOVER_MODE, BALANCE_BY_LATENCY);
        Self(self.0.with_keyed_block("Failover", subset, block))
    }

    /// Returns whether the failover of `subset` was set by [`balance_across`](Self::balance_across).
    pub fn balances_across(&self, subset: &str) -> bool {
        self.0.keyed_blocks("Failover").any(|(name, block)| {
            name == subset && block.text(FAILOVER_MODE) == Some(BALANCE_BY_LATENCY)
        })
    }

    /// Sets whether callers prefer the instances in their own zone, and then those in their own
    /// region. A caller needs a [locality](crate::Workload::set_locality) for that.
    ///
    /// In a file, this field is `PrioritizeByLocality.Mode`.
    #[must_use]
    pub fn prioritize_by_locality(self, enabled: impl Into<Option<bool>>) -> Self {
        Self(with_locality_mode(self.0, enabled.into()))
    }

    /// Returns what [`prioritize_by_locality`](Self::prioritize_by_locality) sets.
    pub fn get_prioritize_by_locality(&self) -> Option<bool> {
        locality_mode(&self.0)
    }

    /// Removes the failover of `subset`, which may be `*`, if there is one. If `subset` is
    /// malformed, the entry fails to build with `Invalid`.
    #[must_use]
    pub fn remove_failover(self, subset: &str) -> Self {
        let check = |subset: &str| subset.parse::<Pattern<SubsetName>>().map(drop);
        Self(self.0.without_checked_key("Failover", subset, check))
    }

    /// Returns the failover destinations in order, by subset name or `*`.
    pub fn get_failover(&self) -> BTreeMap<&str, Vec<Destination>> {
        let blocks = self.0.keyed_blocks("Failover");
        blocks
            .map(|(subset, block)| (subset, failover_destinations(block)))
            .collect()
    }

    /// Sets how callers choose among the service's endpoints. The default is round robin.
    /// Hash policies and ring sizes are removed if the new algorithm cannot use them.
    ///
    /// In a file, this field is `LoadBalancer`.
    #[must_use]
    pub fn balancing(self, balancing: Balancing) -> Self {
        let fields = match balancing {
            Balancing::RingHash => self.0.without("LoadBalancer.LeastRequestConfig"),
            Balancing::Maglev => self
                .0
                .without("LoadBalancer.LeastRequestConfig")
                .without("LoadBalancer.RingHashConfig"),
            _ => self.0.without("LoadBalancer"),
        };
        Self(match balancing {
            Balancing::RoundRobin => fields,
            Balancing::Random => fields.with(POLICY, "random"),
            Balancing::RingHash => fields.with(POLICY, "ring_hash"),
            Balancing::Maglev => fields.with(POLICY, "maglev"),
            Balancing::PeakEwma => fields.with(POLICY, "peak_ewma"),
            Balancing::LeastRequest(choices) => fields
                .with(POLICY, "least_request")
                .with(CHOICE_COUNT, choices),
        })
    }

    /// Returns what [`balancing`](Self::balancing) sets.
    pub fn get_balancing(&self) -> Balancing {
        match self.0.text(POLICY) {
            Some("random") => Balancing::Random,
            Some("ring_hash") => Balancing::RingHash,
            Some("maglev") => Balancing::Maglev,
            Some("peak_ewma") => Balancing::PeakEwma,
            Some("least_request") => {
                Balancing::least_request(self.0.get(CHOICE_COUNT).unwrap_or(0))
            }
            _ => Balancing::RoundRobin,
        }
    }
}

pub(super) fn with_locality_mode(fields: Fields, enabled: Option<bool>) -> Fields {
    let mode = enabled.map(|enabled| if enabled { NEAREST_FIRST } else { NO_PRIORITY });
    fields.with(LOCALITY_MODE, mode)
}

pub(super) fn locality_mode(fields: &Fields) -> Option<bool> {
    fields.text(LOCALITY_MODE).map(|mode| mode == NEAREST_FIRST)
}

/// Returns the `Failover` block that lists `destinations`.
fn failover_block(destinations: impl IntoIterator<Item = Destination>) -> Fields {
    let destinations = Vec::from_iter(destinations);
    match destinations.as_slice() {
        // A file names a sameness group in the block itself, and not in its `Targets`.
        [only] if only.get_sameness_group().is_some() => only.0.clone(),
        _ => Fields::new().with_list("Targets", destinations.into_iter().map(|to| to.0)),
    }
}

/// Returns the destinations of one `Failover` block. The block has either the fields of a single
/// destination, or a list of `Targets` and a default `Namespace` for them.
fn failover_destinations(block: Fields) -> Vec<Destination> {
    if block.json_at("Targets").is_none() {
        return vec![Destination(block.without("Policy"))];
    }
    let inherit_namespace = |target: Fields| match target.text("Namespace") {
        Some(_) => target,
        None => target.with("Namespace", block.text("Namespace")),
    };
    let targets = block.list("Targets").map(inherit_namespace);
    targets.map(Destination).collect()
}

impl Subset {
    /// Starts a subset that includes every instance.
    pub fn new() -> Self {
        Self(Fields::new())
    }

    accessors! {
        /// Selects the instances with a filter expression, such as `Service.Meta.version == v2`.
        filter, get_filter: text = "Filter";
        /// Sets whether the subset excludes the instances whose health is warning. Critical
        /// instances are always excluded.
        only_passing, get_only_passing: value(bool) = "OnlyPassing";
    }
}

impl Destination {
    /// Starts from the resolver's own service. At least one field must be set.
    pub fn new() -> Self {
        Self(Fields::new())
    }

    accessors! {
        /// Names the service.
        service, get_service: text = "Service";
        /// Names a subset of the service.
        subset, get_subset: text = "ServiceSubset";
        /// Sets the service's namespace.
        namespace, get_namespace: text = "Namespace";
        /// Selects the service in another partition.
        partition, get_partition: text = "Partition";
        /// Selects the service that a peer exports.
        peer, get_peer: text = "Peer";
        /// Selects the service in the members of a sameness group, in the group's order.
        sameness_group, get_sameness_group: text = "SamenessGroup";
    }
}
