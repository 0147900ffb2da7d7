//! Validates and rewrites a request's path and host, and adapts the request to the HTTP version of
//! its connection.

use http::{
    HeaderMap, HeaderValue, Method, Request, Uri, Version,
    header::{CONTENT_LENGTH, COOKIE, HOST, TRANSFER_ENCODING},
    request::Parts,
    uri::{Authority, PathAndQuery, Scheme},
};
use http_body::Body as _;

use super::body::Body;
use crate::{
    model::target::Target,
    policy::intentions::normalize::refuse_structural_rewrite,
    runtime::error::{Quoted, Result, ensure, error},
};

/// Rejects a path that does not start with `/`. A URI such as `users` parses as a host without a
/// path, and would otherwise be sent as `/`.
pub(crate) fn check_path(head: &Parts) -> Result<()> {
    let Parts { method, uri, .. } = head;
    let needs_no_path =
        method == Method::CONNECT || (method == Method::OPTIONS && uri.path() == "*");
    ensure!(
        needs_no_path || uri.path().starts_with('/'),
        Invalid,
        "the path {} must start with /",
        Quoted(&uri.to_string())
    );
    Ok(())
}

/// Returns the target that the request's host names. The host is in the URI, or else in `Host`.
pub(crate) fn target_of(head: &Parts) -> Result<Target> {
    let from_header = || Authority::try_from(head.headers.get(HOST)?.as_bytes()).ok();
    let authority = head.uri.authority().cloned().or_else(from_header);
    let authority = authority.ok_or_else(|| {
        error!(
            Invalid,
            "the request has no host to name its target; use a URI such as http://api/path"
        )
    })?;
    // `web@west` is how a peer's service is displayed, but in a URI it means the user `web` at the
    // host `west`. The message leaves the text out, because it may be a password.
    ensure!(
        !authority.as_str().contains('@'),
        Invalid,
        "the URI has an @ in its host; a peer's service is http://SERVICE.PEER.peer/"
    );
    Target::from_host(authority.host())
}

/// Adapts `request` to HTTP/2 or HTTP/1.1. In particular, puts the host where that version expects
/// it: in the URI for HTTP/2, and in the `Host` header for HTTP/1.1. A request that names no host
/// gets `default_host`.
pub(crate) fn adapt_to_version(
    request: &mut Request<Body>,
    default_host: &str,
    is_http2: bool,
) -> Result<()> {
    let invalid = || error!(Invalid, "the request has no valid host");
    *request.version_mut() = if is_http2 {
        Version::HTTP_2
    } else {
        Version::HTTP_11
    };
    if !is_http2 {
        join_cookies(request.headers_mut());
        let body = std::mem::take(request.body_mut());
        announce_unknown_length(request.headers_mut(), &body);
        *request.body_mut() = body;
    }
    let mut hosts = request.headers().get_all(HOST).into_iter();
    let first_host = hosts.next();
    ensure!(
        hosts.all(|other| Some(other) == first_host),
        Invalid,
        "the request names two different hosts"
    );
    let uri_host = request.uri().authority().cloned();
    let is_host_in_place = if is_http2 {
        uri_host.is_some() && !request.headers().contains_key(HOST)
    } else {
        uri_host.is_none() && request.headers().contains_key(HOST)
    };
    if is_host_in_place || request.method() == Method::CONNECT {
        return Ok(());
    }
    // An empty `Host` is legal, and says that the request names no host.
    let header_host = request
        .headers_mut()
        .remove(HOST)
        .filter(|host| !host.is_empty());
    let host = match (header_host, uri_host) {
        (Some(header), _) => Authority::try_from(header.as_bytes()).map_err(|_| invalid())?,
        (None, Some(authority)) => authority,
        (None, None) => default_host.parse().map_err(|_| invalid())?,
    };
    let path = request
        .uri()
        .path_and_query()
        .cloned()
        .unwrap_or(PathAndQuery::from_static("/"));
    *request.uri_mut() = if is_http2 {
        Uri::builder()
            .scheme(Scheme::HTTP)
            .authority(host)
            .path_and_query(path)
            .build()
            .map_err(|_| invalid())?
    } else {
        request.headers_mut().insert(
            HOST,
            HeaderValue::from_str(host.as_str()).map_err(|_| invalid())?,
        );
        path.into()
    };
    Ok(())
}

/// Replaces `prefix` at the start of the path with `replacement`.
pub(crate) fn rewrite_prefix(uri: &mut Uri, prefix: &str, replacement: &str) -> Result<()> {
    let invalid = || error!(Invalid, "the rewritten path is not valid");
    let rest = uri
        .path_and_query()
        .and_then(|path| path.as_str().strip_prefix(prefix))
        .unwrap_or_default();
    let mut parts = uri.clone().into_parts();
    parts.path_and_query = Some(
        format!("{replacement}{rest}")
            .try_into()
            .map_err(|_| invalid())?,
    );
    let rewritten = Uri::from_parts(parts).map_err(|_| invalid())?;
    // With the prefix `/public/v2` and the replacement `/public/`, the path `/public/v2../admin`
    // would become `/public/../admin`, and so leave the prefix that it was routed by. So refuse a
    // rewritten path with a dot segment or a backslash, unless the original path had one already.
    if refuse_structural_rewrite(uri.path()).is_ok() {
        refuse_structural_rewrite(rewritten.path())?;
    }
    *uri = rewritten;
    Ok(())
}

/// Sets `Transfer-Encoding` on an HTTP/1.1 request whose `body` has an unknown length. Without that
/// header, hyper would send a GET request with no body at all.
pub(crate) fn announce_unknown_length(headers: &mut HeaderMap, body: &Body) {
    let has_unknown_length = !body.is_end_stream() && body.size_hint().exact().is_none();
    if has_unknown_length && !headers.contains_key(CONTENT_LENGTH) {
        headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
}

/// Joins the `Cookie` headers. HTTP/2 may send each cookie as a separate header, but HTTP/1.1
/// allows only one `Cookie` header.
pub(crate) fn join_cookies(headers: &mut HeaderMap) {
    if headers.get_all(COOKIE).iter().nth(1).is_some() {
        let cookies: Vec<_> = headers
            .get_all(COOKIE)
            .iter()
            .map(HeaderValue::as_bytes)
            .collect();
        if let Ok(joined) = HeaderValue::from_bytes(&cookies.join(&b"; "[..])) {
            headers.insert(COOKIE, joined);
        }
    }
}
