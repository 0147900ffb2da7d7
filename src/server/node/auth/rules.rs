//! The rules of a policy, read from HCL or JSON.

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

const MAX_BYTES: usize = 256 << 10;
const NO_WILDCARD: &str = "* is no wildcard here; use the _prefix form without it";

/// By their names in a policy. Each has a `_prefix` form too.
const NAMED: [(&str, Resource); 7] = [
    ("agent", Resource::Agent),
    ("event", Resource::Absent),
    ("key", Resource::Key),
    ("node", Resource::Node),
    ("query", Resource::Absent),
    ("service", Resource::Service),
    ("session", Resource::Session),
];
const UNNAMED: [(&str, Resource); 5] = [
    ("acl", Resource::Acl),
    ("keyring", Resource::Absent),
    ("mesh", Resource::Mesh),
    ("operator", Resource::Operator),
    ("peering", Resource::Peering),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Resource {
    Acl,
    Agent,
    Intentions,
    Key,
    Mesh,
    Node,
    Operator,
    Peering,
    Service,
    Session,
    /// One of Consul's that guards nothing here.
    Absent,
}

/// Of two rules for the same thing, the later level wins. Up to `Write`, each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Level {
    Read,
    List,
    Write,
    Deny,
}

/// A name, or the start of one.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Selector {
    pub(crate) text: String,
    pub(super) exact: bool,
}

/// What a rule is about.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct RuleTarget {
    pub(crate) resource: Resource,
    pub(crate) partition: Selector,
    pub(super) namespace: Selector,
    pub(crate) name: Selector,
}

pub(crate) type AclRule = (RuleTarget, Level);

/// The `partition` and `namespace` blocks around a rule.
#[derive(Clone, Default)]
struct Within {
    partition: Option<Selector>,
    namespace: Option<Selector>,
}

#[derive(Deserialize)]
struct RuleBlock {
    policy: Level,
    intentions: Option<Level>,
}

/// The rules of a policy that belongs to `home`.
pub(crate) fn parse(text: &str, home: &Partition) -> Result<Vec<AclRule>> {
    ensure!(
        text.len() <= MAX_BYTES,
        TooLarge,
        "is over {} KiB",
        MAX_BYTES >> 10
    );
    let mut rules = Vec::new();
    // The parser takes a text of nothing but comments for a mistake, and here it is a policy without rules.
    let padded = files::parse_text(&format!("{text}\n{{}}"));
    if !padded.is_ok_and(|it| it.entries().is_some_and(|entries| entries.is_empty())) {
        read_block(
            &files::parse_text(text)?,
            home,
            &Within::default(),
            &mut rules,
        )?;
    }
    Ok(rules)
}

/// What a service identity stands for.
pub(crate) fn of_identity(
    service: &str,
    home: &Partition,
) -> impl Iterator<Item = AclRule> + use<> {
    let own = [service.to_owned(), format!("{service}{SIDECAR_SUFFIX}")].map(|text| {
        (
            Resource::Service,
            Selector { text, exact: true },
            Level::Write,
        )
    });
    let others = [Resource::Intentions, Resource::Node, Resource::Service]
        .map(|it| (it, Selector::default(), Level::Read));
    let home = home.clone();
    own.into_iter()
        .chain(others)
        .filter_map(move |(resource, name, level)| {
            Within::default().rule(resource, name, level, &home).ok()
        })
}

fn read_block(
    block: &Document,
    home: &Partition,
    within: &Within,
    rules: &mut Vec<AclRule>,
) -> Result<()> {
    for (key, value) in entries(block)? {
        read_entry(key, value, home, within, rules).at(key.escape_debug())?;
    }
    Ok(())
}

