//! Decides how a pod must change to join the mesh. No I/O.
//!
//! Every pod gets a token of its service account and the servers' address, which is all that an application
//! that embeds the library needs. A pod with a sidecar also gets a firewall, which closes the application's
//! ports to the network. The kubelet's probes then go through the sidecar.

use std::collections::{BTreeMap, BTreeSet};

use meshpact::Result;
use serde_json::{Map, Value, json};

use super::{probes::Probe, sidecar::Upstream};
use crate::{error::invalid, labels};

/// The audience of a pod's token, which makes the token useless against Kubernetes itself.
pub(super) const AUDIENCE: &str = "meshpact";
pub(super) const ADMIN_PORT: u16 = 20001;
pub(super) const PROBE_PORT: u16 = 20002;

const UPSTREAMS: &str = "meshpact/upstreams";
const OPEN_PORTS: &str = "meshpact/open-ports";
const FIREWALL: &str = "meshpact/firewall";
/// The annotation through which a pod gets the servers' CA as a file, so that no namespace needs a copy.
const CA: &str = "meshpact/ca";
const ANNOTATIONS: [&str; 6] = [
    CA,
    FIREWALL,
    labels::MESH_PORT,
    OPEN_PORTS,
    labels::PORT,
    UPSTREAMS,
];

const VOLUME: &str = "meshpact";
const MOUNT_PATH: &str = "/var/run/secrets/meshpact";
const SIDECAR_USER: u32 = 65532;

pub(super) struct Injector {
    /// The fields that the injected containers have in common.
    pub(super) container: Map<String, Value>,
    pub(super) servers: String,
    /// The PEM roots that verify the servers.
    pub(super) ca: String,
    pub(super) auth_method: String,
}

/// The parts of a pod that injection changes.
struct Pod {
    annotations: Map<String, Value>,
    volumes: Vec<Value>,
    init_containers: Vec<Value>,
    containers: Vec<Value>,
}

impl Injector {
    /// Returns the JSON patch for `object`, a new pod in `namespace`. An error is the reason to refuse the pod.
    pub(super) fn patch(&self, namespace: &str, object: &Value) -> Result<Value> {
        let spec = &object["spec"];
        let objects = |field| {
            spec[field]
                .as_array()
                .into_iter()
                .flatten()
                .filter(|it| it.is_object())
                .cloned()
                .collect()
        };
        let mut pod = Pod {
            annotations: object["metadata"]["annotations"]
                .as_object()
                .cloned()
                .unwrap_or_default(),
            volumes: objects("volumes"),
            init_containers: objects("initContainers"),
            containers: objects("containers"),
        };
        if pod.volumes.iter().any(|volume| volume["name"] == VOLUME) {
            // The pod is a copy of one that has been injected, such as `kubectl debug` makes.
            return if pod.annotations.contains_key(CA) {
                Ok(json!([]))
            } else {
                Err(invalid(format_args!(
                    "the name of the volume {VOLUME} is reserved"
                )))
            };
        }
        let is_unknown =
            |key: &&String| key.starts_with("meshpact/") && !ANNOTATIONS.contains(&key.as_str());
        if let Some(key) = pod.annotations.keys().find(is_unknown) {
            return Err(invalid(format_args!(
                "the annotation {key} is unknown; expected one of {}",
                ANNOTATIONS[1..].join(", ")
            )));
        }
        let mesh_port = pod
            .annotation(labels::MESH_PORT)
            .map(|text| parse_port(labels::MESH_PORT, text));
        let mesh_port = mesh_port.transpose()?.unwrap_or(labels::DEFAULT_MESH_PORT);
        match object["metadata"]["labels"][labels::INJECT].as_str() {
            Some(labels::EMBEDDED) => self.prepare_embedded(&mut pod)?,
            Some(labels::SIDECAR) if spec["hostNetwork"] == true => {
                return Err(invalid(
                    "a pod with hostNetwork cannot have a sidecar, whose ports and firewall would be the node's",
                ));
            }
            Some(labels::SIDECAR) => {
                let account = spec["serviceAccountName"].as_str().unwrap_or("default");
                self.add_sidecar(&mut pod, &format!("{namespace}/{account}"), mesh_port)?;
            }
            _ => {
                return Err(invalid(format_args!(
                    "the label {} must be sidecar or embedded",
                    labels::INJECT
                )));
            }
        }
        pod.annotations.insert(CA.into(), json!(self.ca));
        pod.volumes.push(json!({"name": VOLUME, "projected": {"sources": [
            {"serviceAccountToken": {"path": "token", "audience": AUDIENCE, "expirationSeconds": 3600}},
            {"downwardAPI": {"items": [{"path": "ca.crt", "fieldRef": {"fieldPath": format!("metadata.annotations['{CA}']")}}]}},
        ]}}));
        Ok(json!([
            {"op": "add", "path": "/metadata/annotations", "value": pod.annotations},
            {"op": "add", "path": "/spec/volumes", "value": pod.volumes},
            {"op": "add", "path": "/spec/initContainers", "value": pod.init_containers},
            {"op": "add", "path": "/spec/containers", "value": pod.containers},
        ]))
    }

