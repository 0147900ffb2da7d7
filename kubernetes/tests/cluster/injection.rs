//! What the webhook does to pods, and what a pod may do with its login.

use serde_json::{Value, json};

use crate::support::{Kubernetes, eventually, in_sandbox, sh, try_sh};

fn pod(name: &str, annotations: Value, container: Value) -> Value {
    let mut pod = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"namespace": "shop", "name": name, "labels": {"meshpact/inject": "sidecar"}, "annotations": annotations},
        "spec": {"containers": [container]},
    });
    pod["spec"]["containers"][0]["name"] = json!("app");
    pod["spec"]["containers"][0]["image"] = json!("app");
    pod
}

#[test]
#[ignore = "needs Kubernetes and root"]
fn a_pod_that_would_be_unsafe_or_broken_is_refused_with_the_cause() {
    in_sandbox(async {
        let cluster = Kubernetes::with_chart("controller.replicas=1,gateway.replicas=0").await;
        let ports = json!({"ports": [{"containerPort": 8080}]});
        let annotated = |key: &str, value: &str| pod("web", json!({key: value}), ports.clone());
        let mut on_the_host = pod("web", json!({}), json!({}));
        on_the_host["spec"]["hostNetwork"] = json!(true);
        let mut mislabelled = pod("web", json!({}), json!({}));
        mislabelled["metadata"]["labels"]["meshpact/inject"] = json!("true");
        let hook = json!({"lifecycle": {"preStop": {"httpGet": {"port": 8080}}}});
        for (pod, cause) in [
            (
                annotated("meshpact/upstream", "api:9191"),
                "meshpact/upstream is unknown",
            ),
            (
                annotated("meshpact/upstreams", "api"),
                "is not [NAMESPACE/]NAME[@PEER]:PORT",
            ),
            (
                annotated("meshpact/upstreams", "api:8080"),
                "share the port 8080",
            ),
            (
                annotated("meshpact/open-ports", "9090, 8080"),
                "a way round the intentions",
            ),
            (
                annotated("meshpact/open-ports", "1 }; flush ruleset"),
                "is not a port",
            ),
            (annotated("meshpact/port", "http"), "is not a port"),
            (annotated("meshpact/firewall", "no"), "must be"),
            (pod("web", json!({}), hook), "preStop hook"),
            (on_the_host, "hostNetwork"),
            (mislabelled, "must be sidecar or embedded"),
        ] {
            let refusal = cluster.try_apply(&pod).await.unwrap_err();
            assert!(refusal.contains(cause), "{refusal}");
        }

        let output = sh("kubectl --context east -n shop run web --image=web --labels=meshpact/inject=sidecar --dry-run=server 2>&1").await;
        assert!(
            output.contains("joins the mesh as the service `default`"),
            "{output}"
        );

        sh("kubectl --context east -n meshpact scale deployment meshpact-controller --replicas=0
            kubectl --context east -n meshpact wait pod -l app.kubernetes.io/component=controller --for=delete")
        .await;
        let refusal = cluster
            .try_apply(&pod("web", json!({}), ports))
            .await
            .unwrap_err();
        assert!(refusal.contains("failed calling webhook"), "{refusal}");
    });
}

/// Serves HTTP on 8080 and 9090, and HTTPS on 8443. Only one path passes, and only with a header.
const APPLICATION: &str = r#"
import http.server, ssl, threading
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if (self.path, self.headers["x-probe"]) == ("/up?$" + "(POD_IP)", "1") else 500)
        self.end_headers()
servers = [http.server.HTTPServer(("", port), Handler) for port in (8080, 9090, 8443)]
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("/run/app.pem")
servers[2].socket = tls.wrap_socket(servers[2].socket, server_side=True)
for server in servers:
    threading.Thread(target=server.serve_forever).start()
"#;

/// Serves gRPC's health service on the sandbox's port 50051. Only `up` is serving.
async fn serve_grpc_health() {
    let (reporter, service) = tonic_health::server::health_reporter();
    reporter
        .set_service_status("up", tonic_health::ServingStatus::Serving)
        .await;
    reporter
        .set_service_status("down", tonic_health::ServingStatus::NotServing)
        .await;
    let address = format!("{}:50051", crate::support::HOST).parse().unwrap();
    tokio::spawn(
        tonic::transport::Server::builder()
            .add_service(service)
            .serve(address),
    );
}

