//! Tells a stream when its data has really left the process.
//!
//! h2 takes data into a queue, and does not report when it has written that data. But it drops each
//! chunk once the chunk is in its write buffer. So a chunk carries a [`Receipt`]. Dropping the receipt
//! lists the chunk in the connection's [`WriteBuffer`]. At its next flush, the connection subtracts each
//! listed chunk from the [`Unflushed`] count of its stream.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    task::{Context, Poll},
};

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::runtime::Handle;

/// The chunks that h2 has let go of, and that the connection may not have flushed yet.
pub(super) struct WriteBuffer {
    chunks: Mutex<Vec<Arc<Unflushed>>>,
    /// The runtime on which the connection runs.
    runtime: Handle,
}

/// Counts one stream's chunks that have not been flushed.
pub(super) struct Unflushed {
    chunks: AtomicUsize,
    waker: AtomicWaker,
    buffer: Weak<WriteBuffer>,
}

/// Stands for one chunk that h2 still holds.
pub(super) struct Receipt(Arc<Unflushed>);

impl WriteBuffer {
    pub(super) fn new() -> Arc<Self> {
        Arc::new(Self {
            chunks: Mutex::default(),
            runtime: Handle::current(),
        })
    }

    pub(super) fn mark_flushed(&self) {
        for stream in self.chunks.lock().drain(..) {
            stream.remove_chunk();
        }
    }
}

impl Drop for WriteBuffer {
    fn drop(&mut self) {
        self.mark_flushed();
    }
}

impl Unflushed {
    pub(super) fn new(buffer: Weak<WriteBuffer>) -> Arc<Self> {
        Arc::new(Self {
            chunks: 0.into(),
            waker: AtomicWaker::new(),
            buffer,
        })
    }

    pub(super) fn add_chunk(self: &Arc<Self>) -> Receipt {
        self.chunks.fetch_add(1, SeqCst);
        Receipt(self.clone())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.chunks.load(SeqCst) == 0
    }

    /// Resolves once every chunk has been flushed, or has been discarded by a reset.
    pub(super) fn poll_empty(&self, cx: &Context<'_>) -> Poll<()> {
        if !self.is_empty() {
            self.waker.register(cx.waker());
        }
        if self.is_empty() {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    }

    /// Returns the runtime of the stream's connection, or `None` if the connection has ended.
    pub(super) fn runtime(&self) -> Option<Handle> {
        Some(self.buffer.upgrade()?.runtime.clone())
    }

    fn remove_chunk(&self) {
        if self.chunks.fetch_sub(1, SeqCst) == 1 {
            self.waker.wake();
        }
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        match self.0.buffer.upgrade() {
            Some(buffer) => buffer.chunks.lock().push(self.0.clone()),
            None => self.0.remove_chunk(),
        }
    }
}
