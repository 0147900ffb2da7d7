//! Checks whether a local source exists, and is set up to make the call.

use std::sync::Arc;

use super::{
    Finding::*,
    Remedy, Step,
    health::{describe_failure, liveness_failure},
    remedies::{describe_refused_sidecar, in_partition, shell_quote, start_sidecar},
};
use crate::model::{Instance, ServiceKey, Upstream, instance::Instances};

/// What this cluster knows about a local source.
pub(crate) struct CallerInputs {
    /// The source's sidecars and Connect-native instances.
    pub(crate) mesh_instances: Arc<Instances>,
    pub(crate) presence: Presence,
}

/// The evidence that a source exists.
pub(crate) enum Presence {
    /// The catalog has an instance or a sidecar of the source.
    Registered,
    /// The source is not in the catalog, but its traffic has been reported.
    Observed,
    /// There is no evidence. `similar` holds the registered services that the user may have meant.
    Unknown { similar: Vec<ServiceKey> },
}

impl CallerInputs {
    /// Checks that `source` either has a running sidecar with an upstream for `called`, or is
    /// Connect-native. `called` is the service that the source requests.
    pub(super) fn step(&self, source: &ServiceKey, called: &ServiceKey) -> Step {
        let mut sidecars = Vec::new();
        let mut has_native_instance = false;
        for instance in self.mesh_instances.iter() {
            has_native_instance |= instance.service.proxy.is_none();
            if let Some(address) = upstream_address(instance, source, called) {
                sidecars.push((&**instance, address));
            }
        }
        if let Some((_, address)) = sidecars.first() {
            let instances = sidecars.iter().map(|(instance, _)| *instance);
            return dead_sidecar_step(source, instances, has_native_instance).unwrap_or_else(
                || {
                    let text = format!("{source}'s sidecar takes these calls at {address}");
                    Step::new("caller", Ok, text)
                },
            );
        }
        if has_native_instance {
            let text = format!("{source} is Connect-native, so it needs no sidecar upstream");
            return Step::new("caller", Ok, text);
        }
        let upstream = upstream_hcl(source, called);
        let register = |file| in_partition(&source.partition, &format!("services register {file}"));
        if !self.mesh_instances.is_empty() {
            let text = format!("{source}'s sidecar_service lacks {upstream}");
            return Step::new("caller", Broken, text).with_remedies([register("CORRECTED_FILE")]);
        }
        let text = format!(
            "{source} is not registered in the mesh. A program that embeds the library need not \
             register; any other needs a sidecar_service with {upstream}"
        );
        let text = match &self.presence {
            Presence::Registered => format!("{text}. {}", describe_refused_sidecar(source)),
            Presence::Observed => text,
            Presence::Unknown { similar } => text + &did_you_mean(similar),
        };
        Step::new("caller", Unknown, text).with_remedies([register("FILE")])
    }

    /// Changes the advice of `denial`, a broken intention step, if there is no sign that `source`
    /// exists. Allowing a mistyped name would fix nothing, and would give access to whoever gets that
    /// name later.
    pub(super) fn question_unknown_source(
        &self,
        denial: &mut Step,
        source: &ServiceKey,
        called: &ServiceKey,
    ) {
        let Presence::Unknown { similar } = &self.presence else {
            return;
        };
        denial.text += &format!(
            ". But no service called {source} is registered, so check that name first{}",
            did_you_mean(similar)
        );
        if similar.is_empty()
            && let Some(Remedy { command, .. }) = denial.remedies.first()
        {
            denial.text += &format!(
                ". If it is a program that embeds the library without registering, run `{command}`"
            );
        }
        let run = |command: &str| in_partition(&source.partition, command);
        let quoted = |service: &ServiceKey| shell_quote(&service.to_string());
        denial.remedies = similar
            .iter()
            .map(|other| run(&format!("why {} {}", quoted(other), quoted(called))))
            .chain([run("services list")])
            .collect();
    }
}

/// Reports the first of `sidecars` that is down, if any is. An application calls only through its own
/// sidecar, so the other sidecars do not make up for that one.
fn dead_sidecar_step<'a>(
    source: &ServiceKey,
    sidecars: impl ExactSizeIterator<Item = &'a Instance>,
    has_native_instance: bool,
) -> Option<Step> {
    let total = sidecars.len();
    let dead: Vec<_> = sidecars
        .filter_map(|sidecar| Some((sidecar, liveness_failure(sidecar)?)))
        .collect();
    let (sidecar, check) = *dead.first()?;
    let failure = describe_failure(sidecar, check);
    let step = if dead.len() == total && !has_native_instance {
        let text = format!("{source}'s sidecar is down: {failure}");
        Step::new("caller", Broken, text)
    } else {
        let text = format!(
            "the calls of some instances of {source} fail, with {} of {total} sidecars down: {failure}",
            dead.len()
        );
        Step::new("caller", Unknown, text)
    };
    Some(step.with_remedies([in_partition(&source.partition, &start_sidecar(sidecar))]))
}

/// Returns the local address at which `instance` takes calls to `called`, if `instance` is a sidecar
/// with such an upstream.
fn upstream_address(
    instance: &Instance,
    source: &ServiceKey,
    called: &ServiceKey,
) -> Option<String> {
    let targets_called_service = |upstream: &&Upstream| {
        upstream
            .target(&source.namespace)
            .key(&source.partition)
            .is_ok_and(|target| target == *called)
    };
    let upstreams = &instance.service.proxy.as_ref()?.upstreams;
    let upstream = upstreams.iter().find(targets_called_service)?;
    Some(upstream.bind_address().ok()?.to_string())
}

/// Returns the part of a registration that gives the sidecar of `source` an upstream for `called`.
fn upstream_hcl(source: &ServiceKey, called: &ServiceKey) -> String {
    let mut fields = String::new();
    if let Some(peer) = &called.peer {
        fields += &format!("destination_peer = \"{peer}\", ");
    }
    if called.partition != source.partition {
        fields += &format!("destination_partition = \"{}\", ", called.partition);
    }
    if called.namespace != source.namespace {
        fields += &format!("destination_namespace = \"{}\", ", called.namespace);
    }
    format!(
        "proxy {{ upstreams = [{{ {fields}destination_name = \"{}\", local_bind_port = PORT }}] }}",
        called.name
    )
}

/// Returns a sentence to append that suggests `services`, or an empty string if there are none.
pub(super) fn did_you_mean(services: &[ServiceKey]) -> String {
    if services.is_empty() {
        return String::new();
    }
    let names: Vec<_> = services.iter().map(ToString::to_string).collect();
    format!(". Did you mean {}?", names.join(" or "))
}
