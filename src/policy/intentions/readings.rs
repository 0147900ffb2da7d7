//! Lists the *readings* of a request: the paths and methods that common application servers could
//! interpret it as having. For example, Tomcat serves `/admin;x/users` as `/admin/users`.
//!
//! A proxy cannot know which server is behind it, so a request is allowed only if every reading is
//! allowed.

use std::borrow::Cow;

use http::Method;
use percent_encoding::percent_decode_str;

use super::path;
use crate::model::config::http_match::{KNOWN_METHODS, RequestHead};

/// The maximum number of readings of one path. A legitimate path has only a few. The limit stops a
/// crafted path from costing hundreds of policy evaluations.
const MAX_PATH_READINGS: usize = 48;

/// The headers with which Rails, Symfony, grpc-gateway and others let a `POST` act as another
/// method.
const METHOD_OVERRIDE_HEADERS: [&str; 3] = [
    "x-http-method-override",
    "x-http-method",
    "x-method-override",
];

type Rewrite = fn(&str) -> Cow<'_, str>;

/// The transformations that a server may apply to a path after decoding it, in order. Servers
/// differ in which ones they apply, so every combination is tried.
const REWRITES: [Rewrite; 6] = [
    |path| path.replace("%2F", "/").into(),
    |path| path.replace("%5C", "/").into(),
    path::drop_parameters,
    path::merge_slashes,
    path::resolve_dots,
    // Slashes are merged both before and after dots are resolved, because the two orders give
    // different paths.
    path::merge_slashes,
];

/// Returns the readings that a percent-decoding server could give to `sent`, the path that is
/// forwarded to the application. Each reading has [minimal escapes](path::minimize_escapes).
/// Returns `None` if there are more than [`MAX_PATH_READINGS`].
pub(super) fn paths(sent: &str) -> Option<impl Iterator<Item = Cow<'_, str>>> {
    let decoded = path::minimize_escapes(sent);
    let is_plain =
        !decoded.contains(['%', ';']) && !decoded.contains("//") && !decoded.contains("/.");
    // Most paths have a single reading, which is returned without allocating a list.
    if is_plain {
        return Some(Some(decoded).into_iter().chain(Vec::new()));
    }
    // Before decoding, Tomcat drops the `;parameters` of each segment, and Fastify cuts the path at
    // the first `;`.
    let stripped = path::drop_parameters(sent);
    let undecoded = [&stripped, path::without_parameters(sent)];
    let mut readings = vec![decoded];
    add_unique(
        &mut readings,
        undecoded.map(|path| path::minimize_escapes(path).into_owned()),
    );
    for rewrite in REWRITES {
        let rewritten: Vec<_> = readings
            .iter()
            .map(|path| rewrite(path).into_owned())
            .collect();
        add_unique(&mut readings, rewritten);
        if readings.len() > MAX_PATH_READINGS {
            return None;
        }
    }
    Some(None.into_iter().chain(readings))
}

/// Returns the methods that a `POST` requests through a method override header or the `_method`
/// query parameter. The list is empty for nearly all requests.
pub(super) fn method_overrides(request: RequestHead<'_>) -> Vec<&'static Method> {
    if !request.method.as_str().eq_ignore_ascii_case("POST") {
        return Vec::new();
    }
    let is_override = |name: &str| {
        METHOD_OVERRIDE_HEADERS
            .iter()
            .any(|header| is_same_cgi_name(name, header))
    };
    let headers = request
        .headers
        .iter()
        .filter(|(name, _)| is_override(name.as_str()));
    let in_headers = headers.flat_map(|(_, list)| list.as_bytes().split(|byte| *byte == b','));
    let parameters = request
        .uri
        .query()
        .into_iter()
        .flat_map(|query| query.split('&'));
    let in_query = parameters.filter_map(|parameter| {
        let (name, value) = parameter.split_once('=')?;
        // PHP turns a dot in a parameter's name into an underscore.
        is_same_cgi_name(&percent_decode_str(name).decode_utf8_lossy(), "_method")
            .then(|| percent_decode_str(value).into())
    });
    let requested: Vec<_> = in_headers.map(Cow::Borrowed).chain(in_query).collect();
    let is_requested = |method: &&Method| {
        requested.iter().any(|name| {
            name.trim_ascii()
                .eq_ignore_ascii_case(method.as_str().as_bytes())
        })
    };
    KNOWN_METHODS.iter().filter(is_requested).collect()
}

/// Returns whether two names are equal when `-`, `_` and `.` are treated as the same character, as
/// they are in CGI variables. For example, WSGI, Rack and PHP read the header `x_role` as `x-role`.
pub(super) fn is_same_cgi_name(left: &str, right: &str) -> bool {
    let is_separator = |byte| matches!(byte, b'-' | b'_' | b'.');
    left.len() == right.len()
        && left
            .bytes()
            .zip(right.bytes())
            .all(|(a, b)| a == b || (is_separator(a) && is_separator(b)))
}

/// Appends the candidates that are not yet in `readings`.
fn add_unique(readings: &mut Vec<Cow<'_, str>>, candidates: impl IntoIterator<Item = String>) {
    for candidate in candidates {
        if !readings.iter().any(|reading| *reading == candidate) {
            readings.push(candidate.into());
        }
    }
}
