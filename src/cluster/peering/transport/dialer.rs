//! The side that used the token: the secret exchange, and dialing for as long as the peering lasts.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, TryFutureExt, stream, stream::FuturesUnordered};
use http::HeaderMap;
use hyper::client::conn::http2;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustls_pki_types::ServerName;
use tokio::{sync::mpsc, time::Instant};
use tokio_rustls::TlsConnector;
use tonic::{Code, Response};

use super::{
    heartbeat,
    heartbeat::Heartbeat,
    importer::Importer,
    stream::{PING_AFTER, PING_TIMEOUT, PeeringStream, describe},
};
use crate::{
    cluster::{
        grpc::GrpcChannel,
        peering::{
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
    },
    model::{HostPort, Partition, address::Reach},
    runtime::{
        backoff::Backoff,
        clock,
        error::{ErrorKind, Quoted, Result, ResultExt, ensure, error},
        lifecycle::{Lifecycle, StopOnDrop},
        secret::Secret,
    },
    tls::{mutual, pem, provider},
};

/// How long one address has to itself. A frozen server's system still accepts connections.
const HEAD_START: Duration = Duration::from_secs(1);
/// The longest wait while one of the peer's servers says that another leads, or will.
const ELECTION_PAUSE: Duration = Duration::from_millis(400);

/// One HTTP/2 connection to an acceptor. Dropping it closes it.
struct AcceptorConnection {
    client: PeerStreamServiceClient<GrpcChannel<Heartbeat>>,
    over_loopback: bool,
    _tasks: StopOnDrop,
}

/// Trades the token's secret for a stream secret, and says whether that went over loopback.
pub(crate) async fn exchange(
    engine: &PeeringContext,
    partition: &Partition,
    contact: &DialerConfig,
) -> Result<(Secret, bool)> {
    let gateways = engine.first_hops(partition).await;
    if !gateways.is_empty() {
        match exchange_among(engine, contact, &gateways, Reach::Local).await {
            // Our own gateway being on loopback says nothing of where the peer is.
            Ok((secret, _)) => {
                return Ok((secret, contact.addresses.iter().all(HostPort::is_loopback)));
            }
            Err(error) if error.kind() == ErrorKind::Denied => return Err(error),
            Err(error) => {
                tracing::warn!(%error, "no gateway reaches the peer; dialing it directly")
            }
        }
    }
    exchange_among(engine, contact, &contact.addresses, Reach::LoopbackPeer).await
}

async fn exchange_among(
    engine: &PeeringContext,
    contact: &DialerConfig,
    addresses: &[HostPort],
    reach: Reach,
) -> Result<(Secret, bool)> {
    const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(3);
    let started = Instant::now();
    for (tried, address) in addresses.iter().cycle().enumerate() {
        let error = match exchange_at(engine, contact, address, reach).await {
            Ok(exchanged) => return Ok(exchanged),
            Err(error) => error,
        };
        let give_up = match (error.kind(), tried + 1 >= addresses.len()) {
            (ErrorKind::Denied, _) => true,
            // Every address gets a turn, even if the first ones were slow to fail.
            (_, false) => started.elapsed() >= 10 * ATTEMPT_TIMEOUT,
            (ErrorKind::Unavailable, true) => started.elapsed() >= ATTEMPT_TIMEOUT,
            (_, true) => true,
        };
        if give_up {
            return Err(error);
        }
        tokio::time::sleep(Duration::from_millis(150)).await;
    }
    Err(error!(Invalid, "the token has no address"))
}

async fn exchange_at(
    engine: &PeeringContext,
    contact: &DialerConfig,
    address: &HostPort,
    reach: Reach,
) -> Result<(Secret, bool)> {
    let mut connection = connect(engine, contact, address, reach).await?;
    let request = pb::ExchangeSecretRequest {
        peer_id: contact.peer_id.clone(),
        establishment_secret: contact.secret.expose().into(),
    };
    let call = connection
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
            _ => error!(Unavailable, "{address} answered {}", describe(&status)),
        });
    let reply = clock::within(
        engine.local.limits.handshake_timeout,
        "the secret exchange",
        call,
    )
    .await?;
    let secret = Secret::new(reply.into_inner().stream_secret);
    ensure!(
        (1..=1024).contains(&secret.expose().len()),
        Invalid.at("StreamSecret"),
        "{address} sent no usable secret"
    );
    Ok((secret, connection.over_loopback))
}

