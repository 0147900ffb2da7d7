//! The builder of a resolver's hash policies.

use std::time::Duration;

use super::{accessors::accessors, fields::Fields};
use crate::model::Period;

const COOKIE_TTL: &str = "CookieConfig.TTL";

/// A property of a call that the balancers [`RingHash`](super::Balancing::RingHash) and
/// [`Maglev`](super::Balancing::Maglev) hash. Calls with the same hash go to the same endpoint.
///
/// ```
/// use meshpact::model::policy::{Balancing, HashPolicy, ServiceResolver};
///
/// ServiceResolver::new("cart")
///     .balancing(Balancing::Maglev)
///     .hash_policy(HashPolicy::header("x-user").terminal(true))
///     .hash_policy(HashPolicy::cookie("affinity").session_cookie(true))
///     .build()?;
/// # Ok::<_, meshpact::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct HashPolicy(pub(super) Fields);

impl HashPolicy {
    /// Hashes the values of the header `name`, which may also be `:authority` or `:path`.
    pub fn header(name: &str) -> Self {
        Self::for_field("header", name)
    }

    /// Hashes the value of the cookie `name`. To give the cookie to a client that lacks it, set
    /// [`cookie_ttl`](Self::cookie_ttl) or [`session_cookie`](Self::session_cookie).
    pub fn cookie(name: &str) -> Self {
        Self::for_field("cookie", name)
    }

    /// Hashes the value of the first query parameter called `name`, without percent-decoding.
    pub fn query_parameter(name: &str) -> Self {
        Self::for_field("query_parameter", name)
    }

    /// Hashes the IP address that the call comes from. Only this policy can apply to a TCP service.
    pub fn source_ip() -> Self {
        Self(Fields::new().with("SourceIP", true))
    }

    accessors! {
        /// Sets whether the later policies are skipped if the call has a hash after this policy.
        terminal, get_terminal: value(bool) = "Terminal";
        /// Sets whether a request that lacks the cookie is given one that has no expiry time. A
        /// policy cannot have both this and a [`cookie_ttl`](Self::cookie_ttl).
        session_cookie, get_session_cookie: value(bool) = "CookieConfig.Session";
        /// Sets the `Path` attribute of a generated cookie.
        cookie_path, get_cookie_path: text = "CookieConfig.Path";
    }

    /// Gives a request that lacks the cookie one that expires after `ttl`, which must be at least
    /// 1 s. `None` or zero leaves it unset.
    ///
    /// In a file, this field is `CookieConfig.TTL`.
    #[must_use]
    pub fn cookie_ttl(self, ttl: impl Into<Option<Duration>>) -> Self {
        let ttl = ttl.into().filter(|ttl| !ttl.is_zero());
        Self(self.0.with(COOKIE_TTL, ttl.map(Period)))
    }

    /// Returns what [`cookie_ttl`](Self::cookie_ttl) sets.
    pub fn get_cookie_ttl(&self) -> Option<Duration> {
        self.0.get::<Period>(COOKIE_TTL).map(Into::into)
    }

    /// Returns the name of the header, if the policy hashes one.
    pub fn get_header(&self) -> Option<&str> {
        self.name_for_field("header")
    }

    /// Returns the name of the cookie, if the policy hashes one.
    pub fn get_cookie(&self) -> Option<&str> {
        self.name_for_field("cookie")
    }

    /// Returns the name of the query parameter, if the policy hashes one.
    pub fn get_query_parameter(&self) -> Option<&str> {
        self.name_for_field("query_parameter")
    }

    /// Returns whether the policy hashes the IP address that the call comes from.
    pub fn get_source_ip(&self) -> bool {
        self.0.get("SourceIP").unwrap_or_default()
    }

    fn for_field(field: &str, name: &str) -> Self {
        let fields = Fields::new().with("Field", field);
        Self(fields.with_text("FieldValue", name))
    }

    fn name_for_field(&self, field: &str) -> Option<&str> {
        let name = self.0.text("FieldValue");
        name.filter(|_| self.0.text("Field") == Some(field))
    }
}
