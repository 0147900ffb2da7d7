//! A server or agent process that follows a directory of files, as one that replaces Consul does.

use std::{
    fs,
    net::SocketAddr,
    path::{Path, PathBuf},
};

use hickory_proto::{
    op::{Message, Query},
    rr::RecordType,
};
use serde_json::Value;
use tempfile::TempDir;
use tokio::net::UdpSocket;

use crate::{
    api::{Reply, send_request},
    harness::*,
    support::*,
};

/// The directory of a node that has not started yet. The node's files are in its subdirectory
/// `conf`, and `base.hcl` among them has the node's name, data directory and ports.
pub struct NodeDirectory {
    pub http: SocketAddr,
    role: &'static str,
    directory: TempDir,
}

pub struct Node {
    pub process: Process,
    pub files: NodeDirectory,
}

impl NodeDirectory {
    /// Prepares the server `s1` of the datacenter `east`.
    pub fn server() -> Self {
        Self::new("server", "s1", "")
    }

    /// Prepares the agent `n1`.
    pub fn agent(server: SocketAddr) -> Self {
        Self::new("agent", "n1", &format!(r#"retry_join = ["{server}"]"#))
    }

    fn new(role: &'static str, name: &str, settings: &str) -> Self {
        let node = Self {
            http: free_address(),
            role,
            directory: TempDir::new().unwrap(),
        };
        let base = format!(
            r#"datacenter = "east"
               node_name = "{name}"
               data_dir = "{}"
               ports {{ http = {}, dns = -1, grpc_tls = -1 }}
               {settings}"#,
            node.path("data").display(),
            node.http.port()
        );
        node.write("base.hcl", &base);
        node
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Writes the file `name` in the node's config directory.
    pub fn write(&self, name: &str, text: &str) {
        write_file(&self.path("conf").join(name), text);
    }

    pub fn remove(&self, name: &str) {
        fs::remove_file(self.path("conf").join(name)).unwrap();
    }

    pub fn with(self, name: &str, text: &str) -> Self {
        self.write(name, text);
        self
    }

    /// Returns the command that runs the node.
    pub fn command(&self) -> std::process::Command {
        let mut command = program(&format!("{} --config", self.role));
        command.arg(self.path("conf"));
        command
    }

    pub async fn start(self) -> Node {
        Node {
            process: Process::start(self.command()).await,
            files: self,
        }
    }

    /// Runs a node that is expected not to start.
    pub async fn run_to_end(&self) -> CommandOutput {
        run_to_end(self.command(), "").await
    }
}

impl Node {
    /// Runs a `meshpact` command against this node.
    pub async fn run(&self, arguments: &str) -> CommandOutput {
        self.run_with_stdin(arguments, "").await
    }

    pub async fn run_with_stdin(&self, arguments: &str, input: &str) -> CommandOutput {
        let command = program(&format!("{arguments} --http-addr {}", self.files.http));
        run_to_end(command, input).await
    }

    /// Sends a request without a token. `path` is relative to `/v1/`.
    pub async fn request(&self, method: &str, path: &str, body: Value) -> Reply {
        let body = if body.is_null() {
            String::new()
        } else {
            body.to_string()
        };
        send_request(self.files.http, method, path, &[], body).await
    }

    pub async fn get(&self, path: &str) -> Value {
        self.request("GET", path, Value::Null).await.json()
    }

    pub async fn put(&self, path: &str, body: Value) -> Reply {
        let reply = self.request("PUT", path, body).await;
        reply.assert_status_and_body(200, "");
        reply
    }

    /// Returns the keys of the JSON object at `path`, in order.
    pub async fn keys(&self, path: &str) -> Vec<String> {
        let mut keys: Vec<_> = self
            .get(path)
            .await
            .as_object()
            .unwrap()
            .keys()
            .cloned()
            .collect();
        keys.sort();
        keys
    }

    /// Stops the node with SIGTERM.
    pub async fn stop(&mut self) {
        self.process.terminate();
        assert!(self.process.wait_for_exit().await.success());
    }

    pub async fn start_again(&mut self) {
        self.process = Process::start(self.files.command()).await;
    }

    pub async fn wait_for_check(&self, id: &str, status: &str) -> Value {
        eventually(async || self.get("agent/checks").await[id]["Status"] == status).await;
        self.get("agent/checks").await[id].take()
    }
}

/// Starts a server without ACLs, and its agent with the one file `name`.
pub async fn server_and_agent(name: &str, text: &str) -> (Node, Node) {
    let server = NodeDirectory::server().start().await;
    let agent = NodeDirectory::agent(server.files.http).with(name, text);
    (server, agent.start().await)
}

/// Writes a file, and creates the directories that lead to it.
pub fn write_file(path: &Path, text: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
}

/// Returns how many addresses the DNS server at `server` has for `name`.
pub async fn count_addresses(server: SocketAddr, name: &str) -> usize {
    let mut query = Message::query();
    query.add_query(Query::query(name.parse().unwrap(), RecordType::A));
    let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
    socket
        .send_to(&query.to_vec().unwrap(), server)
        .await
        .unwrap();
    let mut response = Vec::with_capacity(512);
    with_timeout(socket.recv_buf(&mut response)).await.unwrap();
    Message::from_vec(&response).unwrap().answers.len()
}
