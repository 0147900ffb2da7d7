//! What the catalog needs to know of each Service, EndpointSlice and pod.

use std::net::IpAddr;

use kube::{ResourceExt, api::DynamicObject};
use serde::Deserialize;

use crate::labels;

#[derive(PartialEq)]
pub(super) struct Service {
    /// The name or the number of the port at which endpoints outside the mesh are listed.
    pub(super) port: Option<String>,
    /// Whether the Service's primary address family is IPv6.
    pub(super) prefers_ipv6: bool,
}

#[derive(PartialEq)]
pub(super) struct Slice {
    /// The name of the Service that the slice belongs to.
    pub(super) service: String,
    pub(super) ports: Vec<Port>,
    pub(super) endpoints: Vec<Endpoint>,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default)]
pub(super) struct Port {
    pub(super) name: String,
    pub(super) port: u16,
}

#[derive(PartialEq)]
pub(super) struct Endpoint {
    /// The name of the pod, or else the address. The endpoints of one pod in two address families share it.
    pub(super) name: String,
    pub(super) address: IpAddr,
    pub(super) is_ready: bool,
    pub(super) zone: Option<String>,
}

/// A pod that is in the mesh.
#[derive(PartialEq)]
pub(super) struct Pod {
    /// The name of the pod's service account, which is the only service that the pod can prove to be.
    pub(super) service: String,
    pub(super) mesh_port: u16,
    /// The primary address, which is the only one that a sidecar listens on.
    pub(super) address: Option<IpAddr>,
}

impl Service {
    pub(super) fn extract(object: DynamicObject, _: Option<&Self>) -> Option<Self> {
        let annotations = object.annotations();
        let is_synced = annotations
            .get(labels::SYNC)
            .is_none_or(|it| !it.trim().eq_ignore_ascii_case("false"));
        let ports = object.data["spec"]["ports"].as_array();
        // A slice has the target ports, which it links to the Service's own ports by name.
        let name_of = |number: &str| {
            let number: u16 = number.parse().ok()?;
            let port = ports?.iter().find(|it| it["port"] == number)?;
            Some(port["name"].as_str().unwrap_or_default())
        };
        is_synced.then(|| Self {
            port: annotations
                .get(labels::PORT)
                .map(|it| name_of(it.trim()).unwrap_or(it.trim()).into()),
            prefers_ipv6: object.data["spec"]["ipFamilies"][0] == "IPv6",
        })
    }
}

impl Slice {
    /// Leaves out the endpoints that are terminating, and those that are host names.
    pub(super) fn extract(object: DynamicObject, _: Option<&Self>) -> Option<Self> {
        let endpoint = |endpoint: &serde_json::Value| {
            let conditions = &endpoint["conditions"];
            if conditions["terminating"] == true {
                return None;
            }
            let address: IpAddr = endpoint["addresses"][0].as_str()?.parse().ok()?;
            let target = &endpoint["targetRef"];
            let pod = target["name"].as_str().filter(|_| target["kind"] == "Pod");
            Some(Endpoint {
                name: pod.map_or_else(|| address.to_string(), String::from),
                address,
                // Kubernetes counts a missing condition as true. With `publishNotReadyAddresses`, only
                // `serving` tells the truth.
                is_ready: conditions["ready"] != false && conditions["serving"] != false,
                zone: endpoint["zone"].as_str().map(String::from),
            })
        };
        let endpoints = object.data["endpoints"].as_array().into_iter().flatten();
        Some(Self {
            service: object.labels().get("kubernetes.io/service-name")?.clone(),
            ports: Vec::deserialize(&object.data["ports"]).unwrap_or_default(),
            endpoints: endpoints.filter_map(endpoint).collect(),
        })
    }

    /// Returns the port that `wanted` names, or else the first. Returns 0 if there is no such port.
    pub(super) fn port(&self, wanted: Option<&str>) -> u16 {
        let is_wanted = |it: &&Port| {
            wanted.is_none_or(|wanted| wanted == it.name || wanted.parse() == Ok(it.port))
        };
        self.ports.iter().find(is_wanted).map_or(0, |it| it.port)
    }
}

impl Pod {
    pub(super) fn extract(object: DynamicObject, _: Option<&Self>) -> Option<Self> {
        let mesh_port = match object.annotations().get(labels::MESH_PORT) {
            Some(text) => text.parse().ok()?,
            None => labels::DEFAULT_MESH_PORT,
        };
        Some(Self {
            service: object.data["spec"]["serviceAccountName"].as_str()?.into(),
            mesh_port,
            address: object.data["status"]["podIP"]
                .as_str()
                .and_then(|it| it.parse().ok()),
        })
    }
}
