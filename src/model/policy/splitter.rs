//! The builder of `service-splitter` entries.

use super::{
    accessors::accessors,
    entry::{self, TypedEntry, typed_entry},
    fields::Fields,
    http::HeaderEdits,
};
use crate::{model::target::Target, runtime::error::error};

/// A `service-splitter` entry, which splits a service's requests among destinations by weight.
///
/// ```
/// use meshpact::model::policy::{ServiceSplitter, Split};
///
/// ServiceSplitter::new("api")
///     .splits([Split::new(99.5).subset("stable"), Split::new(0.5).subset("canary")])
///     .build()?;
/// # Ok::<_, meshpact::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ServiceSplitter(Fields);

/// One destination of a [`ServiceSplitter`], with its share of the requests.
#[derive(Clone, Debug)]
pub struct Split(Fields);

typed_entry!(ServiceSplitter, ServiceSplitter);

impl ServiceSplitter {
    /// Starts the entry of `service`. Pass a [`Target`] to name a namespace or a partition.
    pub fn new(service: impl Into<Target>) -> Self {
        Self(entry::for_service(Self::KIND, &service.into()))
    }

    accessors! {
        /// Replaces the splits. Their weights must add up to 100.
        splits, get_splits: list(Split, split) = "Splits";
    }
}

impl Split {
    /// Starts a split that sends `percent` of the requests to the splitter's own service.
    pub fn new(percent: impl Into<f64>) -> Self {
        Self(Fields::new()).weight(percent)
    }

    /// Sets the percentage of the requests that take this split. The built entry rounds it to 0.01.
    ///
    /// In a file, this field is `Weight`.
    #[must_use]
    pub fn weight(self, percent: impl Into<f64>) -> Self {
        let percent = percent.into();
        if !percent.is_finite() {
            let error = error!(Invalid, "must be from 0 to 100");
            return Self(self.0.refuse(error.at("Weight")));
        }
        Self(self.0.with("Weight", percent))
    }

    /// Returns what [`weight`](Self::weight) sets.
    pub fn get_weight(&self) -> f64 {
        self.0.get("Weight").unwrap_or_default()
    }

    accessors! {
        /// Sends the requests to this service.
        service, get_service: text = "Service";
        /// Sends the requests to this subset of the service.
        subset, get_subset: text = "ServiceSubset";
        /// Sets the service's namespace. The default is the splitter's namespace.
        namespace, get_namespace: text = "Namespace";
        /// Sets the service's partition. The default is the splitter's partition.
        partition, get_partition: text = "Partition";
        /// Sets the changes to each request's headers.
        request_headers, get_request_headers: block(HeaderEdits) = "RequestHeaders";
        /// Sets the changes to each response's headers.
        response_headers, get_response_headers: block(HeaderEdits) = "ResponseHeaders";
    }
}
