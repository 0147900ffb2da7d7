//! The [`AclRecord`] trait, which validates policies, roles and tokens before they are stored, and
//! prepares them for responses.
//!
//! A *link* is a reference from a token or a role to a policy or a role. A stored link holds only
//! the ID, and a response adds the current name.

use std::collections::{BTreeMap, BTreeSet};

use super::table::{ANONYMOUS_TOKEN_ID, AclState, Indexed, MANAGEMENT_POLICY_ID, has_expired};
use crate::{
    consul_api::acl::{Link, NodeIdentity, Policy, Record, Role, ServiceIdentity, Token},
    model::{
        Datacenter, Namespace, Partition, ServiceName, instance::check_id, is_default,
        name::is_uuid,
    },
    runtime::{
        clock,
        error::{Quoted, Result, ResultExt, ensure, error, try_map_items},
        secret::Secret,
    },
    server::node::auth::rules,
};

const MAX_NAME_BYTES: usize = 256;
const MAX_DESCRIPTION_BYTES: usize = 4096;
/// The most policies, roles or identities that one record may list, counted separately.
const MAX_LINKS: usize = 1024;

/// A policy, a role, a token or a binding rule.
pub(crate) trait AclRecord: Record {
    /// Returns every record of this type, by ID.
    fn all(state: &AclState) -> &BTreeMap<String, Indexed<Self>>;

    /// Returns `policy`, `role` or `token`, for store keys and messages.
    fn noun() -> &'static str {
        let (singular, _plural) = Self::PATH_SEGMENTS;
        singular
    }

    /// Returns the record's name, or `None` for a token.
    fn name(&self) -> Option<&str>;

    /// Returns the record's `Partition` field.
    fn partition(&self) -> &Partition;

    /// Returns whether the record can be found in `partition`. The built-in policy is in every
    /// partition, and an expired token is in none.
    fn is_in(&self, partition: &Partition) -> bool {
        self.partition() == partition
    }

    /// Validates the record, and returns it as it is to be stored in `partition`. `old` is the
    /// record that it replaces, if any.
    fn prepare_for_store(
        self,
        old: Option<&Self>,
        partition: &Partition,
        state: &AclState,
    ) -> Result<Self>;

    /// Fills in the current name of each linked policy and role, and drops the links to deleted
    /// records.
    fn with_current_links(self, _: &AclState) -> Self {
        self
    }

    /// Returns whether the record links to the policy or role `id`.
    fn links_to(&self, _id: &str) -> bool {
        false
    }

    /// Returns whether the record belongs to the auth method `name`.
    fn is_of_method(&self, _name: &str) -> bool {
        false
    }

    /// Replaces a token's secret with `substitute`, or removes the secret if `substitute` is
    /// `None`.
    fn with_secret_replaced(self, _substitute: Option<&str>) -> Self {
        self
    }
}

impl AclRecord for Policy {
    fn all(state: &AclState) -> &BTreeMap<String, Indexed<Self>> {
        &state.policies
    }

    fn name(&self) -> Option<&str> {
        Some(&self.name)
    }

    fn partition(&self) -> &Partition {
        &self.partition
    }

    fn is_in(&self, partition: &Partition) -> bool {
        self.partition == *partition || self.id == MANAGEMENT_POLICY_ID
    }

    fn prepare_for_store(
        self,
        old: Option<&Self>,
        partition: &Partition,
        state: &AclState,
    ) -> Result<Self> {
        ensure!(
            old.is_none_or(|old| old.id != MANAGEMENT_POLICY_ID),
            Invalid,
            "the built-in policy cannot be changed"
        );
        rules::parse(&self.rules, partition).context("the rules")?;
        validate_description(&self.description)?;
        Ok(Self {
            id: validate_id_and_name(&self, old, partition, state)?,
            partition: partition.clone(),
            ..self
        })
    }
}

impl AclRecord for Role {
    fn all(state: &AclState) -> &BTreeMap<String, Indexed<Self>> {
        &state.roles
    }

    fn name(&self) -> Option<&str> {
        Some(&self.name)
    }

    fn partition(&self) -> &Partition {
        &self.partition
    }

    fn prepare_for_store(
        self,
        old: Option<&Self>,
        partition: &Partition,
        state: &AclState,
    ) -> Result<Self> {
        validate_service_identities(&self.service_identities)?;
        validate_node_identities(&self.node_identities)?;
        validate_description(&self.description)?;
        Ok(Self {
            id: validate_id_and_name(&self, old, partition, state)?,
            policies: resolve_links::<Policy>("Policies", &self.policies, partition, state)?,
            partition: partition.clone(),
            ..self
        })
    }

    fn links_to(&self, id: &str) -> bool {
        self.policies.iter().any(|link| link.id == id)
    }

    fn with_current_links(self, state: &AclState) -> Self {
        Self {
            policies: current_links::<Policy>(&self.policies, state),
            ..self
        }
    }
}

impl AclRecord for Token {
    fn all(state: &AclState) -> &BTreeMap<String, Indexed<Self>> {
        &state.tokens
    }

