//! The last step of a diagnosis: whether a local source is set up to make the call.

use super::{Finding::*, Step, remedies::in_partition};
use crate::model::{ServiceKey, Upstream, instance::Instances};

/// Checks that `source` either has a sidecar with an upstream for `called`, or is Connect-native.
/// `called` is the service that the source requests, and `mesh_instances` holds the source's
/// sidecars and Connect-native instances.
pub(super) fn step(source: &ServiceKey, called: &ServiceKey, mesh_instances: &Instances) -> Step {
    let targets_called_service = |upstream: &&Upstream| {
        upstream
            .target(&source.namespace)
            .key(&source.partition)
            .is_ok_and(|target| target == *called)
    };
    let proxies: Vec<_> = mesh_instances
        .iter()
        .filter_map(|instance| instance.service.proxy.as_ref())
        .collect();
    let upstream_address = proxies
        .iter()
        .flat_map(|proxy| &proxy.upstreams)
        .find(targets_called_service)
        .map(Upstream::bind_address);
    let peer = called
        .peer
        .as_ref()
        .map(|peer| format!("destination_peer = \"{peer}\", "))
        .unwrap_or_default();
    let namespace = if called.namespace == source.namespace {
        String::new()
    } else {
        format!("destination_namespace = \"{}\", ", called.namespace)
    };
    let partition = if called.partition == source.partition {
        String::new()
    } else {
        format!("destination_partition = \"{}\", ", called.partition)
    };
    let upstream_hcl = format!(
        "proxy {{ upstreams = [{{ {peer}{partition}{namespace}destination_name = \"{}\", \
         local_bind_port = PORT }}] }}",
        called.name
    );
    let register = |file| {
        [in_partition(
            &source.partition,
            &format!("services register {file}"),
        )]
    };
    // `Ok`, `Unknown` and `Broken` below are the variants of `Finding`.
    match upstream_address.and_then(|address| address.ok()) {
        Some(address) => Step::new(
            "caller",
            Ok,
            format!("{source}'s sidecar takes these calls at {address}"),
        ),
        None if mesh_instances.is_empty() => {
            let text = format!(
                "{source} is not registered in the mesh. A program that embeds the library need \
                 not register; any other needs a sidecar_service with {upstream_hcl}"
            );
            Step::new("caller", Unknown, text).with_remedies(register("FILE"))
        }
        None if proxies.len() < mesh_instances.len() => Step::new(
            "caller",
            Ok,
            format!("{source} is Connect-native, so it needs no sidecar upstream"),
        ),
        None => Step::new(
            "caller",
            Broken,
            format!("{source}'s sidecar_service lacks {upstream_hcl}"),
        )
        .with_remedies(register("CORRECTED_FILE")),
    }
}
