//! Stores auth methods and their binding rules.

use std::{collections::BTreeMap, time::Duration};

use super::{
    Acls, record_key,
    records::{AclRecord, assign_id, validate_description, validate_name},
    table::{AclState, Indexed},
};
use crate::{
    consul_api::{
        acl::Token,
        login::{AuthMethod, BindingRule},
    },
    model::Partition,
    runtime::error::{Quoted, Result, ensure, error},
    server::control::authenticate::{Authenticator, binding::CompiledRule},
};

/// The longest and the default lifetime of a token from a login. A proxy renews its token after half
/// of this time, and so can outlast an outage of the servers at least as long as its certificate can.
pub(super) const MAX_TOKEN_TTL: Duration = Duration::from_secs(24 * 3600);
const MAX_CONFIG_BYTES: usize = 256 << 10;
/// Every login applies all the rules of its method.
const MAX_RULES_PER_METHOD: usize = 1024;
/// How many of a method's rules and tokens one write deletes. etcd limits a write's operations.
const MAX_DELETIONS_PER_WRITE: usize = 32;

impl Acls {
    pub(crate) fn auth_methods(&self, partition: &Partition) -> Vec<Indexed<AuthMethod>> {
        let state = self.table.state();
        let methods = state.auth_methods.values();
        methods
            .filter(|method| method.record.partition == *partition)
            .cloned()
            .collect()
    }

    pub(crate) fn auth_method(
        &self,
        partition: &Partition,
        name: &str,
    ) -> Result<Indexed<AuthMethod>> {
        self.table.state().auth_method(partition, name).cloned()
    }

    /// Stores `method`, which must exist if `is_update` is true, and must otherwise be new.
    pub(crate) async fn write_auth_method(
        &self,
        partition: &Partition,
        method: AuthMethod,
        is_update: bool,
    ) -> Result<Indexed<AuthMethod>> {
        let method = AuthMethod {
            partition: partition.clone(),
            ..method
        };
        validate(&method)?;
        Authenticator::new(&method)?;
        let claim_names = Authenticator::claim_names(&method)?;
        let writing = self.write_exclusively(|writer, state| {
            let old = state.auth_method(partition, &method.name);
            if is_update {
                ensure!(
                    old?.record.kind == method.kind,
                    Invalid.at("Type"),
                    "cannot be changed"
                );
            } else {
                ensure!(
                    old.is_err(),
                    Conflict.at("Name"),
                    "an auth method called {} already exists",
                    Quoted(&method.name)
                );
            }
            for Indexed { record: rule, .. } in state.rules_of(partition, &method.name) {
                CompiledRule::new(rule, &claim_names).map_err(|cause| {
                    error!(
                        Conflict,
                        "this would break the binding rule {}: {cause}", rule.id
                    )
                })?;
            }
            writer.put(&method_key(partition, &method.name), &method)
        });
        writing.await?;
        self.auth_method(partition, &method.name)
    }

    /// Deletes an auth method with its binding rules and its tokens. The rules go first, which ends
    /// the logins, and the method goes last, so that a deletion which was cut short can be repeated.
    pub(crate) async fn delete_auth_method(&self, partition: &Partition, name: &str) -> Result<()> {
        let delete_some = || {
            self.write_exclusively(|writer, state| {
                if state.auth_method(partition, name).is_err() {
                    return Ok(true);
                }
                let rules = state
                    .rules_of(partition, name)
                    .map(|rule| record_key::<BindingRule>(&rule.record.id));
                let tokens = state
                    .tokens
                    .iter()
                    .filter(|(_, Indexed { record: token, .. })| {
                        token.partition == *partition
                            && token.auth_method.eq_ignore_ascii_case(name)
                    });
                let keys = rules.chain(tokens.map(|(id, _)| record_key::<Token>(id)));
                let mut keys = keys.chain([method_key(partition, name)]);
                for key in keys.by_ref().take(MAX_DELETIONS_PER_WRITE) {
                    writer.delete(&key)?;
                }
                Ok(keys.next().is_none())
            })
        };
        while !delete_some().await? {}
        Ok(())
    }
}

