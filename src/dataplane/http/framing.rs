//! Turns an HTTP/1.1 request whose length is ambiguous into one that does not parse, and so gets a 400.
//!
//! Given both `Content-Length` and `Transfer-Encoding`, hyper drops the first before anyone can see it. A
//! proxy in front may have gone by it, so the bytes are looked at on their way in. If this ever loses its
//! place it only fails to object: hyper alone decides where a request ends.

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

/// How much of each line is kept.
const LINE_BYTES: usize = 64;

pub(crate) struct FramingGuard<T> {
    io: T,
    scanner: Scanner,
    /// Set once the connection carries something other than requests.
    tunnelled: Arc<AtomicBool>,
}

struct Scanner {
    expecting: Expecting,
    /// Bytes of a body or chunk to pass over first.
    skip: u64,
    line: [u8; LINE_BYTES],
    filled: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Expecting {
    RequestLine,
    Header(Framing),
    ChunkSize,
    Trailer,
    Nothing,
}

#[derive(Clone, Copy, PartialEq)]
enum Framing {
    Unstated,
    Length(u64),
    Chunked,
}

impl<T> FramingGuard<T> {
    pub(crate) fn new(io: T, tunnelled: Arc<AtomicBool>) -> Self {
        let scanner = Scanner {
            expecting: Expecting::RequestLine,
            skip: 0,
            line: [0; LINE_BYTES],
            filled: 0,
        };
        Self {
            io,
            scanner,
            tunnelled,
        }
    }
}

impl Scanner {
    fn scan(&mut self, mut bytes: &mut [u8]) {
        while !bytes.is_empty() && self.expecting != Expecting::Nothing {
            let skipped = self.skip.min(bytes.len() as u64);
            self.skip -= skipped;
            bytes = &mut bytes[skipped as usize..];
            let end = memchr::memchr(b'\n', bytes);
            let kept = end.unwrap_or(bytes.len()).min(LINE_BYTES - self.filled);
            self.line[self.filled..][..kept].copy_from_slice(&bytes[..kept]);
            self.filled += kept;
            let Some(end) = end else { return };
            let (line, filled) = (self.line, std::mem::take(&mut self.filled));
            self.expecting = self
                .after(line[..filled].trim_ascii_end())
                .unwrap_or_else(|| {
                    bytes[end] = 0;
                    Expecting::Nothing
                });
            bytes = &mut bytes[end + 1..];
        }
    }

    /// `None` if `line` makes the request ambiguous.
    fn after(&mut self, line: &[u8]) -> Option<Expecting> {
        Some(match (self.expecting, line) {
            (Expecting::RequestLine, b"PRI * HTTP/2.0") | (Expecting::Nothing, _) => {
                Expecting::Nothing
            }
            (
                Expecting::RequestLine | Expecting::Trailer | Expecting::Header(Framing::Unstated),
                [],
            ) => Expecting::RequestLine,
            (Expecting::RequestLine, _) => Expecting::Header(Framing::Unstated),
            (Expecting::Header(Framing::Chunked), []) | (Expecting::ChunkSize, []) => {
                Expecting::ChunkSize
            }
            (Expecting::Header(Framing::Length(length)), []) => {
                self.skip = length;
                Expecting::RequestLine
            }
            (Expecting::Header(framing), _) => Expecting::Header(framing.with(line)?),
            (Expecting::ChunkSize, _) => {
                let digits = line
                    .split(|byte| !byte.is_ascii_hexdigit())
                    .next()
                    .unwrap_or_default();
                self.skip = number(digits, 16).filter(|_| digits.len() < LINE_BYTES)?;
                if self.skip == 0 {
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
    fn with(self, header: &[u8]) -> Option<Self> {
        let value_of = |name: &[u8]| {
            let (start, value) = header.split_at_checked(name.len())?;
            start.eq_ignore_ascii_case(name).then(|| value.trim_ascii())
        };
        let stated = match (
            value_of(b"content-length:"),
            value_of(b"transfer-encoding:"),
        ) {
            (Some(length), _) => Self::Length(number(length, 10)?),
            // Any other coding would be lost when the body is framed anew.
            (_, Some(coding)) => (coding.eq_ignore_ascii_case(b"chunked") && self != Self::Chunked)
                .then_some(Self::Chunked)?,
            _ => return Some(self),
        };
        (header.len() < LINE_BYTES && (self == Self::Unstated || self == stated)).then_some(stated)
    }
}

fn number(digits: &[u8], radix: u32) -> Option<u64> {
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
        if !self.tunnelled.load(Relaxed) {
            self.scanner.scan(&mut buf.filled_mut()[start..]);
        }
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for FramingGuard<T> {
    crate::runtime::delegate_writes!(io);
}
