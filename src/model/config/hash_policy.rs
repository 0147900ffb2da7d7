//! The parts of a resolver's `LoadBalancer` block that configure the balancers `ring_hash` and
//! `maglev`.

use std::time::Duration;

use http::HeaderName;
use serde::{Deserialize, Serialize};

use crate::{
    model::{duration::Period, is_default},
    runtime::error::{Quoted, Result, ResultExt, ensure},
};

/// The pseudo-headers that a `header` policy may name.
pub(crate) const AUTHORITY: &str = ":authority";
pub(crate) const PATH: &str = ":path";

/// The number of points that each endpoint has on a ring, unless the entry asks for more.
const DEFAULT_POINTS_PER_ENDPOINT: u64 = 1024;
/// The number of points that no ring exceeds, whatever the entry allows. Such a ring takes 2 MiB.
const MAX_RING_SIZE: u64 = 1 << 18;

/// One item of `HashPolicies`, which names a property of a call to hash.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct HashPolicy {
    /// The kind of property. It is `None` if the policy hashes the source address.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) field: Option<HashField>,
    /// The name of the header, cookie or query parameter.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) field_value: String,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) cookie_config: CookieConfig,
    #[serde(rename = "SourceIP", skip_serializing_if = "is_default")]
    source_ip: bool,
    /// Whether the later policies are skipped if there is a hash after this one.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) terminal: bool,
}

/// The part of an HTTP request that a [`HashPolicy`] reads.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum HashField {
    Header,
    Cookie,
    QueryParameter,
}

/// A `CookieConfig` block, which describes the cookie to generate for a request that lacks it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct CookieConfig {
    #[serde(skip_serializing_if = "is_default")]
    session: bool,
    #[serde(rename = "TTL", skip_serializing_if = "is_default")]
    pub(crate) ttl: Period,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) path: String,
}

/// A `RingHashConfig` block. A size of 0 is not set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct RingHashConfig {
    #[serde(skip_serializing_if = "is_default")]
    minimum_ring_size: u64,
    #[serde(skip_serializing_if = "is_default")]
    maximum_ring_size: u64,
}

impl HashPolicy {
    pub(super) fn validate(&self) -> Result<()> {
        ensure!(
            self.source_ip != self.field.is_some(),
            Invalid,
            "exactly one of Field and SourceIP is required"
        );
        ensure!(
            self.field == Some(HashField::Cookie) || is_default(&self.cookie_config),
            Invalid.at("CookieConfig"),
            "needs the Field cookie"
        );
        self.cookie_config.validate().at("CookieConfig")?;
        self.check_field_value().at("FieldValue")
    }

    fn check_field_value(&self) -> Result<()> {
        let name = self.field_value.as_str();
        let Some(field) = self.field else {
            ensure!(name.is_empty(), Invalid, "cannot go with SourceIP");
            return Ok(());
        };
        ensure!(!name.is_empty(), Invalid, "is required with Field");
        // The names of headers and of cookies are both HTTP tokens.
        let is_token = HeaderName::from_bytes(name.as_bytes()).is_ok();
        match field {
            HashField::Header if name.starts_with(':') => {
                ensure!(
                    [AUTHORITY, PATH].contains(&name),
                    Unsupported,
                    "hashing {} is not supported; of the pseudo-headers, use {AUTHORITY} or {PATH}",
                    Quoted(name)
                );
            }
            HashField::Header | HashField::Cookie => {
                ensure!(is_token, Invalid, "{} is not a valid name", Quoted(name));
            }
            HashField::QueryParameter => {
                ensure!(
                    name.bytes()
                        .all(|byte| byte.is_ascii_graphic() && !b"&=#".contains(&byte)),
                    Invalid,
                    "{} is not a valid name; percent-encode it as requests do",
                    Quoted(name)
                );
            }
        }
        Ok(())
    }
}

impl CookieConfig {
    /// Returns whether a request that lacks the cookie is given one.
    pub(crate) fn generates_cookie(&self) -> bool {
        self.session || !self.ttl.0.is_zero()
    }

    fn validate(&self) -> Result<()> {
        let ttl = self.ttl.0;
        ensure!(
            !self.session || ttl.is_zero(),
            Invalid.at("TTL"),
            "cannot go with Session"
        );
        // `Max-Age` counts whole seconds, and the value 0 deletes a cookie.
        ensure!(
            ttl.is_zero() || ttl >= Duration::from_secs(1),
            Invalid.at("TTL"),
            "{ttl:?} is under 1s; a bare number is nanoseconds, so write a unit, as in \"15m\""
        );
        ensure!(
            self.path
                .bytes()
                .all(|byte| byte.is_ascii_graphic() && byte != b';'),
            Invalid.at("Path"),
            "{} is not a cookie's path",
            Quoted(&self.path)
        );
        Ok(())
    }
}

impl RingHashConfig {
    /// Returns how many points each endpoint has on a ring of `endpoint_count` endpoints.
    ///
    /// Each endpoint meets the minimum size by itself. The number then does not depend on the other
    /// endpoints until the ring is full, so adding an endpoint moves no key between the others.
    pub(crate) fn points_per_endpoint(self, endpoint_count: usize) -> u32 {
        let max_size = match self.maximum_ring_size {
            0 => MAX_RING_SIZE,
            size => size.min(MAX_RING_SIZE),
        };
        let wanted = self.minimum_ring_size.max(DEFAULT_POINTS_PER_ENDPOINT);
        wanted.min(max_size / endpoint_count.max(1) as u64).max(1) as u32
    }

    pub(super) fn validate(self) -> Result<()> {
        ensure!(
            self.minimum_ring_size <= MAX_RING_SIZE,
            Unsupported.at("MinimumRingSize"),
            "a ring of over {MAX_RING_SIZE} points is not supported"
        );
        ensure!(
            self.maximum_ring_size == 0 || self.minimum_ring_size <= self.maximum_ring_size,
            Invalid.at("MinimumRingSize"),
            "is over MaximumRingSize"
        );
        Ok(())
    }
}
