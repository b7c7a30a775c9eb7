//! One direction of a TCP connection: its bytes, and the state of its sender and its receiver.
//!
//! The SYN has sequence number 0, each byte takes one number, and so does the FIN. The bytes stay here until
//! they are read, so a segment carries only numbers.

use std::io::IoSlice;
use std::mem;
use std::ops::Range;

use bytes::{Buf, BytesMut};
use fastrand::Rng;

use super::tls_masking::{UncountedBytes, is_in_handshake};
use crate::random::RngExt;

/// A kernel accepts this much of any write to a socket with capacity, even under memory pressure.
const MIN_WRITE_LEN: usize = 4096;

/// The payload of an Ethernet frame. The ACK of less than this is delayed.
const DELAYED_ACK_THRESHOLD: u64 = 1448;

#[derive(Debug, Default)]
pub(super) struct Flow {
    /// The bytes that have been written and not yet read.
    bytes: BytesMut,
    uncounted_bytes: UncountedBytes,
    send_buffer_size: u64,
    receive_buffer_size: u64,

    // The sender's state. Each `_end` is the sequence number after the last of its kind.
    written_end: u64,
    sent_end: u64,
    acknowledged_end: u64,
    window_end: u64,
    has_fin: bool,

    // The receiver's state.
    received_end: u64,
    read_end: u64,
    readable_len: usize,
    last_ack: Ack,
}

/// TCP's acknowledgement number, and the sequence number at which the receive window ends.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Ack {
    received_end: u64,
    window_end: u64,
}

impl Flow {
    pub(super) fn new(send_buffer_size: u64, receive_buffer_size: u64) -> Self {
        Self {
            send_buffer_size,
            receive_buffer_size,
            written_end: 1,
            window_end: 1,
            read_end: 1,
            ..Self::default()
        }
    }

    /// Completes the handshake without segments, as a Unix socket's connect does.
    pub(super) fn establish(&mut self) {
        let syn = self.take_sendable();
        self.receive(syn);
        let ack = self.create_ack();
        self.acknowledge(ack);
    }

    fn send_capacity(&self) -> u64 {
        self.send_buffer_size.saturating_sub(self.written_end - self.acknowledged_end)
    }

    pub(super) fn is_writable(&self) -> bool {
        self.has_fin || self.send_capacity() >= self.send_buffer_size / 3
    }

