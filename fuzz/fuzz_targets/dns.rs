//! Fuzzes the DNS server with queries against a catalog that has small and large services, and
//! every kind of address.
#![no_main]

use std::sync::LazyLock;

use meshpact::{Cluster, model::Instance};
use tokio::runtime::{Builder, Runtime};

static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_current_thread().enable_all().build().unwrap());
static CLUSTER: LazyLock<Cluster> = LazyLock::new(|| {
    RUNTIME.block_on(async {
        let cluster = Cluster::builder("east")
            .without_peering_port()
            .start()
            .await
            .unwrap();
        let many = (1..=60).map(|host| ("many", format!("10.0.1.{host}:80")));
        let few = [
            ("web", "10.0.0.2:80"),
            ("web", "[fd00::1]:80"),
            ("db", "db.example.com:5432"),
            ("loop", "loop.service.consul:1"),
        ];
        for (name, address) in many.chain(few.map(|(name, address)| (name, address.into()))) {
            cluster
                .catalog()
                .register(
                    Instance::new(name, address)
                        .unwrap()
                        .native()
                        .with_tag("v1"),
                )
                .await
                .unwrap();
        }
        cluster
    })
});

libfuzzer_sys::fuzz_target!(
    |query: &[u8]| RUNTIME.block_on(meshpact::fuzzing::dns(&CLUSTER, query))
);
