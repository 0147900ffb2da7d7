//! The query parameters and the body of a request, as handlers receive them.

use std::{str::FromStr, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderName, request::Parts};
use percent_encoding::percent_decode;
use serde::de::DeserializeOwned;

use super::Api;
use crate::{
    model::{
        Namespace, Partition, Period, Scope, ServiceKey,
        document::{Document, UnknownKeys},
        filter::{Filter, listings::Listing},
    },
    runtime::error::{Error, Quoted, Result, ResultExt, ensure, error},
};

pub(crate) const PARTITION_HEADER: HeaderName = HeaderName::from_static("x-consul-partition");
/// The header in which an agent sends its node name with a forwarded request. The name is used only
/// as a default, and grants no permissions.
pub(crate) const NODE_HEADER: HeaderName = HeaderName::from_static("x-meshpact-node");
/// The longest time that a blocking query may wait.
pub(crate) const MAX_WAIT: Duration = Duration::from_secs(600);
/// The most parameters that a query string may have.
const MAX_PARAMS: usize = 256;
/// How long a blocking query waits if `?wait=` is absent or zero.
const DEFAULT_WAIT: Duration = Duration::from_secs(300);

/// A request's query parameters. Unknown parameters are ignored. But if ignoring a parameter would
/// give a wrong result, as with `?peer=` or `?filter=`, parsing fails on the routes that do not
/// support it.
#[derive(Clone)]
pub(crate) struct Params {
    path: Arc<str>,
    pairs: Arc<[(String, String)]>,
    /// The size of the URI and the headers, which stay in memory for as long as the request waits.
    pub(super) head_bytes: usize,
    pub(crate) partition: Partition,
    /// The name of the caller's node: the agent that forwarded the request, or else this node.
    pub(crate) node: String,
}

/// A request body that has not been parsed.
#[derive(Clone, Default)]
pub(crate) struct RawBody(pub(crate) Bytes);

/// The expression in `?filter=`. Without one, every item matches.
pub(crate) struct RequestFilter(Option<Filter>);

/// A request body parsed as JSON, regardless of its `Content-Type`.
pub(crate) struct JsonBody(pub(crate) Document);

impl Params {
    pub(crate) fn from_request(parts: &Parts, api: &Api) -> Result<Self> {
        let query = form_urlencoded::parse(parts.uri.query().unwrap_or_default().as_bytes());
        let pairs: Arc<[_]> = query.into_owned().take(MAX_PARAMS + 1).collect();
        ensure!(
            pairs.len() <= MAX_PARAMS,
            TooLarge,
            "the query string has over {MAX_PARAMS} parameters"
        );
        let header_sizes = parts
            .headers
            .iter()
            .map(|(name, value)| name.as_str().len() + value.len());
        let head_bytes = parts
            .uri
            .path_and_query()
            .map_or(0, |target| target.as_str().len())
            + header_sizes.sum::<usize>();
        // Consul's clients may send the partition in a header instead of the query string.
        let header = || {
            Some(String::from_utf8_lossy(
                parts.headers.get(PARTITION_HEADER)?.as_bytes(),
            ))
        };
        let partition_name = pairs
            .iter()
            .find(|(name, _)| name == "partition")
            .map(|(_, value)| value.into())
            .or_else(header);
        let partition =
            Partition::or_default(&partition_name.unwrap_or_default()).at("partition")?;
        let node = parts
            .headers
            .get(NODE_HEADER)
            .map(|name| percent_decode(name.as_bytes()).decode_utf8_lossy());
        let node = node.map_or_else(|| api.registries.node.name.clone(), Into::into);
        let params = Self {
            path: parts.uri.path().into(),
            pairs,
            head_bytes,
            partition,
            node,
        };
        params.validate(api).map(|()| params)
    }

