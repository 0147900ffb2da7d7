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
pub fn client_hello(bytes: &[u8], piece: usize) {
    let names = [usize::MAX, piece].map(|piece| {
        let mut io = Pieces { rest: bytes, piece };
        let (name, seen) = read_server_name(&mut io).now_or_never()?.ok()?;
        assert_eq!([&seen, io.rest].concat(), bytes);
        Some(name)
    });
    // What follows a hello can spoil it only if both arrive together.
    assert!(names[0].is_none() || names[0] == names[1], "{names:?}");
}

/// The scanner spoils at most one byte, and the same one however the bytes arrive.
pub fn request_framing(bytes: &[u8], piece: usize) {
    let [whole, in_pieces] = [usize::MAX, piece].map(|piece| {
        let (mut io, mut passed) = (
            FramingGuard::new(Pieces { rest: bytes, piece }, Default::default()),
            Vec::new(),
        );
        _ = io.read_to_end(&mut passed).now_or_never();
        passed
    });
    assert_eq!((&whole, whole.len()), (&in_pieces, bytes.len()));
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

/// Gives at most `piece` bytes a read.
struct Pieces<'a> {
    rest: &'a [u8],
    piece: usize,
}

impl AsyncRead for Pieces<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<std::io::Result<()>> {
        let (head, rest) = self
            .rest
            .split_at(self.piece.max(1).min(self.rest.len()).min(buf.remaining()));
        buf.put_slice(head);
        self.rest = rest;
        Poll::Ready(Ok(()))
    }
}
