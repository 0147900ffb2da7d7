//! The in-memory index of the stored policies, roles and tokens.
//!
//! ```text
//! acl/policy/<id>        a policy
//! acl/role/<id>          a role
//! acl/token/<accessor>   a token
//! acl/auth-method/<id>   an auth method, whose ID is made of its partition and its name
//! acl/binding-rule/<id>  a binding rule
//! acl/bootstrap          the accessor ID of the bootstrap token
//! acl/node/<name>        the default and DNS tokens of one server
//! acl/default-token      the cluster-wide DNS token; read, but no longer written
//! ```
//!
//! Despite its name, `acl/default-token` applies only to DNS queries, and it exists only in a store
//! that an earlier version wrote. A node uses it if the node has neither a DNS token nor a default
//! token of its own.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::SystemTime,
};

use parking_lot::{Mutex, MutexGuard};
use serde::Serialize;

use super::{login::LoginCounts, records::AclRecord};
use crate::{
    cluster::store::{
        record::Record,
        replica::{Table, Update},
    },
    consul_api::{
        acl::{Link, Policy, Role, Token},
        login::{AuthMethod, BindingRule},
    },
    model::{Datacenter, Partition},
    runtime::{
        clock,
        error::{Result, ensure},
        secret::Secret,
        watch::{Batch, Topics, Watch},
    },
    server::node::auth::{
        ANONYMOUS_SECRET, grants::Grants, node_tokens::NodeTokens, rules, rules::AclRule,
    },
};

/// The ID of the built-in `global-management` policy.
pub(super) const MANAGEMENT_POLICY_ID: &str = "00000000-0000-0000-0000-000000000001";
/// The accessor ID of the built-in anonymous token.
pub(super) const ANONYMOUS_TOKEN_ID: &str = "00000000-0000-0000-0000-000000000002";
pub(super) const BOOTSTRAP_KEY: &str = "acl/bootstrap";
pub(super) const CLUSTER_DNS_TOKEN_KEY: &str = "acl/default-token";

/// The most rules that one token may have, through all of its policies, roles and identities.
const MAX_RULES: usize = 20_000;

/// The rules of the built-in `global-management` policy.
const MANAGEMENT_RULES: &str = r#"partition_prefix "" {
  acl = "write"
  mesh = "write"
  operator = "write"
  peering = "write"
  agent_prefix "" { policy = "write" }
  node_prefix "" { policy = "write" }
  namespace_prefix "" {
    key_prefix "" { policy = "write" }
    service_prefix "" { policy = "write"  intentions = "write" }
    session_prefix "" { policy = "write" }
  }
}
"#;

/// The ACL records, kept up to date by the replica.
pub(super) struct AclTable(Mutex<AclState>);

/// A record with its create and modify indexes. Serialises in the form that the HTTP API returns.
#[derive(Clone, Serialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Indexed<T> {
    #[serde(flatten)]
    pub(crate) record: T,
    pub(crate) create_index: u64,
    pub(crate) modify_index: u64,
}

impl<T> Indexed<T> {
    fn built_in(record: T) -> Self {
        Self {
            record,
            create_index: 1,
            modify_index: 1,
        }
    }

    /// Edits the record and keeps the indexes.
    pub(crate) fn map(self, edit: impl FnOnce(T) -> T) -> Self {
        Self {
            record: edit(self.record),
            ..self
        }
    }
}

/// The contents of the [`AclTable`]. Policies and roles are keyed by ID, and tokens by accessor ID.
#[derive(Default)]
pub(crate) struct AclState {
    pub(super) policies: BTreeMap<String, Indexed<Policy>>,
    pub(super) roles: BTreeMap<String, Indexed<Role>>,
    pub(super) tokens: BTreeMap<String, Indexed<Token>>,
    pub(super) auth_methods: BTreeMap<String, Indexed<AuthMethod>>,
    pub(super) binding_rules: BTreeMap<String, Indexed<BindingRule>>,
    pub(super) login_counts: LoginCounts,
    /// Each server's tokens, by the part of the key that follows `acl/node/`.
    pub(super) node_tokens: BTreeMap<String, NodeTokens>,
    pub(super) cluster_dns_token: Option<Secret>,
    /// The parsed rules of each policy, by policy ID.
    pub(crate) rules: HashMap<String, Vec<AclRule>>,
    /// The accessor ID of each token, by the digest of its secret. Looking up a digest means that
    /// the lookup time reveals nothing about any secret.
    accessors_by_digest: HashMap<String, String>,
    /// The compiled rules of the tokens that have been used, by accessor ID.
    grants_cache: HashMap<String, Arc<Grants>>,
    /// The accessor IDs of the tokens and the IDs of the roles that link to each policy or role.
    linked_from: HashMap<String, BTreeSet<String>>,
    /// The ID of each policy and role, by [`NameKey`].
    ids_by_name: HashMap<NameKey, String>,
    /// The accessor IDs of the tokens that expire, the earliest first.
    expiries: BTreeSet<(SystemTime, String)>,
    /// The accessor ID of the management token that the last search for one has found.
    pub(super) management_hint: RefCell<Option<String>>,
    /// A counter that increases with every update.
    version: u64,
    /// The watches of one token each, by the digest of its secret, and for `None` of all records.
    /// Their value is the `version` of their last change.
    watchers: Topics<Option<String>, u64>,
}

