//! Checks intentions against models of how common application servers parse requests. No server may
//! interpret a request that the proxy allows as one that the intentions deny.

use http::Request;
use meshpact::{
    model::{Action, ServiceKey},
    parts::Policy,
};
use percent_encoding::percent_decode_str;
use proptest::{collection::vec, prelude::*, sample::select};
use serde_json::json;

use crate::support::entry_from_json;

/// The transformations that a server applies to a path, in order, before it routes the request.
struct ServerModel {
    name: &'static str,
    steps: &'static [fn(&str) -> String],
}

const SERVERS: [ServerModel; 8] = [
    ServerModel {
        name: "axum",
        steps: &[],
    },
    ServerModel {
        name: "Go",
        steps: &[decode, merge_slashes, resolve_dots],
    },
    ServerModel {
        name: "Flask",
        steps: &[decode, merge_slashes],
    },
    ServerModel {
        name: "Express",
        steps: &[str::to_ascii_lowercase, drop_final_slash],
    },
    ServerModel {
        name: "Fastify",
        steps: &[end_at_semicolon, decode],
    },
    ServerModel {
        name: "Tomcat",
        steps: &[drop_parameters, decode, merge_slashes, resolve_dots],
    },
    ServerModel {
        name: "Jetty",
        steps: &[drop_parameters, decode, resolve_dots],
    },
    ServerModel {
        name: "IIS",
        steps: &[
            decode,
            backslashes_to_slashes,
            merge_slashes,
            resolve_dots,
            str::to_ascii_lowercase,
            drop_final_slash,
        ],
    },
];

const DENIED_PREFIX: &str = "/admin/";
const DENIED_PATHS: [&str; 3] = ["/metrics", "/users:purge", "/my café"];

/// The segments of generated paths, chosen so that many paths closely resemble a denied path.
const SEGMENTS: &[&str] = &[
    "admin",
    "Admin",
    "%61dmin",
    "metrics",
    "metric%73",
    "users:purge",
    "users%3Apurge",
    "users%3apurge",
    "my%20caf%C3%A9",
    "my%20caf%c3%a9",
    "public",
    "",
    ".",
    "..",
    "%2e%2E",
];
const PARAMETERS: &[&str] = &["", "", "", ";", ";x", ";x=%2F..", "%3Bx"];
const SEPARATORS: &[&str] = &["/", "/", "/", "/", "//", "%2F", "%2f", "%5C", "\\"];

fn decode(path: &str) -> String {
    percent_decode_str(path).decode_utf8_lossy().into()
}

fn backslashes_to_slashes(path: &str) -> String {
    path.replace('\\', "/")
}

fn end_at_semicolon(path: &str) -> String {
    path.split(';').next().unwrap().into()
}

fn drop_parameters(path: &str) -> String {
    path.split('/')
        .map(end_at_semicolon)
        .collect::<Vec<_>>()
        .join("/")
}

fn drop_final_slash(path: &str) -> String {
    path.strip_suffix('/').unwrap_or(path).into()
}

fn merge_slashes(path: &str) -> String {
    if path.contains("//") {
        merge_slashes(&path.replace("//", "/"))
    } else {
        path.into()
    }
}

fn resolve_dots(path: &str) -> String {
    let mut kept = Vec::new();
    for segment in path.split('/').skip(1) {
        match segment {
            "." => {}
            ".." => _ = kept.pop(),
            _ => kept.push(segment),
        }
    }
    format!("/{}", kept.join("/"))
}

/// Returns the normalised request that the proxy would forward, or `None` if it is rejected.
fn forwarded_request(mut request: Request<()>) -> Option<Request<()>> {
    let paths = DENIED_PATHS.map(|path| json!({"PathExact": path}));
    let others = [
        json!({"PathPrefix": DENIED_PREFIX}),
        json!({"Methods": ["DELETE"]}),
        json!({"Header": [{"Name": "x-debug", "Exact": "on"}]}),
    ];
    let mut permissions: Vec<_> = paths
        .iter()
        .chain(&others)
        .map(|http| json!({"Action": "deny", "HTTP": http}))
        .collect();
    permissions.push(json!({"Action": "allow", "HTTP": {"PathPrefix": "/"}}));
    let rules = json!({
        "Kind": "service-intentions",
        "Name": "api",
        "Sources": [{"Name": "web", "Permissions": permissions}],
    });
    let [web, api] = ["web", "api"].map(|name| ServiceKey::new(name.parse().unwrap()));
    let policy = Policy::new(&api, Action::Deny, [&entry_from_json(rules)]);
    let is_allowed = policy
        .decide_request(&web, &mut request)
        .is_ok_and(|decision| decision.is_allowed());
    is_allowed.then_some(request)
}

fn paths(
    segments: &'static [&'static str],
    separators: &'static [&'static str],
) -> impl Strategy<Value = String> {
    vec(
        (select(separators), select(segments), select(PARAMETERS)),
        1..5,
    )
    .prop_map(|parts| {
        let mut path = String::new();
        for (separator, segment, parameters) in parts {
            let separator = if path.is_empty() { "/" } else { separator };
            path.extend([separator, segment, parameters]);
        }
        path
    })
}

proptest! {
    #![proptest_config(super::config_with_cases(8192))]

    #[test]
    fn no_server_interprets_an_allowed_path_as_a_denied_path(
        path in paths(SEGMENTS, SEPARATORS),
    ) {
        if let Some(request) = forwarded_request(Request::get(&path).body(()).unwrap()) {
            for ServerModel { name, steps } in SERVERS {
                let forwarded = request.uri().path().to_owned();
                let parsed = steps.iter().fold(forwarded, |path, step| step(&path));
                prop_assert!(
                    !parsed.starts_with(DENIED_PREFIX) && !DENIED_PATHS.contains(&&*parsed),
                    "{} reads {}", name, parsed
                );
            }
        }
    }
}

proptest! {
    #![proptest_config(super::config_with_cases(1024))]

    #[test]
    fn paths_that_only_resemble_a_denied_path_are_allowed(
        path in paths(
            &["administrator", "metrics2", "users%3Alist", "th%c3%a9", "%7Ebob", "public"],
            &["/", "//", "%2F"],
        ),
        suffix in select(&["", "/admin/users", "/metrics"][..]),
    ) {
        prop_assume!(!path.contains(".."));
        let request = Request::get(format!("{path}{suffix}")).body(()).unwrap();
        prop_assert!(forwarded_request(request).is_some());
    }

    #[test]
    fn a_method_or_header_is_denied_exactly_if_some_server_would_see_a_denied_value(
        method in select(&["GET", "POST", "post", "DELETE", "delete", "dElEtE", "PROPFIND"][..]),
        headers in vec(select(&[
            ("x-debug", "on"), ("x-debug", "off"), ("x_debug", "on"), ("x-debugger", "on"),
            ("x-http-method-override", "delete"), ("x-http-method-override", "PUT"),
        ][..]), 0..4),
    ) {
        let mut request = Request::builder().method(method);
        for (name, value) in &headers {
            request = request.header(*name, *value);
        }
        let is_overridden = method.eq_ignore_ascii_case("POST")
            && headers.contains(&("x-http-method-override", "delete"));
        let has_debug_header = headers
            .iter()
            .any(|(name, value)| name.replace('_', "-") == "x-debug" && *value == "on");
        let is_denied = method.eq_ignore_ascii_case("DELETE") || is_overridden || has_debug_header;
        prop_assert_eq!(forwarded_request(request.body(()).unwrap()).is_none(), is_denied);
    }
}
