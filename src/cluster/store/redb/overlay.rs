//! A copy-on-write backend for redb: it reads from a file, but keeps all writes in memory.
//!
//! redb writes to any file that it opens. The overlay lets `disk::verify_and_read` check a database
//! file without changing it.

use std::{
    fmt,
    fs::File,
    io,
    io::{Read, Seek, SeekFrom},
};

use parking_lot::Mutex;
use redb::{BackendError, StorageBackend};

/// A file as it would be if redb's writes had been applied to it.
pub(super) struct Overlay(Mutex<OverlayState>);

struct OverlayState {
    file: File,
    /// The length that redb sees.
    length: u64,
    /// The shortest that `length` has been. Only the bytes before this offset are read from the
    /// file. Later bytes read as zeros unless they have been written.
    intact_length: u64,
    /// The offset and data of each write, oldest first. Opening and closing a database makes only a
    /// few writes, so a list is enough.
    writes: Vec<(u64, Vec<u8>)>,
}

impl Overlay {
    pub(super) fn new(file: File, length: u64) -> Self {
        Self(Mutex::new(OverlayState {
            file,
            length,
            intact_length: length,
            writes: Vec::new(),
        }))
    }
}

impl StorageBackend for Overlay {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.0.lock().length)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let mut state = self.0.lock();
        if clamped_distance(offset, state.length, out.len()) < out.len() {
            return Err(
                io::Error::new(io::ErrorKind::UnexpectedEof, "the file is cut short").into(),
            );
        }
        let (from_file, zeros) =
            out.split_at_mut(clamped_distance(offset, state.intact_length, out.len()));
        state.file.seek(SeekFrom::Start(offset))?;
        state.file.read_exact(from_file)?;
        zeros.fill(0);
        // Copy the part of each write that overlaps the requested range.
        for (start, written) in &state.writes {
            let source = &written[clamped_distance(*start, offset, written.len())..];
            let skipped = clamped_distance(offset, *start, out.len());
            let overlap = source.len().min(out.len() - skipped);
            out[skipped..][..overlap].copy_from_slice(&source[..overlap]);
        }
        Ok(())
    }

    fn set_len(&self, length: u64) -> Result<(), BackendError> {
        let mut state = self.0.lock();
        state.length = length;
        state.intact_length = state.intact_length.min(length);
        for (start, written) in &mut state.writes {
            written.truncate(clamped_distance(*start, length, written.len()));
        }
        Ok(())
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        self.0.lock().writes.push((offset, data.to_vec()));
        Ok(())
    }
}

/// Returns the number of bytes from `start` to `end`, clamped to `0..=max`.
fn clamped_distance(start: u64, end: u64, max: usize) -> usize {
    usize::try_from(end.saturating_sub(start)).map_or(max, |bytes| bytes.min(max))
}

impl fmt::Debug for Overlay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Overlay").finish_non_exhaustive()
    }
}
