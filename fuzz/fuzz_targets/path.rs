//! Fuzzes path normalization, with an intention that denies `/admin`. An application must not be
//! able to read an allowed path as being under `/admin`, and normalizing an allowed path a second
//! time must not change it.
#![no_main]

use std::sync::LazyLock;

use meshpact::{
    model::{Action, ConfigEntry, ServiceKey},
    parts::Policy,
};
use serde_json::json;

static POLICIES: LazyLock<[Policy; 3]> = LazyLock::new(|| {
    let rules = json!({"Kind": "service-intentions", "Name": "api", "Sources": [{"Name": "web",
        "Permissions": [{"Action": "deny", "HTTP": {"PathPrefix": "/admin"}}]}]});
    [
        json!({}),
        json!({"MergeSlashes": true}),
        json!({"PathWithEscapedSlashesAction": "UNESCAPE_AND_FORWARD"}),
    ]
    .map(|settings| {
        let mesh =
            json!({"Kind": "mesh", "HTTP": {"Incoming": {"RequestNormalization": settings}}});
        let entries =
            [&rules, &mesh].map(|entry| ConfigEntry::from_json(entry.to_string()).unwrap());
        Policy::new(&service("api"), Action::Allow, &entries)
    })
});

fn service(name: &str) -> ServiceKey {
    ServiceKey::new(name.parse().unwrap())
}

/// Returns the first segment of `path`, as seen by an application that percent-decodes once, merges
/// slashes and resolves dot segments.
fn first_segment(path: &str) -> String {
    let decoded = percent_encoding::percent_decode_str(path).decode_utf8_lossy();
    let mut segments = Vec::new();
    for segment in decoded.split(['/', '\\']) {
        match segment {
            "" | "." => {}
            ".." => _ = segments.pop(),
            _ => segments.push(segment),
        }
    }
    segments.first().copied().unwrap_or_default().into()
}

libfuzzer_sys::fuzz_target!(|target: &[u8]| {
    for policy in &*POLICIES {
        let Ok(mut request) = http::Request::get(target).body(()) else {
            return;
        };
        if policy
            .decide_request(&service("web"), &mut request)
            .is_ok_and(|decision| decision.is_allowed())
        {
            let normalized = request.uri().clone();
            assert!(
                !first_segment(normalized.path()).starts_with("admin"),
                "{normalized}"
            );
            assert!(
                policy
                    .decide_request(&service("web"), &mut request)
                    .is_ok_and(|decision| decision.is_allowed())
            );
            assert_eq!(*request.uri(), normalized);
        }
    }
});
