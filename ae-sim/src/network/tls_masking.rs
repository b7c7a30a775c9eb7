//! Makes TLS repeat on targets without libc hooks, where its entropy cannot follow the seed.
//!
//! There the trace omits the bytes of a connection that begins with a ClientHello. The length of a handshake
//! message also varies, by a few bytes with each signature, so an early write takes a fixed number of sequence
//! numbers.

use std::collections::VecDeque;
use std::io::IoSlice;

/// A write takes at most this many sequence numbers until its flow has passed `HANDSHAKE_END`.
const MAX_COUNTED_LEN: usize = 64;
const HANDSHAKE_END: u64 = 256;

/// What the trace has instead of the bytes.
pub(super) const MASKED_PAYLOAD: &[u8] = b"<TLS>";

/// Returns `true` if a connection whose client begins with `slices` is to be masked.
pub(super) fn should_mask(slices: &[IoSlice<'_>]) -> bool {
    // A handshake record, its version and length, and the header of a ClientHello.
    let is_client_hello =
        |slice: &IoSlice<'_>| matches!(**slice, [22, 3, 1..=3, _, _, 1, 0, _, _, 3, 3, ..]);
    !cfg!(has_hooks) && slices.first().is_some_and(is_client_hello)
}

pub(super) fn is_in_handshake(written_end: u64) -> bool {
    written_end < HANDSHAKE_END
}

/// The bytes of a flow that have no sequence number: for each write, the number that they arrive with, and their
/// length.
#[derive(Debug, Default)]
pub(super) struct UncountedBytes(VecDeque<(u64, usize)>);

impl UncountedBytes {
    /// Returns how many sequence numbers a handshake write of `len` bytes takes from `first_number` on.
    pub(super) fn count_write(&mut self, first_number: u64, len: usize) -> usize {
        if len > MAX_COUNTED_LEN {
            self.0.push_back((first_number + MAX_COUNTED_LEN as u64 - 1, len - MAX_COUNTED_LEN));
        }
        len.min(MAX_COUNTED_LEN)
    }

    /// Removes those that arrive before `received_end`, and returns their length.
    pub(super) fn take_received(&mut self, received_end: u64) -> usize {
        let mut total_len = 0;
        while let Some((_, len)) = self.0.pop_front_if(|(number, _)| *number < received_end) {
            total_len += len;
        }
        total_len
    }
}
