//! The builder of `sameness-group` entries.

use super::{
    accessors::accessors,
    entry::{self, TypedEntry, typed_entry},
    fields::Fields,
};

/// A `sameness-group` entry, which lists partitions and peers whose services of the same name are
/// interchangeable.
///
/// ```
/// use meshpact::model::policy::{Member, SamenessGroup};
///
/// SamenessGroup::new("everywhere")
///     .include_local(true)
///     .members([Member::partition("retail"), Member::peer("west")])
///     .build()?;
/// # Ok::<_, meshpact::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct SamenessGroup(Fields);

/// A partition or a peer in a [`SamenessGroup`].
#[derive(Clone, Debug)]
pub struct Member(Fields);

typed_entry!(SamenessGroup, SamenessGroup);

impl SamenessGroup {
    /// Starts the group `name`, with no members.
    pub fn new(name: &str) -> Self {
        Self(entry::named(Self::KIND, name))
    }

    /// Sets the partition that defines the group. The default is the partition of the mesh that
    /// writes the entry.
    #[must_use]
    pub fn partition(self, partition: &str) -> Self {
        Self(self.0.with_text("Partition", partition))
    }

    accessors! {
        /// Replaces the members. Failover tries them in this order.
        members, get_members: list(Member, member) = "Members";
        /// Sets whether the group's own partition comes before the listed members.
        include_local, get_include_local: value(bool) = "IncludeLocal";
        /// Sets whether the services that have no resolver fail over to the group's members.
        default_for_failover, get_default_for_failover: value(bool) = "DefaultForFailover";
    }
}

impl Member {
    /// Names a partition of this cluster.
    pub fn partition(name: &str) -> Self {
        Self(Fields::new().with_text("Partition", name))
    }

    /// Names a peer of the group's partition.
    pub fn peer(name: &str) -> Self {
        Self(Fields::new().with_text("Peer", name))
    }

    /// Returns the partition's name, if the member is a partition.
    pub fn get_partition(&self) -> Option<&str> {
        self.0.text("Partition")
    }

    /// Returns the peer's name, if the member is a peer.
    pub fn get_peer(&self) -> Option<&str> {
        self.0.text("Peer")
    }
}
