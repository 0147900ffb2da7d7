//! The requests that read and change the services on an agent's own node. A server counts as an
//! agent here, because it serves the same routes for its own node.
//!
//! A *listener* is an instance that this process serves itself. It has an additional TTL check, the
//! *liveness check*, which expires if the process stops updating it.

use std::{cmp::Reverse, collections::HashMap, time::Duration};

use serde::Deserialize;
use serde_json::json;

use super::Tenancy;
use crate::{
    model::{Check, Health, Instance, ServiceDefinition, check::CheckDefinition},
    remote::{RemoteBackend, request::ApiRequest, response::ApiResponse},
    runtime::error::{ErrorKind, Result},
};

/// A TTL that never runs out in practice. The agent API has no kind of check whose status the
/// client simply sets, so a TTL check with this TTL is used instead.
const UNLIMITED_TTL: Duration = Duration::from_secs(10 * 365 * 86_400);
/// The timeout of a check update, and of every request for a listener. It is short enough for a
/// listener to try several servers before its liveness check expires.
pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

/// Sends requests about the services of one tenancy.
pub(super) struct Agent<'a> {
    backend: &'a RemoteBackend,
    tenancy: &'a Tenancy,
    /// The HTTP client's failover count, which selects the one server that gets the requests, or
    /// `None` to fail over between servers.
    generation: Option<usize>,
}

/// The fields of a check that are read back from an agent or from the catalog.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct StoredCheck {
    status: Health,
    #[serde(default)]
    pub(super) notes: String,
}

impl<'a> Agent<'a> {
    /// Sends each request to the first server that accepts it.
    pub(super) fn any(backend: &'a RemoteBackend, tenancy: &'a Tenancy) -> Self {
        Self {
            backend,
            tenancy,
            generation: None,
        }
    }

    /// Sends every request to the server of the client's `generation`.
    pub(super) fn pinned(
        backend: &'a RemoteBackend,
        tenancy: &'a Tenancy,
        generation: usize,
    ) -> Self {
        Self {
            generation: Some(generation),
            ..Self::any(backend, tenancy)
        }
    }

    /// Registers `instance` on the agent's own node, with the instance's address. `liveness_check`
    /// is the additional TTL check of a listener.
    ///
    /// When a service is registered again, the agent keeps the old status of each check. The
    /// requests are ordered so that an instance with a failing check never becomes passing between
    /// two of them.
    pub(super) async fn register(
        &self,
        instance: &Instance,
        liveness_check: Option<&CheckDefinition>,
    ) -> Result<()> {
        let checks = instance.checks.iter().map(|check| {
            let mut definition = CheckDefinition::ttl(&check.id, UNLIMITED_TTL, check.status);
            definition.name = name_of(check).into();
            definition.notes.clone_from(&check.notes);
            definition
        });
        let definition = ServiceDefinition::from_instance(
            instance,
            checks.chain(liveness_check.cloned()).collect(),
        )?;
        self.fail_existing_checks(instance).await?;
        self.write(registration_request(&definition)?).await?;
        for check in worst_first(&instance.checks) {
            self.update_check(check).await?;
        }
        if let Some(liveness_check) = liveness_check {
            // `""` is the fallback for a definition without an ID. A liveness check always has one.
            self.update_check(&liveness_check.to_check("", &instance.service.id)?)
                .await?;
        }
        Ok(())
    }

    /// Updates each of the agent's checks whose status is worse in `instance`. This must precede
    /// the registration, which keeps the old statuses and may remove the only check that the agent
    /// knows to be failing.
    async fn fail_existing_checks(&self, instance: &Instance) -> Result<()> {
        if instance.health() == Health::Passing {
            return Ok(());
        }
        let stored = self.checks_of(&instance.service.id).await?;
        for check in worst_first(&instance.checks) {
            if stored
                .get(&check.id)
                .is_some_and(|stored| stored.status < check.status)
            {
                // The update fails if the stored check is not a TTL check. The registration then
                // redefines the check, and its status is set afterwards.
                _ = self.update_check(check).await;
            }
        }
        Ok(())
    }

    /// Removes the service `id`. Succeeds if the agent has no such service.
    pub(super) async fn deregister(&self, id: &str) -> Result<()> {
        let request = ApiRequest::put("/v1/agent/service/deregister").segment(id);
        match self.write(self.tenancy.scope(request)).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        }
    }

    /// Adds `check`. If the check exists already, it keeps its status.
    pub(super) async fn register_check(&self, check: &Check) -> Result<()> {
        let definition = CheckDefinition::ttl(&check.id, UNLIMITED_TTL, check.status);
        let request = ApiRequest::put("/v1/agent/check/register").json(&json!({
            "ID": check.id,
            "Name": name_of(check),
            "Notes": check.notes,
            "ServiceID": check.service_id,
            "TTL": definition.ttl,
            "Status": check.status,
        }))?;
        self.write(self.tenancy.scope(request)).await
    }

    /// Sets the status and the output of an existing TTL check, and restarts its TTL.
    pub(super) async fn update_check(&self, check: &Check) -> Result<()> {
        let request = ApiRequest::put("/v1/agent/check/update")
            .segment(&check.id)
            .timeout(REQUEST_TIMEOUT)
            .json(&json!({"Status": check.status, "Output": check.output}))?;
        let response = self.send(self.tenancy.scope(request)).await?;
        response.error_for_status().map(drop)
    }

    /// Returns the checks that the agent has for the service `id`, by check ID.
    pub(super) async fn checks_of(&self, id: &str) -> Result<HashMap<String, StoredCheck>> {
        let request = ApiRequest::get("/v1/agent/checks")
            .param("filter", format_args!("ServiceID == {}", json!(id)));
        self.send(self.tenancy.scope(request)).await?.decode()
    }

    /// Sends a write. Watches that are opened afterwards start their own blocking queries, because
    /// a query that is already running may still hold data from before the write.
    async fn write(&self, request: ApiRequest) -> Result<()> {
        let response = self.send(request).await;
        self.backend.note_catalog_write();
        response?.error_for_status().map(drop)
    }

    async fn send(&self, request: ApiRequest) -> Result<ApiResponse> {
        let client = &self.backend.0.client;
        match self.generation {
            Some(generation) => {
                client
                    .send_to(generation, &request.timeout(REQUEST_TIMEOUT))
                    .await
            }
            None => client.send(&request).await,
        }
    }
}

pub(super) fn registration_request(service: &ServiceDefinition) -> Result<ApiRequest> {
    ApiRequest::put("/v1/agent/service/register")
        .param("replace-existing-checks", true)
        .partition(service.partition())
        .json(service)
}

/// Returns `checks` in the order in which to store them. If one check recovers while another fails,
/// storing the recovery first would make the instance passing for a moment.
pub(super) fn worst_first(checks: &[Check]) -> Vec<&Check> {
    let mut checks = Vec::from_iter(checks);
    checks.sort_by_key(|check| Reverse(check.status));
    checks
}

/// Returns the name of `check`, or its ID if it has none, because the agent requires a name.
fn name_of(check: &Check) -> &str {
    if check.name.is_empty() {
        &check.id
    } else {
        &check.name
    }
}
