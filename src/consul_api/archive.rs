//! The file format of a snapshot: the same gzipped tar that Consul's tools verify, but with
//! meshpact's own records in `state.bin`.
//!
//! ```text
//! meta.json    {Version, ID, Index, Term, Size}
//! state.bin    the records
//! SHA256SUMS   checksums of the two files above, as sha256sum prints them
//! ```

use std::{collections::HashMap, fmt, io::Read};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::runtime::{
    error::{Error, Result, ensure, error},
    secret::sha256_hex,
};

const META_FILE: &str = "meta.json";
const STATE_FILE: &str = "state.bin";
const CHECKSUMS_FILE: &str = "SHA256SUMS";
const MAX_UNPACKED_BYTES: u64 = 2 << 30;
const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];

/// A snapshot of a whole cluster, whose checksums have been verified. It contains the cluster's
/// private keys and tokens.
///
/// Get one from [`SnapshotsHandle::save`](crate::SnapshotsHandle::save), or from the bytes of a
/// file with [`from_bytes`](Self::from_bytes).
#[derive(Clone)]
pub struct Archive {
    bytes: Bytes,
    index: u64,
}

/// The contents of `meta.json`. `term` is a Raft term in Consul, and is always written as 1 here.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Meta {
    version: u32,
    #[serde(rename = "ID")]
    id: String,
    index: u64,
    term: u64,
    size: u64,
}

impl Archive {
    /// The size of the largest archive that is accepted.
    pub const MAX_BYTES: usize = 1 << 30;

    /// Unpacks `bytes` to verify them. The time that this takes is proportional to their size.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if `bytes` is damaged or is not a meshpact snapshot, and with `TooLarge`
    /// if it exceeds a size limit.
    pub fn from_bytes(bytes: impl Into<Bytes>) -> Result<Self> {
        let bytes = bytes.into();
        let (index, _state) = unpack(&bytes)?;
        Ok(Self { bytes, index })
    }

    /// Returns the bytes to write to a file.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Returns the index of the last write that the snapshot includes.
    pub fn index(&self) -> u64 {
        self.index
    }

    pub(crate) fn bytes(&self) -> Bytes {
        self.bytes.clone()
    }
}

/// Builds an archive of `state`, which was taken at `index`. Fails if [`unpack`] would reject the
/// archive as too large.
pub(crate) fn pack(index: u64, state: &[u8]) -> Result<Bytes> {
    let meta = Meta {
        version: 1,
        id: format!("1-{index}"),
        index,
        term: 1,
        size: state.len() as u64,
    };
    let build_archive = || {
        let meta = serde_json::to_vec(&meta)?;
        let checksums = format!(
            "{}  {META_FILE}\n{}  {STATE_FILE}\n",
            sha256_hex(&meta),
            sha256_hex(state)
        );
        let mut tar = tar::Builder::new(flate2::write::GzEncoder::new(
            Vec::new(),
            flate2::Compression::fast(),
        ));
        for (name, content) in [
            (META_FILE, meta.as_slice()),
            (STATE_FILE, state),
            (CHECKSUMS_FILE, checksums.as_bytes()),
        ] {
            let mut header = tar::Header::new_ustar();
            header.set_size(content.len() as u64);
            header.set_mode(0o600);
            tar.append_data(&mut header, name, content)?;
        }
        tar.into_inner()?.finish()
    };
    let packed =
        build_archive().map_err(|cause| error!(Internal, "cannot pack the snapshot: {cause}"))?;
    // The unpacked limit also counts the tar headers and the two small files, so leave 1 MiB for
    // them.
    let fits =
        packed.len() <= Archive::MAX_BYTES && state.len() as u64 <= MAX_UNPACKED_BYTES - (1 << 20);
    ensure!(fits, TooLarge, "the snapshot would be too large to restore");
    Ok(packed.into())
}

/// Verifies an archive, and returns its index and the contents of `state.bin`.
pub(crate) fn unpack(bytes: &[u8]) -> Result<(u64, Bytes)> {
    ensure!(
        bytes.len() <= Archive::MAX_BYTES,
        TooLarge,
        "the snapshot is over 1 GiB"
    );
    ensure!(!bytes.is_empty(), Invalid, "the snapshot is empty");
    ensure!(
        bytes.starts_with(GZIP_MAGIC),
        Invalid,
        "this is not a snapshot: it is not a gzipped tar archive"
    );
    let mut tar =
        tar::Archive::new(flate2::bufread::MultiGzDecoder::new(bytes).take(MAX_UNPACKED_BYTES));
    let mut files = HashMap::new();
    for entry in tar.entries().map_err(unreadable_error)? {
        let mut entry = entry.map_err(unreadable_error)?;
        let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        let is_expected = [META_FILE, STATE_FILE, CHECKSUMS_FILE].contains(&name.as_str())
            && !files.contains_key(&name);
        ensure!(
            is_expected,
            Invalid,
            "this is not a snapshot: it contains files other than {META_FILE}, {STATE_FILE} and {CHECKSUMS_FILE}"
        );
        // Accept only regular files. This matters most for sparse files: their holes expand to
        // zeros without being read from the stream, so they would bypass `MAX_UNPACKED_BYTES`.
        ensure!(
            entry.header().entry_type().is_file(),
            Invalid,
            "this is not a snapshot: {name} is no plain file"
        );
        let mut content = Vec::new();
        entry.read_to_end(&mut content).map_err(unreadable_error)?;
        files.insert(name, content);
    }
    // Read to the end of the stream, because that is where gzip's own checksum is verified.
    let mut rest = tar.into_inner();
    std::io::copy(&mut rest, &mut std::io::sink()).map_err(unreadable_error)?;
    ensure!(
        rest.limit() > 0,
        TooLarge,
        "the snapshot unpacks to over 2 GiB"
    );
    let mut take = |name| {
        files
            .remove(name)
            .ok_or_else(|| damaged_error(format_args!("{name} is missing")))
    };
    let meta = take(META_FILE)?;
    let state = take(STATE_FILE)?;
    let checksums = take(CHECKSUMS_FILE)?;
    for (name, content) in [(META_FILE, &meta), (STATE_FILE, &state)] {
        let line = format!("{}  {name}", sha256_hex(content));
        if !String::from_utf8_lossy(&checksums)
            .lines()
            .any(|listed| listed == line)
        {
            return Err(damaged_error(format_args!(
                "{name} does not match its checksum"
            )));
        }
    }
    let meta: Meta = serde_json::from_slice(&meta).map_err(unreadable_error)?;
    Ok((meta.index, state.into()))
}

fn damaged_error(cause: impl fmt::Display) -> Error {
    error!(Invalid, "the snapshot is damaged or cut short: {cause}")
}

/// Returns a generic error in place of a parser's error. The parser's message could quote the file,
/// and the file contains private keys.
fn unreadable_error<E>(_: E) -> Error {
    damaged_error("it cannot be unpacked")
}

impl fmt::Debug for Archive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Archive")
            .field("index", &self.index)
            .field("bytes", &self.bytes.len())
            .finish()
    }
}
