//! Reads the server name (SNI) from a TLS ClientHello without taking part in the handshake.

use rustls::server::Acceptor;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::runtime::error::{Result, ensure, error};

/// The size limit of a ClientHello. It is several times the size of one with post-quantum key
/// shares.
const MAX_HELLO_BYTES: usize = 16 << 10;

/// Returns the server name, and all the bytes that were read to find it. Those bytes must be
/// replayed to whichever server completes the handshake.
pub(crate) async fn read_server_name(
    io: &mut (impl AsyncRead + Unpin),
) -> Result<(String, Vec<u8>)> {
    let mut acceptor = Acceptor::default();
    let mut received = Vec::with_capacity(2048);
    loop {
        let start = received.len();
        let remaining_bytes = MAX_HELLO_BYTES - received.len();
        ensure!(
            remaining_bytes > 0,
            TooLarge,
            "the TLS hello is over {MAX_HELLO_BYTES} bytes"
        );
        let bytes_read = io
            .take(remaining_bytes as u64)
            .read_buf(&mut received)
            .await
            .map_err(|cause| error!(Unavailable, "{cause}"))?;
        ensure!(bytes_read > 0, Unavailable, "closed before a TLS hello");
        let mut unparsed = &received[start..];
        while !unparsed.is_empty() {
            let consumed = acceptor
                .read_tls(&mut unparsed)
                .map_err(|cause| error!(Invalid, "not a TLS hello: {cause}"))?;
            ensure!(consumed > 0, Invalid, "not a TLS hello");
            if let Some(accepted) = acceptor
                .accept()
                .map_err(|(cause, _)| error!(Invalid, "not a TLS hello: {cause}"))?
            {
                let name = accepted.client_hello().server_name().map(str::to_owned);
                return Ok((
                    name.ok_or_else(|| error!(Invalid, "the TLS hello has no server name"))?,
                    received,
                ));
            }
        }
    }
}