/// Keeps a stream open whenever the peering `id` is live and ours to dial.
pub(crate) async fn keep_dialing(engine: &Arc<PeeringContext>, key: &PeeringKey, id: &str) {
    let mut records = engine.table.watch_record(key);
    let dialable = |record: &Arc<PeeringRecord>| {
        record.id == id && record.stage == PeeringStage::Live && record.contact().is_some()
    };
    let (mut turn, mut failures, mut since_follower) = (0_usize, 0_u32, usize::MAX);
    loop {
        let current = records
            .wait_for(|record| record.as_ref().is_some_and(dialable))
            .await;
        let Some((record, contact)) = current
            .as_deref()
            .and_then(|record| Some((record, record.contact()?)))
        else {
            continue;
        };
        let gateways = engine.first_hops(&key.partition).await;
        let direct = contact
            .addresses
            .iter()
            .map(|address| (address, Reach::of_peer(record.over_loopback)));
        let ways: Vec<_> = gateways
            .iter()
            .map(|gateway| (gateway, Reach::Local))
            .chain(direct)
            .collect();
        if ways.is_empty() {
            return;
        }
        // A new token is a reason to try at once.
        let mut reestablished = async || {
            let secret = |record: &Option<Arc<PeeringRecord>>| {
                Some(record.as_ref()?.contact()?.secret.clone())
            };
            records
                .wait_for(|now| secret(now).as_ref() != Some(&contact.secret))
                .await;
        };
        let connection = tokio::select! {
            connection = connect_in_turn(engine, contact, &ways, &mut turn) => connection,
            () = reestablished() => continue,
        };
        let started = Instant::now();
        let (code, answered) = match connection {
            Ok(connection) => {
                replicate(connection, Importer::new(engine, key, record), contact).await
            }
            Err(error) => {
                tracing::warn!(peer = %key.name, %error, "cannot open the peering stream");
                engine.table.note(key, id, |activity| {
                    (activity.failed, activity.last_error) = (true, Some(error.to_string()))
                });
                (Code::Unavailable, false)
            }
        };
        if answered && !gateways.is_empty() {
            turn = fastrand::usize(..gateways.len());
        }
        // A stream that breaks as soon as it opens is no success.
        failures = if answered && started.elapsed() >= Duration::from_secs(10) {
            1
        } else {
            failures + 1
        };
        since_follower = if code == Code::FailedPrecondition {
            0
        } else {
            since_follower.saturating_add(1)
        };
        let delay = redial_delay(code, failures.div_ceil(ways.len() as u32));
        let is_electing = since_follower < ways.len() && ways.len() > 1;
        tokio::select! {
            () = tokio::time::sleep(if is_electing { delay.min(ELECTION_PAUSE) } else { delay }) => {}
            () = reestablished() => failures = 0,
        }
    }
}

