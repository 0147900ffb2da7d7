//! The `service-resolver` config entry, which defines a service's subsets, redirect, failover,
//! timeouts and load balancing.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{
    hash_policy::{HashPolicy, RingHashConfig},
    http_match::count_true,
    key::ConfigKey,
    locality::{FailoverPolicy, PrioritizeByLocality},
    refuse_federation,
};
use crate::{
    model::{
        ServiceKey,
        duration::Period,
        filter::Filter,
        is_default,
        name::{Namespace, Partition, Pattern, PeerName, ServiceName, SubsetName},
    },
    runtime::error::{Result, ResultExt, ensure, error, try_map_items},
};

/// The body of a `service-resolver` entry.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct ServiceResolver {
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) default_subset: Option<SubsetName>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) subsets: BTreeMap<SubsetName, Subset>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) redirect: Option<ServiceReference>,
    /// The failover targets for each subset, or for every subset under the key `*`.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) failover: BTreeMap<Pattern<SubsetName>, Failover>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) connect_timeout: Period,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) request_timeout: Period,
    #[serde(skip_serializing_if = "is_default")]
    load_balancer: LoadBalancer,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) prioritize_by_locality: PrioritizeByLocality,
}

/// Selects some of a service's instances.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct Subset {
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) filter: Option<Filter>,
    /// Whether instances with the status `warning` are excluded, as `critical` ones always are.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) only_passing: bool,
}

/// The target of a redirect or a failover. An omitted field is inherited from the service that the
/// resolver belongs to.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct ServiceReference {
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) service: Option<ServiceName>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) service_subset: Option<SubsetName>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) namespace: Option<Namespace>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) partition: Option<Partition>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) peer: Option<PeerName>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) sameness_group: Option<ServiceName>,
    /// Not supported. Declared so that `validate` can refuse it with a specific error.
    #[serde(skip_serializing)]
    pub(crate) datacenter: String,
}

impl ServiceReference {
    /// Returns the service that this reference names, when it stands in an entry of `from`.
    pub(crate) fn resolve(&self, from: &ServiceKey) -> ServiceKey {
        ServiceKey {
            partition: self.partition.as_ref().unwrap_or(&from.partition).clone(),
            peer: self.peer.clone(),
            namespace: self.namespace.as_ref().unwrap_or(&from.namespace).clone(),
            name: self.service.as_ref().unwrap_or(&from.name).clone(),
        }
    }
}

/// Where traffic goes when a subset has no healthy instances. The block has either a list of
/// `targets`, or the fields of a single target. Only `namespace` can accompany `targets`, and is
/// then their default namespace.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct Failover {
    #[serde(skip_serializing_if = "is_default")]
    service: Option<ServiceName>,
    #[serde(skip_serializing_if = "is_default")]
    service_subset: Option<SubsetName>,
    #[serde(skip_serializing_if = "is_default")]
    namespace: Option<Namespace>,
    #[serde(skip_serializing_if = "is_default")]
    sameness_group: Option<ServiceName>,
    #[serde(skip_serializing_if = "is_default")]
    targets: Vec<ServiceReference>,
    #[serde(skip_serializing)]
    datacenters: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) policy: FailoverPolicy,
}

/// A resolver's `LoadBalancer` block.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct LoadBalancer {
    policy: PolicyName,
    #[serde(skip_serializing_if = "is_default")]
    least_request_config: LeastRequest,
    #[serde(skip_serializing_if = "is_default")]
    ring_hash_config: RingHashConfig,
    #[serde(skip_serializing_if = "is_default")]
    hash_policies: Vec<HashPolicy>,
}

/// A load-balancing policy as written in an entry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum PolicyName {
    #[default]
    RoundRobin,
    Random,
    LeastRequest,
    RingHash,
    Maglev,
    PeakEwma,
}

/// A `LeastRequestConfig` block. `choice_count` is the number of endpoints to sample, and a value
/// below 2 counts as 2.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct LeastRequest {
    choice_count: u8,
}

/// The load-balancing algorithm that chooses among a service's endpoints.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Balancing {
    /// Chooses each endpoint in turn.
    #[default]
    RoundRobin,
    /// Chooses an endpoint at random.
    Random,
    /// Samples the given number of endpoints at random, and chooses the least busy of them. A
    /// number below 2 counts as 2.
    LeastRequest(u8),
    /// Looks up the hash of each call on a ring, so that calls with the same hash go to the same
    /// endpoint. [`HashPolicy`](crate::model::policy::HashPolicy) says what to hash. A call with
    /// nothing to hash goes to a random endpoint.
    RingHash,
    /// Works as [`RingHash`](Self::RingHash) does, but with Maglev's lookup table. The table spreads
    /// hashes more evenly, and moves slightly more of them when the endpoints change.
    Maglev,
    /// Samples two endpoints at random, and chooses the one whose recent latency, multiplied by its
    /// number of active calls, is lower. The latency is a moving average that follows a peak at once.
    PeakEwma,
}

impl Balancing {
    /// Returns the `least_request` policy for an entry's `ChoiceCount`.
    pub(crate) fn least_request(choice_count: u8) -> Self {
        Self::LeastRequest(choice_count.max(2))
    }
}

impl ServiceResolver {
    pub(crate) fn balancing(&self) -> Balancing {
        match self.load_balancer.policy {
            PolicyName::Random => Balancing::Random,
            PolicyName::LeastRequest => {
                Balancing::least_request(self.load_balancer.least_request_config.choice_count)
            }
            PolicyName::RingHash => Balancing::RingHash,
            PolicyName::Maglev => Balancing::Maglev,
            PolicyName::PeakEwma => Balancing::PeakEwma,
            PolicyName::RoundRobin => Balancing::RoundRobin,
        }
    }

