//! Copies bytes in both directions between two streams, and propagates half-closes and resets.

use std::{
    io,
    ops::Range,
    pin::Pin,
    task::{Context, Poll, ready},
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::{Instant, Sleep},
};

use super::buffer::{Buffer, BufferSize};
use crate::runtime::{limits::Limits, reset::Reset};

/// How many buffers one direction copies before it yields to the other direction and to other
/// tasks.
const BUFFERS_PER_TURN: usize = 8;

/// Copies between `a` and `b` until both directions have ended, and returns how many bytes went
/// from `a` to `b` and from `b` to `a`.
///
/// When one side shuts down its writing half, the shutdown is passed on. The other side may keep
/// sending until it has been silent for [`half_close_timeout`](Limits::half_close_timeout). Buffers
/// grow with the throughput, and an idle connection holds no buffer.
///
/// A side that has not received the other side's whole stream is [reset](Reset) when it is dropped.
/// So an abort, a timeout or a cancelled relay never looks like the end of a complete transfer.
///
/// This example is a proxy with its own listener, which connects each of its clients to `db`:
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # use tokio::{io::AsyncWriteExt, net::{TcpListener, TcpStream}};
/// # let mesh = meshpact::Cluster::builder("east").start().await?;
/// # mesh.intentions().allow("web", "db").await?;
/// # let mut db = mesh.workload("db").await?.listen("127.0.0.1:0").await?;
/// # tokio::spawn(async move {
/// #     let mut stream = db.accept().await?;
/// #     tokio::io::copy(&mut stream, &mut tokio::io::sink()).await?;
/// #     stream.write_all(b"hello").await?;
/// #     stream.shutdown().await
/// # });
/// # let listener = TcpListener::bind("127.0.0.1:0").await?;
/// # let mut client = TcpStream::connect(listener.local_addr()?).await?;
/// # client.shutdown().await?;
/// let web = mesh.workload("web").await?;
/// let (socket, _) = listener.accept().await?;
/// let (sent, received) = meshpact::relay(socket, web.connect("db").await?, web.limits()).await?;
/// # assert_eq!((sent, received), (0, 5));
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// Fails with the I/O error of either stream, or with `TimedOut` if one side has closed and the
/// other stays silent.
pub async fn relay(
    mut a: impl AsyncRead + AsyncWrite + Reset + Unpin,
    mut b: impl AsyncRead + AsyncWrite + Reset + Unpin,
    limits: &Limits,
) -> io::Result<(u64, u64)> {
    a.set_reset_on_drop(true);
    b.set_reset_on_drop(true);
    let mut a_to_b = Direction::default();
    let mut b_to_a = Direction::default();
    let mut half_close_timer: Option<Pin<Box<Sleep>>> = None;
    std::future::poll_fn(|cx| {
        let totals_before = (a_to_b.bytes_copied, b_to_a.bytes_copied);
        let a_to_b_done = a_to_b.poll(cx, &mut a, &mut b)?.is_ready();
        b_to_a.source_was_reset = a_to_b.sink_was_reset();
        let b_to_a_done = b_to_a.poll(cx, &mut b, &mut a)?.is_ready();
        a_to_b.source_was_reset = b_to_a.sink_was_reset();
        if a_to_b_done && b_to_a_done {
            return Poll::Ready(
                a_to_b
                    .write_error
                    .take()
                    .or(b_to_a.write_error.take())
                    .map_or(Ok((a_to_b.bytes_copied, b_to_a.bytes_copied)), Err),
            );
        }
        if a_to_b.is_closing() || b_to_a.is_closing() {
            let half_close_timer = half_close_timer
                .get_or_insert_with(|| Box::pin(tokio::time::sleep(limits.half_close_timeout)));
            if totals_before != (a_to_b.bytes_copied, b_to_a.bytes_copied)
                && let Some(deadline) = Instant::now().checked_add(limits.half_close_timeout)
            {
                half_close_timer.as_mut().reset(deadline);
            }
            ready!(half_close_timer.as_mut().poll(cx));
            return Poll::Ready(Err(io::Error::new(
                io::ErrorKind::TimedOut,
                "one side closed and the other stayed silent",
            )));
        }
        Poll::Pending
    })
    .await
}

