//! The dialer, which is the side that was given the token. It exchanges the token's secret for a
//! stream secret once, and then keeps a stream open for as long as the peering lasts.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, TryFutureExt, stream::FuturesUnordered};
use http::HeaderMap;
use hyper::client::conn::http2;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustls_pki_types::ServerName;
use tokio::time::Instant;
use tokio_rustls::TlsConnector;
use tonic::{Code, Response};

use super::{
    heartbeat,
    heartbeat::IdleTimeoutBody,
    importer::Importer,
    stream::{PING_INTERVAL, PING_TIMEOUT, PeeringStream, describe_status, outgoing_channel},
};
use crate::{
    cluster::peering::{
        context::PeeringContext,
        protocol::wire::{
            MAX_RECEIVE_BYTES, encode, pb,
            pb::{
                peer_stream_service_client::PeerStreamServiceClient,
                replication_message::Payload as Message,
            },
        },
        state::record::{DialerConfig, PeeringKey, PeeringRecord, PeeringStage},
    },
    model::{HostPort, Partition, address::DialPolicy},
    runtime::{
        backoff::Backoff,
        clock,
        error::{ErrorKind, Quoted, Result, ResultExt, ensure, error},
        grpc::GrpcChannel,
        lifecycle::{Lifecycle, StopOnDrop},
        secret::Secret,
    },
    tls::{mutual, pem, provider},
};

/// How long a connection attempt runs before the next address is tried in parallel. The kernel of a
/// frozen server still accepts TCP connections, so an attempt can hang rather than fail.
const CONNECT_STAGGER_INTERVAL: Duration = Duration::from_secs(1);
/// The longest delay between attempts while the peer's servers respond that they are not the
/// leader. The delay is short because another of those servers is the leader, or soon will be.
const MAX_ELECTION_DELAY: Duration = Duration::from_millis(400);
/// How long a stream must last before it counts as a success and resets the backoff.
const STABLE_STREAM_AGE: Duration = Duration::from_secs(10);

/// The pause between attempts at the secret exchange. It does not grow, because an operator is
/// waiting and each attempt moves on to the next address.
const EXCHANGE_RETRY_INTERVAL: Duration = Duration::from_millis(150);
/// How long the secret exchange keeps retrying unavailable servers, if every address has been
/// tried.
const EXCHANGE_RETRY_TIMEOUT: Duration = Duration::from_secs(3);
/// How long the secret exchange keeps retrying while some address has not been tried yet.
const EXCHANGE_FIRST_ROUND_TIMEOUT: Duration = Duration::from_secs(30);

/// The delay after a `ResourceExhausted` status, and the longest delay of [`NOT_LEADER_BACKOFF`]
/// and [`NETWORK_BACKOFF`].
const LONG_REDIAL_DELAY: Duration = Duration::from_millis(8192);
/// The delays after reaching a server that is not the leader. They are the same as Consul's.
const NOT_LEADER_BACKOFF: Backoff = Backoff::new(Duration::from_millis(8), LONG_REDIAL_DELAY);
/// The delays after the acceptor has rejected the stream. They are the same as Consul's.
const REJECTED_BACKOFF: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(64));
/// The delays after any other failure. They start shorter than Consul's, because the next address
/// may well work.
const NETWORK_BACKOFF: Backoff = Backoff::new(Duration::from_millis(250), LONG_REDIAL_DELAY);

/// One HTTP/2 connection to an acceptor. Dropping this value closes the connection.
struct AcceptorConnection {
    client: PeerStreamServiceClient<GrpcChannel<IdleTimeoutBody>>,
    /// Whether the connection's remote address is a loopback address.
    over_loopback: bool,
    _tasks: StopOnDrop,
}

/// The result of a successful secret exchange.
pub(crate) struct ExchangedSecret {
    pub(crate) stream_secret: Secret,
    /// Whether the acceptor is on this machine.
    pub(crate) over_loopback: bool,
}

/// An address to dial: either a local mesh gateway or one of the peer's addresses.
struct DialTarget<'a> {
    address: &'a HostPort,
    /// Which IP addresses `address` is allowed to resolve to.
    dial_policy: DialPolicy,
}

/// How an attempt to run a stream ended.
struct StreamOutcome {
    code: Code,
    /// Whether the acceptor sent any message on the stream.
    peer_responded: bool,
}

