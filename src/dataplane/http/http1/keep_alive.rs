//! The `Keep-Alive` header, with which an HTTP/1.1 server announces when it closes an idle
//! connection.

use std::time::Duration;

use http::{HeaderMap, HeaderName};

static KEEP_ALIVE: HeaderName = HeaderName::from_static("keep-alive");

/// How long before the announced time a connection stops taking requests. The margin covers the
/// time that the response and the next request spend on their way.
const MARGIN: Duration = Duration::from_secs(1);

/// Returns how long after a response with these `headers` its connection can safely take another
/// request, or `None` if the response announces no timeout.
pub(super) fn reuse_period(headers: &HeaderMap) -> Option<Duration> {
    let seconds = headers
        .get_all(&KEEP_ALIVE)
        .into_iter()
        .filter_map(|list| list.to_str().ok())
        .flat_map(|list| list.split([',', ';']))
        .filter_map(|parameter| parameter.split_once('='))
        .filter(|(name, _)| name.trim().eq_ignore_ascii_case("timeout"))
        .find_map(|(_, value)| value.trim().trim_matches('"').parse::<u32>().ok())?;
    let timeout = Duration::from_secs(seconds.into());
    Some(timeout - MARGIN.min(timeout / 2))
}
