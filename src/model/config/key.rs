//! The kinds of config entry, and what tells one entry from another.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{
    model::{
        document::{Document, UnknownKeys, Value},
        is_default,
        key::{Scope, ServiceKey},
        name::{Namespace, Partition, Pattern, ServiceName, check_wildcards},
    },
    runtime::error::{Error, Result, ResultExt, ensure},
};

/// The kinds of config entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum ConfigKind {
    /// `exported-services`: which peers get which services.
    ExportedServices,
    /// `gateway-networks`: where gateways listen, and which addresses each peer is told.
    GatewayNetworks,
    /// `mesh`: TLS versions, request normalisation, and whether peering streams go through gateways.
    Mesh,
    /// `proxy-defaults`: the protocol and gateway mode of every service that sets none.
    ProxyDefaults,
    /// `sameness-group`: partitions and peers whose services count as the same.
    SamenessGroup,
    /// `service-defaults`: a service's protocol.
    ServiceDefaults,
    /// `service-intentions`: who may call a service.
    ServiceIntentions,
    /// `service-resolver`: subsets, redirects, failover, time-outs and load balancing.
    ServiceResolver,
    /// `service-router`: where requests go by their path, method, headers and query.
    ServiceRouter,
    /// `service-splitter`: shares of a service's requests.
    ServiceSplitter,
}

impl ConfigKind {
    /// The kinds that lead a service's calls elsewhere.
    pub(crate) const CHAIN: [Self; 3] = [
        Self::ServiceResolver,
        Self::ServiceSplitter,
        Self::ServiceRouter,
    ];

    /// Every kind, each after those that it can depend on.
    pub(crate) const ALL: [Self; 10] = [
        Self::Mesh,
        Self::GatewayNetworks,
        Self::ProxyDefaults,
        Self::ServiceDefaults,
        Self::SamenessGroup,
        Self::ServiceResolver,
        Self::ServiceSplitter,
        Self::ServiceRouter,
        Self::ServiceIntentions,
        Self::ExportedServices,
    ];

    /// The name of a kind of which a partition has one entry.
    pub(super) fn singleton_name(self) -> Option<&'static str> {
        match self {
            Self::Mesh => Some("mesh"),
            Self::ProxyDefaults => Some("global"),
            Self::GatewayNetworks => Some("default"),
            _ => None,
        }
    }
}

/// What tells a config entry from every other. Names compare without case.
#[derive(Clone, Debug)]
pub struct ConfigKey {
    pub(super) kind: ConfigKind,
    pub(crate) partition: Partition,
    pub(crate) namespace: Pattern<Namespace>,
    pub(crate) name: Pattern<ServiceName>,
}

impl ConfigKey {
    /// The entry of `kind` called `name`, in the default partition and namespace.
    pub fn new(kind: ConfigKind, name: &str) -> Result<Self> {
        let name = name.parse().at("Name")?;
        Ok(Self {
            kind,
            partition: Partition::default(),
            namespace: Pattern::default(),
            name,
        })
    }

    /// The same entry in `namespace`, which may be `*` for intentions.
    pub fn in_namespace(self, namespace: &str) -> Result<Self> {
        Ok(Self {
            namespace: namespace.parse().at("Namespace")?,
            ..self
        })
    }

    /// The entry's kind.
    pub fn kind(&self) -> ConfigKind {
        self.kind
    }

    /// The entry's partition.
    pub fn partition(&self) -> &Partition {
        &self.partition
    }

    /// The entry's namespace, or `*`.
    pub fn namespace(&self) -> &str {
        self.namespace.exact().map_or("*", Namespace::as_str)
    }

    /// The entry's name, or `*`.
    pub fn name(&self) -> &str {
        self.name.exact().map_or("*", ServiceName::as_str)
    }

    pub(crate) fn in_partition(self, partition: &Partition) -> Self {
        Self {
            partition: partition.clone(),
            ..self
        }
    }

    pub(crate) fn for_service(kind: ConfigKind, service: &ServiceKey) -> Self {
        Self {
            kind,
            partition: service.partition.clone(),
            namespace: Pattern::Exact(service.namespace.clone()),
            name: Pattern::Exact(service.name.clone()),
        }
    }

    /// The `exported-services` entry of a partition, which is named after it.
    pub(crate) fn exports(partition: &Partition) -> Result<Self> {
        Ok(Self::new(ConfigKind::ExportedServices, partition.as_str())?.in_partition(partition))
    }

