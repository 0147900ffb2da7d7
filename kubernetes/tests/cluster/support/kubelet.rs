//! Plays the scheduler, the kubelet and the network of a cluster with one node.
//!
//! Each pod gets a network namespace on the sandbox's bridge. A hosts file stands in for the cluster's DNS.

use std::{
    collections::{BTreeMap, HashSet},
    fs,
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    net::{TcpListener, TcpStream},
    time::sleep,
};

use super::{
    HOST,
    container::Container,
    control_plane::{Api, pod_path},
    sandbox::read_log,
    sh, volumes,
};

const POLL_INTERVAL: Duration = Duration::from_millis(250);

pub struct Kubelet {
    api: Api,
    /// The host name of each address.
    hosts: Mutex<BTreeMap<String, String>>,
    /// The process of each container, by `NAMESPACE/POD/CONTAINER`.
    processes: Mutex<BTreeMap<String, u32>>,
}

/// A pod that has been given its network.
pub struct Pod {
    pub api: Api,
    /// `NAMESPACE/NAME`.
    pub name: String,
    pub object: Value,
    pub ip: String,
}

pub fn network_of(cluster: &str, pod: &str) -> String {
    format!("{cluster}.{}", pod.replace('/', "."))
}

pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

pub fn text(value: &Value) -> &str {
    value
        .as_str()
        .unwrap_or_else(|| panic!("{value} is not text"))
}

impl Kubelet {
    pub async fn start(api: Api) -> Arc<Self> {
        let node =
            json!({"metadata": {"name": "node", "labels": {"topology.kubernetes.io/zone": "a"}}});
        api.request("POST", "/api/v1/nodes", &node).await.unwrap();
        let kubelet = Arc::new(Self {
            api,
            hosts: Mutex::default(),
            processes: Mutex::default(),
        });
        kubelet.add_host("127.0.0.1", "localhost".into());
        let this = kubelet.clone();
        tokio::spawn(async move {
            let mut seen = HashSet::new();
            loop {
                let pods = this
                    .api
                    .get("/api/v1/pods?fieldSelector=spec.nodeName%3D")
                    .await;
                for pod in items(&pods["items"]) {
                    if seen.insert(pod["metadata"]["uid"].to_string()) {
                        tokio::spawn(this.clone().run(pod.clone()));
                    }
                }
                sleep(POLL_INTERVAL).await;
            }
        });
        kubelet
    }

    /// Returns the ID of the process of `container`, which is `NAMESPACE/POD/CONTAINER`.
    pub fn process_of(&self, container: &str) -> u32 {
        self.processes.lock()[container]
    }

    pub fn log_of(&self, container: &str) -> String {
        read_log(&format!("{}.{container}", self.api.name))
    }

    /// Plays the load balancer of the gateway's Service, and returns its address.
    pub async fn balance_gateways(&self) -> String {
        const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/meshpact/endpointslices\
            ?labelSelector=kubernetes.io/service-name%3Dmeshpact-gateway";
        let listener = TcpListener::bind((HOST, 0)).await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let api = self.api.clone();
        tokio::spawn(async move {
            for turn in 0.. {
                let (mut caller, _) = listener.accept().await.unwrap();
                let slice = api.get(SLICES).await["items"][0].clone();
                tokio::spawn(async move {
                    let ready = items(&slice["endpoints"])
                        .iter()
                        .filter(|it| it["conditions"]["ready"] == true);
                    let ip = text(&ready.cycle().nth(turn)?["addresses"][0]);
                    let mut gateway =
                        TcpStream::connect(format!("{ip}:{}", slice["ports"][0]["port"]))
                            .await
                            .ok()?;
                    tokio::io::copy_bidirectional(&mut caller, &mut gateway)
                        .await
                        .ok()
                });
            }
        });
        address
    }

    fn add_host(&self, ip: &str, name: String) {
        let mut hosts = self.hosts.lock();
        hosts.retain(|_, other| *other != name);
        hosts.insert(ip.into(), name);
        let lines = String::from_iter(hosts.iter().map(|(ip, name)| format!("{ip} {name}\n")));
        fs::write(self.api.directory.join("hosts"), lines).unwrap();
    }