    fn name(&self) -> Option<&str> {
        None
    }

    fn partition(&self) -> &Partition {
        &self.partition
    }

    fn is_in(&self, partition: &Partition) -> bool {
        self.partition == *partition && !has_expired(self)
    }

    fn prepare_for_store(
        self,
        old: Option<&Self>,
        partition: &Partition,
        state: &AclState,
    ) -> Result<Self> {
        validate_service_identities(&self.service_identities)?;
        validate_node_identities(&self.node_identities)?;
        validate_description(&self.description)?;
        let immutable_fields = old.map_or_else(
            || self.new_immutable_fields(state),
            |old| self.keep_immutable_fields(old),
        )?;
        Ok(Self {
            policies: resolve_links::<Policy>("Policies", &self.policies, partition, state)?,
            roles: resolve_links::<Role>("Roles", &self.roles, partition, state)?,
            description: self.description,
            service_identities: self.service_identities,
            node_identities: self.node_identities,
            partition: partition.clone(),
            ..immutable_fields
        })
    }

    fn with_current_links(self, state: &AclState) -> Self {
        Self {
            policies: current_links::<Policy>(&self.policies, state),
            roles: current_links::<Role>(&self.roles, state),
            ..self
        }
    }

    fn links_to(&self, id: &str) -> bool {
        self.policies
            .iter()
            .chain(&self.roles)
            .any(|link| link.id == id)
    }

    fn is_of_method(&self, name: &str) -> bool {
        self.auth_method.eq_ignore_ascii_case(name)
    }

    fn with_secret_replaced(self, substitute: Option<&str>) -> Self {
        Self {
            secret: substitute.map(|text| Secret::new(text.into())),
            ..self
        }
    }
}

impl Token {
    /// Validates or generates the fields that never change after a token is created. Returns a
    /// token with only those fields set.
    fn new_immutable_fields(&self, state: &AclState) -> Result<Self> {
        ensure!(
            self.auth_method.is_empty(),
            Invalid.at("AuthMethod"),
            "only a login can make such a token"
        );
        let accessor_id = Some(self.accessor_id.clone())
            .filter(|id| !id.is_empty())
            .unwrap_or_else(new_id);
        let secret = self.secret.clone().unwrap_or_else(Secret::random);
        // Anyone who may read ACLs sees the accessor IDs, so no value may be used both as an
        // accessor ID and as a secret. IDs that start with `00000000-0000-0000-0000-`, as the
        // anonymous token's does, are reserved for built-in records.
        for (field, id) in [
            ("AccessorID", accessor_id.as_str()),
            ("SecretID", secret.expose()),
        ] {
            ensure!(
                is_uuid(id) && !id.starts_with(&ANONYMOUS_TOKEN_ID[..24]),
                Invalid.at(field),
                "must be a random UUID"
            );
            let is_in_use = state.tokens.contains_key(id)
                || state.token_by_secret(&Secret::new(id.into())).is_some();
            ensure!(
                !is_in_use && accessor_id != secret.expose(),
                Conflict.at(field),
                "is in use"
            );
        }
        let now = clock::now();
        let expiry = match (
            self.expires_in.filter(|ttl| !is_default(ttl)),
            self.expiration_time.as_str(),
        ) {
            (ttl, "") => ttl.map(|ttl| now + ttl.0),
            (None, time) => {
                let time = clock::from_rfc3339(time).filter(|time| now < *time);
                Some(time.ok_or_else(|| {
                    error!(Invalid, "must be a future time in RFC 3339 format").at("ExpirationTime")
                })?)
            }
            _ => {
                return Err(
                    error!(Invalid, "cannot be given with ExpirationTime").at("ExpirationTTL")
                );
            }
        };
        // `to_rfc3339` returns an empty string for a time that the format cannot represent.
        let expiration_time = expiry.map(clock::to_rfc3339).unwrap_or_default();
        ensure!(
            expiry.is_none() || !expiration_time.is_empty(),
            Invalid.at("ExpirationTime"),
            "is too far in the future"
        );
        let secret = Some(secret);
        let create_time = clock::to_rfc3339(now);
        Ok(Self {
            accessor_id,
            secret,
            expiration_time,
            create_time,
            local: self.local,
            ..Self::default()
        })
    }

    /// Checks that this update does not change the immutable fields of `old`, and returns a copy of
    /// `old`.
    fn keep_immutable_fields(&self, old: &Self) -> Result<Self> {
        let is_same_expiry = self.expires_in.is_none_or(|ttl| is_default(&ttl))
            && (self.expiration_time.is_empty()
                || clock::from_rfc3339(&self.expiration_time)
                    == clock::from_rfc3339(&old.expiration_time));
        ensure!(
            is_same_expiry,
            Invalid.at("ExpirationTime"),
            "cannot be changed; make a new token"
        );
        ensure!(
            self.secret.is_none() || self.secret == old.secret,
            Invalid.at("SecretID"),
            "cannot be changed; make a new token"
        );
        let is_same_id = self.accessor_id.is_empty() || self.accessor_id == old.accessor_id;
        ensure!(
            is_same_id,
            Invalid.at("AccessorID"),
            "differs from the ID in the URL"
        );
        Ok(old.clone())
    }
}

