//! How a record is laid out in the store.
//!
//! ```text
//! value   = format:u8  create_index:u64  modify_index:u64  ( inline | chunked )
//! inline  = 0:u8  payload
//! chunked = 1:u8  set:u64  chunks:u32
//!
//! key of a chunk = <record key>  0xFF  set:u64  number:u32
//! ```
//!
//! Numbers are big-endian. An index of 0 stands for that of the write itself, which is not
//! known until it commits. Keys are UTF-8, so `0xFF` cannot occur in one.

use bytes::{Buf, BufMut, Bytes};
use percent_encoding::{AsciiSet, CONTROLS, PercentEncode, utf8_percent_encode};
use serde::de::DeserializeOwned;

use crate::runtime::error::{Result, ensure, error};

pub(crate) const FORMAT: u8 = 1;
pub(super) const CHUNK_SEPARATOR: u8 = 0xFF;

/// A stored value, whole.
#[derive(Clone, PartialEq)]
pub(crate) struct Record {
    pub(crate) payload: Bytes,
    pub(crate) create_index: u64,
    pub(crate) modify_index: u64,
}

/// What stands under a record's own key.
pub(super) struct Envelope {
    pub(super) create_index: u64,
    pub(super) modify_index: u64,
    pub(super) content: StoredPayload,
}

pub(super) enum StoredPayload {
    Inline(Bytes),
    /// Too large for one transaction: staged beforehand, and published by this envelope.
    Chunked {
        set: u64,
        chunks: u32,
    },
}

impl Record {
    pub(crate) fn json<T: DeserializeOwned>(&self) -> Result<T> {
        // serde's own text could quote a secret.
        serde_json::from_slice(&self.payload)
            .map_err(|cause| error!(Internal, "its JSON is damaged at byte {}", cause.column()))
    }
}

impl Envelope {
    pub(super) fn encode(&self) -> Bytes {
        let mut value = vec![FORMAT];
        value.put_u64(self.create_index);
        value.put_u64(self.modify_index);
        match &self.content {
            StoredPayload::Inline(payload) => {
                value.reserve_exact(1 + payload.len());
                value.put_u8(0);
                value.put_slice(payload);
            }
            StoredPayload::Chunked { set, chunks } => {
                value.put_u8(1);
                value.put_u64(*set);
                value.put_u32(*chunks);
            }
        }
        value.into()
    }

    pub(super) fn decode(mut value: Bytes, write_index: u64) -> Result<Self> {
        let truncated = |_| error!(Internal, "the value is cut short");
        let format = value.try_get_u8().map_err(truncated)?;
        ensure!(
            format == FORMAT,
            Unsupported,
            "it has format {format}, and this version of meshpact reads format {FORMAT}"
        );
        let mut read_index = || {
            value
                .try_get_u64()
                .map(|index| if index == 0 { write_index } else { index })
        };
        let create_index = read_index().map_err(truncated)?;
        let modify_index = read_index().map_err(truncated)?;
        let content = match value.try_get_u8().map_err(truncated)? {
            0 => StoredPayload::Inline(value),
            1 => StoredPayload::Chunked {
                set: value.try_get_u64().map_err(truncated)?,
                chunks: value.try_get_u32().map_err(truncated)?,
            },
            other => {
                return Err(error!(
                    Internal,
                    "its payload has the unknown layout {other}"
                ));
            }
        };
        Ok(Self {
            create_index,
            modify_index,
            content,
        })
    }
}

/// What every chunk of `key` starts with.
pub(super) fn chunk_prefix(key: &str) -> Vec<u8> {
    [key.as_bytes(), &[CHUNK_SEPARATOR]].concat()
}

pub(super) fn chunk_key(key: &str, set: u64, number: u32) -> Bytes {
    let mut chunk = chunk_prefix(key);
    chunk.put_u64(set);
    chunk.put_u32(number);
    chunk.into()
}

/// What the chunks of `chunk`'s set start with.
pub(super) fn chunk_set_prefix(chunk: &Bytes) -> Bytes {
    chunk.slice(..chunk.len().saturating_sub(size_of::<u32>()))
}

/// Free text as one segment of a key.
pub(crate) fn key_segment(text: &str) -> PercentEncode<'_> {
    const ESCAPED: &AsciiSet = &CONTROLS.add(b'/').add(b'%');
    utf8_percent_encode(text, ESCAPED)
}