    /// Runs a pod until it is deleted.
    async fn run(self: Arc<Self>, object: Value) {
        let pod = self.admit(object).await;
        let path = pod_path(&pod.name);
        let mut containers = Vec::new();
        let is_deleted = async {
            while self.api.get(&path).await["metadata"]["deletionTimestamp"].is_null() {
                sleep(POLL_INTERVAL * 2).await;
            }
        };
        tokio::select! {
            () = is_deleted => {}
            () = self.run_containers(&pod, &mut containers) => {}
        }
        for container in containers.into_iter().rev() {
            container.stop().await;
        }
        sh(format!(
            "ip netns delete {}",
            network_of(self.api.name, &pod.name)
        ))
        .await;
        _ = self
            .api
            .request("DELETE", &path, &json!({"gracePeriodSeconds": 0}))
            .await;
    }

    /// Binds a pod to the node, and gives it a network.
    async fn admit(&self, object: Value) -> Pod {
        static NEXT_HOST: AtomicU8 = AtomicU8::new(1);
        let number = NEXT_HOST.fetch_add(1, Ordering::Relaxed);
        let ip = format!("10.200.1.{number}");
        let (namespace, name) = (
            text(&object["metadata"]["namespace"]),
            text(&object["metadata"]["name"]),
        );
        let pod = format!("{namespace}/{name}");
        let binding = json!({"metadata": {"name": name}, "target": {"name": "node"}});
        self.api
            .request("POST", &format!("{}/binding", pod_path(&pod)), &binding)
            .await
            .unwrap();
        let network = network_of(self.api.name, &pod);
        sh(format!(
            "ip netns add {network}; ip link add name pod{number} type veth peer name eth0 netns {network}
             ip link set pod{number} master pods up; ip -n {network} address add {ip}/16 dev eth0
             ip -n {network} link set eth0 up; ip -n {network} link set lo up"
        ))
        .await;
        if let Some(subdomain) = object["spec"]["subdomain"].as_str() {
            self.add_host(&ip, format!("{name}.{subdomain}.{namespace}.svc"));
        }
        Pod {
            api: self.api.clone(),
            name: pod,
            object,
            ip,
        }
    }

    /// Starts the containers in order, restarts those that exit, and reports the pod's readiness. Never returns.
    async fn run_containers<'a>(&self, pod: &'a Pod, containers: &mut Vec<Container<'a>>) {
        let spec = &pod.object["spec"];
        pod.report(false).await;
        volumes::prepare(pod).await;
        for spec in items(&spec["initContainers"]) {
            let mut container = Container::start(pod, spec);
            if spec["restartPolicy"] != "Always" {
                container.run_to_completion().await;
                continue;
            }
            while !container.passes(&["startupProbe"]).await {
                sleep(POLL_INTERVAL).await;
            }
            containers.push(container);
        }
        containers.extend(
            items(&spec["containers"])
                .iter()
                .map(|spec| Container::start(pod, spec)),
        );
        let mut reported = false;
        loop {
            let mut is_ready = true;
            for container in containers.iter_mut() {
                // A failed liveness probe would restart the container. Here it only keeps the pod unready.
                is_ready &= container.passes(&["readinessProbe", "livenessProbe"]).await;
                self.processes
                    .lock()
                    .insert(container.name(), container.process());
            }
            if is_ready != reported && pod.report(is_ready).await {
                reported = is_ready;
            }
            sleep(if is_ready {
                POLL_INTERVAL * 8
            } else {
                POLL_INTERVAL
            })
            .await;
        }
    }
}

impl Pod {
    /// Writes the pod's status, and returns whether the API server took it.
    async fn report(&self, is_ready: bool) -> bool {
        let now = k8s_openapi::jiff::Timestamp::now()
            .strftime("%FT%TZ")
            .to_string();
        let ready = json!({"type": "Ready", "status": if is_ready { "True" } else { "False" }, "lastTransitionTime": now});
        let status = json!({"phase": "Running", "podIP": self.ip, "podIPs": [{"ip": self.ip}], "conditions": [ready]});
        let path = format!("{}/status", pod_path(&self.name));
        self.api
            .request("PATCH", &path, &json!({"status": status}))
            .await
            .is_ok()
    }

    /// Returns the value that a `fieldRef` of the downward API names.
    pub fn field(&self, reference: &Value) -> &str {
        let metadata = &self.object["metadata"];
        match text(&reference["fieldPath"]) {
            "status.podIP" => &self.ip,
            path => match path.split('\'').nth(1) {
                Some(annotation) => text(&metadata["annotations"][annotation]),
                None => text(&metadata[path.trim_start_matches("metadata.")]),
            },
        }
    }
}
