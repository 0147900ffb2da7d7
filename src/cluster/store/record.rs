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
//! Numbers are big-endian. Record keys are UTF-8, so they never contain `0xFF`.
//!
//! An *index* is the version number that the API reports, such as Consul's `ModifyIndex`. It is
//! derived from the store's revision, so a write's index is not known until that write commits. A
//! stored `create_index` or `modify_index` of 0 stands for the index of the write that stored it.
//!
//! A payload that is too large for one transaction is split into chunks. The chunks of one payload
//! form a *set*, whose ID distinguishes them from the chunks of the record's other versions.

use bytes::{Buf, BufMut, Bytes};
use percent_encoding::{AsciiSet, CONTROLS, PercentEncode, utf8_percent_encode};
use serde::de::DeserializeOwned;

use crate::runtime::error::{Result, ensure, error};

/// The version of the record layout. It is the first byte of every value.
pub(crate) const FORMAT: u8 = 1;
/// The byte that separates the record key from the rest of a chunk's key.
pub(super) const CHUNK_SEPARATOR: u8 = 0xFF;

/// A stored value with its indexes. A chunked payload has been reassembled.
#[derive(Clone, PartialEq)]
pub(crate) struct Record {
    pub(crate) payload: Bytes,
    pub(crate) create_index: u64,
    pub(crate) modify_index: u64,
}

/// The value that is stored under a record's key: its indexes, and its payload or a reference to
/// the payload's chunks.
pub(super) struct Envelope {
    pub(super) create_index: u64,
    pub(super) modify_index: u64,
    pub(super) content: StoredPayload,
}

/// The way in which an [`Envelope`] holds its payload.
pub(super) enum StoredPayload {
    /// The payload is in the envelope itself.
    Inline(Bytes),
    /// The payload is too large for one transaction. Its chunks are written first, and take effect
    /// when this envelope is written.
    Chunked {
        /// The ID of the set of chunks.
        set: u64,
        /// The number of chunks in the set.
        chunks: u32,
    },
}

impl Record {
    /// Parses the payload as JSON.
    pub(crate) fn json<T: DeserializeOwned>(&self) -> Result<T> {
        // Report only the position: serde's message could quote a secret.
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

    /// Decodes a stored value. `write_index` is the index of the write that stored the value, and
    /// replaces any index of 0.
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

/// Returns the prefix of the keys of all chunks of the record `key`.
pub(super) fn chunk_prefix(key: &str) -> Vec<u8> {
    [key.as_bytes(), &[CHUNK_SEPARATOR]].concat()
}

/// Returns the key of chunk `number` in the chunk set `set` of the record `key`.
pub(super) fn chunk_key(key: &str, set: u64, number: u32) -> Bytes {
    let mut chunk = chunk_prefix(key);
    chunk.put_u64(set);
    chunk.put_u32(number);
    chunk.into()
}

/// Returns the prefix that the key `chunk` shares with the other chunks of its set.
pub(super) fn chunk_set_prefix(chunk: &Bytes) -> Bytes {
    chunk.slice(..chunk.len().saturating_sub(size_of::<u32>()))
}

/// Escapes arbitrary text, so that it forms exactly one segment of a key.
pub(crate) fn key_segment(text: &str) -> PercentEncode<'_> {
    const ESCAPED: &AsciiSet = &CONTROLS.add(b'/').add(b'%');
    utf8_percent_encode(text, ESCAPED)
}
