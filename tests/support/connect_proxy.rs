//! An HTTP `CONNECT` proxy that records what it is asked for.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

/// A proxy that requires the user `shop` with the password `p@ss word`. Whatever host it is asked for,
/// it connects to that port on 127.0.0.1.
pub struct ConnectProxy {
    pub address: SocketAddr,
    targets: Arc<Mutex<Vec<String>>>,
    _task: JoinSet<()>,
}

impl ConnectProxy {
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let targets = Arc::<Mutex<Vec<String>>>::default();
        let recorded = targets.clone();
        let accepting = async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(serve(client, recorded.clone()));
            }
        };
        Self {
            address,
            targets,
            _task: JoinSet::from_iter([accepting]),
        }
    }

    /// Returns the proxy's URL, with the right credentials.
    pub fn url(&self) -> String {
        format!("http://shop:p%40ss%20word@{}", self.address)
    }

    /// Returns the `host:port` of each request so far.
    pub fn targets(&self) -> Vec<String> {
        self.targets.lock().unwrap().clone()
    }
}

async fn serve(client: TcpStream, targets: Arc<Mutex<Vec<String>>>) -> std::io::Result<()> {
    let mut client = BufReader::new(client);
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") && client.read_line(&mut head).await? > 0 {}
    let request = head.strip_prefix("CONNECT ");
    let Some((target, _)) = request.and_then(|request| request.split_once(' ')) else {
        return Ok(());
    };
    targets.lock().unwrap().push(target.into());
    if !head.contains("Proxy-Authorization: Basic c2hvcDpwQHNzIHdvcmQ=\r\n") {
        let refusal = "HTTP/1.1 407 Proxy Authentication Required\r\nContent-Length: 2\r\n\r\nno";
        return client.write_all(refusal.as_bytes()).await;
    }
    let port: u16 = target.rsplit(':').next().unwrap().parse().unwrap();
    let Ok(mut server) = TcpStream::connect(("127.0.0.1", port)).await else {
        return client
            .write_all(b"HTTP/1.0 503 Service Unavailable\r\n\r\n")
            .await;
    };
    client
        .write_all(b"HTTP/1.0 200 Connection established\r\n\r\n")
        .await?;
    tokio::io::copy_bidirectional(&mut client, &mut server)
        .await
        .map(drop)
}
