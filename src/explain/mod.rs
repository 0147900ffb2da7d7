//! What a change would do, and why a call fails, worked out with the code that decides it. No I/O.

mod plan;
mod why;

pub(crate) use self::{
    plan::Surroundings,
    why::{Branching, Evidence},
};
pub use self::{
    plan::{Effect, Plan},
    why::{Diagnosis, Finding, Remedy, Step},
};
