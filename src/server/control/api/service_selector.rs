//! The source or destination of an intention, as a URL spells it.

use crate::{
    consul_api::json::Intention,
    model::{Namespace, Partition, PeerName, Scope, ServiceKey, ServiceName, name::Pattern},
    runtime::error::{Result, ResultExt, error},
    server::node::api::request::Params,
};

/// `[[partition/]namespace/]name`, or `peer:<peer>/[namespace/]name`.
pub(super) struct ServiceSelector {
    /// `None` for that of the request.
    pub(crate) partition: Option<Partition>,
    pub(crate) peer: Option<PeerName>,
    pub(crate) namespace: Pattern<Namespace>,
    pub(crate) name: Pattern<ServiceName>,
}

impl ServiceSelector {
    pub(crate) fn of(params: &Params, name: &str) -> Result<Self> {
        Self::parse(params.required(name)?).at(name)
    }

    pub(crate) fn parse(text: &str) -> Result<Self> {
        let (peer, text) = match text
            .strip_prefix("peer:")
            .and_then(|rest| rest.split_once('/'))
        {
            Some((peer, rest)) => (Some(peer.parse()?), rest),
            None => (None, text),
        };
        let mut parts = text.rsplitn(3, '/');
        let name = parts.next().unwrap_or_default().parse()?;
        let namespace = parts
            .next()
            .map(str::parse)
            .transpose()?
            .unwrap_or_default();
        let partition = parts.next().map(Partition::or_default).transpose()?;
        Ok(Self {
            partition,
            peer,
            namespace,
            name,
        })
    }

    /// Fails for a wildcard.
    pub(crate) fn key(&self, home: &Partition) -> Result<ServiceKey> {
        let (namespace, name) = self
            .namespace
            .exact()
            .zip(self.name.exact())
            .ok_or_else(|| error!(Invalid, "* names no one service"))?;
        Ok(Scope::new(
            self.partition.as_ref().unwrap_or(home).clone(),
            self.peer.clone(),
        )
        .service(namespace.clone(), name.clone()))
    }

    /// The partition that it names, if that is not `home`.
    pub(super) fn elsewhere(&self, home: &Partition) -> Option<Partition> {
        self.partition.clone().filter(|partition| partition != home)
    }

    pub(super) fn is_covered_by(&self, it: &Intention, as_source: bool, home: &Partition) -> bool {
        let (namespace, name) = if as_source {
            (&it.source_namespace, &it.source_name)
        } else {
            (&it.destination_namespace, &it.destination_name)
        };
        let fold = |name: &Pattern<ServiceName>| {
            name.exact().map(|name| {
                if as_source {
                    name.clone()
                } else {
                    name.folded()
                }
            })
        };
        (namespace.is_any() || *namespace == self.namespace)
            && name
                .as_ref()
                .is_some_and(|name| name.is_any() || fold(name) == fold(&self.name))
            && if as_source {
                it.source_peer == self.peer && it.source_partition == self.elsewhere(home)
            } else {
                self.elsewhere(home).is_none()
            }
    }
}
