//! Checks, and what they find.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{check::CheckDefinition, is_default};

/// The result of a check. The greater is the worse.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Health {
    /// Healthy.
    Passing,
    /// Unwell, but still given traffic.
    Warning,
    /// Given no traffic.
    #[default]
    #[serde(alias = "maintenance")]
    Critical,
}

/// One health check of a node or of a service.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
#[non_exhaustive]
pub struct Check {
    /// Unique among the instance's checks.
    #[serde(rename = "CheckID")]
    pub id: String,
    /// A name for people.
    pub name: String,
    /// Its latest result.
    pub status: Health,
    /// A note for people. It never leaves the cluster.
    pub notes: String,
    /// What the check last reported. It never leaves the cluster.
    pub output: String,
    /// The service that it checks, or empty for the node.
    #[serde(rename = "ServiceID")]
    pub service_id: String,
    /// How an agent of ours runs it. Not `Definition`, which Consul's clients read as something else.
    #[serde(rename = "RunAs", skip_serializing_if = "is_default")]
    pub(crate) definition: Option<Box<CheckDefinition>>,
}

impl Health {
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
    /// The check `service:<service_id>`, which is the ID that Consul gives a service's only check.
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

    pub(crate) fn is_maintenance(&self) -> bool {
        self.id == "_node_maintenance" || self.id.starts_with("_service_maintenance:")
    }
}

/// Replaces the check with the same ID, or appends it.
pub(crate) fn upsert(checks: &mut Vec<Check>, check: &Check) {
    match checks.iter_mut().find(|existing| existing.id == check.id) {
        Some(existing) => *existing = check.clone(),
        None => checks.push(check.clone()),
    }
}
