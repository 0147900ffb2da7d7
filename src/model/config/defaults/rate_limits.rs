//! The `RateLimits` block of a `service-defaults` entry.
//!
//! `RequestsPerSecond`, `RequestsMaxBurst` and `Routes` have the meaning that Consul gives them.
//! `MaxConcurrentRequests`, `PerCaller` and `PerPeer` are meshpact's own. Everywhere, 0 means unset.

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{
    model::{
        config::http_match::HttpMatch,
        document::{Document, UnknownKeys},
        is_default,
    },
    runtime::error::{Result, ResultExt, ensure, error, try_map_items},
};

/// The limits on the requests that a service accepts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct RateLimits {
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) instance_level: InstanceLimits,
}

/// The limits that each instance of the service enforces by itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct InstanceLimits {
    #[serde(skip_serializing_if = "is_default")]
    requests_per_second: u32,
    #[serde(skip_serializing_if = "is_default")]
    requests_max_burst: u32,
    #[serde(skip_serializing_if = "is_default")]
    max_concurrent_requests: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) routes: Vec<RouteLimit>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) per_caller: Limit,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) per_peer: Limit,
}

/// A rate limit and a concurrency limit on one group of requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct Limit {
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) requests_per_second: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) requests_max_burst: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) max_concurrent_requests: u32,
}

/// A rate limit for the requests to some paths, which replaces the service's own rate limit.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct RouteLimit {
    #[serde(skip_serializing_if = "is_default")]
    path_exact: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    path_prefix: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    path_regex: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    requests_per_second: u32,
    #[serde(skip_serializing_if = "is_default")]
    requests_max_burst: u32,
}

impl RateLimits {
    /// Returns whether the block sets any limit.
    pub(crate) fn is_set(&self) -> bool {
        !is_default(self)
    }

    pub(super) fn validate(&self) -> Result<()> {
        self.instance_level.validate().at("InstanceLevel")
    }
}

impl InstanceLimits {
    /// Returns the limit that all callers share.
    pub(crate) fn shared(&self) -> Limit {
        Limit {
            requests_per_second: self.requests_per_second,
            requests_max_burst: self.requests_max_burst,
            max_concurrent_requests: self.max_concurrent_requests,
        }
    }

    fn validate(&self) -> Result<()> {
        self.shared().validate()?;
        self.per_caller.validate().at("PerCaller")?;
        self.per_peer.validate().at("PerPeer")?;
        try_map_items("Routes", &self.routes, RouteLimit::validate).map(drop)
    }
}

impl Limit {
    /// Returns the size of the token bucket, which by default holds one second's requests.
    pub(crate) fn burst(self) -> u32 {
        match self.requests_max_burst {
            0 => self.requests_per_second,
            burst => burst,
        }
    }

    fn validate(self) -> Result<()> {
        ensure!(
            self.requests_per_second > 0 || self.requests_max_burst == 0,
            Invalid.at("RequestsPerSecond"),
            "must be greater than 0 if RequestsMaxBurst is set"
        );
        Ok(())
    }
}

impl RouteLimit {
    pub(crate) fn limit(&self) -> Limit {
        Limit {
            requests_per_second: self.requests_per_second,
            requests_max_burst: self.requests_max_burst,
            max_concurrent_requests: 0,
        }
    }

    /// Returns the route's path field as text, such as `PathPrefix /v1`, or `None` unless the route
    /// has exactly one path field. The text identifies the route across changes of the entry.
    pub(crate) fn name(&self) -> Option<String> {
        match (&self.path_exact, &self.path_prefix, &self.path_regex) {
            (Some(path), None, None) => Some(format!("PathExact {path}")),
            (None, Some(prefix), None) => Some(format!("PathPrefix {prefix}")),
            (None, None, Some(regex)) => Some(format!("PathRegex {regex}")),
            _ => None,
        }
    }

    /// Compiles the route's path fields, which are those of a `service-router`'s match.
    pub(crate) fn criteria(&self) -> Result<HttpMatch> {
        Document::deserialize(json!(self))
            .map_err(|cause| error!(Internal, "{cause}"))?
            .read(UnknownKeys::Ignore)
    }

    fn validate(&self) -> Result<()> {
        ensure!(
            self.name().is_some(),
            Invalid,
            "exactly one of PathExact, PathPrefix and PathRegex is required"
        );
        ensure!(
            self.requests_per_second > 0,
            Invalid.at("RequestsPerSecond"),
            "must be greater than 0"
        );
        let criteria = self.criteria()?;
        criteria.validate()?;
        criteria.check_path_can_match()
    }
}
