//! Parses the rules of an ACL policy from HCL or JSON.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{
    model::{
        Partition,
        document::{Document, UnknownKeys, suggestion},
        files,
        name::SIDECAR_SUFFIX,
    },
    runtime::error::{Quoted, Result, ResultExt, ensure, error},
};

const MAX_POLICY_BYTES: usize = 256 << 10;
const NO_WILDCARD_MESSAGE: &str =
    "* is no wildcard here; to match many names, use the _prefix form without the *";

/// The resources whose rules apply to a name, as in `service "web" { ... }`, by their keyword in a
/// policy. Each keyword also has a `_prefix` form.
const NAMED_RESOURCES: [(&str, Resource); 7] = [
    ("agent", Resource::Agent),
    ("event", Resource::Absent),
    ("key", Resource::Key),
    ("node", Resource::Node),
    ("query", Resource::Absent),
    ("service", Resource::Service),
    ("session", Resource::Session),
];
/// The resources whose rules take no name, as in `mesh = "read"`, by their keyword in a policy.
const UNNAMED_RESOURCES: [(&str, Resource); 5] = [
    ("acl", Resource::Acl),
    ("keyring", Resource::Absent),
    ("mesh", Resource::Mesh),
    ("operator", Resource::Operator),
    ("peering", Resource::Peering),
];

/// A type of resource that ACL rules control.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Resource {
    Acl,
    Agent,
    /// The intentions of a destination service. A policy sets this level inside a `service` rule.
    Intentions,
    Key,
    Mesh,
    Node,
    Operator,
    Peering,
    Service,
    Session,
    /// A resource that exists in Consul but not in meshpact. Its rules are accepted, and have no
    /// effect.
    Absent,
}

/// An access level. Up to `Write`, each level includes the ones before it. If two rules have the
/// same target, the level that comes later in this enum wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Level {
    Read,
    /// Consul's level for listing keys, which only `key` rules can have. No route requires it, so
    /// it gives the same access as `Read`.
    List,
    Write,
    Deny,
}

/// Matches one exact name, or every name with a given prefix. The default selector is the empty
/// prefix, which matches every name.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Selector {
    pub(crate) text: String,
    pub(super) exact: bool,
}

/// The resource type and the names that a rule applies to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct RuleTarget {
    pub(crate) resource: Resource,
    pub(crate) partition: Selector,
    pub(super) namespace: Selector,
    pub(crate) name: Selector,
}

/// One rule: what it applies to, and the access level that it gives.
pub(crate) type AclRule = (RuleTarget, Level);

/// The `partition` and `namespace` blocks around a rule.
#[derive(Clone, Default)]
struct EnclosingBlocks {
    partition: Option<Selector>,
    namespace: Option<Selector>,
}

/// The body of a rule such as `service "web" { policy = "read" }`.
#[derive(Deserialize)]
struct RuleBlock {
    policy: Level,
    intentions: Option<Level>,
}

/// Parses the rules of a policy that belongs to `policy_partition`.
pub(crate) fn parse(text: &str, policy_partition: &Partition) -> Result<Vec<AclRule>> {
    ensure!(
        text.len() <= MAX_POLICY_BYTES,
        TooLarge,
        "is over {} KiB",
        MAX_POLICY_BYTES >> 10
    );
    let mut rules = Vec::new();
    // The parser rejects a text that has only comments, but such a text is a valid policy with no
    // rules. To detect that case, append an empty object and see whether that is all there is.
    let padded = files::parse_text(&format!("{text}\n{{}}"));
    if !padded.is_ok_and(|document| document.entries().is_some_and(|entries| entries.is_empty())) {
        read_block(
            &files::parse_text(text)?,
            policy_partition,
            &EnclosingBlocks::default(),
            &mut rules,
        )?;
    }
    Ok(rules)
}

/// Returns the rules that a service identity grants: write access to `service` and its sidecar, and
/// read access to services, nodes and intentions.
///
/// An identity of the form `NAMESPACE/NAME` is for a service in that namespace, and also reads the services
/// of the other namespaces. A plain name stays within the default namespace, as in Consul.
pub(crate) fn service_identity_rules(service: &str, policy_partition: &Partition) -> Vec<AclRule> {
    let (namespace, name) = split_service_identity(service);
    let names = [name.to_owned(), format!("{name}{SIDECAR_SUFFIX}")];
    let writable = names.map(|name| (Resource::Service, name));
    let readable = [Resource::Intentions, Resource::Node, Resource::Service];
    let Some(namespace) = namespace else {
        return identity_rules(&writable, &readable, None, policy_partition);
    };
    let own = Some(Selector::exactly(&namespace.to_ascii_lowercase()));
    let every = Some(Selector::default());
    [
        identity_rules(
            &writable,
            &[Resource::Intentions, Resource::Service],
            own,
            policy_partition,
        ),
        identity_rules(&[], &[Resource::Service], every, policy_partition),
        identity_rules(&[], &[Resource::Node], None, policy_partition),
    ]
    .concat()
}

