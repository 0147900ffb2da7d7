//! Tests intentions with HTTP permissions, and the request normalisation that they rely on.

use http::Request;
use meshpact::{Body, Cluster, ErrorKind, Workload, parts::ConfigChange};
use serde_json::{Value, json};

use crate::support::*;

/// Starts a cluster in which `permissions` govern requests from `web` to `api`, and returns it with
/// the `web` workload. `api` responds with the caller, HTTP version and path that it saw.
async fn cluster_with_permissions(permissions: Value) -> (Cluster, Workload) {
    let east = cluster("east").await;
    let entries = [
        json!({"Kind": "service-defaults", "Name": "api", "Protocol": "http"}),
        json!({
            "Kind": "service-intentions",
            "Name": "api",
            "Sources": [{"Name": "web", "Permissions": permissions}],
        }),
    ];
    east.config()
        .apply(entries.map(entry_from_json).map(ConfigChange::put))
        .await
        .unwrap();
    http_service(&east, "api", request_info_router()).await;
    let web = workload(&east, "web").await;
    (east, web)
}

/// Starts a cluster in which `web` may request every path of `api` except the prefix `/admin`.
async fn cluster_denying_admin() -> (Cluster, Workload) {
    cluster_with_permissions(json!([
        {"Action": "deny", "HTTP": {"PathPrefix": "/admin"}},
        {"Action": "allow", "HTTP": {"PathPrefix": "/"}},
    ]))
    .await
}

async fn set_normalization(cluster: &Cluster, settings: Value) {
    let mesh = json!({"Kind": "mesh", "HTTP": {"Incoming": {"RequestNormalization": settings}}});
    cluster.config().write(entry_from_json(mesh)).await.unwrap();
}

#[tokio::test]
async fn a_deny_only_rule_does_not_allow_other_traffic() {
    let (east, web) =
        cluster_with_permissions(json!([{"Action": "deny", "HTTP": {"PathExact": "/admin"}}]))
            .await;
    for path in ["/admin", "/other"] {
        assert_eq!(
            get(&web, "api", path).await,
            (403, "RBAC: access denied".into())
        );
    }

    let address = echo_service(&east, "api").await;
    let endpoints = web.resolve("api").await.unwrap().get();
    let plain = endpoints
        .iter()
        .find(|endpoint| endpoint.address().port() == address.port())
        .unwrap();
    let mut stream = web
        .connect_over(
            tokio::net::TcpStream::connect(address).await.unwrap(),
            plain,
        )
        .await
        .unwrap();
    assert!(
        !echoes(&mut stream).await,
        "no request can be seen on plain TCP"
    );
}

#[tokio::test]
async fn a_denied_path_cannot_be_reached_by_another_spelling() {
    let (_east, web) = cluster_denying_admin().await;
    let spellings = [
        "/admin",
        "//admin",
        "/x/../admin",
        "/%61dmin",
        "/./admin",
        "/../admin",
        "/x/%2e%2E/admin",
        "/x\\..\\admin",
        "/x/..;y/admin",
        "/%2Fadmin",
        "/x%2F..%2Fadmin",
        "/x%5c..%5cadmin",
        "/x/%2F../admin",
        "/admin%2F..%2Fx",
    ];
    for path in spellings {
        assert_eq!(get(&web, "api", path).await.0, 403, "{path} over HTTP/2");
        assert_eq!(
            raw_get(web.connect("api").await.unwrap(), path, "").await.0,
            403,
            "{path} over HTTP/1.1"
        );
    }
    for path in ["/a%00", "/%%361dmin", "/a%zz"] {
        assert_eq!(get(&web, "api", path).await.0, 400, "{path}");
    }
}

#[tokio::test]
async fn a_deny_holds_against_parameters_escapes_method_case_and_repeated_headers() {
    let denies = [
        json!({"PathPrefix": "/admin/"}),
        json!({"PathExact": "/users:purge"}),
        json!({"PathExact": "/%7Eroot"}),
        json!({"PathExact": "/my files"}),
        json!({"PathExact": "/files/a%2Fb"}),
        json!({"PathRegex": "/v[0-9]/debug:.*"}),
        json!({"Methods": ["DELETE"]}),
        json!({"Header": [{"Name": "x-debug", "Exact": "on"}]}),
    ];
    let mut permissions = Vec::from(denies.map(|http| json!({"Action": "deny", "HTTP": http})));
    permissions.push(json!({"Action": "allow", "HTTP": {"PathPrefix": "/"}}));
    let (_east, web) = cluster_with_permissions(permissions.into()).await;
    let cases = [
        ("GET /;/admin/users", "", 403),
        ("GET /admin;x/users", "", 403),
        ("GET /users%3apurge;x", "", 403),
        ("GET /~root", "", 403),
        ("GET /my%20files", "", 403),
        ("GET /v1/debug%3Aheap", "", 403),
        ("delete /item", "", 403),
        ("POST /item?_method=delete", "", 403),
        ("GET /files/a/b", "", 403),
        ("POST /item?method=delete", "", 200),
        ("GET /", "x-debug: on\r\nx-debug: off\r\n", 403),
        ("GET /", "x-debug: off, on\r\n", 403),
        ("GET /", "x-debug: off, only\r\n", 200),
        ("GET /public;v=1/admin/users", "", 200),
        ("GET /public?next=;/admin/users", "", 200),
        ("GET /users%3Alist", "", 200),
        ("GET /", "x-debug: off\r\nx-debug: never\r\n", 200),
    ];
    for (line, headers, status) in cases {
        let request = format!("{line} HTTP/1.1\r\nhost: api\r\n{headers}connection: close\r\n\r\n");
        assert_eq!(
            raw_http(web.connect("api").await.unwrap(), &request)
                .await
                .0,
            status,
            "{request}"
        );
    }
}

