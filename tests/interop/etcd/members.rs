//! Runs an etcd cluster on loopback, and injects faults into its members.

use std::{net::SocketAddr, path::PathBuf, process::Command};

use meshpact::parts::{EtcdBuilder, EtcdStore, Store};
use serde_json::Value;
use tempfile::TempDir;

use crate::{
    process::{Process, command, installed_path, run},
    support::*,
};

pub struct Etcd {
    members: Vec<Member>,
    options: Options,
    /// Whether [`enable_auth`](Self::enable_auth) has been called.
    auth_enabled: bool,
    directory: TempDir,
}

#[derive(Default)]
pub struct Options {
    /// If set, clients must use HTTPS and present a certificate. etcd reads the files each time it
    /// starts.
    pub tls: Option<PemFiles>,
    /// Whether members reach each other through [`Link`]s, which [`Etcd::isolate`] needs. The links
    /// run on the test's runtime.
    pub peer_links: bool,
    /// Extra command-line flags for every member.
    pub flags: &'static [&'static str],
}

struct Member {
    process: Option<Process>,
    paused: bool,
    client: SocketAddr,
    peer: SocketAddr,
    link: Option<Link>,
}

impl Etcd {
    pub async fn start(members: usize) -> Self {
        Self::start_with(members, Options::default()).await
    }

    /// Starts `count` members, and waits until all of them are healthy.
    pub async fn start_with(count: usize, options: Options) -> Self {
        let mut members = Vec::new();
        for _ in 0..count {
            let [client, peer] = [(); 2].map(|()| SocketAddr::from(([127, 0, 0, 1], free_port())));
            let link = if options.peer_links {
                Some(Link::start(peer).await)
            } else {
                None
            };
            members.push(Member {
                process: None,
                paused: false,
                client,
                peer,
                link,
            });
        }
        let mut etcd = Self {
            members,
            options,
            auth_enabled: false,
            directory: TempDir::new().unwrap(),
        };
        for member in 0..count {
            etcd.restart(member);
        }
        etcd.wait_until_healthy().await;
        etcd
    }

    pub fn address(&self, member: usize) -> SocketAddr {
        self.members[member].client
    }

    pub fn endpoint(&self, member: usize) -> String {
        let scheme = if self.options.tls.is_some() {
            "https"
        } else {
            "http"
        };
        format!("{scheme}://{}", self.address(member))
    }

    pub fn endpoints(&self) -> String {
        self.endpoints_from(0)
    }

    /// Returns the endpoints of all members, starting with `first`. A store tries the first
    /// endpoint first.
    pub fn endpoints_from(&self, first: usize) -> String {
        let count = self.members.len();
        (first..first + count)
            .map(|member| self.endpoint(member % count))
            .collect::<Vec<_>>()
            .join(",")
    }

    pub fn builder(&self) -> EtcdBuilder {
        EtcdStore::builder(self.endpoints())
    }

    /// Connects a store. This only works if etcd requires neither TLS nor authentication.
    pub async fn store(&self) -> EtcdStore {
        self.builder().connect().await.unwrap()
    }

    pub fn tls(&self) -> &PemFiles {
        self.options.tls.as_ref().unwrap()
    }

    pub fn kill(&mut self, member: usize) {
        self.members[member].process = None;
    }

    /// Kills the member if it is running, and starts it again on the same data. Does not wait for
    /// it to become [healthy](Self::wait_until_healthy).
    pub fn restart(&mut self, member: usize) {
        self.kill(member);
        self.members[member].process = Some(Process::spawn(self.command(member)));
        self.members[member].paused = false;
    }

    /// Restarts the member with the same flags but no data, as if it had lost its disk.
    pub fn wipe(&mut self, member: usize) {
        self.kill(member);
        std::fs::remove_dir_all(self.directory.path().join(format!("m{member}"))).unwrap();
        self.restart(member);
    }

    pub async fn save_backup(&self) {
        self.etcdctl(&[
            "snapshot",
            "save",
            self.directory.path().join("backup").to_str().unwrap(),
        ])
        .await;
    }

