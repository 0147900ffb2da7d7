//! Relays the bytes of a connection whose TLS the gateway does not terminate.

use std::time::Duration;

use futures_util::future::OptionFuture;

use super::{
    loop_detector::RelayedHello,
    metered_stream::{MeteredStream, StreamActivity},
    routes::AuthorizedRoute,
};
use crate::{
    dataplane::{
        proxy::relay::relay, routing::backend::LoadGuard, telemetry::recorder::ConnectionRecorder,
    },
    parts::connector::Socket,
    runtime::{
        capacity::ConnectionPermit,
        lifecycle::{Lifecycle, Phase},
        limits::Limits,
        log,
        round_robin::IoPacer,
        watch::Permit,
    },
};

/// How long a connection to this cluster's peering port stays open after its route is removed. The
/// peer can learn the new route only over that connection.
const PEERING_STREAM_GRACE_PERIOD: Duration = Duration::from_secs(30);

/// A connection whose ClientHello has been forwarded to the next hop.
pub(super) struct PassthroughConnection {
    pub(super) caller: Box<dyn Socket>,
    pub(super) upstream: Box<dyn Socket>,
    pub(super) authorized_route: AuthorizedRoute,
    pub(super) recorder: Option<ConnectionRecorder>,
    pub(super) pacer: IoPacer,
    // Until they are dropped, these guards count the connection against the connection limit, keep
    // its ClientHello in the loop detector, and count it towards its endpoint's load.
    pub(super) _slot: ConnectionPermit,
    pub(super) _loop_guard: RelayedHello,
    pub(super) _load: Option<LoadGuard>,
}

impl PassthroughConnection {
    /// Relays bytes until the connection ends or its route is revoked. Once `draining` resolves,
    /// also stops when `upstream` has closed its side and `caller` has gone silent.
    pub(super) async fn run(self, limits: &Limits, lifecycle: &Lifecycle, draining: impl Future) {
        let activity = StreamActivity::default();
        let drained = async {
            draining.await;
            activity.wait_until_finished().await;
        };
        let AuthorizedRoute {
            route,
            permit,
            export_permit,
        } = &self.authorized_route;
        let revoked = async {
            let export_revoked = OptionFuture::from(export_permit.as_ref().map(Permit::revoked));
            let reason = tokio::select! {
                reason = permit.revoked() => reason,
                Some(reason) = export_revoked => reason,
            };
            if route.is_own_peering_port() {
                _ = tokio::time::timeout(
                    PEERING_STREAM_GRACE_PERIOD,
                    lifecycle.reached(Phase::Stopped),
                )
                .await;
            }
            reason
        };
        let client = MeteredStream {
            socket: self.caller,
            activity: &activity,
            recorder: self.recorder,
            pacer: self.pacer,
        };
        tokio::select! {
            biased;
            reason = revoked => log::limited!(info, %reason, "the gateway is closing a connection"),
            _ = relay(client, self.upstream, limits) => {}
            () = drained => {}
        }
    }
}
