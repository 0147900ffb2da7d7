//! The connection limit of an upstream's port.
//!
//! The clients of that port are not authenticated, and usually share one address. So at the limit the
//! oldest idle connection gives way to the newcomer. An HTTP connection is idle between requests, and
//! a TCP connection is idle until its first byte.

use std::{
    collections::VecDeque,
    io,
    pin::Pin,
    sync::{Arc, Weak},
    task::{Context, Poll, ready},
};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    sync::Notify,
};

use crate::runtime::{
    activity::{Activity, Busy},
    capacity::{Capacity, ConnectionPermit},
    delegate_writes,
    reset::Reset,
};

/// The most connections that are examined to make room for one newcomer.
const MAX_EXAMINED: usize = 256;

/// The open connections of one port.
pub(super) struct PortSlots {
    capacity: Capacity,
    /// The connections, starting with the one that was accepted or examined longest ago.
    open: VecDeque<Weak<PortSlot>>,
}

/// One connection's place under the limit.
pub(super) struct PortSlot {
    /// The permit, until the connection is evicted.
    permit: Mutex<Option<ConnectionPermit>>,
    pub(super) activity: Activity,
    evicted: Notify,
}

/// One side of a TCP relay, which makes its connection busy for good when it reads a byte.
pub(super) struct BusyOnceUsed<'a, T> {
    io: T,
    activity: &'a Activity,
    busy: Option<Busy>,
}

impl PortSlots {
    pub(super) fn new(capacity: Capacity) -> Self {
        Self {
            capacity,
            open: VecDeque::new(),
        }
    }

    /// Returns a slot for a new connection, unless the port is full of busy ones.
    pub(super) fn admit(&mut self) -> Option<Arc<PortSlot>> {
        if self.open.len() == self.open.capacity() {
            self.open.retain(|slot| slot.strong_count() > 0);
            self.open.reserve(self.open.len());
        }
        if self.capacity.is_full() {
            self.evict_idle_connection();
        }
        let slot = Arc::new(PortSlot {
            permit: Some(self.capacity.try_acquire().ok()?).into(),
            activity: Activity::default(),
            evicted: Notify::new(),
        });
        self.open.push_back(Arc::downgrade(&slot));
        Some(slot)
    }

    fn evict_idle_connection(&mut self) {
        for _ in 0..MAX_EXAMINED.min(self.open.len()) {
            let mut open = std::iter::from_fn(|| self.open.pop_front());
            let Some(slot) = open.find_map(|slot| slot.upgrade()) else {
                return;
            };
            if slot.activity.is_idle() {
                *slot.permit.lock() = None;
                slot.evicted.notify_one();
                return self.capacity.count_shed();
            }
            self.open.push_back(Arc::downgrade(&slot));
        }
    }
}

impl PortSlot {
    /// Resolves when the connection has to close, to make room for another.
    pub(super) async fn evicted(&self) {
        self.evicted.notified().await;
    }

    pub(super) fn busy_once_used<T>(&self, io: T) -> BusyOnceUsed<'_, T> {
        BusyOnceUsed {
            io,
            activity: &self.activity,
            busy: None,
        }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for BusyOnceUsed<'_, T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.io).poll_read(cx, buf))?;
        if self.busy.is_none() {
            self.busy = Some(self.activity.begin());
        }
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for BusyOnceUsed<'_, T> {
    delegate_writes!(io);
}

impl<T: Reset> Reset for BusyOnceUsed<'_, T> {
    fn set_reset_on_drop(&mut self, reset: bool) {
        self.io.set_reset_on_drop(reset);
    }
}
