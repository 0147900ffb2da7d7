//! What an mTLS stream runs on: a TLS connection of its own, or a stream of a shared one.

use futures_util::FutureExt;
use rustls::AlertDescription;
use std::io;
use tokio::io::AsyncWriteExt;
use tokio_rustls::TlsStream;

use crate::dataplane::http::{
    guards::WorkGuard, http2::byte_stream::ByteStream, transport::Transport,
};

/// A TLS record with the fatal alert `internal_error`. It is sent unencrypted, because rustls has
/// no way to send an alert on demand. Any TLS stack fails on the record, either as an alert or as
/// undecryptable data.
const ABORT_RECORD: [u8; 7] = [21, 3, 3, 0, 2, 2, 80];

pub(super) type MeshTlsStream = TlsStream<Box<dyn Transport>>;

/// A byte stream that can end in three ways. Simply dropping it *truncates* it, as a denial does.
pub(super) trait Channel: Transport {
    /// Lets the other side read a clean end of stream. `work` is held for as long as that takes.
    fn close(self: Box<Self>, work: Option<WorkGuard>);

    /// Lets the other side read an error. `has_written` says whether any data has been sent.
    fn abort(&mut self, has_written: bool);
}

impl Channel for MeshTlsStream {
    /// Sends `close_notify` if that is possible without waiting.
    fn close(mut self: Box<Self>, _: Option<WorkGuard>) {
        try_without_waiting(self.shutdown());
    }

    fn abort(&mut self, has_written: bool) {
        // If a connection is cut before its first byte, the client interprets that as a denial. So send
        // an alert to show that this is an abort. The alert is not sent after other bytes, because it
        // could make the other side discard those bytes.
        if !has_written {
            let (socket, _) = self.get_mut();
            try_without_waiting(socket.write_all(&ABORT_RECORD));
        }
    }
}

impl Channel for ByteStream {
    fn close(self: Box<Self>, work: Option<WorkGuard>) {
        ByteStream::close(self, work);
    }

    fn abort(&mut self, _: bool) {
        ByteStream::abort(self);
    }
}

/// Returns whether a read has failed because the channel was truncated.
pub(super) fn is_truncation(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset
    )
}

/// Returns whether a read has failed because the other side has [aborted](Channel::abort).
pub(super) fn is_abort(error: &io::Error) -> bool {
    let has_abort_record = matches!(
        error.get_ref().and_then(|inner| inner.downcast_ref()),
        Some(
            rustls::Error::DecryptError
                | rustls::Error::AlertReceived(AlertDescription::InternalError)
        )
    );
    has_abort_record || error.kind() == io::ErrorKind::ConnectionAborted
}

/// Polls `operation` once, and discards it whether or not it has finished.
fn try_without_waiting(operation: impl Future) {
    // Without `unconstrained`, the operation would return `Pending` if the task had used up its
    // tokio budget.
    _ = tokio::task::unconstrained(operation).now_or_never();
}
