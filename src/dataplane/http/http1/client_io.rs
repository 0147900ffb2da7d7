//! The connection of an HTTP/1.1 client, which respells each request's head and notes the spelling
//! of each response's head.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

use super::{
    MAX_READ_BYTES,
    rewrite::{self, Rewrite},
};
use crate::dataplane::http::spelling::{Spelling, SpellingCollector};

/// The state that a connection shares with the request that is using it.
#[derive(Default)]
pub(super) struct Spellings {
    /// The spelling of the request whose head is about to be written.
    request: Option<Spelling>,
    /// The response's head, while it is being read.
    reading: Option<HeadReader>,
    response: Option<Spelling>,
}

pub(super) struct ClientIo<T> {
    io: T,
    spellings: Arc<Mutex<Spellings>>,
    rewrite: Option<Rewrite>,
}

/// Follows the lines of a response's head. hyper's limit on the size of a head bounds its memory.
#[derive(Default)]
struct HeadReader {
    /// The start of a line whose end has not arrived yet.
    partial_line: Vec<u8>,
    has_status_line: bool,
    /// Whether the head is that of an interim response, which the final response follows.
    is_interim: bool,
    collector: SpellingCollector,
}

impl Spellings {
    /// Prepares for a request with `spelling`, and for its response.
    pub(super) fn begin_request(&mut self, spelling: Option<Spelling>) {
        self.request = spelling;
        self.reading = Some(HeadReader::default());
        self.response = None;
    }

    pub(super) fn take_response(&mut self) -> Option<Spelling> {
        self.reading = None;
        self.response.take()
    }

    fn read(&mut self, bytes: &[u8]) {
        if let Some(head) = &mut self.reading
            && head.read(bytes)
        {
            self.response = head.collector.finish();
            self.reading = None;
        }
    }
}

impl HeadReader {
    /// Reads the next `bytes` of the connection, and returns whether the final head has ended.
    fn read(&mut self, mut bytes: &[u8]) -> bool {
        while let Some(end) = memchr::memchr(b'\n', bytes) {
            let mut joined = std::mem::take(&mut self.partial_line);
            let line = if joined.is_empty() {
                &bytes[..end]
            } else {
                joined.extend_from_slice(&bytes[..end]);
                &joined
            };
            if self.read_line(line) {
                return true;
            }
            bytes = &bytes[end + 1..];
        }
        self.partial_line.extend_from_slice(bytes);
        false
    }

    fn read_line(&mut self, line: &[u8]) -> bool {
        match line {
            b"" | b"\r" => return std::mem::take(&mut self.has_status_line) && !self.is_interim,
            _ if !self.has_status_line => {
                let status = line.get("HTTP/1.1 ".len()..).unwrap_or_default();
                self.is_interim = status.starts_with(b"1") && !status.starts_with(b"101");
                self.has_status_line = true;
            }
            _ if self.is_interim => {}
            _ => self.collector.add_line(line),
        }
        false
    }
}

impl<T> ClientIo<T> {
    pub(super) fn new(io: T, spellings: Arc<Mutex<Spellings>>) -> Self {
        Self {
            io,
            spellings,
            rewrite: None,
        }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for ClientIo<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let start = buf.filled().len();
        ready!(Pin::new(&mut (&mut self.io).take(MAX_READ_BYTES)).poll_read(cx, buf))?;
        self.spellings.lock().read(&buf.filled()[start..]);
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for ClientIo<T> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        if this.rewrite.is_none()
            && let Some(spelling) = this.spellings.lock().request.take()
        {
            this.rewrite = Some(Rewrite::copy(bufs, Some(&spelling)));
        }
        rewrite::poll_write(&mut this.rewrite, &mut this.io, cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_final_head_counts_however_it_is_split() {
        let response =
            b"HTTP/1.1 103 Hints\r\nLink: a\r\n\r\nHTTP/1.1 200 OK\r\nETag: b\n\r\nNo: c\r\n";
        for chunk_size in 1..response.len() {
            let mut spellings = Spellings::default();
            spellings.begin_request(None);
            for chunk in response.chunks(chunk_size) {
                spellings.read(chunk);
            }
            let mut head = *b"\nlink:\netag:\nno:";
            spellings.take_response().unwrap().apply(&mut head);
            assert_eq!(&head, b"\nlink:\nETag:\nno:");
        }
    }
}