impl AclState {
    pub(super) fn auth_method(
        &self,
        partition: &Partition,
        name: &str,
    ) -> Result<&Indexed<AuthMethod>> {
        // The name is not quoted, because a client may have put its JWT in the wrong field.
        let not_found = || {
            error!(
                NotFound,
                "there is no auth method of that name in the partition {partition}"
            )
        };
        self.auth_methods
            .get(&method_id(partition, name))
            .ok_or_else(not_found)
    }

    pub(super) fn rules_of(
        &self,
        partition: &Partition,
        method: &str,
    ) -> impl Iterator<Item = &Indexed<BindingRule>> {
        let rules = self.binding_rules.values();
        rules.filter(move |rule| rule.record.is_in(partition) && rule.record.is_of_method(method))
    }
}

impl AclRecord for BindingRule {
    fn all(state: &AclState) -> &BTreeMap<String, Indexed<Self>> {
        &state.binding_rules
    }

    fn name(&self) -> Option<&str> {
        None
    }

    fn partition(&self) -> &Partition {
        &self.partition
    }

    fn prepare_for_store(
        mut self,
        old: Option<&Self>,
        partition: &Partition,
        state: &AclState,
    ) -> Result<Self> {
        validate_description(&self.description)?;
        if let Some(old) = old {
            let is_same_method = self.auth_method.is_empty() || old.is_of_method(&self.auth_method);
            ensure!(
                is_same_method,
                Invalid.at("AuthMethod"),
                "cannot be changed"
            );
            self.auth_method.clone_from(&old.auth_method);
        }
        let method = state.auth_method(partition, &self.auth_method);
        let method = &method
            .map_err(|cause| error!(Invalid, "{cause}").at("AuthMethod"))?
            .record;
        ensure!(
            old.is_some() || state.rules_of(partition, &method.name).count() < MAX_RULES_PER_METHOD,
            TooLarge,
            "an auth method may have at most {MAX_RULES_PER_METHOD} binding rules"
        );
        CompiledRule::new(&self, &Authenticator::claim_names(method)?)?;
        Ok(Self {
            id: assign_id(&self, old)?,
            auth_method: method.name.clone(),
            partition: partition.clone(),
            ..self
        })
    }

    fn is_of_method(&self, method: &str) -> bool {
        self.auth_method.eq_ignore_ascii_case(method)
    }
}

fn validate(method: &AuthMethod) -> Result<()> {
    validate_name(&method.name)?;
    validate_description(&method.description)?;
    validate_description(&method.display_name)?;
    ensure!(
        ["", "local", "global"].contains(&method.token_locality.as_str()),
        Invalid.at("TokenLocality"),
        "must be local or global"
    );
    let ttl = method.max_token_ttl.unwrap_or_default().0;
    ensure!(
        ttl.is_zero() || (Duration::from_secs(1)..=MAX_TOKEN_TTL).contains(&ttl),
        Invalid.at("MaxTokenTTL"),
        "must be from 1s to 24h"
    );
    ensure!(
        method.config.is_object() || method.config.is_null(),
        Invalid.at("Config"),
        "must be one object"
    );
    ensure!(
        method.config.to_string().len() <= MAX_CONFIG_BYTES,
        TooLarge.at("Config"),
        "is over {} KiB",
        MAX_CONFIG_BYTES >> 10
    );
    Ok(())
}

/// Returns the ID under which an auth method is stored. A partition's name has no dot.
pub(super) fn method_id(partition: &Partition, name: &str) -> String {
    format!("{partition}.{}", name.to_ascii_lowercase())
}

fn method_key(partition: &Partition, name: &str) -> String {
    format!("acl/auth-method/{}", method_id(partition, name))
}