    /// Replaces the only member's data with the [backup](Self::save_backup). As etcd's recovery
    /// guide advises, the revision is bumped far ahead and marked as compacted. For etcd versions
    /// without `etcdutl`, the same effect is reached by writing and then compacting.
    pub async fn restore_backup_with_bumped_revision(&mut self) {
        self.kill(0);
        let data = self.directory.path().join("m0");
        std::fs::remove_dir_all(&data).unwrap();
        let etcdutl = installed_path("MESHPACT_ETCDCTL").with_file_name("etcdutl");
        let can_bump = etcdutl.exists();
        let mut restore = command(if can_bump {
            etcdutl
        } else {
            installed_path("MESHPACT_ETCDCTL")
        });
        let peer = format!("http://{}", self.members[0].peer);
        restore
            .args(["snapshot", "restore"])
            .arg(self.directory.path().join("backup"))
            .arg("--data-dir")
            .arg(data);
        restore.args([
            "--name=m0",
            &format!("--initial-cluster=m0={peer}"),
            "--initial-advertise-peer-urls",
            &peer,
        ]);
        if can_bump {
            restore.args(["--bump-revision=1000000", "--mark-compacted"]);
        }
        run(restore).await.unwrap();
        self.restart(0);
        self.wait_until_healthy().await;
        if !can_bump {
            let other_prefix = self.builder().prefix("neighbour").connect().await.unwrap();
            let mut revision = 0;
            while revision < 500 {
                revision = other_prefix
                    .commit(crate::store_contract::put("a", ""))
                    .await
                    .unwrap()
                    .revision;
            }
            self.compact(revision).await;
        }
    }

    pub async fn pause(&mut self, member: usize) {
        self.members[member].process.as_mut().unwrap().pause().await;
        self.members[member].paused = true;
    }

    pub async fn resume(&mut self, member: usize) {
        self.members[member]
            .process
            .as_mut()
            .unwrap()
            .resume()
            .await;
        self.members[member].paused = false;
    }

    /// Stalls the connections that the other members make to `member`, so that they stop hearing
    /// from it. The member still hears from them, so it does not notice, and clients can still
    /// reach it.
    pub fn isolate(&self, member: usize) {
        self.members[member].link.as_ref().unwrap().stall();
    }

    /// Waits until every running member has a quorum.
    pub async fn wait_until_healthy(&mut self) {
        for member in self.running() {
            eventually(async || {
                self.members[member]
                    .process
                    .as_mut()
                    .unwrap()
                    .assert_running();
                // Probe the port first, because etcdctl waits a second before it retries a closed
                // port.
                tokio::net::TcpStream::connect(self.address(member))
                    .await
                    .is_ok()
                    && self.etcdctl_at(member, &["get", "health"]).await.is_ok()
            })
            .await;
        }
    }

    /// Waits until a running member reports that it is the leader, and returns its index.
    pub async fn leader(&self) -> usize {
        with_timeout(async {
            loop {
                for member in self.running() {
                    let status = self.status(member).await;
                    if status
                        .is_some_and(|status| status["leader"] == status["header"]["member_id"])
                    {
                        return member;
                    }
                }
            }
        })
        .await
    }

    /// Waits until `member` knows that it has no leader.
    pub async fn wait_until_leaderless(&self, member: usize) {
        eventually(async || {
            self.status(member)
                .await
                .is_some_and(|status| status["leader"].is_null())
        })
        .await;
    }

    /// Discards the history before `revision`.
    pub async fn compact(&self, revision: u64) {
        self.etcdctl(&["compact", "--physical", &revision.to_string()])
            .await;
    }

