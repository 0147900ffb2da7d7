//! Uses every public item in the ways that a program written against a release may use it. This
//! code is compiled but never run.
//!
//! `clusters` covers `Cluster` and its handles, `workloads` the data plane, `servers` the server
//! and its client, and `model` and `parts` the public modules of those names. Most statements have
//! the form `let _: Type = …`, which pins the type of each expression on the right.
//!
//! A change that stops this code from compiling also breaks somebody's program. Change the code
//! only together with an upgrade step in `CHANGELOG.md`.
#![allow(dead_code, clippy::too_many_arguments, clippy::type_complexity)]

mod clusters;
mod model;
mod parts;
mod servers;
mod workloads;

/// Asserts at compile time that each type meets the bounds: `implements!([Clone + Send] A, B)`.
macro_rules! implements {
    ([$($bound:tt)+] $($type:ty),+) => {
        const _: fn() = || {
            fn check<T: $($bound)+>() {}
            $(check::<$type>();)+
        };
    };
}

use implements;

/// The bounds that a type needs in order to be shared between tasks and logged.
trait Shared: Send + Sync + std::fmt::Debug + 'static {}

impl<T: Send + Sync + std::fmt::Debug + 'static> Shared for T {}

/// Asserts at compile time that a future is `Send`, and therefore that the library's futures that
/// it awaits are `Send` too.
fn spawnable(_: impl Future<Output = meshpact::Result<()>> + Send) {}
