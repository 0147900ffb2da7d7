//! The builder of `exported-services` entries.

use super::{
    accessors::accessors,
    entry::{self, TypedEntry, default_is_new, typed_entry},
    fields::Fields,
};
use crate::{
    model::target::{Consumer, Target},
    runtime::error::error,
};

/// The `exported-services` entry, which lists all the exports of a partition, and is named after
/// the partition.
///
/// Writing the entry replaces every export. To add or remove just one, use
/// [`Mesh::exports`](crate::Mesh::exports).
///
/// ```
/// use meshpact::{Consumer, model::policy::ExportedServices};
///
/// ExportedServices::new()
///     .export("api", [Consumer::peer("west"), Consumer::partition("retail")])
///     .export("*", [Consumer::peer("backup")])
///     .build()?;
/// # Ok::<_, meshpact::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ExportedServices(Fields);

/// One service in an [`ExportedServices`] entry, with the consumers that it is exported to.
#[derive(Clone, Debug)]
pub struct Export(Fields);

typed_entry!(ExportedServices, ExportedServices);
default_is_new!(ExportedServices);

impl ExportedServices {
    /// Starts the entry with no exports.
    pub fn new() -> Self {
        Self(entry::named(Self::KIND, "default"))
    }

    /// Sets the partition that exports the services. The default is the partition of the mesh that
    /// writes the entry.
    #[must_use]
    pub fn partition(self, partition: &str) -> Self {
        let fields = self.0.with_text("Partition", partition);
        Self(fields.with("Name", partition.to_ascii_lowercase()))
    }

    /// Exports `service`, which may be `*`, to `consumers`, in addition to the other exports.
    #[must_use]
    pub fn export(
        self,
        service: impl Into<Target>,
        consumers: impl IntoIterator<Item = Consumer>,
    ) -> Self {
        Self(self.0.push("Services", Export::new(service, consumers).0))
    }

    accessors! {
        /// Replaces all the exports.
        exports, get_exports: list(Export) = "Services";
    }
}

impl Export {
    /// Exports `service`, which may be `*`, to `consumers`. The service may name a namespace, but
    /// neither a peer nor a partition.
    pub fn new(service: impl Into<Target>, consumers: impl IntoIterator<Item = Consumer>) -> Self {
        let service = service.into();
        let mut fields = Fields::new().with_service(&service);
        // `refuse` only records the error, which is returned when the entry is built.
        if service.peer_name().is_some() {
            let error = error!(Invalid, "a peer's service cannot be exported");
            fields = fields.refuse(error.at("Peer"));
        }
        if service.partition_name().is_some() {
            let error = error!(Invalid, "belongs on the entry, not on one of its services");
            fields = fields.refuse(error.at("Partition"));
        }
        Self(fields.with_list("Consumers", consumers.into_iter().map(consumer_fields)))
    }

    /// Returns the service's name, which may be `*`.
    pub fn get_name(&self) -> &str {
        self.0.text("Name").unwrap_or_default()
    }

    /// Returns the service's namespace, which may be `*`.
    pub fn get_namespace(&self) -> &str {
        self.0.text("Namespace").unwrap_or("default")
    }

    /// Returns the consumers that the service is exported to.
    pub fn get_consumers(&self) -> Vec<Consumer> {
        let consumer = |fields: Fields| {
            let peer = fields.text("Peer").map(Consumer::peer);
            peer.or_else(|| fields.text("Partition").map(Consumer::partition))
                .or_else(|| fields.text("SamenessGroup").map(Consumer::sameness_group))
        };
        self.0.list("Consumers").filter_map(consumer).collect()
    }
}

fn consumer_fields(consumer: Consumer) -> Fields {
    match consumer.parse() {
        Ok(consumer) => Fields::new()
            .with("Peer", consumer.peer)
            .with("Partition", consumer.partition)
            .with("SamenessGroup", consumer.sameness_group),
        Err(error) => Fields::new().refuse(error),
    }
}
