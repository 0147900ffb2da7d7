//! Stops a redirect from sending a workload's HTTP client to another service.
//!
//! A client such as reqwest follows redirects by itself. Without this check, any service that the
//! workload calls, even in a peer cluster, could have the request repeated at another service under
//! the workload's identity.

use http::{Response, Uri, header::LOCATION};

use crate::model::target::Target;

/// Returns whether `response`, which came from `target`, could redirect its client to any other
/// service in the mesh.
pub(super) fn leaves_target<B>(response: &Response<B>, target: &Target) -> bool {
    let mut locations = response.headers().get_all(LOCATION).into_iter();
    response.status().is_redirection()
        && !locations.all(|location| is_safe(&String::from_utf8_lossy(location.as_bytes()), target))
}

/// Returns whether `location` certainly stays at `target`, or leads out of the mesh.
fn is_safe(location: &str, target: &Target) -> bool {
    // URL parsers ignore tabs and leading spaces, and read a backslash as a slash.
    let location = location.trim().replace('\t', "").replace('\\', "/");
    let location = location.to_ascii_lowercase();
    let first_segment = location.split(['/', '?', '#']).next().unwrap_or_default();
    if !location.starts_with("//") && !first_segment.contains(':') {
        return true;
    }
    // An `https` URL cannot lead into the mesh, because the local socket through which the client
    // reaches the mesh accepts only plain HTTP.
    if location.starts_with("https://") {
        return true;
    }
    let Some(rest) = location.trim_start_matches("http:").strip_prefix("//") else {
        return false;
    };
    let authority = rest.split(['/', '?', '#']).next().unwrap_or_default();
    let uri = authority.parse::<Uri>().ok();
    let named = uri.and_then(|uri| Target::from_host(uri.host()?).ok());
    !authority.contains('@') && named.as_ref() == Some(target)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_location_may_stay_at_its_service_or_leave_the_mesh() {
        let api = Target::peer("east", "api");
        for location in [
            "/next",
            "next?to=http://payments/",
            "/a:b//c",
            "http://api.east.peer/next",
            "HTTP://API.service.east.peer.consul:80",
            "//api.east.peer/next",
            "https://login.example.com/",
        ] {
            assert!(is_safe(location, &api), "{location}");
        }
    }

    #[test]
    fn no_spelling_of_another_service_is_safe() {
        let api = Target::peer("east", "api");
        for location in [
            "http://payments/refund",
            "http://api/refund",
            "//payments/refund",
            "///payments/refund",
            "/\\payments/refund",
            "/\t/payments/refund",
            " hTTp:\\\\payments/refund",
            "http:/payments/refund",
            "http://api.east.peer@payments/",
            "http://payments\\@api.east.peer/",
            "http://payments#.api.east.peer",
        ] {
            assert!(!is_safe(location, &api), "{location}");
        }
    }
}
