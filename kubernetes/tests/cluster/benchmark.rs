//! Measures what one change of readiness costs, with 500 endpoints and with 5,000.

use std::{
    fs,
    time::{Duration, Instant},
};

use meshpact::{Target, model::Health};
use serde_json::{Value, json};

use crate::support::{Kubernetes, eventually, in_sandbox, service, slice};

const CHANGES: usize = 101;

/// Returns the CPU time of all threads of `process`.
fn cpu_time(process: u32) -> Duration {
    let threads = fs::read_dir(format!("/proc/{process}/task"))
        .unwrap()
        .flatten();
    let statistics =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("schedstat")).ok());
    Duration::from_nanos(
        statistics
            .map(|text| text.split(' ').next().unwrap().parse::<u64>().unwrap())
            .sum(),
    )
}

/// Returns the slice `number`, which has 50 endpoints. Its first endpoint is ready if `is_first_ready` is set.
fn numbered_slice(service: &str, number: usize, is_first_ready: bool) -> Value {
    let endpoint = |host| json!({"addresses": [format!("10.1.{number}.{host}")], "conditions": {"ready": host > 1 || is_first_ready}});
    slice(
        service,
        &format!("slice-{number}"),
        (1..=50).map(endpoint).collect(),
    )
}

/// Returns the medians of the controller's CPU time, the server's CPU time and the delay, for each size.
async fn measure(service_of: fn(usize) -> String) -> [[Duration; 3]; 2] {
    let cluster = Kubernetes::with_chart("controller.replicas=1,gateway.replicas=0").await;
    let mesh = cluster.mesh().await;
    let target = Target::from(service_of(0).as_str()).namespace("shop");
    let mut instances = mesh.catalog().instances(target).await.unwrap();
    let mut medians = [[Duration::ZERO; 3]; 2];
    for (slices, medians) in [0..10, 10..100].into_iter().zip(&mut medians) {
        for number in slices.clone() {
            cluster.apply(&service(&service_of(number))).await;
            cluster
                .apply(&numbered_slice(&service_of(number), number, true))
                .await;
        }
        let count = async || {
            tokio::time::sleep(Duration::from_secs(2)).await;
            mesh.nodes()
                .instances("kubernetes")
                .await
                .unwrap()
                .iter()
                .filter(|it| it.service.namespace == "shop")
                .count()
        };
        eventually(slices.end * 50, count).await;
        let controller = cluster
            .kubelet
            .process_of(&format!("{}/controller", cluster.leader().await));
        let server = cluster
            .kubelet
            .process_of("meshpact/meshpact-server-0/server");

        let mut samples = [const { Vec::new() }; 3];
        for change in 0..CHANGES {
            let is_ready = change % 2 == 0;
            instances.wait_for(|all| all.len() >= 50).await;
            let before = (cpu_time(controller), cpu_time(server), Instant::now());
            cluster
                .apply(&numbered_slice(&service_of(0), 0, is_ready))
                .await;
            instances
                .wait_for(|all| all.iter().all(|it| it.health() == Health::Passing) == is_ready)
                .await;
            samples[2].push(before.2.elapsed());
            // Work that follows the change is counted too.
            tokio::time::sleep(Duration::from_millis(30)).await;
            samples[0].push(cpu_time(controller).saturating_sub(before.0));
            samples[1].push(cpu_time(server).saturating_sub(before.1));
        }
        *medians = samples.map(|mut samples| *samples.select_nth_unstable(CHANGES / 2).1);
        let [controller, server, delay] = medians;
        println!(
            "{} endpoints: controller {controller:.2?}, server {server:.2?}, delay {delay:.2?}",
            slices.end * 50
        );
    }
    medians
}

/// Asserts that the controller's and the server's costs do not follow the size, which grows tenfold.
fn assert_flat([small, large]: [[Duration; 3]; 2]) {
    assert!(large[0] < small[0] * 2 && large[1] < small[1] * 2);
}

#[test]
#[ignore = "needs Kubernetes and root"]
fn a_change_costs_the_same_among_ten_times_the_services() {
    in_sandbox(async { assert_flat(measure(|number| format!("service-{number}")).await) });
}

#[test]
#[ignore = "needs Kubernetes and root"]
fn a_change_costs_the_same_in_a_service_ten_times_the_size() {
    in_sandbox(async { assert_flat(measure(|_| "large".into()).await) });
}
