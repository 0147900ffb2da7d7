//! `KubernetesCatalog` and `KubernetesConfig` in a process that runs no meshpact server.

use meshpact::{Cluster, ErrorKind, Sidecar, Target, model::Locality};
use meshpact_kubernetes::{KubernetesCatalog, KubernetesConfig};
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
};

use crate::support::{Kubernetes, eventually, in_sandbox, passing, resource, service, sh, slice};

#[test]
#[ignore = "needs Kubernetes and root"]
fn the_catalog_follows_readiness_termination_zones_and_both_address_families() {
    in_sandbox(async {
        let mut kubernetes = Kubernetes::start("east").await;
        kubernetes.create_namespace("shop").await;
        let pod = |name, address, conditions| json!({"addresses": [address], "conditions": conditions, "zone": "a", "targetRef": {"kind": "Pod", "name": name}});
        let ipv4 = json!([
            pod("both", "10.1.0.1", json!({})),
            pod("unready", "10.1.0.2", json!({"ready": false})),
            pod(
                "leaving",
                "10.1.0.3",
                json!({"ready": true, "terminating": true})
            ),
        ]);
        let ipv6 = json!([
            pod("both", "fd00::1", json!({})),
            pod("six", "fd00::4", json!({}))
        ]);
        for object in [
            service("db"),
            slice("db", "v4", ipv4),
            slice("db", "v6", ipv6.clone()),
        ] {
            kubernetes.apply(&object).await;
        }
        let catalog = KubernetesCatalog::builder(kubernetes.client.clone())
            .region("eu")
            .watch()
            .await
            .unwrap();
        let east = Cluster::builder("east")
            .catalog(catalog)
            .start()
            .await
            .unwrap();

        assert_eq!(passing(&east, "shop/db").await, ["10.1.0.1", "fd00::4"]);
        let db = east
            .catalog()
            .instances(Target::from("db").namespace("shop"))
            .await
            .unwrap();
        assert_eq!(db.get().len(), 3);
        let both = db
            .get()
            .iter()
            .find(|it| it.service.id == "db.both")
            .unwrap()
            .service
            .clone();
        assert_eq!(
            (both.port, both.locality),
            (8080, Some(Locality::new("eu", "a")))
        );
        assert_eq!(both.tagged_addresses["lan_ipv6"].address, "fd00::1");

        kubernetes.stop_api_server().await;
        eventually(true, async || db.stale_for().is_some()).await;
        assert_eq!(db.get().len(), 3);
        kubernetes.restart_api_server().await;
        kubernetes.delete(&slice("db", "v4", json!([]))).await;
        eventually(["fd00::1", "fd00::4"], async || {
            passing(&east, "shop/db").await
        })
        .await;
        eventually(false, async || db.stale_for().is_some()).await;

        let annotate = async |key: &str, value: &str| {
            let mut annotated = service("db");
            annotated["metadata"]["annotations"] = json!({key: value});
            kubernetes.apply(&annotated).await;
        };
        annotate("meshpact/port", "misspelt").await;
        eventually(0, async || passing(&east, "shop/db").await.len()).await;
        annotate("meshpact/port", "80").await;
        eventually(8080, async || db.get()[0].service.port).await;
        annotate("meshpact/sync", "False").await;
        eventually(0, async || db.get().len()).await;
    });
}

#[test]
#[ignore = "needs Kubernetes and root"]
fn a_host_exports_a_service_to_a_peer_under_the_clusters_resources() {
    in_sandbox(async {
        let kubernetes = Kubernetes::start("east").await;
        let client = &kubernetes.client;
        let without_definitions = KubernetesConfig::watch(client.clone(), "meshpact").await;
        assert_eq!(without_definitions.unwrap_err().kind(), ErrorKind::NotFound);
        sh("helm template kubernetes/chart --set image=none --show-only templates/crds.yaml | kubectl --context east apply -f -
            kubectl --context east wait crd --all --for=condition=Established")
        .await;
        kubernetes.create_namespace("shop").await;
        let east = Cluster::builder("east")
            .catalog(
                KubernetesCatalog::builder(client.clone())
                    .watch()
                    .await
                    .unwrap(),
            )
            .config(
                KubernetesConfig::watch(client.clone(), "meshpact")
                    .await
                    .unwrap(),
            )
            .gateway("127.0.0.1:0");
        let east = east.start().await.unwrap();
        let west = Cluster::builder("west").start().await.unwrap();
        west.peerings()
            .establish(
                "east",
                &east.peerings().generate_token("west").await.unwrap(),
            )
            .await
            .unwrap();

        let application = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let db = Sidecar::define(&east, Target::from("db").namespace("shop"))
            .application(application.local_addr().unwrap());
        let _db = db.bind("127.0.0.1:0").await.unwrap().start().await.unwrap();
        tokio::spawn(async move {
            loop {
                _ = application.accept().await.unwrap().0.write_u8(7).await;
            }
        });
        let web = west.workload("web").await.unwrap();
        let call = async || {
            web.connect(Target::peer("east", "db").namespace("shop"))
                .await
                .ok()?
                .read_u8()
                .await
                .ok()
        };
        let intentions = |action| {
            let source =
                json!({"name": "web", "namespace": "default", "peer": "west", "action": action});
            resource(
                "ServiceIntentions",
                "shop/db",
                json!({"destination": {"name": "db"}, "sources": [source]}),
            )
        };
        let exports = json!({"services": [{"name": "db", "namespace": "shop", "consumers": [{"peer": "west"}]}]});
        kubernetes
            .apply(&resource("ExportedServices", "shop/default", exports))
            .await;
        kubernetes.apply(&intentions("allow")).await;
        eventually(Some(7), call).await;
        kubernetes.apply(&intentions("deny")).await;
        eventually(None, call).await;
    });
}
