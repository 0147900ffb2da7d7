//! Reporting traffic to a meshpact server.

use http::Method;

use super::{Api, Call};
use crate::{
    base::{BoxFuture, error::Result},
    model::Partition,
    telemetry::{Collector, Edge},
};

impl Collector for Api {
    fn collect(&self, partition: Partition, edges: Vec<Edge>) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            let call = Call::new(Method::POST, "/v1/meshpact/traffic").partition(&partition).json(&edges)?;
            self.0.client.send(&call).await?.ok().map(drop)
        })
    }
}
