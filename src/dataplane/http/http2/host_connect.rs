//! Carries the bytes of a `CONNECT` tunnel on an HTTP/2 stream.
//!
//! A host program takes over a tunnel with `hyper::upgrade::on`, whichever HTTP version carries it.
//! Only hyper can create the value that this function needs. So hyper is given an in-memory
//! connection to upgrade, and the other end of that connection is joined to the stream.

use std::{convert::Infallible, sync::Arc};

use bytes::{Bytes, BytesMut};
use h2::SendStream;
use http::{Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use hyper::{body::Incoming, server::conn::http1, service::service_fn, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};

use super::send_body::{Chunk, SendBody};
use crate::{
    dataplane::http::body::Body,
    runtime::{budget::Account, prefixed_io::PrefixedIo},
};

const BUFFER_BYTES: usize = 16 << 10;

/// The mesh's end of the connection that the host program takes over.
pub(super) struct HostConnect(DuplexStream);

impl HostConnect {
    /// Returns a tunnel, and the extension through which the host program gets its other end.
    pub(super) async fn open() -> Option<(Self, OnUpgrade)> {
        let (mut near_end, far_end) = tokio::io::duplex(BUFFER_BYTES);
        let far_end = PrefixedIo {
            prefix: Bytes::from_static(b"CONNECT tunnel:1 HTTP/1.1\r\n\r\n"),
            io: far_end,
            _guard: (),
        };
        let upgrade = Arc::new(Mutex::new(None));
        let service_upgrade = upgrade.clone();
        let accept = service_fn(move |request: Request<Incoming>| {
            *service_upgrade.lock() = Some(hyper::upgrade::on(request));
            std::future::ready(Ok::<_, Infallible>(Response::new(Body::empty())))
        });
        let connection = http1::Builder::new().serve_connection(TokioIo::new(far_end), accept);
        connection.with_upgrades().await.ok()?;
        // Discard hyper's response. It has been written in full, so one read gets all of it.
        _ = near_end.read(&mut [0; 256]).await.ok()?;
        Some((Self(near_end), upgrade.lock().take()?))
    }

    /// Copies bytes between the tunnel and a stream, until both directions end or the stream fails.
    pub(super) async fn relay(
        self,
        mut received: Body,
        sent: SendStream<Chunk>,
        account: Arc<Account>,
    ) {
        let (reader, mut writer) = tokio::io::split(self.0);
        let chunks = futures_util::stream::try_unfold(reader, |mut reader| async move {
            let mut buffer = BytesMut::with_capacity(BUFFER_BYTES);
            let length = reader.read_buf(&mut buffer).await?;
            Ok::<_, std::io::Error>((length > 0).then(|| (Frame::data(buffer.freeze()), reader)))
        });
        let sending = SendBody::new(sent, Body::wrap(StreamBody::new(chunks)), account);
        let receiving = async {
            while let Some(frame) = received.frame().await {
                let data = frame?.into_data().unwrap_or_default();
                // The host program may have dropped its end, and still have data on its way out.
                if writer.write_all(&data).await.is_err() {
                    break;
                }
            }
            writer.shutdown().await
        };
        _ = tokio::try_join!(receiving, async {
            sending.await;
            Ok(())
        });
    }
}
