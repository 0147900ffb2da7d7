//! Sick instances lose their traffic, and healthy ones keep it. The clock is paused, so only a test's
//! own steps make a request slow, or end an ejection.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use meshpact::{
    Cluster, Target, Workload,
    model::policy::{
        Destination, PassiveHealthCheck, ServiceDefaults, ServiceResolver, UpstreamSettings,
    },
};
use serde_json::json;
use tokio::{io::BufReader, net::TcpListener};

use crate::{fleet::*, harness::*};

/// `api` with two instances, which fails over to `standby`, and its caller `web`.
struct Scene {
    east: Cluster,
    web: Workload,
    first: Member,
    second: Member,
    standby: Member,
}

impl Scene {
    async fn start(rules: PassiveHealthCheck) -> Self {
        let east = open_cluster("east", "http").await;
        let settings = UpstreamSettings::new().passive_health_check(rules);
        let entries = (
            ServiceDefaults::new("web").upstream_defaults(settings),
            ServiceResolver::new("api").failover("*", [Destination::new().service("standby")]),
        );
        east.config().write(entries).await.unwrap();
        let scene = Self {
            first: Member::start(&east, "api", "first").await,
            second: Member::start(&east, "api", "second").await,
            standby: Member::start(&east, "standby", "standby").await,
            web: workload(&east, "web").await,
            east,
        };
        assert_eq!(scene.answered_by("/").await, ["first", "second"]);
        scene
    }

    async fn answered_by(&self, path: &str) -> Vec<String> {
        answered_by(&self.web, "api", path, 20).await
    }

    fn ejections(&self, reason: &str) -> u64 {
        count_of(
            self.web.metrics(),
            "ejections_total",
            &format!("reason=\"{reason}\""),
        )
    }

    async fn begin_request(&self) -> tokio::task::JoinHandle<()> {
        begin_request(&self.web, &[&self.first, &self.second, &self.standby]).await
    }
}

#[tokio::test]
async fn an_instance_that_fails_every_second_request_is_ejected_until_it_recovers() {
    let clock = Clock::pause();
    let scene = Scene::start(PassiveHealthCheck::new()).await;
    scene.first.set(Behaviour::FailingEverySecond);
    scene.answered_by("/").await;
    assert_eq!(scene.answered_by("/").await, ["second"]);
    assert_eq!(scene.ejections("errors"), 1);

    scene.first.set(Behaviour::Healthy);
    clock.advance(Duration::from_millis(500)).await;
    assert_eq!(tally(&scene.web, "api", "/", 20).await["first"], 10);
}

#[tokio::test]
async fn a_hung_or_slow_instance_is_ejected_before_any_request_has_ended() {
    let clock = Clock::pause();
    for behaviour in [Behaviour::Hung, Behaviour::Slow(Duration::from_secs(1))] {
        let scene = Scene::start(PassiveHealthCheck::new()).await;
        scene.first.set(behaviour);
        let mut calls = Vec::new();
        for _ in 0..10 {
            calls.push(scene.begin_request().await);
        }
        eventually(async || calls.iter().filter(|call| call.is_finished()).count() == 5).await;
        clock.advance(Duration::from_millis(30)).await;
        assert_eq!(scene.answered_by("/").await, ["second"]);
        assert_eq!(scene.ejections("latency"), 1);
    }
}

#[tokio::test]
async fn instances_that_are_equally_slow_keep_their_traffic() {
    let clock = Clock::pause();
    let scene = Scene::start(PassiveHealthCheck::new()).await;
    for member in [&scene.first, &scene.second] {
        member.set(Behaviour::Slow(Duration::from_millis(200)));
    }
    let calls = tally(&scene.web, "api", "/", 40);
    let tally = clock.run(Duration::from_millis(20), calls).await;
    assert_eq!((tally["first"], tally["second"]), (20, 20));
}

