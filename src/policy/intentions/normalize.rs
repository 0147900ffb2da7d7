//! Normalises an HTTP request before it is checked against intentions. The normalised request is
//! also the one that is forwarded, so the application sees what was authorised.

use std::{borrow::Cow, fmt};

use http::{
    HeaderMap, HeaderName, HeaderValue, Request, Response, Uri,
    header::{CONNECTION, HOST, LOCATION, RETRY_AFTER},
};

use super::path;
use crate::{
    model::{
        config::mesh::{EscapedSlashes, Normalization, Underscores},
        traffic::limit_kind::LimitKind,
    },
    policy::error_format::ErrorFormat,
    runtime::{
        cause::Cause,
        error::{Error, ErrorKind, ensure, error},
    },
};

/// The reason why a request must not be served, together with the response to send instead.
#[derive(Clone, Debug)]
pub struct Refusal {
    error: Error,
    /// The `Location` to redirect the client to, if the response is a redirect.
    redirect: Option<HeaderValue>,
    /// The limit that the request has exceeded, if that is the reason.
    limit: Option<LimitKind>,
    error_format: ErrorFormat,
}

impl Refusal {
    /// Creates the refusal of a connection or request from `caller` that has exceeded `limit`.
    pub(crate) fn over_limit(limit: LimitKind, caller: impl fmt::Display) -> Self {
        let error = error!(Unavailable, "{caller} is refused: {}", limit.message());
        Self {
            limit: Some(limit),
            ..error.into()
        }
    }

    /// Returns whether the request is allowed, but is over one of the service's
    /// [limits](crate::model::policy::RateLimits). The [error](Self::error) is then `Unavailable`.
    pub fn is_over_limit(&self) -> bool {
        self.limit.is_some()
    }

