//! ACLs for the HTTP API and DNS: resolves tokens to permissions, and manages policies, roles and
//! tokens.
//!
//! [`Acls`] is the entry point. `table` indexes the stored records in memory, `records` validates a
//! record before it is stored, and `lockout` refuses a change that would leave no management token.
//! `auth_methods` manages auth methods and their binding rules, and `login` makes tokens with them.

mod auth_methods;
mod lockout;
mod login;
pub(crate) mod records;
pub(crate) mod table;

use std::{sync::Arc, time::SystemTime};

use self::{
    login::Authenticators,
    records::AclRecord,
    table::{
        ANONYMOUS_TOKEN_ID, AclState, AclTable, BOOTSTRAP_KEY, CLUSTER_DNS_TOKEN_KEY, Indexed,
        MANAGEMENT_POLICY_ID,
    },
};
use crate::{
    cluster::store::{record::key_segment, replica::Replica, writer::Writer},
    consul_api::acl::{Link, RECORD_NOT_FOUND_TEXT, Token},
    model::{Datacenter, Partition},
    runtime::{
        error::{ErrorKind, Result, ensure},
        secret::Secret,
        watch::Watch,
    },
    server::node::auth::{
        acl_not_found, anonymous_secret,
        authorizer::Authorizer,
        node_tokens::{NodeTokens, TokenUse},
    },
};

/// Every ACL write also deletes up to this many expired tokens.
const MAX_EXPIRED_TOKENS_PER_WRITE: usize = 16;

/// The ACL system of a server that enforces ACLs.
pub(crate) struct Acls {
    table: Arc<AclTable>,
    replica: Arc<Replica>,
    datacenter: Datacenter,
    /// This server's node name, lowercased and escaped as it appears in the store key of the
    /// server's default and DNS tokens.
    node: String,
    /// If this equals the index of the last bootstrap, the ACLs may be bootstrapped again.
    reset_index: Option<u64>,
    authenticators: Authenticators,
}

impl Acls {
    /// Loads the ACL records from `replica`, for the server named `node`.
    pub(crate) fn open(
        replica: &Arc<Replica>,
        datacenter: &Datacenter,
        node: &str,
        reset_index: Option<u64>,
    ) -> Result<Self> {
        let table = Arc::new(AclTable::new()?);
        replica.attach(table.clone())?;
        let node = key_segment(&node.to_ascii_lowercase()).to_string();
        Ok(Self {
            table,
            replica: replica.clone(),
            datacenter: datacenter.clone(),
            node,
            reset_index,
            authenticators: Authenticators::default(),
        })
    }

    /// Returns the index at which the ACLs were bootstrapped, or `None` if they never were.
    pub(super) async fn bootstrap_index(replica: &Replica) -> Result<Option<u64>> {
        replica
            .write(|writer| {
                Ok(writer
                    .scan(BOOTSTRAP_KEY)
                    .next()
                    .map(|(_, record)| record.modify_index))
            })
            .await
    }

    /// Watches a counter that increases whenever the permissions of the token `secret` may have
    /// changed. `None` stands for any token.
    pub(crate) fn watch(&self, secret: Option<&Secret>) -> Watch<u64> {
        self.table.watch(secret)
    }

    /// Returns the permissions of the token `secret` and the time at which the token expires.
    /// A `secret` of `None` means the anonymous token.
    pub(crate) fn resolve_token(
        &self,
        secret: Option<&Secret>,
    ) -> Result<(Authorizer, Option<SystemTime>)> {
        let state = &mut *self.table.state();
        let token = &find_valid_token(state, secret)?.record;
        let accessor = token.accessor_id.clone();
        let expiry = token.expires_at();
        Ok((
            Authorizer::from_grants(state.grants_of(&accessor, &self.datacenter)?),
            expiry,
        ))
    }

    /// Returns the record of the token `secret`, or of the anonymous token if `secret` is `None`.
    pub(super) fn self_token(&self, secret: Option<&Secret>) -> Result<Indexed<Token>> {
        let state = self.table.state();
        find_valid_token(&state, secret).map(|stored| with_current_links(stored, &state))
    }

    pub(crate) fn list<T: AclRecord>(&self, partition: &Partition) -> Vec<Indexed<T>> {
        let state = self.table.state();
        T::all(&state)
            .values()
            .filter(|stored| stored.record.is_in(partition))
            .map(|stored| with_current_links(stored, &state))
            .collect()
    }

