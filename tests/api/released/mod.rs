//! Every public item, used as a program written against a release may use it. It is compiled and never run.
//!
//! What stops this from compiling breaks somebody's program, so change it only together with an upgrade step in
//! `CHANGELOG.md`.
#![allow(dead_code, clippy::too_many_arguments, clippy::type_complexity)]

mod clusters;
mod model;
mod parts;
mod servers;
mod workloads;

/// `implements!([Clone + Send] A, B)`
macro_rules! implements {
    ([$($bound:tt)+] $($type:ty),+) => {
        const _: fn() = || {
            fn check<T: $($bound)+>() {}
            $(check::<$type>();)+
        };
    };
}

use implements;

trait Shared: Send + Sync + std::fmt::Debug + 'static {}

impl<T: Send + Sync + std::fmt::Debug + 'static> Shared for T {}

/// The futures of the functions here must be able to cross threads.
fn spawnable(_: impl Future<Output = meshpact::Result<()>> + Send) {}
