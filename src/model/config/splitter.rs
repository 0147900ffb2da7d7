//! The `service-splitter` config entry, which splits a service's requests among destinations by
//! weight.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::{headers::HeaderEdits, key::ConfigKey, resolver::ServiceReference};
use crate::{
    model::{
        is_default,
        name::{Namespace, Partition, ServiceName, SubsetName},
    },
    runtime::error::{Result, ResultExt, ensure, try_map_items},
};

/// 100% in hundredths of a percent. The scaled weights of a splitter's splits must add up to this
/// value.
pub(crate) const TOTAL_WEIGHT: u32 = 10_000;

/// The body of a `service-splitter` entry.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct ServiceSplitter {
    pub(crate) splits: Vec<Split>,
}

/// One destination of a splitter. An omitted service, namespace or partition is inherited from the
/// entry's key.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct Split {
    /// The percentage of requests that go to this destination.
    weight: f64,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) service: Option<ServiceName>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) service_subset: Option<SubsetName>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) namespace: Option<Namespace>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) partition: Option<Partition>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) request_headers: HeaderEdits,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) response_headers: HeaderEdits,
}

impl Split {
    /// Returns the service that the split leads to.
    pub(crate) fn reference(&self) -> ServiceReference {
        ServiceReference {
            service: self.service.clone(),
            service_subset: self.service_subset.clone(),
            namespace: self.namespace.clone(),
            partition: self.partition.clone(),
            ..ServiceReference::default()
        }
    }

    /// Returns the split's weight in hundredths of a percent, so that all weights add up to
    /// [`TOTAL_WEIGHT`].
    pub(crate) fn scaled_weight(&self) -> u32 {
        (self.weight * 100.0).round() as u32
    }
}

impl ServiceSplitter {
    /// Validates the splits, and rounds their weights to two decimal places.
    pub(super) fn normalize(&mut self, key: &ConfigKey) -> Result<()> {
        ensure!(
            !self.splits.is_empty(),
            Invalid.at("Splits"),
            "at least one is required"
        );
        let mut seen = HashSet::new();
        let scaled_weights = try_map_items("Splits", &mut self.splits, |split| {
            ensure!(
                (0.0..=100.0).contains(&split.weight),
                Invalid.at("Weight"),
                "must be from 0 to 100"
            );
            split.weight = f64::from(split.scaled_weight()) / 100.0;
            let destination = (
                split
                    .service
                    .as_ref()
                    .or(key.name.exact())
                    .map(ServiceName::lowercased),
                split.service_subset.clone(),
                split.namespace.as_ref().or(key.namespace.exact()).cloned(),
                split.partition.as_ref().unwrap_or(&key.partition).clone(),
            );
            ensure!(
                seen.insert(destination),
                Invalid,
                "has the same destination as an earlier split"
            );
            split.request_headers.parse().at("RequestHeaders")?;
            split.response_headers.parse().at("ResponseHeaders")?;
            Ok(u64::from(split.scaled_weight()))
        })?;
        let total: u64 = scaled_weights.iter().sum();
        ensure!(
            total == u64::from(TOTAL_WEIGHT),
            Invalid.at("Splits"),
            "the weights add up to {}, and must add up to 100",
            total as f64 / 100.0
        );
        Ok(())
    }
}
