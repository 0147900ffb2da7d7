//! The settings in the `Config` maps of a sidecar's registration and of `proxy-defaults`.

use meshpact::{Cluster, ErrorKind, Files, model::Instance};
use serde_json::{Value, json};
use tokio::{io::AsyncReadExt, net::TcpListener};

use crate::harness::*;

#[tokio::test]
async fn registered_timeouts_apply_and_an_unsupported_key_does_not_stop_the_sidecar() {
    let silent = application(async |mut connection, _| {
        _ = connection.read_to_end(&mut Vec::new()).await;
    });
    let port = silent.await.port();
    for config in [
        json!({"local_request_timeout_ms": 50, "local_timeout": 7}),
        json!({"local_idle_timeout_ms": "50", "local_connect_timeout_ms": "soon"}),
    ] {
        let pair = Pair::with_instances(&[port], config).await;
        let (status, body) = raw_get(pair.web.dial().await, "/", "").await;
        // The caller's own sidecar would give the details of its timeout instead of this summary.
        assert_eq!(status, 504);
        assert_eq!(body.trim(), "the service did not answer in time");
    }
}

#[tokio::test]
async fn the_connect_timeout_of_an_upstream_applies() {
    let cluster = Cluster::builder("east").start().await.unwrap();
    configure(&cluster, [default_protocol_entry("http")]).await;
    // Nothing accepts on this socket, so a TLS handshake with it never ends.
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut instance = Instance::new("api", silent.local_addr().unwrap()).unwrap();
    instance.service.connect.native = true;
    cluster.catalog().register(instance).await.unwrap();
    let upstream = json!({"DestinationName": "api", "Config": {"connect_timeout_ms": 73}});
    let web = TestSidecar::outbound(&cluster, "web", upstream).await;
    let (_, reason) = raw_get(web.dial().await, "/", "").await;
    assert!(reason.contains("73ms"), "{reason}");
}

#[test]
fn a_service_definition_is_refused_for_a_setting_that_would_be_ignored() {
    let load = |proxy_config: Value, upstream_config: Value| {
        let upstream =
            json!({"destination_name": "db", "local_bind_port": 1, "config": upstream_config});
        let proxy = json!({"config": proxy_config, "upstreams": [upstream]});
        let connect = json!({"sidecar_service": {"proxy": proxy}});
        let file = json!({"service": {"name": "api", "port": 2, "connect": connect}});
        let mut files = Files::default();
        files.read("api.json", file.to_string().as_bytes())?;
        files.services()
    };
    let accepted = load(
        json!({"local_request_timeout_ms": 5, "envoy_stats_bind_addr": "127.0.0.1:1"}),
        json!({"protocol": "http", "connect_timeout_ms": 5, "passive_health_check": {"interval": "1s"}}),
    );
    assert_eq!(accepted.unwrap().len(), 1);
    for key in ["envoy_public_listener_json", "local_timeout"] {
        let refused = load(json!({key: 5}), json!({}));
        assert_error(
            refused,
            ErrorKind::Unsupported,
            &format!("Proxy.Config.{key}"),
        );
    }
    assert_error(
        load(json!({}), json!({"limits": {"max_conections": 3}})),
        ErrorKind::Invalid,
        "Upstreams[0].Config.limits.max_conections",
    );
    assert_error(
        load(json!({"local_request_timeout_ms": -1}), json!({})),
        ErrorKind::Invalid,
        "local_request_timeout_ms",
    );
}

#[tokio::test]
async fn inbound_limits_apply_from_a_registration_and_from_proxy_defaults() {
    for is_registered in [true, false] {
        let east = open_cluster("east", "tcp").await;
        let config = json!({"max_inbound_connections": 1, "handshake_timeout_ms": 2000});
        let mut proxy = json!({"LocalServicePort": serve_plain_echo().await});
        if is_registered {
            proxy["Config"] = config;
        } else {
            let entry = json!({"Kind": "proxy-defaults", "Config": config});
            assert_eq!(entry_from_json(entry.clone()).warnings(), [""; 0]);
            configure(&east, [entry]).await;
        }
        let _db = registered_sidecar(&east, "db", json!({"Proxy": proxy})).await;
        let web = workload(&east, "web").await;
        let clock = Clock::pause();
        let mut first = web.connect("db").await.unwrap();
        assert!(echoes(&mut first).await);
        assert!(!can_call(&web, "db").await);

        let port = web.resolve("db").await.unwrap().get()[0].address().port();
        let mut silent = dial(port).await;
        let started = tokio::time::Instant::now();
        _ = clock
            .run(std::time::Duration::from_millis(100), silent.read(&mut [0]))
            .await;
        assert!((2..9).contains(&started.elapsed().as_secs()));
        tokio::time::resume();
    }
}
