//! For the targets in `fuzz/`: the parsers that the public API reaches only through a socket. Each function panics
//! if one of their promises is broken.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use futures_util::FutureExt;
use tokio::io::{AsyncRead, AsyncReadExt, ReadBuf};

pub use crate::{
    cluster::peering::protocol::fuzzing::stream,
    server::{
        fuzzing::{dns, snapshot_state},
        node::auth::fuzzing::acl_rules,
    },
};
use crate::{
    dataplane::{http::framing::FramingGuard, proxy::gateway::client_hello::read_server_name},
    model::{Health, Instance, filter::listings::Listing},
    tls::certificate::ParsedCertificate,
};

/// A leaf that names a holder cannot sign, and names it in full.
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

/// The name does not depend on how the bytes arrive, and all that were read are kept for the real server.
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
    // What follows a hello can spoil it only if both arrive together.
    assert!(names[0].is_none() || names[0] == names[1], "{names:?}");
}

/// The scanner spoils at most one byte, and the same one however the bytes arrive.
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

/// A filter and its negation never agree.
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
            assert_ne!(filter.accepts(&instance), negation.accepts(&instance));
        }
    }
}

/// Gives at most `chunk_size` bytes a read.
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
