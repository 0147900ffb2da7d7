//! Protects the registrations of proxies, gateways and Connect-native services, on a server that
//! has a durable store and no ACLs. Only the server's *owners* may change them: the Unix user
//! `root`, and the user that runs the server.
//!
//! [`Authorizer::write_on_node`] checks each instance that a write replaces. Some changes affect
//! every instance on a node without writing those instances, and need the check in this file.

use crate::{
    cluster::catalog::stored::StoredCatalog, model::Partition, runtime::error::Result,
    server::node::auth::authorizer::Authorizer,
};

/// Fails if the client is not an owner and `node` has a proxy, a gateway or a Connect-native
/// instance.
///
/// Call this before deleting a node or changing its record. Deleting a node deletes its instances,
/// and an instance without an address of its own is reached at the node's address.
pub(super) fn require_owner_for_node(
    authorizer: &Authorizer,
    catalog: &StoredCatalog,
    partition: &Partition,
    node: &str,
) -> Result<()> {
    if authorizer.require_owner().is_ok() {
        return Ok(());
    }
    let view = catalog.watch_node(partition, node).get();
    view.iter()
        .flat_map(|view| &view.instances)
        .try_for_each(|instance| authorizer.require_owner_for(&instance.service))
}
