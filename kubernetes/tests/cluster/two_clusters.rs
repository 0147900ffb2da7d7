//! Follows `docs/kubernetes.md` from nothing to a call between two clusters, and then withdraws access.

use std::time::Duration;

use serde_json::{Value, json};

use crate::support::{Kubernetes, eventually, in_sandbox, passing, resource, sh};

const LIMIT: Duration = Duration::from_secs(2);

fn commands_of_the_docs() -> String {
    let blocks = include_str!("../../../docs/kubernetes.md")
        .split("```sh\n")
        .skip(1);
    blocks
        .map(|block| block.split_once("```").unwrap().0)
        .collect()
}

/// Starts the example that embeds the library, as the service `name`.
async fn start_embedded(cluster: &Kubernetes, name: &str, upstream: Option<&str>) {
    let metadata = json!({"namespace": "shop", "name": name, "labels": {"app": name, "meshpact/inject": "embedded"}});
    let mut command = vec![json!("pod"), json!(format!("shop/{name}"))];
    command.extend(upstream.map(Value::from));
    let container = json!({"name": "app", "image": "pod", "command": command, "readinessProbe": {"tcpSocket": {"port": 20000}}});
    for object in [
        json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}),
        json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"selector": {"app": name}, "ports": [{"port": 20000}]}}),
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"serviceAccountName": name, "containers": [container]}}),
    ] {
        cluster.apply(&object).await;
    }
}

fn intentions(destination: &str, source: &str, action: &str) -> Value {
    let source = json!({"name": source, "namespace": "shop", "peer": "west", "action": action});
    let spec = json!({"destination": {"name": destination}, "sources": [source]});
    resource("ServiceIntentions", &format!("shop/{destination}"), spec)
}

#[test]
#[ignore = "needs Kubernetes and root"]
fn pods_call_a_peer_until_a_resource_denies_them_or_the_destination_turns_unready() {
    in_sandbox(async {
        let east = Kubernetes::start("east").await;
        let west = Kubernetes::start("west").await;
        sh(format!(
            "IMAGE=meshpact EAST_GATEWAY={} WEST_GATEWAY={}\n{}",
            east.kubelet.balance_gateways().await,
            west.kubelet.balance_gateways().await,
            commands_of_the_docs()
        ))
        .await;
        eventually(true, async || {
            west.kubelet
                .log_of("shop/web/web")
                .contains("api answers 200")
        })
        .await;

        start_embedded(&east, "stock", None).await;
        start_embedded(&west, "cart", Some("shop/stock@east")).await;
        let export =
            |name| json!({"name": name, "namespace": "shop", "consumers": [{"peer": "west"}]});
        let exports = json!({"services": [export("api"), export("stock")]});
        east.apply(&resource("ExportedServices", "shop/default", exports))
            .await;
        east.apply(&intentions("stock", "cart", "allow")).await;
        let embedded_call_works =
            async || west.kubelet.log_of("shop/cart/app").ends_with("200 OK\n");
        let injected_call_works =
            async || west.curl_from("shop/web", "127.0.0.1:9191").await == "200";
        eventually(true, embedded_call_works).await;

        east.apply(&intentions("stock", "cart", "deny")).await;
        let embedded_deny = eventually(false, embedded_call_works).await;
        assert!(injected_call_works().await);
        east.apply(&intentions("api", "web", "deny")).await;
        let injected_deny = eventually(false, injected_call_works).await;
        let api = east.pod_ip("shop/api").await;
        assert_eq!(
            west.curl_from("shop/web", &format!("{api}:8080")).await,
            "000"
        );
        assert_eq!(east.curl_from("shop/api", "127.0.0.1:8080").await, "200");

        let importer = west.mesh().await;
        let endpoints = async |service| passing(&importer, service).await.len();
        assert_eq!(endpoints("shop/api@east").await, 1);
        sh(format!(
            "kill -STOP {}",
            east.kubelet.process_of("shop/api/api")
        ))
        .await;
        let readiness = async || {
            east.get("/api/v1/namespaces/shop/pods/api").await["status"]["conditions"][0]["status"]
                .clone()
        };
        eventually("False", readiness).await;
        let unready = eventually(0, async || endpoints("shop/api@east").await).await;

        // A frozen pod cannot say goodbye, or finish terminating.
        assert_eq!(endpoints("shop/stock@east").await, 1);
        sh(format!(
            "kill -STOP {}",
            east.kubelet.process_of("shop/stock/app")
        ))
        .await;
        east.request("DELETE", "/api/v1/namespaces/shop/pods/stock", &Value::Null)
            .await
            .unwrap();
        let deleted = eventually(0, async || endpoints("shop/stock@east").await).await;

        println!(
            "deny: {embedded_deny:?} embedded, {injected_deny:?} injected; unready: {unready:?}; deleted: {deleted:?}"
        );
        assert!(
            [embedded_deny, injected_deny, unready, deleted]
                .iter()
                .all(|time| *time < LIMIT)
        );
    });
}
