//! Measures an authorization decision among 100,000 intentions that all have the same destination,
//! which is the worst case.

use std::{hint::black_box, time::Instant};

use meshpact::{
    model::{
        Action, ServiceKey,
        policy::{Intention, ServiceIntentions},
    },
    parts::Policy,
};
use serde_json::json;

use crate::Outcome;

const INTENTIONS: usize = 100_000;
const DECISIONS: usize = 3_000_000;

pub fn measure() -> Outcome {
    let name = |number| format!("service-{number}");
    let sources = (0..INTENTIONS).map(|number| Intention::allow(name(number)));
    let entry = ServiceIntentions::new("db").intentions(sources).build()?;
    let policy = Policy::new(&ServiceKey::new("db".parse()?), Action::Deny, [&entry]);
    let nanos_per_decision = |callers: usize| -> Outcome<f64> {
        let callers = (0..callers).map(|_| {
            name(fastrand::usize(..INTENTIONS))
                .parse()
                .map(ServiceKey::new)
        });
        let callers = callers.collect::<Result<Vec<_>, _>>()?;
        let started = Instant::now();
        let is_allowed = |caller| black_box(&policy).decide(caller).is_allowed();
        if !callers.iter().cycle().take(DECISIONS).all(is_allowed) {
            return Err("a caller was denied".into());
        }
        Ok(started.elapsed().as_nanos() as f64 / DECISIONS as f64)
    };
    Ok(
        json!({"few_callers_ns": nanos_per_decision(100)?, "all_callers_ns": nanos_per_decision(INTENTIONS)?}),
    )
}
