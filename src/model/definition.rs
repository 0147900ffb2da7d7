//! Service definitions: the format in which a file or an HTTP request registers a service with an
//! agent. A definition expands into one catalog instance, or two if it includes a sidecar.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    address::HostPort,
    check::{CheckDefinition, Origin, refuse_token_in_request},
    document::{Document, UnknownKeys},
    health::Check,
    instance::{Instance, Node},
    is_default,
    locality::Locality,
    name::{Namespace, Partition, SIDECAR_SUFFIX, ServiceName},
    proxy::{Connect, Proxy},
    service::{Service, ServiceAddress, ServiceKind, ServicePort, Weights},
};
use crate::runtime::{
    error::{Result, ResultExt, ensure, error, try_map_items},
    secret::Secret,
};

/// A validated service registration for an agent, including the service's health checks and
/// optional sidecar.
///
/// A definition serializes as the body of Consul's `PUT /v1/agent/service/register`. Use
/// [`Files`](crate::Files) to load definitions from HCL or JSON.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ServiceDefinition(Definition);

/// The fields of a service definition, before validation. A nested `SidecarService` has the same
/// fields.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct Definition {
    #[serde(skip_serializing_if = "is_default")]
    kind: ServiceKind,
    #[serde(rename = "ID", skip_serializing_if = "is_default")]
    id: String,
    #[serde(skip_serializing_if = "is_default")]
    name: Option<ServiceName>,
    #[serde(skip_serializing_if = "is_default")]
    tags: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    address: String,
    #[serde(skip_serializing_if = "is_default")]
    port: u16,
    #[serde(skip_serializing_if = "is_default")]
    ports: Vec<ServicePort>,
    #[serde(skip_serializing_if = "is_default")]
    socket_path: String,
    #[serde(skip_serializing_if = "is_default")]
    tagged_addresses: BTreeMap<String, ServiceAddress>,
    #[serde(skip_serializing_if = "is_default")]
    meta: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "is_default")]
    locality: Option<Locality>,
    #[serde(skip_serializing_if = "is_default")]
    weights: Weights,
    #[serde(skip_serializing_if = "is_default")]
    enable_tag_override: bool,
    #[serde(skip_serializing_if = "is_default")]
    check: CheckDefinition,
    #[serde(skip_serializing_if = "is_default")]
    checks: Vec<CheckDefinition>,
    #[serde(skip_serializing_if = "is_default")]
    proxy: Proxy,
    #[serde(skip_serializing_if = "is_default")]
    connect: ConnectDefinition,
    #[serde(skip_serializing_if = "is_default")]
    namespace: Namespace,
    #[serde(skip_serializing_if = "is_default")]
    partition: Partition,
    /// The ACL token with which a service from a file is registered.
    #[serde(skip_serializing)]
    token: Option<Secret>,
}

/// The `Connect` block of a service definition.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct ConnectDefinition {
    #[serde(skip_serializing_if = "is_default")]
    native: bool,
    #[serde(skip_serializing_if = "is_default")]
    sidecar_service: Option<Box<Definition>>,
}

impl ServiceDefinition {
    /// Returns the service's ID on the agent's node. The ID defaults to the service's name.
    pub fn id(&self) -> &str {
        match (self.0.id.as_str(), &self.0.name) {
            ("", Some(name)) => name.as_str(),
            (id, _) => id,
        }
    }

    /// Returns the service's namespace.
    pub fn namespace(&self) -> &Namespace {
        &self.0.namespace
    }

    /// Moves the service to `partition`, unless the definition names a non-default partition.
    pub(crate) fn with_default_partition(mut self, partition: &Partition) -> Self {
        if self.0.partition.is_default() {
            self.0.partition = partition.clone();
        }
        self
    }

    pub(crate) fn partition(&self) -> &Partition {
        &self.0.partition
    }

    /// Returns the ACL token that the definition's file gives for the service and its sidecar.
    pub(crate) fn token(&self) -> Option<&Secret> {
        let sidecar_token = || self.0.connect.sidecar_service.as_ref()?.token.as_ref();
        self.0.token.as_ref().or_else(sidecar_token)
    }

    /// Reads the body of a registration request.
    pub(crate) fn from_document(document: &Document) -> Result<Self> {
        Self::read(document, Origin::Request)
    }

    pub(crate) fn read(document: &Document, origin: Origin) -> Result<Self> {
        let mut definition: Definition = document.read(UnknownKeys::Refuse)?;
        definition.admit(origin)?;
        let definition = Self(definition).validated()?;
        if definition.0.kind == ServiceKind::ConnectProxy {
            refuse_ignored_settings(&definition.0.proxy).at("Proxy")?;
        }
        if let Some(sidecar) = &definition.0.connect.sidecar_service {
            refuse_ignored_settings(&sidecar.proxy).at("Connect.SidecarService.Proxy")?;
        }
        Ok(definition)
    }

