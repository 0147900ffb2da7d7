//! HTTP that must have the same outcome through a pair of sidecars as without them, and the
//! settings in a sidecar's registration.

use std::{net::SocketAddr, time::Duration};

use meshpact::{
    Cluster, ErrorKind, Files, Sidecar, Watch,
    model::{Instance, Node, Service},
};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
};

use crate::support::*;

type Connection = BufReader<TcpStream>;

/// The sidecar of `web`, which calls the `http` service `api`.
struct Pair {
    web: TestSidecar,
    api: Vec<Sidecar>,
    cluster: Cluster,
}

impl Pair {
    async fn start(application: SocketAddr) -> Self {
        Self::with_instances(&[application.port()], json!({})).await
    }

    /// Starts a sidecar of `api` for each application port, with `config` as its `Proxy.Config`.
    async fn with_instances(application_ports: &[u16], config: Value) -> Self {
        let cluster = Cluster::builder("east").start().await.unwrap();
        configure(&cluster, [default_protocol_entry("http")]).await;
        cluster.intentions().allow("web", "api").await.unwrap();
        let mut api = Vec::new();
        for application_port in application_ports {
            let port = free_port();
            let service: Service = serde_json::from_value(json!({
                "Kind": "connect-proxy",
                "ID": format!("api-{port}"),
                "Service": "api-sidecar-proxy",
                "Address": "127.0.0.1",
                "Port": port,
                "Proxy": {
                    "DestinationServiceName": "api",
                    "LocalServicePort": application_port,
                    "Config": config,
                },
            }))
            .unwrap();
            let registration = Watch::fixed(Some(service.clone()));
            api.push(Sidecar::start(&cluster, registration).await.unwrap());
            let instance = Instance::on_node(Node::new("host", "127.0.0.1"), service);
            cluster.catalog().register(instance).await.unwrap();
        }
        let web = TestSidecar::outbound(&cluster, "web", json!({"DestinationName": "api"})).await;
        let pair = Self { web, api, cluster };
        let probe = workload(&pair.cluster, "web").await;
        wait_for_value(probe.resolve("api").await, |endpoints| {
            endpoints.len() == pair.api.len()
        })
        .await;
        pair
    }

    /// Opens a connection as the application `web` would, and writes `text` to it.
    async fn send(&self, text: &str) -> Connection {
        let mut connection = BufReader::new(self.web.dial().await);
        write(&mut connection, text).await;
        connection
    }
}

/// Starts an application that passes each connection, and its number, to `serve`.
async fn application<F>(serve: impl Fn(Connection, usize) -> F + Send + 'static) -> SocketAddr
where
    F: Future<Output = ()> + Send + 'static,
{
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        for number in 0.. {
            let (socket, _) = listener.accept().await.unwrap();
            socket.set_nodelay(true).unwrap();
            tokio::spawn(serve(BufReader::new(socket), number));
        }
    });
    address
}

async fn write(connection: &mut Connection, text: &str) {
    connection.write_all(text.as_bytes()).await.unwrap();
}

/// Reads up to the next empty line, which ends a head or a chunked body. Returns what has arrived if
/// the connection ends first.
async fn read_section(connection: &mut (impl AsyncBufRead + Unpin)) -> String {
    let mut text = String::new();
    with_timeout(async {
        while !text.ends_with("\r\n\r\n") && connection.read_line(&mut text).await.unwrap_or(0) > 0
        {
        }
    })
    .await;
    text
}

#[track_caller]
fn assert_status(head: &str, status: u16) {
    assert!(head.starts_with(&format!("HTTP/1.1 {status} ")), "{head:?}");
}

#[tokio::test]
async fn a_thousand_small_header_fields_pass_in_both_directions() {
    let echo_fields = application(async |mut connection, _| {
        let head = read_section(&mut connection).await;
        let lines = head.split_inclusive('\n');
        let fields: String = lines.filter(|line| line.starts_with("x-many-")).collect();
        let response = format!("HTTP/1.1 204 No Content\r\n{fields}\r\n");
        write(&mut connection, &response).await;
    });
    let pair = Pair::start(echo_fields.await).await;
    let fields: String = (0..1000).map(|n| format!("x-many-{n}: v\r\n")).collect();
    let request = format!("GET / HTTP/1.1\r\nhost: api\r\n{fields}\r\n");
    let head = read_section(&mut pair.send(&request).await).await;
    assert_status(&head, 204);
    assert_eq!(head.matches("x-many-").count(), 1000);
}

