//! The handlers for the cluster's servers, its members and its snapshots.

use std::{collections::BTreeMap, time::Duration};

use axum::{extract::Path, response::IntoResponse};
use http::{StatusCode, header::CONTENT_TYPE};
use serde_json::{Value, json};

use super::ServerApi;
use crate::{
    cluster::election::{ServerList, ServerRecord},
    consul_api::archive::Archive,
    model::{HostPort, Partition},
    runtime::error::Result,
    server::{
        control::snapshot,
        node::api::{
            agent::member_json,
            blocking::with_index_headers,
            body::Upload,
            reply::{RenderedResponse, Reply, empty_response, json, json_with_status},
        },
    },
};

/// How long a client may take to upload a snapshot.
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(1800);

/// Returns the leader's address. The address is empty if there is no leader, or if this server is
/// cut off from the store and may therefore have an outdated record of the leader.
pub(crate) async fn leader(api: ServerApi) -> Reply {
    let server_list = api.server.cluster.election.server_list().get();
    let leader = server_list
        .leader_record()
        .filter(|_| api.role.stale_for().is_none());
    json(
        &leader
            .map(|leader| server_address(&api, leader))
            .transpose()?
            .unwrap_or_default(),
    )
}

/// Lists the addresses of the servers. These are peers in Raft's sense, not cluster peerings.
pub(super) async fn peers(api: ServerApi) -> Reply {
    let server_list = api.server.cluster.election.server_list().get();
    let mut addresses = server_list
        .members
        .values()
        .map(|server| server_address(&api, server))
        .collect::<Result<Vec<_>>>()?;
    addresses.sort();
    json(&addresses)
}

/// Lists the servers in the format of Consul's Raft configuration. The servers do not run Raft
/// themselves, so `Voter` and `ProtocolVersion` are constants. `Formats` lists the store's record
/// formats that a server can read, and `Format` is the newest that every server can read.
pub(crate) async fn raft_configuration(api: ServerApi) -> Reply {
    let server_list = api.server.cluster.election.server_list().get();
    let mut servers: Vec<_> = server_list.members.iter().collect();
    servers.sort_by_key(|(_, server)| &server.node);
    let item = |(id, server): (&String, &ServerRecord)| {
        Ok(json!({
            "ID": id,
            "Node": server.node,
            "Address": server_address(&api, server)?,
            "Leader": server_list.leader.as_ref() == Some(id),
            "ProtocolVersion": "3",
            "Voter": true,
            "Version": server.version,
            "Formats": server.formats,
        }))
    };
    let servers = servers.into_iter().map(item).collect::<Result<Vec<_>>>()?;
    json(&json!({
        "Servers": servers,
        "Index": api.catalog.replica.index(),
        "Format": server_list.common_format(),
    }))
}

/// Handles `/v1/operator/autopilot/health`, which load balancers and monitors ask.
pub(super) async fn server_health(api: ServerApi) -> Reply {
    let server_list = api.server.cluster.election.server_list().get();
    let mut summary = health_summary(&server_list);
    summary["Servers"] = json!(Vec::from_iter(
        running_servers(&api, &server_list)?.values()
    ));
    let status = match server_list.leader {
        Some(_) => StatusCode::OK,
        None => StatusCode::TOO_MANY_REQUESTS,
    };
    json_with_status(status, &summary)
}

/// Handles `/v1/operator/autopilot/state`, which has the same facts in another shape.
pub(super) async fn server_state(api: ServerApi) -> Reply {
    let server_list = api.server.cluster.election.server_list().get();
    let mut summary = health_summary(&server_list);
    summary["Servers"] = json!(running_servers(&api, &server_list)?);
    summary["Leader"] = json!(server_list.leader);
    summary["Voters"] = json!(Vec::from_iter(server_list.members.keys()));
    json(&summary)
}

/// The servers need no quorum of their own, so the cluster works while one of them runs.
fn health_summary(server_list: &ServerList) -> Value {
    json!({
        "Healthy": server_list.leader.is_some(),
        "FailureTolerance": server_list.members.len().saturating_sub(1),
    })
}

/// Describes the servers by ID. A server is listed only while it renews its lease, so each is healthy.
/// Raft's terms and indexes are left out.
fn running_servers(api: &ServerApi, server_list: &ServerList) -> Result<BTreeMap<String, Value>> {
    let describe = |(id, server): (&String, &ServerRecord)| {
        let is_leader = server_list.leader.as_ref() == Some(id);
        let description = json!({
            "ID": id,
            "Name": server.node,
            "Address": server_address(api, server)?,
            "Version": server.version,
            "Healthy": true,
            "Leader": is_leader,
            "Voter": true,
            "Status": if is_leader { "leader" } else { "voter" },
        });
        Ok((id.clone(), description))
    };
    server_list.members.iter().map(describe).collect()
}

/// Lists the servers, and the agents of the request's partition.
pub(crate) async fn members(api: ServerApi) -> Reply {
    let mut members = api.server.members.table.all();
    members.retain(|member| {
        (member.is_server() || member.partition == *api.partition())
            && api.authorizer.can_see_node(api.partition(), &member.name)
    });
    json(
        &members
            .iter()
            .map(|member| member_json(&api, member))
            .collect::<Vec<_>>(),
    )
}

/// Removes a member that is no longer running, along with its node.
pub(super) async fn force_leave(api: ServerApi, Path(node): Path<String>) -> Reply {
    if let Some(member) = api.server.members.table.member(api.partition(), &node) {
        api.audit
            .note(format_args!("remove the member {}", member.name));
    }
    // The agent ID is `None` because an operator asks for the removal, not the departing agent.
    empty_response(
        api.server
            .members
            .remove(api.partition(), &node, None, &api.authorizer)
            .await,
    )
}

pub(super) async fn save_snapshot(api: ServerApi) -> Reply {
    let (archive, index) = snapshot::save(&api.catalog.replica).await?;
    api.audit
        .note(format_args!("save a snapshot at the index {index}"));
    let response = with_index_headers(RenderedResponse::new(StatusCode::OK, archive), index);
    Ok(([(CONTENT_TYPE, "application/x-gzip")], response).into_response())
}

pub(super) async fn restore_snapshot(api: ServerApi, upload: Upload) -> Reply {
    let server = &api.server;
    let archive = upload.read(Archive::MAX_BYTES, UPLOAD_TIMEOUT).await?;
    api.audit.note("replace the whole cluster with a snapshot");
    if archive.is_empty() {
        // Before each restore, `Remote` sends an empty body to find out whether it has permission.
        api.audit.skip();
    }
    snapshot::restore(
        &server.cluster,
        archive,
        api.mesh.datacenter(),
        server.has_acl_setting,
    )
    .await?;
    // The snapshot may not list this server, so register it again. A failure is retried in the
    // background.
    _ = server
        .members
        .register_local_server(&api.registries.node)
        .await;
    empty_response(Ok(()))
}

/// Returns the address in the server's member record, or else the first address in its election
/// record.
pub(crate) fn server_address(api: &ServerApi, server: &ServerRecord) -> Result<String> {
    let member = api
        .server
        .members
        .table
        .member(&Partition::default(), &server.node);
    let member_address = member.and_then(|member| HostPort::new(&member.address, member.port).ok());
    Ok(member_address
        .as_ref()
        .or(server.addresses.first())
        .map(ToString::to_string)
        .unwrap_or_default())
}