    /// Builds the definition that registers `instance` with an agent. The instance's own checks are
    /// ignored, and `checks` tells the agent which checks to run.
    pub(crate) fn from_instance(instance: &Instance, checks: Vec<CheckDefinition>) -> Result<Self> {
        let service = instance.service.clone();
        let address = if service.address.is_empty() {
            instance.node.address.clone()
        } else {
            service.address
        };
        // The agent puts the instance on its own node, so the service takes over the locality of
        // the instance's node, as it does the address.
        let locality = service.locality.or_else(|| instance.node.locality.clone());
        Self(Definition {
            kind: service.kind,
            id: service.id,
            name: Some(service.name),
            tags: service.tags,
            address,
            port: service.port,
            socket_path: service.socket_path,
            tagged_addresses: service.tagged_addresses,
            meta: service.meta,
            locality,
            weights: service.weights,
            enable_tag_override: service.enable_tag_override,
            checks,
            proxy: service.proxy.map(|proxy| *proxy).unwrap_or_default(),
            connect: ConnectDefinition {
                native: service.connect.native,
                sidecar_service: None,
            },
            namespace: service.namespace,
            partition: service.partition,
            ..Definition::default()
        })
        .validated()
    }

    /// Adds a check that a file defines outside the `service` block, and validates the result.
    pub(crate) fn add_check(&mut self, mut check: CheckDefinition) -> Result<()> {
        check.service_id.clear();
        self.0.checks.push(check);
        self.clone().validated().map(drop)
    }

    /// Returns whether the definition has a sidecar without a port, in which case the agent must
    /// allocate the port.
    pub(crate) fn needs_sidecar_port(&self) -> bool {
        self.0
            .connect
            .sidecar_service
            .as_ref()
            .is_some_and(|sidecar| sidecar.port == 0)
    }

    /// Expands the definition into the service's instance on `node` and its sidecar's instance, if
    /// there is a sidecar. `free_port` allocates the sidecar's port, and is called only if the
    /// definition gives none.
    pub(crate) fn instances(
        &self,
        node: &Node,
        free_port: impl FnOnce() -> Result<u16>,
    ) -> Result<(Instance, Option<Instance>)> {
        let parent = self.0.instance(node)?;
        if self.0.connect.sidecar_service.is_some() {
            parent.service.name.check_mesh_name().at("Name")?;
        }
        let sidecar = self.0.connect.sidecar_service.as_deref().map(|sidecar| {
            let mut instance = sidecar
                .with_sidecar_defaults(&parent, free_port)?
                .instance(node)?;
            let reuses_check_id = instance
                .checks
                .iter()
                .any(|check| parent.checks.iter().any(|other| other.id == check.id));
            ensure!(
                !reuses_check_id,
                Invalid.at("Checks"),
                "a sidecar's check has the same ID as one of the service's checks"
            );
            instance.service.registered_as_sidecar = true;
            Ok(instance)
        });
        let sidecar = sidecar.transpose().at("Connect.SidecarService")?;
        Ok((parent, sidecar))
    }

    /// Validates the definition by expanding it with a placeholder node and sidecar port.
    fn validated(self) -> Result<Self> {
        self.instances(&Node::new("node", "127.0.0.1"), || Ok(1))?;
        Ok(self)
    }
}

/// Refuses the first setting that a sidecar would not honour, except for those that only tune Envoy.
fn refuse_ignored_settings(proxy: &Proxy) -> Result<()> {
    let mut settings = proxy.ignored_settings().into_iter();
    match settings.find(|setting| !setting.only_tunes_envoy) {
        Some(setting) => Err(setting.error),
        None => Ok(()),
    }
}

impl Definition {
    /// Refuses the tokens and the scripts that a definition from `origin` may not hold.
    fn admit(&mut self, origin: Origin) -> Result<()> {
        refuse_token_in_request(self.token.as_ref(), origin)?;
        self.check.admit(origin).at("Check")?;
        try_map_items("Checks", &mut self.checks, |check| check.admit(origin))?;
        let Some(sidecar) = &mut self.connect.sidecar_service else {
            return Ok(());
        };
        ensure!(
            self.token.is_none() || sidecar.token.is_none() || self.token == sidecar.token,
            Unsupported.at("Connect.SidecarService.Token"),
            "a service and its sidecar are registered with one token; give only the service's"
        );
        sidecar.admit(origin).at("Connect.SidecarService")
    }

