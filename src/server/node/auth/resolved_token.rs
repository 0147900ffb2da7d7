//! A token's rights as a server hands them to an agent, which then decides for itself.

use std::{sync::Arc, time::SystemTime};

use serde::{Deserialize, Serialize};

use super::{authorizer::Authorizer, grants::Grants, not_found, rules::AclRule};
use crate::{
    model::Partition,
    runtime::{clock, error::Result},
};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct ResolvedToken {
    /// The token's partition and rules, or `None` if the cluster has no ACLs.
    grants: Option<(Partition, Arc<[AclRule]>)>,
    expires: Option<SystemTime>,
    /// Whether the cluster keeps its keys and its policy from other local users, for want of ACLs.
    #[serde(default = "assume_owner_only")]
    owner_only: bool,
}

impl ResolvedToken {
    pub(crate) fn of(authorizer: &Authorizer, expires: Option<SystemTime>) -> Self {
        Self {
            grants: authorizer.grants.as_ref().map(|grants| {
                (
                    grants.token_partition.clone(),
                    grants.rules.as_slice().into(),
                )
            }),
            expires,
            owner_only: authorizer.local_user.is_some(),
        }
    }

    pub(crate) fn is_unlimited(&self) -> bool {
        self.grants.is_none()
    }

    pub(crate) fn rights(&self) -> Result<Authorizer> {
        match &self.grants {
            _ if self.expires.is_some_and(|expiry| expiry <= clock::now()) => {
                Err(not_found("the token has expired"))
            }
            Some((partition, rules)) => Ok(Authorizer::of(Arc::new(Grants::new(
                partition,
                rules.iter().cloned(),
            )))),
            None if self.owner_only => Ok(Authorizer::OWNER_ONLY),
            None => Ok(Authorizer::UNLIMITED),
        }
    }
}

/// Rights that an agent has stored without this field stay on the safe side until a server is asked again.
fn assume_owner_only() -> bool {
    true
}
