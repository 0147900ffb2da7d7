//! The audit log: one line for each request that changes policy, ACLs, peerings or the CA, saves or
//! restores a snapshot, or changes a member's tokens, files or membership.
//!
//! The `gate` middleware starts an [`AuditRecord`] for such a request, and the handler adds what it
//! changes. Nothing is copied from the URL or the body unless it has been validated, because a user
//! can put a secret in the wrong place.

use std::{fmt::Display, net::SocketAddr, sync::Arc};

use http::{Request, StatusCode};
use parking_lot::Mutex;
use serde::Serialize;

use super::request::NODE_HEADER;
use crate::{model::json_diff::field_changes, runtime::log::RateLimit};

/// The `tracing` target of the audit log's events.
const TARGET: &str = "meshpact::audit";
/// How many of the changed fields of one entry or record are logged.
const MAX_FIELDS: usize = 50;
/// The length at which the description of one field is cut off.
const MAX_FIELD_BYTES: usize = 4096;
const MAX_NODE_BYTES: usize = 256;

/// The description of a reload.
pub(super) const RELOAD: &str = "reload this node's files";

/// The only path whose reads are logged as well as its writes.
const SNAPSHOT_PATH: &str = "/v1/snapshot";
/// The paths under which writes are logged.
const AUDITED_PATHS: [&str; 18] = [
    "/v1/acl/auth-method",
    "/v1/acl/binding-rule",
    "/v1/acl/bootstrap",
    "/v1/acl/login",
    "/v1/acl/logout",
    "/v1/acl/policy",
    "/v1/acl/role",
    "/v1/acl/token",
    "/v1/agent/force-leave",
    "/v1/agent/leave",
    "/v1/agent/reload",
    "/v1/agent/token",
    "/v1/config",
    "/v1/connect/intentions",
    "/v1/meshpact/ca/rotate",
    "/v1/meshpact/config",
    "/v1/peering",
    SNAPSHOT_PATH,
];

/// The other end of a request's connection.
#[derive(Clone)]
pub(crate) struct Client {
    pub(crate) address: SocketAddr,
    pub(crate) certificate_subject: Option<Arc<str>>,
}

/// Where a handler notes what its request changes. It does nothing for a request that is not logged.
#[derive(Clone, Default)]
pub(crate) struct Audit(Option<Arc<Mutex<Notes>>>);

#[derive(Default)]
struct Notes {
    /// The accessor ID and the description of the request's token.
    token: Option<(String, String)>,
    changes: Vec<String>,
    /// Whether the changes were not made although the response is a success.
    is_unapplied: bool,
    is_skipped: bool,
}

/// One request in the audit log. The line is written when this value is dropped, so a request whose
/// client disconnects is logged too.
pub(super) struct AuditRecord {
    operation: String,
    client: Option<Client>,
    /// The agent that has forwarded the request, according to the client.
    forwarded_by: Option<String>,
    notes: Arc<Mutex<Notes>>,
    status: Option<StatusCode>,
}

impl Audit {
    pub(super) fn is_logged(&self) -> bool {
        self.0.is_some()
    }

    pub(super) fn set_token(&self, accessor_id: String, description: String) {
        self.edit(|notes| notes.token = Some((accessor_id, description)));
    }

    /// Notes a change that the request is about to make. `change` must hold no secret.
    pub(crate) fn note(&self, change: impl Display) {
        self.edit(|notes| notes.changes.push(change.to_string()));
    }

    /// Notes that `subject` goes from `old` to `new`, where `None` means that it does not exist.
    pub(crate) fn note_edit<T: Serialize>(
        &self,
        subject: impl Display,
        old: Option<&T>,
        new: Option<&T>,
    ) {
        self.note(describe_edit(subject, old, new));
    }

    /// Notes that the request has changed nothing, although its response is a success.
    pub(crate) fn note_unapplied(&self) {
        self.edit(|notes| notes.is_unapplied = true);
    }

    /// Leaves the request out of the log.
    pub(crate) fn skip(&self) {
        self.edit(|notes| notes.is_skipped = true);
    }

    fn edit(&self, edit: impl FnOnce(&mut Notes)) {
        if let Some(notes) = &self.0 {
            edit(&mut notes.lock());
        }
    }
}

impl AuditRecord {
    /// Returns `None` if `request` does not belong in the audit log.
    pub(super) fn start<B>(request: &Request<B>) -> Option<Self> {
        let path = request.uri().path();
        if request.method().is_safe() && path != SNAPSHOT_PATH {
            return None;
        }
        let prefix = AUDITED_PATHS.iter().find(|it| path.starts_with(*it))?;
        let node = request.headers().get(NODE_HEADER);
        let node = node.and_then(|node| node.to_str().ok());
        let node = node.map(|node| percent_encoding::percent_decode_str(node).decode_utf8_lossy());
        Some(Self {
            operation: format!("{} {prefix}", request.method()),
            client: request.extensions().get().cloned(),
            forwarded_by: node.map(|node| truncated(node.into(), MAX_NODE_BYTES)),
            notes: Arc::default(),
            status: None,
        })
    }

