//! A service that shuts down finishes its requests and leaves the catalog before `main` returns.

use std::{
    cell::{Cell, RefCell},
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use axum::{Extension, Router};
use futures_util::future::join_all;
use meshpact::{Body, ErrorKind, Mesh, Workload};
use tokio::{
    net::TcpStream,
    sync::{Notify, oneshot},
};

use super::{api_endpoint, open_cluster};
use crate::support::{
    Clock, eventually, get, http_service, listener, raw_get, raw_http, request_info_router,
    wait_for_ports, with_timeout, workload,
};

/// The protocols with which the mesh's client uses HTTP/1.1 and HTTP/2.
const PROTOCOLS: [&str; 2] = ["tcp", "http2"];

/// The two ways to begin a shutdown.
#[derive(Clone, Copy, Debug)]
enum Trigger {
    Signal,
    WorkloadShutdown,
}

/// An instance of `api` whose runtime ends as soon as `serve_http` returns, as that of `main` does.
struct Process {
    workload: Workload,
    address: SocketAddr,
    signal: oneshot::Sender<()>,
    exited: oneshot::Receiver<()>,
}

impl Process {
    async fn start(mesh: &Mesh, router: impl FnOnce(Workload) -> Router + Send + 'static) -> Self {
        let mesh = mesh.clone();
        let (started, starting) = oneshot::channel();
        let (signal, signalled) = oneshot::channel();
        let (exit, exited) = oneshot::channel();
        std::thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()
                .unwrap();
            runtime.block_on(async {
                let api = workload(&mesh, "api").await;
                let listener = api.listen("127.0.0.1:0").await.unwrap();
                _ = started.send((api.clone(), listener.local_addr()));
                let serve = listener.serve_http(router(api));
                serve
                    .with_graceful_shutdown(async { _ = signalled.await })
                    .await;
            });
            drop(runtime);
            _ = exit.send(());
        });
        let (workload, address) = with_timeout(starting).await.unwrap();
        Self {
            workload,
            address,
            signal,
            exited,
        }
    }

    /// Shuts the process down, and waits until it has exited.
    async fn stop(self, trigger: Trigger) {
        match trigger {
            Trigger::Signal => self.signal.send(()).unwrap(),
            Trigger::WorkloadShutdown => {
                with_timeout(self.workload.shutdown(Duration::from_secs(600))).await
            }
        }
        with_timeout(self.exited).await.unwrap();
    }
}

/// Lets a test hold a handler in the middle of its request.
#[derive(Default)]
struct Gate {
    entered: Notify,
    opened: Notify,
}

impl Gate {
    async fn pass(&self) {
        self.entered.notify_one();
        self.opened.notified().await;
    }
}

/// Begins a shutdown during a request, whose handler then calls another service.
async fn assert_finishes_a_request_in_flight(trigger: Trigger) {
    for protocol in PROTOCOLS {
        let east = open_cluster(protocol).await;
        http_service(&east, "db", Router::new().fallback(async || "a row")).await;
        let gate = Arc::new(Gate::default());
        let handler_gate = gate.clone();
        let process = Process::start(&east, |api| {
            Router::new().fallback(async move || {
                handler_gate.pass().await;
                get(&api, "db", "/").await.1
            })
        })
        .await;

        let web = workload(&east, "web").await;
        let stopping = async {
            with_timeout(gate.entered.notified()).await;
            let opening = async {
                wait_for_ports(&east, "api", &[]).await;
                gate.opened.notify_one();
            };
            tokio::join!(process.stop(trigger), opening);
        };
        let (response, ()) = tokio::join!(get(&web, "api", "/"), stopping);
        assert_eq!(response, (200, "a row".into()), "{protocol}");
    }
}

#[tokio::test]
async fn a_signal_lets_a_request_in_flight_finish_and_call_upstream() {
    assert_finishes_a_request_in_flight(Trigger::Signal).await;
}

#[tokio::test]
async fn a_workloads_shutdown_lets_a_request_in_flight_finish_and_call_upstream() {
    assert_finishes_a_request_in_flight(Trigger::WorkloadShutdown).await;
}

#[tokio::test]
async fn an_idle_connection_does_not_keep_a_process_running_or_registered() {
    for protocol in PROTOCOLS {
        for trigger in [Trigger::Signal, Trigger::WorkloadShutdown] {
            let east = open_cluster(protocol).await;
            let process = Process::start(&east, |_| request_info_router()).await;
            let web = workload(&east, "web").await;
            assert_eq!(get(&web, "api", "/").await.0, 200);
            process.stop(trigger).await;
            let instances = east.catalog().instances("api").await.unwrap().get();
            assert!(instances.is_empty(), "{protocol}, {trigger:?}");
        }
    }
}

