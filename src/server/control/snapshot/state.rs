//! The format of `state.bin`, the file in a snapshot archive that holds the records.
//!
//! A header is followed by any number of records. Integers are big-endian.
//!
//! ```text
//! header:  "meshpact" format:u8
//! record:  length:u32 key  create_index:u64 modify_index:u64  length:u32 payload
//! ```

use bytes::{Buf, BufMut, Bytes};

use crate::{
    cluster::store::{record::Record, restore::RecordSnapshot},
    consul_api::archive,
    runtime::error::{Result, ResultExt, ensure, error},
};

const MAGIC: &[u8] = b"meshpact";
/// The version of the format, which follows [`MAGIC`] in the header.
const FORMAT: u8 = 1;

/// Encodes a snapshot's records as a complete snapshot archive.
pub(super) fn encode(RecordSnapshot { index, records }: &RecordSnapshot) -> Result<Bytes> {
    let mut state = [MAGIC, &[FORMAT]].concat();
    for (key, record) in records {
        state.put_u32(key.len() as u32);
        state.put_slice(key.as_bytes());
        state.put_u64(record.create_index);
        state.put_u64(record.modify_index);
        state.put_u32(record.payload.len() as u32);
        state.put_slice(&record.payload);
    }
    archive::pack(*index, &state)
}

/// Decodes a complete snapshot archive. The records' payloads are not parsed.
pub(crate) fn decode(bytes: &[u8]) -> Result<RecordSnapshot> {
    let (index, mut state) = archive::unpack(bytes)?;
    ensure!(
        state.starts_with(MAGIC),
        Unsupported,
        "the snapshot is Consul's own, and only Consul can read it"
    );
    state.advance(MAGIC.len());
    let format = state.try_get_u8().unwrap_or_default();
    ensure!(
        format == FORMAT,
        Unsupported,
        "the snapshot has format {format}, and this version of meshpact reads format {FORMAT}"
    );
    let read_field = |state: &mut Bytes| {
        let length = usize::try_from(state.try_get_u32().ok()?).ok()?;
        (length <= state.len()).then(|| state.split_to(length))
    };
    let read_record = |state: &mut Bytes| {
        let key = str::from_utf8(&read_field(state)?).ok()?.into();
        let create_index = state.try_get_u64().ok()?;
        let modify_index = state.try_get_u64().ok()?;
        Some((
            key,
            Record {
                create_index,
                modify_index,
                payload: read_field(state)?,
            },
        ))
    };
    let mut snapshot = RecordSnapshot::new(index).context("the snapshot")?;
    while !state.is_empty() {
        let (key, record) = read_record(&mut state)
            .ok_or_else(|| error!(Invalid, "the snapshot holds a malformed record"))?;
        snapshot.push(key, record).context("the snapshot")?;
    }
    Ok(snapshot)
}
