//! Tests meshes that take some of their parts from a server.

use std::{env, sync::Arc};

use meshpact::{
    Cluster, ErrorKind, Mesh, Remote, RemoteBuilder, Result, Server, Watch, acl,
    model::{
        ServiceKey,
        policy::{MeshConfig, ServiceIntentions},
    },
    parts::{BoxFuture, Intentions, Policy},
};

use super::{KillSwitch, PassThrough, RecordingConnector, allows, authority};
use crate::support::*;

async fn serve(cluster: &Cluster) -> Server {
    Server::builder(cluster).bind("127.0.0.1:0").await.unwrap()
}

/// Returns a server with ACLs, its bootstrap token and a client that uses that token.
async fn serve_with_acls(cluster: &Cluster) -> (Server, acl::Token, Remote) {
    let server = Server::builder(cluster).acl().bind("127.0.0.1:0");
    let server = server.await.unwrap();
    let anonymous = client_of(&server).connect().await.unwrap();
    let root = anonymous.acl().bootstrap().await.unwrap();
    let admin = client_of(&server).token(root.secret().unwrap());
    let admin = admin.connect().await.unwrap();
    (server, root, admin)
}

fn client_of(server: &Server) -> RemoteBuilder {
    Remote::builder().address(server.local_addr())
}

#[tokio::test]
async fn the_own_identity_example_signs_its_own_certificates_and_uses_the_servers_policy() {
    let east = cluster("east").await;
    let server = serve(&east).await;
    let tests = env::current_exe().unwrap();
    let example = tests.ancestors().nth(2).unwrap();
    let mut command = tokio::process::Command::new(example.join("examples/own_identity"));
    command
        .env_clear()
        .env("CONSUL_HTTP_ADDR", server.local_addr().to_string())
        .kill_on_drop(true);
    let output = with_timeout(command.output()).await.unwrap();
    assert!(output.status.success(), "{output:?}");
    assert_eq!(
        Vec::from_iter(String::from_utf8(output.stdout).unwrap().lines()),
        [
            "issuing spiffe://corp.example/ns/default/dc/east/svc/api",
            "issuing spiffe://corp.example/ns/default/dc/east/svc/web",
            "api says: hello, web",
        ]
    );
    assert!(allows(&east, "web", "api").await);
    wait_for_ports(&east, "api", &[]).await;
}

#[tokio::test]
async fn a_mixed_mesh_keeps_its_remote_running_and_dials_through_its_connector() {
    let east = cluster("east").await;
    let server = serve(&east).await;
    let connector = Arc::new(RecordingConnector::default());
    let remote = client_of(&server).connector(connector.clone());
    let remote = remote.connect().await.unwrap();
    let mesh = remote.to_builder().identity(authority()).build().unwrap();
    drop(remote);

    let db = echo_service(&mesh, "db").await;
    let web = workload(&mesh, "web").await;
    assert!(!can_call(&web, "db").await);
    east.intentions().allow("web", "db").await.unwrap();
    eventually(async || can_call(&web, "db").await).await;
    assert_eq!(connector.0.lock().unwrap().last(), Some(&db));
}

#[tokio::test]
async fn the_servers_intentions_stay_in_force_when_the_config_is_wrapped_or_replaced() {
    let east = cluster("east").await;
    let server = serve(&east).await;
    let remote = client_of(&server).connect().await.unwrap();

    let wrapped = remote.to_builder().wrap_config(PassThrough);
    let wrapped = wrapped.build().unwrap();
    wrapped.intentions().allow("web", "db").await.unwrap();
    assert!(allows(&east, "web", "db").await);

    let config = cluster("other").await.parts().config;
    let replaced = remote.to_builder().config(config).build().unwrap();
    assert!(allows(&replaced, "web", "db").await);
    let written = replaced.intentions().allow("jobs", "db").await;
    assert_error(written, ErrorKind::Unsupported, "would have no effect");
}

/// Copies each policy into a watch that is not derived from the original, and so does not carry
/// the original's refusal.
struct Detached(Arc<dyn Intentions>);

impl Intentions for Detached {
    fn policy(&self, destination: ServiceKey) -> BoxFuture<'_, Result<Watch<Policy>>> {
        Box::pin(async move {
            let mut original = self.0.policy(destination).await?;
            let copy = meshpact::parts::Publisher::new(Policy::clone(&original.get()));
            let watch = copy.watch();
            tokio::spawn(async move {
                loop {
                    copy.publish(Policy::clone(&*original.changed().await));
                }
            });
            Ok(watch)
        })
    }
}

