//! Copy buffers. A connection holds one only while it has bytes in flight.

use std::cell::RefCell;

const SIZES: [usize; 4] = [4 << 10, 16 << 10, 64 << 10, 256 << 10];
/// Of each size, on each thread.
const MAX_SPARE: usize = 4;

thread_local! {
    /// By thread, so that taking and returning one needs no lock, and finds it still in the cache.
    static SPARE: RefCell<[Vec<Box<[u8]>>; SIZES.len()]> = RefCell::default();
}

/// Which size a flow uses, going by what it has been carrying.
#[derive(Clone, Copy, Default)]
pub(super) struct BufferSize(usize);

pub(super) struct Buffer {
    pub(super) bytes: Box<[u8]>,
    size: BufferSize,
}

impl BufferSize {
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

    /// Up after a read that filled the buffer, and down after one that hardly used it.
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