/// The kind of record, its partition, and its name in lowercase.
type NameKey = (&'static str, Partition, String);

/// A parsed update of one record. `None` means that the record was deleted.
pub(super) enum AclChange {
    Policy(Option<(Indexed<Policy>, Vec<AclRule>)>),
    Role(Option<Indexed<Role>>),
    Token(Option<Indexed<Token>>),
    AuthMethod(Option<Indexed<AuthMethod>>),
    BindingRule(Option<Indexed<BindingRule>>),
    NodeTokens(Option<NodeTokens>),
    ClusterDnsToken(Option<Secret>),
}

impl AclChange {
    /// Parses `update`, and returns the record's ID with the change. Returns `None` for a record
    /// that the table does not index.
    pub(crate) fn parse(update: &Update) -> Result<Option<(&str, Self)>> {
        fn indexed<T: serde::de::DeserializeOwned>(record: &Record) -> Result<Indexed<T>> {
            Ok(Indexed {
                record: record.json()?,
                create_index: record.create_index,
                modify_index: record.modify_index,
            })
        }
        let with_rules = |record: &Record| {
            let policy = indexed::<Policy>(record)?;
            rules::parse(&policy.record.rules, &policy.record.partition)
                .map(|rules| (policy, rules))
        };
        let (kind, id) = update.key.rsplit_once('/').unwrap_or_default();
        let change = match kind {
            "acl/policy" => Self::Policy(update.parse(with_rules)?),
            "acl/role" => Self::Role(update.parse(indexed)?),
            "acl/token" => Self::Token(update.parse(indexed)?),
            "acl/auth-method" => Self::AuthMethod(update.parse(indexed)?),
            "acl/binding-rule" => Self::BindingRule(update.parse(indexed)?),
            "acl/node" => Self::NodeTokens(update.parse(Record::json)?),
            _ if *update.key == *CLUSTER_DNS_TOKEN_KEY => {
                Self::ClusterDnsToken(update.parse(Record::json)?)
            }
            _ => return Ok(None),
        };
        Ok(Some((id, change)))
    }
}

impl AclTable {
    /// Creates a table that holds the built-in policy and the anonymous token. The policy is never
    /// in the store. The token is stored only once it has been edited, and the stored version then
    /// replaces this one.
    pub(crate) fn new() -> Result<Self> {
        let policy = Policy {
            id: MANAGEMENT_POLICY_ID.into(),
            name: "global-management".into(),
            description: "Allows everything that the token's partition can reach".into(),
            rules: MANAGEMENT_RULES.into(),
            ..Policy::default()
        };
        let token = Token {
            accessor_id: ANONYMOUS_TOKEN_ID.into(),
            secret: Some(Secret::new(ANONYMOUS_SECRET.into())),
            description: "For requests that show no token".into(),
            ..Token::default()
        };
        let mut state = AclState::default();
        state.apply(
            MANAGEMENT_POLICY_ID,
            AclChange::Policy(Some((
                Indexed::built_in(policy),
                rules::parse(MANAGEMENT_RULES, &Partition::default())?,
            ))),
        );
        state.apply(
            ANONYMOUS_TOKEN_ID,
            AclChange::Token(Some(Indexed::built_in(token))),
        );
        Ok(Self(Mutex::new(state)))
    }

    pub(super) fn state(&self) -> MutexGuard<'_, AclState> {
        self.0.lock()
    }

    /// Watches a counter that increases when the permissions of the token `secret` may have changed.
    /// For `None`, it increases with every update of an ACL record.
    pub(super) fn watch(&self, secret: Option<&Secret>) -> Watch<u64> {
        let AclState {
            version, watchers, ..
        } = &mut *self.0.lock();
        let digest = secret.map(|secret| secret.digest().expose().to_owned());
        // `Arc::default()` is a new `Freshness` that nothing else holds, so the watch is never marked
        // as stale.
        watchers.watch(digest, &Arc::default(), || *version)
    }
}