/// Connects to the way whose `turn` it is, or to a later one if that hangs.
async fn connect_in_turn(
    engine: &PeeringContext,
    contact: &DialerConfig,
    ways: &[(&HostPort, Reach)],
    turn: &mut usize,
) -> Result<AcceptorConnection> {
    let mut attempts = FuturesUnordered::new();
    for (address, reach) in ways
        .iter()
        .cycle()
        .skip(*turn % ways.len())
        .take(ways.len())
    {
        *turn = turn.wrapping_add(1);
        attempts.push(connect(engine, contact, address, *reach));
        if let Ok(Some(outcome)) = tokio::time::timeout(HEAD_START, attempts.next()).await
            && (outcome.is_ok() || attempts.is_empty())
        {
            return outcome;
        }
    }
    let mut failure = error!(Unavailable, "the peer has no address");
    while let Some(outcome) = attempts.next().await {
        match outcome {
            Ok(connection) => return Ok(connection),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

/// Returns how the stream ended, and whether the peer ever spoke on it.
async fn replicate(
    mut connection: AcceptorConnection,
    importer: Importer,
    contact: &DialerConfig,
) -> (Code, bool) {
    let Importer { engine, key, .. } = &importer;
    let Some(seat) = engine.table.read(key, |row| row.seat.clone()) else {
        return (Code::Aborted, false);
    };
    let remote = pb::RemoteInfo {
        partition: encode::partition_name(&key.partition),
        datacenter: engine.local.datacenter.to_string(),
    };
    let open = pb::Open {
        peer_id: contact.peer_id.clone(),
        stream_secret: contact.secret.expose().into(),
        remote: Some(remote),
    };
    let (outgoing, mut messages) = mpsc::channel(1);
    _ = outgoing.try_send(Message::Open(open).into());
    let call = connection
        .client
        .stream_resources(stream::poll_fn(move |cx| messages.poll_recv(cx)));
    // The reply's headers are awaited as part of reading, so that the subscriptions need not wait.
    let incoming = call.map_ok(Response::into_inner).try_flatten_stream();
    let mut link = PeeringStream::new(
        importer,
        Some(contact.peer_id.clone()),
        seat.lock_owned().await,
    );
    let ended = link.run(incoming, outgoing).await;
    (
        ended.err().map_or(Code::Ok, |status| status.code()),
        link.answered,
    )
}

/// Consul's waits where the acceptor has answered. Where the network has failed ours start shorter,
/// since the next address may well work. `failures` counts rounds of all addresses.
fn redial_delay(code: Code, failures: u32) -> Duration {
    const LONG: Duration = Duration::from_millis(8192);
    match code {
        // Not the leader: try the next server.
        Code::FailedPrecondition => {
            Backoff::new(Duration::from_millis(8), LONG).delay_after(failures.saturating_sub(4))
        }
        Code::ResourceExhausted => LONG,
        Code::PermissionDenied | Code::InvalidArgument | Code::Aborted => {
            Backoff::new(Duration::from_secs(2), Duration::from_secs(64)).delay_after(failures)
        }
        _ => Backoff::new(Duration::from_millis(250), LONG).delay_after(failures),
    }
}

async fn connect(
    engine: &PeeringContext,
    contact: &DialerConfig,
    address: &HostPort,
    reach: Reach,
) -> Result<AcceptorConnection> {
    let limits = &engine.local.limits;
    let roots = contact
        .roots
        .iter()
        .map(|pem| pem::from_pem(pem))
        .collect::<Result<Vec<_>>>()?
        .concat();
    let connector = TlsConnector::from(Arc::new(mutual::peering_client(roots)?));
    let name = ServerName::try_from(contact.server_name.clone())
        .map_err(|_| error!(Invalid, "is not a DNS name").at("ServerName"))?;
    let origin = format!("https://{}", contact.server_name)
        .parse()
        .map_err(|_| error!(Invalid, "is not a host").at("ServerName"))?;
    let socket = engine
        .local
        .dialer
        .dial(address, reach, limits.connect_timeout)
        .await?;
    let over_loopback = socket
        .peer_addr()
        .is_ok_and(|peer| peer.ip().to_canonical().is_loopback());
    let (tasks, owner) = Lifecycle::new(Some(&engine.lifecycle));
    let handshake = clock::within(limits.handshake_timeout, "the TLS handshake", async {
        // HTTP/2 whatever ALPN says: a Consul acceptor may select nothing.
        let io = connector
            .connect(name, socket)
            .await
            .map_err(|error| provider::handshake_error(&error))?;
        let mut builder = http2::Builder::new(tasks.clone());
        builder
            .timer(TokioTimer::new())
            .keep_alive_interval(PING_AFTER)
            .keep_alive_timeout(PING_TIMEOUT);
        builder
            .handshake(TokioIo::new(io))
            .await
            .map_err(|cause| error!(Unavailable, "{cause}"))
    });
    let (sender, connection) = handshake.await.context(address)?;
    tasks.spawn(async move { _ = connection.await });
    let mut headers = HeaderMap::new();
    if engine.servers.are_several() {
        heartbeat::promise(&mut headers);
    }
    let channel = GrpcChannel::new(sender, headers, Heartbeat::new);
    let client = PeerStreamServiceClient::with_origin(channel, origin)
        .max_decoding_message_size(MAX_RECEIVE_BYTES);
    Ok(AcceptorConnection {
        client,
        over_loopback,
        _tasks: owner,
    })
}
