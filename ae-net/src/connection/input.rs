//! A connection's unconsumed input, and the view of it that a data callback receives.

use std::cell::Cell;
use std::collections::TryReserveError;
use std::mem;
use std::ops::Deref;

use super::byte_queue::ByteQueue;
use super::memory_usage::MemoryUsage;

/// The length of an ordinary read.
pub(super) const READ_SIZE: usize = 64 << 10;

/// The bytes that have been received and not yet consumed. It derefs to `[u8]`.
#[derive(Debug)]
pub struct Input<'a> {
    bytes: &'a [u8],
    examined_len: usize,
    searched_len: Cell<usize>,
}

impl<'a> Input<'a> {
    /// Returns the first line, including its `\n`, if it is complete. A long line that arrives in chunks is
    /// searched only once.
    #[inline]
    #[must_use]
    #[doc(alias = "read_line")]
    pub fn line(&self) -> Option<&'a [u8]> {
        let start = self.searched_len.get();
        let newline = memchr::memchr(b'\n', &self.bytes[start..]).map(|offset| start + offset);
        self.searched_len.set(newline.unwrap_or(self.bytes.len()));
        Some(&self.bytes[..=newline?])
    }

    /// Returns how many of these bytes the previous call received, if that call returned 0, and otherwise 0.
    ///
    /// A parser that resumes its search for the end of a message at this offset takes linear time.
    #[inline]
    #[must_use]
    #[doc(alias = "examined_len")]
    pub fn seen(&self) -> usize {
        self.examined_len
    }
}

impl Deref for Input<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.bytes
    }
}

impl AsRef<[u8]> for Input<'_> {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self.bytes
    }
}

#[derive(Debug, Default)]
pub(crate) struct InputBuffer {
    bytes: ByteQueue,
    /// The length of the prefix that the consumer has examined and found to be an incomplete message.
    examined_len: usize,
    /// The length of a prefix that is known to have no newline.
    searched_len: usize,
    charged_len: usize,
}

impl InputBuffer {
    /// Passes up to `max_len` bytes to `callback`, and consumes as many as it returns. Returns that count.
    ///
    /// # Panics
    /// `callback` returns more than the length of its input.
    #[inline]
    pub(crate) fn deliver(
        &mut self,
        max_len: usize,
        callback: impl FnOnce(&Input<'_>) -> usize,
    ) -> usize {
        let bytes = &self.bytes[..self.len().min(max_len)];
        let input = Input {
            bytes,
            examined_len: self.examined_len,
            searched_len: self.searched_len.into(),
        };
        let count = callback(&input);
        let len = input.len();
        assert!(count <= len, "the data callback consumed {count} bytes of {len}");
        if count == 0 {
            self.searched_len = input.searched_len.get();
            self.examined_len = len;
        } else {
            self.consume(count);
        }
        count
    }

    #[inline]
    pub(crate) fn consume(&mut self, count: usize) {
        self.examined_len = 0;
        self.searched_len = 0;
        self.bytes.advance(count);
    }

    #[inline]
    pub(super) fn examined_len(&self) -> usize {
        self.examined_len
    }

    /// Records that the entire buffer is an incomplete message.
    pub(super) fn mark_examined(&mut self) {
        self.examined_len = self.len();
    }

    pub(super) fn push(&mut self, bytes: &[u8]) -> Result<(), TryReserveError> {
        self.bytes.push(bytes)
    }

    pub(crate) fn push_front(&mut self, bytes: &[u8]) {
        self.examined_len = 0;
        self.searched_len = 0;
        self.bytes.push_front(bytes);
    }

    #[inline]
    pub(super) fn capacity(&self) -> usize {
        self.bytes.capacity()
    }

    /// Moves the vector out for a read of up to `max_len` bytes, and returns it with the length that fits. The
    /// buffer is unusable until [`restore_vec`](Self::restore_vec).
    #[inline]
    pub(super) fn take_vec(&mut self, max_len: usize) -> Result<(Vec<u8>, usize), TryReserveError> {
        if self.bytes.spare_capacity() < max_len.min(READ_SIZE / 2) {
            // Even a short read gets a full-size buffer, so that the pool can reuse it.
            self.bytes.reserve(max_len.max(READ_SIZE))?;
        }
        let read_len = max_len.min(self.bytes.spare_capacity());
        Ok((mem::take(self.bytes.as_mut_vec()), read_len))
    }

    #[inline]
    pub(super) fn restore_vec(&mut self, vec: Vec<u8>) {
        *self.bytes.as_mut_vec() = vec;
    }

    /// Copies `other` into this buffer, which must be empty.
    pub(super) fn copy_from(&mut self, other: &Self) -> Result<(), TryReserveError> {
        self.examined_len = other.examined_len;
        self.searched_len = other.searched_len;
        self.push(other)
    }

    /// Returns a copy without spare capacity if the buffer is oversized.
    pub(super) fn to_compact(&self) -> Option<Self> {
        Some(Self { bytes: self.bytes.to_compact()?, charged_len: 0, ..*self })
    }

    #[inline]
    pub(super) fn charge(&mut self, usage: &mut MemoryUsage) {
        usage.charge(&mut self.charged_len, self.bytes.memory_cost());
    }

    #[inline]
    pub(super) fn discharge(&mut self, usage: &mut MemoryUsage) {
        usage.charge(&mut self.charged_len, 0);
    }

    #[inline]
    pub(super) fn clear(&mut self, usage: &mut MemoryUsage) {
        self.discharge(usage);
        self.bytes.clear();
        self.examined_len = 0;
        self.searched_len = 0;
    }
}

impl Deref for InputBuffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}
