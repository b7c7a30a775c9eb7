//! A contiguous FIFO of bytes.

use std::collections::TryReserveError;
use std::mem;
use std::ops::Deref;

/// A queue is oversized when its capacity exceeds its length by more than this factor.
const MAX_CAPACITY_FACTOR: usize = 4;

#[derive(Debug, Default)]
pub(super) struct ByteQueue {
    buffer: Vec<u8>,
    /// The offset in `buffer` of the first queued byte.
    start: usize,
}

impl ByteQueue {
    pub(super) fn with_capacity(capacity: usize) -> Self {
        Self { buffer: Vec::with_capacity(capacity), start: 0 }
    }

    #[inline]
    pub(super) fn capacity(&self) -> usize {
        self.buffer.capacity()
    }

    #[inline]
    pub(super) fn spare_capacity(&self) -> usize {
        self.buffer.capacity() - self.buffer.len()
    }

    /// The underlying vector, for code that appends to it.
    #[inline]
    pub(super) fn as_mut_vec(&mut self) -> &mut Vec<u8> {
        &mut self.buffer
    }

    /// Reserves capacity for `additional` bytes at the back, in amortised constant time for each byte.
    #[inline]
    pub(super) fn reserve(&mut self, additional: usize) -> Result<(), TryReserveError> {
        if self.spare_capacity() >= additional { Ok(()) } else { self.grow(additional) }
    }

    #[cold]
    fn grow(&mut self, additional: usize) -> Result<(), TryReserveError> {
        let half_len = self.len() / 2;
        if self.start >= half_len {
            self.buffer.drain(..mem::take(&mut self.start));
        }
        self.buffer.try_reserve_exact(additional.max(half_len))
    }

    #[inline]
    pub(super) fn push(&mut self, bytes: &[u8]) -> Result<(), TryReserveError> {
        self.reserve(bytes.len())?;
        self.buffer.extend_from_slice(bytes);
        Ok(())
    }

    pub(super) fn push_front(&mut self, bytes: &[u8]) {
        self.buffer.splice(..mem::take(&mut self.start), bytes.iter().copied());
    }

    /// Drops `count` bytes from the front.
    #[inline]
    pub(super) fn advance(&mut self, count: usize) {
        self.start += count;
        if self.start == self.buffer.len() {
            self.clear();
        }
    }

    #[inline]
    pub(super) fn clear(&mut self) {
        self.buffer.clear();
        self.start = 0;
    }

    /// Returns a copy without spare capacity if the queue is oversized.
    pub(super) fn to_compact(&self) -> Option<Self> {
        if !self.is_oversized() {
            return None;
        }
        let mut copy = Self::default();
        copy.push(self).ok()?;
        Some(copy)
    }

    /// The bytes to charge to the memory budget. An oversized queue is about to be compacted, so only its
    /// length counts.
    #[inline]
    pub(super) fn memory_cost(&self) -> usize {
        if self.is_oversized() { self.len() } else { self.capacity() }
    }

    #[inline]
    fn is_oversized(&self) -> bool {
        self.capacity() > self.len().saturating_mul(MAX_CAPACITY_FACTOR)
    }
}

impl Deref for ByteQueue {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.buffer[self.start..]
    }
}
