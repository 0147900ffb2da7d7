//! What the other users of a machine may do in a durable cluster that has no ACLs.
//!
//! Discovery, health, the key-value store and sessions are open to them. Keys, certificates and every change of
//! access are for the user that runs the server, and for root.

use http::Method;

/// What the paths of the reads that hand out keys start with.
const OWNER_ONLY_READS: [&str; 2] = ["/v1/snapshot", "/v1/agent/connect/ca/leaf/"];

/// What the paths of the open writes start with, so that a new route is closed until it is listed here. A
/// registration is still refused if it is that of a proxy, a gateway or a native service.
const UNRESTRICTED_WRITES: [&str; 13] = [
    // Without ACLs this route only says that there are none.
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

/// `path` must be as the router matched it, without decoding.
pub(super) fn may_call(method: &Method, path: &str) -> bool {
    let is_listed = |prefixes: &[&str]| prefixes.iter().any(|prefix| path.starts_with(prefix));
    if method.is_safe() {
        !is_listed(&OWNER_ONLY_READS)
    } else {
        is_listed(&UNRESTRICTED_WRITES)
    }
}