    /// Accepts as many bytes as fit, or at random fewer. Returns their sequence numbers, and those bytes.
    pub(super) fn write(
        &mut self,
        slices: &[IoSlice<'_>],
        is_masked: bool,
        rng: &mut Rng,
    ) -> (Range<u64>, &[u8]) {
        let first_number = self.written_end;
        let mut len: usize = slices.iter().map(|slice| slice.len()).sum();
        if is_masked && is_in_handshake(first_number) {
            self.written_end += self.uncounted_bytes.count_write(first_number, len) as u64;
        } else {
            len = len.min(self.send_capacity() as usize);
            if len > MIN_WRITE_LEN && rng.one_in(8) {
                len = rng.usize(MIN_WRITE_LEN..len);
            }
            self.written_end += len as u64;
        }
        let offset = self.bytes.len();
        for slice in slices {
            let remaining_len = offset + len - self.bytes.len();
            self.bytes.extend_from_slice(&slice[..slice.len().min(remaining_len)]);
        }
        (first_number..self.written_end, &self.bytes[offset..])
    }

    pub(super) fn has_no_output(&self) -> bool {
        self.written_end == 1
    }

    /// Queues the FIN and returns its sequence range, unless it has been queued already.
    pub(super) fn queue_fin(&mut self) -> Option<Range<u64>> {
        if mem::replace(&mut self.has_fin, true) {
            return None;
        }
        self.written_end += 1;
        Some(self.written_end - 1..self.written_end)
    }

    pub(super) fn has_fin(&self) -> bool {
        self.has_fin
    }

    /// The sequence number after the last byte.
    fn data_end(&self) -> u64 {
        self.written_end - u64::from(self.has_fin)
    }

    /// Returns the sequence range that may be sent now, and counts it as sent.
    pub(super) fn take_sendable(&mut self) -> Range<u64> {
        let fits_window = self.window_end >= self.data_end();
        let end = if fits_window { self.written_end } else { self.window_end };
        mem::replace(&mut self.sent_end, end)..end
    }

    pub(super) fn ignore_window(&mut self) {
        self.window_end = self.window_end.max(self.written_end);
    }

    /// Marks all that is unacknowledged for retransmission.
    pub(super) fn rewind(&mut self) {
        self.sent_end = self.acknowledged_end;
    }

    /// Returns `true` if `ack` acknowledges more, or opens the window further.
    pub(super) fn acknowledge(&mut self, ack: Ack) -> bool {
        let is_progress =
            ack.received_end > self.acknowledged_end || ack.window_end > self.window_end;
        self.acknowledged_end = self.acknowledged_end.max(ack.received_end);
        self.window_end = self.window_end.max(ack.window_end);
        is_progress
    }

    pub(super) fn is_in_flight(&self) -> bool {
        self.sent_end > self.acknowledged_end
    }

    pub(super) fn has_unacknowledged(&self) -> bool {
        self.written_end > self.acknowledged_end
    }

    pub(super) fn is_syn_acknowledged(&self) -> bool {
        self.acknowledged_end > 0
    }

    pub(super) fn undelivered_len(&self) -> u64 {
        self.data_end().saturating_sub(self.acknowledged_end.max(1))
    }

    /// Receives a segment. One that follows a gap is dropped, and is retransmitted with what was lost.
    /// Returns `true` if its ACK may be delayed, because it has only a few bytes.
    pub(super) fn receive(&mut self, sequence: Range<u64>) -> bool {
        if !sequence.contains(&self.received_end) {
            return false;
        }
        let new_len = sequence.end.min(self.data_end()).saturating_sub(self.received_end.max(1));
        self.readable_len += new_len as usize + self.uncounted_bytes.take_received(sequence.end);
        self.received_end = sequence.end;
        let has_only_data = sequence.start > 0 && sequence.end <= self.data_end();
        has_only_data && self.received_end - self.last_ack.received_end < DELAYED_ACK_THRESHOLD
    }

    pub(super) fn has_received_syn(&self) -> bool {
        self.received_end > 0
    }

    /// The sequence range of the FIN, once it has been received.
    pub(super) fn received_fin(&self) -> Option<Range<u64>> {
        let is_received = self.has_fin && self.received_end == self.written_end;
        is_received.then(|| self.written_end - 1..self.written_end)
    }

    pub(super) fn readable_len(&self) -> usize {
        self.readable_len
    }

    /// Passes up to `max_len` bytes and their sequence range to `consume`, and removes them.
    pub(super) fn read(
        &mut self,
        max_len: usize,
        consume: impl FnOnce(Range<u64>, &[u8]),
    ) -> usize {
        let len = self.readable_len.min(max_len);
        self.readable_len -= len;
        let unread_start =
            self.received_end.min(self.data_end()).saturating_sub(self.readable_len as u64);
        let read_start = self.read_end;
        self.read_end = read_start.max(unread_start);
        consume(read_start..self.read_end, &self.bytes[..len]);
        self.bytes.advance(len);
        if self.bytes.is_empty() && self.bytes.try_reclaim(MIN_WRITE_LEN) {
            // An idle connection keeps no large buffer.
            self.bytes = BytesMut::new();
        }
        len
    }

    /// Returns `true` if reads have opened the window enough to justify a segment.
    pub(super) fn needs_window_update(&self) -> bool {
        let growth = self.read_end + self.receive_buffer_size - self.last_ack.window_end;
        growth >= self.receive_buffer_size / 4
    }

    pub(super) fn create_ack(&mut self) -> Ack {
        let window_end = self.read_end + self.receive_buffer_size;
        self.last_ack = Ack { received_end: self.received_end, window_end };
        self.last_ack
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write_zeros(flow: &mut Flow, len: usize) -> Range<u64> {
        flow.write(&[IoSlice::new(&vec![0; len])], false, &mut Rng::with_seed(0)).0
    }

    /// Its SYN is acknowledged, and its buffers hold 8,000 bytes.
    fn create_established_flow() -> Flow {
        let mut flow = Flow::new(8000, 8000);
        let syn = flow.take_sendable();
        assert!(flow.is_in_flight() && !flow.has_received_syn());
        assert!(!flow.receive(syn), "the ACK of a SYN must not be delayed");
        let ack = flow.create_ack();
        assert!(flow.acknowledge(ack) && !flow.acknowledge(ack) && !flow.is_in_flight());
        flow
    }

    #[test]
    fn ack_is_delayed_only_for_a_small_segment_without_fin() {
        for (len, has_fin, is_delayed) in
            [(1447, false, true), (1448, false, false), (1, true, false)]
        {
            let mut flow = create_established_flow();
            let earlier_sequence = write_zeros(&mut flow, 2000);
            flow.receive(earlier_sequence);
            flow.create_ack();
            let mut sequence = write_zeros(&mut flow, len);
            if has_fin {
                sequence.end = flow.queue_fin().unwrap().end;
            }
            assert_eq!((flow.receive(sequence), flow.has_fin()), (is_delayed, has_fin));
        }
    }

    #[test]
    fn only_a_masked_handshake_takes_fewer_sequence_numbers_than_bytes() {
        for (is_masked, expected_lens) in [(true, [64, 64, 64, 64, 100]), (false, [100; 5])] {
            let mut flow = create_established_flow();
            for expected_len in expected_lens {
                let (sequence, _) =
                    flow.write(&[IoSlice::new(&[0; 100])], is_masked, &mut Rng::with_seed(0));
                assert_eq!(sequence.end - sequence.start, expected_len);
                flow.receive(sequence);
                assert_eq!(flow.read(usize::MAX, |_, _| {}), 100);
            }
        }
    }

    #[test]
    fn window_update_is_due_once_a_quarter_of_the_buffer_is_read() {
        let mut flow = create_established_flow();
        let sequence = write_zeros(&mut flow, 4000);
        flow.receive(sequence);
        let ack = flow.create_ack();
        flow.acknowledge(ack);
        for (len, is_due) in [(1999, false), (1, true)] {
            flow.read(len, |_, _| {});
            assert_eq!(flow.needs_window_update(), is_due);
        }
        let ack = flow.create_ack();
        assert!(flow.acknowledge(ack));
    }
}
