//! Runs the examples that join a server or stand at the edge of the mesh.

use std::{env, process::Stdio};

use meshpact::{Cluster, Remote, Server, acl};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
};

use crate::{own_proxy::fixtures::*, support::*};

/// Returns the command for the example `name`. `cargo test` builds the examples into a directory
/// next to the test binaries.
fn example(name: &str) -> Command {
    let test_binary = env::current_exe().unwrap();
    let path = test_binary
        .ancestors()
        .nth(2)
        .unwrap()
        .join("examples")
        .join(name);
    assert!(
        path.exists(),
        "{path:?} is missing; run `cargo build --examples`"
    );
    let mut command = Command::new(path);
    command.env_clear().kill_on_drop(true);
    command
}

/// Runs the example `name` to its end, and returns the lines that it prints.
async fn printed_lines(name: &str) -> Vec<String> {
    let output = with_timeout(example(name).output()).await.unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout)
        .unwrap()
        .lines()
        .map(String::from)
        .collect()
}

async fn send_sigterm(child: &Child) {
    let id = child.id().unwrap().to_string();
    let status = Command::new("kill").args(["-TERM", &id]).status().await;
    assert!(status.unwrap().success());
}

/// A server with ACLs.
struct ControlPlane {
    cluster: Cluster,
    server: Server,
    /// A client that has the management token.
    admin: Remote,
}

impl ControlPlane {
    async fn start() -> Self {
        let cluster = Cluster::builder("east").start().await.unwrap();
        let server = Server::builder(&cluster)
            .acl()
            .bind("127.0.0.1:0")
            .await
            .unwrap();
        let client = Remote::builder().address(server.local_addr());
        let anonymous = client.clone().connect().await.unwrap();
        let token = anonymous.acl().bootstrap().await.unwrap();
        let admin = client
            .token(token.secret().unwrap())
            .connect()
            .await
            .unwrap();
        Self {
            cluster,
            server,
            admin,
        }
    }

    /// Returns the command for the example `name`, with this server's address and a new token for
    /// `service` in its environment.
    async fn example(&self, name: &str, service: &str) -> Command {
        let mut token = acl::Token::default();
        token.service_identities.push(service.into());
        let token = self.admin.acl().write(&token).await.unwrap();
        let mut command = example(name);
        command
            .env("CONSUL_HTTP_ADDR", self.server.local_addr().to_string())
            .env("CONSUL_HTTP_TOKEN", token.secret().unwrap());
        command
    }
}

#[tokio::test]
async fn api_gateway_exposes_only_the_public_paths() {
    assert_eq!(
        printed_lines("api_gateway").await,
        [
            "/public/prices: 200 OK",
            "/admin: 404 Not Found",
            "/public/../admin: 404 Not Found",
            "/public/..%2Fadmin: 400 Bad Request",
        ]
    );
}

#[cfg(feature = "egress")]
#[tokio::test]
async fn egress_lets_one_service_make_one_kind_of_request() {
    assert_eq!(
        printed_lines("egress").await,
        [
            "checkout posts to /v1/charges: 200 OK",
            "checkout posts to /v1/refunds: 403 Forbidden",
            "blog posts to /v1/charges: 403 Forbidden",
        ]
    );
}

#[tokio::test]
async fn layered_sidecar_names_the_caller_and_exits_on_sigterm() {
    let control_plane = ControlPlane::start().await;
    let mesh = &control_plane.cluster;
    declare_http(mesh, "api").await;
    mesh.intentions().allow("web", "api").await.unwrap();
    let application = serve_plain_http(application()).await;
    let instance = sidecar_instance("api", |proxy| proxy.local_service_port = application.port());
    control_plane
        .admin
        .catalog()
        .register(instance)
        .await
        .unwrap();

    let mut command = control_plane.example("layered_sidecar", "api").await;
    let mut sidecar = command.arg("api").stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(sidecar.stdout.take().unwrap()).lines();
    let line = with_timeout(lines.next_line()).await.unwrap();
    assert_eq!(line.unwrap(), "the sidecar of api is running");

    let client = workload(mesh, "web").await.http_client();
    let response = client.request("api", request("/", &[("x-caller", "admin")]));
    let received = Received::from_response(with_timeout(response).await.unwrap()).await;
    assert_eq!(received.header("x-caller"), Some("web"));

    send_sigterm(&sidecar).await;
    assert_eq!(with_timeout(sidecar.wait()).await.unwrap().code(), Some(0));
}

