//! The protocol of the *feed*: the one stream on which a meshpact server or agent keeps a client
//! current. `remote::feed` is the client, and `server::node::api::feed` is the other end.
//!
//! The client upgrades an HTTP/1.1 request for [`PATH`], and both ends then exchange JSON messages.
//! The client subscribes to *topics*, such as the instances of one service. A topic's value is a set of
//! keyed *items*. The server first sends every item that the client's token may read, and from then on
//! the items that change.
//!
//! - `topic` lists the topics, and `items` has their items and the digests with which a client resumes.
//! - `message` has the messages, and `framing` reads and writes them.

pub(crate) mod framing;
pub(crate) mod items;
pub(crate) mod message;
pub(crate) mod topic;

use std::time::Duration;

pub(crate) const PATH: &str = "/v1/meshpact/feed";
/// The value of the `Upgrade` header.
pub(crate) const PROTOCOL: &str = "meshpact-feed/1";

/// The longest time for which a server sends nothing.
pub(crate) const SERVER_HEARTBEAT_INTERVAL: Duration = Duration::from_millis(1500);
/// How long a client waits for a message before it gives up the connection.
pub(crate) const SERVER_TIMEOUT: Duration = Duration::from_millis(4500);
/// The longest time for which a client sends nothing. A dead client costs only memory, so the server
/// is in no hurry to notice it.
pub(crate) const CLIENT_HEARTBEAT_INTERVAL: Duration = Duration::from_secs(20);
/// How long a server waits for a client to send a message, or to read one.
pub(crate) const CLIENT_TIMEOUT: Duration = Duration::from_secs(60);
