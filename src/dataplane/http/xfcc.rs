//! The headers with which a proxy tells the next hop who the caller is.

use http::{HeaderMap, HeaderName};

pub(crate) const FORWARDED_CLIENT_CERT: HeaderName =
    HeaderName::from_static("x-forwarded-client-cert");

/// Removes the header, also as it would be spelt for an application that reads `_` as `-`.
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
