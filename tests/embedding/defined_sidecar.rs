//! A sidecar that is described in code, and registers itself.

use std::time::Duration;

use meshpact::{ErrorKind, Readiness, Sidecar, Target, model::Health};

use crate::{own_proxy::fixtures::*, support::*};

#[tokio::test]
async fn two_defined_sidecars_carry_a_call_across_a_peering() {
    let (east, west) = peered_clusters().await;
    declare_http(&east, "api").await;
    export_and_allow(&east, "api", "west").await;
    let api = Sidecar::define(&east, "api").application(serve_plain_http(application()).await);
    let _api = api
        .bind("127.0.0.1:0")
        .await
        .unwrap()
        .start()
        .await
        .unwrap();
    let target = Target::peer("east", "api");
    let web = Sidecar::define(&west, "web").upstream(&target, "127.0.0.1:0");
    let web = web
        .bind("127.0.0.1:0")
        .await
        .unwrap()
        .start()
        .await
        .unwrap();
    let endpoints = workload(&west, "probe").await;
    wait_for_value(endpoints.resolve(&target).await, |found| !found.is_empty()).await;

    assert_eq!(web.upstream_addr("api"), None);
    let upstream = web.upstream_addr(&target).unwrap().to_string();
    let response = send_to(upstream.parse().unwrap(), request("/users", &[])).await;
    assert_eq!(
        Received::from_response(response).await.path_and_query,
        "/users"
    );
}

#[tokio::test]
async fn a_defined_sidecar_is_listed_with_its_readiness_until_it_shuts_down() {
    let mesh = http_cluster().await;
    let ready = Readiness::new(false);
    let api = Sidecar::define(&mesh, "api").readiness(&ready);
    let api = api
        .bind("127.0.0.1:0")
        .await
        .unwrap()
        .start()
        .await
        .unwrap();
    let mut listed = mesh.catalog().instances("api-sidecar-proxy").await.unwrap();
    assert_eq!(listed.get()[0].health(), Health::Critical);

    ready.set(true);
    with_timeout(listed.wait_for(|instances| instances[0].health() == Health::Passing)).await;

    api.shutdown(Duration::from_secs(60)).await;
    assert_eq!(listed.get().len(), 0);
}

#[tokio::test]
async fn a_bad_definition_names_its_fault() {
    let mesh = http_cluster().await;
    let define = || Sidecar::define(&mesh, "api");

    let no_port = define().application("localhost").bind("127.0.0.1:0").await;
    assert_error(no_port, ErrorKind::Invalid, "application");
    let bad_name = define()
        .upstream("db@east", "127.0.0.1:0")
        .bind("127.0.0.1:0");
    assert_error(bad_name.await, ErrorKind::Invalid, "Target::peer");
}
