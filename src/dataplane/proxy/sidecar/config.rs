//! Parses a proxy's service registration into the configuration of a sidecar.

use std::collections::HashMap;

use crate::{
    model::{
        HostPort, Locality, Protocol, Service, ServiceKey, config::proxy_settings::InboundSettings,
        target::Target,
    },
    runtime::error::{Quoted, Result, ResultExt, ensure, error},
};

/// The parts of a proxy registration that a sidecar acts on.
#[derive(Clone, PartialEq)]
pub(super) struct SidecarConfig {
    pub(super) service: ServiceKey,
    /// The address of the application, or `None` for a service that only makes calls.
    pub(super) local_service: Option<HostPort>,
    /// The application's protocol, if the registration sets it. It overrides the config entries.
    pub(super) protocol: Option<Protocol>,
    /// The timeouts and limits that the registration sets. They override the config entries.
    pub(super) inbound: InboundSettings,
    pub(super) locality: Option<Locality>,
    /// The addresses to listen on, each with its purpose.
    pub(super) ports: HashMap<HostPort, Port>,
}

/// What a port of the sidecar is for.
#[derive(Clone, PartialEq)]
pub(super) enum Port {
    /// The mesh port, which accepts mTLS connections from other services.
    Inbound,
    /// A local port through which the application calls one upstream.
    Upstream(Target),
}

impl SidecarConfig {
    pub(super) fn from_registration(registration: &Option<Service>) -> Result<Self> {
        let service = registration
            .as_ref()
            .ok_or_else(|| error!(NotFound, "the sidecar is not registered"))?;
        let not_a_proxy = || error!(Invalid, "{} is not a connect-proxy", Quoted(&service.id));
        let proxy = service.proxy.as_deref().ok_or_else(not_a_proxy)?;
        proxy.validate().at("Proxy")?;
        let mut ports = HashMap::from([(
            proxy
                .bind_address(&service.address, service.port)
                .at("Proxy")?,
            Port::Inbound,
        )]);
        for upstream in &proxy.upstreams {
            let address = upstream.bind_address()?;
            let mut target = upstream.target(&service.namespace);
            target.options.proxy_mode = proxy.mesh_gateway.mode;
            let conflicting_port = ports.insert(address.clone(), Port::Upstream(target));
            ensure!(
                conflicting_port.is_none(),
                Invalid.at("Proxy.Upstreams"),
                "{address} is the sidecar's own address"
            );
        }
        let name = proxy
            .destination_service_name
            .clone()
            .ok_or_else(not_a_proxy)?;
        let local_service = proxy.local_service()?;
        let protocol = proxy.protocol()?;
        for setting in proxy.ignored_settings() {
            let setting = setting.error.at("Proxy");
            tracing::warn!(%setting, "a setting in the sidecar's registration has no effect");
        }
        Ok(Self {
            service: service.key().with_name(name),
            local_service,
            protocol,
            inbound: InboundSettings::read(&proxy.config),
            locality: service.locality.clone(),
            ports,
        })
    }
}
