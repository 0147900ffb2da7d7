//! Stands in for many sidecars. Each has a `Remote` of its own, and so its own connection, and a
//! workload with declared upstreams. None of them carries traffic.

use std::time::{SystemTime, UNIX_EPOCH};

use futures_util::{StreamExt, TryStreamExt, future::try_join_all, stream};
use meshpact::{Remote, Watch, Workload, model::ServiceKey, parts::Policy};
use serde_json::{Value, json};

use crate::{Outcome, harness};

/// How many proxies start at once.
const STARTING_AT_ONCE: usize = 32;

struct Proxy {
    service: String,
    /// This follows the same subscriptions as the workload's own policy, which is private.
    policy: Watch<Policy>,
    workload: Workload,
}

/// Starts the proxies that the harness lists in its first message, each as `{service, token,
/// upstreams}`. Then answers `"stale"` with the number of proxies whose view is not current, and
/// any other message with [`await_decision`].
pub async fn run(address: &str) -> Outcome {
    let plans = harness::receive().await?.ok_or("no proxies are listed")?;
    let starting = stream::iter(plans.as_array().ok_or("the proxies must be a list")?)
        .map(|plan| tokio::spawn(Proxy::start(address.to_owned(), plan.clone())))
        .buffer_unordered(STARTING_AT_ONCE);
    let proxies: Vec<_> = starting.map(|proxy| proxy?).try_collect().await?;
    harness::send(&json!({"proxies": proxies.len()}));
    while let Some(message) = harness::receive().await? {
        if message == "stale" {
            let stale = proxies
                .iter()
                .filter_map(|proxy| proxy.workload.stale_for());
            harness::send(&json!({"proxies": stale.count()}));
        } else {
            await_decision(&proxies, &message).await?;
        }
    }
    Ok(json!({}))
}

/// Waits for a change, given as `{source, destination, is_allowed}`, to reach every proxy of the
/// destination, which may be `*`.
///
/// Sends the number of those proxies when the harness may make the change. Once all hold it, sends
/// the times at which the median one and the last one got it, in seconds since the Unix epoch.
async fn await_decision(proxies: &[Proxy], expected: &Value) -> Outcome<()> {
    let source = ServiceKey::new(text(&expected["source"])?.parse()?);
    let destination = text(&expected["destination"])?;
    let is_allowed = expected["is_allowed"] == true;
    let concerned = proxies
        .iter()
        .filter(|proxy| destination == "*" || destination == proxy.service);
    let mut arrivals = Vec::new();
    for proxy in concerned {
        let source = source.clone();
        let has_change = move |policy: &Policy| policy.decide(&source).is_allowed() == is_allowed;
        let mut policy = proxy.policy.clone();
        if has_change(&policy.get()) {
            return Err(format!("{expected} holds before it has been written").into());
        }
        arrivals.push(tokio::spawn(async move {
            policy.wait_for(has_change).await;
            SystemTime::now().duration_since(UNIX_EPOCH)
        }));
    }
    harness::send(&json!({"proxies": arrivals.len()}));
    let mut times = Vec::new();
    for arrival in arrivals {
        times.push(arrival.await??.as_secs_f64());
    }
    times.sort_by(f64::total_cmp);
    let last = times.last().ok_or("the change concerns no proxy")?;
    harness::send(&json!({"median": times[times.len() / 2], "last": last}));
    Ok(())
}

impl Proxy {
    async fn start(address: String, plan: Value) -> Outcome<Self> {
        let service = text(&plan["service"])?;
        let builder = Remote::builder().address(address);
        let remote = builder.token(text(&plan["token"])?).connect().await?;
        let workload = remote.workload(service).await?;
        let upstreams = plan["upstreams"].as_array().ok_or("no upstreams")?;
        try_join_all(upstreams.iter().map(|name| declare(&workload, name))).await?;
        Ok(Self {
            service: service.to_owned(),
            policy: remote.intentions().policy(service).await?,
            workload,
        })
    }
}

/// Declares an upstream. Fails if it has no endpoints, since it would then cost nothing to follow.
async fn declare(workload: &Workload, upstream: &Value) -> Outcome<()> {
    let upstream = text(upstream)?;
    workload.declare_upstream(upstream).await?;
    if workload.resolve(upstream).await?.get().is_empty() {
        return Err(format!("the upstream {upstream} has no endpoints").into());
    }
    Ok(())
}

fn text(value: &Value) -> Outcome<&str> {
    Ok(value
        .as_str()
        .ok_or_else(|| format!("{value} is not a string"))?)
}