/// Exchanges the token's secret for a stream secret. Tries the local mesh gateways first if the
/// partition peers through gateways, and then the peer's addresses directly.
pub(crate) async fn exchange_secret(
    context: &PeeringContext,
    partition: &Partition,
    config: &DialerConfig,
) -> Result<ExchangedSecret> {
    let gateways = context.outbound_gateways(partition).await;
    if !gateways.is_empty() {
        match exchange_with_retries(context, config, &gateways, DialPolicy::Local).await {
            // The connection went to our own gateway, so its address does not show whether the peer
            // is on this machine. Judge that from the token's addresses instead.
            Ok(exchanged) => {
                return Ok(ExchangedSecret {
                    over_loopback: config.addresses.iter().all(HostPort::is_loopback),
                    ..exchanged
                });
            }
            Err(error) if error.kind() == ErrorKind::Denied => return Err(error),
            Err(error) => {
                tracing::warn!(%error, "no gateway reaches the peer; dialing it directly")
            }
        }
    }
    // These addresses come from a token that an operator supplied, so loopback is allowed.
    exchange_with_retries(context, config, &config.addresses, DialPolicy::LoopbackPeer).await
}

/// Attempts the secret exchange at each of `addresses` in rotation, until an attempt succeeds, the
/// token is refused or the time runs out.
async fn exchange_with_retries(
    context: &PeeringContext,
    config: &DialerConfig,
    addresses: &[HostPort],
    dial_policy: DialPolicy,
) -> Result<ExchangedSecret> {
    let started_at = Instant::now();
    for (attempt, address) in addresses.iter().cycle().enumerate() {
        let error = match exchange_once(context, config, address, dial_policy).await {
            Ok(exchanged) => return Ok(exchanged),
            Err(error) => error,
        };
        let has_tried_all = attempt + 1 >= addresses.len();
        let give_up = match error.kind() {
            ErrorKind::Denied => true,
            // Allow time to try every address, even if the first few were slow to fail.
            _ if !has_tried_all => started_at.elapsed() >= EXCHANGE_FIRST_ROUND_TIMEOUT,
            ErrorKind::Unavailable => started_at.elapsed() >= EXCHANGE_RETRY_TIMEOUT,
            _ => true,
        };
        if give_up {
            return Err(error);
        }
        tokio::time::sleep(EXCHANGE_RETRY_INTERVAL).await;
    }
    Err(error!(Invalid, "the token has no address"))
}

async fn exchange_once(
    context: &PeeringContext,
    config: &DialerConfig,
    address: &HostPort,
    dial_policy: DialPolicy,
) -> Result<ExchangedSecret> {
    let mut connection = connect(context, config, address, dial_policy).await?;
    let request = pb::ExchangeSecretRequest {
        peer_id: config.peer_id.clone(),
        establishment_secret: config.secret.expose().into(),
    };
    let rpc = connection
        .client
        .exchange_secret(request)
        .map_err(|status| match status.code() {
            Code::PermissionDenied => {
                error!(
                    Denied,
                    "{address} refused the token: {}; ask for a new one",
                    Quoted(status.message())
                )
            }
            _ => error!(
                Unavailable,
                "{address} responded with {}",
                describe_status(&status)
            ),
        });
    let response = clock::with_timeout(
        context.local.limits.handshake_timeout,
        "the secret exchange",
        rpc,
    )
    .await?;
    let secret = Secret::new(response.into_inner().stream_secret);
    ensure!(
        (1..=1024).contains(&secret.expose().len()),
        Invalid.at("StreamSecret"),
        "{address} sent no usable secret"
    );
    Ok(ExchangedSecret {
        stream_secret: secret,
        over_loopback: connection.over_loopback,
    })
}

