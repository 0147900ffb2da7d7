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
    intact: u64,
    /// Oldest first, with their offsets. Opening and closing a database makes only a few.
    writes: Vec<(u64, Vec<u8>)>,
}

impl Overlay {
    pub(super) fn new(file: File, length: u64) -> Self {
        Self(Mutex::new(OverlayState {
            file,
            length,
            intact: length,
            writes: Vec::new(),
        }))
    }
}

impl StorageBackend for Overlay {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.0.lock().length)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let mut layers = self.0.lock();
        if span(offset, layers.length, out.len()) < out.len() {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it is cut short").into());
        }
        let (stored, added) = out.split_at_mut(span(offset, layers.intact, out.len()));
        layers.file.seek(SeekFrom::Start(offset))?;
        layers.file.read_exact(stored)?;
        added.fill(0);
        for (start, written) in &layers.writes {
            let source = &written[span(*start, offset, written.len())..];
            let skipped = span(offset, *start, out.len());
            let shared = source.len().min(out.len() - skipped);
            out[skipped..][..shared].copy_from_slice(&source[..shared]);
        }
        Ok(())
    }

    fn set_len(&self, length: u64) -> Result<(), BackendError> {
        let mut layers = self.0.lock();
        layers.length = length;
        layers.intact = layers.intact.min(length);
        for (start, written) in &mut layers.writes {
            written.truncate(span(*start, length, written.len()));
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

/// The number of bytes from `start` up to `end`, between zero and `most`.
fn span(start: u64, end: u64, most: usize) -> usize {
    usize::try_from(end.saturating_sub(start)).map_or(most, |bytes| bytes.min(most))
}

impl fmt::Debug for Overlay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Overlay").finish_non_exhaustive()
    }
}
