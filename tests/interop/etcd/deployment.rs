//! Runs `meshpact` servers and agents as child processes, and sets up a deployment of three servers
//! on one etcd cluster.

use std::{ffi::OsStr, net::SocketAddr, process::Command, time::Duration};

use futures_util::future::join_all;
use serde_json::Value;
use tempfile::TempDir;

use super::members::Etcd;
use crate::{
    api::{Reply, send_request, try_send_request},
    host::MESHPACT,
    process::{Process, command, installed_path, run},
    support::*,
};

pub const DATACENTER: &str = "east";

/// A server or agent process. It keeps its addresses across restarts.
pub struct Daemon {
    pub name: String,
    pub http: SocketAddr,
    pub process: Process,
    arguments: Vec<String>,
    /// The processes from before each restart, kept so that a failing test prints their logs.
    previous_runs: Vec<Process>,
    /// The working directory of the daemon, and of the CLI commands that are run against it.
    directory: TempDir,
}

/// Three servers that share one etcd cluster. They reach etcd through links that a test can break.
pub struct Deployment {
    pub servers: Vec<Daemon>,
    /// The link from each server to each etcd member, indexed by server and then by member.
    links: Vec<Vec<Link>>,
    pub etcd: Etcd,
}

impl Daemon {
    /// Starts a server. `storage` holds the flags that select its store, such as `--etcd URL` or
    /// `--data-dir DIR`.
    pub async fn server(name: &str, grpc: SocketAddr, storage: &str) -> Self {
        Self::start(
            name,
            &format!("server --datacenter {DATACENTER} --grpc-addr {grpc} {storage}"),
        )
        .await
    }

    pub async fn agent(name: &str, servers: &str) -> Self {
        Self::start(name, &format!("agent --data-dir data --server {servers}")).await
    }

    async fn start(name: &str, role: &str) -> Self {
        let http = free_address();
        let dns = free_address();
        let directory = TempDir::new().unwrap();
        let line = format!("{role} --node {name} --http-addr {http} --dns-addr {dns}");
        let arguments: Vec<_> = line.split(' ').map(String::from).collect();
        let process = spawn(&arguments, &directory);
        let mut daemon = Self {
            name: name.into(),
            http,
            process,
            arguments,
            previous_runs: Vec::new(),
            directory,
        };
        daemon.wait_until_serving().await;
        daemon
    }

    /// Kills the daemon if it is running, starts it again, and waits until it serves requests.
    pub async fn restart(&mut self) {
        self.process.kill();
        self.previous_runs.push(std::mem::replace(
            &mut self.process,
            spawn(&self.arguments, &self.directory),
        ));
        self.wait_until_serving().await;
    }

    /// Stops the daemon with SIGTERM, and asserts that it exits cleanly.
    pub async fn stop(&mut self) {
        self.process.terminate().await;
        assert!(
            self.process.exit().await.success(),
            "{} did not stop cleanly",
            self.name
        );
    }

    pub async fn wait_until_serving(&mut self) {
        poll_until(async || {
            self.process.assert_running();
            self.try_read("catalog/nodes?consistent").await.is_some()
        })
        .await;
    }

    /// Sends an HTTP request. `path` is relative to `/v1/`.
    pub async fn request(&self, method: &str, path: &str, body: impl ToString) -> Reply {
        send_request(self.http, method, path, &[], body.to_string()).await
    }

    pub async fn read(&self, path: &str) -> Value {
        self.request("GET", path, "").await.json()
    }

    /// Like [`Self::read`], but returns `None` unless the request succeeds within two seconds.
    pub async fn try_read(&self, path: &str) -> Option<Value> {
        try_request(self.http, "GET", path, "", Duration::from_secs(2))
            .await
            .ok()
            .map(|reply| reply.json())
    }

    pub async fn put(&self, path: &str, body: impl ToString) -> Value {
        self.request("PUT", path, body).await.json()
    }

    /// Returns the value of a KV key, or `None` if the key does not exist.
    pub async fn value(&self, key: &str) -> Option<String> {
        let reply = self.request("GET", &format!("kv/{key}?raw"), "").await;
        assert!([200, 404].contains(&reply.status), "{reply:?}");
        (reply.status == 200).then_some(reply.text)
    }

    pub async fn consul(&self, args: &str) -> String {
        self.try_consul(args)
            .await
            .unwrap_or_else(|error| panic!("consul {args}: {error}"))
    }

    pub async fn try_consul(&self, args: &str) -> Result<String, String> {
        run(self.client(installed_path("MESHPACT_CONSUL"), args)).await
    }

    pub async fn meshpact(&self, args: &str) -> String {
        self.try_meshpact(args)
            .await
            .unwrap_or_else(|error| panic!("meshpact {args}: {error}"))
    }

    pub async fn try_meshpact(&self, args: &str) -> Result<String, String> {
        run(self.client(MESHPACT, args)).await
    }

    pub fn spawn_meshpact(&self, args: &str) -> Process {
        Process::spawn(self.client(MESHPACT, args))
    }

