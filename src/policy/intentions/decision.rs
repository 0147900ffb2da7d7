//! A verdict, and the rule that made it.

use std::{fmt, sync::Arc};

use crate::{
    model::{
        Action, ConfigKey, ServiceKey,
        config::intentions::{IntentionSource, Permission},
        is_default,
    },
    runtime::error::{Result, ensure},
};

/// Whether a call is allowed. Its `Display` names the rule that says so.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Decision<'a> {
    action: Action,
    pub(super) reason: Reason<'a>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Reason<'a> {
    Default,
    /// Even the pointer to the source is read only when someone asks why.
    Intention(&'a ConfigKey, &'a Arc<IntentionSource>),
    Permission(&'a ConfigKey, &'a IntentionSource, usize),
    /// The intention has permissions, and there was no request to try them on.
    NeedsRequest(&'a ConfigKey, &'a IntentionSource),
    /// None of the intention's permissions matched, so the default applied.
    NoMatchingPermission(&'a ConfigKey, &'a IntentionSource),
    /// The request's path has too many readings to try them all.
    AmbiguousPath(&'a ConfigKey, &'a IntentionSource),
}

impl<'a> Decision<'a> {
    pub(crate) fn new(action: Action, reason: Reason<'a>) -> Self {
        Self { action, reason }
    }

    /// Whether the call may go ahead.
    pub fn is_allowed(&self) -> bool {
        self.action == Action::Allow
    }

    /// The entry that holds the deciding intention, or `None` if the default policy decided.
    pub fn entry(&self) -> Option<&'a ConfigKey> {
        match self.reason {
            Reason::Intention(key, _)
            | Reason::Permission(key, ..)
            | Reason::NeedsRequest(key, _)
            | Reason::AmbiguousPath(key, _) => Some(key),
            Reason::Default | Reason::NoMatchingPermission(..) => None,
        }
    }

    /// Whether some request might be allowed although the bare connection is not.
    pub(crate) fn depends_on_request(&self) -> bool {
        matches!(self.reason, Reason::NeedsRequest(..))
    }

    /// What a request would be tried against.
    pub(crate) fn permissions(&self) -> Option<&'a [Permission]> {
        match self.reason {
            Reason::NeedsRequest(_, source) => Some(&source.permissions),
            _ => None,
        }
    }

    /// As it displays, but for someone who is asking about all calls and not making one.
    pub(crate) fn in_general(&self) -> String {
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
