//! A soak test: it churns every part of the mesh, and then checks that the heap size and the
//! numbers of tasks and sockets are back at their baseline.
//!
//! The test measures the whole process, so it needs a test binary of its own.
//! `MESHPACT_SOAK_SECONDS` sets how long it runs.
#![cfg(all(target_os = "linux", feature = "server"))]

mod support;

use std::{
    alloc::System,
    time::{Duration, Instant},
};

use axum::Router;
use meshpact::{Cluster, Consumer, Remote, Server, Source, Target, Workload, model::Health};
use serde_json::json;
use support::*;
use tokio::{io::AsyncWriteExt, net::TcpStream};

#[global_allocator]
static HEAP: cap::Cap<System> = cap::Cap::new(System, 1 << 30);

/// How much the heap may grow. Some growth is expected, because the caches of verified certificate
/// chains fill up and tables keep some of their peak capacity.
const HEAP_TOLERANCE_BYTES: usize = 1 << 20;
const WARM_UP_SECONDS: u64 = 20;

struct Fixture {
    east: Cluster,
    west: Cluster,
    server: Server,
    remote: Remote,
    link: Link,
    web: Workload,
    /// The sidecar of `web` in `west`, whose upstream is `api` in `east`.
    outbound: TestSidecar,
    _inbound: TestSidecar,
}

#[derive(Debug)]
struct Usage {
    heap: usize,
    tasks: usize,
    descriptors: usize,
}

impl Fixture {
    async fn new() -> Self {
        let east = cluster("east").await;
        let west = cluster("west").await;
        let server = Server::builder(&east)
            .dns_port("127.0.0.1:0")
            .bind("127.0.0.1:0")
            .await
            .unwrap();
        let remote = Remote::builder()
            .address(server.local_addr())
            .connect()
            .await
            .unwrap();
        let link = peer_over_link(&east, &west).await;
        let web = workload(&west, "web").await;
        configure(
            &east,
            [json!({"Kind": "service-defaults", "Name": "api", "Protocol": "http"})],
        )
        .await;
        let _inbound = TestSidecar::inbound(
            &east,
            "api",
            serve_plain_http(Router::new().fallback(async || "fine")).await,
        )
        .await;
        export_and_allow(&east, "api", "west").await;
        wait_for_value(
            web.resolve(Target::peer("east", "api")).await,
            |endpoints| !endpoints.is_empty(),
        )
        .await;
        let outbound = TestSidecar::outbound(
            &west,
            "web",
            json!({"DestinationName": "api", "DestinationPeer": "east"}),
        )
        .await;
        Self {
            east,
            west,
            server,
            remote,
            link,
            web,
            outbound,
            _inbound,
        }
    }

    /// Runs one round of churn. Each round uses a new service name, so that any state that leaks
    /// per name accumulates.
    async fn churn(&self, round: u32) {
        let Self {
            east,
            west,
            remote,
            link,
            web,
            ..
        } = self;
        let name = format!("service-{round}");
        let name = name.as_str();
        let target = Target::peer("east", name);
        let mut listener = listener(remote, name).await;
        export_and_allow(remote, name, "west").await;
        let serving = async {
            loop {
                echo(listener.accept().await.unwrap()).await;
            }
        };
        tokio::select! {
            () = eventually(async || can_call(web, &target).await) => {}
            () = serving => {}
        }
        assert_eq!(
            raw_get(self.outbound.dial().await, "/", "").await,
            (200, "fine".into())
        );
        assert_eq!(
            get(
                &workload(west, name).await,
                Target::peer("east", "api"),
                "/"
            )
            .await
            .0,
            200
        );

        let key = east.catalog().register(instance(name, 1)).await.unwrap();
        east.catalog()
            .set_health(&key, Health::Critical)
            .await
            .unwrap();
        remote.kv().put(name, "value").await.unwrap();
        wait_for_value(remote.kv().watch(name).await, Option::is_some).await;
        for address in [
            east.peering_addr(),
            east.gateway_addr(),
            self.server.dns_addr(),
            Some(self.server.local_addr()),
        ] {
            TcpStream::connect(address.unwrap())
                .await
                .unwrap()
                .write_all(b"\x16\x03")
                .await
                .unwrap();
        }
        if round.is_multiple_of(10) {
            let temporary_peer = cluster(name).await;
            peer(east, &temporary_peer).await;
            east.peerings().delete(name).await.unwrap();
        }
        if round.is_multiple_of(100) {
            link.forward_to(east.peering_addr().unwrap());
        }

        remote.kv().delete(name).await.unwrap();
        east.catalog().deregister(&key).await.unwrap();
        east.exports()
            .remove(name, Consumer::peer("west"))
            .await
            .unwrap();
        east.intentions()
            .remove(Source::peer("west", "*"), name)
            .await
            .unwrap();
    }

    /// Measures resource usage in a state that is comparable between calls. It first overwrites the
    /// bounded histories with filler, and advances the clock until everything with an expiry has
    /// expired.
    async fn settled_usage(&self) -> Usage {
        for number in 0..5000 {
            for cluster in [&self.east, &self.west] {
                cluster
                    .catalog()
                    .register(instance("filler", 1).with_tag(&format!("{number:04}")))
                    .await
                    .unwrap();
            }
        }
        let clock = Clock::pause();
        for _ in 0..2 * 360 {
            clock.advance(Duration::from_secs(10)).await;
        }
        tokio::time::resume();
        let tasks = tokio::runtime::Handle::current()
            .metrics()
            .num_alive_tasks();
        Usage {
            heap: HEAP.allocated(),
            tasks,
            descriptors: std::fs::read_dir("/dev/fd").unwrap().count(),
        }
    }
}

#[tokio::test]
#[ignore = "it takes ten minutes"]
async fn memory_tasks_and_sockets_return_to_their_baseline() {
    let seconds = std::env::var("MESHPACT_SOAK_SECONDS").map_or(600, |text| text.parse().unwrap());
    let fixture = Fixture::new().await;
    let mut round = 0;
    let mut churn_for = async |seconds| {
        let started = Instant::now();
        while started.elapsed().as_secs() < seconds {
            fixture.churn(round).await;
            round += 1;
        }
        fixture.settled_usage().await
    };
    let before = churn_for(WARM_UP_SECONDS).await;
    let after = churn_for(seconds).await;
    println!("{round} rounds; warm: {before:?}; at the end: {after:?}");
    assert_eq!(
        (after.tasks, after.descriptors),
        (before.tasks, before.descriptors)
    );
    assert!(after.heap < before.heap + HEAP_TOLERANCE_BYTES);
}
