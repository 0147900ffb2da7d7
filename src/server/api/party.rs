//! The source or destination of an intention, as a URL spells it.

use super::request::{Params, expect_default_partition};
use crate::{
    base::error::{Result, ResultExt, error},
    model::{Namespace, Partition, PeerName, Scope, ServiceKey, ServiceName, name::Pattern},
    remote::json::Intention,
};

/// `[[partition/]namespace/]name`, or `peer:<peer>/[namespace/]name`.
pub(super) struct Party {
    pub(super) peer: Option<PeerName>,
    pub(super) namespace: Pattern<Namespace>,
    pub(super) name: Pattern<ServiceName>,
}

impl Party {
    pub(super) fn of(params: &Params, name: &str) -> Result<Self> {
        Self::parse(params.required(name)?).at(name)
    }

    pub(super) fn parse(text: &str) -> Result<Self> {
        let (peer, text) = match text.strip_prefix("peer:").and_then(|rest| rest.split_once('/')) {
            Some((peer, rest)) => (Some(peer.parse()?), rest),
            None => (None, text),
        };
        let mut parts = text.rsplitn(3, '/');
        let name = parts.next().unwrap_or_default().parse()?;
        let namespace = parts.next().map(str::parse).transpose()?.unwrap_or_default();
        expect_default_partition(&Partition::or_default(parts.next().unwrap_or_default())?)?;
        Ok(Self { peer, namespace, name })
    }

    /// Fails for a wildcard.
    pub(super) fn key(&self) -> Result<ServiceKey> {
        let (namespace, name) = self
            .namespace
            .exact()
            .zip(self.name.exact())
            .ok_or_else(|| error!(Invalid, "* names no one service"))?;
        Ok(Scope::new(Partition::default(), self.peer.clone()).service(namespace.clone(), name.clone()))
    }

    pub(super) fn is_covered_by(&self, it: &Intention, as_source: bool) -> bool {
        let (namespace, name) = if as_source {
            (&it.source_namespace, &it.source_name)
        } else {
            (&it.destination_namespace, &it.destination_name)
        };
        let fold = |name: &Pattern<ServiceName>| {
            name.exact().map(|name| if as_source { name.clone() } else { name.folded() })
        };
        (namespace.is_any() || *namespace == self.namespace)
            && name.as_ref().is_some_and(|name| name.is_any() || fold(name) == fold(&self.name))
            && (!as_source || (it.source_peer == self.peer && it.source_partition.is_none()))
    }
}
