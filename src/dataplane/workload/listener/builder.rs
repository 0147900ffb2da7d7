//! The settings of a listener: the address and labels that it registers, and its readiness.

use std::{
    collections::BTreeMap,
    fmt,
    net::{IpAddr, SocketAddr},
};

use tokio::net::{TcpListener, ToSocketAddrs};

use super::Listener;
use crate::{
    dataplane::workload::Workload,
    model::{HostPort, Instance, Locality},
    runtime::{
        accept,
        error::{Result, ResultExt, error},
        watch::Watch,
    },
};

/// Settings for a [`Listener`]. Created by [`Workload::listener`].
///
/// ```
/// # #[tokio::main] async fn main() -> meshpact::Result<()> {
/// # let mesh = meshpact::Cluster::builder("east").start().await?;
/// let ready = meshpact::Readiness::new(false);
/// let api = mesh.workload("api").await?;
/// let listener = api.listener().tag("v2").readiness(&ready).bind("127.0.0.1:0").await?;
/// // Callers avoid the instance until the application has warmed up.
/// ready.set(true);
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use]
pub struct ListenerBuilder {
    workload: Workload,
    advertised: Option<String>,
    tags: Vec<String>,
    meta: BTreeMap<String, String>,
    locality: Option<Locality>,
    readiness: Option<Watch<bool>>,
}

impl Workload {
    /// Returns a builder for a listener of this service.
    pub fn listener(&self) -> ListenerBuilder {
        ListenerBuilder {
            workload: self.clone(),
            advertised: None,
            tags: Vec::new(),
            meta: BTreeMap::new(),
            locality: None,
            readiness: None,
        }
    }
}

impl ListenerBuilder {
    /// Sets the `host` or `host:port` that callers dial. The default is the address that the
    /// listener is bound to, so a listener on `0.0.0.0` or `[::]` needs this setting, unless the catalog is
    /// read-only.
    pub fn advertise(self, address: impl fmt::Display) -> Self {
        Self {
            advertised: Some(address.to_string()),
            ..self
        }
    }

    /// Adds a tag to the registered instance.
    pub fn tag(mut self, tag: &str) -> Self {
        self.tags.push(tag.into());
        self
    }

    /// Adds an item of metadata to the registered instance.
    pub fn meta(mut self, key: &str, value: &str) -> Self {
        self.meta.insert(key.into(), value.into());
        self
    }

    /// Sets the locality of the registered instance.
    pub fn locality(self, locality: Locality) -> Self {
        Self {
            locality: Some(locality),
            ..self
        }
    }

    /// Makes the instance healthy only while `readiness` is true and the
    /// [workload is ready](Workload::readiness). Pass a [`&Readiness`](crate::Readiness) or any watch.
    ///
    /// The instance is registered with its health already set, so an application that starts
    /// unready is never listed as healthy.
    pub fn readiness(self, readiness: impl Into<Watch<bool>>) -> Self {
        Self {
            readiness: Some(readiness.into()),
            ..self
        }
    }

    /// Listens on `address`, and registers the instance. If the catalog is read-only, nothing is
    /// registered.
    ///
    /// # Errors
    ///
    /// Fails with `Conflict` if the address is in use, with `Invalid` if it cannot be bound, and
    /// otherwise as [`listen_on`](Self::listen_on) does.
    pub async fn bind(self, address: impl ToSocketAddrs) -> Result<Listener> {
        let (socket, _) = accept::bind(address).await?;
        self.listen_on(socket).await
    }

    /// Like [`bind`](Self::bind), for a socket that you have bound yourself.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if callers could not dial the address, and otherwise as
    /// [`Workload::register`] does.
    pub async fn listen_on(self, socket: TcpListener) -> Result<Listener> {
        let address = self.advertised_address(accept::local_address(&socket)?)?;
        let workload = self.workload;
        let mut instance = Instance::new(workload.service().name.as_str(), address)?.native();
        instance.service.tags = self.tags;
        instance.service.meta = self.meta;
        instance.service.locality = self.locality;
        let readiness = self.readiness.map(|application| {
            application.combine(&workload.readiness(), |application, workload| {
                *application && *workload
            })
        });
        let registration = workload.register_with_readiness(instance, readiness);
        workload.listen_registered(socket, registration.await?)
    }

    /// Returns the address to register for a listener that is bound to `bound`.
    fn advertised_address(&self, bound: SocketAddr) -> Result<HostPort> {
        let address = match self.advertised.as_deref() {
            None => bound.to_string().parse(),
            Some(host) if host.parse::<IpAddr>().is_ok() => HostPort::new(host, bound.port()),
            Some(host) if !host.contains(':') || host.ends_with(']') => {
                format!("{host}:{}", bound.port()).parse()
            }
            Some(address) => address.parse(),
        };
        let address = address.at("advertise")?;
        let is_registered = self.workload.0.mesh.catalog_part().registry().is_some();
        if is_registered && address.ip().is_some_and(|ip| ip.is_unspecified()) {
            let error = error!(
                Invalid,
                "other services cannot dial {address}; listen on one address, or use `listen_as` or \
                 `listener().advertise(…)`"
            );
            return Err(error.resolved_by("advertise"));
        }
        Ok(address)
    }
}
