//! `sameness-group`.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use crate::{
    model::{
        is_default,
        key::Scope,
        name::{Partition, PeerName},
    },
    runtime::error::{Result, each, ensure},
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct SamenessGroup {
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) default_for_failover: bool,
    #[serde(skip_serializing_if = "is_default")]
    include_local: bool,
    members: Vec<GroupMember>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct GroupMember {
    #[serde(skip_serializing_if = "is_default")]
    partition: Option<Partition>,
    #[serde(skip_serializing_if = "is_default")]
    peer: Option<PeerName>,
}

impl SamenessGroup {
    /// The members in order, for a group that is defined in `home`.
    pub(crate) fn members<'a>(
        &'a self,
        entry_partition: &'a Partition,
    ) -> impl Iterator<Item = Scope> + 'a {
        let local = self
            .include_local
            .then(|| Scope::new(entry_partition.clone(), None));
        let listed = self.members.iter().map(|GroupMember { partition, peer }| {
            Scope::new(
                partition.as_ref().unwrap_or(entry_partition).clone(),
                peer.clone(),
            )
        });
        local.into_iter().chain(listed)
    }

    /// The group without its peers, and without the partitions that are not among `kept`.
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

    pub(super) fn warning(&self, entry_partition: &Partition) -> Option<String> {
        let has_local = self
            .members(entry_partition)
            .any(|member| member.peer.is_none() && member.partition == *entry_partition);
        (self.default_for_failover && !has_local).then(|| {
            "with DefaultForFailover and without IncludeLocal, calls never stay in this partition".into()
        })
    }

    pub(super) fn validate(&self) -> Result<()> {
        ensure!(
            self.include_local || !self.members.is_empty(),
            Invalid.at("Members"),
            "at least one is required"
        );
        let mut seen = HashSet::new();
        each("Members", &self.members, |member| {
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
