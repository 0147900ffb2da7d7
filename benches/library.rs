//! Micro-benchmarks of the library. Run them with `cargo bench`. The report also lists the
//! allocations of every benchmark that allocates.

use std::hint::black_box;

use divan::{AllocProfiler, Bencher, counter::BytesCount};
use meshpact::{
    Cluster, Endpoint, Limits, Token, Workload,
    model::{
        Action, Instance, ServiceKey,
        policy::{Intention, ServiceIntentions},
    },
    parts::Policy,
    relay,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    runtime::{Builder, Runtime},
};

#[global_allocator]
static ALLOCATOR: AllocProfiler = AllocProfiler::system();

fn main() {
    divan::main();
}

fn service_key(name: &str) -> ServiceKey {
    ServiceKey::new(name.parse().unwrap())
}

/// Builds a policy whose intentions all have the same destination, which is the worst case.
fn policy_with(intentions: usize) -> Policy {
    let sources = (0..intentions).map(|number| Intention::allow(format!("service-{number}")));
    let entry = ServiceIntentions::new("db").intentions(sources).build();
    Policy::new(&service_key("db"), Action::Deny, [&entry.unwrap()])
}

/// Measures intention decisions. Cycles through `callers` callers, which are picked at random from
/// the sources of the intentions.
fn decide(bencher: Bencher, intentions: usize, callers: usize) {
    let policy = policy_with(intentions);
    let callers: Vec<_> = (0..callers)
        .map(|_| service_key(&format!("service-{}", fastrand::usize(..intentions))))
        .collect();
    let mut callers = callers.iter().cycle();
    bencher.bench_local(|| {
        assert!(
            black_box(&policy)
                .decide(callers.next().unwrap())
                .is_allowed()
        )
    });
}

#[divan::bench(args = [100, 100_000], sample_size = 10_000)]
fn decision_for_100_callers(bencher: Bencher, intentions: usize) {
    decide(bencher, intentions, 100);
}

/// Uses so many different callers that the policy's table does not stay in the CPU cache.
#[divan::bench(args = [100, 100_000], sample_size = 10_000)]
fn decision_for_100_000_callers(bencher: Bencher, intentions: usize) {
    decide(bencher, intentions, 100_000);
}

#[divan::bench]
fn token_parsing(bencher: Bencher) {
    let token = runtime().block_on(async {
        Cluster::builder("east")
            .start()
            .await?
            .peerings()
            .generate_token("west")
            .await
    });
    let token = token.unwrap();
    bencher.bench_local(|| black_box(token.expose()).parse::<Token>().unwrap());
}

/// Measures both ends of an mTLS handshake, including the intention check, on one thread and over
/// an in-memory pipe.
#[divan::bench(sample_count = 1000)]
fn handshake(bencher: Bencher) {
    let runtime = runtime();
    let (web, db, endpoint) = runtime.block_on(workloads()).unwrap();
    bencher.bench_local(|| {
        let (client, server) = tokio::io::duplex(8192);
        runtime
            .block_on(async {
                tokio::try_join!(web.connect_over(client, &endpoint), db.accept(server))
            })
            .unwrap()
    });
}

/// Measures the throughput of one relay over loopback TCP. The sender, the relay and the receiver
/// share one thread.
#[divan::bench(sample_count = 30)]
fn relay_plain(bencher: Bencher) {
    let runtime = runtime();
    let (sender, receiver) = runtime.block_on(async {
        let (sender, from_sender) = socket_pair().await;
        let (to_receiver, receiver) = socket_pair().await;
        tokio::spawn(async { relay(from_sender, to_receiver, &Limits::default()).await });
        (sender, receiver)
    });
    transfer(bencher, &runtime, sender, receiver);
}

/// Like `relay_plain`, but through two relays with mTLS between them, as with a pair of sidecars.
#[divan::bench(sample_count = 30)]
fn relay_mtls(bencher: Bencher) {
    let runtime = runtime();
    let (sender, receiver) = runtime.block_on(async {
        let (web, db, endpoint) = workloads().await.unwrap();
        let (sender, from_sender) = socket_pair().await;
        let (client, server) = socket_pair().await;
        let (to_receiver, receiver) = socket_pair().await;
        let (outbound, inbound) =
            tokio::try_join!(web.connect_over(client, &endpoint), db.accept(server)).unwrap();
        tokio::spawn(async move { relay(from_sender, outbound, web.limits()).await });
        tokio::spawn(async move { relay(inbound, to_receiver, db.limits()).await });
        (sender, receiver)
    });
    transfer(bencher, &runtime, sender, receiver);
}

/// Measures sending 64 MiB from `sender` to `receiver`.
fn transfer(bencher: Bencher, runtime: &Runtime, mut sender: TcpStream, mut receiver: TcpStream) {
    const BLOCK_SIZE: usize = 256 << 10;
    const BLOCK_COUNT: usize = 256;
    let sent = vec![7; BLOCK_SIZE];
    let mut received = vec![0; BLOCK_SIZE];
    bencher
        .counter(BytesCount::new(BLOCK_SIZE * BLOCK_COUNT))
        .bench_local(|| {
            let sending = async {
                for _ in 0..BLOCK_COUNT {
                    sender.write_all(&sent).await.unwrap();
                }
            };
            let receiving = async {
                for _ in 0..BLOCK_COUNT {
                    receiver.read_exact(&mut received).await.unwrap();
                }
            };
            runtime.block_on(async { tokio::join!(sending, receiving) })
        });
}

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

/// Returns the workloads `web` and `db`, and an endpoint of `db`. The endpoint's address is never
/// dialed, because the benchmarks bring their own sockets.
async fn workloads() -> meshpact::Result<(Workload, Workload, Endpoint)> {
    let cluster = Cluster::builder("east").start().await?;
    cluster.intentions().allow("web", "db").await?;
    cluster
        .catalog()
        .register(Instance::new("db", "127.0.0.1:1")?.native())
        .await?;
    let web = cluster.workload("web").await?;
    let db = cluster.workload("db").await?;
    let endpoint = web.resolve("db").await?.get()[0].clone();
    Ok((web, db, endpoint))
}

async fn socket_pair() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let client = TcpStream::connect(listener.local_addr().unwrap())
        .await
        .unwrap();
    let (server, _) = listener.accept().await.unwrap();
    client
        .set_nodelay(true)
        .and(server.set_nodelay(true))
        .unwrap();
    (client, server)
}