    pub(crate) fn read<T: AclRecord>(&self, partition: &Partition, id: &str) -> Result<Indexed<T>> {
        let state = self.table.state();
        find_by_id(&state, partition, id).map(|stored| with_current_links(stored, &state))
    }

    pub(super) fn read_by_name<T: AclRecord>(
        &self,
        partition: &Partition,
        name: &str,
    ) -> Option<Indexed<T>> {
        let state = self.table.state();
        records::find_by_name(name, partition, &state)
            .map(|stored| with_current_links(stored, &state))
    }

    /// Replaces the record `id`, or creates a record if `id` is `None`. Returns the stored record.
    pub(crate) async fn write<T: AclRecord>(
        &self,
        partition: &Partition,
        id: Option<&str>,
        record: T,
    ) -> Result<Indexed<T>> {
        let written = self.write_exclusively(|writer, state| {
            let old = id
                .map(|id| find_by_id::<T>(state, partition, id))
                .transpose()?;
            let old = old.map(|old| &old.record);
            let new = record.clone().prepare_for_store(old, partition, state)?;
            put_record(writer, &new)
        });
        self.read(partition, &written.await?)
    }

    /// Deletes the record `id`. Succeeds if there is no such record.
    pub(crate) async fn delete<T: AclRecord>(&self, partition: &Partition, id: &str) -> Result<()> {
        ensure!(
            ![MANAGEMENT_POLICY_ID, ANONYMOUS_TOKEN_ID].contains(&id),
            Invalid,
            "this policy or token is built in, and cannot be deleted"
        );
        self.write_exclusively(
            |writer, state| match find_by_id::<T>(state, partition, id) {
                Ok(_) => writer.delete(&record_key::<T>(id)),
                Err(_) => Ok(()),
            },
        )
        .await
    }

    /// Creates the first management token, with `secret` if one is given. This works only once,
    /// unless the server's `reset_index` equals the index of the last bootstrap.
    pub(super) async fn bootstrap(&self, secret: Option<Secret>) -> Result<Indexed<Token>> {
        self.create_first_token(secret, None).await
    }

    /// Like [`bootstrap`](Self::bootstrap), with a secret from the server's own settings. As in
    /// Consul, that secret need not be a UUID. Returns `None` if the ACLs have been bootstrapped.
    pub(super) async fn bootstrap_from_settings(
        &self,
        secret: &Secret,
    ) -> Result<Option<Indexed<Token>>> {
        ensure!(
            !secret.expose().is_empty() && *secret != anonymous_secret(),
            Invalid,
            "the initial management token must be a secret of your own, such as a random UUID"
        );
        if self.table.state().token_by_secret(secret).is_some() {
            return Ok(None);
        }
        match self.create_first_token(None, Some(secret)).await {
            Err(error) if error.kind() == ErrorKind::Denied => Ok(None),
            created => created.map(Some),
        }
    }

    /// `secret` is validated as that of any new token is, and `unchecked_secret` is not.
    async fn create_first_token(
        &self,
        secret: Option<Secret>,
        unchecked_secret: Option<&Secret>,
    ) -> Result<Indexed<Token>> {
        let policies = vec![Link {
            id: MANAGEMENT_POLICY_ID.into(),
            ..Link::default()
        }];
        let token = Token {
            secret,
            description: "The bootstrap token".into(),
            policies,
            ..Token::default()
        };
        let written = self.write_exclusively(|writer, state| {
            if let Some(index) = writer
                .record(BOOTSTRAP_KEY)
                .map(|record| record.modify_index)
            {
                let is_reset = self.reset_index == Some(index);
                ensure!(
                    is_reset,
                    Denied,
                    "Permission denied: ACL bootstrap no longer allowed (reset index: {index})"
                );
            }
            let mut token = token
                .clone()
                .prepare_for_store(None, &Partition::default(), state)?;
            token.secret = unchecked_secret.cloned().or(token.secret);
            let accessor = put_record(writer, &token)?;
            writer.put(BOOTSTRAP_KEY, &accessor).map(|()| accessor)
        });
        self.read(&Partition::default(), &written.await?)
    }

    /// Returns this server's default token, which applies to requests that have no token, and its
    /// DNS token, which applies to DNS queries.
    pub(crate) fn node_tokens(&self) -> NodeTokens {
        self.table
            .state()
            .node_tokens
            .get(&self.node)
            .cloned()
            .unwrap_or_default()
    }

