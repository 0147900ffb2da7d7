//! Runs `consul lock`, `watch`, `maint` and `kv`, first against Consul and then against our server.
//! Also runs `consul reload` and `leave` against our agent.

use std::fs;

use serde_json::{Value, json};

use crate::{
    host::{Host, MESHPACT, output_field},
    process::Process,
    support::{eventually, free_port},
};

/// The script that `consul lock` runs. It creates a marker file, and keeps running, and so holding
/// the lock, until the test removes that file.
const HOLD_SCRIPT: &str = r#"touch "$1.held"; while [ -e "$1.held" ]; do sleep 0.05; done"#;

/// A `consul lock` command that runs in the background.
struct Contender<'a> {
    host: &'a Host,
    name: &'static str,
    process: Process,
}

impl<'a> Contender<'a> {
    /// Starts contending for one of `limit` slots. Returns once the command has created its
    /// session.
    async fn start(host: &'a Host, name: &'static str, limit: u32) -> Self {
        host.write_file(&format!("{name}.sh"), HOLD_SCRIPT);
        let lock = format!("lock -n {limit} -name {name} -shell=false jobs sh {name}.sh {name}");
        let contender = Self {
            host,
            name,
            process: host.spawn_consul(&lock),
        };
        eventually(async || contender.session().await.is_some()).await;
        contender
    }

    async fn session(&self) -> Option<String> {
        let sessions = self.host.request("GET", "session/list", "").await.json();
        let session = sessions
            .as_array()
            .unwrap()
            .iter()
            .find(|session| session["Name"] == self.name)?;
        session["ID"].as_str().map(Into::into)
    }

    fn holds_lock(&self) -> bool {
        self.host.path(&format!("{}.held", self.name)).exists()
    }

    async fn wait_for_lock(&self) {
        eventually(async || self.holds_lock()).await;
    }

    /// Lets the script end, which releases the lock.
    async fn release(mut self) {
        fs::remove_file(self.host.path(&format!("{}.held", self.name))).unwrap();
        assert!(self.process.exit().await.success());
    }
}

/// Asserts that all `limit` slots are taken, by showing that one more contender times out.
async fn assert_full(host: &Host, limit: u32) {
    let error = host
        .try_consul(&format!("lock -n {limit} -timeout 300ms jobs true"))
        .await
        .unwrap_err();
    assert!(error.contains("timeout during lock acquisition"), "{error}");
}

#[tokio::test]
#[ignore = "needs Consul; run scripts/interop"]
async fn a_lock_passes_from_one_holder_to_the_next() {
    for host in Host::both().await {
        let first = Contender::start(&host, "first", 1).await;
        first.wait_for_lock().await;
        let mut second = Contender::start(&host, "second", 1).await;
        assert_full(&host, 1).await;
        let lock = host.consul("kv get -detailed jobs/.lock").await;
        assert_eq!(
            output_field(&lock, "Session"),
            first.session().await.unwrap()
        );
        assert!(!second.holds_lock());

        first.release().await;
        second.wait_for_lock().await;

        // When the holder's session is destroyed, `consul lock` terminates its child process.
        let destroy = format!("session/destroy/{}", second.session().await.unwrap());
        host.request("PUT", &destroy, "")
            .await
            .assert_status_and_body(200, "true");
        second.process.exit().await;
        assert!(
            second.process.log().contains("signal: terminated"),
            "{}",
            second.process.log()
        );
    }
}

#[tokio::test]
#[ignore = "needs Consul; run scripts/interop"]
async fn a_semaphore_admits_its_number_of_holders() {
    for host in Host::both().await {
        let first = Contender::start(&host, "first", 2).await;
        let second = Contender::start(&host, "second", 2).await;
        tokio::join!(first.wait_for_lock(), second.wait_for_lock());
        let third = Contender::start(&host, "third", 2).await;
        assert_full(&host, 2).await;
        assert!(!third.holds_lock());

        first.release().await;
        third.wait_for_lock().await;
        assert_full(&host, 2).await;
        second.release().await;
        third.release().await;
        assert_eq!(
            host.consul("lock -n 2 jobs echo admitted").await,
            "admitted"
        );
    }
}