    pub(super) fn audit(&self) -> Audit {
        Audit(Some(self.notes.clone()))
    }

    pub(super) fn finish(mut self, status: StatusCode) {
        self.status = Some(status);
    }
}

impl Drop for AuditRecord {
    fn drop(&mut self) {
        // Anyone can send requests that change nothing, and must not be able to fill the disk that way.
        static WITHOUT_CHANGES: RateLimit = RateLimit::new();

        let notes = self.notes.lock();
        if notes.is_skipped {
            return;
        }
        let outcome = match self.status {
            Some(status) if status.is_success() && !notes.is_unapplied => "ok",
            Some(StatusCode::FORBIDDEN) => "denied",
            None | Some(StatusCode::GATEWAY_TIMEOUT) => "unknown",
            Some(_) => "failed",
        };
        let mut suppressed = 0;
        if notes.changes.is_empty() {
            let Some(count) = WITHOUT_CHANGES.admit() else {
                return;
            };
            suppressed = count;
        }
        let client = self.client.as_ref();
        let token = notes.token.as_ref();
        tracing::info!(
            target: TARGET,
            operation = self.operation,
            outcome,
            status = self.status.map(|status| status.as_u16()),
            accessor_id = token.map(|(id, _)| id.as_str()),
            token_description = token.map(|(_, description)| description.as_str()),
            certificate = client.and_then(|client| client.certificate_subject.as_deref()),
            client = client.map(|client| tracing::field::display(client.address)),
            forwarded_by = self.forwarded_by,
            changes = notes.changes.join("; "),
            suppressed = (suppressed > 0).then_some(suppressed),
            "audit"
        );
    }
}

/// Logs that the node has created `subject` because its own files or settings ask for it.
pub(crate) fn log_creation_from_files(subject: impl Display, created: &impl Serialize) {
    tracing::info!(
        target: TARGET,
        operation = "load files",
        outcome = "ok",
        changes = describe_edit(subject, None, Some(created)),
        "audit"
    );
}

/// Logs a reload that the host program has asked for, which is how the program handles SIGHUP.
pub(crate) fn log_reload_by_host(is_ok: bool) {
    let outcome = if is_ok { "ok" } else { "failed" };
    tracing::info!(target: TARGET, operation = "load files", outcome, changes = RELOAD, "audit");
}

fn describe_edit<T: Serialize>(subject: impl Display, old: Option<&T>, new: Option<&T>) -> String {
    let changes = field_changes(old, new);
    let verb = match (old, new) {
        _ if changes.is_empty() => return format!("{subject} stays as it is"),
        (None, _) => "created",
        (_, None) => "deleted",
        _ => "changed",
    };
    let omitted = changes.len().saturating_sub(MAX_FIELDS);
    let mut fields = Vec::new();
    for change in changes.into_iter().take(MAX_FIELDS) {
        let text = change.without_secrets().to_string();
        fields.push(truncated(text, MAX_FIELD_BYTES));
    }
    if omitted > 0 {
        fields.push(format!("and {omitted} more"));
    }
    format!("{verb} {subject} ({})", fields.join(", "))
}

fn truncated(mut text: String, max_bytes: usize) -> String {
    if text.len() > max_bytes {
        text.truncate(text.floor_char_boundary(max_bytes));
        text.push('…');
    }
    text
}

#[cfg(test)]
mod tests {
    use super::AUDITED_PATHS;

    #[test]
    fn every_write_route_is_audited_unless_it_is_known_to_change_no_access() {
        let unaudited = [
            "agent/check/",
            "agent/connect/authorize",
            "agent/maintenance",
            "agent/service/",
            "catalog/",
            "kv/",
            "meshpact/heartbeat/",
            "meshpact/node/",
            "meshpact/sign",
            "meshpact/traffic",
            "session/",
            "txn",
        ];
        let tables = [
            include_str!("routes.rs"),
            include_str!("../../control/api/routes.rs"),
            include_str!("../../agent/api/routes.rs"),
        ];
        let routes = tables.iter().flat_map(|table| table.lines());
        let routes = routes.filter_map(|line| line.trim().split_once(" \"/v1/"));
        let writes: Vec<_> = routes.filter(|(method, _)| *method != "GET").collect();
        assert!(writes.len() > AUDITED_PATHS.len());
        for (method, path) in writes {
            let whole_path = format!("/v1/{path}");
            let is_audited = AUDITED_PATHS.iter().any(|it| whole_path.starts_with(it));
            let is_exempt = unaudited.iter().any(|it| path.starts_with(it));
            assert_ne!(is_audited, is_exempt, "{method} {path}");
        }
    }
}
