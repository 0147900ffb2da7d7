//! Decides whether a request is within its service's rate and concurrency limits. The caller
//! supplies the time, and nothing here does I/O.

use std::{collections::HashMap, sync::Arc, time::Duration};

use tokio::time::Instant;

use crate::model::{
    PeerName, ServiceKey,
    config::defaults::rate_limits::{InstanceLimits, Limit},
    traffic::limit_kind::LimitKind,
};

/// How many callers from one peer, or from this cluster, have an account of their own at one time.
/// A peer can invent any number of names, so its further callers share one account.
const MAX_CALLERS_PER_CLUSTER: usize = 1024;
/// The least time between two searches for idle accounts.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// Tokens are counted in billionths, so a rate in requests per second is also a rate in these units
/// per nanosecond.
const TOKEN: u64 = 1_000_000_000;

/// How much of each limit is in use.
///
/// The limiter holds no configuration. It is given the limits with each request, so a change of the
/// limits applies to the next request and does not forget what has been used.
#[derive(Default)]
pub(super) struct Limiter {
    accounts: HashMap<Account, Usage>,
    /// The number of `Account::Caller` entries in `accounts`, by the caller's peer.
    caller_counts: HashMap<Option<PeerName>, usize>,
    swept_at: Option<Instant>,
}

/// A group of requests that count against one limit.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Account {
    Service,
    Route(Arc<str>),
    Peer(PeerName),
    Caller(ServiceKey),
    /// The callers of one cluster that are beyond `MAX_CALLERS_PER_CLUSTER`.
    OtherCallers(Option<PeerName>),
}

/// The token bucket and the requests in progress of one account.
struct Usage {
    /// How far the bucket was from full at `updated_at`, in billionths of a token.
    spent: u64,
    updated_at: Instant,
    /// When the bucket is full again, at the rate that applied to the last request.
    full_at: Instant,
    in_progress: u32,
}

/// The route that a request matches.
pub(super) struct RouteRate {
    pub(super) name: Arc<str>,
    pub(super) limit: Limit,
}

/// The accounts in which an admitted request is in progress. Pass it to [`Limiter::release`].
#[derive(Debug, Default)]
pub(super) struct Admission(Vec<Account>);

impl Admission {
    /// Returns whether no concurrency limit counts the request, so that there is nothing to release.
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Limiter {
    /// Admits a request if it is within every limit that applies, or returns the narrowest limit
    /// that it exceeds. A refused request is charged to no account, so a caller that is over its own
    /// limit cannot use up a shared one.
    pub(super) fn admit(
        &mut self,
        limits: &InstanceLimits,
        route: Option<&RouteRate>,
        caller: &ServiceKey,
        now: Instant,
    ) -> Result<Admission, LimitKind> {
        self.sweep(now);
        let mut shared = limits.shared();
        if route.is_some() {
            shared.requests_per_second = 0;
        }
        let peer = caller.peer.as_ref().filter(|_| applies(limits.per_peer));
        let charges = [
            applies(limits.per_caller).then(|| (self.caller_account(caller), limits.per_caller)),
            peer.map(|peer| (Account::Peer(peer.clone()), limits.per_peer)),
            route.map(|route| (Account::Route(route.name.clone()), route.limit)),
            applies(shared).then_some((Account::Service, shared)),
        ];
        for (account, limit) in charges.iter().flatten() {
            // An account that does not exist has a full bucket and nothing in progress.
            if let Some(usage) = self.accounts.get_mut(account) {
                if !usage.refill(*limit, now) {
                    return Err(account.rate_limit());
                }
                let max = limit.max_concurrent_requests;
                if max > 0 && usage.in_progress >= max {
                    return Err(account.concurrency_limit());
                }
            }
        }
        let mut admission = Admission::default();
        for (account, limit) in charges.into_iter().flatten() {
            let usage = self.open(&account, now);
            usage.take_token(limit);
            if limit.max_concurrent_requests > 0 {
                usage.in_progress += 1;
                admission.0.push(account);
            }
        }
        Ok(admission)
    }

    /// Records that an admitted request has ended.
    pub(super) fn release(&mut self, admission: Admission) {
        for account in admission.0 {
            if let Some(usage) = self.accounts.get_mut(&account) {
                usage.in_progress -= 1;
            }
        }
    }

    fn caller_account(&self, caller: &ServiceKey) -> Account {
        let own = Account::Caller(caller.lowercased());
        let count = self.caller_counts.get(&caller.peer).copied().unwrap_or(0);
        if count < MAX_CALLERS_PER_CLUSTER || self.accounts.contains_key(&own) {
            own
        } else {
            Account::OtherCallers(caller.peer.clone())
        }
    }

    /// Returns the usage of `account`, and creates it if necessary.
    fn open(&mut self, account: &Account, now: Instant) -> &mut Usage {
        self.accounts.entry(account.clone()).or_insert_with(|| {
            if let Account::Caller(caller) = account {
                *self.caller_counts.entry(caller.peer.clone()).or_default() += 1;
            }
            Usage {
                spent: 0,
                updated_at: now,
                full_at: now,
                in_progress: 0,
            }
        })
    }

    /// Removes the accounts that are no different from new ones. Any other account is kept, so a
    /// flood of new names cannot refill a caller's bucket.
    fn sweep(&mut self, now: Instant) {
        if self.swept_at.is_some_and(|at| now < at + SWEEP_INTERVAL) {
            return;
        }
        self.swept_at = Some(now);
        self.accounts
            .retain(|_, usage| usage.in_progress > 0 || usage.full_at > now);
        self.caller_counts.clear();
        for account in self.accounts.keys() {
            if let Account::Caller(caller) = account {
                *self.caller_counts.entry(caller.peer.clone()).or_default() += 1;
            }
        }
    }
}

/// Returns whether `limit` restricts anything.
fn applies(limit: Limit) -> bool {
    limit.requests_per_second > 0 || limit.max_concurrent_requests > 0
}

impl Account {
    fn rate_limit(&self) -> LimitKind {
        match self {
            Self::Service => LimitKind::ServiceRate,
            Self::Route(_) => LimitKind::RouteRate,
            Self::Peer(_) => LimitKind::PeerRate,
            Self::Caller(_) | Self::OtherCallers(_) => LimitKind::CallerRate,
        }
    }

