//! Adapts the head of a message to HTTP/2, and restores what HTTP/2 cannot express.
//!
//! Between two meshpact processes, the spelling of header names and a status's reason phrase travel
//! in headers of their own. Anywhere else they are extensions of the message.

use std::time::SystemTime;

use http::{
    Extensions, HeaderMap, HeaderName, HeaderValue, Method, StatusCode,
    header::{CONNECTION, CONTENT_LENGTH, DATE, TE, TRANSFER_ENCODING, UPGRADE},
    request, response,
};
use http_body::Body as _;
use hyper::ext::ReasonPhrase;

use crate::{
    dataplane::http::{alpn::Alpn, body::Body, fields::check_size, spelling::Spelling},
    policy::intentions::normalize::remove_connection_listed_headers,
};

const SPELLING: HeaderName = HeaderName::from_static("x-meshpact-spelling");
const REASON: HeaderName = HeaderName::from_static("x-meshpact-reason");

/// The headers that make an HTTP/2 message malformed.
static CONNECTION_SPECIFIC: [HeaderName; 6] = [
    CONNECTION,
    HeaderName::from_static("keep-alive"),
    HeaderName::from_static("proxy-connection"),
    TE,
    TRANSFER_ENCODING,
    UPGRADE,
];

/// Prepares the head of a request that is sent with `body`.
pub(super) fn encode_request(head: &mut request::Parts, body: &Body, alpn: Alpn) {
    let accepts_trailers = head
        .headers
        .get(TE)
        .is_some_and(|value| value == "trailers");
    remove_connection_specific(&mut head.headers);
    if accepts_trailers {
        head.headers
            .insert(TE, HeaderValue::from_static("trailers"));
    }
    let usually_has_body = matches!(head.method, Method::POST | Method::PUT | Method::PATCH);
    if usually_has_body || !body.is_end_stream() {
        announce_length(&mut head.headers, body);
    }
    if let Some(protocol) = head.extensions.remove::<hyper::ext::Protocol>() {
        head.extensions
            .insert(h2::ext::Protocol::from(protocol.as_str()));
    }
    if alpn == Alpn::MeshpactV2 {
        let host = head
            .uri
            .authority()
            .map_or("", |authority| authority.as_str());
        let path = head.uri.path_and_query().map_or("", |path| path.as_str());
        let spelling = head
            .extensions
            .remove::<Spelling>()
            .map(|spelling| spelling.0);
        set_if_room(
            &mut head.headers,
            SPELLING,
            spelling,
            &[head.method.as_str(), host, path],
        );
    }
}

/// Prepares the head of the response to a request with `method`. Returns the body to send, which is
/// empty for a response that may not have one.
pub(super) fn encode_response(
    head: &mut response::Parts,
    body: Body,
    method: &Method,
    alpn: Alpn,
) -> Body {
    remove_connection_specific(&mut head.headers);
    head.headers.entry(DATE).or_insert_with(current_date);
    let has_no_content = matches!(
        head.status,
        StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED
    );
    if !has_no_content && !body.is_end_stream() {
        announce_length(&mut head.headers, &body);
    }
    if alpn == Alpn::MeshpactV2 {
        let spelling = head
            .extensions
            .remove::<Spelling>()
            .map(|spelling| spelling.0);
        set_if_room(&mut head.headers, SPELLING, spelling, &[]);
        let reason = head.extensions.remove::<ReasonPhrase>();
        let reason = reason.and_then(|reason| HeaderValue::from_bytes(reason.as_bytes()).ok());
        set_if_room(&mut head.headers, REASON, reason, &[]);
    }
    if has_no_content || method == Method::HEAD {
        Body::empty()
    } else {
        body
    }
}

/// Turns the headers that the sending side has added back into extensions.
pub(super) fn decode(headers: &mut HeaderMap, extensions: &mut Extensions, alpn: Alpn) {
    if alpn != Alpn::MeshpactV2 {
        return;
    }
    // Removing the headers in reverse order leaves the other headers in their places.
    let reason = headers.remove(REASON);
    if let Some(reason) = reason.and_then(|reason| ReasonPhrase::try_from(reason.as_bytes()).ok()) {
        extensions.insert(reason);
    }
    if let Some(names) = headers.remove(SPELLING) {
        extensions.insert(Spelling(names));
    }
}

/// Returns the length that `headers` state for their message's body. h2 checks the body against it.
pub(super) fn stated_length(headers: &HeaderMap) -> Option<u64> {
    headers.get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok()
}

fn announce_length(headers: &mut HeaderMap, body: &Body) {
    if let Some(length) = body.size_hint().exact() {
        headers
            .entry(CONTENT_LENGTH)
            .or_insert_with(|| length.into());
    }
}

fn remove_connection_specific(headers: &mut HeaderMap) {
    if headers
        .keys()
        .any(|name| CONNECTION_SPECIFIC.contains(name))
    {
        remove_connection_listed_headers(headers);
        for name in &CONNECTION_SPECIFIC {
            headers.remove(name);
        }
    }
}

/// Sets the header `name` to `value`, in place of any value that the message came with. The header is
/// left out if it would make the head too large.
fn set_if_room(
    headers: &mut HeaderMap,
    name: HeaderName,
    value: Option<HeaderValue>,
    request_line: &[&str],
) {
    let is_set = value.is_some_and(|value| {
        headers.insert(&name, value);
        check_size("headers", headers, request_line).is_ok()
    });
    if !is_set {
        headers.remove(name);
    }
}

fn current_date() -> HeaderValue {
    let date = httpdate::fmt_http_date(SystemTime::now());
    HeaderValue::try_from(date).unwrap_or(HeaderValue::from_static(""))
}
