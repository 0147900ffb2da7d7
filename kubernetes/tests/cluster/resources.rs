//! What the controller makes of custom resources.

use meshpact::{
    Remote,
    model::{ConfigEntry, ConfigKey, ConfigKind},
};
use serde_json::{Value, json};

use crate::support::{Kubernetes, eventually, in_sandbox, resource, sh};

const SMALL: &str = "controller.replicas=1,gateway.replicas=0";

async fn is_allowed(mesh: &Remote, source: &str, destination: &str) -> bool {
    let name = |text: &str| text.parse::<meshpact::Target>().unwrap();
    let (namespace, source) = source.split_once('/').unwrap();
    let source = meshpact::Source::from(source).namespace(namespace);
    mesh.intentions()
        .check(source, name(destination))
        .await
        .unwrap()
        .is_allowed()
}

async fn stored(mesh: &Remote) -> Vec<String> {
    let entries = mesh.config().export().await.unwrap();
    entries
        .iter()
        .map(|entry| entry.key().to_string())
        .collect()
}

fn allow(name: &str, destination: Value, source: &str) -> Value {
    let sources = json!([{"name": source, "namespace": "shop", "action": "allow"}]);
    resource(
        "ServiceIntentions",
        name,
        json!({"destination": destination, "sources": sources}),
    )
}

#[test]
#[ignore = "needs Kubernetes and root"]
fn each_kind_comes_into_force_and_leaves_with_its_resource_while_other_entries_stay() {
    in_sandbox(async {
        let cluster = Kubernetes::with_chart(SMALL).await;
        let mesh = cluster.mesh().await;
        let foreign = r#"{"Kind": "service-defaults", "Name": "old", "Namespace": "shop", "Protocol": "grpc"}"#;
        mesh.config()
            .write(ConfigEntry::from_json(foreign).unwrap())
            .await
            .unwrap();
        let before = stored(&mesh).await;

        // Each resource comes before those that it depends on.
        let resources = [
            resource(
                "ServiceRouter",
                "shop/api",
                json!({"routes": [{"match": {"http": {"pathPrefix": "/v2"}}, "destination": {"serviceSubset": "v2"}}]}),
            ),
            resource(
                "ServiceSplitter",
                "shop/api",
                json!({"splits": [{"weight": 90}, {"weight": 10, "serviceSubset": "v2"}]}),
            ),
            resource(
                "ServiceResolver",
                "shop/api",
                json!({"subsets": {"v2": {"filter": "Service.Meta.version == v2"}}}),
            ),
            resource("ServiceDefaults", "shop/api", json!({"protocol": "http"})),
            resource(
                "ExportedServices",
                "shop/default",
                json!({"services": [{"name": "api", "namespace": "shop", "consumers": [{"samenessGroup": "all"}]}]}),
            ),
            resource(
                "SamenessGroup",
                "meshpact/all",
                json!({"members": [{"peer": "west"}]}),
            ),
            resource(
                "ProxyDefaults",
                "meshpact/global",
                json!({"meshGateway": {"mode": "local"}}),
            ),
            resource(
                "Mesh",
                "meshpact/mesh",
                json!({"peering": {"peerThroughMeshGateways": true}}),
            ),
            allow("shop/api", json!({"name": "api"}), "web"),
        ];
        for resource in &resources {
            cluster.apply(resource).await;
        }
        for resource in &resources {
            cluster.wait_for_reason(resource, "InForce").await;
        }
        assert_eq!(stored(&mesh).await.len(), before.len() + resources.len());
        assert!(is_allowed(&mesh, "shop/web", "shop/api").await);

        let rival = resource("ServiceDefaults", "shop/old", json!({"protocol": "http"}));
        cluster.apply(&rival).await;
        assert!(
            cluster
                .wait_for_reason(&rival, "Conflict")
                .await
                .contains("not written by this controller")
        );

        let key = ConfigKey::new(ConfigKind::ServiceIntentions, "api").unwrap();
        mesh.config()
            .delete(key.in_namespace("shop").unwrap())
            .await
            .unwrap();
        eventually(before.len() + resources.len(), async || {
            stored(&mesh).await.len()
        })
        .await;

        for resource in resources.iter().chain([&rival]) {
            cluster.delete(resource).await;
        }
        eventually(before, async || stored(&mesh).await).await;
        assert_eq!(
            json!(mesh.config().export().await.unwrap())[0]["Protocol"],
            "grpc"
        );
    });
}

