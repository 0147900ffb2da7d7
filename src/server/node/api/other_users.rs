//! Lists what other local users may do in a cluster that has a durable store and no ACLs. The
//! *owner* is root or the user that the server runs as, and everyone else is an *other user*.
//!
//! Any user may use discovery, health checks, the KV store and sessions. Only the owner may get
//! private keys and certificates, or change who has access.

use http::Method;

/// The path prefixes of the reads that return private keys.
const OWNER_ONLY_READS: [&str; 2] = ["/v1/snapshot", "/v1/agent/connect/ca/leaf/"];

/// The path prefixes of the writes that any user may make. This is an allowlist, so a new route is
/// owner-only until it is added here. Registering a proxy, a gateway or a Connect-native service is
/// still owner-only, which `Authorizer::require_owner_for` enforces.
const UNRESTRICTED_WRITES: [&str; 13] = [
    // Without ACLs, this route only reports that ACLs are disabled.
    "/v1/acl/bootstrap",
    "/v1/agent/check/",
    "/v1/agent/connect/authorize",
    "/v1/agent/maintenance",
    "/v1/agent/service/",
    "/v1/catalog/deregister",
    "/v1/catalog/register",
    "/v1/kv/",
    "/v1/meshpact/heartbeat/",
    "/v1/meshpact/node/",
    "/v1/meshpact/traffic",
    "/v1/session/",
    "/v1/txn",
];

/// Returns whether any local user may make this request. `path` must be the path that the router
/// matched, without percent-decoding.
pub(super) fn may_call(method: &Method, path: &str) -> bool {
    let is_listed = |prefixes: &[&str]| prefixes.iter().any(|prefix| path.starts_with(prefix));
    if method.is_safe() {
        !is_listed(&OWNER_ONLY_READS)
    } else {
        is_listed(&UNRESTRICTED_WRITES)
    }
}
