//! Health statuses, and health checks with their latest results.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{check::CheckDefinition, config::Opaque, is_default};

/// The status of a health check. Statuses are ordered by severity: `Passing < Warning < Critical`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Health {
    /// The instance is healthy.
    Passing,
    /// The instance is degraded, but still receives traffic.
    Warning,
    /// The instance is unhealthy, and receives no traffic.
    #[default]
    #[serde(alias = "maintenance")]
    Critical,
}

/// A health check of a node or a service, with its latest result.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
#[non_exhaustive]
pub struct Check {
    /// The check's ID, which is unique among the instance's checks.
    #[serde(rename = "CheckID")]
    pub id: String,
    /// A human-readable name.
    pub name: String,
    /// The check's latest status.
    pub status: Health,
    /// Human-readable notes. They are never sent to peers.
    pub notes: String,
    /// The output of the check's latest run. It is never sent to peers.
    pub output: String,
    /// The ID of the service that is checked, or empty for a node check.
    #[serde(rename = "ServiceID")]
    pub service_id: String,
    /// How a meshpact agent runs the check. The JSON key is `RunAs` because Consul's clients expect
    /// a different structure under `Definition`.
    #[serde(rename = "RunAs", skip_serializing_if = "is_default")]
    pub(crate) definition: Option<Box<CheckDefinition>>,
    /// How another program, such as Consul's external service monitor, is to run a check that was
    /// written straight to the catalog. It is only stored and returned.
    #[serde(rename = "Definition", skip_serializing_if = "is_default")]
    pub(crate) external_definition: Option<Box<Opaque>>,
}

impl Health {
    /// Returns the most severe status among `checks`, or `Passing` if there are no checks.
    pub(crate) fn worst_of<'a>(checks: impl IntoIterator<Item = &'a Check>) -> Self {
        checks
            .into_iter()
            .map(|check| check.status)
            .max()
            .unwrap_or(Self::Passing)
    }
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Passing => "passing",
            Self::Warning => "warning",
            Self::Critical => "critical",
        })
    }
}

impl Check {
    /// Creates a check with the ID `service:<service_id>`, which is the ID that Consul gives to a
    /// service's only check.
    pub fn for_service(service_id: &str, status: Health) -> Self {
        let id = format!("service:{service_id}");
        Self {
            name: id.clone(),
            id,
            status,
            service_id: service_id.into(),
            ..Self::default()
        }
    }
}

/// Replaces the item of `checks` that has the same ID as `check`, or appends `check` if there is
/// none.
pub(crate) fn upsert(checks: &mut Vec<Check>, check: &Check) {
    match checks.iter_mut().find(|existing| existing.id == check.id) {
        Some(existing) => *existing = check.clone(),
        None => checks.push(check.clone()),
    }
}
