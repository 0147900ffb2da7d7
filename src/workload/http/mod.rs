//! HTTP/1.1 and HTTP/2 over mesh connections.

mod body;
mod client;
mod pool;
mod server;

pub(super) use self::pool::Pool;
pub use self::{body::Body, client::HttpClient, server::HttpService};
