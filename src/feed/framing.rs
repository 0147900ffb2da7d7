//! Reads and writes the feed's messages. Each is JSON, preceded by its length in four bytes.

use futures_util::StreamExt;
use serde::{Serialize, de::DeserializeOwned};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_util::codec::{FramedRead, LengthDelimitedCodec};

use crate::runtime::error::{Result, error};

/// A request or an update is continued in a further message once it has reached this size, so that
/// neither end holds much for a slow connection, and a long update still shows that the link is alive.
pub(crate) const SPLIT_AT_BYTES: usize = 32 << 10;
pub(crate) const MAX_REQUEST_BYTES: usize = 256 << 10;
/// The limit on one message of an update. It leaves room for the largest config entry.
pub(crate) const MAX_UPDATE_BYTES: usize = 64 << 20;

/// The receiving half of a connection.
pub(crate) struct MessageReader<R>(FramedRead<R, LengthDelimitedCodec>);

impl<R: AsyncRead + Unpin> MessageReader<R> {
    pub(crate) fn new(io: R, max_bytes: usize) -> Self {
        let codec = LengthDelimitedCodec::builder()
            .max_frame_length(max_bytes)
            .new_codec();
        // Most connections are idle, so the buffer starts small.
        Self(FramedRead::with_capacity(io, codec, 1024))
    }

    /// Waits for the next message. This method is cancel safe.
    pub(crate) async fn next<T: DeserializeOwned>(&mut self) -> Result<T> {
        let frame = self.0.next().await;
        let frame = frame.ok_or_else(|| error!(Unavailable, "the connection was closed"))?;
        let frame = frame.map_err(|cause| error!(Unavailable, "{cause}"))?;
        // serde's message is left out, because it could quote a token.
        serde_json::from_slice(&frame)
            .map_err(|cause| error!(Invalid, "a message is malformed at byte {}", cause.column()))
    }

    /// Returns how much of an incomplete message has arrived.
    pub(crate) fn buffered_bytes(&self) -> usize {
        self.0.read_buffer().len()
    }
}

pub(crate) async fn write(
    io: &mut (impl AsyncWrite + Unpin),
    message: &impl Serialize,
) -> Result<()> {
    let mut frame = vec![0; 4];
    serde_json::to_writer(&mut frame, message)
        .map_err(|cause| error!(Internal, "cannot encode a message: {cause}"))?;
    let length = u32::try_from(frame.len() - 4).unwrap_or(u32::MAX);
    frame[..4].copy_from_slice(&length.to_be_bytes());
    let writing = async {
        io.write_all(&frame).await?;
        io.flush().await
    };
    writing
        .await
        .map_err(|cause| error!(Unavailable, "{cause}"))
}