/// The state of one direction of a relay, which copies from a source to a sink.
#[derive(Default)]
struct Direction {
    /// The buffer that is being written, and the range of it that the sink has not accepted yet.
    unwritten: Option<(Buffer, Range<usize>)>,
    buffer_size: BufferSize,
    needs_flush: bool,
    /// How the source ended: `Ok` for end of file, or its error. It is `None` while the source is
    /// open.
    source_end: Option<io::Result<()>>,
    /// The error from writing to the sink. The error ends only this direction, because the sink's
    /// side may have stopped reading and still have data to send.
    write_error: Option<io::Error>,
    /// Whether the opposite direction got a connection reset when it wrote to this direction's
    /// source. A socket reports a reset only once, so after a write has received the error, reads
    /// show an ordinary end of file.
    source_was_reset: bool,
    is_done: bool,
    bytes_copied: u64,
}

impl Direction {
    /// Returns whether the source has ended, or the direction has finished for any other reason.
    fn is_closing(&self) -> bool {
        self.is_done || self.source_end.is_some()
    }

    fn sink_was_reset(&self) -> bool {
        self.write_error
            .as_ref()
            .is_some_and(|error| error.kind() == io::ErrorKind::ConnectionReset)
    }

    /// Copies until this direction is finished. If the source fails, returns its error after
    /// writing the data that was read before the failure.
    fn poll(
        &mut self,
        cx: &mut Context<'_>,
        source: &mut (impl AsyncRead + Unpin),
        sink: &mut (impl AsyncWrite + Reset + Unpin),
    ) -> Poll<io::Result<()>> {
        if !self.is_done {
            self.write_error = ready!(self.poll_copy(cx, Pin::new(source), Pin::new(sink))).err();
            self.is_done = true;
            self.unwritten = None;
        }
        Poll::Ready(self.source_end.take().unwrap_or(Ok(())))
    }

    /// Runs the copy loop. An error that it returns is the sink's; the source's error is left in
    /// `source_end`.
    fn poll_copy(
        &mut self,
        cx: &mut Context<'_>,
        mut source: Pin<&mut impl AsyncRead>,
        mut sink: Pin<&mut (impl AsyncWrite + Reset + Unpin)>,
    ) -> Poll<io::Result<()>> {
        for _ in 0..BUFFERS_PER_TURN {
            let is_source_pending = self.unwritten.is_none()
                && self.source_end.is_none()
                && self.fill(cx, source.as_mut()).is_pending();
            ready!(self.poll_write(cx, sink.as_mut()))?;
            match &self.source_end {
                Some(Ok(())) => {
                    ready!(sink.as_mut().poll_shutdown(cx))?;
                    sink.set_reset_on_drop(false);
                    return Poll::Ready(Ok(()));
                }
                Some(Err(_)) => return sink.poll_flush(cx),
                None if !is_source_pending => {}
                None => {
                    // The source has nothing more for now, so flush: a TLS sink may be buffering
                    // bytes that no later write would push out.
                    if self.needs_flush {
                        ready!(sink.poll_flush(cx))?;
                        self.needs_flush = false;
                    }
                    return Poll::Pending;
                }
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// Reads until the buffer is full or the source has no more data ready. TLS yields one record
    /// for each read, and gathering several records saves writes. Returns `Pending` if the source
    /// ran out of data, even if some bytes were read first.
    fn fill(&mut self, cx: &mut Context<'_>, mut source: Pin<&mut impl AsyncRead>) -> Poll<()> {
        let mut buffer = self.buffer_size.take();
        let mut space = ReadBuf::new(&mut buffer.bytes);
        let mut progress = Poll::Ready(());
        while space.remaining() > 0 && self.source_end.is_none() && progress.is_ready() {
            let filled_before = space.filled().len();
            match source.as_mut().poll_read(cx, &mut space) {
                Poll::Ready(Ok(())) if space.filled().len() > filled_before => {}
                Poll::Ready(Ok(())) if self.source_was_reset => {
                    self.source_end = Some(Err(io::ErrorKind::ConnectionReset.into()))
                }
                Poll::Ready(end) => self.source_end = Some(end),
                Poll::Pending => progress = Poll::Pending,
            }
        }
        let filled = space.filled().len();
        if filled > 0 {
            self.buffer_size = self.buffer_size.after_reading(filled);
            self.unwritten = Some((buffer, 0..filled));
        }
        progress
    }

    fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        mut sink: Pin<&mut impl AsyncWrite>,
    ) -> Poll<io::Result<()>> {
        while let Some((buffer, range)) = &mut self.unwritten {
            let written = ready!(sink.as_mut().poll_write(cx, &buffer.bytes[range.clone()]))?;
            if written == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            range.start += written;
            self.bytes_copied += written as u64;
            self.needs_flush = true;
            if range.start >= range.end {
                self.unwritten = None;
            }
        }
        Poll::Ready(Ok(()))
    }
}