impl Table for AclTable {
    fn prefix(&self) -> &'static str {
        "acl/"
    }

    fn apply(&self, updates: &[&Update], batch: &mut Batch) -> Result<()> {
        let mut changes = Vec::new();
        for update in updates {
            changes.extend(AclChange::parse(update)?);
        }
        let state = &mut *self.0.lock();
        let mut affected = vec![None];
        for (id, change) in changes {
            affected.extend(state.apply(id, change).into_iter().map(Some));
        }
        state.version += 1;
        for digest in affected {
            state.watchers.refresh(&digest, batch, || state.version);
        }
        Ok(())
    }
}

impl AclState {
    /// Returns the token that has `secret`, even if that token has expired.
    pub(super) fn token_by_secret(&self, secret: &Secret) -> Option<&Indexed<Token>> {
        let candidate = self
            .tokens
            .get(self.accessors_by_digest.get(secret.digest().expose())?);
        candidate.filter(|token| token.record.secret.as_ref() == Some(secret))
    }

    /// Returns the compiled rules that apply in `datacenter` to the token `accessor`, and caches
    /// them.
    pub(super) fn grants_of(
        &mut self,
        accessor: &str,
        datacenter: &Datacenter,
    ) -> Result<Arc<Grants>> {
        if let Some(grants) = self.grants_cache.get(accessor) {
            return Ok(grants.clone());
        }
        let Some(Indexed { record: token, .. }) = self.tokens.get(accessor) else {
            return Ok(Arc::default());
        };
        let applies_here = |datacenters: &[String]| {
            datacenters.is_empty() || datacenters.iter().any(|name| *datacenter == name.as_str())
        };
        let roles = token
            .roles
            .iter()
            .filter_map(|link| Some(&self.roles.get(&link.id)?.record));
        let links = token
            .policies
            .iter()
            .chain(roles.clone().flat_map(|role| &role.policies));
        let links = links.filter(|link| {
            self.policies
                .get(&link.id)
                .is_some_and(|policy| applies_here(&policy.record.datacenters))
        });
        let identities = token
            .service_identities
            .iter()
            .chain(roles.clone().flat_map(|role| &role.service_identities));
        let identities = identities.filter(|identity| applies_here(&identity.datacenters));
        let identity_rules = identities.flat_map(|identity| {
            rules::service_identity_rules(&identity.service_name, &token.partition)
        });
        let node_rules = token
            .node_identities
            .iter()
            .chain(roles.flat_map(|role| &role.node_identities))
            .filter(|identity| *datacenter == identity.datacenter.as_str())
            .flat_map(|identity| rules::node_identity_rules(&identity.node_name, &token.partition));
        let policy_ids: BTreeSet<_> = links.map(|link| &link.id).collect();
        let policy_rules = policy_ids
            .into_iter()
            .filter_map(|id| self.rules.get(id))
            .flatten()
            .cloned();
        // The number of rules is limited because they are compiled under the table's lock, which
        // every request needs.
        let all_rules: Vec<_> = policy_rules
            .chain(identity_rules)
            .chain(node_rules)
            .take(MAX_RULES + 1)
            .collect();
        ensure!(
            all_rules.len() <= MAX_RULES,
            Denied,
            "Permission denied: the token has over {MAX_RULES} rules"
        );
        let grants = Arc::new(Grants::new(&token.partition, all_rules));
        self.grants_cache.insert(accessor.into(), grants.clone());
        Ok(grants)
    }

    /// Returns the ID of the policy or role that is called `name` in `partition`.
    pub(super) fn id_by_name<T: AclRecord>(
        &self,
        partition: &Partition,
        name: &str,
    ) -> Option<&str> {
        let key = (T::noun(), partition.clone(), name.to_ascii_lowercase());
        self.ids_by_name.get(&key).map(String::as_str)
    }

    /// Returns the accessor IDs of the tokens that have expired.
    pub(super) fn expired_tokens(&self) -> impl Iterator<Item = &str> {
        let now = clock::now();
        let expired = self.expiries.iter().take_while(move |(at, _)| *at <= now);
        expired.map(|(_, id)| id.as_str())
    }

