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
    pub(super) ground: Reason<'a>,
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
    NoPermission(&'a ConfigKey, &'a IntentionSource),
    /// The request's path has too many readings to try them all.
    Ambiguous(&'a ConfigKey, &'a IntentionSource),
}

impl<'a> Decision<'a> {
    pub(crate) fn new(action: Action, ground: Reason<'a>) -> Self {
        Self { action, ground }
    }

    /// Whether the call may go ahead.
    pub fn is_allowed(&self) -> bool {
        self.action == Action::Allow
    }

    /// The entry that holds the deciding intention, or `None` if the default policy decided.
    pub fn entry(&self) -> Option<&'a ConfigKey> {
        match self.ground {
            Reason::Intention(key, _)
            | Reason::Permission(key, ..)
            | Reason::NeedsRequest(key, _)
            | Reason::Ambiguous(key, _) => Some(key),
            Reason::Default | Reason::NoPermission(..) => None,
        }
    }

    /// Whether some request might be allowed although the bare connection is not.
    pub(crate) fn depends_on_request(&self) -> bool {
        matches!(self.ground, Reason::NeedsRequest(..))
    }

    /// What a request would be tried against.
    pub(crate) fn permissions(&self) -> Option<&'a [Permission]> {
        match self.ground {
            Reason::NeedsRequest(_, source) => Some(&source.permissions),
            _ => None,
        }
    }

    /// As it displays, but for someone who is asking about all calls and not making one.
    pub(crate) fn in_general(&self) -> String {
        match self.ground {
            Reason::NeedsRequest(key, source) => {
                format!(
                    "decided for each request by the Permissions of {}",
                    Named(key, source)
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
        match self.ground {
            Reason::Default => f.write_str("the default policy"),
            Reason::Intention(key, source) => Named(key, source).fmt(f),
            Reason::Permission(key, source, index) => {
                write!(f, "Permissions[{index}] of {}", Named(key, source))
            }
            Reason::NeedsRequest(key, source) => {
                write!(f, "{}, which admits only HTTP requests", Named(key, source))
            }
            Reason::Ambiguous(key, source) => {
                write!(
                    f,
                    "{}, as servers could read the path in too many ways",
                    Named(key, source)
                )
            }
            Reason::NoPermission(key, source) => {
                write!(
                    f,
                    "the default policy, as no permission of {} matches",
                    Named(key, source)
                )
            }
        }
    }
}

struct Named<'a>(&'a ConfigKey, &'a IntentionSource);

impl fmt::Display for Named<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(key, source) = self;
        let namespace = source.namespace_in(key);
        f.write_str("the intention ")?;
        match &source.partition {
            Some(partition) => write!(f, "{partition}/{namespace}/")?,
            None if !is_default(&namespace) => write!(f, "{namespace}/")?,
            None => {}
        }
        source.name.fmt(f)?;
        source
            .peer
            .iter()
            .try_for_each(|peer| write!(f, "@{peer}"))?;
        source
            .sameness_group
            .iter()
            .try_for_each(|group| write!(f, " in the group {group}"))?;
        f.write_str(" => ")?;
        if !is_default(&key.namespace) {
            write!(f, "{}/", key.namespace)?;
        }
        write!(f, "{} (precedence {})", key.name, source.precedence)
    }
}