    /// Returns the path of `name` in the daemon's working directory.
    pub fn file(&self, name: &str) -> String {
        self.directory.path().join(name).display().to_string()
    }

    fn client(&self, program: impl AsRef<OsStr>, args: &str) -> Command {
        let mut client = command(program);
        client.args(args.split(' ')).current_dir(&self.directory);
        client.env("CONSUL_HTTP_ADDR", self.http.to_string());
        client
    }
}

impl Deployment {
    /// Starts an etcd cluster of `members` members and three servers, and waits until the servers
    /// have a leader. If etcd has several members, each server connects to a different one first.
    pub async fn start(members: usize) -> Self {
        let etcd = Etcd::start(members).await;
        let mut links = Vec::new();
        for _ in 0..3 {
            links
                .push(join_all((0..members).map(|member| Link::start(etcd.address(member)))).await);
        }
        let server = async |(number, links): (usize, &Vec<Link>)| {
            let urls = links.iter().cycle().skip(number).take(members);
            let urls = urls
                .map(|link| format!("http://{}", link.address()))
                .collect::<Vec<_>>()
                .join(",");
            Daemon::server(
                &format!("server-{number}"),
                free_address(),
                &format!("--etcd {urls}"),
            )
            .await
        };
        let servers = join_all(links.iter().enumerate().map(server)).await;
        let deployment = Self {
            servers,
            links,
            etcd,
        };
        deployment.leader().await;
        deployment
    }

    /// Returns the servers' HTTP addresses, separated by commas.
    pub fn addresses(&self) -> String {
        self.servers
            .iter()
            .map(|server| server.http.to_string())
            .collect::<Vec<_>>()
            .join(",")
    }

    pub async fn agent(&self, name: &str) -> Daemon {
        Daemon::agent(name, &self.addresses()).await
    }

    /// Waits until all three servers list each other and agree on the leader. Returns the leader's
    /// index.
    pub async fn leader(&self) -> usize {
        self.leader_among(&[0, 1, 2]).await
    }

    /// Waits until the other two servers no longer list `absent` and agree on the leader. Returns
    /// the leader's index.
    pub async fn leader_without(&self, absent: usize) -> usize {
        self.leader_among(
            &(0..3)
                .filter(|server| *server != absent)
                .collect::<Vec<_>>(),
        )
        .await
    }

    async fn leader_among(&self, present: &[usize]) -> usize {
        let names: Vec<_> = present
            .iter()
            .map(|server| self.servers[*server].name.as_str())
            .collect();
        let leader_according_to = async |server: &usize| {
            let configuration = self.servers[*server]
                .try_read("operator/raft/configuration")
                .await?;
            let listed = configuration["Servers"].as_array()?;
            let leader = listed.iter().position(|server| server["Leader"] == true)?;
            listed
                .iter()
                .map(|server| &server["Node"])
                .eq(&names)
                .then(|| present[leader])
        };
        let mut leader = None;
        poll_until(async || {
            let reported_leaders = join_all(present.iter().map(leader_according_to)).await;
            leader = reported_leaders[0].filter(|_| {
                reported_leaders
                    .iter()
                    .all(|reported| *reported == reported_leaders[0])
            });
            leader.is_some()
        })
        .await;
        leader.unwrap()
    }

    /// Breaks every link from `server` to etcd.
    pub fn cut(&self, server: usize) {
        self.links[server].iter().for_each(Link::cut);
    }

    /// Makes every link from `server` to etcd stop forwarding, without closing its connections.
    pub fn stall(&self, server: usize) {
        self.links[server].iter().for_each(Link::stall);
    }

    pub fn restore_links(&self, server: usize) {
        for (member, link) in self.links[server].iter().enumerate() {
            link.forward_to(self.etcd.address(member));
        }
    }
}

/// Sends one request. Anything other than a 200 response within `timeout` is an error.
pub async fn try_request(
    address: SocketAddr,
    method: &str,
    path: &str,
    body: impl ToString,
    timeout: Duration,
) -> Result<Reply, String> {
    match tokio::time::timeout(
        timeout,
        try_send_request(address, method, path, &[], body.to_string()),
    )
    .await
    {
        Ok(Ok(reply)) if reply.status == 200 => Ok(reply),
        Ok(Ok(reply)) => Err(format!("{} {}", reply.status, reply.text)),
        Ok(Err(error)) => Err(error.to_string()),
        Err(_) => Err(format!("no answer in {timeout:?}")),
    }
}

/// Like [`eventually`], but sleeps 50 ms between attempts to leave CPU time for the servers.
#[track_caller]
pub fn poll_until(mut condition: impl AsyncFnMut() -> bool) -> impl Future<Output = ()> {
    with_timeout(async move {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    })
}

pub fn free_address() -> SocketAddr {
    ([127, 0, 0, 1], free_port()).into()
}

fn spawn(arguments: &[String], directory: &TempDir) -> Process {
    let mut meshpact = command(MESHPACT);
    meshpact.args(arguments).current_dir(directory);
    Process::spawn(meshpact)
}
