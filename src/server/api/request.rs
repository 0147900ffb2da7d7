//! What a handler takes from a request: its parameters, and its body.

use std::{str::FromStr, time::Duration};

use axum::extract::{FromRequest, FromRequestParts, Request};
use http::request::Parts;
use serde::de::DeserializeOwned;

use super::{Api, Failure};
use crate::{
    base::{
        clock,
        error::{Error, ErrorKind, Quoted, Result, ResultExt, ensure, error},
    },
    files,
    model::{
        Namespace, Partition, Scope, ServiceKey,
        document::{Document, UnknownKeys},
    },
    workload::Body,
};

const MAX_BODY_BYTES: usize = 16 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

/// The query string. Taking it refuses whatever would be wrong to ignore, on every route.
pub(super) struct Params {
    path: String,
    pairs: Vec<(String, String)>,
    partition: Partition,
}

/// A JSON body, whatever its content type says.
pub(super) struct Payload(pub(super) Document);

impl Params {
    pub(super) fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.pairs.iter().filter(move |pair| pair.0 == name).map(|pair| pair.1.as_str())
    }

    /// A flag counts by being there, whatever its value.
    pub(super) fn has(&self, name: &str) -> bool {
        self.all(name).next().is_some()
    }

    pub(super) fn text<'a>(&'a self, name: &'a str) -> Option<&'a str> {
        self.all(name).next().filter(|value| !value.is_empty())
    }

    pub(super) fn required<'a>(&'a self, name: &'a str) -> Result<&'a str> {
        self.text(name).ok_or_else(|| error!(Invalid, "is required").at(name))
    }

    pub(super) fn parsed<T: FromStr<Err = Error>>(&self, name: &str) -> Result<Option<T>> {
        self.text(name).map(str::parse).transpose().at(name)
    }

    pub(super) fn number(&self, name: &str) -> Result<Option<u64>> {
        let parse = |text: &str| {
            text.parse().map_err(|_| error!(Invalid, "{} is not a whole number", Quoted(text)).at(name))
        };
        self.all(name).next().map(parse).transpose()
    }

    /// True when bare, and false when absent.
    pub(super) fn boolean(&self, name: &str) -> Result<bool> {
        match self.all(name).next().map(str::to_ascii_lowercase).as_deref() {
            Some("" | "1" | "t" | "true") => Ok(true),
            None | Some("0" | "f" | "false") => Ok(false),
            Some(other) => Err(error!(Invalid, "{} is not true or false", Quoted(other)).at(name)),
        }
    }

    pub(super) fn namespace(&self) -> Result<Namespace> {
        Ok(self.parsed("ns")?.unwrap_or_default())
    }

    /// Refuses `?ns=` unless it agrees with what the body says.
    pub(super) fn expect_namespace(&self, in_body: &str) -> Result<()> {
        ensure!(
            self.text("ns").is_none_or(|given| given == in_body),
            Invalid.at("ns"),
            "differs from the body's Namespace"
        );
        Ok(())
    }

    pub(super) fn scope(&self) -> Result<Scope> {
        Ok(Scope::new(self.partition.clone(), self.parsed("peer")?))
    }

    pub(super) fn service(&self, name: &str) -> Result<ServiceKey> {
        Ok(self.scope()?.service(self.namespace()?, name.parse()?))
    }

    /// The same for all requests that have the same answer.
    pub(super) fn identity(&self) -> String {
        const SELECTORS: [&str; 9] =
            ["ns", "peer", "tag", "passing", "node-meta", "by", "name", "source", "destination"];
        let selectors = self.pairs.iter().filter(|pair| SELECTORS.contains(&pair.0.as_str()));
        format!(
            "{}{}?{}",
            self.partition,
            self.path,
            form_urlencoded::Serializer::new(String::new()).extend_pairs(selectors).finish()
        )
    }

    fn validate(&self, api: &Api) -> Result<()> {
        const ABOUT_IMPORTS: [&str; 6] = [
            "/v1/catalog/service",
            "/v1/catalog/connect/",
            "/v1/health/service/",
            "/v1/health/connect/",
            "/v1/health/checks/",
            "/v1/meshpact/services",
        ];
        let own = api.mesh.datacenter();
        if let Some(other) =
            self.all("dc").find(|dc| !dc.is_empty() && !dc.eq_ignore_ascii_case(own.as_str()))
        {
            return Err(error!(
                Invalid,
                "this is {own}, not {}; reach another cluster's services with ?peer=",
                Quoted(other)
            )
            .at("dc"));
        }
        let peer_fits =
            self.text("peer").is_none() || ABOUT_IMPORTS.iter().any(|route| self.path.starts_with(route));
        ensure!(peer_fits, Unsupported.at("peer"), "only services can be looked up in a peer");
        for name in ["filter", "sameness-group"] {
            ensure!(
                self.all(name).all(str::is_empty),
                Unsupported.at(name),
                "is not supported, and is refused rather than ignored"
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

/// From `?partition=`, or else from the header that Consul's clients may send instead.
fn partition_of(parts: &Parts) -> Result<Partition> {
    let mut pairs = form_urlencoded::parse(parts.uri.query().unwrap_or_default().as_bytes());
    let header = || Some(String::from_utf8_lossy(parts.headers.get("x-consul-partition")?.as_bytes()));
    let named = pairs.find(|(name, _)| name == "partition").map(|(_, value)| value).or_else(header);
    Partition::or_default(&named.unwrap_or_default()).at("partition")
}

impl FromRequestParts<Api> for Api {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Result<Self, Failure> {
        Ok(api.clone().narrowed(&partition_of(parts)?)?)
    }
}

impl FromRequestParts<Api> for Params {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Result<Self, Failure> {
        let pairs =
            form_urlencoded::parse(parts.uri.query().unwrap_or_default().as_bytes()).into_owned().collect();
        let params = Self { path: parts.uri.path().into(), pairs, partition: partition_of(parts)? };
        params.validate(api)?;
        Ok(params)
    }
}

impl Payload {
    /// Refuses unknown keys.
    pub(super) fn strict<T: DeserializeOwned>(&self) -> Result<T> {
        self.0.read(UnknownKeys::Refuse)
    }

    /// Refuses unknown keys other than `ignored`.
    pub(super) fn strict_but<T: DeserializeOwned>(&self, ignored: &'static [&'static str]) -> Result<T> {
        self.0.read(UnknownKeys::RefuseBut(ignored))
    }

    pub(super) fn lenient<T: DeserializeOwned>(&self) -> Result<T> {
        self.0.read(UnknownKeys::Ignore)
    }
}

impl FromRequest<Api> for Payload {
    type Rejection = Failure;

    async fn from_request(request: Request, _: &Api) -> Result<Self, Failure> {
        let too_large = || error!(TooLarge, "the body is over {} MiB", MAX_BODY_BYTES >> 20);
        if http_body::Body::size_hint(request.body()).lower() > MAX_BODY_BYTES as u64 {
            return Err(too_large().into());
        }
        let body = clock::within(
            BODY_TIMEOUT,
            "reading the body",
            Body::wrap(request.into_body()).bytes(MAX_BODY_BYTES),
        )
        .await;
        let body =
            body.map_err(|error| if error.kind() == ErrorKind::TooLarge { too_large() } else { error })?;
        Ok(Self(
            Document::from_json(files::decode(&body).context("the body")?.as_bytes()).context("the body")?,
        ))
    }
}
