//! Reusable copy buffers in several sizes. A connection holds a buffer only while it has bytes in
//! flight.

use std::{
    cell::RefCell,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

/// The buffer sizes in bytes, in increasing order.
const SIZES: [usize; 4] = [4 << 10, 16 << 10, 64 << 10, 256 << 10];
/// The most spare buffers of each size that one thread keeps.
const MAX_SPARE: usize = 4;

/// The most buffers of the largest size that the process's connections hold at once. A connection
/// whose reader has stalled keeps its buffer, so further connections make do with the next size.
const MAX_LARGEST_IN_USE: usize = 32;
const LARGEST: usize = SIZES.len() - 1;

static LARGEST_IN_USE: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// The spare buffers of each size. They are per thread, so that taking and returning a buffer
    /// needs no lock, and the buffer is likely to be in the CPU cache.
    static SPARE: RefCell<[Vec<Box<[u8]>>; SIZES.len()]> = RefCell::default();
}

/// An index into [`SIZES`]. Each direction of a connection adapts its size to its recent reads.
#[derive(Clone, Copy, Default)]
pub(super) struct BufferSize(usize);

/// A buffer that returns to the thread's spares when it is dropped.
pub(super) struct Buffer {
    pub(super) bytes: Box<[u8]>,
    size: BufferSize,
}

impl BufferSize {
    /// Returns a buffer of this size, or a smaller one if too many of the largest are in use.
    pub(super) fn take(self) -> Buffer {
        let add_one = |in_use| (in_use < MAX_LARGEST_IN_USE).then_some(in_use + 1);
        if self.0 == LARGEST
            && LARGEST_IN_USE
                .fetch_update(Relaxed, Relaxed, add_one)
                .is_err()
        {
            return Self(LARGEST - 1).take();
        }
        let spare = SPARE
            .try_with(|spare| spare.borrow_mut()[self.0].pop())
            .ok()
            .flatten();
        Buffer {
            bytes: spare.unwrap_or_else(|| vec![0; SIZES[self.0]].into()),
            size: self,
        }
    }

    /// Returns the size for the next read: larger after a read that filled the buffer, and smaller
    /// after a read that used very little of it.
    pub(super) fn after_reading(self, filled: usize) -> Self {
        match SIZES[self.0] {
            size if filled == size => Self((self.0 + 1).min(LARGEST)),
            size if filled < size / 16 => Self(self.0.saturating_sub(1)),
            _ => self,
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.size.0 == LARGEST {
            LARGEST_IN_USE.fetch_sub(1, Relaxed);
        }
        _ = SPARE.try_with(|spare| {
            let spare = &mut spare.borrow_mut()[self.size.0];
            if spare.len() < MAX_SPARE {
                spare.push(std::mem::take(&mut self.bytes));
            }
        });
    }
}