#[test]
#[ignore = "needs Kubernetes and root"]
fn the_firewall_closes_the_applications_ports_and_each_kind_of_probe_still_works() {
    in_sandbox(async {
        let cluster = Kubernetes::with_chart("controller.replicas=1,gateway.replicas=0").await;
        sh("cat /run/east/api.pem /run/east/api.key >/run/app.pem").await;
        serve_grpc_health().await;
        let http = |port: Value, scheme, path| json!({"httpGet": {"port": port, "scheme": scheme, "path": path, "httpHeaders": [{"name": "x-probe", "value": "1"}]}});
        let mut pod = pod(
            "web",
            json!({"meshpact/open-ports": "9090"}),
            json!({
                "command": ["python3", "-c", APPLICATION],
                "ports": [{"name": "http", "containerPort": 8080}],
                "startupProbe": {"tcpSocket": {"port": 8080}},
                "readinessProbe": http(json!("http"), "HTTP", "/up?$(POD_IP)"),
                "livenessProbe": http(json!(8443), "HTTPS", "/up?$(POD_IP)"),
            }),
        );
        // This container relays the pod's port 50051 to the test's gRPC server.
        let relay = json!({
            "name": "relay",
            "image": "relay",
            "command": ["socat", "TCP-LISTEN:50051,fork", format!("TCP:{}:50051", crate::support::HOST)],
            "readinessProbe": {"grpc": {"port": 50051, "service": "up"}},
            "startupProbe": {"grpc": {"port": 50051, "service": "down"}},
        });
        let failing = json!({"name": "idle", "image": "idle", "command": ["sleep", "inf"], "startupProbe": http(json!(8080), "HTTP", "/down")});
        pod["spec"]["containers"]
            .as_array_mut()
            .unwrap()
            .extend([relay, failing]);
        cluster.apply(&pod).await;

        let ip = cluster.pod_ip("shop/web").await;
        for (url, status) in [
            ("8080", "000"),
            ("8443", "000"),
            ("9090", "500"),
            ("20001/metrics", "200"),
            ("20002/app/startupProbe", "200"),
            ("20002/relay/startupProbe", "503"),
            ("20002/idle/startupProbe", "503"),
            ("20002/up", "404"),
        ] {
            let observed = cluster
                .curl_from("meshpact/meshpact-server-0", &format!("{ip}:{url}"))
                .await;
            assert_eq!(observed, status, "{url}");
        }
        assert!(
            try_sh(format!("exec 3<>/dev/tcp/{ip}/8443"))
                .await
                .unwrap_err()
                .contains("refused")
        );
    });
}

#[test]
#[ignore = "needs Kubernetes and root"]
fn a_pod_gets_only_the_identity_of_its_service_account_and_namespace() {
    in_sandbox(async {
        let cluster = Kubernetes::with_chart("controller.replicas=1,gateway.replicas=1").await;
        let address = format!(
            "https://{}:8501",
            cluster.pod_ip("meshpact/meshpact-server-0").await
        );
        cluster.mesh().await;
        let log_in = async |namespace: &str, account: &str, audience: &str| {
            sh(format!(
                "kubectl --context east -n {namespace} create serviceaccount {account} || true
                 kubectl --context east -n {namespace} create token {account} {audience} >/run/jwt"
            ))
            .await;
            let builder = meshpact::Remote::builder()
                .address(&address)
                .tls_server_name("localhost");
            builder
                .ca_file("/run/east/mesh-ca.pem")
                .login("kubernetes", "/run/jwt")
                .connect()
                .await
        };
        let target = |text: &str| text.parse::<meshpact::Target>().unwrap();
        let web = log_in("shop", "web", "--audience=meshpact").await.unwrap();
        web.workload(target("shop/web")).await.unwrap();
        for other in ["shop/api", "bank/web", "web", "mesh-gateway"] {
            assert_eq!(
                web.workload(target(other)).await.unwrap_err().kind(),
                meshpact::ErrorKind::Denied,
                "{other}"
            );
        }
        assert!(
            web.intentions()
                .allow("web", target("shop/api"))
                .await
                .is_err()
        );
        assert!(web.peerings().generate_token("west").await.is_err());
        assert!(log_in("shop", "web", "").await.is_err());
        assert!(
            log_in("default", "mesh-gateway", "--audience=meshpact")
                .await
                .is_err()
        );

        for (request, answer) in [
            ("list secrets -n meshpact", "no"),
            ("get secrets -n shop", "no"),
            ("create pods -n shop", "no"),
            ("update serviceintentions -n shop", "no"),
            ("watch endpointslices -n shop", "yes"),
        ] {
            let account = "system:serviceaccount:meshpact:meshpact-controller";
            eventually(answer, async || {
                sh(format!(
                    "kubectl --context east auth can-i {request} --as {account} || true"
                ))
                .await
            })
            .await;
        }
    });
}
