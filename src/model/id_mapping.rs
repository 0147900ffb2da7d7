//! [`IdMapping`], which says which SPIFFE ID each service of a trust domain has.
//!
//! A mapping is data and not a trait, because it travels with the trust bundle: a cluster's proxies
//! and peers must all read its IDs in the same way.

use std::{borrow::Cow, collections::BTreeMap, fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{
    key::{Scope, ServiceKey},
    name::{Datacenter, Namespace, Partition, ServiceName, TrustDomain, from_text},
    spiffe::{Principal, SpiffeId},
};
use crate::runtime::error::{Error, Quoted, Result, ResultExt, ensure, error};

const MAX_TEXT_BYTES: usize = 64 << 10;

/// The one-to-one mapping between the services of a trust domain and their SPIFFE IDs.
///
/// By default, IDs have Consul's form. For ordinary IDs, parse a list of rules that are separated by
/// commas:
///
/// - At most one rule is a **template**: a path in which whole segments are `{service}`, and
///   optionally `{namespace}` and `{partition}`. If the template lacks one of those two, it covers
///   only the namespace or the partition `default`.
/// - Each other rule is an **exception**, `PATH=[[PARTITION/]NAMESPACE/]SERVICE`, which gives one
///   service that path instead.
///
/// Each service has at most one ID, and each ID at most one service. An ID that the mapping would not
/// produce, letter for letter, is not trusted. Services with ordinary IDs have lower-case names.
/// Gateways and servers keep Consul's paths under every mapping.
///
/// ```
/// use meshpact::model::IdMapping;
///
/// let mapping: IdMapping = "/ns/{namespace}/sa/{service}, /legacy/ledger-7=shop/billing".parse()?;
/// let service = |id: &str| mapping.service_of(&id.parse().unwrap()).map(|key| key.to_string());
/// assert_eq!(service("spiffe://corp.example/ns/shop/sa/web").unwrap(), "shop/web");
/// assert_eq!(service("spiffe://corp.example/legacy/ledger-7").unwrap(), "shop/billing");
/// assert_eq!(service("spiffe://corp.example/ns/shop/sa/billing"), None);
/// # Ok::<_, meshpact::Error>(())
/// ```
#[derive(Clone, Default, PartialEq, Eq)]
pub struct IdMapping(Option<Arc<Rules>>);

/// The rules of a mapping to ordinary IDs.
#[derive(Default, PartialEq, Eq)]
struct Rules {
    template: Option<Template>,
    /// The exceptions, by path.
    services: BTreeMap<String, ServiceKey>,
    /// The same exceptions, by service.
    paths: BTreeMap<ServiceKey, String>,
}

/// A path with placeholders. Each placeholder is a whole segment, and appears at most once.
#[derive(PartialEq, Eq)]
struct Template(String);

const PARTITION: &str = "{partition}";
const NAMESPACE: &str = "{namespace}";
const SERVICE: &str = "{service}";

impl IdMapping {
    /// Returns the mapping `/ns/{namespace}/sa/{service}`, which SPIRE and Istio use on Kubernetes. It
    /// names each service after its service account.
    pub fn kubernetes() -> Self {
        Self(Some(Arc::new(Rules {
            template: Some(Template(format!("/ns/{NAMESPACE}/sa/{SERVICE}"))),
            ..Rules::default()
        })))
    }

    /// Returns the local service that has `id` under this mapping, if there is one. This does not
    /// look at the ID's trust domain.
    pub fn service_of(&self, id: &SpiffeId) -> Option<ServiceKey> {
        let id = self.resolve(id).ok()?;
        id.caller_key(None, id.partition()).ok()
    }

    /// Returns the ID of `service` in the cluster with the given trust domain and datacenter name.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if the mapping gives `service` no ID.
    pub fn id_of(
        &self,
        trust_domain: &TrustDomain,
        datacenter: &Datacenter,
        service: &ServiceKey,
    ) -> Result<SpiffeId> {
        let Some(rules) = &self.0 else {
            return Ok(SpiffeId::for_service(trust_domain, datacenter, service));
        };
        let service = ServiceKey {
            peer: None,
            ..service.clone()
        };
        let id = || {
            ensure!(
                service.name == service.name.lowercased(),
                Invalid,
                "its name must be in lower case"
            );
            let path = rules.path_of(&service).ok_or_else(|| {
                error!(
                    Invalid,
                    "no rule covers it in {}",
                    Quoted(&self.to_string())
                )
            })?;
            ensure!(
                rules.service_at(&path).as_ref() == Some(&service),
                Invalid,
                "an exception gives its path {path} to another service"
            );
            ordinary_id(trust_domain.as_str(), &path)
        };
        let id = id().context(format_args!("the ID mapping gives {service} no SPIFFE ID"))?;
        Ok(id.resolved_to(service))
    }

    /// Returns `id` with the principal that it has under this mapping. Fails with `Untrusted` if it has
    /// none.
    pub(crate) fn resolve<'a>(&self, id: &'a SpiffeId) -> Result<Cow<'a, SpiffeId>> {
        let resolved = match (&self.0, id.ordinary_path()) {
            (None, None) => Some(Cow::Borrowed(id)),
            (None, Some(_)) => None,
            // Consul's form would be a second ID for the service.
            (Some(_), None) => {
                (!matches!(id.principal(), Principal::Service(..))).then_some(Cow::Borrowed(id))
            }
            (Some(rules), Some(path)) => rules
                .service_at(path)
                .map(|service| Cow::Owned(id.resolved_to(service))),
        };
        resolved.ok_or_else(|| {
            error!(
                Untrusted,
                "{id} names no service under its trust domain's ID mapping, {}",
                Quoted(&self.to_string())
            )
        })
    }

    fn parse(text: &str) -> Result<Self> {
        ensure!(text.len() <= MAX_TEXT_BYTES, TooLarge, "it is over 64 KiB");
        if text.trim() == "consul" {
            return Ok(Self::default());
        }
        let mut rules = Rules::default();
        for rule in text.split(',').map(str::trim).filter(|it| !it.is_empty()) {
            rules.add(rule).context(Quoted(rule))?;
        }
        ensure!(rules != Rules::default(), Invalid, "it has no rule");
        Ok(Self(Some(Arc::new(rules))))
    }
}

