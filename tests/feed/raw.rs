//! A client of the feed that sends exactly what a test tells it to, and reads only when asked to.

use std::net::SocketAddr;

use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpSocket, TcpStream},
};

use crate::support::with_timeout;

pub struct RawFeed {
    stream: BufReader<TcpStream>,
    last_request: u64,
}

impl RawFeed {
    /// Opens a feed under `token`, or without a token if `token` is empty.
    pub async fn connect(address: SocketAddr, token: &str) -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        // The kernel must not read much on behalf of a test that has stopped reading.
        socket.set_recv_buffer_size(128 << 10).unwrap();
        let mut feed = Self {
            stream: BufReader::new(socket.connect(address).await.unwrap()),
            last_request: 0,
        };
        feed.stream.get_ref().set_nodelay(true).unwrap();
        let request = format!(
            "GET /v1/meshpact/feed HTTP/1.1\r\nhost: {address}\r\nx-consul-token: {token}\r\n\
             connection: upgrade\r\nupgrade: meshpact-feed/1\r\n\r\n"
        );
        feed.send_bytes(request.as_bytes()).await;
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            let read = with_timeout(feed.stream.read_line(&mut head)).await;
            assert_ne!(read.unwrap(), 0, "{head}");
        }
        assert!(head.starts_with("HTTP/1.1 101"), "{head}");
        feed
    }

    pub async fn send_bytes(&mut self, bytes: &[u8]) {
        with_timeout(self.stream.write_all(bytes)).await.unwrap();
    }

    /// Returns the next message, or `None` if the connection has been closed.
    pub async fn next_update(&mut self) -> Option<Value> {
        let reading = async {
            let mut message = vec![0; self.stream.read_u32().await.ok()? as usize];
            self.stream.read_exact(&mut message).await.ok()?;
            Some(serde_json::from_slice(&message).unwrap())
        };
        with_timeout(reading).await
    }

    /// Sends `request` with the next number, and returns the events up to its acknowledgement. Each
    /// event is a pair of a subscription's ID and what happened to it.
    pub async fn request(&mut self, mut request: Value) -> Vec<Value> {
        self.last_request += 1;
        request["ID"] = self.last_request.into();
        self.send_bytes(&frame(request.to_string())).await;
        let mut events = Vec::new();
        loop {
            let update = self.next_update().await.expect("the feed has been closed");
            events.extend(update["Events"].as_array().into_iter().flatten().cloned());
            if update["Acknowledged"] == self.last_request && update["More"] != true {
                return events;
            }
        }
    }

    pub async fn subscribe(&mut self, id: u64, topic: Value) -> Vec<Value> {
        self.request(json!({"Subscribe": [{"ID": id, "Topic": topic}]}))
            .await
    }

    /// Returns the unread events of all writes that are complete by now.
    pub async fn catch_up(&mut self) -> Vec<Value> {
        self.request(json!({})).await
    }

    /// Discards messages until the other end closes the connection.
    pub async fn wait_until_closed(&mut self) {
        with_timeout(async { while self.next_update().await.is_some() {} }).await;
    }
}

/// Returns `message` preceded by its length.
pub fn frame(message: impl AsRef<[u8]>) -> Vec<u8> {
    let message = message.as_ref();
    [&(message.len() as u32).to_be_bytes(), message].concat()
}

/// Returns the key of a local service, as a topic names it.
pub fn service_key(name: &str) -> Value {
    json!({"Partition": "default", "Peer": null, "Namespace": "default", "Name": name})
}

pub fn instances_topic(service: &str) -> Value {
    json!({"Instances": service_key(service)})
}

/// Returns the ports of the instances that `events` put.
pub fn ports_put(events: &[Value]) -> Vec<u64> {
    let port = |event: &Value| event[1]["Put"][1]["Value"]["Service"]["Port"].as_u64();
    events.iter().filter_map(port).collect()
}

/// Returns the HTTP status of each failure in `events`.
pub fn failures(events: &[Value]) -> Vec<u64> {
    let status = |event: &Value| event[1]["Failed"][0].as_u64();
    events.iter().filter_map(status).collect()
}
