//! Refuses an ACL change that would leave nobody able to manage the cluster's ACLs.
//!
//! Here, a *management token* is a token that may write the default partition's ACLs and never
//! expires.

use std::collections::HashMap;

use super::table::{AclChange, AclState, Indexed};
use crate::{
    cluster::store::{record::Record, replica::Update, writer::Writer},
    consul_api::acl::{Role, Token},
    model::{Datacenter, Partition},
    runtime::error::{Result, ensure},
    server::node::auth::{
        authorizer::Authorizer,
        grants::Grants,
        rules::{AclRule, Level, Resource},
    },
};

/// The ACLs as they would be after `changes`.
struct AclPreview<'a> {
    state: &'a AclState,
    datacenter: &'a Datacenter,
    /// The pending changes, by record ID.
    changes: HashMap<String, AclChange>,
}

/// Fails if the cluster has a management token now, but would have none after the pending writes of
/// `writer`. The writes may change the token itself, or one of its roles or policies.
pub(super) fn check_no_lockout(
    writer: &Writer<'_>,
    state: &AclState,
    datacenter: &Datacenter,
) -> Result<()> {
    let mut changes = HashMap::new();
    for (key, old, new) in writer.replaced() {
        let record = new.map(|payload| Record {
            payload: payload.clone(),
            ..old.clone()
        });
        let update = Update {
            key: key.into(),
            record,
        };
        changes.extend(AclChange::parse(&update)?.map(|(id, change)| (id.to_owned(), change)));
    }
    if changes.is_empty() {
        return Ok(());
    }
    let before = AclPreview {
        state,
        datacenter,
        changes: HashMap::new(),
    };
    let after = AclPreview {
        state,
        datacenter,
        changes,
    };
    ensure!(
        after.has_management_token() || !before.has_management_token(),
        Conflict,
        "this would leave no token that may write ACLs and does not expire; create another \
         management token first"
    );
    Ok(())
}

impl AclPreview<'_> {
    fn has_management_token(&self) -> bool {
        let is_management = |id: &&String| {
            self.token(id).is_some_and(|token| {
                token.partition.is_default()
                    && token.expires_at().is_none()
                    && self.can_write_acls(token)
            })
        };
        let hint = self.state.management_hint.take();
        let found = hint
            .iter()
            .chain(self.state.tokens.keys())
            .find(is_management);
        self.state.management_hint.replace(found.cloned());
        found.is_some()
    }

    fn can_write_acls(&self, token: &Token) -> bool {
        let roles = token.roles.iter().filter_map(|link| self.role(&link.id));
        let policies = token
            .policies
            .iter()
            .chain(roles.flat_map(|role| &role.policies));
        let rules = policies.filter_map(|link| self.rules(&link.id)).flatten();
        let acl_rules: Vec<_> = rules
            .filter(|(subject, _)| subject.resource == Resource::Acl)
            .cloned()
            .collect();
        !acl_rules.is_empty()
            && Authorizer::from_grants(Grants::new(&token.partition, acl_rules).into()).allows(
                Level::Write,
                Resource::Acl.in_partition(&Partition::default()),
            )
    }

    fn token(&self, id: &str) -> Option<&Token> {
        let indexed = match self.changes.get(id) {
            Some(AclChange::Token(changed)) => changed.as_ref(),
            _ => self.state.tokens.get(id),
        };
        indexed.map(|token| &token.record)
    }

    fn role(&self, id: &str) -> Option<&Role> {
        let indexed = match self.changes.get(id) {
            Some(AclChange::Role(changed)) => changed.as_ref(),
            _ => self.state.roles.get(id),
        };
        indexed.map(|role| &role.record)
    }

    /// Returns the rules of the policy `id`, if that policy applies in this datacenter.
    fn rules(&self, id: &str) -> Option<&[AclRule]> {
        let (Indexed { record: policy, .. }, rules) = match self.changes.get(id) {
            Some(AclChange::Policy(changed)) => {
                changed.as_ref().map(|(policy, rules)| (policy, rules))?
            }
            _ => (self.state.policies.get(id)?, self.state.rules.get(id)?),
        };
        let applies = policy.datacenters.is_empty()
            || policy
                .datacenters
                .iter()
                .any(|name| *self.datacenter == name.as_str());
        applies.then_some(rules)
    }
}