fn read_entry(
    key: &str,
    value: &Document,
    home: &Partition,
    within: &Within,
    rules: &mut Vec<AclRule>,
) -> Result<()> {
    let (kind, exact) = key
        .strip_suffix("_prefix")
        .map_or((key, true), |kind| (kind, false));
    let find =
        |among: &[(&str, Resource)], name| among.iter().find(|it| it.0 == name).map(|it| it.1);
    if let Some(resource) = find(&UNNAMED, key) {
        ensure!(
            value.entries().is_none(),
            Invalid,
            r#"takes no block; write {key} = "read""#
        );
        let Some(level) = value.read(UnknownKeys::Refuse)? else {
            return Ok(());
        };
        return within
            .rule(resource, Selector::default(), level, home)
            .map(|rule| rules.push(rule));
    }
    let resource = find(&NAMED, kind);
    if resource.is_none() && !matches!(kind, "partition" | "namespace") {
        // Consul passes over it, but then a misspelt deny is a hole.
        let hint = suggestion(kind, NAMED.iter().chain(&UNNAMED).map(|it| it.0));
        return Err(error!(Invalid, "there is no such resource{hint}"));
    }
    for (label, inside) in entries(value)? {
        let name = Selector {
            text: label.clone(),
            exact,
        };
        let outcome = match resource {
            Some(resource) => inside.items().iter().try_for_each(|body| {
                let RuleBlock { policy, intentions } = body.read(UnknownKeys::Refuse)?;
                let about_service = resource == Resource::Service;
                ensure!(
                    about_service || intentions.is_none(),
                    Invalid.at("intentions"),
                    "is for services only"
                );
                if about_service {
                    let implied = if policy == Level::Deny {
                        policy
                    } else {
                        Level::Read
                    };
                    rules.push(within.rule(
                        Resource::Intentions,
                        name.clone(),
                        intentions.unwrap_or(implied),
                        home,
                    )?);
                }
                within
                    .rule(resource, name.clone(), policy, home)
                    .map(|rule| rules.push(rule))
            }),
            None => within
                .entering(kind, name, home)
                .and_then(|within| read_block(inside, home, &within, rules)),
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

impl Within {
    fn entering(&self, kind: &str, selector: Selector, home: &Partition) -> Result<Self> {
        let selector = Selector {
            text: selector.text.to_ascii_lowercase(),
            ..selector
        };
        ensure!(
            self.namespace.is_none(),
            Invalid,
            "cannot be inside a namespace"
        );
        ensure!(!selector.text.contains('*'), Invalid, "{NO_WILDCARD}");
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
        let reaches = home.is_default() || selector == Selector::exactly(home.as_str());
        ensure!(
            reaches,
            Invalid,
            "only a policy of the default partition can reach beyond its own"
        );
        Ok(Self {
            partition: Some(selector),
            namespace: None,
        })
    }

    fn rule(
        &self,
        resource: Resource,
        name: Selector,
        level: Level,
        home: &Partition,
    ) -> Result<AclRule> {
        ensure!(
            level != Level::List || resource == Resource::Key,
            Invalid,
            "only keys have the level list"
        );
        if level == Level::Deny {
            // These would be taken to protect something, and would not.
            ensure!(!name.text.ends_with('*'), Invalid, "{NO_WILDCARD}");
            ensure!(
                !name.text.starts_with('/'),
                Invalid,
                "clients drop a leading /, so leave it out here too"
            );
        }
        let reads_nodes = resource == Resource::Node && level == Level::Read;
        let namespace = match &self.namespace {
            given if resource.has_namespaces() => given
                .clone()
                .unwrap_or_else(|| Selector::exactly("default")),
            Some(_) if !reads_nodes => {
                return Err(error!(Invalid, "is for a whole partition, not a namespace"));
            }
            _ => Selector::default(),
        };
        let partition = self
            .partition
            .clone()
            .unwrap_or_else(|| Selector::exactly(home.as_str()));
        Ok((
            RuleTarget {
                resource,
                partition,
                namespace,
                name,
            },
            level,
        ))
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
    pub(crate) fn grants(self, wanted: Self) -> bool {
        self != Self::Deny && self >= wanted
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

    pub(super) fn covers_in_any_case(&self, name: &str) -> bool {
        let compared = if self.exact {
            Some(name)
        } else {
            name.get(..self.text.len())
        };
        compared.is_some_and(|name| name.eq_ignore_ascii_case(&self.text))
    }

    /// Among those that cover a name, the highest decides.
    pub(super) fn rank(&self) -> (bool, usize) {
        (self.exact, self.text.len())
    }
}

macro_rules! displayed_in_lower_case {
    ($($name:ident),+) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&format!("{self:?}").to_ascii_lowercase())
            }
        }
    )+};
}

displayed_in_lower_case!(Level, Resource);
