//! A token's permissions, in the form in which a server sends them to an agent. The agent then
//! authorizes requests itself.

use std::{sync::Arc, time::SystemTime};

use serde::{Deserialize, Serialize};

use super::{acl_not_found, authorizer::Authorizer, grants::Grants, rules::AclRule};
use crate::{
    model::Partition,
    runtime::{clock, error::Result},
};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct ResolvedToken {
    /// The token's partition and rules, or `None` if the cluster has no ACLs.
    grants: Option<(Partition, Arc<[AclRule]>)>,
    pub(crate) expires: Option<SystemTime>,
    /// Whether only the Unix user `root` and the user that runs the server or agent may get private
    /// keys or change who has access. This can be true only in a cluster without ACLs.
    #[serde(default = "assume_owner_only")]
    owner_only: bool,
}

impl ResolvedToken {
    pub(crate) fn new(authorizer: &Authorizer, expires: Option<SystemTime>) -> Self {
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
    pub(crate) fn acls_disabled(&self) -> bool {
        self.grants.is_none()
    }

    /// Builds the token's authorizer. Fails if the token has expired.
    pub(crate) fn authorizer(&self) -> Result<Authorizer> {
        match &self.grants {
            _ if self.expires.is_some_and(|expiry| expiry <= clock::now()) => {
                Err(acl_not_found("the token has expired"))
            }
            Some((partition, rules)) => Ok(Authorizer::from_grants(Arc::new(Grants::new(
                partition,
                rules.iter().cloned(),
            )))),
            None if self.owner_only => Ok(Authorizer::OWNER_ONLY),
            None => Ok(Authorizer::ALLOW_ALL),
        }
    }
}

/// The default for a stored token that lacks the `owner_only` field. The agent assumes the stricter
/// value until it resolves the token again.
fn assume_owner_only() -> bool {
    true
}
