//! Writes the condition `Synced` of a custom resource, which says whether the resource is in force.

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use meshpact::{Error, ErrorKind, Result};
use serde_json::{Value, json};

use super::Controller;
use crate::{config::resource::Header, error::from_kube, object::Object};

#[derive(Clone, PartialEq)]
pub(super) struct Condition {
    pub(super) is_synced: bool,
    pub(super) reason: &'static str,
    pub(super) message: String,
}

impl Condition {
    pub(super) fn synced(reason: &'static str, message: impl Into<String>) -> Self {
        Self {
            is_synced: true,
            reason,
            message: message.into(),
        }
    }

    pub(super) fn not_synced(reason: &'static str, message: impl Into<String>) -> Self {
        Self {
            is_synced: false,
            ..Self::synced(reason, message)
        }
    }
}

impl From<&Error> for Condition {
    fn from(error: &Error) -> Self {
        let reason = match error.kind() {
            ErrorKind::Conflict => "Conflict",
            ErrorKind::Denied => "Forbidden",
            ErrorKind::NotFound => "NotFound",
            ErrorKind::Invalid | ErrorKind::TooLarge | ErrorKind::Unsupported => "Invalid",
            _ => "Unavailable",
        };
        Self::not_synced(reason, error.to_string())
    }
}

impl Controller {
    /// Stores `condition` in the status of the resource, unless it is there already. A failure is logged.
    pub(super) async fn report(&self, header: &Header, condition: &Condition) {
        let stored = &header.status["conditions"][0];
        let status = if condition.is_synced { "True" } else { "False" };
        let mut wanted = json!({
            "type": "Synced",
            "status": status,
            "reason": condition.reason,
            "message": condition.message,
            "observedGeneration": header.generation,
            "lastTransitionTime": stored["lastTransitionTime"],
        });
        if *stored == wanted {
            return;
        }
        if stored["status"] != status {
            wanted["lastTransitionTime"] = json!(Time(Timestamp::now()));
        }
        match self
            .patch_status(header, json!({"conditions": [wanted]}))
            .await
        {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                tracing::warn!(%error, "a status is out of date")
            }
            _ => {}
        }
    }

    pub(super) async fn patch_status(&self, header: &Header, status: Value) -> Result<()> {
        // The UID keeps the status from going to a new resource of the same name.
        let patch = Patch::Merge(json!({"metadata": {"uid": header.uid}, "status": status}));
        let patched = self
            .api_of(header)
            .patch_status(&header.name, &PatchParams::default(), &patch)
            .await;
        patched.map(drop).map_err(|error| {
            from_kube(
                format_args!("write the status of {}/{}", header.namespace, header.name),
                &error,
            )
        })
    }

    pub(super) fn api_of(&self, header: &Header) -> Api<Object> {
        Api::namespaced_with(self.client.clone(), &header.namespace, &header.api)
    }
}