/// Splits the name in a service identity into its namespace, if it has one, and the service's name.
pub(crate) fn split_service_identity(text: &str) -> (Option<&str>, &str) {
    text.split_once('/')
        .map_or((None, text), |(namespace, name)| (Some(namespace), name))
}

/// Returns the rules that a node identity grants: write access to `node`, and read access to the
/// services and nodes that the node's agent serves to its clients.
pub(crate) fn node_identity_rules(node: &str, policy_partition: &Partition) -> Vec<AclRule> {
    let readable = [Resource::Node, Resource::Service];
    identity_rules(
        &[(Resource::Node, node.into())],
        &readable,
        None,
        policy_partition,
    )
}

/// Returns the rules for writing each name in `writable`, and reading all names of `readable`, in
/// `namespace` or else in the default namespace.
fn identity_rules(
    writable: &[(Resource, String)],
    readable: &[Resource],
    namespace: Option<Selector>,
    policy_partition: &Partition,
) -> Vec<AclRule> {
    let blocks = EnclosingBlocks {
        partition: None,
        namespace,
    };
    let writes = writable
        .iter()
        .map(|(resource, name)| (*resource, Selector::exactly(name), Level::Write));
    let reads = readable
        .iter()
        .map(|resource| (*resource, Selector::default(), Level::Read));
    let to_rule = |(resource, name, level)| {
        let rule = blocks.rule(resource, name, level, policy_partition);
        rule.ok().flatten()
    };
    writes.chain(reads).filter_map(to_rule).collect()
}

/// Appends the rules in `block` to `rules`.
fn read_block(
    block: &Document,
    policy_partition: &Partition,
    enclosing: &EnclosingBlocks,
    rules: &mut Vec<AclRule>,
) -> Result<()> {
    for (key, value) in entries(block)? {
        read_entry(key, value, policy_partition, enclosing, rules).at(key.escape_debug())?;
    }
    Ok(())
}

/// Appends the rules under one keyword of a block to `rules`.
fn read_entry(
    key: &str,
    value: &Document,
    policy_partition: &Partition,
    enclosing: &EnclosingBlocks,
    rules: &mut Vec<AclRule>,
) -> Result<()> {
    let (kind, exact) = key
        .strip_suffix("_prefix")
        .map_or((key, true), |kind| (kind, false));
    let find = |resources: &[(&str, Resource)], name| {
        resources
            .iter()
            .find(|(keyword, _)| *keyword == name)
            .map(|(_, resource)| *resource)
    };
    if let Some(resource) = find(&UNNAMED_RESOURCES, key) {
        ensure!(
            value.entries().is_none(),
            Invalid,
            r#"takes no block; write {key} = "read""#
        );
        let Some(level) = value.read(UnknownKeys::Refuse)? else {
            return Ok(());
        };
        return enclosing
            .rule(resource, Selector::default(), level, policy_partition)
            .map(|rule| rules.extend(rule));
    }
    let resource = find(&NAMED_RESOURCES, kind);
    if resource.is_none() && !matches!(kind, "partition" | "namespace") {
        // Consul ignores an unknown keyword. Here it is an error, because a misspelt `deny` rule
        // would silently leave access open.
        let keywords = NAMED_RESOURCES
            .iter()
            .chain(&UNNAMED_RESOURCES)
            .map(|(keyword, _)| *keyword);
        let hint = suggestion(kind, keywords);
        return Err(error!(Invalid, "there is no such resource{hint}"));
    }
    for (label, contents) in entries(value)? {
        let name = Selector {
            text: label.clone(),
            exact,
        };
        let outcome = match resource {
            Some(resource) => contents.items().iter().try_for_each(|body| {
                let RuleBlock { policy, intentions } = body.read(UnknownKeys::Refuse)?;
                let is_service_rule = resource == Resource::Service;
                ensure!(
                    is_service_rule || intentions.is_none(),
                    Invalid.at("intentions"),
                    "is for services only"
                );
                if is_service_rule {
                    let default_intentions_level = if policy == Level::Deny {
                        policy
                    } else {
                        Level::Read
                    };
                    rules.extend(enclosing.rule(
                        Resource::Intentions,
                        name.clone(),
                        intentions.unwrap_or(default_intentions_level),
                        policy_partition,
                    )?);
                }
                enclosing
                    .rule(resource, name.clone(), policy, policy_partition)
                    .map(|rule| rules.extend(rule))
            }),
            None => enclosing
                .enter(kind, name, policy_partition)
                .and_then(|enclosing| read_block(contents, policy_partition, &enclosing, rules)),
        };
        outcome.at(format_args!("[{}]", Quoted(label)))?;
    }
    Ok(())
}

