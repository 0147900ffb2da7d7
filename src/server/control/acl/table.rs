//! Policies, roles and tokens in the store, and indexed in memory.
//!
//! ```text
//! acl/policy/<id>   acl/role/<id>   acl/token/<accessor>   acl/bootstrap
//! acl/node/<name>     the default and DNS tokens of one server
//! acl/default-token   the token of DNS on every node that has neither; nothing writes it any more
//! ```

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use parking_lot::{Mutex, MutexGuard};

use crate::{
    cluster::store::{
        record::Record,
        replica::{Table, Update},
    },
    consul_api::acl::{Policy, Role, Token},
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

pub(super) const MANAGEMENT_ID: &str = "00000000-0000-0000-0000-000000000001";
pub(super) const ANONYMOUS_ID: &str = "00000000-0000-0000-0000-000000000002";
pub(super) const BOOTSTRAP_KEY: &str = "acl/bootstrap";
pub(super) const CLUSTER_DNS_TOKEN_KEY: &str = "acl/default-token";

const MAX_RULES: usize = 20_000;

const EVERYTHING: &str = r#"partition_prefix "" {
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

pub(super) struct AclTable(Mutex<AclState>);

/// A record with its create and modify indexes.
pub(crate) type Indexed<T> = (T, [u64; 2]);

/// All by ID.
#[derive(Default)]
pub(crate) struct AclState {
    pub(super) policies: BTreeMap<String, Indexed<Policy>>,
    pub(super) roles: BTreeMap<String, Indexed<Role>>,
    pub(super) tokens: BTreeMap<String, Indexed<Token>>,
    /// By what follows `acl/node/` in their keys.
    pub(super) node_tokens: BTreeMap<String, NodeTokens>,
    pub(super) cluster_dns_token: Option<Secret>,
    pub(crate) rules: HashMap<String, Vec<AclRule>>,
    /// By the digest of the secret, so that the time of a look-up says nothing about any secret.
    accessors: HashMap<String, String>,
    compiled: HashMap<String, Arc<Grants>>,
    changes: (u64, Topics<(), u64>),
}

/// A record that is written, or with `None` deleted.
pub(super) enum AclChange {
    Policy(Option<(Indexed<Policy>, Vec<AclRule>)>),
    Role(Option<Indexed<Role>>),
    Token(Option<Indexed<Token>>),
    NodeTokens(Option<NodeTokens>),
    ClusterDnsToken(Option<Secret>),
}

impl AclChange {
    /// With the ID of its record. `None` for a record that the table does not hold.
    pub(crate) fn parse(update: &Update) -> Result<Option<(&str, Self)>> {
        fn indexed<T: serde::de::DeserializeOwned>(record: &Record) -> Result<Indexed<T>> {
            Ok((record.json()?, [record.create_index, record.modify_index]))
        }
        let with_rules = |record: &Record| {
            let policy = indexed::<Policy>(record)?;
            rules::parse(&policy.0.rules, &policy.0.partition).map(|rules| (policy, rules))
        };
        let (kind, id) = update.key.rsplit_once('/').unwrap_or_default();
        let change = match kind {
            "acl/policy" => Self::Policy(update.parse(with_rules)?),
            "acl/role" => Self::Role(update.parse(indexed)?),
            "acl/token" => Self::Token(update.parse(indexed)?),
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
    /// With the built-in policy and token, which are stored only once they are changed.
    pub(crate) fn new() -> Result<Self> {
        let policy = Policy {
            id: MANAGEMENT_ID.into(),
            name: "global-management".into(),
            description: "Allows everything that the token's partition can reach".into(),
            rules: EVERYTHING.into(),
            ..Policy::default()
        };
        let token = Token {
            accessor_id: ANONYMOUS_ID.into(),
            secret: Some(Secret::new(ANONYMOUS_SECRET.into())),
            description: "For requests that show no token".into(),
            ..Token::default()
        };
        let mut state = AclState::default();
        state.apply(
            MANAGEMENT_ID,
            AclChange::Policy(Some((
                (policy, [1, 1]),
                rules::parse(EVERYTHING, &Partition::default())?,
            ))),
        );
        state.apply(ANONYMOUS_ID, AclChange::Token(Some((token, [1, 1]))));
        Ok(Self(Mutex::new(state)))
    }

    pub(super) fn state(&self) -> MutexGuard<'_, AclState> {
        self.0.lock()
    }

    pub(super) fn watch(&self) -> Watch<u64> {
        let (count, topic) = &mut self.0.lock().changes;
        topic.watch((), &Arc::default(), || *count)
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
        changes
            .into_iter()
            .for_each(|(id, change)| state.apply(id, change));
        state.changes.0 += 1;
        state.changes.1.refresh(&(), batch, || state.changes.0);
        Ok(())
    }
}

impl AclState {
    /// Expired ones too.
    pub(super) fn token_with(&self, secret: &Secret) -> Option<&Indexed<Token>> {
        let found = self
            .tokens
            .get(self.accessors.get(secret.digest().expose())?);
        found.filter(|(token, _)| token.secret.as_ref() == Some(secret))
    }

    pub(super) fn grants_of(
        &mut self,
        accessor: &str,
        datacenter: &Datacenter,
    ) -> Result<Arc<Grants>> {
        if let Some(grants) = self.compiled.get(accessor) {
            return Ok(grants.clone());
        }
        let Some((token, _)) = self.tokens.get(accessor) else {
            return Ok(Arc::default());
        };
        let holds_here = |only: &[String]| {
            only.is_empty() || only.iter().any(|name| *datacenter == name.as_str())
        };
        let roles = token
            .roles
            .iter()
            .filter_map(|link| Some(&self.roles.get(&link.id)?.0));
        let links = token
            .policies
            .iter()
            .chain(roles.clone().flat_map(|role| &role.policies));
        let links = links.filter(|link| {
            self.policies
                .get(&link.id)
                .is_some_and(|it| holds_here(&it.0.datacenters))
        });
        let identities = token
            .service_identities
            .iter()
            .chain(roles.flat_map(|role| &role.service_identities));
        let identities = identities.filter(|identity| holds_here(&identity.datacenters));
        let implied = identities
            .flat_map(|identity| rules::of_identity(&identity.service_name, &token.partition));
        let ids = BTreeSet::from_iter(links.map(|link| &link.id));
        let linked = ids
            .into_iter()
            .filter_map(|id| self.rules.get(id))
            .flatten()
            .cloned();
        // Everyone waits while this is compiled.
        let all = Vec::from_iter(linked.chain(implied).take(MAX_RULES + 1));
        ensure!(
            all.len() <= MAX_RULES,
            Denied,
            "Permission denied: the token has over {MAX_RULES} rules"
        );
        let grants = Arc::new(Grants::new(&token.partition, all));
        self.compiled.insert(accessor.into(), grants.clone());
        Ok(grants)
    }

    fn apply(&mut self, id: &str, change: AclChange) {
        fn set<T>(map: &mut BTreeMap<String, T>, id: &str, new: Option<T>) -> Option<T> {
            match new {
                Some(new) => map.insert(id.into(), new),
                None => map.remove(id),
            }
        }
        let digest =
            |(token, _): &Indexed<Token>| Some(token.secret.as_ref()?.digest().expose().to_owned());
        match change {
            AclChange::Policy(new) => {
                let (policy, rules) = new.unzip();
                self.rules.remove(id);
                self.rules.extend(rules.map(|rules| (id.into(), rules)));
                set(&mut self.policies, id, policy);
                self.compiled.clear();
            }
            AclChange::Role(new) => {
                set(&mut self.roles, id, new);
                self.compiled.clear();
            }
            AclChange::Token(new) => {
                let added = new.as_ref().and_then(digest);
                if let Some(old) = set(&mut self.tokens, id, new).as_ref().and_then(digest) {
                    self.accessors.remove(&old);
                }
                self.accessors
                    .extend(added.map(|digest| (digest, id.into())));
                self.compiled.remove(id);
            }
            AclChange::NodeTokens(new) => _ = set(&mut self.node_tokens, id, new),
            AclChange::ClusterDnsToken(secret) => self.cluster_dns_token = secret,
        }
    }
}

pub(super) fn has_expired(token: &Token) -> bool {
    token.expires_at().is_some_and(|when| when <= clock::now())
}
