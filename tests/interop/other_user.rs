//! Checks what a second OS user on the same machine can get from a durable server without ACLs, and
//! from that server's agent.

use std::{net::SocketAddr, os::unix::process::CommandExt};

use meshpact::parts::MemoryStore;

use crate::{
    api::Api,
    process::{command, run},
    support::QuotaStore,
};

/// The ID of the user `nobody`.
const NOBODY: u32 = 65_534;

/// Sends a request with curl as the user `uid`, and returns the HTTP status code.
async fn status_as(uid: u32, method: &str, address: SocketAddr, path: &str) -> String {
    let mut curl = command("curl");
    curl.uid(uid).current_dir("/").args([
        "-q",
        "-sS",
        "-o",
        "/dev/null",
        "-w",
        "%{http_code}",
        "-X",
        method,
    ]);
    curl.arg(format!("http://{address}/v1/{path}"));
    run(curl).await.unwrap()
}

#[tokio::test]
#[ignore = "needs root and curl; run scripts/interop"]
async fn another_local_user_gets_no_private_key_but_can_use_the_kv_store() {
    let server = Api::start_on_store(QuotaStore::default(), "a").await;
    let agent = server
        .start_agent(server.remote_builder(), &MemoryStore::new(), "n1")
        .await;
    for address in [server.address(), agent.address()] {
        for path in ["snapshot", "agent/connect/ca/leaf/db"] {
            assert_eq!(
                status_as(NOBODY, "GET", address, path).await,
                "403",
                "{path}"
            );
            assert_eq!(status_as(0, "GET", address, path).await, "200", "{path}");
        }
        assert_eq!(status_as(NOBODY, "PUT", address, "kv/leader").await, "200");
    }
}