    /// Returns the cause, for logging. The error names the deciding rule, which the response does
    /// not reveal to the caller.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// Builds the response to send to the caller. The status is:
    ///
    /// - 403 if the request is denied;
    /// - 400 if the request is malformed;
    /// - 307 if the `mesh` entry asks for a redirect to the normalised path;
    /// - 429 if the request is over one of the service's limits;
    /// - 503 if the service is not admitting any callers, for example while it shuts down.
    ///
    /// A gRPC request gets the corresponding gRPC status instead.
    ///
    /// If you need a boxed body type, use [`Body`](crate::Body) as `B` and map the response's body.
    pub fn to_response<B: From<&'static str>>(&self) -> Response<B> {
        if let Some(limit) = self.limit {
            let mut response = self
                .error_format
                .error_response(Cause::OverLimit, limit.message());
            // Even the lowest rate gives a new token within a second.
            response
                .headers_mut()
                .insert(RETRY_AFTER, HeaderValue::from_static("1"));
            return response;
        }
        let cause = match (self.error.kind(), &self.redirect) {
            (_, Some(_)) => Cause::PathRedirect,
            (ErrorKind::Invalid, _) => Cause::MalformedRequest,
            (ErrorKind::Unavailable, _) => Cause::NotAdmitting,
            _ => Cause::Denied,
        };
        let mut response = self.error_format.summary_response(cause);
        response
            .headers_mut()
            .extend(self.redirect.clone().map(|location| (LOCATION, location)));
        response
    }

    /// Sets whether the response is formatted as plain HTTP or as gRPC.
    pub(crate) fn with_error_format(self, error_format: ErrorFormat) -> Self {
        Self {
            error_format,
            ..self
        }
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self {
            error,
            redirect: None,
            limit: None,
            error_format: ErrorFormat::Http,
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl std::error::Error for Refusal {}

/// Normalises `request` in place, as the service that receives it will. A proxy that chooses a
/// route by the path must call this first: otherwise it would take `/public/../admin` for a path
/// under `/public/`. [`Normalize`](crate::Normalize) does so for a tower service.
///
/// Normalising decodes the escapes of letters, digits and `-._~`, turns `\` into `/`, resolves `.`
/// and `..` segments, and removes the headers that `Connection` lists.
///
/// It is safe to match the normalised path against a list of allowed paths. Do not match it against
/// a list of forbidden paths, because application servers also accept other spellings, such as
/// `/ADMIN` and `/admin;x` for `/admin`. Use a deny intention, which matches those spellings too.
///
/// ```
/// let mut request = http::Request::get("/public/%2e%2e/admin").body(())?;
/// meshpact::normalize(&mut request)?;
/// assert_eq!(request.uri(), "/admin");
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
///
/// The refusal's [error](Refusal::error) is `Invalid` if the request names two different hosts, or
/// if its path has a broken escape or a dot segment that only some servers resolve, such as `..%2F`.
pub fn normalize<B>(request: &mut Request<B>) -> Result<(), Refusal> {
    let error_format = ErrorFormat::for_request(request.headers());
    normalize_with(Normalization::default(), request)
        .and_then(|()| Ok(refuse_structural_rewrite(request.uri().path())?))
        .map_err(|refusal| refusal.with_error_format(error_format))
}

/// Fails if `path` has a backslash, or a dot segment in any spelling. An application server could
/// read such a path as having different segments from those that the proxy routed on.
pub(crate) fn refuse_structural_rewrite(path: &str) -> Result<(), Error> {
    ensure!(
        !path.contains('\\') && !path::has_dot_segment(path),
        Invalid,
        "the request is refused because its path has a dot segment or a backslash"
    );
    Ok(())
}

/// Fails unless [`normalize`] would accept `path` and leave it unchanged.
pub(crate) fn refuse_unnormalized(path: &str) -> Result<(), Error> {
    refuse_structural_rewrite(path)?;
    ensure!(
        path::has_valid_escapes(path) && (path == "*" || path::canonicalize(path) == path),
        Invalid,
        "the request is refused because its path is not normalised"
    );
    Ok(())
}

/// Normalises the headers and path of `request` in place. Fails if the request is malformed, or if
/// `settings` say to reject or redirect it.
pub(super) fn normalize_with<B>(
    settings: Normalization,
    request: &mut Request<B>,
) -> Result<(), Refusal> {
    normalize_headers(settings.headers_with_underscores_action, request)?;
    let original_path = request.uri().path();
    // `OPTIONS *` and `CONNECT host:port` have no path.
    if !original_path.starts_with('/') {
        return Ok(());
    }
    let slash_action = settings.path_with_escaped_slashes_action;
    let keeps_escaped_slashes = matches!(
        slash_action,
        EscapedSlashes::ImplementationSpecificDefault | EscapedSlashes::KeepUnchanged
    );
    let must_unescape = !keeps_escaped_slashes && path::has_escaped_slash(original_path);
    if must_unescape && slash_action == EscapedSlashes::RejectRequest {
        return Err(malformed("its path has an escaped slash"));
    }
    let mut rewritten = if must_unescape {
        path::unescape_slashes(original_path)
    } else {
        original_path.into()
    };
    if !settings.insecure_disable_path_normalization {
        if !path::has_valid_escapes(original_path) {
            return Err(malformed("its path has %00 or a broken escape"));
        }
        apply_rewrite(&mut rewritten, path::canonicalize);
    }
    if settings.merge_slashes {
        apply_rewrite(&mut rewritten, path::merge_slashes);
    }
    if rewritten == original_path {
        return Ok(());
    }
    let target = request.uri().query().map_or_else(
        || rewritten.to_string(),
        |query| format!("{rewritten}?{query}"),
    );
    if must_unescape && slash_action == EscapedSlashes::UnescapeAndRedirect {
        // Keep only one leading slash: a `Location` of `//host` would send the client to another
        // site.
        let location = format!("/{}", target.trim_start_matches(['/', '\\']))
            .parse()
            .ok();
        return Err(Refusal {
            redirect: location,
            ..malformed("its path has an escaped slash")
        });
    }
    let mut parts = request.uri().clone().into_parts();
    parts.path_and_query = Some(
        target
            .parse()
            .map_err(|_| malformed("its path cannot be normalised"))?,
    );
    *request.uri_mut() =
        Uri::from_parts(parts).map_err(|_| malformed("its path cannot be normalised"))?;
    Ok(())
}

/// Removes the headers listed in `Connection`, rejects conflicting hosts, and applies the
/// configured action to header names that contain underscores.
fn normalize_headers<B>(underscores: Underscores, request: &mut Request<B>) -> Result<(), Refusal> {
    // Remove the headers that `Connection` lists before intentions are checked. A later hop would
    // drop them anyway, so a permission could otherwise match a header that the application never
    // sees.
    remove_connection_listed_headers(request.headers_mut());
    // The URI's authority and every `Host` header must agree, so that intentions and the
    // application see the same host whichever of them they read.
    let mut hosts = request
        .headers()
        .get_all(HOST)
        .into_iter()
        .map(HeaderValue::as_bytes);
    let first_host = request
        .uri()
        .authority()
        .map(|authority| authority.as_str().as_bytes())
        .or_else(|| hosts.next());
    if first_host
        .is_some_and(|first_host| hosts.any(|other| !other.eq_ignore_ascii_case(first_host)))
    {
        return Err(malformed("it names two different hosts"));
    }
    if underscores != Underscores::Allow {
        let names: Vec<HeaderName> = request
            .headers()
            .keys()
            .filter(|name| name.as_str().contains('_'))
            .cloned()
            .collect();
        for name in names {
            if underscores == Underscores::RejectRequest {
                return Err(malformed("a header's name has an underscore"));
            }
            request.headers_mut().remove(name);
        }
    }
    Ok(())
}

/// Removes the hop-by-hop headers that `Connection` lists, except for the headers that frame or
/// address the message.
///
/// The removed names are also taken out of `Connection`. Otherwise a client could list a header that
/// a middleware adds later, and the next proxy would remove that header.
pub(crate) fn remove_connection_listed_headers(headers: &mut HeaderMap) {
    const KEPT: [&str; 8] = [
        "close",
        "keep-alive",
        "connection",
        "content-length",
        "host",
        "te",
        "transfer-encoding",
        "upgrade",
    ];
    let is_kept = |token: &&[u8]| {
        KEPT.iter()
            .any(|kept| token.eq_ignore_ascii_case(kept.as_bytes()))
    };
    let lists = headers.get_all(CONNECTION);
    let tokens = || {
        let tokens = lists
            .iter()
            .flat_map(|list| list.as_bytes().split(|byte| *byte == b','));
        tokens.map(<[u8]>::trim_ascii)
    };
    if tokens().all(|token| is_kept(&token)) {
        return;
    }
    let (kept, removed): (Vec<_>, Vec<_>) = tokens().partition(is_kept);
    let removed: Vec<_> = removed
        .into_iter()
        .flat_map(HeaderName::from_bytes)
        .collect();
    match HeaderValue::from_bytes(&kept.join(&b", "[..])) {
        Ok(list) if !list.is_empty() => headers.insert(CONNECTION, list),
        _ => headers.remove(CONNECTION),
    };
    for name in removed {
        headers.remove(name);
    }
}

/// Replaces `path` with the result of `step`. A step returns `Cow::Borrowed` when it leaves the
/// path unchanged.
fn apply_rewrite(path: &mut Cow<'_, str>, step: fn(&str) -> Cow<'_, str>) {
    if let Cow::Owned(changed) = step(path) {
        *path = changed.into();
    }
}

/// Returns a refusal that results in a 400 response.
fn malformed(reason: &str) -> Refusal {
    error!(Invalid, "the request is refused because {reason}").into()
}
