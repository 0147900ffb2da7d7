//! A registration does not displace a host's instance that has the same node and ID.

use super::*;

const ID: &str = "db-10.0.0.1-5432";

async fn put(server: &Server, path: &str, body: Value) {
    let request = http().put(url(server, path)).body(body.to_string());
    request.send().await.unwrap().error_for_status().unwrap();
}

async fn register_on_n1(server: &Server, service: &str) {
    let service = json!({"Service": service, "ID": ID, "Port": 1});
    let body = json!({"Node": "n1", "Address": "10.0.0.9", "Service": service});
    put(server, "catalog/register", body).await;
}

/// Asserts that the host's `db` is the instance on `node`, in its service and in agents' snapshots.
async fn assert_db_is_listed(served: &Served, node: &str) {
    let on_node = served.get(&format!("catalog/node/{node}")).await;
    assert_eq!(on_node["Services"][ID]["Port"], 5432, "{on_node}");
    wait_for_ports(&served.remote, "db", &[5432]).await;
    let snapshot = served.get("meshpact/view").await.to_string();
    assert!(snapshot.contains(r#""Port":5432"#), "{snapshot}");
}

#[tokio::test]
async fn a_catalog_registration_does_not_hide_the_hosts_instance() {
    let (served, _list) = Served::with_catalog(vec![pod("db", "n1", 5432)]).await;
    for service in ["aaa", "db", "zzz"] {
        register_on_n1(&served.server, service).await;
        assert_db_is_listed(&served, "n1").await;
    }
}

#[tokio::test]
async fn an_agents_registration_does_not_hide_an_instance_that_appears_later() {
    let (served, list) = Served::with_catalog(Vec::new()).await;
    let servers = Remote::builder().address(served.server.local_addr());
    let agent = Server::agent(servers, MemoryStore::new());
    let agent = agent.node_name("agent").bind("127.0.0.1:0").await.unwrap();
    let definition = json!({"Name": "zzz", "ID": ID, "Port": 1});
    put(&agent, "agent/service/register", definition).await;
    wait_for_ports(&served.cluster, "zzz", &[1]).await;

    list.publish(vec![pod("db", "agent", 5432)]);
    assert_db_is_listed(&served, "agent").await;
}

/// A writable catalog that keeps its instances in another cluster.
struct Backed(Arc<dyn Catalog>);

impl Catalog for Backed {
    fn services(&self, scope: Scope) -> BoxFuture<'_, Result<Watch<Vec<ServiceKey>>>> {
        self.0.services(scope)
    }

    fn instances(&self, service: ServiceKey) -> BoxFuture<'_, Result<Watch<Instances>>> {
        self.0.instances(service)
    }

    fn registry(&self) -> Option<&dyn meshpact::parts::Registry> {
        self.0.registry()
    }
}

#[tokio::test]
async fn the_hosts_writes_reach_its_own_instance() {
    let (sender, receiver) = std::sync::mpsc::channel();
    let backend = Cluster::builder("east").wrap_catalog(move |catalog| {
        sender.send(catalog.clone()).unwrap();
        Backed(catalog)
    });
    let backend = backend.start().await.unwrap();
    let host = Backed(receiver.try_recv().unwrap());
    let served = Served::start(Cluster::builder("east").catalog(host)).await;
    let catalog = served.cluster.catalog();
    register_on_n1(&served.server, "zzz").await;
    let db = pod("db", "n1", 5432);
    let failing = db.clone().with_health(Health::Critical).checks.remove(0);

    catalog.register(db.clone()).await.unwrap();
    let listed = backend.catalog().instances("db").await.unwrap();
    assert_eq!(listed.get().len(), 1);
    catalog.set_check(&db.key(), failing).await.unwrap();
    assert_eq!(listed.get()[0].health(), Health::Critical);
    catalog.deregister(&db.key()).await.unwrap();
    assert!(listed.get().is_empty());
}
