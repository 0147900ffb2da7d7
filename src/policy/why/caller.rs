//! Whether a service of ours has a way to make the call.

use super::{Finding::*, Step, remedies::within};
use crate::model::{ServiceKey, Upstream, instance::Instances};

pub(super) fn step(source: &ServiceKey, called: &ServiceKey, in_mesh: &Instances) -> Step {
    let leads_there = |upstream: &&Upstream| {
        upstream
            .target(&source.namespace)
            .key(&source.partition)
            .is_ok_and(|target| target == *called)
    };
    let proxies = Vec::from_iter(in_mesh.iter().filter_map(|it| it.service.proxy.as_ref()));
    let port = proxies
        .iter()
        .flat_map(|proxy| &proxy.upstreams)
        .find(leads_there)
        .map(Upstream::bind_address);
    let peer = called
        .peer
        .as_ref()
        .map(|peer| format!("destination_peer = \"{peer}\", "))
        .unwrap_or_default();
    let namespace = match called.namespace == source.namespace {
        true => String::new(),
        false => format!("destination_namespace = \"{}\", ", called.namespace),
    };
    let upstream = format!(
        "proxy {{ upstreams = [{{ {peer}{namespace}destination_name = \"{}\", local_bind_port = PORT }}] }}",
        called.name
    );
    let register = |file| {
        [within(
            &source.partition,
            &format!("services register {file}"),
        )]
    };
    match port.and_then(|address| address.ok()) {
        Some(address) => Step::new(
            "caller",
            Ok,
            format!("{source}'s sidecar takes these calls at {address}"),
        ),
        None if in_mesh.is_empty() => {
            let text = format!(
                "{source} is not registered in the mesh. A Rust program need not be; any other needs a sidecar_service \
                 with {upstream}"
            );
            Step::new("caller", Unknown, text).with(register("FILE"))
        }
        None if proxies.len() < in_mesh.len() => {
            Step::new("caller", Ok, format!("{source} is in the mesh itself"))
        }
        None => Step::new(
            "caller",
            Broken,
            format!("{source}'s sidecar_service lacks {upstream}"),
        )
        .with(register("MENDED_FILE")),
    }
}