#[tokio::test]
async fn a_connection_is_reused_only_within_its_announced_keep_alive_timeout() {
    // The application announces the timeout that the path names, and never closes a connection.
    let announce = application(async |mut connection, number| {
        while let Some(path) = read_section(&mut connection).await.split(' ').nth(1) {
            let response = format!(
                "HTTP/1.1 204 No Content\r\nKeep-Alive: max=9, timeout={}\r\nx-number: {number}\r\n\r\n",
                &path[1..]
            );
            write(&mut connection, &response).await;
        }
    });
    let pair = Pair::start(announce.await).await;
    let connection_number = async |timeout: u32| {
        let request = format!("POST /{timeout} HTTP/1.1\r\nhost: api\r\n\r\n");
        let head = read_section(&mut pair.send(&request).await).await;
        let number = head.lines().find(|line| line.starts_with("x-number"));
        number.unwrap().to_owned()
    };
    let expiring = connection_number(1).await;
    // The passage of time is the condition here, and a longer sleep has the same outcome.
    tokio::time::sleep(Duration::from_millis(900)).await;
    assert_ne!(connection_number(600).await, expiring);
    eventually(async || connection_number(600).await == connection_number(600).await).await;
}

#[tokio::test]
async fn registered_timeouts_apply_and_an_unsupported_key_does_not_stop_the_sidecar() {
    let silent = application(async |mut connection, _| {
        _ = connection.read_to_end(&mut Vec::new()).await;
    });
    let port = silent.await.port();
    for config in [
        json!({"local_request_timeout_ms": 50, "max_inbound_connections": 7}),
        json!({"local_idle_timeout_ms": "50", "local_connect_timeout_ms": "soon"}),
    ] {
        let pair = Pair::with_instances(&[port], config).await;
        let (status, body) = raw_get(pair.web.dial().await, "/", "").await;
        // The caller's own sidecar would give the details of its timeout instead of this summary.
        assert_eq!(status, 504);
        assert_eq!(body.trim(), "the service did not answer in time");
    }
}

#[tokio::test]
async fn the_connect_timeout_of_an_upstream_applies() {
    let cluster = Cluster::builder("east").start().await.unwrap();
    configure(&cluster, [default_protocol_entry("http")]).await;
    // Nothing accepts on this socket, so a TLS handshake with it never ends.
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut instance = Instance::new("api", silent.local_addr().unwrap()).unwrap();
    instance.service.connect.native = true;
    cluster.catalog().register(instance).await.unwrap();
    let upstream = json!({"DestinationName": "api", "Config": {"connect_timeout_ms": 73}});
    let web = TestSidecar::outbound(&cluster, "web", upstream).await;
    let (_, reason) = raw_get(web.dial().await, "/", "").await;
    assert!(reason.contains("73ms"), "{reason}");
}