/// Finds a policy or a role by its name, ignoring case.
pub(crate) fn find_by_name<'a, T: AclRecord>(
    name: &str,
    partition: &Partition,
    state: &'a AclState,
) -> Option<&'a Indexed<T>> {
    // The built-in policy is indexed in the default partition, but belongs to every partition.
    [partition, &Partition::default()]
        .into_iter()
        .filter_map(|indexed_in| T::all(state).get(state.id_by_name::<T>(indexed_in, name)?))
        .find(|stored| stored.record.is_in(partition))
}

/// Returns the ID to store the record `new` under: the ID of `old`, or else a new ID.
pub(super) fn assign_id<T: AclRecord>(new: &T, old: Option<&T>) -> Result<String> {
    let id = old.map_or_else(new_id, |old| old.id().into());
    ensure!(
        new.id().is_empty() || new.id() == id,
        Invalid.at("ID"),
        "is assigned by the server, and cannot be set or changed"
    );
    Ok(id)
}

/// Checks that the name of a policy or role is valid and not taken. Returns the record's ID.
fn validate_id_and_name<T: AclRecord>(
    new: &T,
    old: Option<&T>,
    partition: &Partition,
    state: &AclState,
) -> Result<String> {
    let name = new.name().unwrap_or_default();
    let id = assign_id(new, old)?;
    validate_name(name)?;
    let is_name_free =
        find_by_name::<T>(name, partition, state).is_none_or(|other| other.record.id() == id);
    ensure!(
        is_name_free,
        Conflict.at("Name"),
        "a {} called {} already exists",
        T::noun(),
        Quoted(name)
    );
    Ok(id)
}

/// Resolves links, given by ID or by name, to a list of links that hold only IDs and no duplicates.
/// Fails if a linked record does not exist.
fn resolve_links<T: AclRecord>(
    field: &str,
    links: &[Link],
    partition: &Partition,
    state: &AclState,
) -> Result<Vec<Link>> {
    ensure!(
        links.len() <= MAX_LINKS,
        TooLarge.at(field),
        "has more than {MAX_LINKS} items"
    );
    let ids = try_map_items(field, links, |Link { id, name }| {
        let (linked, reference) = if id.is_empty() {
            (find_by_name::<T>(name, partition, state), name)
        } else {
            let linked = T::all(state).get(id);
            (linked.filter(|linked| linked.record.is_in(partition)), id)
        };
        let linked = linked
            .ok_or_else(|| error!(Invalid, "there is no {} {}", T::noun(), Quoted(reference)))?;
        Ok(linked.record.id())
    });
    let mut seen = BTreeSet::new();
    Ok(ids?
        .into_iter()
        .filter(|id| seen.insert(*id))
        .map(|id| Link {
            id: id.into(),
            ..Link::default()
        })
        .collect())
}

/// Returns `links` with their current names, and without the links to deleted records.
fn current_links<T: AclRecord>(links: &[Link], state: &AclState) -> Vec<Link> {
    let link = |Link { id, .. }: &Link| {
        Some(Link {
            id: id.clone(),
            name: T::all(state).get(id)?.record.name()?.into(),
        })
    };
    links.iter().filter_map(link).collect()
}

fn validate_service_identities(identities: &[ServiceIdentity]) -> Result<()> {
    ensure!(
        identities.len() <= MAX_LINKS,
        TooLarge.at("ServiceIdentities"),
        "has more than {MAX_LINKS} items"
    );
    try_map_items("ServiceIdentities", identities, |identity| {
        let (namespace, name) = rules::split_service_identity(&identity.service_name);
        namespace
            .map(str::parse::<Namespace>)
            .transpose()
            .at("ServiceName")?;
        name.parse::<ServiceName>().at("ServiceName")
    })
    .map(drop)
}

fn validate_node_identities(identities: &[NodeIdentity]) -> Result<()> {
    ensure!(
        identities.len() <= MAX_LINKS,
        TooLarge.at("NodeIdentities"),
        "has more than {MAX_LINKS} items"
    );
    try_map_items("NodeIdentities", identities, |identity| {
        check_id(&identity.node_name).at("NodeName")?;
        identity.datacenter.parse::<Datacenter>().at("Datacenter")
    })
    .map(drop)
}

pub(super) fn validate_name(name: &str) -> Result<()> {
    let has_valid_characters = name
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    ensure!(
        has_valid_characters && (1..=MAX_NAME_BYTES).contains(&name.len()),
        Invalid.at("Name"),
        "must be 1 to {MAX_NAME_BYTES} letters, digits, - and _"
    );
    Ok(())
}

pub(super) fn validate_description(text: &str) -> Result<()> {
    ensure!(
        text.len() <= MAX_DESCRIPTION_BYTES,
        TooLarge.at("Description"),
        "is over {MAX_DESCRIPTION_BYTES} bytes"
    );
    Ok(())
}

fn new_id() -> String {
    uuid::Uuid::new_v4().to_string()
}
