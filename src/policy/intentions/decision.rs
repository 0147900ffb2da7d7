//! [`Decision`]: the outcome of checking a call against intentions, with the rule that decided it.

use std::{fmt, sync::Arc};

use crate::{
    model::{
        Action, ConfigKey, ServiceKey,
        config::intentions::{IntentionSource, Permission},
        is_default,
    },
    runtime::error::{Result, ensure},
};

/// The outcome of checking a call against a [`Policy`](crate::parts::Policy). Its `Display` output
/// names the rule that allowed or denied the call.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Decision<'a> {
    action: Action,
    pub(super) reason: Reason<'a>,
}

/// The reason for a [`Decision`]. The variants that involve an intention hold the key of its config
/// entry, and the intention itself, which is one of that entry's `Sources`.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Reason<'a> {
    /// No intention matched the caller, so the default action applied.
    Default,
    /// The intention's own action applied. The variant borrows the `Arc` rather than its contents,
    /// which saves a memory access on each decision. The `Arc` is dereferenced only if the decision
    /// is displayed.
    Intention(&'a ConfigKey, &'a Arc<IntentionSource>),
    /// The intention's L7 permission at this index matched the request.
    Permission(&'a ConfigKey, &'a IntentionSource, usize),
    /// The intention has L7 permissions, but there was no request to match them against.
    NeedsRequest(&'a ConfigKey, &'a IntentionSource),
    /// None of the intention's L7 permissions matched the request, so the default action applied.
    NoMatchingPermission(&'a ConfigKey, &'a IntentionSource),
    /// The request was denied because application servers could interpret its path in too many ways
    /// to check them all.
    AmbiguousPath(&'a ConfigKey, &'a IntentionSource),
}

impl<'a> Decision<'a> {
    pub(crate) fn new(action: Action, reason: Reason<'a>) -> Self {
        Self { action, reason }
    }

    /// Returns whether the call is allowed.
    pub fn is_allowed(&self) -> bool {
        self.action == Action::Allow
    }

    /// Returns the key of the entry that contains the deciding intention, or `None` if the default
    /// action applied.
    pub fn entry(&self) -> Option<&'a ConfigKey> {
        match self.reason {
            Reason::Intention(key, _)
            | Reason::Permission(key, ..)
            | Reason::NeedsRequest(key, _)
            | Reason::AmbiguousPath(key, _) => Some(key),
            Reason::Default | Reason::NoMatchingPermission(..) => None,
        }
    }

    /// Returns whether the intention has L7 permissions, so that individual requests may be allowed
    /// even though an uninspected connection is denied.
    pub(crate) fn depends_on_request(&self) -> bool {
        matches!(self.reason, Reason::NeedsRequest(..))
    }

    /// Returns the L7 permissions that requests would be matched against, if the decision depends
    /// on the request.
    pub(crate) fn permissions(&self) -> Option<&'a [Permission]> {
        match self.reason {
            Reason::NeedsRequest(_, source) => Some(&source.permissions),
            _ => None,
        }
    }

    /// Describes the decision for `Mesh::why`, which diagnoses all of a caller's traffic rather
    /// than one connection.
    ///
    /// The text differs from `Display` only for an intention with L7 permissions, which is
    /// described as deciding each request rather than as denying the connection.
    pub(crate) fn summary(&self) -> String {
        match self.reason {
            Reason::NeedsRequest(key, source) => {
                format!(
                    "decided for each request by the Permissions of {}",
                    IntentionLabel { key, source }
                )
            }
            _ => self.to_string(),
        }
    }

    /// Returns a `Denied` error that names `caller` and the deciding rule, unless the call is
    /// allowed.
    pub(crate) fn into_result(self, caller: &ServiceKey) -> Result<()> {
        ensure!(self.is_allowed(), Denied, "{caller} is {self}");
        Ok(())
    }
}

impl fmt::Display for Decision<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.is_allowed() {
            "allowed by "
        } else {
            "denied by "
        })?;
        match self.reason {
            Reason::Default => f.write_str("the default policy"),
            Reason::Intention(key, source) => IntentionLabel { key, source }.fmt(f),
            Reason::Permission(key, source, index) => {
                write!(
                    f,
                    "Permissions[{index}] of {}",
                    IntentionLabel { key, source }
                )
            }
            Reason::NeedsRequest(key, source) => {
                write!(
                    f,
                    "{}, which admits only HTTP requests",
                    IntentionLabel { key, source }
                )
            }
            Reason::AmbiguousPath(key, source) => {
                write!(
                    f,
                    "{}, as servers could read the path in too many ways",
                    IntentionLabel { key, source }
                )
            }
            Reason::NoMatchingPermission(key, source) => {
                write!(
                    f,
                    "the default policy, as no permission of {} matches",
                    IntentionLabel { key, source }
                )
            }
        }
    }
}

/// Displays an intention in the form `the intention web => db (precedence 9)`.
struct IntentionLabel<'a> {
    key: &'a ConfigKey,
    source: &'a IntentionSource,
}

impl fmt::Display for IntentionLabel<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { key, source } = self;
        let namespace = source.namespace_in(key);
        f.write_str("the intention ")?;
        match &source.partition {
            Some(partition) => write!(f, "{partition}/{namespace}/")?,
            None if !is_default(&namespace) => write!(f, "{namespace}/")?,
            None => {}
        }
        source.name.fmt(f)?;
        if let Some(peer) = &source.peer {
            write!(f, "@{peer}")?;
        }
        if let Some(group) = &source.sameness_group {
            write!(f, " in the group {group}")?;
        }
        f.write_str(" => ")?;
        if !is_default(&key.namespace) {
            write!(f, "{}/", key.namespace)?;
        }
        write!(f, "{} (precedence {})", key.name, source.precedence)
    }
}
