//! Runs Consul's own CLI and built-in proxy against our server.

use serde_json::Value;

use crate::{
    host::{Host, output_field},
    support::{assert_closes_promptly, eventually},
};

#[tokio::test]
#[ignore = "needs Consul; run scripts/interop"]
async fn consuls_proxy_and_our_sidecar_call_each_other() {
    let host = Host::meshpact_server().await;
    let web = host.start_app("web", "db").await;
    let db = host.start_app("db", "web").await;
    host.consul("services register web.hcl db.hcl").await;
    let _proxies = (host.meshpact_sidecar("web"), host.consul_proxy("db"));
    host.consul("intention create web db").await;
    host.consul("intention create db web").await;
    web.connect_upstream().await;
    let mut connection = db.connect_upstream().await;

    // Consul's proxy asks the server to authorize each connection. With the intention deleted, the
    // default policy denies it.
    host.consul("intention delete web db").await;
    assert!(web.try_connect_upstream().await.is_none());
    assert!(db.try_connect_upstream().await.is_some());

    host.consul("intention create -replace -deny db web").await;
    assert_closes_promptly(&mut connection).await;
    assert!(db.try_connect_upstream().await.is_none());

    host.consul("intention create * db").await;
    eventually(async || web.try_connect_upstream().await.is_some()).await;
    host.consul("intention create -deny web db").await;
    assert!(web.try_connect_upstream().await.is_none());
}

#[tokio::test]
#[ignore = "needs Consul; run scripts/interop"]
async fn services_are_registered_listed_and_deregistered() {
    let host = Host::meshpact_server().await;
    let web = host.start_app("web", "db").await;
    assert_eq!(
        host.consul("services register web.hcl").await,
        "Registered service: web"
    );
    host.consul("services register -name cache -address 127.0.0.1 -tag a -meta k=v")
        .await;
    assert_eq!(
        host.consul("catalog services").await,
        "cache\nconsul\nweb\nweb-sidecar-proxy"
    );
    let tagged = host.consul("catalog services -tags").await;
    assert!(
        tagged.split_whitespace().eq([
            "cache",
            "a",
            "consul",
            "web",
            "v1",
            "web-sidecar-proxy",
            "v1"
        ]),
        "{tagged}"
    );
    let sidecar = host.remote().await.sidecar_for("web").await.unwrap().get();
    let proxy = Option::clone(&sidecar).unwrap().proxy.unwrap();
    assert_eq!(proxy.upstreams[0].local_bind_port, web.upstream_port);
    assert_eq!(proxy.config["bind_address"], "127.0.0.1");

    host.consul("services deregister web.hcl").await;
    assert_eq!(host.consul("catalog services").await, "cache\nconsul");
    host.consul("services deregister -id cache").await;
    assert_eq!(host.consul("catalog services").await, "consul");
}

#[tokio::test]
#[ignore = "needs Consul; run scripts/interop"]
async fn intentions_are_managed_as_on_consul() {
    for host in [
        Host::consul_agent_with_acls("deny").await,
        Host::meshpact_server().await,
    ] {
        let check = async |pair| host.try_consul(&format!("intention check {pair}")).await;
        assert_eq!(check("web db").await, Err("Denied".into()));
        assert_eq!(
            host.consul("intention create -meta team=a web db").await,
            "Created: web => db (allow)"
        );
        host.consul("intention create -deny * db").await;
        host.consul("intention create web *").await;
        assert_eq!(check("web db").await, Ok("Allowed".into()));
        assert_eq!(check("other db").await, Err("Denied".into()));
        assert_eq!(check("web other").await, Ok("Allowed".into()));
        assert_eq!(
            host.consul("intention match db").await,
            "web => db (allow)\n* => db (deny)\nweb => * (allow)"
        );
        assert_eq!(
            host.consul("intention match -source other").await,
            "* => db (deny)"
        );

        let output = host.consul("intention get web db").await;
        assert_eq!(
            ["Source", "Destination", "Action", "Meta[team]"]
                .map(|name| output_field(&output, name)),
            ["web", "db", "allow", "a"]
        );
        let by_id = format!("intention get {}", output_field(&output, "ID"));
        assert_eq!(host.consul(&by_id).await, output);

        let error = host
            .try_consul("intention create -deny web db")
            .await
            .unwrap_err();
        assert!(error.contains("duplicate intention"), "{error}");
        host.consul("intention create -replace -deny web db").await;
        assert_eq!(check("web db").await, Err("Denied".into()));
        assert!(host.consul(&by_id).await.contains("deny"));

        host.consul("intention delete web db").await;
        assert!(host.try_consul(&by_id).await.is_err());
        assert_eq!(
            host.consul("intention match db").await,
            "* => db (deny)\nweb => * (allow)"
        );
    }
}

#[tokio::test]
#[ignore = "needs Consul; run scripts/interop"]
async fn config_entries_are_managed_as_on_consul() {
    let list = "config list -kind service-defaults";
    let selector = "-kind service-defaults -name api";
    for host in Host::both().await {
        host.write_file(
            "api.hcl",
            "Kind = \"service-defaults\"\nName = \"api\"\nProtocol = \"http\"",
        );
        host.consul("config write api.hcl").await;
        assert_eq!(host.consul(list).await, "api");
        let entry: Value =
            serde_json::from_str(&host.consul(&format!("config read {selector}")).await).unwrap();
        assert_eq!(entry["Protocol"], "http");

        let cas_write = |index| format!("config write -cas -modify-index {index} api.hcl");
        let index = entry["ModifyIndex"].as_u64().unwrap();
        assert!(host.try_consul(&cas_write(index + 1)).await.is_err());
        host.consul(&cas_write(index)).await;

        host.consul(&format!("config delete {selector}")).await;
        assert_eq!(host.consul(list).await, "");
        let error = host
            .try_consul(&format!("config read {selector}"))
            .await
            .unwrap_err();
        assert!(error.contains("404"), "{error}");
    }
}

#[tokio::test]
#[ignore = "needs Consul; run scripts/interop"]
async fn a_field_that_we_would_not_honour_is_refused_by_name() {
    let host = Host::meshpact_server().await;
    host.write_file(
        "all.hcl",
        "Kind = \"service-resolver\"\nName = \"db\"\nRedirect { Datacenter = \"dc2\" }",
    );
    let error = host.try_consul("config write all.hcl").await.unwrap_err();
    assert!(error.contains("Redirect.Datacenter: federation"), "{error}");
}
