//! Writes the services that an agent reports, whether in its whole state or in a delta.

use std::sync::Arc;

use super::Members;
use crate::{
    cluster::store::writer::Writer,
    model::{Instance, InstanceKey, Node},
    runtime::{
        error::{Result, ensure},
        secret::Secret,
    },
    server::node::{
        auth::authorizer::Authorizer, member::Member, protocol::RegisteredService,
        registry::SERVER_SERVICE,
    },
};

/// Writes the services that an agent reports for its node.
pub(super) struct ServiceWriter<'a, R> {
    pub(super) members: &'a Members,
    pub(super) member: &'a Member,
    pub(super) node: &'a Arc<Node>,
    /// The permissions of the agent's own token.
    pub(super) authorizer: &'a Authorizer,
    /// Returns the permissions of the token that a service was registered with.
    pub(super) resolve_token: R,
}

impl<R: Fn(Option<&Secret>) -> Result<Authorizer>> ServiceWriter<'_, R> {
    /// Stores a service with its checks, unless the catalog has them already. Returns its key.
    pub(super) async fn put(&self, registered: &RegisteredService) -> Result<InstanceKey> {
        let Self {
            members,
            member,
            authorizer,
            ..
        } = *self;
        let RegisteredService {
            service,
            checks,
            token,
        } = registered;
        ensure!(
            service.partition == member.partition && service.id != SERVER_SERVICE,
            Invalid,
            "the service is in another partition than the agent, or has a reserved ID"
        );
        let catalog = &members.catalog;
        let checks = checks.iter().filter(|check| !check.service_id.is_empty());
        let instance = Instance {
            node: self.node.clone(),
            service: service.clone(),
            checks: checks.cloned().collect(),
        };
        let old = catalog
            .node(&member.partition, &member.name)
            .instance(&service.namespace, &service.id);
        let same_service = old.filter(|old| old.service == *service);
        if same_service.is_none() && authorizer.require_can_register(service).is_err() {
            (self.resolve_token)(token.as_ref())?.require_can_register(service)?;
        }
        let is_stored = same_service.is_some_and(|old| old.service_checks().eq(&instance.checks))
            && !catalog.has_unstored_failures(&member.partition, &member.name);
        if !is_stored {
            let put = |writer: &mut Writer<'_>| catalog.put_instance(writer, &instance);
            members.write_as_member(member, authorizer, put).await?;
        }
        Ok(instance.key())
    }

    pub(super) async fn delete(&self, keys: Vec<InstanceKey>) -> Result<()> {
        let Self {
            members,
            member,
            authorizer,
            ..
        } = *self;
        for chunk in keys.chunks(Writer::MAX_RECORDS) {
            let delete = |writer: &mut Writer<'_>| {
                chunk
                    .iter()
                    .try_for_each(|key| members.catalog.delete_instance(writer, key))
            };
            members.write_as_member(member, authorizer, delete).await?;
        }
        Ok(())
    }
}
