//! Where to dial, what name to send, and who must answer.

use std::{net::SocketAddr, sync::Arc};

use crate::{
    base::error::{Quoted, Result, ResultExt, ensure, error},
    catalog::Instances,
    identity::{PeerBundle, tls::Expected},
    model::{
        Datacenter, HostPort, Instance, PeerMeta, Protocol, ServiceKey, SpiffeId, TrustDomain,
        address::Reach,
        name::check_labels,
        sni::{self, ExportedSni},
    },
    net,
};

/// One healthy place at which a service can be reached: an instance, or a gateway of its cluster.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint {
    address: HostPort,
    weight: u16,
    pub(crate) reach: Reach,
    server_name: Option<Arc<str>>,
    pub(crate) expected: Arc<Expected>,
    protocol: Protocol,
}

impl Endpoint {
    /// Its address as registered. To dial a host name, use [`socket_addrs`](Self::socket_addrs).
    pub fn address(&self) -> &HostPort {
        &self.address
    }

    /// Resolves the address, and leaves out what a peer may not send us to: link-local addresses, and
    /// loopback unless the peering itself runs over loopback.
    pub async fn socket_addrs(&self) -> Result<Vec<SocketAddr>> {
        net::resolve(&self.address, self.reach).await.context(format_args!("cannot reach {}", self.address))
    }

    /// The TLS server name to send, by which a gateway routes.
    pub fn server_name(&self) -> Option<&str> {
        self.server_name.as_deref()
    }

    /// Its share of the traffic.
    pub fn weight(&self) -> u16 {
        self.weight
    }

    /// What the service speaks.
    pub fn protocol(&self) -> Protocol {
        self.protocol
    }
}

/// The endpoints of a local service, or why there are none.
pub(crate) fn local_endpoints(
    service: &ServiceKey,
    instances: &Instances,
    protocol: Protocol,
    (trust_domain, datacenter): (&TrustDomain, &Datacenter),
) -> Result<Vec<Endpoint>> {
    ensure!(!instances.is_empty(), NotFound, "{service} has no instance in the mesh");
    let expected = Arc::new(Expected {
        ids: vec![SpiffeId::for_service(trust_domain, datacenter, service)],
        peer: None,
    });
    let server_name =
        Some(sni::internal(service, datacenter, trust_domain)).filter(|name| check_labels(name).is_ok());
    let server_name = server_name.map(Arc::from);
    usable(service, instances, |instance| {
        let (server_name, expected) = (server_name.clone(), expected.clone());
        Ok(Endpoint {
            address: instance.address()?,
            weight: instance.weight(),
            reach: Reach::Local,
            server_name,
            expected,
            protocol,
        })
    })
}

/// The gateways through which an imported service is reached, or why there are none.
pub(crate) fn imported_endpoints(
    service: &ServiceKey,
    instances: &Instances,
    peer: Option<&PeerBundle>,
) -> Result<Vec<Endpoint>> {
    let peer = peer.ok_or_else(|| {
        error!(NotFound, "{service} is unknown: there is no such peering, or it has not connected")
    })?;
    ensure!(
        !instances.is_empty(),
        NotFound,
        "{service} is unknown: the peer does not export it, or has no instance or gateway for it"
    );
    let reach = Reach::of_peer(peer.over_loopback);
    usable(service, instances, |instance| {
        let address = instance.wan_address()?;
        reach.check_literal(&address)?;
        let meta = instance
            .service
            .connect
            .peer_meta
            .as_deref()
            .ok_or_else(|| error!(Invalid, "an entry has no PeerMeta"))?;
        let (server_name, expected) = within_peering(meta, peer)?;
        Ok(Endpoint {
            address,
            weight: instance.weight(),
            reach,
            server_name: Some(server_name),
            expected,
            protocol: meta.protocol,
        })
    })
}

/// Keeps only the names and identities that are the peer's to give.
fn within_peering(meta: &PeerMeta, peer: &PeerBundle) -> Result<(Arc<str>, Arc<Expected>)> {
    let (domain, partition) = (peer.bundle.trust_domain(), &peer.exported_partition);
    let name = meta.sni.first().map_or("", String::as_str);
    let own_name = ExportedSni::parse(name, domain).is_some_and(|sni| sni.service.partition == *partition);
    ensure!(own_name, Untrusted, "the server name {} is outside the peer's domain {domain}", Quoted(name));
    let ids = meta.spiffe_ids.iter().filter_map(|id| id.parse::<SpiffeId>().ok());
    let ids: Vec<_> = ids.filter(|id| id.trust_domain() == domain && id.partition() == partition).collect();
    ensure!(!ids.is_empty(), Untrusted, "none of its SPIFFE IDs is in the peer's domain {domain}");
    Ok((name.into(), Arc::new(Expected { ids, peer: Some(peer.peer.clone()) })))
}

fn usable(
    service: &ServiceKey,
    instances: &Instances,
    endpoint: impl Fn(&Instance) -> Result<Endpoint>,
) -> Result<Vec<Endpoint>> {
    let mut why_not = error!(Unavailable, "none of its {} is healthy", instances.len());
    let healthy = instances.iter().filter(|instance| instance.weight() > 0);
    let endpoints: Vec<_> =
        healthy.filter_map(|instance| endpoint(instance).map_err(|error| why_not = error).ok()).collect();
    if endpoints.is_empty() {
        Err(why_not.context(format_args!("{service} has no usable endpoint")))
    } else {
        Ok(endpoints)
    }
}
