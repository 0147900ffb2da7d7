//! Parses the source or destination of an intention from a query parameter.

use crate::{
    consul_api::json::Intention,
    model::{Namespace, Partition, PeerName, Scope, ServiceKey, ServiceName, name::Pattern},
    runtime::error::{Result, ResultExt, error},
    server::node::api::request::Params,
};

/// A service or a wildcard, written as `[[partition/]namespace/]name` or
/// `peer:<peer>/[namespace/]name`.
pub(super) struct ServiceSelector {
    /// `None` means the request's partition.
    pub(crate) partition: Option<Partition>,
    pub(crate) peer: Option<PeerName>,
    pub(crate) namespace: Pattern<Namespace>,
    pub(crate) name: Pattern<ServiceName>,
}

impl ServiceSelector {
    /// Parses a required query parameter. `name` is the parameter's name, such as `source`.
    pub(crate) fn from_param(params: &Params, name: &str) -> Result<Self> {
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

    /// Returns the key of the selected service. Fails if the selector has a wildcard.
    pub(crate) fn key(&self, local_partition: &Partition) -> Result<ServiceKey> {
        let (namespace, name) = self
            .namespace
            .exact()
            .zip(self.name.exact())
            .ok_or_else(|| error!(Invalid, "must name one service, not a wildcard"))?;
        Ok(Scope::new(
            self.partition.as_ref().unwrap_or(local_partition).clone(),
            self.peer.clone(),
        )
        .service(namespace.clone(), name.clone()))
    }

    /// Returns the selector's partition, if it names a partition other than `local_partition`.
    pub(super) fn other_partition(&self, local_partition: &Partition) -> Option<Partition> {
        self.partition
            .clone()
            .filter(|partition| partition != local_partition)
    }

    /// Returns whether the source of `intention` applies to this selector, by name or by wildcard.
    /// If `as_source` is `false`, tests the destination instead. Destination names are compared
    /// without regard to case, and source names exactly.
    pub(super) fn is_covered_by(
        &self,
        intention: &Intention,
        as_source: bool,
        local_partition: &Partition,
    ) -> bool {
        let (namespace, name) = if as_source {
            (&intention.source_namespace, &intention.source_name)
        } else {
            (
                &intention.destination_namespace,
                &intention.destination_name,
            )
        };
        let normalize = |name: &Pattern<ServiceName>| {
            name.exact().map(|name| {
                if as_source {
                    name.clone()
                } else {
                    name.lowercased()
                }
            })
        };
        let covers_namespace = namespace.is_any() || *namespace == self.namespace;
        let covers_name = name
            .as_ref()
            .is_some_and(|name| name.is_any() || normalize(name) == normalize(&self.name));
        let covers_scope = if as_source {
            intention.source_peer == self.peer
                && intention.source_partition == self.other_partition(local_partition)
        } else {
            self.other_partition(local_partition).is_none()
        };
        covers_namespace && covers_name && covers_scope
    }
}