impl Rules {
    fn add(&mut self, rule: &str) -> Result<()> {
        ensure!(
            rule.starts_with('/'),
            Invalid,
            "a rule starts with a path such as /ns/{NAMESPACE}/sa/{SERVICE}, without spiffe:// and \
             the trust domain"
        );
        let Some((path, service)) = rule.split_once('=') else {
            ensure!(
                self.template.is_none(),
                Invalid,
                "a second template would give each service two IDs"
            );
            self.template = Some(Template::parse(rule)?);
            return Ok(());
        };
        let path = path.trim_end();
        check_path(path)?;
        let service = parse_service(service.trim_start())?;
        ensure!(
            self.services.insert(path.into(), service.clone()).is_none(),
            Invalid,
            "another exception has this path"
        );
        ensure!(
            self.paths.insert(service, path.into()).is_none(),
            Invalid,
            "another exception has this service"
        );
        Ok(())
    }

    fn path_of(&self, service: &ServiceKey) -> Option<String> {
        match self.paths.get(service) {
            Some(path) => Some(path.clone()),
            None => self.template.as_ref()?.fill(service),
        }
    }

    fn service_at(&self, path: &str) -> Option<ServiceKey> {
        if let Some(service) = self.services.get(path) {
            return Some(service.clone());
        }
        // Going back to the path rules out a difference in letter case, and a service that an exception
        // has given another path.
        let service = self.template.as_ref()?.extract(path)?;
        (self.path_of(&service)? == path).then_some(service)
    }
}