#[tokio::test]
async fn an_instance_that_happens_to_get_the_requests_for_a_slow_path_is_soon_back() {
    let clock = Clock::pause();
    for vary_path in [false, true] {
        let scene = Scene::start(PassiveHealthCheck::new()).await;
        let path = |number: usize| format!("/report/{}", if vary_path { number } else { 0 });
        let calls = async {
            // With round robin, one of the two instances gets all of these reports.
            for number in 0..5 {
                get(&scene.web, "api", &path(number)).await;
                get(&scene.web, "api", "/").await;
            }
            assert_eq!(scene.ejections("latency"), 1);
            let mut labels = std::collections::BTreeMap::<_, usize>::new();
            for number in 5..45 {
                let (_, label) = get(&scene.web, "api", &path(number)).await;
                *labels.entry(label).or_default() += 1;
            }
            labels
        };
        let labels = clock.run(Duration::from_millis(5), calls).await;
        assert!(labels["first"].min(labels["second"]) >= 10, "{labels:?}");
    }
}

#[tokio::test]
async fn callers_that_give_up_on_a_hung_service_move_to_its_failover() {
    let clock = Clock::pause();
    let scene = Scene::start(PassiveHealthCheck::new()).await;
    scene.first.set(Behaviour::Hung);
    scene.second.set(Behaviour::Hung);
    for (patience, ejections) in [(20, 0), (1000, 2)] {
        let mut calls = Vec::new();
        for _ in 0..10 {
            calls.push(scene.begin_request().await);
        }
        clock.advance(Duration::from_millis(patience)).await;
        for call in calls {
            call.abort();
            assert!(call.await.is_err());
        }
        assert_eq!(scene.ejections("errors"), ejections);
    }
    assert_eq!(scene.answered_by("/").await, ["standby"]);
}

#[tokio::test]
async fn a_path_that_fails_everywhere_does_not_move_the_other_paths() {
    let _clock = Clock::pause();
    for suffixes in [1, 100] {
        let scene = Scene::start(PassiveHealthCheck::new()).await;
        for number in 0..20 {
            get(&scene.web, "api", &format!("/bug/{}", number % suffixes)).await;
        }
        assert_eq!(scene.answered_by("/orders").await, ["first", "second"]);
    }
}

#[tokio::test]
async fn a_service_that_fails_on_every_path_fails_over() {
    let _clock = Clock::pause();
    let scene = Scene::start(PassiveHealthCheck::new()).await;
    scene.first.set(Behaviour::Failing);
    scene.second.set(Behaviour::Failing);
    for number in 0..10 {
        assert_eq!(get(&scene.web, "api", &format!("/{number}")).await.0, 503);
    }
    assert_eq!(scene.answered_by("/orders").await, ["standby"]);
}

#[tokio::test]
async fn each_field_of_a_passive_health_check_takes_effect() {
    let clock = Clock::pause();
    let new = PassiveHealthCheck::new;
    let minute = Duration::from_secs(60);
    // Each row has the number of 40 requests that fail, and whether a trial comes within 30 s.
    for (rules, failures, has_trial) in [
        (new(), 10, true),
        (new().max_failures(2), 4, true),
        (new().enforcing_percent(0), 40, true),
        (new().max_ejection_percent(0), 40, true),
        (new().base_ejection_time(minute), 10, false),
        (new().interval(minute), 10, false),
    ] {
        let scene = Scene::start(rules.clone()).await;
        scene.first.set(Behaviour::Failing);
        scene.second.set(Behaviour::Failing);
        tally(&scene.web, "api", "/", 40).await;
        assert_eq!(40 - scene.standby.requests(), failures, "{rules:?}");
        clock.advance(minute / 2).await;
        assert_eq!(
            scene.answered_by("/").await != ["standby"],
            has_trial,
            "{rules:?}"
        );
    }
    let scene = Scene::start(new().max_ejection_percent(10)).await;
    scene.first.set(Behaviour::Failing);
    scene.second.set(Behaviour::Failing);
    scene.answered_by("/").await;
    assert_eq!(
        (scene.ejections("errors"), scene.standby.requests()),
        (1, 0)
    );
}