    /// Applies `change` to the record `id`. Drops the cached rules of the tokens that the change may
    /// affect, and returns the digests of their secrets.
    fn apply(&mut self, id: &str, change: AclChange) -> Vec<String> {
        let mut digests = Vec::new();
        match change {
            AclChange::Policy(new) => {
                if let Some(old) = self.policies.remove(id) {
                    self.rules.remove(id);
                    self.unindex_name(&old.record, &old.record.partition);
                }
                if let Some((policy, rules)) = new {
                    self.rules.insert(id.into(), rules);
                    self.index_name(&policy.record, &policy.record.partition);
                    self.policies.insert(id.into(), policy);
                }
            }
            AclChange::Role(new) => {
                if let Some(Indexed { record: old, .. }) = self.roles.remove(id) {
                    self.unindex_name(&old, &old.partition);
                    self.unlink(id, &old.policies);
                }
                if let Some(role) = new {
                    self.index_name(&role.record, &role.record.partition);
                    self.link(id, &role.record.policies);
                    self.roles.insert(id.into(), role);
                }
            }
            AclChange::Token(new) => digests.extend(self.set_token(id, new)),
            AclChange::AuthMethod(new) => set_or_remove(&mut self.auth_methods, id, new),
            AclChange::BindingRule(new) => set_or_remove(&mut self.binding_rules, id, new),
            AclChange::NodeTokens(new) => set_or_remove(&mut self.node_tokens, id, new),
            AclChange::ClusterDnsToken(secret) => self.cluster_dns_token = secret,
        }
        // A token depends on a policy directly, or through one role.
        let linked_from = |id: &str| self.linked_from.get(id).into_iter().flatten();
        let through_roles = linked_from(id).flat_map(|role| linked_from(role));
        let dependents = linked_from(id).chain(through_roles).map(String::as_str);
        for accessor in dependents.chain([id]) {
            self.grants_cache.remove(accessor);
            digests.extend(self.tokens.get(accessor).and_then(digest_of));
        }
        digests
    }

    /// Adds, replaces or removes a token. Returns the digest of the secret that it had before.
    fn set_token(&mut self, id: &str, new: Option<Indexed<Token>>) -> Option<String> {
        let old = self.tokens.remove(id);
        let old_digest = old.as_ref().and_then(digest_of);
        if let Some(digest) = &old_digest {
            self.accessors_by_digest.remove(digest);
        }
        if let Some(Indexed { record: old, .. }) = old {
            self.unlink(id, &old.policies);
            self.unlink(id, &old.roles);
            self.login_counts.remove(&old);
            if let Some(expiry) = old.expires_at() {
                self.expiries.remove(&(expiry, id.into()));
            }
        }
        if let Some(new) = new {
            let digest = digest_of(&new).map(|digest| (digest, id.into()));
            self.accessors_by_digest.extend(digest);
            self.link(id, &new.record.policies);
            self.link(id, &new.record.roles);
            self.login_counts.add(&new.record);
            let expiry = new.record.expires_at().map(|expiry| (expiry, id.into()));
            self.expiries.extend(expiry);
            self.tokens.insert(id.into(), new);
        }
        old_digest
    }

    fn link(&mut self, id: &str, links: &[Link]) {
        for link in links {
            let sources = self.linked_from.entry(link.id.clone()).or_default();
            sources.insert(id.into());
        }
    }

    fn unlink(&mut self, id: &str, links: &[Link]) {
        for link in links {
            if let Some(sources) = self.linked_from.get_mut(&link.id)
                && sources.remove(id)
                && sources.is_empty()
            {
                self.linked_from.remove(&link.id);
            }
        }
    }

    fn index_name<T: AclRecord>(&mut self, record: &T, partition: &Partition) {
        let key = name_key(record, partition);
        self.ids_by_name.insert(key, record.id().into());
    }

    fn unindex_name<T: AclRecord>(&mut self, record: &T, partition: &Partition) {
        let key = name_key(record, partition);
        // Within one commit or reload, another record may have taken over the name already.
        if self
            .ids_by_name
            .get(&key)
            .is_some_and(|id| id == record.id())
        {
            self.ids_by_name.remove(&key);
        }
    }
}

fn set_or_remove<T>(records: &mut BTreeMap<String, T>, id: &str, new: Option<T>) {
    match new {
        Some(new) => records.insert(id.into(), new),
        None => records.remove(id),
    };
}

fn name_key<T: AclRecord>(record: &T, partition: &Partition) -> NameKey {
    let name = record.name().unwrap_or_default().to_ascii_lowercase();
    (T::noun(), partition.clone(), name)
}

fn digest_of(token: &Indexed<Token>) -> Option<String> {
    Some(token.record.secret.as_ref()?.digest().expose().to_owned())
}

pub(super) fn has_expired(token: &Token) -> bool {
    token
        .expires_at()
        .is_some_and(|expiry| expiry <= clock::now())
}