/// Keeps a stream open, redialing after each failure, whenever the peering `id` is live and this
/// side is its dialer.
pub(crate) async fn keep_dialing(context: &Arc<PeeringContext>, key: &PeeringKey, id: &str) {
    let mut records = context.table.watch_record(key);
    let is_dialable = |record: &Arc<PeeringRecord>| {
        record.id == id && record.stage == PeeringStage::Live && record.dialer_config().is_some()
    };
    let mut next_target = 0_usize;
    // Consecutive failures are counted here rather than in a `Backoff`, for two reasons. Each
    // failure's status code selects a different backoff, and the delay grows only once per round,
    // which is one attempt at every address.
    let mut failures = 0_u32;
    // The number of attempts since a server last responded with `FailedPrecondition`, which means
    // that it is a follower and not the leader.
    let mut attempts_since_follower = usize::MAX;
    loop {
        let current_record = records
            .wait_for(|record| record.as_ref().is_some_and(is_dialable))
            .await;
        let Some((record, config)) = current_record
            .as_deref()
            .and_then(|record| Some((record, record.dialer_config()?)))
        else {
            continue;
        };
        let gateways = context.outbound_gateways(&key.partition).await;
        let direct_targets = config.addresses.iter().map(|address| DialTarget {
            address,
            dial_policy: DialPolicy::for_peer(record.over_loopback),
        });
        let targets: Vec<_> = gateways
            .iter()
            .map(|address| DialTarget {
                address,
                dial_policy: DialPolicy::Local,
            })
            .chain(direct_targets)
            .collect();
        if targets.is_empty() {
            return;
        }
        // This future resolves when the peering is established again with a new token. The loop
        // then dials again at once, with the new settings.
        let mut wait_for_new_token = async || {
            let secret = |record: &Option<Arc<PeeringRecord>>| {
                Some(record.as_ref()?.dialer_config()?.secret.clone())
            };
            records
                .wait_for(|latest| secret(latest).as_ref() != Some(&config.secret))
                .await;
        };
        let mut redial_requests = context.redial_requests.subscribe();
        // The large futures are boxed, because the acceptor of a peering runs this function too.
        let connecting = Box::pin(connect_staggered(
            context,
            config,
            &targets,
            &mut next_target,
        ));
        let connection = tokio::select! {
            connection = connecting => connection,
            () = wait_for_new_token() => continue,
        };
        let started_at = Instant::now();
        let StreamOutcome {
            code,
            peer_responded,
        } = match connection {
            Ok(connection) => {
                let importer = Importer::new(context, key, record);
                Box::pin(run_stream(connection, importer, config)).await
            }
            Err(error) => {
                tracing::warn!(peer = %key.name, %error, "cannot open the peering stream");
                context.table.update_activity(key, id, |activity| {
                    activity.failed = true;
                    activity.last_error = Some(error.to_string());
                });
                StreamOutcome {
                    code: Code::Unavailable,
                    peer_responded: false,
                }
            }
        };
        // The gateways come first in `targets`. After a working stream, start again from a random
        // gateway rather than moving on to the direct addresses.
        if peer_responded && !gateways.is_empty() {
            next_target = fastrand::usize(..gateways.len());
        }
        // The end of a stable stream is the first failure of a new series. A stream that breaks
        // soon after it opens continues the current series.
        failures = if peer_responded && started_at.elapsed() >= STABLE_STREAM_AGE {
            1
        } else {
            failures + 1
        };
        attempts_since_follower = if code == Code::FailedPrecondition {
            0
        } else {
            attempts_since_follower.saturating_add(1)
        };
        let mut delay = redial_delay(code, failures.div_ceil(targets.len() as u32));
        // If a follower has responded within the last round of addresses, the peer is up and only
        // its leader remains to be found, so keep the delay short.
        let is_seeking_leader = attempts_since_follower < targets.len() && targets.len() > 1;
        if is_seeking_leader {
            delay = delay.min(MAX_ELECTION_DELAY);
        }
        tokio::select! {
            () = tokio::time::sleep(delay) => {}
            () = wait_for_new_token() => failures = 0,
            _ = redial_requests.changed() => failures = 0,
        }
    }
}