#[tokio::test]
async fn an_allow_regex_that_includes_percent_escapes_matches_them() {
    let (_east, web) = cluster_with_permissions(
        json!([{"Action": "allow", "HTTP": {"PathRegex": "/users/[A-Za-z0-9%.]+"}}]),
    )
    .await;
    for (path, status) in [
        ("/users/a%40b.com", 200),
        ("/users/a%2F..%2F..%2Fadmin", 403),
    ] {
        assert_eq!(get(&web, "api", path).await.0, status, "{path}");
    }
}

#[tokio::test]
async fn a_rule_that_could_never_match_is_refused() {
    let (east, _web) = cluster_denying_admin().await;
    for path in ["/admin?x=1", "/a/../admin", "/a\\b", "/admin#top"] {
        let permission = json!({"Action": "deny", "HTTP": {"PathExact": path}});
        let rules = json!({
            "Kind": "service-intentions",
            "Name": "api",
            "Sources": [{"Name": "web", "Permissions": [permission]}],
        });
        assert_error(
            try_configure(&east, [rules]).await,
            ErrorKind::Invalid,
            "would never match",
        );
    }
}

#[tokio::test]
async fn the_service_receives_the_normalised_path_that_was_authorised() {
    let (_east, web) = cluster_denying_admin().await;
    let cases = [
        ("/admin/../%62ooks/./1?q=../%61", "/books/1?q=../%61"),
        ("/a/b/..", "/a/"),
        ("/a//b%2Fc", "/a//b%2Fc"),
        ("/%2561dmin/%20", "/%2561dmin/%20"),
        ("/.well-known/..x", "/.well-known/..x"),
    ];
    for (sent, forwarded_path) in cases {
        assert_eq!(
            get(&web, "api", sent).await,
            (200, format!("web HTTP/2.0 {forwarded_path}"))
        );
    }
}

#[tokio::test]
async fn the_mesh_entry_changes_how_requests_are_normalised() {
    let (east, web) = cluster_denying_admin().await;
    let forwarded_path = async |path| get(&web, "api", path).await.1.replace("web HTTP/2.0 ", "");
    set_normalization(
        &east,
        json!({"MergeSlashes": true, "PathWithEscapedSlashesAction": "UNESCAPE_AND_FORWARD"}),
    )
    .await;
    assert_eq!(forwarded_path("/a//b%2fc").await, "/a/b/c");
    set_normalization(&east, json!({"InsecureDisablePathNormalization": true})).await;
    assert_eq!(forwarded_path("/a/../%62").await, "/a/../%62");
    set_normalization(
        &east,
        json!({"PathWithEscapedSlashesAction": "REJECT_REQUEST"}),
    )
    .await;
    assert_eq!(
        (
            get(&web, "api", "/a%5Cb").await.0,
            get(&web, "api", "/a/b").await.0
        ),
        (400, 200)
    );

    set_normalization(
        &east,
        json!({"PathWithEscapedSlashesAction": "UNESCAPE_AND_REDIRECT"}),
    )
    .await;
    for (sent, location) in [
        ("/a%2Fb?q", "/a/b?q"),
        ("/%2Fevil.example", "/evil.example"),
    ] {
        let response = web.http_client().get("api", sent).await.unwrap();
        assert_eq!(
            (
                response.status().as_u16(),
                response.headers()["location"].to_str().unwrap()
            ),
            (307, location)
        );
    }
}

#[tokio::test]
async fn headers_with_underscores_can_be_dropped_or_refused() {
    let (east, web) = cluster_with_permissions(
        json!([{"Action": "allow", "HTTP": {"Header": [{"Name": "x_role", "Present": true}]}}]),
    )
    .await;
    for (action, status) in [
        ("ALLOW", 200),
        ("DROP_HEADER", 403),
        ("REJECT_REQUEST", 400),
    ] {
        set_normalization(&east, json!({"HeadersWithUnderscoresAction": action})).await;
        assert_eq!(
            send(
                &web,
                "api",
                Request::get("/")
                    .header("x_role", "a")
                    .body(Body::empty())
                    .unwrap()
            )
            .await
            .0,
            status
        );
    }
}

#[tokio::test]
async fn a_host_header_rule_applies_to_http_1_and_2() {
    let (_east, web) = cluster_with_permissions(
        json!([{"Action": "allow", "HTTP": {"Header": [{"Name": "Host", "Exact": "public"}]}}]),
    )
    .await;
    let http1_status = async |head: String| {
        raw_http(
            web.connect("api").await.unwrap(),
            &format!("{head}\r\nconnection: close\r\n\r\n"),
        )
        .await
        .0
    };
    for (host, status) in [("public", 200), ("private", 403)] {
        let request = Request::get(format!("http://{host}/"))
            .body(Body::empty())
            .unwrap();
        assert_eq!(send(&web, "api", request).await.0, status);
        assert_eq!(
            http1_status(format!("GET / HTTP/1.1\r\nhost: {host}")).await,
            status
        );
    }
    assert_eq!(
        http1_status("GET / HTTP/1.1\r\nhost: public\r\nhost: private".into()).await,
        400
    );
    let two_hosts = Request::get("/")
        .header("host", "public")
        .header("host", "private")
        .body(Body::empty());
    assert_error(
        web.http_client().request("api", two_hosts.unwrap()).await,
        ErrorKind::Invalid,
        "two different hosts",
    );
}
