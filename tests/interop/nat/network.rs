//! Three network namespaces: the hub's, a router's that masquerades with nftables, and the shop's.
//!
//! ```text
//! shop 192.168.7.2 --- 192.168.7.1 router 198.51.100.2 --- 198.51.100.1 hub
//! ```
//!
//! The test runs in the hub's namespace. Nothing in these namespaces can reach the machine's network.

use std::{env, ffi::OsStr, process::Command};

use crate::process::{command, run};

/// The only address that the router lets the shop connect to.
pub const HUB_GATEWAY: &str = "198.51.100.1:443";
pub const SHOP_IP: &str = "192.168.7.2";

/// The variable that tells a copy of the test in which namespace it runs.
const NAMESPACE: &str = "MESHPACT_NAT_NAMESPACE";

/// Returns `hub` or `shop` in a copy of the test that [`run_test_in_hub`] or [`test_in_shop`] has started.
pub fn current_namespace() -> Option<String> {
    env::var(NAMESPACE).ok()
}

/// Runs the current test again in a new namespace. Every process that the copy starts ends with it.
pub fn run_test_in_hub() {
    let mut unshare = command("unshare");
    unshare.args([
        "--net",
        "--mount",
        "--pid",
        "--fork",
        "--kill-child",
        "--mount-proc",
    ]);
    assert!(
        with_current_test(unshare, "hub")
            .status()
            .unwrap()
            .success()
    );
}

/// Returns a command that runs the current test again in the shop's namespace.
pub fn test_in_shop() -> Command {
    with_current_test(in_shop("env"), "shop")
}

fn with_current_test(mut launcher: Command, namespace: &str) -> Command {
    launcher.arg(env::current_exe().unwrap());
    launcher.args(["--ignored", "--nocapture", "--exact"]);
    launcher.arg(std::thread::current().name().unwrap());
    launcher.env(NAMESPACE, namespace);
    launcher
}

pub fn in_shop(program: impl AsRef<OsStr>) -> Command {
    let mut command = command("ip");
    command.args(["netns", "exec", "shop"]).arg(program);
    command
}

/// The router between the shop and the hub.
pub struct Router {
    /// The mark of the connections that the router forwards. It drops all other packets without an answer.
    generation: u32,
}

impl Router {
    /// Creates the other two namespaces, and connects all three.
    pub async fn start() -> Self {
        shell(&format!(
            "mount -t tmpfs tmpfs /run; ip netns add router; ip netns add shop
             ip link add name uplink type veth peer name wan netns router
             ip -n router link add name lan type veth peer name uplink netns shop
             ip address add 198.51.100.1/24 dev uplink; ip -n router address add 198.51.100.2/24 dev wan
             ip -n router address add 192.168.7.1/24 dev lan; ip -n shop address add {SHOP_IP}/24 dev uplink
             for link in lo uplink; do ip link set $link up; ip -n shop link set $link up; done
             for link in wan lan; do ip -n router link set $link up; done
             ip -n shop route add default via 192.168.7.1; ip route add 192.168.7.0/24 via 198.51.100.2
             ip netns exec router sh -c 'echo 1 >/proc/sys/net/ipv4/ip_forward'"
        ))
        .await;
        let mut router = Self { generation: 0 };
        router.drop_open_connections().await;
        router
    }

    /// Silently drops every further packet of the connections that are open. New connections work.
    pub async fn drop_open_connections(&mut self) {
        self.generation += 1;
        let mark = self.generation;
        let (hub_ip, hub_port) = HUB_GATEWAY.split_once(':').unwrap();
        shell(&format!(
            "ip netns exec router nft -f - <<'EOF'
             flush ruleset
             table ip router {{
                 chain input {{ type filter hook input priority filter; policy drop; }}
                 chain forward {{
                     type filter hook forward priority filter; policy drop;
                     iifname lan ip daddr {hub_ip} tcp dport {hub_port} tcp flags == syn ct mark set {mark}
                     ct mark {mark} accept
                 }}
                 chain outbound {{ type nat hook postrouting priority srcnat; oifname wan masquerade; }}
             }}\nEOF"
        ))
        .await;
    }

    /// Moves the router to the public address `ip`, as a new lease from its provider would.
    pub async fn change_address(&self, ip: &str) {
        shell(&format!(
            "ip -n router address flush dev wan; ip -n router address add {ip}/24 dev wan"
        ))
        .await;
    }
}

async fn shell(script: &str) {
    let mut bash = command("bash");
    bash.args(["-euc", script]);
    run(bash).await.unwrap();
}