    fn prepare_embedded(&self, pod: &mut Pod) -> Result<()> {
        for key in [FIREWALL, OPEN_PORTS, labels::PORT, UPSTREAMS] {
            if pod.annotation(key).is_some() {
                return Err(invalid(format_args!(
                    "the annotation {key} is only for a pod with a sidecar"
                )));
            }
        }
        for container in pod.init_containers.iter_mut().chain(&mut pod.containers) {
            self.give_login(container);
        }
        Ok(())
    }

    /// Gives `container` what `Remote::from_env` needs.
    fn give_login(&self, container: &mut Value) {
        for (name, value) in [
            ("CONSUL_HTTP_ADDR", self.servers.clone()),
            ("CONSUL_CACERT", format!("{MOUNT_PATH}/ca.crt")),
            ("MESHPACT_AUTH_METHOD", self.auth_method.clone()),
            ("MESHPACT_JWT_FILE", format!("{MOUNT_PATH}/token")),
            // The controller lists the pod, with the kubelet's view of its health.
            ("MESHPACT_READ_ONLY_CATALOG", "true".into()),
        ] {
            let variables = container["env"].as_array();
            if !variables.is_some_and(|all| all.iter().any(|variable| variable["name"] == name)) {
                push(&mut container["env"], json!({"name": name, "value": value}));
            }
        }
        push(
            &mut container["volumeMounts"],
            json!({"name": VOLUME, "mountPath": MOUNT_PATH, "readOnly": true}),
        );
    }

    fn add_sidecar(&self, pod: &mut Pod, service: &str, mesh_port: u16) -> Result<()> {
        let app_port = pod.app_port()?;
        let mut arguments = vec![
            format!("--service={service}"),
            format!("--mesh-port={mesh_port}"),
        ];
        arguments.extend(app_port.map(|port| format!("--app-port={port}")));
        let mut used_ports = vec![mesh_port, ADMIN_PORT, PROBE_PORT];
        used_ports.extend(app_port);
        for text in pod.list(UPSTREAMS) {
            let upstream: Upstream = text
                .parse()
                .map_err(|error| invalid(format_args!("{UPSTREAMS}: {error}")))?;
            used_ports.push(upstream.port);
            arguments.push(format!("--upstream={text}"));
        }
        used_ports.sort_unstable();
        if let Some(pair) = used_ports.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(invalid(format_args!(
                "the application, its upstreams and the sidecar would share the port {}",
                pair[0]
            )));
        }

