//! A `Server` keeps watches open on a host's catalog only for clients that need them.

use super::*;

/// An empty catalog. Outside the default partition's own services, it hands out watches of `names`.
struct OtherScopes(Arc<Publisher<Vec<ServiceKey>>>);

impl Catalog for OtherScopes {
    fn services(&self, scope: Scope) -> BoxFuture<'_, Result<Watch<Vec<ServiceKey>>>> {
        let names = if scope == Scope::default() {
            Watch::fixed(Vec::new())
        } else {
            self.0.watch()
        };
        Box::pin(async { Ok(names) })
    }

    fn instances(&self, _: ServiceKey) -> BoxFuture<'_, Result<Watch<Instances>>> {
        Box::pin(async { Ok(Watch::fixed(Vec::new())) })
    }
}

fn is_watched(names: &Publisher<Vec<ServiceKey>>) -> bool {
    futures_util::FutureExt::now_or_never(names.unwatched()).is_none()
}

#[tokio::test]
async fn a_token_without_access_opens_no_watch() {
    let names = Arc::new(Publisher::new(Vec::new()));
    let cluster = Cluster::builder("east").catalog(OtherScopes(names.clone()));
    let cluster = cluster.start().await.unwrap();
    let server = Server::builder(&cluster).acl().dns_port("127.0.0.1:0");
    let server = server.bind("127.0.0.1:0").await.unwrap();

    for path in [
        "catalog/services",
        "catalog/nodes",
        "catalog/node/n1",
        "health/state/any",
        "meshpact/view",
    ] {
        read(&server, &format!("{path}?partition=other")).await;
        assert!(!is_watched(&names), "{path}");
    }
    let dns = server.dns_addr().unwrap();
    assert!(!resolves_to(dns, "n1.node.other.ap.consul", [10, 0, 0, 9]).await);
    assert!(!is_watched(&names));
}

#[tokio::test]
async fn a_token_that_may_read_only_a_node_sees_the_hosts_node() {
    let list = Watch::fixed(vec![pod("db", "n1", 1)]);
    let cluster = Cluster::builder("east").catalog(ListCatalog(list));
    let cluster = cluster.start().await.unwrap();
    let server = Server::builder(&cluster)
        .acl()
        .bind("127.0.0.1:0")
        .await
        .unwrap();
    assert_eq!(read(&server, "catalog/nodes").await.1, json!([]));

    allow_anonymous(&server, r#"node "n1" { policy = "read" }"#).await;
    assert_eq!(read(&server, "catalog/nodes").await.1[0]["Node"], "n1");
}

#[tokio::test]
async fn an_unknown_peer_opens_no_watch() {
    let names = Arc::new(Publisher::new(Vec::new()));
    let catalog = OtherScopes(names.clone());
    let served = Served::start(Cluster::builder("east").wrap_catalog(|_| catalog)).await;

    assert_eq!(served.get("catalog/services?peer=nobody").await, json!({}));
    assert!(!is_watched(&names));
}

#[tokio::test]
async fn a_query_for_an_unknown_peer_sees_the_peer_arrive() {
    let (east, _list) = Served::with_catalog(Vec::new()).await;
    let west = cluster("west").await;
    echo_service(&west, "db").await;
    let path = "catalog/services?peer=west";
    let (mut index, mut services) = read(&east.server, path).await;
    let follow = async {
        while services["db"].is_null() {
            (index, services) = read(&east.server, &format!("{path}&index={index}")).await;
        }
    };
    let export = async {
        peer(&east.cluster, &west).await;
        export_and_allow(&west, "db", "east").await;
    };
    with_timeout(async { tokio::join!(follow, export) }).await;
    assert!(services["db"].is_array());
}

#[tokio::test]
async fn idle_watches_are_closed() {
    let names = Arc::new(Publisher::new(Vec::new()));
    let served = Served::start(Cluster::builder("east").catalog(OtherScopes(names.clone()))).await;
    served.get("meshpact/view?partition=other").await;
    assert!(is_watched(&names));

    Clock::pause()
        .run(Duration::from_secs(30), names.unwatched())
        .await;
    assert!(!is_watched(&names));
}
