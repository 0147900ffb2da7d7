//! Entry points for the fuzz targets in `fuzz/`.
//!
//! These functions expose the parsers that the public API reaches only through a socket. Each
//! function panics if the parser breaks one of its invariants.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use futures_util::FutureExt;
use tokio::io::{AsyncRead, AsyncReadExt, ReadBuf};

pub use crate::server::{
    fuzzing::{dns, login, snapshot_state},
    node::auth::fuzzing::acl_rules,
};
#[cfg(feature = "spiffe")]
pub use crate::workload_api::svids::fuzz as workload_api;
use crate::{
    dataplane::{
        http::http1::framing::FramingGuard, proxy::gateway::client_hello::read_server_name,
    },
    model::{Health, Instance, filter::listings::Listing},
    tls::certificate::ParsedCertificate,
};

/// Checks that a certificate that is accepted as a leaf is not a CA, and that its SPIFFE ID
/// survives being formatted and parsed again.
pub fn leaf(der: &[u8]) {
    let Ok(parsed) = ParsedCertificate::new(der) else {
        return;
    };
    _ = (parsed.not_before(), parsed.not_after());
    if let Ok(id) = parsed.leaf_id() {
        assert!(!parsed.0.is_ca());
        assert_eq!(id.to_string().parse().ok(), Some(id));
    }
}

/// Checks that the server name in a ClientHello does not depend on how the bytes are split into
/// reads, and that every byte that was read is kept, for the gateway to forward.
pub fn client_hello(bytes: &[u8], chunk_size: usize) {
    let names = [usize::MAX, chunk_size].map(|chunk_size| {
        let mut io = ChunkedReader {
            remaining: bytes,
            chunk_size,
        };
        let (name, consumed) = read_server_name(&mut io).now_or_never()?.ok()?;
        assert_eq!([&consumed, io.remaining].concat(), bytes);
        Some(name)
    });
    // Invalid bytes after the ClientHello cause an error only if they arrive in the same read. So
    // the chunked run may succeed where the single read fails, but not the other way round.
    assert!(names[0].is_none() || names[0] == names[1], "{names:?}");
}

/// `FramingGuard` corrupts an HTTP/1.1 request whose length is ambiguous, so that hyper rejects it.
/// Checks that the guard alters at most one byte of its input, and that it alters the same byte
/// however the input is split into reads.
pub fn request_framing(bytes: &[u8], chunk_size: usize) {
    let [whole, chunked] = [usize::MAX, chunk_size].map(|chunk_size| {
        let reader = ChunkedReader {
            remaining: bytes,
            chunk_size,
        };
        let mut io = FramingGuard::new(reader, Default::default());
        let mut output = Vec::new();
        _ = io.read_to_end(&mut output).now_or_never();
        output
    });
    assert_eq!((&whole, whole.len()), (&chunked, bytes.len()));
    assert!(
        whole
            .iter()
            .zip(bytes)
            .filter(|(after, before)| after != before)
            .count()
            <= 1
    );
}

/// Checks that a filter expression and its negation never give the same result.
pub fn filter(text: &str) {
    let Ok(instance) = Instance::new("web", "10.0.0.1:80") else {
        return;
    };
    let mut instance = instance.with_tag("v1").with_health(Health::Warning);
    instance.service.meta.insert("version".into(), "v2".into());
    for listing in [
        Listing::Nodes,
        Listing::Services,
        Listing::Checks,
        Listing::Health,
        Listing::Catalog,
    ] {
        if let Ok(filter) = listing.filter(text)
            && let Ok(negation) = listing.filter(&format!("not ({text})"))
        {
            assert_ne!(filter.matches(&instance), negation.matches(&instance));
        }
    }
}

/// A reader that returns at most `chunk_size` bytes from each read.
struct ChunkedReader<'a> {
    remaining: &'a [u8],
    chunk_size: usize,
}

impl AsyncRead for ChunkedReader<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<std::io::Result<()>> {
        let (chunk, remaining) = self.remaining.split_at(
            self.chunk_size
                .max(1)
                .min(self.remaining.len())
                .min(buf.remaining()),
        );
        buf.put_slice(chunk);
        self.remaining = remaining;
        Poll::Ready(Ok(()))
    }
}

/// Runs one peering stream against the steps in `script`.
pub fn stream(script: &[u8]) {
    crate::cluster::peering::protocol::fuzzing::stream(script);
}
