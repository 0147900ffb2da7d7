//! The `sameness-group` config entry, which lists partitions and peers in which services with the
//! same name are treated as the same service.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use crate::{
    model::{
        is_default,
        key::Scope,
        name::{Partition, PeerName},
    },
    runtime::error::{Result, ensure, try_map_items},
};

/// The body of a `sameness-group` entry.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct SamenessGroup {
    /// Whether services without a resolver fail over to the group's members.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) default_for_failover: bool,
    /// Whether the entry's own partition is implicitly the first member.
    #[serde(skip_serializing_if = "is_default")]
    include_local: bool,
    members: Vec<GroupMember>,
}

/// A member of a group. Exactly one of the fields is set.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct GroupMember {
    #[serde(skip_serializing_if = "is_default")]
    partition: Option<Partition>,
    #[serde(skip_serializing_if = "is_default")]
    peer: Option<PeerName>,
}

impl SamenessGroup {
    /// Returns the group's members in order. `entry_partition` is the partition that defines the
    /// group.
    pub(crate) fn members<'a>(
        &'a self,
        entry_partition: &'a Partition,
    ) -> impl Iterator<Item = Scope> + 'a {
        let implicit_local_member = self
            .include_local
            .then(|| Scope::new(entry_partition.clone(), None));
        let listed_members = self.members.iter().map(|GroupMember { partition, peer }| {
            Scope::new(
                partition.as_ref().unwrap_or(entry_partition).clone(),
                peer.clone(),
            )
        });
        implicit_local_member.into_iter().chain(listed_members)
    }

    /// Returns a copy of the group that lists only the partitions in `kept`, and no peers.
    pub(super) fn only_partitions(&self, kept: &[&Partition]) -> Self {
        let is_kept = |member: &&GroupMember| {
            member
                .partition
                .as_ref()
                .is_some_and(|partition| kept.contains(&partition))
        };
        Self {
            members: self.members.iter().filter(is_kept).cloned().collect(),
            ..self.clone()
        }
    }

    /// Returns a warning if the group is the default for failover but does not include its own
    /// partition.
    pub(super) fn warning(&self, entry_partition: &Partition) -> Option<String> {
        let has_local = self
            .members(entry_partition)
            .any(|member| member.peer.is_none() && member.partition == *entry_partition);
        (self.default_for_failover && !has_local).then(|| {
            "with DefaultForFailover and without IncludeLocal, \
             calls never stay in this partition"
                .into()
        })
    }

    pub(super) fn validate(&self) -> Result<()> {
        ensure!(
            self.include_local || !self.members.is_empty(),
            Invalid.at("Members"),
            "at least one is required"
        );
        let mut seen = HashSet::new();
        try_map_items("Members", &self.members, |member| {
            let has_exactly_one_field = member.partition.is_some() != member.peer.is_some();
            ensure!(
                has_exactly_one_field,
                Invalid,
                "exactly one of Partition and Peer is required"
            );
            ensure!(seen.insert(member), Invalid, "is listed twice");
            Ok(())
        })?;
        Ok(())
    }
}