    fn concurrency_limit(&self) -> LimitKind {
        match self {
            Self::Service | Self::Route(_) => LimitKind::ServiceConcurrency,
            Self::Peer(_) => LimitKind::PeerConcurrency,
            Self::Caller(_) | Self::OtherCallers(_) => LimitKind::CallerConcurrency,
        }
    }
}

impl Usage {
    /// Adds the tokens that have accrued until `now`, and returns whether the rate limit has room
    /// for a request.
    fn refill(&mut self, limit: Limit, now: Instant) -> bool {
        if limit.requests_per_second == 0 {
            return true;
        }
        let capacity = u64::from(limit.burst()) * TOKEN;
        let elapsed = now.saturating_duration_since(self.updated_at).as_nanos();
        let accrued = u64::try_from(elapsed)
            .unwrap_or(u64::MAX)
            .saturating_mul(limit.requests_per_second.into());
        // The bucket may have been made smaller since the last request.
        self.spent = self.spent.min(capacity).saturating_sub(accrued);
        self.updated_at = self.updated_at.max(now);
        self.spent + TOKEN <= capacity
    }

    fn take_token(&mut self, limit: Limit) {
        if limit.requests_per_second > 0 {
            self.spent += TOKEN;
            let nanos_to_refill = self.spent.div_ceil(limit.requests_per_second.into());
            self.full_at = self.updated_at + Duration::from_nanos(nanos_to_refill);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::model::{Namespace, Partition, Scope};

    /// A limiter with its limits and a manual clock.
    struct Fixture {
        limiter: Limiter,
        limits: InstanceLimits,
        now: Instant,
    }

    impl Fixture {
        fn new(limits: Value) -> Self {
            Self {
                limiter: Limiter::default(),
                limits: serde_json::from_value(limits).unwrap(),
                now: Instant::now(),
            }
        }

        /// Decides on a request from `caller`, which is `name` or `name@peer`.
        fn admit(&mut self, caller: &str) -> Result<Admission, LimitKind> {
            self.limiter
                .admit(&self.limits, None, &key(caller), self.now)
        }

        fn admitted(&mut self, caller: &str, attempts: usize) -> usize {
            (0..attempts).filter(|_| self.admit(caller).is_ok()).count()
        }
    }

    fn key(caller: &str) -> ServiceKey {
        let (name, peer) = match caller.split_once('@') {
            Some((name, peer)) => (name, Some(peer.parse().unwrap())),
            None => (caller, None),
        };
        Scope::new(Partition::default(), peer).service(Namespace::default(), name.parse().unwrap())
    }

    #[test]
    fn a_bucket_allows_its_burst_and_then_its_rate() {
        let mut test = Fixture::new(json!({"RequestsPerSecond": 10, "RequestsMaxBurst": 25}));
        assert_eq!(test.admitted("web", 100), 25);
        let mut admitted = 0;
        for _ in 0..3000 {
            test.now += Duration::from_millis(1);
            admitted += test.admitted("web", 2);
        }
        assert_eq!(admitted, 30);
        test.now += Duration::from_secs(3600);
        assert_eq!(test.admitted("web", 100), 25);
    }

    #[test]
    fn extreme_limits_do_not_overflow() {
        let mut test = Fixture::new(json!({
            "RequestsPerSecond": u32::MAX, "MaxConcurrentRequests": u32::MAX,
            "PerCaller": {"RequestsPerSecond": 1, "RequestsMaxBurst": u32::MAX},
        }));
        assert_eq!(test.admitted("web", 5), 5);
        test.now += Duration::from_secs(1 << 30);
        assert_eq!(test.admitted("web", 5), 5);
    }

    #[test]
    fn a_refused_request_is_charged_to_no_account() {
        let mut test = Fixture::new(json!({
            "RequestsPerSecond": 7,
            "PerPeer": {"RequestsPerSecond": 3},
            "PerCaller": {"RequestsPerSecond": 2},
        }));
        assert_eq!(test.admitted("a@west", 50), 2);
        assert_eq!(test.admit("A@west").unwrap_err(), LimitKind::CallerRate);
        assert_eq!(test.admitted("b@west", 50), 1);
        assert_eq!(test.admit("b@west").unwrap_err(), LimitKind::PeerRate);
        // Local callers belong to no peer.
        assert_eq!(test.admitted("a", 50), 2);
        assert_eq!(test.admitted("b", 50), 2);
        assert_eq!(test.admit("c").unwrap_err(), LimitKind::ServiceRate);
    }

    #[test]
    fn a_route_replaces_only_the_shared_rate() {
        let mut test = Fixture::new(json!({"RequestsPerSecond": 1, "MaxConcurrentRequests": 3}));
        let route = RouteRate {
            name: "PathPrefix /bulk".into(),
            limit: Limit {
                requests_per_second: 2,
                ..Limit::default()
            },
        };
        let on_route = |test: &mut Fixture| {
            test.limiter
                .admit(&test.limits, Some(&route), &key("web"), test.now)
                .err()
        };
        assert_eq!(on_route(&mut test), None);
        assert_eq!(on_route(&mut test), None);
        assert_eq!(on_route(&mut test), Some(LimitKind::RouteRate));
        assert_eq!(test.admitted("web", 5), 1);
        test.now += Duration::from_secs(1);
        assert_eq!(on_route(&mut test), Some(LimitKind::ServiceConcurrency));
    }

    #[test]
    fn a_slot_is_held_until_it_is_released() {
        let mut test = Fixture::new(json!({"PerCaller": {"MaxConcurrentRequests": 1}}));
        let admission = test.admit("web").unwrap();
        test.now += Duration::from_secs(3600);
        assert_eq!(test.admit("web").unwrap_err(), LimitKind::CallerConcurrency);
        test.limiter.release(admission);
        assert_eq!(test.admitted("web", 5), 1);
    }

    #[test]
    fn a_change_applies_at_once_and_keeps_what_was_used() {
        let limits =
            |rate: u32| serde_json::from_value(json!({"RequestsPerSecond": rate})).unwrap();
        let mut test = Fixture::new(json!({"RequestsPerSecond": 10}));
        assert_eq!(test.admitted("web", 50), 10);
        test.limits = limits(15);
        assert_eq!(test.admitted("web", 50), 5);
        test.limits = limits(2);
        test.now += Duration::from_millis(500);
        assert_eq!(test.admitted("web", 50), 1);
    }

    #[test]
    fn invented_names_are_bounded_and_affect_only_their_peer() {
        let mut test = Fixture::new(json!({"PerCaller": {"RequestsPerSecond": 2}}));
        assert_eq!(test.admitted("web@west", 1), 1);
        let admitted: usize = (0..5000)
            .map(|index| test.admitted(&format!("name{index}@west"), 1))
            .sum();
        assert_eq!(admitted, MAX_CALLERS_PER_CLUSTER - 1 + 2);
        assert_eq!(test.limiter.accounts.len(), MAX_CALLERS_PER_CLUSTER + 1);
        assert_eq!(test.admitted("web@west", 5), 1);
        assert_eq!(test.admitted("web@north", 5), 2);
        assert_eq!(test.admitted("web", 5), 2);

        test.now += Duration::from_secs(2);
        assert_eq!(test.admitted("new@west", 5), 2);
        assert_eq!(test.limiter.accounts.len(), 1);
    }
}