impl Template {
    fn parse(text: &str) -> Result<Self> {
        let count = |placeholder| text.split('/').filter(|it| *it == placeholder).count();
        ensure!(
            count(SERVICE) == 1 && count(NAMESPACE) <= 1 && count(PARTITION) <= 1,
            Invalid,
            "a template has the segment {SERVICE} once, and {NAMESPACE} and {PARTITION} at most once"
        );
        let template = Self(text.into());
        let sample = template.fill(&parse_service("sample")?).unwrap_or_default();
        ensure!(
            !sample.contains(['{', '}']),
            Invalid,
            "the only placeholders are {SERVICE}, {NAMESPACE} and {PARTITION}, each a whole segment"
        );
        check_path(&sample)?;
        Ok(template)
    }

    /// Returns the path of `service`, or `None` if that would leave out its partition or namespace.
    fn fill(&self, service: &ServiceKey) -> Option<String> {
        let is_covered = (service.partition.is_default() || self.0.contains(PARTITION))
            && (service.namespace.is_default() || self.0.contains(NAMESPACE));
        let segments = self.0.split('/').map(|segment| match segment {
            PARTITION => service.partition.as_str(),
            NAMESPACE => service.namespace.as_str(),
            SERVICE => service.name.as_str(),
            literal => literal,
        });
        is_covered.then(|| Vec::from_iter(segments).join("/"))
    }

    /// Returns the service whose names stand in `path` where the template has placeholders. The other
    /// segments are not compared.
    fn extract(&self, path: &str) -> Option<ServiceKey> {
        let value = |placeholder| {
            let mut pairs = self.0.split('/').zip(path.split('/'));
            pairs.find_map(|(segment, value)| (segment == placeholder).then_some(value))
        };
        service_key(
            value(PARTITION).unwrap_or("default"),
            value(NAMESPACE).unwrap_or("default"),
            value(SERVICE)?,
        )
        .ok()
    }
}

/// Parses `[[partition/]namespace/]service`.
fn parse_service(text: &str) -> Result<ServiceKey> {
    let mut names = text.rsplitn(3, '/');
    let name = names.next().unwrap_or_default();
    let namespace = names.next().unwrap_or("default");
    service_key(names.next().unwrap_or("default"), namespace, name)
}

fn service_key(partition: &str, namespace: &str, name: &str) -> Result<ServiceKey> {
    let name: ServiceName = name.parse()?;
    name.check_mesh_name()?;
    // The catalog does not tell `Web` from `web`, so the two must not both have an ID.
    ensure!(
        name == name.lowercased(),
        Invalid,
        "the name of the service {name} must be in lower case"
    );
    let scope = Scope::new(partition.parse::<Partition>()?, None);
    Ok(scope.service(namespace.parse::<Namespace>()?, name))
}

fn check_path(path: &str) -> Result<()> {
    ordinary_id("example.org", path).map(drop)
}

fn ordinary_id(trust_domain: &str, path: &str) -> Result<SpiffeId> {
    let id: SpiffeId = format!("spiffe://{trust_domain}{path}").parse()?;
    ensure!(
        id.ordinary_path().is_some(),
        Invalid,
        "{path} is one of Consul's paths, which are reserved"
    );
    Ok(id)
}

impl FromStr for IdMapping {
    type Err = Error;

    /// Parses a list of rules, or the word `consul` for the default mapping.
    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text).context("the ID mapping")
    }
}

impl fmt::Display for IdMapping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(rules) = &self.0 else {
            return f.write_str("consul");
        };
        let template = rules.template.iter().map(|template| template.0.clone());
        let exceptions = rules.services.iter();
        let exceptions = exceptions.map(|(path, service)| format!("{path}={service}"));
        f.write_str(&Vec::from_iter(template.chain(exceptions)).join(","))
    }
}

impl fmt::Debug for IdMapping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "IdMapping({self})")
    }
}

impl Serialize for IdMapping {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for IdMapping {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        from_text(deserializer)
    }
}