/// Connects to the target at index `next_target`. Whenever the pending attempts hang for
/// [`CONNECT_STAGGER_INTERVAL`], also starts on the following target, and returns the first
/// connection that succeeds. Advances `next_target` past every target that was tried.
async fn connect_staggered(
    context: &PeeringContext,
    config: &DialerConfig,
    targets: &[DialTarget<'_>],
    next_target: &mut usize,
) -> Result<AcceptorConnection> {
    let mut attempts = FuturesUnordered::new();
    for target in targets
        .iter()
        .cycle()
        .skip(*next_target % targets.len())
        .take(targets.len())
    {
        *next_target = next_target.wrapping_add(1);
        attempts.push(connect(context, config, target.address, target.dial_policy));
        if let Ok(Some(outcome)) =
            tokio::time::timeout(CONNECT_STAGGER_INTERVAL, attempts.next()).await
            && (outcome.is_ok() || attempts.is_empty())
        {
            return outcome;
        }
    }
    let mut last_error = error!(Unavailable, "the peer has no address");
    while let Some(outcome) = attempts.next().await {
        match outcome {
            Ok(connection) => return Ok(connection),
            Err(error) => last_error = error,
        }
    }
    Err(last_error)
}

/// Opens the peering stream on `connection`, and runs it until it ends. By now `config.secret` is
/// the stream secret, which replaced the token's secret after the exchange.
async fn run_stream(
    mut connection: AcceptorConnection,
    importer: Importer,
    config: &DialerConfig,
) -> StreamOutcome {
    let Importer { context, key, .. } = &importer;
    let Some(stream_lock) = context.table.read(key, |row| row.stream_lock.clone()) else {
        return StreamOutcome {
            code: Code::Aborted,
            peer_responded: false,
        };
    };
    let remote = pb::RemoteInfo {
        partition: encode::partition_name(&key.partition),
        datacenter: context.local.datacenter.to_string(),
    };
    let open = pb::Open {
        peer_id: config.peer_id.clone(),
        stream_secret: config.secret.expose().into(),
        remote: Some(remote),
    };
    let (outgoing, messages) = outgoing_channel();
    _ = outgoing.try_send(Box::new(Message::Open(open).into()));
    let rpc = connection.client.stream_resources(messages);
    // Wait for the response headers as part of reading, so that our subscriptions can be sent
    // before the headers arrive.
    let incoming = rpc.map_ok(Response::into_inner).try_flatten_stream();
    let mut peering_stream = PeeringStream::new(
        importer,
        Some(config.peer_id.clone()),
        stream_lock.lock_owned().await,
    );
    let result = peering_stream.run(incoming, outgoing).await;
    StreamOutcome {
        code: result.err().map_or(Code::Ok, |status| status.code()),
        peer_responded: peering_stream.peer_responded,
    }
}

/// Returns the delay before the next attempt, after a stream has ended with `code`. `failed_rounds`
/// is the number of consecutive failures divided by the number of addresses, rounded up.
fn redial_delay(code: Code, failed_rounds: u32) -> Duration {
    match code {
        // The server is not the leader. Keep the shortest delay for the first five rounds, to find
        // the leader quickly.
        Code::FailedPrecondition => NOT_LEADER_BACKOFF.delay_after(failed_rounds.saturating_sub(4)),
        Code::ResourceExhausted => LONG_REDIAL_DELAY,
        Code::PermissionDenied | Code::InvalidArgument | Code::Aborted => {
            REJECTED_BACKOFF.delay_after(failed_rounds)
        }
        _ => NETWORK_BACKOFF.delay_after(failed_rounds),
    }
}

/// Opens a TLS and HTTP/2 connection to `address`, and verifies the acceptor against the server
/// name and roots in `config`.
async fn connect(
    context: &PeeringContext,
    config: &DialerConfig,
    address: &HostPort,
    dial_policy: DialPolicy,
) -> Result<AcceptorConnection> {
    let limits = &context.local.limits;
    let roots = config
        .roots
        .iter()
        .map(|pem| pem::certificates_from_pem(pem))
        .collect::<Result<Vec<_>>>()?
        .concat();
    let connector = TlsConnector::from(Arc::new(mutual::peering_client(roots)?));
    let name = ServerName::try_from(config.server_name.clone())
        .map_err(|_| error!(Invalid, "is not a DNS name").at("ServerName"))?;
    let origin = format!("https://{}", config.server_name)
        .parse()
        .map_err(|_| error!(Invalid, "is not a host").at("ServerName"))?;
    let (socket, over_loopback) = context
        .local
        .dialer
        .dial_and_locate(address, dial_policy, limits.connect_timeout)
        .await?;
    let (tasks, stop_on_drop) = Lifecycle::new(Some(&context.lifecycle));
    let handshake = clock::with_timeout(limits.handshake_timeout, "the TLS handshake", async {
        // Use HTTP/2 whatever ALPN negotiates, because a Consul acceptor may select no protocol.
        let io = connector
            .connect(name, socket)
            .await
            .map_err(|error| provider::handshake_error(&error))?;
        let mut builder = http2::Builder::new(tasks.clone());
        builder
            .timer(TokioTimer::new())
            .keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_TIMEOUT);
        builder
            .handshake(TokioIo::new(io))
            .await
            .map_err(|cause| error!(Unavailable, "{cause}"))
    });
    let (sender, connection) = handshake.await.context(address)?;
    tasks.spawn(async move { _ = connection.await });
    let mut headers = HeaderMap::new();
    if context.election.is_store_shared() {
        heartbeat::advertise_fast_heartbeats(&mut headers);
    }
    let channel = GrpcChannel::new(sender, headers, IdleTimeoutBody::new);
    let client = PeerStreamServiceClient::with_origin(channel, origin)
        .max_decoding_message_size(MAX_RECEIVE_BYTES);
    Ok(AcceptorConnection {
        client,
        over_loopback,
        _tasks: stop_on_drop,
    })
}
