//! Instances whose behaviour a test can change while they run.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::{Router, extract::Request};
use http::StatusCode;
use meshpact::{Mesh, Target, Workload, model::Locality};

use crate::harness::*;

/// How an instance treats requests. Whatever its behaviour, it fails every path under `/bug`, and
/// takes 200 ms for every path under `/report`.
#[derive(Clone, Copy, Default)]
pub enum Behaviour {
    #[default]
    Healthy,
    Failing,
    FailingEverySecond,
    Slow(Duration),
    Forbidding,
    Hung,
}

/// An HTTP instance that responds with its label.
#[derive(Clone, Default)]
pub struct Member {
    behaviour: Arc<Mutex<Behaviour>>,
    requests: Arc<AtomicUsize>,
}

impl Member {
    pub async fn start(mesh: &Mesh, service: &str, label: &'static str) -> Self {
        Self::start_at(mesh, service, label, Locality::default()).await
    }

    pub async fn start_at(
        mesh: &Mesh,
        service: &str,
        label: &'static str,
        locality: Locality,
    ) -> Self {
        let member = Self::default();
        let this = member.clone();
        let handler = async move |request: Request| (this.respond(request).await, label);
        let builder = workload(mesh, service).await.listener().locality(locality);
        let listener = builder.bind("127.0.0.1:0").await.unwrap();
        tokio::spawn(listener.serve_http(Router::new().fallback(handler)));
        member
    }

    pub fn set(&self, behaviour: Behaviour) {
        *self.behaviour.lock().unwrap() = behaviour;
    }

    /// Returns how many requests have arrived.
    pub fn requests(&self) -> usize {
        self.requests.load(Relaxed)
    }

    async fn respond(&self, request: Request) -> StatusCode {
        let number = self.requests.fetch_add(1, Relaxed);
        let behaviour = *self.behaviour.lock().unwrap();
        match behaviour {
            _ if request.uri().path().starts_with("/bug") => StatusCode::INTERNAL_SERVER_ERROR,
            _ if request.uri().path().starts_with("/report") => {
                tokio::time::sleep(Duration::from_millis(200)).await;
                StatusCode::OK
            }
            Behaviour::Forbidding => StatusCode::FORBIDDEN,
            Behaviour::Failing => StatusCode::SERVICE_UNAVAILABLE,
            Behaviour::FailingEverySecond if number.is_multiple_of(2) => {
                StatusCode::INTERNAL_SERVER_ERROR
            }
            Behaviour::Healthy | Behaviour::FailingEverySecond => StatusCode::OK,
            Behaviour::Slow(delay) => {
                tokio::time::sleep(delay).await;
                StatusCode::OK
            }
            Behaviour::Hung => std::future::pending().await,
        }
    }
}

/// Sends `count` requests for `path`, and returns how many each instance has answered.
pub async fn tally(
    caller: &Workload,
    target: impl Into<Target>,
    path: &str,
    count: usize,
) -> BTreeMap<String, usize> {
    let target = target.into();
    let mut tally = BTreeMap::new();
    for _ in 0..count {
        let (_, label) = get(caller, &target, path).await;
        *tally.entry(label).or_default() += 1;
    }
    tally
}

/// Sends `count` requests for `path`, and returns the labels of the instances that have answered.
pub async fn answered_by(
    caller: &Workload,
    target: impl Into<Target>,
    path: &str,
    count: usize,
) -> Vec<String> {
    tally(caller, target, path, count)
        .await
        .into_keys()
        .collect()
}

/// Starts a request to `api`, and returns once it has reached one of `members` or has finished.
pub async fn begin_request(caller: &Workload, members: &[&Member]) -> tokio::task::JoinHandle<()> {
    let arrived = || {
        members
            .iter()
            .map(|member| member.requests())
            .sum::<usize>()
    };
    let before = arrived();
    let client = caller.http_client();
    let call = tokio::spawn(async move { _ = client.get("api", "/").await });
    eventually(async || arrived() > before || call.is_finished()).await;
    call
}
