//! A file that redb may write to without changing it: the writes stay in memory.

use std::{
    fmt,
    fs::File,
    io,
    io::{Read, Seek, SeekFrom},
};

use parking_lot::Mutex;
use redb::{BackendError, StorageBackend};

pub(super) struct Overlay(Mutex<OverlayState>);

struct OverlayState {
    file: File,
    length: u64,
    /// How much of the file has never been cut off.
    intact_length: u64,
    /// Oldest first, with their offsets. Opening and closing a database makes only a few.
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

/// The number of bytes from `start` up to `end`, between zero and `max`.
fn clamped_distance(start: u64, end: u64, max: usize) -> usize {
    usize::try_from(end.saturating_sub(start)).map_or(max, |bytes| bytes.min(max))
}

impl fmt::Debug for Overlay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Overlay").finish_non_exhaustive()
    }
}