    /// Adds a user with `permission` (`read` or `readwrite`) on `prefix`. Returns the path of a
    /// file that holds the user's password.
    pub async fn add_user(&self, name: &str, permission: &str, prefix: &str) -> PathBuf {
        self.etcdctl(&["user", "add", &format!("{name}:{name}-password")])
            .await;
        self.etcdctl(&["role", "add", name]).await;
        self.etcdctl(&[
            "role",
            "grant-permission",
            name,
            "--prefix",
            permission,
            prefix,
        ])
        .await;
        self.etcdctl(&["user", "grant-role", name, name]).await;
        let file = self.directory.path().join(format!("{name}.password"));
        std::fs::write(&file, format!("{name}-password\n")).unwrap();
        file
    }

    /// Adds the root user and enables authentication.
    pub async fn enable_auth(&mut self) {
        self.add_user("root", "readwrite", "/").await;
        self.etcdctl(&["auth", "enable"]).await;
        self.auth_enabled = true;
    }

    /// Runs etcdctl against the first running member, as root if authentication is enabled.
    pub async fn etcdctl(&self, arguments: &[&str]) -> String {
        self.etcdctl_at(self.running()[0], arguments).await.unwrap()
    }

    async fn status(&self, member: usize) -> Option<Value> {
        let json = self
            .etcdctl_at(member, &["endpoint", "status", "-w=json"])
            .await
            .ok()?;
        Some(serde_json::from_str::<Value>(&json).unwrap()[0]["Status"].take())
    }

    async fn etcdctl_at(&self, member: usize, arguments: &[&str]) -> Result<String, String> {
        let mut etcdctl = command(installed_path("MESHPACT_ETCDCTL"));
        etcdctl
            .args(["--endpoints", &self.endpoint(member)])
            .args(self.auth_enabled.then_some("--user=root:root-password"));
        if let Some(PemFiles {
            ca,
            certificate,
            key,
            ..
        }) = &self.options.tls
        {
            etcdctl
                .arg("--cacert")
                .arg(ca)
                .arg("--cert")
                .arg(certificate)
                .arg("--key")
                .arg(key);
        }
        etcdctl.args(arguments);
        run(etcdctl).await
    }

    fn running(&self) -> Vec<usize> {
        let is_running = |member: &Member| member.process.is_some() && !member.paused;
        (0..self.members.len())
            .filter(|member| is_running(&self.members[*member]))
            .collect()
    }

    fn command(&self, member: usize) -> Command {
        let advertised = |member: &Member| {
            format!(
                "http://{}",
                member.link.as_ref().map_or(member.peer, Link::address)
            )
        };
        let initial_cluster = self
            .members
            .iter()
            .enumerate()
            .map(|(index, member)| format!("m{index}={}", advertised(member)));
        let name = format!("m{member}");
        let client = self.endpoint(member);
        let this_member = &self.members[member];
        let mut etcd = command(installed_path("MESHPACT_ETCD"));
        etcd.args(["--name", &name, "--data-dir"])
            .arg(self.directory.path().join(&name));
        etcd.args([
            "--listen-client-urls",
            &client,
            "--advertise-client-urls",
            &client,
        ]);
        etcd.args([
            "--listen-peer-urls",
            &format!("http://{}", this_member.peer),
        ]);
        etcd.args(["--initial-advertise-peer-urls", &advertised(this_member)]);
        etcd.args([
            "--initial-cluster",
            &initial_cluster.collect::<Vec<_>>().join(","),
        ]);
        etcd.args([
            "--logger=zap",
            "--bcrypt-cost=4",
            "--enable-grpc-gateway=false",
        ])
        .args(self.options.flags);
        if self.members.len() == 1 {
            // A single member has no peers to wait for, so speed up its election. Larger clusters
            // keep etcd's default timing, which failover has to cope with.
            etcd.args(["--heartbeat-interval=10", "--election-timeout=100"]);
        }
        if let Some(PemFiles {
            ca,
            certificate,
            key,
            ..
        }) = &self.options.tls
        {
            etcd.arg("--cert-file")
                .arg(certificate)
                .arg("--key-file")
                .arg(key);
            etcd.args(["--client-cert-auth", "--trusted-ca-file"])
                .arg(ca);
        }
        etcd
    }
}