    pub(crate) fn hash_policies(&self) -> &[HashPolicy] {
        &self.load_balancer.hash_policies
    }

    pub(crate) fn ring(&self) -> RingHashConfig {
        self.load_balancer.ring_hash_config
    }

    /// Returns the redirect target and every failover target.
    pub(crate) fn references(&self) -> impl Iterator<Item = ServiceReference> + '_ {
        self.redirect
            .clone()
            .into_iter()
            .chain(self.failover.values().flat_map(Failover::targets))
    }

    pub(super) fn validate(&self, key: &ConfigKey) -> Result<()> {
        let check_subset_exists = |subset: Option<&SubsetName>| match subset
            .filter(|name| !self.subsets.contains_key(name))
        {
            Some(name) => Err(error!(Invalid, "{name} is not one of its Subsets")),
            None => Ok(()),
        };
        check_subset_exists(self.default_subset.as_ref()).at("DefaultSubset")?;
        if let Some(redirect) = &self.redirect {
            ensure!(
                self.failover.is_empty(),
                Invalid.at("Redirect"),
                "cannot go with Failover"
            );
            redirect.validate().at("Redirect")?;
            let has_qualifier = redirect.service_subset.is_some()
                || redirect.namespace.is_some()
                || redirect.partition.is_some()
                || redirect.peer.is_some();
            ensure!(
                redirect.service.is_some() || !has_qualifier,
                Invalid.at("Redirect.Service"),
                "is required with ServiceSubset, Namespace, Partition or Peer; it may be {}",
                key.name
            );
        }
        for (subset, failover) in &self.failover {
            check_subset_exists(subset.exact())
                .and_then(|()| failover.validate())
                .at(subset)
                .at("Failover")?;
            ensure!(
                !failover.policy.balances_by_latency()
                    || matches!(
                        self.balancing(),
                        Balancing::RoundRobin | Balancing::PeakEwma
                    ),
                Invalid.at("LoadBalancer.Policy"),
                "must be peak_ewma or unset, because the Failover of {subset} balances by latency"
            );
        }
        self.connect_timeout.check_timeout().at("ConnectTimeout")?;
        self.request_timeout.check_timeout().at("RequestTimeout")?;
        self.prioritize_by_locality
            .validate()
            .at("PrioritizeByLocality")?;
        self.load_balancer.validate().at("LoadBalancer")
    }
}

impl ServiceReference {
    fn validate(&self) -> Result<()> {
        refuse_federation(!self.datacenter.is_empty(), "Datacenter", "Peer")?;
        ensure!(!is_default(self), Invalid, "is empty");
        let has_subset_or_partition = self.service_subset.is_some() || self.partition.is_some();
        ensure!(
            count_true([
                self.peer.is_some(),
                self.sameness_group.is_some(),
                has_subset_or_partition
            ]) <= 1,
            Invalid,
            "give only one of these: Peer; SamenessGroup; ServiceSubset and/or Partition"
        );
        Ok(())
    }
}

impl Failover {
    /// Returns the failover targets in the order in which they are tried.
    pub(crate) fn targets(&self) -> Vec<ServiceReference> {
        let single_target = ServiceReference {
            service: self.service.clone(),
            service_subset: self.service_subset.clone(),
            namespace: self.namespace.clone(),
            sameness_group: self.sameness_group.clone(),
            ..ServiceReference::default()
        };
        let with_default_namespace = |target: &ServiceReference| ServiceReference {
            namespace: target.namespace.clone().or(self.namespace.clone()),
            ..target.clone()
        };
        if self.targets.is_empty() {
            vec![single_target]
        } else {
            self.targets.iter().map(with_default_namespace).collect()
        }
    }

    fn validate(&self) -> Result<()> {
        refuse_federation(
            !self.datacenters.is_empty(),
            "Datacenters",
            "the Peer of one of Targets",
        )?;
        self.policy.validate().at("Policy")?;
        if self.targets.is_empty() {
            return self
                .targets()
                .iter()
                .try_for_each(ServiceReference::validate);
        }
        let has_single_target = self.service.is_some()
            || self.service_subset.is_some()
            || self.sameness_group.is_some();
        ensure!(
            !has_single_target,
            Invalid.at("Targets"),
            "cannot go with Service, ServiceSubset or SamenessGroup"
        );
        try_map_items("Targets", &self.targets, |target| {
            ensure!(
                target.sameness_group.is_none(),
                Invalid.at("SamenessGroup"),
                "is not allowed inside Targets; set it on the failover instead of Targets"
            );
            target.validate()
        })?;
        Ok(())
    }
}

impl LoadBalancer {
    fn validate(&self) -> Result<()> {
        let is_hash_based = matches!(self.policy, PolicyName::RingHash | PolicyName::Maglev);
        ensure!(
            is_hash_based || self.hash_policies.is_empty(),
            Invalid.at("HashPolicies"),
            "needs the Policy ring_hash or maglev"
        );
        try_map_items("HashPolicies", &self.hash_policies, HashPolicy::validate)?;
        ensure!(
            self.policy == PolicyName::RingHash || is_default(&self.ring_hash_config),
            Invalid.at("RingHashConfig"),
            "needs the Policy ring_hash"
        );
        self.ring_hash_config.validate().at("RingHashConfig")?;
        let config_matches_policy =
            self.policy == PolicyName::LeastRequest || is_default(&self.least_request_config);
        ensure!(
            config_matches_policy,
            Invalid.at("LeastRequestConfig"),
            "needs the Policy least_request"
        );
        Ok(())
    }
}
