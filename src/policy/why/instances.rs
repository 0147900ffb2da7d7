//! The step of a diagnosis that checks the instances of a local destination.

use super::{
    DiagnosisInputs,
    Finding::*,
    Step,
    health::{application_of, count_healthy, maintenance_check, unhealthy_reason},
    remedies::{describe_refused_sidecar, shell_quote, start_sidecar},
};
use crate::{
    model::{Health, Instance},
    runtime::error::{Error, Quoted},
};

impl DiagnosisInputs {
    /// Checks that a local destination has a healthy sidecar or Connect-native instance, and that
    /// the sidecars know where their applications listen.
    pub(super) fn local_instances_step(&self, routing_error: Option<&Error>) -> Step {
        let Some(first) = self.mesh_instances.first() else {
            return self.not_in_mesh_step();
        };
        let healthy = count_healthy(&self.mesh_instances);
        if healthy == 0 {
            return self.unhealthy_step(first);
        }
        if let Some(error) = routing_error {
            return self.broken_instances(error.to_string(), "services register FILE");
        }
        let summary = format!(
            "{healthy} of {} instances in the mesh are healthy",
            self.mesh_instances.len()
        );
        let without_port: Vec<_> = self
            .mesh_instances
            .iter()
            .filter(|instance| instance.weight() > 0 && lacks_application_port(instance))
            .collect();
        let Some(sidecar) = without_port.first() else {
            return Step::new("instances", Ok, summary);
        };
        let text = format!(
            "{summary}, but the sidecar {} has no port to forward calls to. Give the service a \
             port, or its sidecar a local_service_port",
            Quoted(&sidecar.service.id)
        );
        let finding = if without_port.len() == healthy {
            Broken
        } else {
            Unknown
        };
        Step::new("instances", finding, text)
            .with_remedies([self.run_at_destination("services register CORRECTED_FILE")])
    }

    /// Reports that the destination has neither a sidecar nor a Connect-native instance.
    fn not_in_mesh_step(&self) -> Step {
        let service = &self.destination;
        if self.instances.is_empty() {
            let text = format!("{service} has no instance");
            return self.broken_instances(text, "services register FILE");
        }
        let text = format!(
            "{service} is not in the mesh: the catalog has no sidecar for it. Check that its \
             registration has connect {{ sidecar_service {{}} }}. {}",
            describe_refused_sidecar(service)
        );
        self.broken_instances(text, "services register CORRECTED_FILE")
    }

    /// Reports that no instance in the mesh is healthy, and explains that for `example`.
    fn unhealthy_step(&self, example: &Instance) -> Step {
        let summary = format!(
            "none of the {} in the mesh is healthy",
            self.mesh_instances.len()
        );
        let at_fault = match application_of(example, &self.instances) {
            // A sidecar's alias check only mirrors the check that the application fails.
            Some(application) if application.health() == Health::Critical => application,
            Some(_) => {
                let text = format!(
                    "{summary}; {}. If that sidecar is running, look in its log for a refused token",
                    unhealthy_reason(example)
                );
                return self.broken_instances(text, &start_sidecar(example));
            }
            None => example,
        };
        if let Some(check) = maintenance_check(at_fault) {
            let id = &at_fault.service.id;
            let text = format!(
                "{summary}; {} on the node {} is in maintenance: {}",
                Quoted(id),
                Quoted(&at_fault.node.name),
                Quoted(&check.notes)
            );
            let mut command = String::from("maint disable --http-addr THAT_NODE");
            if !check.service_id.is_empty() {
                command += &format!(" --service {}", shell_quote(id));
            }
            return self.broken_instances(text, &command);
        }
        let text = format!(
            "{summary}; {}. Fix that instance, or add another",
            unhealthy_reason(at_fault)
        );
        self.broken_instances(text, "services register FILE")
    }

    fn broken_instances(&self, text: String, command: &str) -> Step {
        Step::new("instances", Broken, text).with_remedies([self.run_at_destination(command)])
    }
}

/// Returns whether `instance` is a sidecar whose registration does not say where its application
/// listens.
fn lacks_application_port(instance: &Instance) -> bool {
    instance.service.proxy.as_ref().is_some_and(|proxy| {
        proxy.local_service_port == 0 && proxy.local_service_socket_path.is_empty()
    })
}
