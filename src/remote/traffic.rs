//! Implements [`TrafficCollector`]: reports traffic counters to a meshpact server.

use http::Method;

use super::{RemoteBackend, request::ApiRequest};
use crate::{
    model::{Partition, traffic::edge::Edge},
    parts::collector::TrafficCollector,
    runtime::{BoxFuture, error::Result},
};

impl TrafficCollector for RemoteBackend {
    fn collect(&self, partition: Partition, edges: Vec<Edge>) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            let request = ApiRequest::new(Method::POST, "/v1/meshpact/traffic")
                .partition(&partition)
                .json(&edges)?;
            self.0
                .client
                .send(&request)
                .await?
                .error_for_status()
                .map(drop)
        })
    }
}
