//! The settings that order a service's endpoints by where they are: `PrioritizeByLocality`, and the
//! `Policy` of a failover.

use serde::{Deserialize, Serialize};

use super::refuse_if;
use crate::{
    model::is_default,
    runtime::error::{Quoted, Result, ensure},
};

/// The `PrioritizeByLocality` mode that prefers the caller's zone, and then its region.
pub(crate) const NEAREST_FIRST: &str = "failover";
/// The `PrioritizeByLocality` mode that ignores localities.
pub(crate) const NO_PRIORITY: &str = "none";
/// The failover mode that uses the service and all its failover targets at once.
pub(crate) const BALANCE_BY_LATENCY: &str = "balance-by-latency";

/// A `PrioritizeByLocality` block.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct PrioritizeByLocality(ModeBlock);

/// The `Policy` block of a failover.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct FailoverPolicy(ModeBlock);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct ModeBlock {
    #[serde(skip_serializing_if = "is_default")]
    mode: String,
    /// Not supported. Declared so that `validate` can refuse it with a specific error.
    #[serde(skip_serializing)]
    regions: Vec<String>,
}

impl PrioritizeByLocality {
    /// Returns whether nearer endpoints come first, or `None` if the block does not say.
    pub(crate) fn get(&self) -> Option<bool> {
        (!self.0.mode.is_empty()).then(|| self.0.mode == NEAREST_FIRST)
    }

    pub(super) fn validate(&self) -> Result<()> {
        self.0.validate(NEAREST_FIRST)
    }
}

impl FailoverPolicy {
    pub(crate) fn balances_by_latency(&self) -> bool {
        self.0.mode == BALANCE_BY_LATENCY
    }

    pub(super) fn validate(&self) -> Result<()> {
        self.0.validate(BALANCE_BY_LATENCY)
    }
}

impl ModeBlock {
    /// Refuses every mode except for `supported`, and the modes that change nothing.
    fn validate(&self, supported: &str) -> Result<()> {
        let is_known = ["", NO_PRIORITY, "sequential", supported].contains(&self.mode.as_str());
        let mode = Quoted(&self.mode);
        ensure!(
            is_known,
            Unsupported.at("Mode"),
            "the mode {mode} is not supported; use \"{supported}\", or remove the field"
        );
        refuse_if(
            !self.regions.is_empty(),
            "Regions",
            "ordering by a list of regions",
        )
    }
}
