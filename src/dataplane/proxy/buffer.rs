//! Reusable copy buffers in several sizes. A connection holds a buffer only while it has bytes in
//! flight.

use std::cell::RefCell;

/// The buffer sizes in bytes, in increasing order.
const SIZES: [usize; 4] = [4 << 10, 16 << 10, 64 << 10, 256 << 10];
/// The most spare buffers of each size that one thread keeps.
const MAX_SPARE: usize = 4;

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
    /// Returns a spare buffer of this size, or allocates one.
    pub(super) fn take(self) -> Buffer {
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
            size if filled == size => Self((self.0 + 1).min(SIZES.len() - 1)),
            size if filled < size / 16 => Self(self.0.saturating_sub(1)),
            _ => self,
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        _ = SPARE.try_with(|spare| {
            let spare = &mut spare.borrow_mut()[self.size.0];
            if spare.len() < MAX_SPARE {
                spare.push(std::mem::take(&mut self.bytes));
            }
        });
    }
}