    /// Validates the fields and builds the instance on `node`, ignoring any nested sidecar.
    fn instance(&self, node: &Node) -> Result<Instance> {
        let definition = self.clone();
        let name = definition
            .name
            .ok_or_else(|| error!(Invalid, "is required").at("Name"))?;
        let mut service = Service {
            kind: definition.kind,
            id: if definition.id.is_empty() {
                name.to_string()
            } else {
                definition.id
            },
            tags: definition.tags,
            address: definition.address,
            port: definition.port,
            ports: definition.ports,
            socket_path: definition.socket_path,
            tagged_addresses: definition.tagged_addresses,
            meta: definition.meta,
            locality: definition.locality,
            weights: definition.weights,
            enable_tag_override: definition.enable_tag_override,
            proxy: (!is_default(&definition.proxy)).then(|| Box::new(definition.proxy)),
            connect: Connect {
                native: definition.connect.native,
                peer_meta: None,
            },
            namespace: definition.namespace,
            partition: definition.partition,
            ..Service::new(name)
        };
        service.validate()?;
        service.validate_local()?;
        service.normalize();
        let has_required_port = service.kind == ServiceKind::Typical || service.port != 0;
        ensure!(
            has_required_port,
            Invalid.at("Port"),
            "is required for a proxy or gateway"
        );
        let instance = Instance {
            checks: self.initial_checks(&service)?,
            ..Instance::on_node(node.clone(), service)
        };
        instance.validate()?;
        Ok(instance)
    }

    /// Returns the service's checks in their initial state. The default ID is `service:<ID>` for a
    /// single check, and `service:<ID>:<n>`, counting from 1, if there are several.
    fn initial_checks(&self, service: &Service) -> Result<Vec<Check>> {
        let service_id = &service.id;
        let single_check = Some(&self.check).filter(|check| !is_default(*check));
        let is_numbered = usize::from(single_check.is_some()) + self.checks.len() > 1;
        let mut number = 0;
        let mut to_check = |check: &CheckDefinition| {
            number += 1;
            let id = if is_numbered {
                format!("service:{service_id}:{number}")
            } else {
                format!("service:{service_id}")
            };
            let mut initial = check.to_check(&id, service_id)?;
            if check.name.is_empty() {
                initial.name = format!("Service '{}' check", service.name);
            }
            Ok(initial)
        };
        let first = single_check.map(&mut to_check).transpose().at("Check")?;
        Ok(first
            .into_iter()
            .chain(try_map_items("Checks", &self.checks, to_check)?)
            .collect())
    }

    /// Treats `self` as the `SidecarService` of `parent`, and returns a copy with the unset fields
    /// filled in from `parent`. A sidecar without checks gets a TCP check on its own listener and
    /// an alias check of `parent`.
    fn with_sidecar_defaults(
        &self,
        parent: &Instance,
        free_port: impl FnOnce() -> Result<u16>,
    ) -> Result<Self> {
        fn fill_if_unset<T: Default + PartialEq>(value: &mut T, fallback: impl FnOnce() -> T) {
            if is_default(value) {
                *value = fallback();
            }
        }
        let service = &parent.service;
        let mut sidecar = self.clone();
        ensure!(
            service.kind == ServiceKind::Typical,
            Invalid,
            "a proxy or gateway cannot have a sidecar"
        );
        ensure!(
            sidecar.id.is_empty(),
            Invalid.at("ID"),
            "cannot be chosen: it is the service's ID followed by {SIDECAR_SUFFIX}"
        );
        ensure!(
            sidecar.connect.sidecar_service.is_none(),
            Invalid.at("Connect.SidecarService"),
            "a sidecar cannot have a sidecar"
        );
        sidecar.id = format!("{}{SIDECAR_SUFFIX}", service.id);
        sidecar.namespace = service.namespace.clone();
        sidecar.partition = service.partition.clone();
        fill_if_unset(&mut sidecar.kind, || ServiceKind::ConnectProxy);
        fill_if_unset(&mut sidecar.name, || Some(service.name.sidecar()));
        fill_if_unset(&mut sidecar.address, || service.address.clone());
        fill_if_unset(&mut sidecar.tags, || service.tags.clone());
        fill_if_unset(&mut sidecar.meta, || service.meta.clone());
        fill_if_unset(&mut sidecar.locality, || service.locality.clone());
        fill_if_unset(&mut sidecar.proxy.destination_service_name, || {
            Some(service.name.clone())
        });
        fill_if_unset(&mut sidecar.proxy.destination_service_id, || {
            service.id.clone()
        });
        fill_if_unset(&mut sidecar.proxy.local_service_address, || {
            "127.0.0.1".into()
        });
        fill_if_unset(&mut sidecar.proxy.local_service_port, || service.port);
        if sidecar.port == 0 {
            sidecar.port = free_port()?;
        }
        if is_default(&sidecar.check) && sidecar.checks.is_empty() {
            let host = if sidecar.address.is_empty() {
                &parent.node.address
            } else {
                &sidecar.address
            };
            let listen_address = HostPort::new(host, sidecar.port).at("Address")?;
            sidecar.checks = vec![
                CheckDefinition::tcp(
                    super::check::SIDECAR_LISTENING_CHECK,
                    listen_address,
                    Duration::from_secs(10),
                ),
                CheckDefinition::alias(
                    &format!("Connect Sidecar Aliasing {}", service.id),
                    &service.id,
                ),
            ];
        }
        Ok(sidecar)
    }
}
