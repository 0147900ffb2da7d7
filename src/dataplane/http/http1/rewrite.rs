//! Writes other bytes in place of those that hyper offers to a connection.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll, ready},
};

use tokio::io::AsyncWrite;

use crate::dataplane::http::spelling::Spelling;

/// The size up to which the start of a body is copied along with its head, to save a system call.
const MAX_COPIED_BYTES: usize = 16 << 10;

/// The replacement for the start of hyper's next write.
///
/// hyper offers the same bytes again until they have been accepted. They are accepted all at once,
/// when the whole replacement has been written.
pub(super) struct Rewrite {
    replacement: Vec<u8>,
    written: usize,
    /// How many of hyper's bytes the replacement stands for.
    replaced: usize,
}

impl Rewrite {
    /// Starts from a copy of `offered`, with `spelling` applied to the head.
    ///
    /// With vectored writes, hyper keeps heads in a buffer of their own, which it offers first. It
    /// also takes no new message while an earlier body is unwritten. The spelling therefore never
    /// touches a body.
    pub(super) fn copy(offered: &[IoSlice<'_>], spelling: Option<&Spelling>) -> Self {
        let total: usize = offered.iter().map(|part| part.len()).sum();
        let mut replacement = Vec::with_capacity(total.min(MAX_COPIED_BYTES));
        for part in offered {
            let is_head = replacement.is_empty();
            if !is_head && replacement.len() + part.len() > MAX_COPIED_BYTES {
                break;
            }
            replacement.extend_from_slice(part);
            if let Some(spelling) = spelling.filter(|_| is_head) {
                spelling.apply(&mut replacement);
            }
        }
        Self::replace(replacement.len(), replacement)
    }

    /// Replaces the first `replaced` bytes that hyper offers.
    pub(super) fn replace(replaced: usize, replacement: Vec<u8>) -> Self {
        Self {
            replacement,
            written: 0,
            replaced,
        }
    }

    /// Leaves out `prefix`, which the other end has received already.
    pub(super) fn skip(mut self, prefix: &[u8]) -> io::Result<Self> {
        if !self.replacement.starts_with(prefix) {
            return Err(io::Error::other(
                "the response does not continue what was sent of it",
            ));
        }
        self.written = prefix.len();
        Ok(self)
    }
}

/// Writes the replacement in `rewrite` if there is one, and otherwise `offered`.
pub(super) fn poll_write(
    rewrite: &mut Option<Rewrite>,
    io: &mut (impl AsyncWrite + Unpin),
    cx: &mut Context<'_>,
    offered: &[IoSlice<'_>],
) -> Poll<io::Result<usize>> {
    let Some(pending) = rewrite else {
        return Pin::new(io).poll_write_vectored(cx, offered);
    };
    while pending.written < pending.replacement.len() {
        let unwritten = &pending.replacement[pending.written..];
        match ready!(Pin::new(&mut *io).poll_write(cx, unwritten))? {
            0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
            written => pending.written += written,
        }
    }
    let replaced = pending.replaced;
    *rewrite = None;
    Poll::Ready(Ok(replaced))
}