fn entries(block: &Document) -> Result<Vec<&(String, Document)>> {
    block.entries().ok_or_else(|| {
        error!(
            Invalid,
            r#"expected a block, as in service "web" {{ policy = "read" }}"#
        )
    })
}

impl EnclosingBlocks {
    /// Returns the blocks that enclose the contents of a nested block. `kind` is `partition` or
    /// `namespace`.
    fn enter(&self, kind: &str, selector: Selector, policy_partition: &Partition) -> Result<Self> {
        let selector = Selector {
            text: selector.text.to_ascii_lowercase(),
            ..selector
        };
        ensure!(
            self.namespace.is_none(),
            Invalid,
            "cannot be inside a namespace"
        );
        ensure!(
            !selector.text.contains('*'),
            Invalid,
            "{NO_WILDCARD_MESSAGE}"
        );
        if kind == "namespace" {
            return Ok(Self {
                namespace: Some(selector),
                ..self.clone()
            });
        }
        ensure!(
            self.partition.is_none(),
            Invalid,
            "cannot be inside a partition"
        );
        let is_permitted = policy_partition.is_default()
            || selector == Selector::exactly(policy_partition.as_str());
        ensure!(
            is_permitted,
            Invalid,
            "only a policy of the default partition can have rules for another partition"
        );
        Ok(Self {
            partition: Some(selector),
            namespace: None,
        })
    }

    /// Validates one rule, and scopes it to the enclosing partition and namespace. Returns `None`
    /// if that namespace holds nothing to which the rule could apply.
    fn rule(
        &self,
        resource: Resource,
        name: Selector,
        level: Level,
        policy_partition: &Partition,
    ) -> Result<Option<AclRule>> {
        ensure!(
            level != Level::List || resource == Resource::Key,
            Invalid,
            "only keys have the level list"
        );
        if level == Level::Deny {
            // A deny rule whose name ends in `*` or starts with `/` would look as if it protected
            // something, but would not.
            ensure!(!name.text.ends_with('*'), Invalid, "{NO_WILDCARD_MESSAGE}");
            ensure!(
                !name.text.starts_with('/'),
                Invalid,
                "clients drop a leading /, so leave it out here too"
            );
        }
        let namespace = match (&self.namespace, resource) {
            (selector, _) if resource.has_namespaces() => selector
                .clone()
                .unwrap_or_else(|| Selector::exactly("default")),
            (None, _) | (_, Resource::Absent) => Selector::default(),
            // Consul's guides put these rules in namespaces. Here every ACL record and every agent
            // counts as part of the default namespace, so a rule for another namespace, such as
            // that of one team's administrator, gives no access to any of them.
            (Some(selector), Resource::Acl | Resource::Agent) if !selector.covers("default") => {
                return Ok(None);
            }
            (_, Resource::Acl | Resource::Agent) => Selector::default(),
            // A service in any namespace is visible only together with its node.
            (_, Resource::Node) if level == Level::Read => Selector::default(),
            _ => {
                return Err(error!(
                    Invalid,
                    "is for a whole partition, not a namespace; move it out of the namespace block"
                ));
            }
        };
        let partition = self
            .partition
            .clone()
            .unwrap_or_else(|| Selector::exactly(policy_partition.as_str()));
        let target = RuleTarget {
            resource,
            partition,
            namespace,
            name,
        };
        Ok(Some((target, level)))
    }
}

impl Resource {
    fn has_namespaces(self) -> bool {
        matches!(
            self,
            Self::Intentions | Self::Key | Self::Service | Self::Session
        )
    }
}

impl Level {
    /// Returns whether a rule with this level gives the `required` access.
    pub(crate) fn grants(self, required: Self) -> bool {
        self != Self::Deny && self >= required
    }
}

impl Selector {
    pub(super) fn exactly(text: &str) -> Self {
        Self {
            text: text.into(),
            exact: true,
        }
    }

    pub(super) fn covers(&self, name: &str) -> bool {
        if self.exact {
            name == self.text
        } else {
            name.starts_with(&self.text)
        }
    }

    pub(super) fn covers_ignoring_case(&self, name: &str) -> bool {
        let compared = if self.exact {
            Some(name)
        } else {
            name.get(..self.text.len())
        };
        compared.is_some_and(|name| name.eq_ignore_ascii_case(&self.text))
    }

    /// Returns the selector's specificity. Of the selectors that cover a name, the one with the
    /// highest rank decides: an exact name beats a prefix, and a longer prefix beats a shorter one.
    pub(super) fn rank(&self) -> (bool, usize) {
        (self.exact, self.text.len())
    }
}

macro_rules! impl_lowercase_display {
    ($($name:ident),+) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&format!("{self:?}").to_ascii_lowercase())
            }
        }
    )+};
}

impl_lowercase_display!(Level, Resource);