#[test]
fn a_service_definition_is_refused_for_a_setting_that_would_be_ignored() {
    let load = |proxy_config: Value, upstream_config: Value| {
        let upstream =
            json!({"destination_name": "db", "local_bind_port": 1, "config": upstream_config});
        let proxy = json!({"config": proxy_config, "upstreams": [upstream]});
        let connect = json!({"sidecar_service": {"proxy": proxy}});
        let file = json!({"service": {"name": "api", "port": 2, "connect": connect}});
        let mut files = Files::default();
        files.read("api.json", file.to_string().as_bytes())?;
        files.services()
    };
    let accepted = load(
        json!({"local_request_timeout_ms": 5, "envoy_stats_bind_addr": "127.0.0.1:1"}),
        json!({"protocol": "http", "connect_timeout_ms": 5}),
    );
    assert_eq!(accepted.unwrap().len(), 1);
    for key in [
        "max_inbound_connections",
        "envoy_public_listener_json",
        "local_timeout",
    ] {
        let refused = load(json!({key: 5}), json!({}));
        assert_error(
            refused,
            ErrorKind::Unsupported,
            &format!("Proxy.Config.{key}"),
        );
    }
    assert_error(
        load(json!({}), json!({"limits": {"max_connections": 3}})),
        ErrorKind::Unsupported,
        "Upstreams[0].Config.limits",
    );
    assert_error(
        load(json!({"local_request_timeout_ms": -1}), json!({})),
        ErrorKind::Invalid,
        "local_request_timeout_ms",
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn an_early_response_to_an_upload_reaches_the_caller() {
    const LENGTH: u64 = 8 << 20;
    let refuse = application(async |mut connection, _| {
        read_section(&mut connection).await;
        let response = "HTTP/1.1 413 Too Large\r\nconnection: close\r\ncontent-length: 0\r\n\r\n";
        write(&mut connection, response).await;
    });
    let pair = Pair::start(refuse.await).await;
    for _ in 0..30 {
        let head = format!("POST / HTTP/1.1\r\nhost: api\r\ncontent-length: {LENGTH}\r\n\r\n");
        let mut connection = pair.send(&head).await;
        // This caller reads only after it has written the whole body.
        let mut body = tokio::io::repeat(b'x').take(LENGTH);
        _ = with_timeout(tokio::io::copy(&mut body, &mut connection)).await;
        assert_status(&read_section(&mut connection).await, 413);
    }
}

#[tokio::test]
async fn unannounced_trailers_pass_in_both_directions_except_for_forbidden_fields() {
    let echo_chunks = application(async |mut connection, _| {
        while !read_section(&mut connection).await.is_empty() {
            let chunks = read_section(&mut connection).await;
            let response = format!("HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n{chunks}");
            write(&mut connection, &response).await;
        }
    });
    let pair = Pair::start(echo_chunks.await).await;
    let mut connection = pair.send("").await;
    for (sent, received) in [
        (
            "1\r\na\r\n0\r\nx-sum: 1\r\n\r\n",
            "1\r\na\r\n0\r\nx-sum: 1\r\n\r\n",
        ),
        ("1\r\nb\r\n0\r\n\r\n", "1\r\nb\r\n0\r\n\r\n"),
        (
            "0\r\nhost: other\r\nx-sum: 2\r\n\r\n",
            "0\r\nx-sum: 2\r\n\r\n",
        ),
    ] {
        let request =
            format!("POST / HTTP/1.1\r\nhost: api\r\ntransfer-encoding: chunked\r\n\r\n{sent}");
        write(&mut connection, &request).await;
        assert_status(&read_section(&mut connection).await, 200);
        assert_eq!(read_section(&mut connection).await, received);
    }
}

/// Starts an application that refuses `/refuse` unread, says `100 Continue` to `/take`, and ignores
/// `Expect` on any other path. It responds with 204 to the body `hello`.
async fn upload_application() -> SocketAddr {
    application(async |mut connection, _| {
        let head = read_section(&mut connection).await;
        if head.starts_with("PUT /refuse ") {
            let response = "HTTP/1.1 401 No\r\nconnection: close\r\ncontent-length: 0\r\n\r\n";
            return write(&mut connection, response).await;
        }
        if head.starts_with("PUT /take ") {
            write(&mut connection, "HTTP/1.1 100 Continue\r\n\r\n").await;
        }
        let mut body = [0; 5];
        if connection.read_exact(&mut body).await.is_ok() && body == *b"hello" {
            write(
                &mut connection,
                "HTTP/1.1 204 No Content\r\nconnection: close\r\n\r\n",
            )
            .await;
        }
    })
    .await
}

fn expecting_head(path: &str) -> String {
    format!("PUT {path} HTTP/1.1\r\nhost: api\r\nexpect: 100-continue\r\ncontent-length: 5\r\n\r\n")
}

async fn assert_upload_is_taken(pair: &Pair, path: &str) {
    let mut connection = pair.send(&expecting_head(path)).await;
    assert_status(&read_section(&mut connection).await, 100);
    write(&mut connection, "hello").await;
    assert_status(&read_section(&mut connection).await, 204);
}

#[tokio::test]
async fn the_application_decides_on_expect_continue() {
    let pair = Pair::start(upload_application().await).await;
    assert_upload_is_taken(&pair, "/take").await;
    assert_upload_is_taken(&pair, "/ignore").await;
    // A sidecar says `100 Continue` itself after 1 s, which an overloaded machine can take.
    eventually(async || {
        let mut connection = pair.send(&expecting_head("/refuse")).await;
        read_section(&mut connection)
            .await
            .starts_with("HTTP/1.1 401 ")
    })
    .await;
}

#[tokio::test]
async fn an_upload_that_expects_continue_moves_on_from_a_stopped_application() {
    let ports = [free_port(), upload_application().await.port()];
    let pair = Pair::with_instances(&ports, json!({})).await;
    for _ in 0..10 {
        assert_upload_is_taken(&pair, "/take").await;
    }
}

#[tokio::test]
async fn the_wait_for_continue_does_not_use_up_the_request_timeout() {
    let port = upload_application().await.port();
    let pair = Pair::with_instances(&[port], json!({"local_request_timeout_ms": 990})).await;
    assert_upload_is_taken(&pair, "/ignore").await;
}
