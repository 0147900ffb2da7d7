//! Runs a PostgreSQL cluster under Patroni, with our server in place of Consul, and follows its
//! failovers through DNS.

use std::{
    fs,
    os::unix::{
        fs::{MetadataExt, chown},
        process::CommandExt,
    },
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

use serde_json::json;
use tempfile::TempDir;

use crate::{
    host::Host,
    process::{Process, command, installed_path, run},
    support::{eventually, free_port},
};

/// The ID of the user `nobody`, who runs the programs if the test runs as root. PostgreSQL refuses
/// to run as root.
const NOBODY: u32 = 65534;

/// One member of the database cluster: a Patroni process and the PostgreSQL that it manages.
struct Member {
    patroni: Option<Process>,
    port: u16,
    password: String,
    as_nobody: bool,
    home: TempDir,
}

#[tokio::test]
#[ignore = "needs Patroni, PostgreSQL and dig; run scripts/interop"]
async fn dns_follows_a_failover_locally_and_in_a_peer() {
    let (east, west) = tokio::join!(
        Host::meshpact_server_in("east"),
        Host::meshpact_server_in("west")
    );
    west.write_file("token", &east.meshpact("peering token west").await);
    west.meshpact("peering establish east token").await;
    let services = json!([{"Name": "pg", "Consumers": [{"Peer": "west"}]}]);
    let exports = json!({"Kind": "exported-services", "Name": "default", "Services": services});
    east.request("PUT", "config", exports)
        .await
        .assert_status_and_body(200, "true");
    let dns_names = [
        (&east, "pg.service.consul"),
        (&west, "pg.service.east.peer.consul"),
    ];
    let wait_for_dns = async |tag: &str, members: &[&Member]| {
        let start = Instant::now();
        for (host, service) in dns_names {
            wait_for_srv_records(host, &format!("{tag}.{service}"), members).await;
        }
        start.elapsed()
    };

    let password = format!("{:032x}", fastrand::u128(..));
    let [mut one, mut two] = ["one", "two"].map(|name| Member::new(name, &east, &password));
    one.start();
    wait_for_dns("primary", &[&one]).await;
    two.start();
    wait_for_dns("replica", &[&two]).await;
    wait_for_dns("primary", &[&one]).await;
    for (host, service) in dns_names {
        assert_eq!(
            host.dig(&format!("+short primary.{service}")).await,
            "127.0.0.1"
        );
    }
    // A replica reports healthy before it has started to replicate, so wait for the data too.
    one.sql("create table orders as select 1 as id")
        .await
        .unwrap();
    two.wait_for_orders("1").await;
    assert!(
        two.sql("insert into orders values (2)")
            .await
            .unwrap_err()
            .contains("read-only")
    );

    // On a clean shutdown, Patroni releases the leader key, which wakes the other member's blocking
    // query.
    one.patroni.as_mut().unwrap().terminate().await;
    let took = wait_for_dns("primary", &[&two]).await;
    println!("after the primary was stopped, DNS in both clusters named the new one in {took:.1?}");
    wait_for_dns("replica", &[]).await;
    two.sql("insert into orders values (2)").await.unwrap();

    assert!(one.patroni.as_mut().unwrap().exit().await.success());
    one.start();
    wait_for_dns("replica", &[&one]).await;
    one.wait_for_orders("1\n2").await;

    // After a crash, the health check removes the primary from DNS, but the leader key stays locked
    // until the session expires.
    two.crash();
    let dropped = wait_for_dns("primary", &[]).await;
    let took = dropped + wait_for_dns("primary", &[&one]).await;
    println!(
        "after the primary crashed, DNS dropped it in {dropped:.1?} and named the new one in {took:.1?}"
    );
    wait_for_dns("replica", &[]).await;
    one.sql("insert into orders values (3)").await.unwrap();
}

/// Waits until the SRV records of `name` list exactly the ports of `members`.
async fn wait_for_srv_records(host: &Host, name: &str, members: &[&Member]) {
    let expected: Vec<_> = members
        .iter()
        .map(|member| member.port.to_string())
        .collect();
    eventually(async || {
        let records = host.dig(&format!("+short {name} SRV")).await;
        let found = records
            .lines()
            .map(|record| record.split(' ').nth(2).unwrap())
            .eq(&expected);
        if !found {
            // These waits are long, and running dig in a tight loop would take a core away from the
            // databases.
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        found
    })
    .await;
}

impl Member {
    fn new(name: &str, host: &Host, password: &str) -> Self {
        let home = TempDir::new().unwrap();
        let port = free_port();
        let [postgres, api] = [port, free_port()].map(|port| format!("127.0.0.1:{port}"));
        let settings = json!({
            "scope": "pg",
            "name": name,
            "consul": {
                "host": host.address(),
                "register_service": true,
                "service_check_interval": "1s",
            },
            "restapi": {
                "listen": api,
                "connect_address": api,
                "authentication": {"username": "patroni", "password": password},
            },
            "watchdog": {"mode": "off"},
            "bootstrap": {
                // This is the shortest possible `ttl`: Patroni halves it for its session, and a
                // session's TTL must be at least 10 s.
                "dcs": {
                    "ttl": 20,
                    "loop_wait": 1,
                    "retry_timeout": 9,
                    "postgresql": {"use_slots": false},
                },
                "initdb": ["no-sync", {"auth": "scram-sha-256"}],
            },
            "postgresql": {
                "listen": postgres,
                "connect_address": postgres,
                "bin_dir": installed_path("MESHPACT_POSTGRES"),
                "data_dir": home.path().join("data"),
                "pgpass": home.path().join("pgpass"),
                "authentication": {
                    "superuser": {"username": "postgres", "password": password},
                    "replication": {"username": "replicator", "password": password},
                },
                "basebackup": ["no-sync", {"checkpoint": "fast"}],
                "parameters": {
                    "unix_socket_directories": home.path(),
                    "fsync": "off",
                    "shared_buffers": "8MB",
                },
            },
        });
        let file = home.path().join("patroni.yml");
        fs::write(&file, settings.to_string()).unwrap();
        let as_nobody = file.metadata().unwrap().uid() == 0;
        if as_nobody {
            for path in [home.path(), &file] {
                chown(path, Some(NOBODY), Some(NOBODY)).unwrap();
            }
        }
        Self {
            patroni: None,
            port,
            password: password.into(),
            as_nobody,
            home,
        }
    }

    fn start(&mut self) {
        let mut patroni = self.command("patroni");
        patroni.arg("patroni.yml");
        self.patroni = Some(Process::spawn(patroni));
    }

    /// Kills Patroni and PostgreSQL without letting either shut down cleanly.
    fn crash(&mut self) {
        if let Some(patroni) = &mut self.patroni {
            patroni.kill();
        }
        let mut pg_ctl = self.command(installed_path("MESHPACT_POSTGRES").join("pg_ctl"));
        _ = pg_ctl
            .args(["stop", "--pgdata=data", "--mode=immediate"])
            .output();
    }

    async fn wait_for_orders(&self, ids: &str) {
        eventually(async || {
            self.sql("select id from orders order by id")
                .await
                .as_deref()
                == Ok(ids)
        })
        .await;
    }

    async fn sql(&self, statement: &str) -> Result<String, String> {
        let mut psql = self.command(installed_path("MESHPACT_POSTGRES").join("psql"));
        psql.args([
            "-XAt",
            "-h",
            "127.0.0.1",
            "-p",
            &self.port.to_string(),
            "-U",
            "postgres",
        ]);
        psql.args(["-c", statement])
            .env("PGPASSWORD", &self.password);
        run(psql).await
    }

    /// Returns a command with a clean environment, because the developer's `PG*` and `PATRONI_*`
    /// variables would override the settings.
    fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = command(program.as_ref());
        command
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap());
        command
            .env("HOME", self.home.path())
            .current_dir(&self.home);
        if self.as_nobody {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }
}

impl Drop for Member {
    /// Stops PostgreSQL too, which would keep running if only Patroni were killed.
    fn drop(&mut self) {
        self.crash();
    }
}