/// A `consul watch` command whose handler prints each result on its own line.
struct Watcher {
    process: Process,
    /// A JSON pointer to the part of each result that the test checks.
    pointer: &'static str,
    /// How many results the test has checked so far.
    seen: usize,
}

impl Watcher {
    fn start(host: &Host, args: &str, pointer: &'static str) -> Self {
        Self {
            process: host.spawn_consul(&format!("watch -shell=false {args} cat")),
            pointer,
            seen: 0,
        }
    }

    /// Waits for the next result, and asserts that it has `expected` at the JSON pointer. If the
    /// result is a list, the pointer is applied to each item.
    async fn expect_next(&mut self, expected: Value) {
        eventually(async || {
            self.process.assert_running();
            self.process.log().matches('\n').count() > self.seen
        })
        .await;
        let result =
            serde_json::from_str(self.process.log().lines().nth(self.seen).unwrap()).unwrap();
        let found = match &result {
            Value::Array(items) => items
                .iter()
                .map(|item| json!(item.pointer(self.pointer)))
                .collect(),
            single => json!(single.pointer(self.pointer)),
        };
        assert_eq!(found, expected, "{result}");
        self.seen += 1;
    }
}

#[tokio::test]
#[ignore = "needs Consul; run scripts/interop"]
async fn watches_report_each_change_to_keys() {
    for host in Host::both().await {
        host.consul("kv put app/b 0").await;
        let mut key = Watcher::start(&host, "-type key -key app/a", "/Value");
        let mut prefix = Watcher::start(&host, "-type keyprefix -prefix app/", "/Key");
        key.expect_next(Value::Null).await;
        prefix.expect_next(json!(["app/b"])).await;

        host.consul("kv put app/a one").await;
        key.expect_next(json!("b25l")).await;
        prefix.expect_next(json!(["app/a", "app/b"])).await;

        // The first two commands change nothing that is watched. The third changes the prefix, but
        // not the key.
        host.consul("kv put app/a one").await;
        host.consul("kv put other 1").await;
        host.consul("kv delete app/b").await;
        prefix.expect_next(json!(["app/a"])).await;

        host.consul("kv delete -recurse app/").await;
        key.expect_next(Value::Null).await;
        prefix.expect_next(Value::Null).await;
    }
}