#[tokio::test]
async fn a_deleted_token_locks_out_every_mesh_that_uses_the_remotes_intentions() {
    let east = cluster("east").await;
    east.intentions().allow("web", "*").await.unwrap();
    let (server, root, admin) = serve_with_acls(&east).await;
    let mut token = acl::Token::default();
    token.policies.clone_from(&root.policies);
    let token = admin.acl().write(&token).await.unwrap();
    let connect = async || {
        let remote = client_of(&server).token(token.secret().unwrap());
        remote.connect().await.unwrap()
    };

    // Each mesh takes only its intentions from the server, so nothing else can lock it out.
    let local = east.parts();
    let from_scratch = Mesh::builder("east")
        .catalog(local.catalog.clone())
        .identity(local.identity.clone())
        .intentions(KillSwitch {
            inner: connect().await.parts().intentions,
            is_on: Watch::fixed(false),
        });
    let detached = connect()
        .await
        .to_builder()
        .catalog(local.catalog)
        .config(local.config)
        .identity(local.identity)
        .peerings(local.peerings)
        .wrap_intentions(Detached);

    let web = workload(&east, "web").await;
    let mut services = Vec::new();
    for (name, builder) in [("db", from_scratch), ("cache", detached)] {
        let service = workload(&builder.build().unwrap(), name).await;
        serve_echo(service.listen("127.0.0.1:0").await.unwrap());
        let mut stream = web.connect(name).await.unwrap();
        assert!(echoes(&mut stream).await && *service.readiness().get());
        services.push((service, stream));
    }

    admin.acl().delete(&token).await.unwrap();
    for (service, _) in &services {
        wait_for_value(Ok(service.readiness()), |is_ready| !is_ready).await;
    }
    for (_, stream) in &mut services {
        eventually(async || !echoes(stream).await).await;
    }
}

#[tokio::test]
async fn intentions_derived_from_a_remotes_config_do_not_widen_when_an_entry_is_hidden() {
    let east = cluster("east").await;
    east.intentions().allow("*", "*").await.unwrap();
    let (server, _, admin) = serve_with_acls(&east).await;
    let rules_for = |names: &[&str]| -> String {
        let rule =
            |name| format!("service {name:?} {{ policy = \"write\" intentions = \"write\" }}\n");
        names.iter().map(rule).collect()
    };
    let mut rights = acl::Policy::default();
    rights.name = "services".into();
    rights.rules = rules_for(&["db", "cache"]);
    let mut rights = admin.acl().write(&rights).await.unwrap();
    let mut token = acl::Token::default();
    token.policies.push("services".into());
    let token = admin.acl().write(&token).await.unwrap();
    let local = east.parts();
    let builder = async || {
        let remote = client_of(&server).token(token.secret().unwrap());
        Mesh::builder("east")
            .catalog(local.catalog.clone())
            .identity(local.identity.clone())
            .config(remote.connect().await.unwrap().parts().config)
    };

    let mesh = builder().await.build().unwrap();
    mesh.intentions().deny("web", "db").await.unwrap();
    let wrapped = builder().await.wrap_config(PassThrough).build().unwrap();
    let policy = mesh.intentions().policy("db").await.unwrap();
    let workloads = [workload(&mesh, "db").await, workload(&wrapped, "db").await];
    let cache = workload(&mesh, "cache").await;

    rights.rules = rules_for(&["cache"]);
    let mut rights = admin.acl().write(&rights).await.unwrap();
    for db in &workloads {
        wait_for_value(Ok(db.readiness()), |is_ready| !is_ready).await;
    }
    // Once this write shows, so does the list that lacks the entry of `db`.
    east.intentions().deny("web", "cache").await.unwrap();
    eventually(async || !allows(&mesh, "web", "cache").await).await;
    let web = ServiceKey::new("web".parse().unwrap());
    assert!(!policy.get().decide(&web).is_allowed());
    assert!(*cache.readiness().get());
    for builder in [builder().await, builder().await.wrap_config(PassThrough)] {
        let verdict = builder
            .build()
            .unwrap()
            .intentions()
            .check("web", "db")
            .await;
        assert_error(verdict, ErrorKind::Denied, "intentions:read");
    }

    // With the right restored, a real deletion takes effect.
    rights.rules = rules_for(&["db", "cache"]);
    admin.acl().write(&rights).await.unwrap();
    wait_for_value(Ok(workloads[0].readiness()), |is_ready| *is_ready).await;
    let removal = |db: ServiceIntentions| db.remove("web");
    let config = mesh.config();
    config
        .update(ServiceIntentions::new("db"), removal)
        .await
        .unwrap();
    wait_for_value(Ok(policy), |policy| policy.decide(&web).is_allowed()).await;
}

#[tokio::test]
async fn a_mesh_with_its_own_catalog_reads_and_writes_the_servers_entries() {
    let east = cluster("east").await;
    east.config().write(MeshConfig::new()).await.unwrap();
    let server = serve(&east).await;
    let parts = client_of(&server).connect().await.unwrap().parts();
    let mesh = Mesh::builder("east")
        .catalog(cluster("other").await.parts().catalog)
        .config(parts.config)
        .identity(parts.identity)
        .intentions_backed_by_config(parts.intentions)
        .build()
        .unwrap();
    assert!(
        mesh.config()
            .read::<MeshConfig>("mesh")
            .await
            .unwrap()
            .is_some()
    );
    mesh.intentions().allow("web", "db").await.unwrap();
    assert!(allows(&east, "web", "db").await);
}
