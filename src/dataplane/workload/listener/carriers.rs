//! Serves the carriers that a listener accepts. Each call on a carrier comes out of the listener as a
//! connection of its own, with its own check of the certificate, decision and permit.

use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use crate::{
    dataplane::{
        http::{
            alpn::Alpn,
            http2::carrier::{self, CarrierKind, IncomingCall},
        },
        workload::{
            Workload, authorize::ConnectionPurpose, caller::Caller,
            inbound::AuthenticatedConnection,
        },
    },
    runtime::capacity::ConnectionPermit,
};

/// The calls that wait for a listener to accept them. Each holds a connection slot, which bounds the queue.
pub(super) struct CallQueue {
    sender: UnboundedSender<WaitingCall>,
    receiver: UnboundedReceiver<WaitingCall>,
}

/// A call whose caller has been identified. Dropping it refuses the call.
pub(super) struct WaitingCall {
    call: IncomingCall,
    caller: Caller,
    slot: ConnectionPermit,
}

impl CallQueue {
    pub(super) fn new() -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        Self { sender, receiver }
    }

    /// Returns the next call. Cancel safe.
    pub(super) async fn next(&mut self) -> Option<WaitingCall> {
        self.receiver.recv().await
    }

    /// Refuses the calls that are waiting, and all later ones.
    pub(super) fn close(&mut self) {
        self.receiver.close();
        while self.receiver.try_recv().is_ok() {}
    }

    /// Serves the carrier `connection` in a new task, which takes no more calls once `closing` resolves.
    ///
    /// The carrier of a caller that may not make calls is simply closed. That caller then dials a
    /// dedicated connection, whose denial is logged and counted.
    pub(super) fn serve(
        &self,
        workload: &Workload,
        connection: AuthenticatedConnection,
        closing: impl Future<Output = ()> + Send + 'static,
    ) {
        let Ok(permit) = workload.connection_permit(&connection.caller, ConnectionPurpose::Tcp)
        else {
            return;
        };
        let stream = workload.open_stream(connection, permit, None);
        let (owner, sender) = (workload.clone(), self.sender.clone());
        workload.lifecycle().spawn(async move {
            let caller = stream.caller.clone();
            let enqueue = |call| {
                if let Some(call) = WaitingCall::new(&owner, &caller, call) {
                    _ = sender.send(call);
                }
            };
            let account = owner.account_of(caller.key());
            let serving = carrier::serve(
                Box::new(stream),
                CarrierKind::Shared,
                account,
                owner.limits(),
                closing,
                enqueue,
            );
            if let Err(error) = serving.await {
                tracing::debug!(%caller, %error, "a carrier has failed");
            }
        });
    }
}

impl WaitingCall {
    /// Does for `call` what a handshake does for a connection. Returns `None` if the certificate that
    /// `opener` has presented is no longer valid, or the caller has no slot left.
    fn new(workload: &Workload, opener: &Caller, call: IncomingCall) -> Option<Self> {
        let inbound = &workload.0.inbound;
        let chain = opener.verified_certificate()?;
        let verified = inbound.trust.peek().verify_for_new_call(chain).ok()?;
        let partition = &workload.service().partition;
        let caller = Caller::new(verified, partition, opener.socket_ends()).ok()?;
        let slot = inbound
            .capacity
            .try_acquire_for(caller.key().scope(), caller.key())
            .ok()?;
        Some(Self { call, caller, slot })
    }

    /// Answers the call. Returns `None` if its caller has given up meanwhile.
    pub(super) fn accept(self, workload: &Workload) -> Option<AuthenticatedConnection> {
        Some(AuthenticatedConnection {
            channel: Box::new(self.call.accept()?),
            recorder: workload.inbound_connection_recorder(&self.caller),
            caller: self.caller,
            is_http: false,
            alpn: Alpn::Standard,
            extra_permit: None,
            slot: self.slot,
        })
    }
}
