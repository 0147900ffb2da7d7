//! What the controller and the chart do when something is away.

use meshpact::model::Instance;
use serde_json::{Value, json};

use crate::support::{
    Kubernetes, eventually, in_sandbox, passing, resource, service, sh, slice, try_sh,
};

fn db_at(address: &str) -> Value {
    slice("db", "db", json!([{"addresses": [address]}]))
}

#[test]
#[ignore = "needs Kubernetes and root"]
fn the_catalog_outlasts_an_absent_api_server_a_failing_list_and_an_expired_watch() {
    in_sandbox(async {
        let mut cluster = Kubernetes::with_chart("controller.replicas=1,gateway.replicas=0").await;
        let mesh = cluster.mesh().await;
        mesh.nodes()
            .register(&Instance::new("legacy", "10.9.9.9:80").unwrap())
            .await
            .unwrap();
        cluster.apply(&service("db")).await;
        cluster.apply(&db_at("10.1.0.1")).await;
        let defaults = resource("ServiceDefaults", "shop/db", json!({}));
        cluster.apply(&defaults).await;
        cluster.wait_for_reason(&defaults, "InForce").await;
        eventually(["10.1.0.1"], async || passing(&mesh, "shop/db").await).await;
        let controller = format!("{}/controller", cluster.leader().await);
        let has_logged = async |cluster: &Kubernetes, text| {
            eventually(true, async || {
                cluster.kubelet.log_of(&controller).contains(text)
            })
            .await;
        };
        let is_unchanged = async || {
            assert_eq!(passing(&mesh, "shop/db").await, ["10.1.0.1"]);
            assert_eq!(mesh.config().export().await.unwrap().len(), 1);
        };

        cluster.stop_api_server().await;
        has_logged(&cluster, "no longer leads").await;
        is_unchanged().await;
        cluster.restart_api_server().await;

        // A new process, whose every list is refused, must not take that for an empty cluster.
        sh("kubectl --context east get clusterrolebinding meshpact-controller -o json | jq '.metadata |= {name}' >/run/binding
            kubectl --context east delete -f /run/binding")
        .await;
        sh(format!(
            "kill -KILL {}",
            cluster.kubelet.process_of(&controller)
        ))
        .await;
        has_logged(&cluster, "waiting for the API server").await;
        is_unchanged().await;
        sh("kubectl --context east create -f /run/binding").await;
        cluster.apply(&db_at("10.1.0.2")).await;
        eventually(["10.1.0.2"], async || passing(&mesh, "shop/db").await).await;

        // A restarted API server has forgotten the history from which the frozen controller would resume.
        let process = cluster.kubelet.process_of(&controller);
        sh(format!("kill -STOP {process}")).await;
        cluster.restart_api_server().await;
        cluster.apply(&db_at("10.1.0.3")).await;
        cluster.delete(&defaults).await;
        cluster.restart_api_server().await;
        sh(format!("kill -CONT {process}")).await;
        eventually(["10.1.0.3"], async || passing(&mesh, "shop/db").await).await;
        eventually(0, async || mesh.config().export().await.unwrap().len()).await;
        assert_eq!(passing(&mesh, "legacy").await.len(), 1);
    });
}

#[test]
#[ignore = "needs Kubernetes and root"]
fn a_second_controller_takes_over_from_a_frozen_one_with_servers_on_etcd() {
    in_sandbox(async {
        // The servers share the etcd of the first cluster in a sandbox.
        let cluster = Kubernetes::with_chart("server.replicas=2,server.etcd.endpoints={http://10.200.0.1:6441},server.extraArgs={--etcd-no-compaction}").await;
        let mesh = cluster.mesh().await;
        cluster.apply(&service("db")).await;
        cluster.apply(&db_at("10.1.0.1")).await;
        eventually(["10.1.0.1"], async || passing(&mesh, "shop/db").await).await;

        let frozen = format!("{}/controller", cluster.leader().await);
        sh(format!(
            "kill -STOP {}",
            cluster.kubelet.process_of(&frozen)
        ))
        .await;
        cluster.apply(&db_at("10.1.0.2")).await;
        eventually(["10.1.0.2"], async || passing(&mesh, "shop/db").await).await;
        sh(format!(
            "kill -CONT {}",
            cluster.kubelet.process_of(&frozen)
        ))
        .await;
        eventually(true, async || {
            cluster.kubelet.log_of(&frozen).contains("no longer leads")
        })
        .await;
        assert!(!frozen.starts_with(&cluster.leader().await));

        for server in ["meshpact/meshpact-server-0", "meshpact/meshpact-server-1"] {
            let ip = cluster.pod_ip(server).await;
            eventually("10.1.0.2", async || {
                sh(format!(
                    "dig +short -p 8600 @{ip} db.service.shop.ns.consul"
                ))
                .await
            })
            .await;
        }
    });
}

#[test]
#[ignore = "needs Kubernetes and root"]
fn an_upgrade_keeps_the_secrets_and_a_new_server_pod_keeps_its_data() {
    in_sandbox(async {
        let cluster = Kubernetes::with_chart("controller.replicas=1,gateway.replicas=1").await;
        cluster
            .mesh()
            .await
            .peerings()
            .generate_token("west")
            .await
            .unwrap();
        let secrets = "kubectl --context east -n meshpact get secret meshpact-tls meshpact-acl -o jsonpath={..data}";
        let before = sh(secrets).await;
        let old_ip = cluster.pod_ip("meshpact/meshpact-server-0").await;

        let forgetful = try_sh("helm upgrade meshpact kubernetes/chart --kube-context east -n meshpact --set image=next").await;
        assert!(
            forgetful
                .unwrap_err()
                .contains("is east and cannot be changed")
        );
        sh("helm upgrade meshpact kubernetes/chart --kube-context east -n meshpact --reuse-values --set image=next --wait --timeout 2m").await;
        assert_eq!(sh(secrets).await, before);
        assert_ne!(cluster.pod_ip("meshpact/meshpact-server-0").await, old_ip);
        let mesh = cluster.mesh().await;
        assert_eq!(mesh.peerings().list().await.unwrap().get().len(), 1);
        cluster.apply(&service("db")).await;
        cluster.apply(&db_at("10.1.0.1")).await;
        eventually(["10.1.0.1"], async || passing(&mesh, "shop/db").await).await;
    });
}
