//! The messages of the feed. Either end ignores fields that it does not know, and an empty message is
//! a heartbeat.
//!
//! A large request or update is split into several messages, all but the last of which have `more`
//! set. It takes effect as a whole when its last message has arrived.

use std::sync::Arc;

use http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::items::{Digests, Item};
use crate::{
    consul_api::headers::{ERROR_STATUSES, error_kind_for},
    model::is_default,
    runtime::{error::Error, secret::Secret},
};

/// The number by which a client refers to one of its subscriptions.
pub(crate) type SubscriptionId = u64;

/// A message from the client.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct Request {
    /// The request's number, or 0 if it needs no acknowledgement. The server acknowledges a request
    /// once the client has every write that was complete when the request arrived.
    #[serde(rename = "ID", skip_serializing_if = "is_default")]
    pub(crate) id: u64,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) subscribe: Vec<Subscribe>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) unsubscribe: Vec<SubscriptionId>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) more: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Subscribe {
    #[serde(rename = "ID")]
    pub(crate) id: SubscriptionId,
    /// The `Topic`. It is parsed separately, so that an unknown topic fails only its own subscription.
    pub(crate) topic: Box<RawValue>,
    /// The token to use instead of the connection's. An agent subscribes under its clients' tokens.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) token: Option<Secret>,
    /// What the client holds from an earlier subscription, if anything.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) resume: Option<Digests>,
}

/// A message from the server. Together with the messages before it, it brings every subscription to
/// the state of one revision.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct Update {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) events: Vec<(SubscriptionId, Event)>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) more: bool,
    /// The revision, as an `X-Consul-Index`.
    pub(crate) index: u64,
    /// The highest request that has been served.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) acknowledged: u64,
    /// For how many milliseconds an agent has been unable to confirm its data with the servers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) stale_for: Option<u64>,
    /// Over how many milliseconds the clients should spread their attempts if this connection is lost.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) reconnect_within: u64,
}

/// What has happened to one subscription.
#[derive(Serialize, Deserialize)]
pub(crate) enum Event {
    /// The subscription has started. The client must drop what it holds in these buckets. The items
    /// that it lacks follow.
    Started(Vec<usize>),
    Put(Arc<str>, Arc<Item>),
    Remove(Arc<str>),
    /// The subscription has ended, for the reason given by an HTTP status and a text. The client may
    /// subscribe again.
    Failed(u16, String),
}

impl Subscribe {
    /// Returns roughly how many bytes the subscription takes, without its digests.
    pub(crate) fn size(&self) -> usize {
        let token = self.token.as_ref().map_or(0, |token| token.expose().len());
        64 + self.topic.get().len() + token
    }
}

impl Event {
    pub(crate) fn failed(error: &Error) -> Self {
        let row = ERROR_STATUSES
            .iter()
            .find(|(kind, _)| *kind == error.kind());
        let status = row.map_or(StatusCode::INTERNAL_SERVER_ERROR, |(_, status)| *status);
        Self::Failed(status.as_u16(), error.to_string())
    }

    /// Returns roughly how many bytes the event takes.
    pub(crate) fn size(&self) -> usize {
        64 + match self {
            Self::Started(buckets) => 8 * buckets.len(),
            Self::Put(key, item) => key.len() + item.json().len(),
            Self::Remove(key) => key.len(),
            Self::Failed(_, text) => text.len(),
        }
    }
}

/// Converts the fields of [`Event::Failed`] to an error.
pub(crate) fn failure(status: u16, text: &str) -> Error {
    let status = StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    let text: String = text.chars().take(2000).collect();
    Error::new(error_kind_for(status), text.replace(char::is_control, " "))
}
