//! Access control for the HTTP API and DNS: from a secret to its rights, and the changes to them.

mod lockout;
pub(crate) mod managed;
pub(crate) mod table;

use std::{sync::Arc, time::SystemTime};

use self::{
    managed::Managed,
    table::{
        ANONYMOUS_ID, AclState, AclTable, BOOTSTRAP_KEY, CLUSTER_DNS_TOKEN_KEY, Indexed,
        MANAGEMENT_ID,
    },
};
use crate::{
    cluster::store::{record::key_segment, replica::Replica, writer::Writer},
    consul_api::acl::{Link, NO_SUCH, Token},
    model::{Datacenter, Partition},
    runtime::{
        error::{Result, ensure},
        secret::Secret,
        watch::Watch,
    },
    server::node::auth::{
        anonymous_secret,
        authorizer::Authorizer,
        node_tokens::{NodeTokens, TokenUse},
        not_found,
    },
};

/// How many expired tokens each change clears away.
const SWEPT_AT_ONCE: usize = 16;

pub(crate) struct Acls {
    table: Arc<AclTable>,
    replica: Arc<Replica>,
    datacenter: Datacenter,
    /// This server's name, as it stands in the key of its default and DNS tokens.
    node: String,
    /// The index of a bootstrap that may be done over.
    reset_index: Option<u64>,
}

