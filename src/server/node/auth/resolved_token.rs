//! A token's permissions, in the form in which a server sends them to an agent. The agent then
//! authorizes requests itself.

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
    /// Whether the cluster has no ACLs, and therefore keeps other local users from getting private
    /// keys or changing who has access.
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

    /// Returns whether the cluster has no ACLs, so that no rule restricts the token.
    pub(crate) fn is_unlimited(&self) -> bool {
        self.grants.is_none()
    }

    /// Builds the token's authorizer. Fails if the token has expired.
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

/// The default for a stored token that lacks the `owner_only` field. The agent assumes the stricter
/// value until it resolves the token again.
fn assume_owner_only() -> bool {
    true
}