    /// Returns the cluster-wide DNS token, if an earlier release has stored one that is still
    /// valid. A node uses it for DNS queries when it has neither a DNS token nor a default token.
    pub(super) fn cluster_dns_token(&self) -> Option<Secret> {
        let state = self.table.state();
        state
            .cluster_dns_token
            .clone()
            .filter(|secret| find_valid_token(&state, Some(secret)).is_ok())
    }

    /// Returns the permissions with which this server answers DNS queries.
    pub(crate) fn dns_authorizer(&self) -> Result<Authorizer> {
        let secret = self
            .node_tokens()
            .for_dns()
            .cloned()
            .or_else(|| self.cluster_dns_token());
        let (authorizer, _) = self.resolve_token(secret.as_ref())?;
        Ok(authorizer)
    }

    /// Sets or unsets this server's default or DNS token. Unsetting the DNS token also deletes the
    /// cluster-wide DNS token.
    pub(crate) async fn set_node_token(
        &self,
        token_use: TokenUse,
        secret: Option<Secret>,
    ) -> Result<()> {
        let current = self.node_tokens();
        if secret.is_some() && current.clone().with_token(token_use, secret.clone()) == current {
            return Ok(());
        }
        let key = format!("acl/node/{}", self.node);
        self.write_exclusively(|writer, _| {
            if token_use == TokenUse::Dns && secret.is_none() {
                writer.delete(CLUSTER_DNS_TOKEN_KEY)?;
            }
            let tokens = writer.get::<NodeTokens>(&key)?.unwrap_or_default();
            writer.put(&key, &tokens.with_token(token_use, secret.clone()))
        })
        .await
    }

    /// Commits `plan`, and deletes some expired tokens in the same write. Refuses a change that
    /// would leave no management token.
    ///
    /// ACL writes are serialised across all servers, because names must be unique and links must
    /// point to existing records.
    async fn write_exclusively<T: Send>(
        &self,
        plan: impl Fn(&mut Writer<'_>, &AclState) -> Result<T> + Sync,
    ) -> Result<T> {
        let plan = |writer: &mut Writer<'_>| {
            let state = self.table.state();
            writer.exclusive("acl");
            for id in state.expired_tokens().take(MAX_EXPIRED_TOKENS_PER_WRITE) {
                writer.delete(&record_key::<Token>(id))?;
            }
            let value = plan(writer, &state)?;
            lockout::check_no_lockout(writer, &state, &self.datacenter)?;
            Ok(value)
        };
        self.replica.write(plan).await
    }
}

/// Returns the unexpired token that has `secret`, or the anonymous token if `secret` is `None`.
fn find_valid_token<'a>(
    state: &'a AclState,
    secret: Option<&Secret>,
) -> Result<&'a Indexed<Token>> {
    let stored = state.token_by_secret(secret.unwrap_or(&anonymous_secret()));
    stored
        .filter(|token| !table::has_expired(&token.record))
        .ok_or_else(|| acl_not_found("the token is deleted, expired, or from another cluster"))
}

/// Returns the policy, role or token `id`. Fails if `partition` has no such record.
pub(crate) fn find_by_id<'a, T: AclRecord>(
    state: &'a AclState,
    partition: &Partition,
    id: &str,
) -> Result<&'a Indexed<T>> {
    T::all(state)
        .get(id)
        .filter(|stored| stored.record.is_in(partition))
        .ok_or_else(|| {
            acl_not_found(format_args!(
                "{RECORD_NOT_FOUND_TEXT} {} with that ID in the partition {partition}",
                T::noun()
            ))
        })
}

/// Returns a copy of `stored` for a response. See [`AclRecord::with_current_links`].
fn with_current_links<T: AclRecord>(stored: &Indexed<T>, state: &AclState) -> Indexed<T> {
    stored
        .clone()
        .map(|record| record.with_current_links(state))
}

/// Writes `record` and returns its ID.
fn put_record<T: AclRecord>(writer: &mut Writer<'_>, record: &T) -> Result<String> {
    writer
        .put(&record_key::<T>(record.id()), record)
        .map(|()| record.id().into())
}

/// Returns the store key of the policy, role or token `id`.
pub(crate) fn record_key<T: AclRecord>(id: &str) -> String {
    format!("acl/{}/{id}", T::noun())
}