/// A TLS 1.3 client sends its request before it knows that the server has finished the handshake,
/// so a server that drops its handshakes loses requests.
async fn assert_serves_a_client_in_its_handshake(trigger: Trigger) {
    let east = open_cluster("tcp").await;
    // The process's clock stands still, so its grace periods cannot run out on a slow machine.
    let with_paused_clock = |_| request_info_router().layer(Extension(Arc::new(Clock::pause())));
    let process = Process::start(&east, with_paused_clock).await;
    let web = workload(&east, "web").await;
    let endpoint = api_endpoint(&web).await;
    let socket = TcpStream::connect(process.address).await.unwrap();
    // Connections are accepted in order, so this response shows that `socket` has been accepted.
    raw_get(web.connect("api").await.unwrap(), "/", "").await;

    let calling = async {
        wait_for_ports(&east, "api", &[]).await;
        let stream = web.connect_over(socket, &endpoint).await.unwrap();
        raw_http(
            stream,
            "POST / HTTP/1.1\r\nhost: api\r\nconnection: close\r\n\r\n",
        )
        .await
    };
    let ((), response) = tokio::join!(process.stop(trigger), calling);
    assert_eq!(response, (200, "web HTTP/1.1 /".into()));
}

#[tokio::test]
async fn a_signal_lets_a_client_finish_its_handshake_and_send_a_request() {
    assert_serves_a_client_in_its_handshake(Trigger::Signal).await;
}

#[tokio::test]
async fn a_workloads_shutdown_lets_a_client_finish_its_handshake_and_send_a_request() {
    assert_serves_a_client_in_its_handshake(Trigger::WorkloadShutdown).await;
}

#[tokio::test]
async fn drain_timeout_ends_a_request_that_does_not_finish() {
    const DRAIN_TIMEOUT: Duration = Duration::from_millis(100);
    for protocol in PROTOCOLS {
        let east = open_cluster(protocol).await;
        let gate = Arc::new(Gate::default());
        let handler_gate = gate.clone();
        let router = Router::new().fallback(async move || handler_gate.pass().await);
        let signal_gate = gate.clone();
        let serve = listener(&east, "api")
            .await
            .serve_http(router)
            .with_graceful_shutdown(async move { signal_gate.entered.notified().await })
            .drain_timeout(DRAIN_TIMEOUT);

        let client = workload(&east, "web").await.http_client();
        let started = tokio::time::Instant::now();
        let ((), outcome) = tokio::join!(with_timeout(serve), with_timeout(client.get("api", "/")));
        assert!(started.elapsed() >= DRAIN_TIMEOUT);
        assert_eq!(
            outcome.unwrap_err().kind(),
            ErrorKind::Unavailable,
            "{protocol}"
        );
        // Only the test holds the gate once the handler has been dropped.
        eventually(async || Arc::strong_count(&gate) == 1).await;
    }
}

/// Starts and stops one instance several times beside another, while callers keep sending `GET`s
/// and `POST`s. The mesh cannot repeat a `POST` that may have been delivered.
async fn assert_no_request_fails_during_restarts(protocol: &str, trigger: Trigger) {
    const CALLERS: usize = 8;
    const RESTARTS: usize = 3;
    let east = open_cluster(protocol).await;
    let echo = Router::new().fallback(async |body: String| body);
    http_service(&east, "api", echo).await;
    let client = workload(&east, "web").await.http_client();

    let is_done = Cell::new(false);
    let failures = RefCell::new(Vec::new());
    let call_continuously = async |method: http::Method| {
        while !is_done.get() {
            let request = http::Request::builder().method(&method).uri("/");
            let calling = async {
                let response = client
                    .request("api", request.body(Body::from("ping")).unwrap())
                    .await?;
                response.into_body().bytes(1024).await
            };
            match calling.await {
                Ok(body) if body == "ping" => {}
                other => failures.borrow_mut().push(format!("{method}: {other:?}")),
            }
            tokio::task::yield_now().await;
        }
    };
    let methods = [http::Method::GET, http::Method::POST, http::Method::POST];
    let calling = join_all(
        methods
            .into_iter()
            .cycle()
            .take(CALLERS)
            .map(&call_continuously),
    );
    let restarting = async {
        for _ in 0..RESTARTS {
            let served = Arc::new(AtomicUsize::new(0));
            let counter = served.clone();
            let echo = async move |body: String| {
                counter.fetch_add(1, SeqCst);
                body
            };
            let process = Process::start(&east, |_| Router::new().fallback(echo)).await;
            eventually(async || served.load(SeqCst) >= CALLERS).await;
            process.stop(trigger).await;
        }
        is_done.set(true);
    };
    with_timeout(async { tokio::join!(calling, restarting) }).await;
    assert_eq!(failures.take(), Vec::<String>::new(), "{trigger:?}");
}

#[tokio::test]
async fn no_http1_request_fails_while_one_of_two_instances_shuts_down() {
    assert_no_request_fails_during_restarts("tcp", Trigger::Signal).await;
    assert_no_request_fails_during_restarts("tcp", Trigger::WorkloadShutdown).await;
}

#[tokio::test]
async fn no_http2_request_fails_while_one_of_two_instances_shuts_down() {
    assert_no_request_fails_during_restarts("http2", Trigger::Signal).await;
    assert_no_request_fails_during_restarts("http2", Trigger::WorkloadShutdown).await;
}
