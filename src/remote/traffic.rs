//! Implements [`Collector`]: reports traffic counters to a meshpact server.

use http::Method;

use super::{RemoteBackend, call::ApiRequest};
use crate::{
    model::{Partition, traffic::edge::Edge},
    parts::collector::Collector,
    runtime::{BoxFuture, error::Result},
};

impl Collector for RemoteBackend {
    fn collect(&self, partition: Partition, edges: Vec<Edge>) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            let request = ApiRequest::new(Method::POST, "/v1/meshpact/traffic")
                .partition(&partition)
                .json(&edges)?;
            self.0.client.send(&request).await?.ok().map(drop)
        })
    }
}