/// Registers `web` with one passing check, and waits until it is in the catalog.
async fn register_web(host: &Host) {
    let check = r#"check { id = "alive", ttl = "10m", status = "passing" }"#;
    host.write_file(
        "web.hcl",
        &format!(r#"service {{ name = "web", address = "192.0.2.1", port = 80, {check} }}"#),
    );
    host.consul("services register web.hcl").await;
    eventually(async || {
        host.request("GET", "health/checks/web", "")
            .await
            .text
            .contains("alive")
    })
    .await;
}

#[tokio::test]
#[ignore = "needs Consul; run scripts/interop"]
async fn watches_report_each_change_to_health() {
    for host in Host::both().await {
        register_web(&host).await;
        let mut service = Watcher::start(
            &host,
            "-type service -service web -passingonly true",
            "/Service/ID",
        );
        let mut checks = Watcher::start(&host, "-type checks -service web", "/Status");
        let mut critical = Watcher::start(&host, "-type checks -state critical", "/CheckID");
        service.expect_next(json!(["web"])).await;
        checks.expect_next(json!(["passing"])).await;
        critical.expect_next(json!([])).await;

        host.request("PUT", "agent/check/fail/alive", "")
            .await
            .assert_status_and_body(200, "");
        service.expect_next(json!([])).await;
        checks.expect_next(json!(["critical"])).await;
        critical.expect_next(json!(["alive"])).await;

        host.request("PUT", "agent/check/pass/alive", "")
            .await
            .assert_status_and_body(200, "");
        service.expect_next(json!(["web"])).await;
        checks.expect_next(json!(["passing"])).await;
        critical.expect_next(json!([])).await;

        host.consul("services deregister web.hcl").await;
        service.expect_next(json!([])).await;
        checks.expect_next(json!([])).await;
    }
}

#[tokio::test]
#[ignore = "needs Consul and dig; run scripts/interop"]
async fn maintenance_takes_a_service_or_a_node_out_of_dns() {
    for host in Host::both().await {
        register_web(&host).await;
        let resolves_to = async |address| {
            eventually(async || host.dig("+short web.service.consul").await == address).await;
        };
        for (target, listed) in [
            ("maint -service web", "Service: ID: web Reason: upgrade"),
            ("maint", "Node: Name: agent Reason: upgrade"),
        ] {
            host.consul(&format!("{target} -enable -reason upgrade"))
                .await;
            assert_eq!(
                host.consul("maint")
                    .await
                    .split_whitespace()
                    .collect::<Vec<_>>()
                    .join(" "),
                listed
            );
            resolves_to("").await;

            host.consul(&format!("{target} -disable")).await;
            assert_eq!(host.consul("maint").await, "");
            resolves_to("192.0.2.1").await;
        }
        let error = host
            .try_consul("maint -enable -service db")
            .await
            .unwrap_err();
        assert!(error.contains("404"), "{error}");
    }
}

#[tokio::test]
#[ignore = "needs Consul; run scripts/interop"]
async fn kv_export_and_import_round_trip_between_consul_and_our_server() {
    let [consul, ours] = Host::both().await;
    consul.write_file("largest", &"x".repeat(512 * 1024));
    for put in [
        "app/largest @largest",
        "-flags 18446744073709551615 app/flags all",
        "-base64 app/binary AP+A/g==",
        "app/empty",
        "app/folder/",
        "app/grüße/a+b:c%20?#& odd",
        "apple outside",
    ] {
        consul.consul(&format!("kv put {put}")).await;
    }
    let exported = consul.consul("kv export").await;
    ours.write_file("keys.json", &exported);
    assert_eq!(ours.consul("kv import @keys.json").await.lines().count(), 7);
    for read in [
        "kv export",
        "kv export app/",
        "kv get -keys app/",
        "kv get -base64 app/binary",
    ] {
        assert!(
            ours.consul(read).await == consul.consul(read).await,
            "{read} differs"
        );
    }

    consul.consul("kv delete -recurse").await;
    consul.write_file("keys.json", &ours.consul("kv export").await);
    consul.consul("kv import @keys.json").await;
    assert!(consul.consul("kv export").await == exported);
}

#[tokio::test]
#[ignore = "needs Consul; run scripts/interop"]
async fn reload_applies_an_agents_files_and_leave_stops_it() {
    let server = Host::meshpact_server().await;
    let http = format!("127.0.0.1:{}", free_port());
    server.write_file("agent.hcl", r#"service { name = "web" }"#);
    let arguments = format!(
        "agent --server {} --config agent.hcl --data-dir data --node n1 --http-addr {http} --dns-addr 127.0.0.1:0",
        server.address()
    );
    let mut agent = Process::spawn(server.client(MESHPACT, &arguments));
    eventually(async || agent.log().contains("the agent is ready")).await;

    server.write_file("agent.hcl", r#"service { name = "db" }"#);
    server.consul(&format!("reload -http-addr {http}")).await;
    eventually(async || server.consul("catalog services").await == "consul\ndb").await;
    server.consul(&format!("leave -http-addr {http}")).await;
    assert!(agent.exit().await.success());
    assert_eq!(server.consul("catalog services").await, "consul");
}