#[test]
#[ignore = "needs Kubernetes and root"]
fn a_resource_cannot_reach_beyond_its_namespace_and_a_mistake_keeps_the_last_valid_version() {
    in_sandbox(async {
        let cluster = Kubernetes::with_chart(SMALL).await;
        cluster.create_namespace("bank").await;
        let mesh = cluster.mesh().await;
        let export = |service| {
            resource(
                "ExportedServices",
                "shop/default",
                json!({"services": [service]}),
            )
        };
        let consumers = json!([{"peer": "west"}]);
        for resource in [
            allow(
                "shop/grab",
                json!({"name": "vault", "namespace": "bank"}),
                "web",
            ),
            allow("shop/grab", json!({"name": "*", "namespace": "*"}), "web"),
            export(json!({"name": "vault", "namespace": "bank", "consumers": consumers})),
            export(json!({"name": "vault", "consumers": consumers})),
            resource(
                "ServiceResolver",
                "shop/api",
                json!({"failover": {"*": {"targets": [{"service": "vault", "namespace": "bank"}]}}}),
            ),
            resource(
                "ServiceSplitter",
                "shop/api",
                json!({"splits": [{"weight": 100, "service": "vault", "namespace": "bank"}]}),
            ),
            resource("ProxyDefaults", "shop/global", json!({})),
            resource("Mesh", "shop/mesh", json!({})),
            resource(
                "SamenessGroup",
                "shop/all",
                json!({"members": [{"peer": "west"}]}),
            ),
            resource(
                "PeeringAcceptor",
                "shop/west",
                json!({"peer": {"secret": {"name": "token", "key": "data"}}}),
            ),
        ] {
            cluster.apply(&resource).await;
            assert!(
                cluster
                    .wait_for_reason(&resource, "Forbidden")
                    .await
                    .contains("the namespace meshpact")
            );
        }
        assert_eq!(stored(&mesh).await, [""; 0]);
        assert!(mesh.peerings().list().await.unwrap().get().is_empty());

        let mut intentions = allow("bank/vault", json!({"name": "vault"}), "teller");
        cluster.apply(&intentions).await;
        cluster.wait_for_reason(&intentions, "InForce").await;
        intentions["spec"]["sources"][0] =
            json!({"name": "web", "namespace": "shop", "acton": "allow"});
        cluster.apply(&intentions).await;
        assert!(
            cluster
                .wait_for_reason(&intentions, "Invalid")
                .await
                .contains("acton")
        );
        // A new controller has never seen the valid version.
        sh("kubectl --context east -n meshpact delete pod -l app.kubernetes.io/component=controller").await;
        let marker = resource("ServiceDefaults", "bank/vault", json!({}));
        cluster.apply(&marker).await;
        cluster.wait_for_reason(&marker, "InForce").await;
        assert!(is_allowed(&mesh, "shop/teller", "bank/vault").await);
        assert!(!is_allowed(&mesh, "shop/web", "bank/vault").await);

        let by_admin = allow(
            "meshpact/vault",
            json!({"name": "vault", "namespace": "bank"}),
            "audit",
        );
        cluster.apply(&by_admin).await;
        cluster.wait_for_reason(&by_admin, "InForce").await;
        assert!(
            cluster
                .wait_for_reason(&intentions, "Conflict")
                .await
                .contains("meshpact/vault")
        );
        eventually(true, async || {
            is_allowed(&mesh, "shop/audit", "bank/vault").await
        })
        .await;
    });
}

