//! The kinds of config entry, and the key that identifies an entry.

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

/// The kind of a config entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum ConfigKind {
    /// `exported-services`: which services are exported to which peers and partitions.
    ExportedServices,
    /// `gateway-networks`: the networks that gateways listen on, and which gateway addresses are
    /// advertised to each peer.
    GatewayNetworks,
    /// `mesh`: TLS versions, request normalisation, and whether peering streams go through
    /// gateways.
    Mesh,
    /// `proxy-defaults`: the default protocol and mesh gateway mode for all services.
    ProxyDefaults,
    /// `sameness-group`: partitions and peers in which services with the same name are treated as
    /// the same service.
    SamenessGroup,
    /// `service-defaults`: a service's protocol, mesh gateway mode and upstream settings.
    ServiceDefaults,
    /// `service-intentions`: who may call a service.
    ServiceIntentions,
    /// `service-resolver`: subsets, redirects, failover, timeouts and load balancing.
    ServiceResolver,
    /// `service-router`: routes requests by their path, method, headers and query.
    ServiceRouter,
    /// `service-splitter`: splits a service's requests among destinations by weight.
    ServiceSplitter,
}

impl ConfigKind {
    /// The kinds that make up a service's discovery chain, and so can route its traffic to another
    /// service.
    pub(crate) const DISCOVERY_CHAIN: [Self; 3] = [
        Self::ServiceResolver,
        Self::ServiceSplitter,
        Self::ServiceRouter,
    ];

    /// Every kind, in dependency order: a kind comes after the kinds that it can depend on.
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

    /// Returns the fixed entry name of a kind that has one entry per partition. Returns `None` for
    /// a kind whose entries have no fixed name.
    pub(super) fn singleton_name(self) -> Option<&'static str> {
        match self {
            Self::Mesh => Some("mesh"),
            Self::ProxyDefaults => Some("global"),
            Self::GatewayNetworks => Some("default"),
            _ => None,
        }
    }
}

/// The unique identifier of a config entry: its kind, partition, namespace and name. Names are
/// compared case-insensitively.
#[derive(Clone, Debug)]
pub struct ConfigKey {
    pub(crate) kind: ConfigKind,
    pub(crate) partition: Partition,
    pub(crate) namespace: Pattern<Namespace>,
    pub(crate) name: Pattern<ServiceName>,
}

impl ConfigKey {
    /// Creates the key of the entry with `kind` and `name`, in the default partition and namespace.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if `name` is neither a valid service name nor `*`.
    pub fn new(kind: ConfigKind, name: &str) -> Result<Self> {
        let name = name.parse().at("Name")?;
        Ok(Self {
            kind,
            partition: Partition::default(),
            namespace: Pattern::default(),
            name,
        })
    }

    /// Sets the namespace, which may be `*` for a `service-intentions` entry.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if `namespace` is neither a valid namespace nor `*`.
    pub fn in_namespace(self, namespace: &str) -> Result<Self> {
        Ok(Self {
            namespace: namespace.parse().at("Namespace")?,
            ..self
        })
    }

    /// Returns the entry's kind.
    pub fn kind(&self) -> ConfigKind {
        self.kind
    }

    /// Returns the entry's partition.
    pub fn partition(&self) -> &Partition {
        &self.partition
    }

    /// Returns the entry's namespace, which may be `*`.
    pub fn namespace(&self) -> &str {
        self.namespace.exact().map_or("*", Namespace::as_str)
    }

    /// Returns the entry's name, which may be `*`.
    pub fn name(&self) -> &str {
        self.name.exact().map_or("*", ServiceName::as_str)
    }

    pub(crate) fn in_partition(self, partition: &Partition) -> Self {
        Self {
            partition: partition.clone(),
            ..self
        }
    }

    /// Returns the key of the entry of `kind` that configures `service`.
    pub(crate) fn for_service(kind: ConfigKind, service: &ServiceKey) -> Self {
        Self {
            kind,
            partition: service.partition.clone(),
            namespace: Pattern::Exact(service.namespace.clone()),
            name: Pattern::Exact(service.name.clone()),
        }
    }

    /// Returns the key of a partition's `exported-services` entry, which is named after the
    /// partition.
    pub(crate) fn exports(partition: &Partition) -> Result<Self> {
        Ok(Self::new(ConfigKind::ExportedServices, partition.as_str())?.in_partition(partition))
    }

    /// Returns the key of a partition's `mesh` entry.
    pub(crate) fn mesh(partition: &Partition) -> Result<Self> {
        Self::singleton(ConfigKind::Mesh, partition)
    }

    /// Returns the key of a partition's only entry of `kind`. Fails if the kind has no fixed entry
    /// name.
    pub(crate) fn singleton(kind: ConfigKind, partition: &Partition) -> Result<Self> {
        Ok(Self::new(kind, kind.singleton_name().unwrap_or_default())?.in_partition(partition))
    }

    /// Returns the key of the `sameness-group` entry `name` in `partition`.
    pub(crate) fn sameness_group(name: &ServiceName, partition: &Partition) -> Self {
        let scope = Scope::new(partition.clone(), None);
        Self::for_service(
            ConfigKind::SamenessGroup,
            &scope.service(Namespace::default(), name.clone()),
        )
    }

    /// Returns the service that the entry configures, or `None` if the key contains a wildcard.
    pub(crate) fn service(&self) -> Option<ServiceKey> {
        let scope = Scope::new(self.partition.clone(), None);
        Some(scope.service(self.namespace.exact()?.clone(), self.name.exact()?.clone()))
    }

    /// Checks that the name and namespace are allowed for the entry's kind.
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
            kind == ConfigKind::ServiceDefaults || ConfigKind::DISCOVERY_CHAIN.contains(&kind);
        let may_have_namespace = is_per_service && !self.namespace.is_any();
        let namespace_is_allowed = may_have_namespace || is_default(&self.namespace);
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
                    ", which is named after its Partition; if {0} is the partition, \
                     set Partition = {0:?}",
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

    /// Returns the values by which keys are compared and hashed. The name is in lower case, or
    /// `None` for `*`.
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
            self.name.exact().map(ServiceName::lowercased),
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

/// Returns an `Unsupported` error for a kind that Consul has and meshpact does not, so that the
/// kind is not reported as a misspelling.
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
    let way_forward = match kind.as_str() {
        "control-plane-request-limit" => "the servers have fixed limits",
        "jwt-provider" => "check JWTs in the application",
        "terminating-gateway" => "run a sidecar in front of each outside service instead",
        _ => "run your own ingress proxy as a service with a sidecar instead",
    };
    ensure!(
        !UNSUPPORTED_KINDS.contains(&kind.as_str()),
        Unsupported.at("Kind"),
        "{kind} entries are not supported; remove the entry: {way_forward}"
    );
    Ok(())
}
