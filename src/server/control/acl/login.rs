//! Exchanges a JWT for an ACL token, and ends such a token again.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use serde_json::json;

use super::{
    Acls,
    auth_methods::{MAX_TOKEN_TTL, method_id},
    put_record,
    records::{AclRecord, find_by_name},
    table::{AclState, Indexed},
};
use crate::{
    consul_api::{
        acl::{NodeIdentity, Role, Token},
        login::{AuthMethod, BindingRule, LoginRequest},
    },
    model::{Partition, Period, is_default},
    runtime::{
        error::{Result, ensure, error},
        secret::Secret,
    },
    server::control::authenticate::{
        Authenticator,
        binding::{Binding, CompiledRule},
    },
};

/// The most tokens that logins through one method may hold with the same permissions. Without a limit,
/// one JWT could fill the store. Each instance of a service holds two tokens at a time.
const MAX_TOKENS_PER_IDENTITY: usize = 20_000;
const MAX_LABEL_BYTES: usize = 512;

/// The auth methods that have been used, by ID, each with the index at which it was last written.
/// They are kept for the sake of their fetched keys and their connections.
#[derive(Default)]
pub(super) struct Authenticators(Mutex<HashMap<String, (u64, Arc<Authenticator>)>>);

/// How many tokens from a login there are for each combination of method and permissions.
#[derive(Default)]
pub(super) struct LoginCounts(HashMap<String, usize>);

impl Acls {
    pub(crate) async fn log_in(
        &self,
        partition: &Partition,
        request: &LoginRequest,
    ) -> Result<Indexed<Token>> {
        let stored = self.auth_method(partition, &request.auth_method);
        let stored = stored.map_err(|cause| error!(Denied, "Permission denied: {cause}"))?;
        let method = &stored.record;
        let description = describe(request)?;
        let authenticator = self.authenticator(&stored)?;
        let claims = authenticator.authenticate(&request.bearer_token).await?;
        let rules = Vec::from_iter(
            self.table
                .state()
                .rules_of(partition, &method.name)
                .cloned(),
        );
        let claim_names = Authenticator::claim_names(method)?;
        let mut bindings = Vec::new();
        for rule in &rules {
            bindings.extend(CompiledRule::new(&rule.record, &claim_names)?.apply(&claims)?);
        }

        let writing = self.write_exclusively(|writer, state| {
            // The token must not come from a method or a rule that has been withdrawn meanwhile.
            let is_same_method = state.auth_method(partition, &method.name).is_ok_and(|now| now.modify_index == stored.modify_index);
            let index = |rule: &Indexed<BindingRule>| rule.modify_index;
            let has_same_rules = state.rules_of(partition, &method.name).map(index).eq(rules.iter().map(index));
            ensure!(
                is_same_method && has_same_rules,
                Unavailable,
                "the auth method has changed during the login; try again"
            );
            let token = Token {
                description: description.clone(),
                expires_in: method
                    .max_token_ttl
                    .filter(|ttl| !is_default(ttl))
                    .or(Some(Period(MAX_TOKEN_TTL))),
                local: true,
                ..self.grant(&bindings, partition, state)?
            };
            let token = Token {
                auth_method: method.name.clone(),
                ..token.prepare_for_store(None, partition, state)?
            };
            ensure!(
                state.login_counts.of(&token) < MAX_TOKENS_PER_IDENTITY,
                Denied,
                "Permission denied: there are {MAX_TOKENS_PER_IDENTITY} tokens with these permissions \
                 already; log in less often, or log out"
            );
            put_record(writer, &token)
        });
        self.read(partition, &writing.await?)
    }

    /// Deletes the token `secret`, which must come from a login, and returns it.
    pub(crate) async fn log_out(&self, secret: &Secret) -> Result<Token> {
        let token = self.self_token(Some(secret))?.record;
        ensure!(
            !token.auth_method.is_empty(),
            Denied,
            "Permission denied: only a token from a login can log out"
        );
        self.delete::<Token>(&token.partition, &token.accessor_id)
            .await?;
        Ok(token)
    }

