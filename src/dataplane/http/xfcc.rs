//! The `x-forwarded-client-cert` (XFCC) header, with which a proxy tells the next hop who the
//! caller is.

use http::{HeaderMap, HeaderName};

pub(crate) const FORWARDED_CLIENT_CERT: HeaderName =
    HeaderName::from_static("x-forwarded-client-cert");

/// Removes the XFCC header, including spellings with `_` for `-`, which some applications treat as
/// the same header.
pub(crate) fn remove_forwarded_identity(headers: &mut HeaderMap) {
    let xfcc = FORWARDED_CLIENT_CERT;
    let is_xfcc = |name: &&HeaderName| {
        name.as_str()
            .bytes()
            .map(|byte| if byte == b'_' { b'-' } else { byte })
            .eq(xfcc.as_str().bytes())
    };
    while let Some(name) = headers.keys().find(is_xfcc).cloned() {
        headers.remove(name);
    }
}
