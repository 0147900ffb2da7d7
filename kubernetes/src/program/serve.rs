//! Accepts connections on a port that any pod can reach.

use std::{
    collections::{HashMap, VecDeque},
    convert::Infallible,
    net::IpAddr,
    time::Duration,
};

use http::{Response, StatusCode};
use tokio::{
    net::{TcpListener, TcpStream},
    task::{AbortHandle, JoinSet},
};

const MAX_CONNECTIONS: usize = 512;

/// Passes each connection to `serve`. At the limit, the client with the most connections loses its oldest, so
/// that a flood cannot shut out the API server or the kubelet. Never returns.
pub(super) async fn serve_connections<F: Future<Output: Send> + Send + 'static>(
    listener: TcpListener,
    serve: impl Fn(TcpStream) -> F,
) {
    let mut tasks = JoinSet::new();
    let mut clients = HashMap::<IpAddr, VecDeque<AbortHandle>>::new();
    loop {
        let Ok((socket, client)) = listener.accept().await else {
            // The process may have run out of descriptors.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        while tasks.try_join_next().is_some() {}
        clients.retain(|_, open| {
            open.retain(|task| !task.is_finished());
            !open.is_empty()
        });
        if clients.values().map(VecDeque::len).sum::<usize>() >= MAX_CONNECTIONS
            && let Some(oldest) = clients
                .values_mut()
                .max_by_key(|open| open.len())
                .and_then(VecDeque::pop_front)
        {
            oldest.abort();
        }
        clients
            .entry(client.ip())
            .or_default()
            .push_back(tasks.spawn(serve(socket)));
    }
}

pub(super) fn response(status: StatusCode, body: String) -> Result<Response<String>, Infallible> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    Ok(response)
}

#[cfg(test)]
#[allow(clippy::unwrap_used)]
mod tests {
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::TcpSocket,
    };

    use super::*;

    #[tokio::test]
    #[cfg(target_os = "linux")]
    async fn a_flood_loses_its_own_connections_and_not_an_older_clients() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(serve_connections(listener, async |mut socket| {
            let byte = socket.read_u8().await?;
            socket.write_u8(byte).await
        }));
        let kubelet = TcpSocket::new_v4().unwrap();
        kubelet.bind("127.0.0.2:0".parse().unwrap()).unwrap();
        let mut kubelet = kubelet.connect(address).await.unwrap();
        let mut flood = Vec::new();
        for _ in 0..MAX_CONNECTIONS {
            flood.push(TcpStream::connect(address).await.unwrap());
        }

        assert!(flood[0].read_u8().await.is_err());
        kubelet.write_u8(7).await.unwrap();
        assert_eq!(kubelet.read_u8().await.unwrap(), 7);
    }
}
