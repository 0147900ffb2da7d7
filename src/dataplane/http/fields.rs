//! The rules for header and trailer fields: which are hop-by-hop, and how large they may be.
//!
//! Sizes are checked before sending, because many callers share an HTTP/2 connection, and the
//! receiver closes the whole connection if one message is oversized.

use http::{
    HeaderMap, HeaderName,
    header::{CONNECTION, PROXY_AUTHENTICATE, PROXY_AUTHORIZATION, TE, TRANSFER_ENCODING, UPGRADE},
    request::Parts,
};

use super::{MAX_HEADER_BYTES, xfcc::remove_forwarded_identity};
use crate::{
    policy::intentions::normalize::remove_connection_listed_headers,
    runtime::error::{Result, ensure},
};

static HOP_BY_HOP: [HeaderName; 8] = [
    CONNECTION,
    HeaderName::from_static("keep-alive"),
    PROXY_AUTHENTICATE,
    PROXY_AUTHORIZATION,
    HeaderName::from_static("proxy-connection"),
    TE,
    TRANSFER_ENCODING,
    UPGRADE,
];

/// The overhead that HTTP/2 counts for each field, in addition to its name and value.
const FIELD_OVERHEAD_BYTES: usize = 32;
/// The space reserved for the pseudo-headers, and for the `content-length` and `date` that hyper
/// adds.
const RESERVED_BYTES: usize = 256;
/// The most bytes that HPACK's Huffman code produces for one input byte.
const MAX_HUFFMAN_BYTES: usize = 4;

/// Removes the standard hop-by-hop fields, and the fields that `Connection` lists.
pub(crate) fn remove_hop_by_hop(fields: &mut HeaderMap) {
    // These fields are rarely present, so one scan of the names is cheaper than a hash look-up for
    // each. Bit `i` of `present` stands for `HOP_BY_HOP[i]`.
    let bit = |name| {
        HOP_BY_HOP
            .iter()
            .position(|other| other == name)
            .map_or(0, |index| 1 << index)
    };
    let present: u8 = fields.keys().map(bit).sum();
    if present != 0 {
        remove_connection_listed_headers(fields);
        for (index, name) in HOP_BY_HOP.iter().enumerate() {
            if present & (1 << index) != 0 {
                fields.remove(name);
            }
        }
    }
}

/// Removes hop-by-hop fields and `x-forwarded-client-cert` from `trailers`, and checks their size.
/// HTTP/2 forbids the hop-by-hop fields. `x-forwarded-client-cert` could forge an identity, because
/// an application may read trailers as if they were headers.
pub(super) fn clean_trailers(trailers: &mut HeaderMap) -> Result<()> {
    remove_hop_by_hop(trailers);
    remove_forwarded_identity(trailers);
    check_size("trailers", trailers, &[])
}

/// Fails if the request's head could exceed the size limit. `default_host` is counted as the host
/// if the URI has none.
pub(crate) fn check_request_size(head: &Parts, default_host: &str) -> Result<()> {
    let Parts {
        method,
        uri,
        headers,
        ..
    } = head;
    let host = uri
        .authority()
        .map_or(default_host, |authority| authority.as_str());
    let path = uri.path_and_query().map_or("", |path| path.as_str());
    check_size("request's headers", headers, &[method.as_str(), host, path])
}

/// Fails if `fields` could exceed the size limit. `request_line` holds the method, host and path,
/// which count towards the limit, and `what` names the fields in the error message.
pub(super) fn check_size(what: &str, fields: &HeaderMap, request_line: &[&str]) -> Result<()> {
    let fits = |size: fn(&[u8]) -> usize| {
        let texts = fields
            .iter()
            .flat_map(|(name, value)| [name.as_ref(), value.as_bytes()]);
        let text_bytes: usize = texts
            .chain(request_line.iter().map(|part| part.as_bytes()))
            .map(size)
            .sum();
        text_bytes + fields.len() * FIELD_OVERHEAD_BYTES + RESERVED_BYTES
            < MAX_HEADER_BYTES as usize
    };
    // Try the cheap worst-case estimate first, and look at each byte only if that is too large.
    ensure!(
        fits(|text| text.len() * MAX_HUFFMAN_BYTES) || fits(max_encoded_size),
        TooLarge,
        "the {what} are over {} KiB",
        MAX_HEADER_BYTES >> 10
    );
    Ok(())
}

/// Returns the size of `fields` as HTTP/2 measures it, which is about the memory that they occupy.
pub(super) fn decoded_size(fields: &HeaderMap) -> usize {
    fields
        .iter()
        .map(|(name, value)| name.as_str().len() + value.len() + FIELD_OVERHEAD_BYTES)
        .sum()
}

/// Returns an upper bound on the size of `text`, whether it is plain or Huffman-coded. The h2 crate
/// applies the Huffman code even when the result is longer.
fn max_encoded_size(text: &[u8]) -> usize {
    let size = |byte: &u8| match byte {
        _ if byte.is_ascii_alphanumeric() || b" %&*,-./:;=_".contains(byte) => 1,
        _ if byte.is_ascii_graphic() && *byte != b'\\' => 2,
        _ => MAX_HUFFMAN_BYTES,
    };
    text.iter().map(size).sum()
}
