//! Finds Consul's mesh gateways, which may be registered under any name. The health routes select by
//! name only, so the names are looked up first.

use std::{collections::BTreeMap, time::Duration};

use serde::de::IgnoredAny;

use crate::{
    model::{Partition, ServiceName, instance::Instances},
    remote::{RemoteBackend, request::ApiRequest},
    runtime::{
        error::Result,
        watch::{Publisher, Watch},
    },
};

/// How often the names are looked up again. Each lookup makes a server go through its whole catalog.
const NAME_REFRESH_INTERVAL: Duration = Duration::from_secs(30);

impl RemoteBackend {
    pub(in crate::remote) async fn consul_gateways(
        &self,
        partition: Partition,
    ) -> Result<Watch<Instances>> {
        let mut names = self.gateway_names(&partition).await?;
        let mut gateways = self.gateways_named(&partition, &names).await?;
        let publisher = Publisher::new(Instances::clone(&gateways.get()));
        let watch = publisher.watch();
        let backend = self.clone();
        self.0.lifecycle.spawn(async move {
            let first_refresh = tokio::time::Instant::now() + NAME_REFRESH_INTERVAL;
            let mut refresh = tokio::time::interval_at(first_refresh, NAME_REFRESH_INTERVAL);
            loop {
                tokio::select! {
                    () = publisher.unwatched() => return,
                    _ = gateways.changed() => {}
                    _ = refresh.tick() => {
                        if let Ok(latest) = backend.gateway_names(&partition).await
                            && latest != names
                            && let Ok(watch) = backend.gateways_named(&partition, &latest).await
                        {
                            names = latest;
                            gateways = watch;
                        }
                    }
                }
                publisher.publish(Instances::clone(&gateways.get()));
            }
        });
        Ok(watch)
    }

    /// Returns the names under which gateways are registered, or else the usual name.
    async fn gateway_names(&self, partition: &Partition) -> Result<Vec<ServiceName>> {
        let request = ApiRequest::get("/v1/catalog/services")
            .partition(partition)
            .param("filter", r#"ServiceKind == "mesh-gateway""#);
        let listed: BTreeMap<String, IgnoredAny> = self.0.client.read(&request).await?.read()?;
        // A Consul before 1.14 ignores the filter, and so lists itself too.
        if listed.is_empty() || listed.contains_key("consul") {
            return Ok(vec!["mesh-gateway".parse()?]);
        }
        Ok(listed.keys().filter_map(|name| name.parse().ok()).collect())
    }
}