#[cfg(all(feature = "axum", feature = "tonic"))]
mod production_service {
    mod pb {
        include!("../../examples/grpc/generated.rs");
    }

    use axum::Router;
    use meshpact::{Mesh, model::Health};
    use tokio::sync::{mpsc, oneshot};

    use self::pb::{Greeting, greeter_client::GreeterClient};
    use super::{ControlPlane, example, send_sigterm};
    use crate::support::*;

    /// The service `phrases`, which holds each request until the test responds to it.
    struct Phrases(mpsc::UnboundedReceiver<oneshot::Sender<&'static str>>);

    impl Phrases {
        async fn start(mesh: &Mesh) -> Self {
            let (requests, receiver) = mpsc::unbounded_channel();
            let hold = move || {
                let (responder, response) = oneshot::channel();
                requests.send(responder).unwrap();
                async { response.await.unwrap_or_default() }
            };
            http_service(mesh, "phrases", Router::new().fallback(hold)).await;
            Self(receiver)
        }

        /// Waits for the next request, and returns the sender of its response.
        async fn next_request(&mut self) -> oneshot::Sender<&'static str> {
            with_timeout(self.0.recv()).await.unwrap()
        }
    }

    /// Waits until the instances of `greeter` have exactly this `health`.
    async fn wait_for_instances(mesh: &Mesh, health: &[Health]) {
        wait_for_value(mesh.catalog().instances("greeter").await, |instances| {
            instances
                .iter()
                .map(|instance| instance.health())
                .eq(health.iter().copied())
        })
        .await;
    }

    #[tokio::test]
    async fn warms_up_serves_and_finishes_its_requests_after_sigterm() {
        let control_plane = ControlPlane::start().await;
        let mesh = &control_plane.cluster;
        mesh.intentions().allow("web", "greeter").await.unwrap();
        mesh.intentions().allow("greeter", "phrases").await.unwrap();
        let mut phrases = Phrases::start(mesh).await;
        let mut command = control_plane.example("production_service", "greeter").await;
        let mut service = command.arg("127.0.0.1:0").spawn().unwrap();

        let warm_up = phrases.next_request().await;
        wait_for_instances(mesh, &[Health::Critical]).await;
        warm_up.send("hello").unwrap();
        wait_for_instances(mesh, &[Health::Passing]).await;

        let web = workload(mesh, "web").await;
        let mut client = GreeterClient::new(web.http_client().channel("greeter"));
        let http_call = tokio::spawn(async move { get(&web, "greeter", "/hello").await });
        let for_http = phrases.next_request().await;
        let grpc_call =
            tokio::spawn(async move { client.greet(Greeting { text: "Ann".into() }).await });
        let for_grpc = phrases.next_request().await;

        // Both requests are in their handlers. The instance leaves the catalog while they still run.
        send_sigterm(&service).await;
        wait_for_instances(mesh, &[]).await;
        for_http.send("goodbye").unwrap();
        assert_eq!(http_call.await.unwrap(), (200, "goodbye, web".into()));
        for_grpc.send("farewell").unwrap();
        let reply = with_timeout(grpc_call).await.unwrap().unwrap();
        assert_eq!(reply.into_inner().text, "farewell, Ann");
        assert_eq!(with_timeout(service.wait()).await.unwrap().code(), Some(0));
    }

    #[tokio::test]
    async fn fails_without_a_token() {
        let control_plane = ControlPlane::start().await;
        let mut command = example("production_service");
        command
            .env(
                "CONSUL_HTTP_ADDR",
                control_plane.server.local_addr().to_string(),
            )
            .arg("127.0.0.1:0");
        let output = with_timeout(command.output()).await.unwrap();
        assert_eq!(output.status.code(), Some(1));
        assert!(
            String::from_utf8_lossy(&output.stderr).contains("Denied"),
            "{output:?}"
        );
    }
}
