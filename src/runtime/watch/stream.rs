//! [`WatchStream`], which presents a watch as a `Stream`.

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::{Stream, stream};

use super::Watch;

/// A `Stream` of the values of a [`Watch`]. Returned by [`Watch::into_stream`].
#[must_use = "a stream does nothing unless it is polled"]
pub struct WatchStream<T>(Pin<Box<dyn Stream<Item = Arc<T>> + Send + Sync>>);

impl<T: Send + Sync + 'static> Watch<T> {
    /// Returns a `Stream` that yields the current value, and then the value after each change. A
    /// slow reader skips intermediate values. The stream never ends.
    ///
    /// ```
    /// # #[tokio::main] async fn main() {
    /// use futures_util::StreamExt;
    ///
    /// let publisher = meshpact::parts::Publisher::new(1);
    /// let mut values = publisher.watch().into_stream();
    /// assert_eq!(values.next().await.as_deref(), Some(&1));
    /// publisher.publish(2);
    /// assert_eq!(values.next().await.as_deref(), Some(&2));
    /// # }
    /// ```
    pub fn into_stream(mut self) -> WatchStream<T> {
        self.changes.mark_changed();
        WatchStream(Box::pin(stream::unfold(self, |mut watch| async move {
            Some((watch.changed().await, watch))
        })))
    }
}

impl<T> Stream for WatchStream<T> {
    type Item = Arc<T>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Arc<T>>> {
        self.0.as_mut().poll_next(cx)
    }
}

impl<T> fmt::Debug for WatchStream<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WatchStream").finish_non_exhaustive()
    }
}
