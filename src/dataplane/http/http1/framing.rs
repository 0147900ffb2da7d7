//! Guards against request smuggling: corrupts an HTTP/1.1 request whose length is ambiguous, so
//! that hyper fails to parse it and responds with a 400.
//!
//! If a request has both `Content-Length` and `Transfer-Encoding`, hyper drops `Content-Length`
//! before any service can see it. A proxy in front of this server may have framed the request by
//! the dropped header, so the raw bytes are scanned before hyper reads them.
//!
//! hyper alone decides where a request ends. If the scanner ever loses track of the request
//! boundaries, the worst result is that an ambiguous request is not rejected.
//!
//! Since the scanner sees every header line, it also notes the spelling of the header names.

use std::{
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::early_response::LingeringClose;
use crate::dataplane::http::spelling::{Spelling, SpellingCollector};

/// How many bytes at the start of each line are kept for inspection.
const MAX_LINE_BYTES: usize = 64;
/// How much of a rejected head is discarded, so that its client can read the response.
const MAX_DISCARDED_HEAD_BYTES: usize = 1 << 20;

/// Wraps a server's connection, and scans the bytes that are read from it. If the connection is shut
/// down in the middle of a request, the shutdown lingers to discard the rest.
pub(crate) struct FramingGuard<T> {
    io: T,
    scanner: Scanner,
    /// Whether the connection has become a tunnel. A tunnel's bytes are not HTTP requests, and are
    /// not scanned.
    is_tunnel: Arc<AtomicBool>,
    lingering: Option<LingeringClose>,
}

/// A line-by-line state machine that follows the framing of a sequence of requests.
struct Scanner {
    expecting: Expecting,
    /// The number of body or chunk bytes to skip before the next line starts.
    bytes_to_skip: u64,
    /// The start of the current line, which may arrive over several reads.
    line: [u8; MAX_LINE_BYTES],
    line_length: usize,
    collector: SpellingCollector,
    /// The spelling of each head that has been scanned since the last call to `drain_spellings`.
    spellings: Vec<Option<Spelling>>,
}

/// What the next line is.
#[derive(Clone, Copy, PartialEq)]
enum Expecting {
    RequestLine,
    Header(Framing),
    ChunkSize,
    Trailer,
    /// Scanning has stopped, because a request has been rejected.
    Nothing,
}

/// How the headers seen so far delimit the request's body.
#[derive(Clone, Copy, PartialEq)]
enum Framing {
    Unspecified,
    Length(u64),
    Chunked,
}

impl<T> FramingGuard<T> {
    pub(crate) fn new(io: T, is_tunnel: Arc<AtomicBool>) -> Self {
        let scanner = Scanner {
            expecting: Expecting::RequestLine,
            bytes_to_skip: 0,
            line: [0; MAX_LINE_BYTES],
            line_length: 0,
            collector: SpellingCollector::default(),
            spellings: Vec::new(),
        };
        Self {
            io,
            scanner,
            is_tunnel,
            lingering: None,
        }
    }

    pub(super) fn is_tunnel(&self) -> bool {
        self.is_tunnel.load(Relaxed)
    }

    /// Returns whether the client has yet to send part of a request's body.
    pub(super) fn is_in_body(&self) -> bool {
        self.scanner.bytes_to_skip > 0
            || matches!(
                self.scanner.expecting,
                Expecting::ChunkSize | Expecting::Trailer
            )
    }

    /// Returns the spelling of each request that has been read since the last call.
    pub(super) fn drain_spellings(&mut self) -> impl Iterator<Item = Option<Spelling>> {
        self.scanner.spellings.drain(..)
    }
}

impl Scanner {
    /// Returns whether the client has sent nothing but whole requests.
    fn is_between_requests(&self) -> bool {
        self.expecting == Expecting::RequestLine && self.bytes_to_skip == 0 && self.line_length == 0
    }

    /// Scans the next bytes of the connection. If a line makes the framing ambiguous, its line feed
    /// is overwritten with a NUL byte, which hyper rejects.
    fn scan(&mut self, mut bytes: &mut [u8]) {
        while !bytes.is_empty() && self.expecting != Expecting::Nothing {
            let skipped = self.bytes_to_skip.min(bytes.len() as u64);
            self.bytes_to_skip -= skipped;
            bytes = &mut bytes[skipped as usize..];
            let line_end = memchr::memchr(b'\n', bytes);
            let bytes_to_keep = line_end
                .unwrap_or(bytes.len())
                .min(MAX_LINE_BYTES - self.line_length);
            self.line[self.line_length..][..bytes_to_keep].copy_from_slice(&bytes[..bytes_to_keep]);
            self.line_length += bytes_to_keep;
            let Some(line_end) = line_end else { return };
            let line = self.line;
            let filled = std::mem::take(&mut self.line_length);
            // A line that fills the buffer keeps its padding, so that its length still shows that it
            // may have been truncated.
            let line = if filled < MAX_LINE_BYTES {
                line[..filled].trim_ascii_end()
            } else {
                &line
            };
            match (self.expecting, line) {
                (Expecting::Header(_), []) => self.spellings.push(self.collector.finish()),
                (Expecting::Header(_), _) => self.collector.add_line(line),
                _ => {}
            }
            self.expecting = self.next_state(line).unwrap_or_else(|| {
                bytes[line_end] = 0;
                Expecting::Nothing
            });
            bytes = &mut bytes[line_end + 1..];
        }
    }

    /// Returns the state that follows `line`, or `None` if `line` makes the request's framing
    /// ambiguous.
    fn next_state(&mut self, line: &[u8]) -> Option<Expecting> {
        Some(match (self.expecting, line) {
            (Expecting::Nothing, _) => Expecting::Nothing,
            (
                Expecting::RequestLine
                | Expecting::Trailer
                | Expecting::Header(Framing::Unspecified),
                [],
            ) => Expecting::RequestLine,
            (Expecting::RequestLine, _) => Expecting::Header(Framing::Unspecified),
            (Expecting::Header(Framing::Chunked), []) | (Expecting::ChunkSize, []) => {
                Expecting::ChunkSize
            }
            (Expecting::Header(Framing::Length(length)), []) => {
                self.bytes_to_skip = length;
                Expecting::RequestLine
            }
            (Expecting::Header(framing), _) => Expecting::Header(framing.with_header(line)?),
            (Expecting::ChunkSize, _) => {
                let digits = line
                    .split(|byte| !byte.is_ascii_hexdigit())
                    .next()
                    .unwrap_or_default();
                self.bytes_to_skip =
                    parse_number(digits, 16).filter(|_| digits.len() < MAX_LINE_BYTES)?;
                if self.bytes_to_skip == 0 {
                    Expecting::Trailer
                } else {
                    Expecting::ChunkSize
                }
            }
            (Expecting::Trailer, _) => Expecting::Trailer,
        })
    }
}

impl Framing {
    /// Returns the framing after one more `header` line, or `None` if that header is an invalid
    /// framing header or conflicts with an earlier one.
    fn with_header(self, header: &[u8]) -> Option<Self> {
        let value_of = |name: &[u8]| {
            let (start, value) = header.split_at_checked(name.len())?;
            start.eq_ignore_ascii_case(name).then(|| value.trim_ascii())
        };
        let header_framing = match (
            value_of(b"content-length:"),
            value_of(b"transfer-encoding:"),
        ) {
            (Some(length), _) => Self::Length(parse_number(length, 10)?),
            // Only a single `chunked` is accepted. Any other transfer coding would be lost when the
            // body is framed again for the next hop.
            (_, Some(coding)) => (coding.eq_ignore_ascii_case(b"chunked") && self != Self::Chunked)
                .then_some(Self::Chunked)?,
            _ => return Some(self),
        };
        // A line that fills the buffer may have been truncated, so its value cannot be trusted.
        (header.len() < MAX_LINE_BYTES && (self == Self::Unspecified || self == header_framing))
            .then_some(header_framing)
    }
}

fn parse_number(digits: &[u8], radix: u32) -> Option<u64> {
    u64::from_str_radix(str::from_utf8(digits).ok()?, radix).ok()
}

impl<T: AsyncRead + Unpin> AsyncRead for FramingGuard<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let start = buf.filled().len();
        ready!(Pin::new(&mut self.io).poll_read(cx, buf))?;
        if !self.is_tunnel() {
            self.scanner.scan(&mut buf.filled_mut()[start..]);
        }
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncRead + AsyncWrite + Unpin> AsyncWrite for FramingGuard<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        if this.lingering.is_none() {
            ready!(Pin::new(&mut this.io).poll_shutdown(cx))?;
            if this.scanner.is_between_requests() || this.is_tunnel() {
                return Poll::Ready(Ok(()));
            }
        }
        let allowance = if this.is_in_body() {
            usize::MAX
        } else {
            MAX_DISCARDED_HEAD_BYTES
        };
        let lingering = this
            .lingering
            .get_or_insert_with(|| LingeringClose::start(allowance));
        lingering.poll_discard(&mut this.io, cx).map(Ok)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::io::AsyncReadExt;

    use super::*;

    const LENGTH: &str = "Content-Length: 5\r\n";
    const CHUNKED: &str = "Transfer-Encoding: chunked\r\n";

    fn request(headers: &[&str], body: &str) -> String {
        format!(
            "POST / HTTP/1.1\r\nHost: a\r\n{}\r\n{body}",
            headers.concat()
        )
    }

    fn ambiguous_request() -> String {
        request(&[LENGTH, CHUNKED], "")
    }

    /// Reads `input` through a guard, at most `read_size` bytes at a time.
    fn read_guarded(input: &str, read_size: usize, is_tunnel: bool) -> Vec<u8> {
        let mut guard = FramingGuard::new(input.as_bytes(), Arc::new(is_tunnel.into()));
        let mut output = Vec::new();
        let mut buffer = vec![0; read_size];
        loop {
            match guard.read(&mut buffer).now_or_never().unwrap().unwrap() {
                0 => return output,
                length => output.extend(&buffer[..length]),
            }
        }
    }

    /// Returns whether the guard changes `input`, and checks that the size of the reads makes no
    /// difference.
    fn is_rejected(input: &str) -> bool {
        let output = read_guarded(input, 4096, false);
        for read_size in [1, 2, 7] {
            assert_eq!(read_guarded(input, read_size, false), output);
        }
        output != input.as_bytes()
    }

    #[test]
    fn unambiguous_requests_pass_unchanged() {
        assert!(!is_rejected(&request(&[], "")));
        assert!(!is_rejected(&request(&[LENGTH], "hello")));
        assert!(!is_rejected(&request(&[LENGTH, LENGTH], "hello")));
        assert!(!is_rejected(&request(
            &[CHUNKED],
            "1;a=b\r\nx\r\n0\r\n\r\n"
        )));
    }

    #[test]
    fn padding_cannot_hide_the_end_of_a_framing_header() {
        let padding = " ".repeat(MAX_LINE_BYTES);
        let header = format!("Transfer-Encoding: chunked{padding}, gzip, chunked\r\n");
        assert!(is_rejected(&request(&[&header], "")));
    }

    #[test]
    fn conflicting_or_invalid_framing_headers_are_rejected() {
        for headers in [
            [LENGTH, CHUNKED],
            [CHUNKED, LENGTH],
            [CHUNKED, CHUNKED],
            [LENGTH, "content-LENGTH: 6\r\n"],
            ["Content-Length: five\r\n", ""],
            ["Transfer-Encoding: gzip, chunked\r\n", ""],
        ] {
            assert!(is_rejected(&request(&headers, "")), "{headers:?}");
        }
    }

    #[test]
    fn only_the_line_feed_of_the_offending_line_is_overwritten() {
        let input = ambiguous_request();
        let expected = input.replace("chunked\r\n", "chunked\r\0");
        assert_eq!(read_guarded(&input, 4096, false), expected.as_bytes());
    }

    #[test]
    fn a_long_line_is_rejected_only_if_it_affects_framing() {
        let zeros = "0".repeat(MAX_LINE_BYTES);
        let cookie = format!("Cookie: {zeros}\r\n");
        let length = format!("Content-Length: {zeros}5\r\n");
        assert!(!is_rejected(&request(&[&cookie], "")));
        assert!(is_rejected(&request(&[&length], "hello")));
        assert!(is_rejected(&request(&[CHUNKED], &format!("{zeros}5\r\n"))));
    }

    #[test]
    fn bodies_are_skipped_and_the_next_request_is_scanned() {
        let body = ambiguous_request();
        let length = format!("Content-Length: {}\r\n", body.len());
        let chunks = format!("{:x}\r\n{body}\r\n0\r\nTrailer: a\r\n\r\n", body.len());
        for first in [request(&[&length], &body), request(&[CHUNKED], &chunks)] {
            assert!(!is_rejected(&first));
            assert!(is_rejected(&(first + &ambiguous_request())));
        }
    }

    #[test]
    fn tunnels_are_not_scanned() {
        let input = ambiguous_request();
        assert_eq!(read_guarded(&input, 4096, true), input.as_bytes());
    }
}