#[test]
#[ignore = "needs Kubernetes and root"]
fn an_acceptor_issues_one_token_for_each_version() {
    in_sandbox(async {
        let cluster = Kubernetes::with_chart(SMALL).await;
        let mesh = cluster.mesh().await;
        let acceptor_of = |peer: &str, secret: &str| {
            resource(
                "PeeringAcceptor",
                &format!("meshpact/{peer}"),
                json!({"peer": {"secret": {"name": secret, "key": "data"}}}),
            )
        };
        let take_token = async || {
            let secret = "kubectl --context east -n meshpact get secret west -o jsonpath={.data.data} | base64 -d";
            let token = sh(secret).await;
            sh("kubectl --context east -n meshpact delete secret west").await;
            meshpact::Token::from_bytes(token.as_bytes()).unwrap()
        };
        let mut acceptor = acceptor_of("west", "west");
        cluster.apply(&acceptor).await;
        cluster.wait_for_reason(&acceptor, "TokenIssued").await;
        let first = take_token().await;

        sh("kubectl --context east -n meshpact delete pod -l app.kubernetes.io/component=controller").await;
        let thief = acceptor_of("zone", "meshpact-acl");
        cluster.apply(&thief).await;
        assert!(
            cluster
                .wait_for_reason(&thief, "Conflict")
                .await
                .contains("was not made for this resource")
        );
        assert!(
            cluster
                .get("/api/v1/namespaces/meshpact/secrets/west")
                .await
                .is_null()
        );
        let west = meshpact::Cluster::builder("west").start().await.unwrap();
        west.peerings().establish("east", &first).await.unwrap();
        cluster.wait_for_reason(&acceptor, "Active").await;

        acceptor["metadata"]["annotations"] = json!({"consul.hashicorp.com/peering-version": "1"});
        cluster.apply(&acceptor).await;
        eventually(true, async || {
            cluster
                .get("/api/v1/namespaces/meshpact/secrets/west")
                .await
                .is_object()
        })
        .await;
        west.peerings()
            .establish("east", &take_token().await)
            .await
            .unwrap();

        mesh.peerings().generate_token("by-hand").await.unwrap();
        cluster.delete(&acceptor).await;
        let peers = async || {
            Vec::from_iter(
                mesh.peerings()
                    .list()
                    .await
                    .unwrap()
                    .get()
                    .iter()
                    .map(|it| it.name.to_string()),
            )
        };
        eventually(["by-hand"], peers).await;
    });
}

#[test]
#[ignore = "needs Kubernetes and root"]
fn one_namespaces_mistakes_neither_withdraw_its_exports_nor_block_other_namespaces() {
    in_sandbox(async {
        let cluster = Kubernetes::with_chart(SMALL).await;
        cluster.create_namespace("bank").await;
        let mesh = cluster.mesh().await;
        let export = |owner: &str, namespace: &str, name: &str, consumer: Value| {
            let service = json!({"name": name, "namespace": namespace, "consumers": [consumer]});
            resource(
                "ExportedServices",
                &format!("{owner}/default"),
                json!({"services": [service]}),
            )
        };
        let exported = async || {
            let entries = mesh
                .config()
                .list(ConfigKind::ExportedServices)
                .await
                .unwrap()
                .get();
            let services = json!(*entries)[0]["Services"]
                .as_array()
                .cloned()
                .unwrap_or_default();
            Vec::from_iter(
                services
                    .iter()
                    .map(|it| it["Name"].as_str().unwrap().to_owned()),
            )
        };
        let west = json!({"peer": "west"});
        let by_admin = export("meshpact", "shop", "cart", west.clone());
        for resource in [&export("shop", "shop", "api", west.clone()), &by_admin] {
            cluster.apply(resource).await;
            cluster.wait_for_reason(resource, "InForce").await;
        }

        // The servers refuse the first of these, and no parser reads the second.
        let refused = export("shop", "shop", "api", json!({"samenessGroup": "absent"}));
        cluster.apply(&refused).await;
        assert!(
            cluster
                .wait_for_reason(&refused, "Invalid")
                .await
                .contains("absent")
        );
        let mut deep = allow("shop/deep", json!({"name": "deep"}), "web");
        deep["spec"]["junk"] = (0..200).fold(json!(1), |inner, _| json!({"a": inner}));
        std::fs::write("/run/deep.json", deep.to_string()).unwrap();
        sh("kubectl --context east create -f /run/deep.json
            kubectl --context east -n shop wait serviceintentions/deep --for=condition=Synced=False
            kubectl --context east -n meshpact delete pod -l app.kubernetes.io/component=controller")
        .await;
        for resource in [
            export("bank", "bank", "vault", west),
            allow("bank/vault", json!({"name": "vault"}), "web"),
        ] {
            cluster.apply(&resource).await;
            cluster.wait_for_reason(&resource, "InForce").await;
        }
        eventually(["cart", "vault", "api"], exported).await;
        cluster.delete(&by_admin).await;
        eventually(["vault", "api"], exported).await;

        // Neither of two services that fail over to each other can change its protocol alone.
        let failover = resource(
            "ServiceResolver",
            "shop/a",
            json!({"failover": {"*": {"service": "b"}}}),
        );
        cluster.apply(&failover).await;
        cluster.wait_for_reason(&failover, "InForce").await;
        let [a, b] = ["shop/a", "shop/b"]
            .map(|name| resource("ServiceDefaults", name, json!({"protocol": "http"})));
        cluster.apply(&a).await;
        cluster.wait_for_reason(&a, "Invalid").await;
        cluster.apply(&b).await;
        cluster.wait_for_reason(&a, "InForce").await;
    });
}