        let mut injected = Vec::new();
        match pod.annotation(FIREWALL) {
            Some("false") => {}
            None | Some("true") => {
                let mut open_ports = BTreeSet::from([mesh_port, ADMIN_PORT, PROBE_PORT]);
                for text in pod.list(OPEN_PORTS) {
                    open_ports.insert(parse_port(OPEN_PORTS, text)?);
                }
                if let Some(port) = app_port.filter(|port| open_ports.contains(port)) {
                    return Err(invalid(format_args!(
                        "{OPEN_PORTS}: the port {port} would be a way round the intentions"
                    )));
                }
                injected.push(self.firewall(&open_ports));
                arguments.push(format!("--probes={}", json!(pod.redirect_probes()?)));
            }
            Some(_) => {
                return Err(invalid(format_args!(
                    "{FIREWALL}: must be \"true\" or \"false\""
                )));
            }
        }
        injected.push(self.sidecar(arguments));
        // The pod's own init containers can then call other services too.
        pod.init_containers.splice(..0, injected);
        Ok(())
    }

    fn firewall(&self, open_ports: &BTreeSet<u16>) -> Value {
        let ports = Vec::from_iter(open_ports.iter().map(u16::to_string)).join(", ");
        // The table is emptied first, because an init container runs again if the pod's sandbox is kept.
        let script = format!(
            "add table inet meshpact; flush table inet meshpact; \
             add chain inet meshpact input {{ type filter hook input priority 0; policy drop; }}; \
             add rule inet meshpact input iif lo accept; \
             add rule inet meshpact input ct state established,related accept; \
             add rule inet meshpact input meta l4proto {{ icmp, ipv6-icmp }} accept; \
             add rule inet meshpact input tcp dport {{ {ports} }} accept; \
             add rule inet meshpact input meta l4proto tcp reject with tcp reset"
        );
        let mut container = self.container("meshpact-firewall", 0);
        container["command"] = json!(["nft", script]);
        container["securityContext"]["capabilities"]["add"] = json!(["NET_ADMIN"]);
        container
    }

    fn sidecar(&self, arguments: Vec<String>) -> Value {
        let ready = json!({"path": "/ready", "port": ADMIN_PORT});
        let mut container = self.container("meshpact-sidecar", SIDECAR_USER);
        container["restartPolicy"] = json!("Always");
        container["command"] = json!(["meshpact-kubernetes", "sidecar"]);
        // Kubernetes expands `$(NAME)` in an argument, and a probe's path or headers may hold such text.
        container["args"] = arguments
            .iter()
            .map(|argument| argument.replace('$', "$$"))
            .collect();
        container["startupProbe"] =
            json!({"httpGet": ready, "periodSeconds": 1, "failureThreshold": 300});
        container["readinessProbe"] = json!({"httpGet": ready, "periodSeconds": 2});
        push(
            &mut container["env"],
            json!({"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}),
        );
        self.give_login(&mut container);
        container
    }

    fn container(&self, name: &str, user: u32) -> Value {
        let mut container = Value::Object(self.container.clone());
        container["name"] = json!(name);
        container["securityContext"] = json!({
            "runAsUser": user,
            "runAsGroup": user,
            "runAsNonRoot": user != 0,
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        });
        container
    }
}

impl Pod {
    fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.get(key)?.as_str().map(str::trim)
    }

    /// Returns the items of an annotation, which commas or white space separate.
    fn list(&self, key: &str) -> impl Iterator<Item = &str> + use<'_> {
        let items = self
            .annotation(key)
            .unwrap_or_default()
            .split([',', ' ', '\n', '\t', '\r']);
        items.filter(|item| !item.is_empty())
    }

    /// Returns the port that the annotation names, or else the first TCP port of the pod's containers.
    fn app_port(&self) -> Result<Option<u16>> {
        if let Some(text) = self.annotation(labels::PORT) {
            let named = self
                .containers
                .iter()
                .find_map(|container| resolve_port(container, &json!(text)));
            return named
                .map_or_else(|| parse_port(labels::PORT, text), Ok)
                .map(Some);
        }
        let mut ports = self.containers.iter().flat_map(ports_of);
        let first = ports.find(|port| port["protocol"].as_str().is_none_or(|it| it == "TCP"));
        Ok(first.and_then(|port| number(&port["containerPort"])))
    }

    /// Points each network probe at the sidecar, and returns the probes by the path that stands for each.
    fn redirect_probes(&mut self) -> Result<BTreeMap<String, Probe>> {
        let mut probes = BTreeMap::new();
        for container in self.init_containers.iter_mut().chain(&mut self.containers) {
            let name = container["name"].as_str().unwrap_or_default().to_owned();
            for hook in ["postStart", "preStop"] {
                if container["lifecycle"][hook].get("httpGet").is_some() {
                    // Unlike a probe, a hook has effects, which anyone could cause through the sidecar.
                    return Err(invalid(format_args!(
                        "the kubelet cannot reach the {hook} hook of {name} behind the firewall; use exec or sleep"
                    )));
                }
            }
            for kind in ["startupProbe", "readinessProbe", "livenessProbe"] {
                let probe =
                    Probe::from_spec(&container[kind], |port| resolve_port(container, port));
                let probe = probe
                    .map_err(|error| invalid(format_args!("the {kind} of {name}: {error}")))?;
                if let Some((probe, fields)) =
                    probe.zip(container.get_mut(kind).and_then(Value::as_object_mut))
                {
                    let path = format!("/{name}/{kind}");
                    fields.retain(|field, _| field != "tcpSocket" && field != "grpc");
                    fields.insert("httpGet".into(), json!({"path": path, "port": PROBE_PORT}));
                    probes.insert(path, probe);
                }
            }
        }
        Ok(probes)
    }
}

fn ports_of(container: &Value) -> impl Iterator<Item = &Value> {
    container["ports"].as_array().into_iter().flatten()
}

/// Returns the number of `port`, which is a number or the name of one of the container's ports.
fn resolve_port(container: &Value, port: &Value) -> Option<u16> {
    number(port)
        .or_else(|| number(&ports_of(container).find(|it| it["name"] == *port)?["containerPort"]))
}

fn number(port: &Value) -> Option<u16> {
    port.as_u64()?.try_into().ok()
}

fn parse_port(annotation: &str, text: &str) -> Result<u16> {
    let port = text.parse().ok().filter(|port| *port != 0);
    port.ok_or_else(|| {
        invalid(format_args!(
            "{annotation}: {text:?} is not a port of this pod"
        ))
    })
}

/// Appends `item` to `list`, which may be missing.
fn push(list: &mut Value, item: Value) {
    match list.as_array_mut() {
        Some(items) => items.push(item),
        None => *list = json!([item]),
    }
}