    /// Returns a token with the permissions of `bindings`. As in Consul, a role that does not exist
    /// is left out.
    fn grant(
        &self,
        bindings: &[Binding],
        partition: &Partition,
        state: &AclState,
    ) -> Result<Token> {
        let mut token = Token::default();
        for binding in bindings {
            match binding {
                Binding::Service(name) => token.service_identities.push(name.as_str().into()),
                Binding::Node(name) => token
                    .node_identities
                    .push(NodeIdentity::new(name, self.datacenter.as_str())),
                Binding::Role(name) if find_by_name::<Role>(name, partition, state).is_some() => {
                    token.roles.push(name.as_str().into());
                }
                Binding::Role(_) => {}
            }
        }
        ensure!(
            !is_default(&token),
            Denied,
            "Permission denied: the JWT is valid, but no binding rule grants it anything"
        );
        Ok(token)
    }

    fn authenticator(&self, method: &Indexed<AuthMethod>) -> Result<Arc<Authenticator>> {
        let id = method_id(&method.record.partition, &method.record.name);
        let mut known = self.authenticators.0.lock();
        if let Some((index, authenticator)) = known.get(&id)
            && *index == method.modify_index
        {
            return Ok(authenticator.clone());
        }
        let authenticator = Arc::new(Authenticator::new(&method.record)?);
        known.retain(|id, _| self.table.state().auth_methods.contains_key(id));
        known.insert(id, (method.modify_index, authenticator.clone()));
        Ok(authenticator)
    }
}

impl LoginCounts {
    pub(super) fn add(&mut self, token: &Token) {
        if let Some(key) = Self::key(token) {
            *self.0.entry(key).or_default() += 1;
        }
    }

    pub(super) fn remove(&mut self, token: &Token) {
        if let Some(key) = Self::key(token)
            && let Some(count @ 2..) = self.0.remove(&key)
        {
            self.0.insert(key, count - 1);
        }
    }

    fn of(&self, token: &Token) -> usize {
        Self::key(token)
            .and_then(|key| self.0.get(&key).copied())
            .unwrap_or(0)
    }

    fn key(token: &Token) -> Option<String> {
        (!token.auth_method.is_empty()).then(|| {
            let method = method_id(&token.partition, &token.auth_method);
            json!([
                method,
                token.service_identities,
                token.node_identities,
                token.roles
            ])
            .to_string()
        })
    }
}

/// Returns the description of a new token. Consul's tools look for the labels in this form.
fn describe(request: &LoginRequest) -> Result<String> {
    let labels = json!(request.meta).to_string();
    ensure!(
        labels.len() <= MAX_LABEL_BYTES,
        TooLarge.at("Meta"),
        "is over {MAX_LABEL_BYTES} bytes"
    );
    Ok(if request.meta.is_empty() {
        "token created via login".into()
    } else {
        format!("token created via login: {labels}")
    })
}

#[cfg(test)]
mod tests {
    use super::{LoginCounts, Token};

    #[test]
    fn tokens_are_counted_by_their_method_and_their_permissions() {
        let token = |method: &str, service: &str| Token {
            auth_method: method.into(),
            service_identities: vec![service.into()],
            ..Token::default()
        };
        let [web, db, other_method, made_by_hand] =
            [("sso", "web"), ("sso", "db"), ("k8s", "web"), ("", "web")]
                .map(|(method, service)| token(method, service));
        let mut counts = LoginCounts::default();
        for token in [&web, &web, &web, &db, &made_by_hand] {
            counts.add(token);
        }
        counts.remove(&web);
        assert_eq!(
            [&web, &db, &other_method, &made_by_hand].map(|token| counts.of(token)),
            [2, 1, 0, 0]
        );
        for token in [&web, &web, &db] {
            counts.remove(token);
        }
        assert!(counts.0.is_empty());
    }
}