impl Acls {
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
        })
    }

    pub(super) async fn bootstrap_index(replica: &Replica) -> Result<Option<u64>> {
        replica
            .write(|writer| {
                Ok(writer
                    .scan(BOOTSTRAP_KEY)
                    .next()
                    .map(|(_, done)| done.modify_index))
            })
            .await
    }

    /// Changes whenever anyone's rights may have.
    pub(crate) fn watch(&self) -> Watch<u64> {
        self.table.watch()
    }

    /// Those of `secret`, or else of the anonymous token; and when they expire.
    pub(crate) fn rights(
        &self,
        secret: Option<&Secret>,
    ) -> Result<(Authorizer, Option<SystemTime>)> {
        let state = &mut *self.table.state();
        let (token, _) = bearer(state, secret)?;
        let (accessor, expiry) = (token.accessor_id.clone(), token.expires_at());
        Ok((
            Authorizer::of(state.grants_of(&accessor, &self.datacenter)?),
            expiry,
        ))
    }

    pub(super) fn own_token(&self, secret: Option<&Secret>) -> Result<Indexed<Token>> {
        let state = self.table.state();
        bearer(&state, secret).map(|found| shown(found, &state))
    }

    pub(crate) fn list<T: Managed>(&self, partition: &Partition) -> Vec<Indexed<T>> {
        let state = self.table.state();
        T::all(&state)
            .values()
            .filter(|(it, _)| it.is_in(partition))
            .map(|it| shown(it, &state))
            .collect()
    }

    pub(crate) fn read<T: Managed>(&self, partition: &Partition, id: &str) -> Result<Indexed<T>> {
        let state = self.table.state();
        find(&state, partition, id).map(|found| shown(found, &state))
    }

    pub(super) fn read_named<T: Managed>(
        &self,
        partition: &Partition,
        name: &str,
    ) -> Option<Indexed<T>> {
        let state = self.table.state();
        managed::named(name, partition, &state).map(|found| shown(found, &state))
    }

    /// Replaces the one with the ID `id`, or else adds one.
    pub(crate) async fn write<T: Managed>(
        &self,
        partition: &Partition,
        id: Option<&str>,
        given: T,
    ) -> Result<Indexed<T>> {
        let written = self.change(|writer, state| {
            let old = id.map(|id| find::<T>(state, partition, id)).transpose()?;
            put(
                writer,
                &given
                    .clone()
                    .prepared(old.map(|old| &old.0), partition, state)?,
            )
        });
        self.read(partition, &written.await?)
    }

    pub(crate) async fn delete<T: Managed>(&self, partition: &Partition, id: &str) -> Result<()> {
        ensure!(
            ![MANAGEMENT_ID, ANONYMOUS_ID].contains(&id),
            Invalid,
            "what is built in cannot be deleted"
        );
        self.change(|writer, state| match find::<T>(state, partition, id) {
            Ok(_) => writer.delete(&key::<T>(id)),
            Err(_) => Ok(()),
        })
        .await
    }

    pub(super) async fn bootstrap(&self, secret: Option<Secret>) -> Result<Indexed<Token>> {
        let policies = vec![Link {
            id: MANAGEMENT_ID.into(),
            ..Link::default()
        }];
        let token = Token {
            secret,
            description: "The bootstrap token".into(),
            policies,
            ..Token::default()
        };
        let written = self.change(|writer, state| {
            if let Some(index) = writer.record(BOOTSTRAP_KEY).map(|done| done.modify_index) {
                let again = self.reset_index == Some(index);
                ensure!(
                    again,
                    Denied,
                    "Permission denied: ACL bootstrap no longer allowed (reset index: {index})"
                );
            }
            let accessor = put(
                writer,
                &token.clone().prepared(None, &Partition::default(), state)?,
            )?;
            writer.put(BOOTSTRAP_KEY, &accessor).map(|()| accessor)
        });
        self.read(&Partition::default(), &written.await?)
    }

    /// This server's default and DNS tokens.
    pub(crate) fn node_tokens(&self) -> NodeTokens {
        self.table
            .state()
            .node_tokens
            .get(&self.node)
            .cloned()
            .unwrap_or_default()
    }

    /// The token of DNS on a node that has neither a DNS nor a default token, if there is a valid one.
    pub(super) fn cluster_dns_token(&self) -> Option<Secret> {
        let state = self.table.state();
        state
            .cluster_dns_token
            .clone()
            .filter(|secret| bearer(&state, Some(secret)).is_ok())
    }

    /// The rights with which this server answers DNS queries.
    pub(crate) fn dns_rights(&self) -> Result<Authorizer> {
        let secret = self
            .node_tokens()
            .for_dns()
            .cloned()
            .or_else(|| self.cluster_dns_token());
        Ok(self.rights(secret.as_ref())?.0)
    }

    /// Sets or unsets one of this server's tokens. Unsetting that of DNS also ends the one for the whole cluster.
    pub(crate) async fn set_node_token(
        &self,
        token_use: TokenUse,
        secret: Option<Secret>,
    ) -> Result<()> {
        let key = format!("acl/node/{}", self.node);
        self.change(|writer, _| {
            if token_use == TokenUse::Dns && secret.is_none() {
                writer.delete(CLUSTER_DNS_TOKEN_KEY)?;
            }
            let tokens = writer.get::<NodeTokens>(&key)?.unwrap_or_default();
            writer.put(&key, &tokens.with(token_use, secret.clone()))
        })
        .await
    }

    /// Changes take turns, since names must be unique and links must lead somewhere.
    async fn change<T>(&self, plan: impl Fn(&mut Writer<'_>, &AclState) -> Result<T>) -> Result<T> {
        let plan = |writer: &mut Writer<'_>| {
            let state = self.table.state();
            writer.exclusive("acl");
            let mut expired = state
                .tokens
                .iter()
                .filter(|(_, (it, _))| table::has_expired(it))
                .take(SWEPT_AT_ONCE);
            expired.try_for_each(|(id, _)| writer.delete(&key::<Token>(id)))?;
            let value = plan(writer, &state)?;
            lockout::keep_a_manager(writer, &state, &self.datacenter)?;
            Ok(value)
        };
        self.replica.write(plan).await
    }
}

fn bearer<'a>(state: &'a AclState, secret: Option<&Secret>) -> Result<&'a Indexed<Token>> {
    let found = state.token_with(secret.unwrap_or(&anonymous_secret()));
    found
        .filter(|(token, _)| !table::has_expired(token))
        .ok_or_else(|| not_found("the token is deleted, expired, or of another cluster"))
}

pub(crate) fn find<'a, T: Managed>(
    state: &'a AclState,
    partition: &Partition,
    id: &str,
) -> Result<&'a Indexed<T>> {
    T::all(state)
        .get(id)
        .filter(|(it, _)| it.is_in(partition))
        .ok_or_else(|| {
            not_found(format_args!(
                "{NO_SUCH} {} with that ID in the partition {partition}",
                T::NOUN.0
            ))
        })
}

fn shown<T: Managed>((record, indexes): &Indexed<T>, state: &AclState) -> Indexed<T> {
    (record.clone().shown(state), *indexes)
}

fn put<T: Managed>(writer: &mut Writer<'_>, record: &T) -> Result<String> {
    writer
        .put(&key::<T>(record.id()), record)
        .map(|()| record.id().into())
}

pub(crate) fn key<T: Managed>(id: &str) -> String {
    format!("acl/{}/{id}", T::NOUN.0)
}
