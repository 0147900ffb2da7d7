//! Elects one replica of the controller, through a Lease.
//!
//! No two clocks are compared. A replica takes the lease over when it has seen it unchanged for
//! [`LEASE_DURATION`], and the leader stops when it has failed to renew for the shorter [`RENEW_DEADLINE`].

use std::time::Duration;

use k8s_openapi::{
    api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime, jiff::Timestamp,
};
use kube::{Api, Client, api::PostParams};
use tokio::time::{Instant, sleep, timeout, timeout_at};

const LEASE_NAME: &str = "meshpact-controller";
const LEASE_DURATION: Duration = Duration::from_secs(15);
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const INTERVAL: Duration = Duration::from_secs(2);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(4);

pub(super) struct Election {
    leases: Api<Lease>,
    identity: String,
}

/// The version of the lease that was last seen, and since when.
type Observation = Option<(Option<String>, Instant)>;

impl Election {
    pub(super) fn new(client: &Client, namespace: &str, identity: &str) -> Self {
        Self {
            leases: Api::namespaced(client.clone(), namespace),
            identity: identity.into(),
        }
    }

    /// Waits for the lease, and then runs `work` until the lease is lost.
    pub(super) async fn while_leading(&self, work: impl Future<Output = ()>) {
        let mut observation = None;
        let mut renewed_at = loop {
            let started_at = Instant::now();
            if self.try_to_hold(&mut observation).await {
                break started_at;
            }
            sleep(INTERVAL).await;
        };
        tracing::info!("this replica leads");
        let renew = async {
            loop {
                let attempt = async {
                    sleep(INTERVAL).await;
                    let started_at = Instant::now();
                    self.try_to_hold(&mut observation)
                        .await
                        .then_some(started_at)
                };
                match timeout_at(renewed_at + RENEW_DEADLINE, attempt).await {
                    Ok(renewal) => renewed_at = renewal.unwrap_or(renewed_at),
                    Err(_) => return,
                }
            }
        };
        // A process that was frozen must notice that its lease is over before it writes again.
        tokio::select! {
            biased;
            () = renew => tracing::warn!("this replica could not renew the lease, and no longer leads"),
            () = work => {}
        }
    }

    /// Gives the lease up if this replica holds it, so that another need not wait for it to expire.
    pub(super) async fn resign(&self) {
        let release = async {
            let mut lease = self.leases.get(LEASE_NAME).await.ok()?;
            let holder = &mut lease.spec.as_mut()?.holder_identity;
            holder.take_if(|holder| *holder == self.identity)?;
            self.leases
                .replace(LEASE_NAME, &PostParams::default(), &lease)
                .await
                .ok()
        };
        _ = timeout(REQUEST_TIMEOUT, release).await;
    }

    /// Takes or renews the lease, and returns whether this replica holds it.
    async fn try_to_hold(&self, observation: &mut Observation) -> bool {
        let attempt = async {
            let mut lease = self.leases.get_opt(LEASE_NAME).await?.unwrap_or_default();
            let version = lease.metadata.resource_version.clone();
            observation.take_if(|(seen, _)| *seen != version);
            let (_, unchanged_since) = observation.get_or_insert((version.clone(), Instant::now()));
            let spec = lease.spec.get_or_insert_default();
            let holder = spec.holder_identity.replace(self.identity.clone());
            let is_anothers =
                holder.is_some_and(|holder| !holder.is_empty() && holder != self.identity);
            if is_anothers && unchanged_since.elapsed() < LEASE_DURATION {
                return Ok(false);
            }
            spec.lease_duration_seconds = Some(LEASE_DURATION.as_secs() as i32);
            spec.renew_time = Some(MicroTime(Timestamp::now()));
            lease.metadata.name = Some(LEASE_NAME.into());
            // Either request fails if another replica has written the lease since it was read.
            let params = PostParams::default();
            match version {
                Some(_) => self.leases.replace(LEASE_NAME, &params, &lease).await?,
                None => self.leases.create(&params, &lease).await?,
            };
            Ok::<_, kube::Error>(true)
        };
        match timeout(REQUEST_TIMEOUT, attempt).await {
            Ok(Ok(is_held)) => is_held,
            Ok(Err(kube::Error::Api(status))) if status.is_forbidden() => {
                tracing::warn!("cannot use the lease: {}", status.message);
                false
            }
            _ => false,
        }
    }
}