    /// Returns every value of the parameter `name`.
    pub(crate) fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.pairs
            .iter()
            .filter(move |(key, _)| key == name)
            .map(|(_, value)| value.as_str())
    }

    /// Returns whether the parameter `name` is present, with any value or none.
    pub(crate) fn has(&self, name: &str) -> bool {
        self.all(name).next().is_some()
    }

    /// Returns the first value of the parameter `name`, or `None` if that is absent or empty.
    pub(crate) fn text<'a>(&'a self, name: &'a str) -> Option<&'a str> {
        self.all(name).next().filter(|value| !value.is_empty())
    }

    /// Returns the first value of the parameter `name`. Fails if it is absent or empty.
    pub(crate) fn required<'a>(&'a self, name: &'a str) -> Result<&'a str> {
        self.text(name)
            .ok_or_else(|| error!(Invalid, "is required").at(name))
    }

    /// Parses the first value of the parameter `name`. Returns `None` if it is absent or empty.
    pub(crate) fn parsed<T: FromStr<Err = Error>>(&self, name: &str) -> Result<Option<T>> {
        self.text(name).map(str::parse).transpose().at(name)
    }

    /// Parses the parameter `name` as a whole number. Returns `None` if it is absent, and fails if
    /// it is empty.
    pub(crate) fn number(&self, name: &str) -> Result<Option<u64>> {
        let parse = |text: &str| {
            text.parse()
                .map_err(|_| error!(Invalid, "{} is not a whole number", Quoted(text)).at(name))
        };
        self.all(name).next().map(parse).transpose()
    }

    /// Parses a boolean parameter. It is true if it has no value, and false if it is absent.
    pub(super) fn boolean(&self, name: &str) -> Result<bool> {
        match self
            .all(name)
            .next()
            .map(str::to_ascii_lowercase)
            .as_deref()
        {
            Some("" | "1" | "t" | "true") => Ok(true),
            None | Some("0" | "f" | "false") => Ok(false),
            Some(other) => Err(error!(Invalid, "{} is not true or false", Quoted(other)).at(name)),
        }
    }

    /// Returns how long a blocking query may wait.
    pub(crate) fn wait(&self) -> Result<Duration> {
        let wait = self
            .parsed::<Period>("wait")?
            .map(Duration::from)
            .filter(|wait| !wait.is_zero());
        Ok(wait.unwrap_or(DEFAULT_WAIT).min(MAX_WAIT))
    }

    /// Returns whether the caller prefers an out-of-date response to an error.
    pub(crate) fn allows_stale(&self) -> bool {
        self.has("stale") || self.has("cached")
    }

    pub(crate) fn namespace(&self) -> Result<Namespace> {
        Ok(self.parsed("ns")?.unwrap_or_default())
    }

    /// Fails if `?ns=` is present and differs from the namespace in the request's body.
    pub(crate) fn check_namespace_matches(&self, body_namespace: &str) -> Result<()> {
        ensure!(
            self.text("ns")
                .is_none_or(|in_query| in_query == body_namespace),
            Invalid.at("ns"),
            "differs from the body's Namespace"
        );
        Ok(())
    }

    /// Returns the partition and the peer that the request names.
    pub(crate) fn scope(&self) -> Result<Scope> {
        Ok(Scope::new(self.partition.clone(), self.parsed("peer")?))
    }

    /// Parses `?filter=` for the items of `listing`.
    pub(crate) fn filter(&self, listing: Listing) -> Result<RequestFilter> {
        self.text("filter")
            .map(|text| listing.filter(text))
            .transpose()
            .map(RequestFilter)
            .at("filter")
    }

    /// Returns the key of the service `name` in the request's partition, peer and namespace.
    pub(crate) fn service_key(&self, name: &str) -> Result<ServiceKey> {
        Ok(self.scope()?.service(self.namespace()?, name.parse()?))
    }

    /// Returns a key that is equal for requests that select the same result. It leaves out the
    /// parameters that do not affect the result, such as `index` and `wait`.
    pub(crate) fn cache_key(&self) -> String {
        const RESULT_PARAMS: [&str; 17] = [
            "ns",
            "peer",
            "tag",
            "passing",
            "node-meta",
            "filter",
            "by",
            "name",
            "source",
            "destination",
            "recurse",
            "keys",
            "separator",
            "raw",
            "policy",
            "role",
            "authmethod",
        ];
        let result_params = self
            .pairs
            .iter()
            .filter(|(key, _)| RESULT_PARAMS.contains(&key.as_str()));
        format!(
            "{}{}?{}",
            self.partition,
            self.path,
            form_urlencoded::Serializer::new(String::new())
                .extend_pairs(result_params)
                .finish()
        )
    }

    /// Rejects the parameters that ask for something that this route cannot do.
    fn validate(&self, api: &Api) -> Result<()> {
        const ROUTES_WITH_PEER: [&str; 6] = [
            "/v1/catalog/service",
            "/v1/catalog/connect/",
            "/v1/health/service/",
            "/v1/health/connect/",
            "/v1/health/checks/",
            "/v1/meshpact/services",
        ];
        const ROUTES_WITH_FILTER: [&str; 6] = [
            "/v1/agent/services",
            "/v1/agent/checks",
            "/v1/catalog/node",
            "/v1/catalog/service",
            "/v1/catalog/connect/",
            "/v1/health/",
        ];
        let own_datacenter = api.mesh.datacenter();
        if let Some(other) = self
            .all("dc")
            .find(|dc| !dc.is_empty() && !dc.eq_ignore_ascii_case(own_datacenter.as_str()))
        {
            return Err(error!(
                Invalid,
                "No path to datacenter {}: this is {own_datacenter}; reach another cluster's services \
                 with ?peer=",
                Quoted(other)
            )
            .at("dc"));
        }
        let is_peer_supported = self.text("peer").is_none()
            || ROUTES_WITH_PEER
                .iter()
                .any(|route| self.path.starts_with(route));
        ensure!(
            is_peer_supported,
            Unsupported.at("peer"),
            "only services can be looked up in a peer"
        );
        let supports_filter = ROUTES_WITH_FILTER
            .iter()
            .any(|route| self.path.starts_with(route));
        for (name, max_values) in [
            ("filter", usize::from(supports_filter)),
            ("sameness-group", 0),
        ] {
            let is_supported = self.all(name).skip(max_values).all(str::is_empty);
            ensure!(
                is_supported,
                Unsupported.at(name),
                "is not supported here, and is refused rather than ignored"
            );
        }
        ensure!(
            !(self.has("stale") && self.has("consistent")),
            Invalid,
            "stale and consistent cannot both be asked for"
        );
        Ok(())
    }
}

