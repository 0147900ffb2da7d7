//! Differential test: sends the same seeded random requests to Consul and to our server, and checks
//! that the responses agree. `requests` generates the requests, and `compare` sends them and
//! compares the responses.
//!
//! Set `MESHPACT_SEEDS=7,8,9` to run with other seeds.

mod compare;
mod requests;

use std::{collections::BTreeMap, env};

use self::{compare::ServerPair, requests::RequestGenerator};

const STEPS: usize = 1000;

/// The outcomes that the run must reach at least once, so that it is known to cover these cases.
/// Most are the name of a request followed by its status or boolean result.
const REQUIRED_OUTCOMES: &str = "
    put true, put-cas true, put-cas false, acquire true, acquire false, acquire 500, acquire-delayed false,
    release true, release false, delete true, delete-cas true, delete-cas false, delete-tree true,
    get 200, get 404, list 200, list 404, mistake 400,
    txn 200, txn 409, txn-undone, txn-set, txn-cas, txn-lock, txn-unlock, txn-get, txn-get-tree,
    txn-check-index, txn-check-session, txn-check-not-exists, txn-delete, txn-delete-tree, txn-delete-cas,
    create 200, create 500, renew 200, renew 404, destroy true, ended-by-catalog, ended-holding-keys,
    register true, register 500, deregister true, catalog 200";

#[tokio::test]
#[ignore = "needs Consul; run scripts/interop"]
async fn random_requests_get_the_same_responses_as_from_consul() {
    let seeds = env::var("MESHPACT_SEEDS").unwrap_or("1,2,3".into());
    let mut outcomes = BTreeMap::new();
    let mut requests = 0;
    for seed in seeds.split(',').map(|seed| seed.parse().unwrap()) {
        let mut generator =
            RequestGenerator::new(ServerPair::start(seed).await, seed, &mut outcomes);
        for step in 0..STEPS {
            generator.step(step).await;
        }
        requests += generator.servers.request_count();
    }
    println!("{requests} requests got the same answers: {outcomes:?}");
    for outcome in REQUIRED_OUTCOMES.split(',').map(str::trim) {
        assert!(
            outcomes.contains_key(outcome),
            "no step had the outcome {outcome:?}"
        );
    }
}