    pub(crate) fn mesh(partition: &Partition) -> Result<Self> {
        Self::only(ConfigKind::Mesh, partition)
    }

    /// The entry of a kind of which `partition` has one.
    pub(crate) fn only(kind: ConfigKind, partition: &Partition) -> Result<Self> {
        Ok(Self::new(kind, kind.singleton_name().unwrap_or_default())?.in_partition(partition))
    }

    pub(crate) fn group(name: &ServiceName, partition: &Partition) -> Self {
        let scope = Scope::new(partition.clone(), None);
        Self::for_service(
            ConfigKind::SamenessGroup,
            &scope.service(Namespace::default(), name.clone()),
        )
    }

    /// The service that the entry is about, unless its key has a wildcard.
    pub(crate) fn service(&self) -> Option<ServiceKey> {
        let scope = Scope::new(self.partition.clone(), None);
        Some(scope.service(self.namespace.exact()?.clone(), self.name.exact()?.clone()))
    }

    pub(super) fn validate(&self) -> Result<()> {
        let kind = self.kind;
        if kind == ConfigKind::ServiceIntentions {
            return check_wildcards(&self.namespace, &self.name);
        }
        ensure!(
            !self.name.is_any(),
            Invalid.at("Name"),
            "a {kind} entry cannot be named *"
        );
        let is_per_service =
            kind == ConfigKind::ServiceDefaults || ConfigKind::CHAIN.contains(&kind);
        let namespaced = is_per_service && !self.namespace.is_any();
        let namespace_is_allowed = namespaced || is_default(&self.namespace);
        ensure!(
            namespace_is_allowed,
            Invalid.at("Namespace"),
            "a {kind} entry cannot be in the namespace {}",
            self.namespace
        );
        let (required, hint) = match kind {
            ConfigKind::ExportedServices => (
                self.partition.as_str(),
                format!(
                    ", which is named after its Partition; if {0} is the partition, set Partition = {0:?}",
                    self.name()
                ),
            ),
            _ => (kind.singleton_name().unwrap_or(self.name()), String::new()),
        };
        ensure!(
            self.name() == required,
            Invalid.at("Name"),
            "must be {required:?} for this {kind} entry{hint}"
        );
        Ok(())
    }

    fn comparison_key(
        &self,
    ) -> (
        ConfigKind,
        &Partition,
        &Pattern<Namespace>,
        Option<ServiceName>,
    ) {
        (
            self.kind,
            &self.partition,
            &self.namespace,
            self.name.exact().map(ServiceName::folded),
        )
    }
}

impl PartialEq for ConfigKey {
    fn eq(&self, other: &Self) -> bool {
        self.comparison_key() == other.comparison_key()
    }
}

impl Eq for ConfigKey {}

impl PartialOrd for ConfigKey {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for ConfigKey {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.comparison_key().cmp(&other.comparison_key())
    }
}

impl std::hash::Hash for ConfigKey {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.comparison_key().hash(state);
    }
}

impl fmt::Display for ConfigKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ", self.kind)?;
        if !self.partition.is_default() {
            write!(f, "{}/{}/", self.partition, self.namespace)?;
        } else if !is_default(&self.namespace) {
            write!(f, "{}/", self.namespace)?;
        }
        write!(f, "{}", self.name)
    }
}

impl FromStr for ConfigKind {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        refuse_unsupported_kind(text)?;
        Document {
            line: 0,
            value: Value::Text(text.into()),
        }
        .read(UnknownKeys::Refuse)
        .at("Kind")
    }
}

impl fmt::Display for ConfigKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Tells a kind of Consul's that we lack from a misspelt one.
pub(super) fn refuse_unsupported_kind(kind: &str) -> Result<()> {
    const UNSUPPORTED_KINDS: &[&str] = &[
        "api-gateway",
        "bound-api-gateway",
        "control-plane-request-limit",
        "file-system-certificate",
        "http-route",
        "ingress-gateway",
        "inline-certificate",
        "jwt-provider",
        "tcp-route",
        "terminating-gateway",
    ];
    let kind = kind.to_ascii_lowercase();
    ensure!(
        !UNSUPPORTED_KINDS.contains(&kind.as_str()),
        Unsupported.at("Kind"),
        "{kind} entries are not supported"
    );
    Ok(())
}
