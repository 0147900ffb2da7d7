//! Helpers for the tests of a program that embeds the library.
//!
//! - [`caller`] makes a [`Caller`] for the unit test of a handler.
//! - [`TestMesh`] runs several peered clusters inside a test, and cuts and heals their links.
//!
//! Turn the `testing` feature on under `[dev-dependencies]`, so that it stays out of your program.

mod network;
mod test_mesh;

pub use self::test_mesh::TestMesh;
use crate::{
    dataplane::workload::caller::Caller,
    model::{Partition, SpiffeId, target::Target},
    runtime::error::Result,
};

/// Makes the [`Caller`] that displays as `name`: `web` for a local service, or `web@west` for a
/// service in the peer `west`. The full form is `[[partition/]namespace/]service[@peer]`.
///
/// The caller has presented no certificate, so no [`Workload`](crate::Workload) authorizes it,
/// whatever the intentions say. Its SPIFFE ID has the trust domain `<peer>.test`, or `local.test`,
/// and it has no [address](Caller::remote_addr).
///
/// ```
/// use meshpact::{Caller, testing};
///
/// fn greet(caller: &Caller) -> String {
///     format!("hello, {caller}")
/// }
///
/// assert_eq!(greet(&testing::caller("web@west")), "hello, web@west");
/// ```
///
/// # Panics
///
/// Panics if `name` cannot be the name of a service in a mesh.
#[track_caller]
#[expect(clippy::panic, reason = "a malformed name is a mistake in the test")]
pub fn caller(name: &str) -> Caller {
    match parse_caller(name) {
        Ok(caller) => caller,
        Err(error) => panic!("cannot make a caller: {error}"),
    }
}

fn parse_caller(name: &str) -> Result<Caller> {
    let target: Target = name.parse()?;
    let key = target.key(&Partition::default())?;
    key.name.check_mesh_name()?;
    let cluster = target.peer_name().unwrap_or("local");
    let id = SpiffeId::for_service(&format!("{cluster}.test").parse()?, &cluster.parse()?, &key);
    Ok(Caller::unverified(key, id))
}