#[tokio::test]
async fn a_change_of_the_rules_ends_an_ejection() {
    let _clock = Clock::pause();
    let scene = Scene::start(PassiveHealthCheck::new()).await;
    scene.first.set(Behaviour::Failing);
    scene.answered_by("/").await;
    scene.first.set(Behaviour::Healthy);
    assert_eq!(scene.answered_by("/").await, ["second"]);
    let rules = PassiveHealthCheck::new().max_ejection_percent(0);
    let defaults = ServiceDefaults::new("web")
        .upstream_defaults(UpstreamSettings::new().passive_health_check(rules));
    scene.east.config().write(defaults).await.unwrap();
    assert_eq!(scene.answered_by("/").await, ["first", "second"]);
}

#[tokio::test]
async fn a_gateway_ejects_an_instance_only_for_the_peer_that_saw_it_fail() {
    let scene = Scene::start(PassiveHealthCheck::new()).await;
    let west = caller_in_peer(&scene.east, "west", "api").await;
    let north = caller_in_peer(&scene.east, "north", "api").await;
    let _clock = Clock::pause();
    let api = Target::peer("east", "api");
    scene.first.set(Behaviour::Failing);
    tally(&west, &api, "/", 20).await;
    scene.first.set(Behaviour::Healthy);
    assert_eq!(answered_by(&west, &api, "/", 20).await, ["second"]);
    assert_eq!(
        answered_by(&north, &api, "/", 20).await,
        ["first", "second"]
    );
}

#[tokio::test]
async fn tcp_callers_move_on_from_a_stopped_application_and_come_back() {
    let east = open_cluster("east", "tcp").await;
    let stopped_port = free_port();
    let _stopped = TestSidecar::inbound(&east, "db", ([127, 0, 0, 1], stopped_port).into()).await;
    let running = ([127, 0, 0, 1], serve_plain_echo().await).into();
    let _running = TestSidecar::inbound(&east, "db", running).await;
    let local = workload(&east, "web").await;
    let remote = caller_in_peer(&east, "west", "db").await;
    let mut failures = 0;
    for _ in 0..20 {
        failures += u8::from(!can_call(&local, "db").await);
        failures += u8::from(!can_call(&remote, Target::peer("east", "db")).await);
    }
    assert_eq!(
        failures, 1,
        "only the call that finds the application stopped fails"
    );

    let restarted = TcpListener::bind(("127.0.0.1", stopped_port))
        .await
        .unwrap();
    tokio::spawn(async move {
        while let Ok((mut socket, _)) = restarted.accept().await {
            _ = tokio::io::AsyncWriteExt::write_all(&mut socket, b"back").await;
        }
    });
    let web = TestSidecar::outbound(&east, "cron", json!({"DestinationName": "db"})).await;
    eventually(async || {
        let mut connection = web.dial().await;
        _ = tokio::io::AsyncWriteExt::shutdown(&mut connection).await;
        read_section(&mut tokio::io::BufReader::new(connection)).await == "back"
    })
    .await;
}

#[tokio::test]
async fn a_request_that_crashes_an_application_is_not_taken_to_the_other_instances() {
    let crashes = Arc::new(AtomicUsize::new(0));
    let mut ports = Vec::new();
    for _ in 0..3 {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        ports.push(listener.local_addr().unwrap().port());
        let crashes = crashes.clone();
        tokio::spawn(async move {
            let mut connection = BufReader::new(listener.accept().await.unwrap().0);
            drop(listener);
            while read_section(&mut connection).await.starts_with("GET / ") {
                write(&mut connection, "HTTP/1.1 204 No Content\r\n\r\n").await;
            }
            crashes.fetch_add(1, Relaxed);
        });
    }
    let pair = Pair::with_instances(&ports, json!({})).await;
    for _ in &ports {
        assert_status(&read_section(&mut pair.send(GET).await).await, 204);
    }
    let mut fatal = pair.send("GET /crash HTTP/1.1\r\nhost: api\r\n\r\n").await;
    assert_status(&read_section(&mut fatal).await, 503);
    assert_eq!(crashes.load(Relaxed), 1);
}
