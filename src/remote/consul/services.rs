//! Reads service registrations that may use features which meshpact lacks.

use serde::de::DeserializeOwned;

use crate::{
    model::{
        Datacenter, Instance, Service, Upstream,
        config::{defaults::parse_protocol_setting, is_set},
        document::{Document, UnknownKeys, Value},
    },
    runtime::{
        error::{Result, ResultExt},
        log,
    },
};

/// The settings that a Consul agent copies from config entries into every sidecar's registration, and
/// that meshpact's sidecar lacks. None of them restricts access, except for the extensions, which
/// [`entries`](super::entries) looks at.
const CENTRAL_SETTINGS: [&str; 5] = [
    "Mode",
    "TransparentProxy",
    "MutualTLSMode",
    "Expose",
    "EnvoyExtensions",
];

/// Reads an item of a health listing, or logs it and returns `None`.
pub(in crate::remote) fn read_instance(item: &Document) -> Option<Instance> {
    let mut instance: Instance = read_or_skip(item, "Service.Proxy.Upstreams")?;
    instance.service.normalize();
    Some(instance)
}

/// Reads an item of an agent's list of services, or logs it and returns `None`.
pub(in crate::remote) fn read_service(item: &Document) -> Option<Service> {
    let mut service: Service = read_or_skip(item, "Proxy.Upstreams")?;
    service.normalize();
    Some(service)
}

/// Reads `item`, if need be without the proxy's upstreams, which do not matter to the proxy's callers.
/// A transparent proxy has one that is named `*`.
fn read_or_skip<T: DeserializeOwned>(item: &Document, upstreams_path: &str) -> Option<T> {
    let without_upstreams = |_| {
        let mut item = item.clone();
        item.remove(upstreams_path);
        item.read(UnknownKeys::Ignore)
    };
    item.read(UnknownKeys::Ignore)
        .or_else(without_upstreams)
        .inspect_err(
            |error| log::limited!(warn, %error, "skipping an instance that cannot be read"),
        )
        .ok()
}

/// Reads the registration that a sidecar in this process is to run with. A setting or an upstream that
/// the sidecar cannot honour is left out with a warning.
pub(in crate::remote) fn read_sidecar(
    mut document: Document,
    datacenter: &Datacenter,
) -> Result<Service> {
    for setting in CENTRAL_SETTINGS {
        let path = format!("Proxy.{setting}");
        let value = document.find_mut(&path);
        let value = value.and_then(|it| it.read(UnknownKeys::Ignore).ok());
        if value.is_some_and(|it| is_set(&it) && it != "direct" && it != "strict") {
            log::limited!(
                warn,
                "{path} of the sidecar's registration has no effect here"
            );
        }
        document.remove(&path);
    }
    treat_unknown_protocol_as_tcp(&mut document, "Proxy.Config.protocol");
    if let Some(Value::List(upstreams)) =
        document.find_mut("Proxy.Upstreams").map(|it| &mut it.value)
    {
        upstreams.retain_mut(|upstream| is_usable(upstream, datacenter));
    }
    document
        .read(UnknownKeys::Ignore)
        .context("the server's response")
}

/// Adapts `upstream`, and returns whether a sidecar can listen for it.
fn is_usable(upstream: &mut Document, datacenter: &Datacenter) -> bool {
    // Such an upstream has no port. It only carries settings for transparent proxying.
    if upstream.get("CentrallyConfigured").map(|it| &it.value) == Some(&Value::Bool(true)) {
        return false;
    }
    if upstream.get("Datacenter").and_then(Document::as_str) == Some(datacenter.as_str()) {
        upstream.remove("Datacenter");
    }
    treat_unknown_protocol_as_tcp(upstream, "Config.protocol");
    let read = upstream.read::<Upstream>(UnknownKeys::Ignore);
    let checked = read.and_then(|it| it.validate().and(it.bind_address()));
    checked
        .inspect_err(|error| {
            let name = upstream.get("DestinationName").and_then(Document::as_str);
            log::limited!(warn, %error, upstream = ?name, "the sidecar will not listen for an upstream");
        })
        .is_ok()
}

fn treat_unknown_protocol_as_tcp(document: &mut Document, path: &str) {
    let setting = document.find_mut(path).and_then(|it| it.as_str());
    if parse_protocol_setting(setting.map(Into::into).as_ref()).is_err() {
        document.replace_text(path, "tcp");
    }
}
