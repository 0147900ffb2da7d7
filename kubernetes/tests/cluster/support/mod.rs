//! A Kubernetes cluster without machines: a real control plane, and a kubelet that the tests play.

mod container;
mod control_plane;
mod kubelet;
mod sandbox;
mod volumes;

use std::{
    fmt::Debug,
    time::{Duration, Instant},
};

use meshpact::{Remote, Target, model::Health};
use serde_json::{Value, json};

pub use self::{
    control_plane::Kubernetes,
    sandbox::{HOST, in_sandbox, sh, try_sh},
};

const WAIT_TIMEOUT: Duration = Duration::from_secs(60);

/// Calls `observe` until it returns `expected`, and returns how long that took.
pub async fn eventually<T: PartialEq<E> + Debug, E: Debug>(
    expected: E,
    mut observe: impl AsyncFnMut() -> T,
) -> Duration {
    let started_at = Instant::now();
    loop {
        let observed = observe().await;
        if observed == expected {
            return started_at.elapsed();
        }
        assert!(
            started_at.elapsed() < WAIT_TIMEOUT,
            "expected {expected:?}, and still see {observed:?}"
        );
        tokio::time::sleep(Duration::from_millis(25)).await;
    }
}

/// Returns the addresses of the passing instances of `service`, in order.
pub async fn passing(mesh: &meshpact::Mesh, service: &str) -> Vec<String> {
    let instances = mesh
        .catalog()
        .instances(service.parse::<Target>().unwrap())
        .await
        .unwrap()
        .get();
    let passing = instances.iter().filter(|it| it.health() == Health::Passing);
    let mut addresses = Vec::from_iter(passing.map(|it| it.service.address.clone()));
    addresses.sort();
    addresses
}

/// Returns one of Consul's custom resources. `name` is `NAMESPACE/NAME`.
pub fn resource(kind: &str, name: &str, spec: Value) -> Value {
    let (namespace, name) = name.split_once('/').unwrap();
    json!({
        "apiVersion": "consul.hashicorp.com/v1alpha1",
        "kind": kind,
        "metadata": {"namespace": namespace, "name": name},
        "spec": spec,
    })
}

/// Returns a Service in the namespace `shop` that has no selector, so that a test can write its slices.
pub fn service(name: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"namespace": "shop", "name": name},
        "spec": {"clusterIP": "None", "ports": [{"port": 80}]},
    })
}

/// Returns an EndpointSlice of `service` with the port 8080.
pub fn slice(service: &str, name: &str, endpoints: Value) -> Value {
    let is_ipv6 = endpoints[0]["addresses"][0]
        .as_str()
        .is_some_and(|it| it.contains(':'));
    json!({
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {"namespace": "shop", "name": name, "labels": {"kubernetes.io/service-name": service}},
        "addressType": if is_ipv6 { "IPv6" } else { "IPv4" },
        "ports": [{"port": 8080}],
        "endpoints": endpoints,
    })
}

impl Kubernetes {
    /// Starts the cluster `east`, with the chart and the namespace `shop`. `values` is for Helm's `--set`.
    pub async fn with_chart(values: &str) -> Self {
        let cluster = Self::start("east").await;
        sh(format!(
            "helm install meshpact kubernetes/chart --kube-context east -n meshpact --create-namespace --wait \
             --timeout 2m --set datacenter=east,image=meshpact --set '{values}'"
        ))
        .await;
        cluster.create_namespace("shop").await;
        cluster
    }

    /// Connects to the first meshpact server with the management token.
    pub async fn mesh(&self) -> Remote {
        let secret = |name: &str, key: &str| {
            sh(format!(
                "kubectl --context {} -n meshpact get secret {name} -o json | jq -j '.data[\"{key}\"] | @base64d'",
                self.name
            ))
        };
        let ca_file = self.directory.join("mesh-ca.pem");
        std::fs::write(&ca_file, secret("meshpact-tls", "ca.crt").await).unwrap();
        let address = self.pod_ip("meshpact/meshpact-server-0").await;
        let builder = Remote::builder().address(format!("https://{address}:8501"));
        let builder = builder.ca_file(ca_file).tls_server_name("localhost");
        builder
            .token(&secret("meshpact-acl", "token").await)
            .connect()
            .await
            .unwrap()
    }

    /// Returns the `NAMESPACE/NAME` of the controller's pod that holds the lease.
    pub async fn leader(&self) -> String {
        let lease = self
            .get("/apis/coordination.k8s.io/v1/namespaces/meshpact/leases/meshpact-controller")
            .await;
        format!(
            "meshpact/{}",
            lease["spec"]["holderIdentity"].as_str().unwrap_or_default()
        )
    }

    /// Waits until the current version of `resource` has a condition with `reason`, and returns its message.
    pub async fn wait_for_reason(&self, resource: &Value, reason: &str) -> String {
        let mut message = String::new();
        let observe = async || {
            let stored = self.get(&control_plane::path_of(resource)).await;
            let condition = &stored["status"]["conditions"][0];
            message = condition["message"].as_str().unwrap_or_default().into();
            let is_current = condition["observedGeneration"] == stored["metadata"]["generation"];
            if is_current && condition["reason"] == reason {
                Value::Null
            } else {
                stored
            }
        };
        eventually(Value::Null, observe).await;
        message
    }

    /// Runs `curl` in the network of `pod`, and returns the status code, which is 000 without a response.
    pub async fn curl_from(&self, pod: &str, url: &str) -> String {
        let network = kubelet::network_of(self.name, pod);
        sh(format!(
            "ip netns exec {network} curl -s -m 5 -o /dev/null -w '%{{http_code}}' {url} || true"
        ))
        .await
    }
}