impl RequestFilter {
    pub(crate) fn matches(&self, item: &impl serde::Serialize) -> bool {
        self.0.as_ref().is_none_or(|filter| filter.matches(item))
    }
}

impl RawBody {
    pub(crate) fn json(&self) -> Result<JsonBody> {
        let text = str::from_utf8(&self.0).map_err(|_| error!(Invalid, "the body is not UTF-8"))?;
        Document::from_json(text.as_bytes())
            .map(JsonBody)
            .context("the body")
    }

    /// Parses the body as JSON, and treats an empty body as `{}`.
    pub(crate) fn json_or_empty(&self) -> Result<JsonBody> {
        if self.0.trim_ascii().is_empty() {
            Document::from_json(b"{}").map(JsonBody)
        } else {
            self.json()
        }
    }
}

impl JsonBody {
    /// Deserializes the body, and rejects unknown keys.
    pub(crate) fn parse_strict<T: DeserializeOwned>(&self) -> Result<T> {
        self.0.read(UnknownKeys::Refuse)
    }

    /// Deserializes the body, and rejects unknown keys other than those in `ignored`.
    pub(crate) fn parse_strict_ignoring<T: DeserializeOwned>(
        &self,
        ignored: &'static [&'static str],
    ) -> Result<T> {
        self.0.read(UnknownKeys::RefuseExcept(ignored))
    }

    /// Deserializes the body, and ignores unknown keys.
    pub(crate) fn parse_lenient<T: DeserializeOwned>(&self) -> Result<T> {
        self.0.read(UnknownKeys::Ignore)
    }
}
