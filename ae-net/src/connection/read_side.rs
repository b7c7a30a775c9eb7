//! The state of the direction from the peer to the application.

use std::collections::TryReserveError;

use super::buffer_manager::BufferManager;
use super::input::{InputBuffer, READ_SIZE};

/// A read of at least this length marks the connection as a bulk transfer.
pub(crate) const MIN_BULK_LEN: usize = 16 << 10;

/// The number of consecutive shorter reads, such as a reply's header and trailer, that end a bulk transfer.
const MAX_SHORT_READS: u8 = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum ReadState {
    /// A read would block.
    #[default]
    Blocked,
    Readable,
    /// EOF has been read, and the application has yet to be notified.
    Eof,
    EofReported,
    /// The connection has failed, and the socket holds no more input.
    Failed,
}

/// Whether input is buffered while unsent replies keep it from being delivered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum ReadAhead {
    #[default]
    Off,
    /// The peer has stalled, but half of the memory budget is in use.
    Denied,
    /// The peer has stalled, perhaps because it cannot read until it has written.
    On,
}

#[derive(Debug, Default)]
pub(super) struct ReadSide {
    /// Empty only during a read.
    input: Option<Box<InputBuffer>>,
    state: ReadState,
    read_ahead: ReadAhead,
    /// The buffer holds input that the consumer has not examined.
    has_new_input: bool,
    is_paused: bool,
    /// The socket is no longer read, although the peer may send more.
    is_stopped: bool,
    /// An error has been consumed that no FIN preceded, so a read that returns 0 is not EOF.
    is_reset: bool,
    /// How many more short reads end the bulk transfer, or 0 if there is none.
    bulk_countdown: u8,
}

impl ReadSide {
    #[inline]
    pub(super) fn state(&self) -> ReadState {
        self.state
    }

    #[inline]
    pub(super) fn set_state(&mut self, state: ReadState) {
        self.state = state;
    }

    #[inline]
    pub(super) fn mark_readable(&mut self) {
        if self.state == ReadState::Blocked {
            self.state = ReadState::Readable;
        }
    }

    /// Returns `true` once the socket can yield no more input.
    #[inline]
    pub(super) fn is_exhausted(&self) -> bool {
        !matches!(self.state, ReadState::Blocked | ReadState::Readable)
    }

    pub(super) fn is_reset(&self) -> bool {
        self.is_reset
    }

    pub(super) fn mark_reset(&mut self) {
        self.is_reset = true;
    }

    /// Abandons the input that the socket may still hold.
    pub(super) fn mark_failed(&mut self) {
        if !self.is_exhausted() {
            self.state = ReadState::Failed;
        }
    }

    #[inline]
    pub(super) fn bytes(&self) -> &[u8] {
        match &self.input {
            Some(input) => input,
            None => &[],
        }
    }

    #[inline]
    pub(super) fn has_input(&self) -> bool {
        self.input.is_some()
    }

    #[inline]
    pub(super) fn has_new_input(&self) -> bool {
        self.has_new_input
    }

    /// The length of the incomplete message that the consumer is waiting to complete.
    pub(super) fn incomplete_len(&self) -> usize {
        self.input.as_ref().map_or(0, |input| input.examined_len())
    }

    /// Records that the consumer has examined all input, and needs more.
    pub(super) fn mark_examined(&mut self) {
        self.has_new_input = false;
        if let Some(input) = &mut self.input {
            input.mark_examined();
        }
    }

    #[inline]
    pub(super) fn is_paused(&self) -> bool {
        self.is_paused
    }

    pub(super) fn pause(&mut self) {
        self.is_paused = true;
    }

    /// Buffered input counts as new again.
    pub(super) fn resume(&mut self) {
        self.is_paused = false;
        self.has_new_input = self.input.is_some();
    }

    #[inline]
    pub(super) fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    pub(super) fn set_stopped(&mut self, is_stopped: bool) {
        self.is_stopped = is_stopped;
    }

    #[inline]
    pub(super) fn read_ahead(&self) -> ReadAhead {
        self.read_ahead
    }

    pub(super) fn set_read_ahead(&mut self, read_ahead: ReadAhead) {
        self.read_ahead = read_ahead;
    }

    #[inline]
    pub(super) fn is_bulk(&self) -> bool {
        self.bulk_countdown > 0
    }

    #[inline]
    pub(super) fn record_read_len(&mut self, len: usize) {
        self.bulk_countdown = if len >= MIN_BULK_LEN {
            MAX_SHORT_READS
        } else {
            self.bulk_countdown.saturating_sub(1)
        };
    }

    /// Returns the input in a buffer with enough capacity for a read. [`end_append`](Self::end_append) must follow.
    #[inline]
    pub(super) fn begin_append(
        &mut self,
        buffers: &mut BufferManager,
    ) -> Result<&mut InputBuffer, TryReserveError> {
        if let Some(compact) = self.input.take_if(|input| input.capacity() < READ_SIZE / 2) {
            let result = self.input.insert(buffers.acquire_input()).copy_from(&compact);
            buffers.release_input(compact);
            result?;
        }
        Ok(self.input.get_or_insert_with(|| buffers.acquire_input()))
    }

    /// Takes back the vector that was moved out of the buffer from [`begin_append`](Self::begin_append).
    #[inline]
    pub(super) fn restore_vec(&mut self, vec: Vec<u8>) {
        self.input.as_mut().expect("a read is in progress").restore_vec(vec);
    }

    #[inline]
    pub(super) fn end_append(&mut self, has_appended: bool, buffers: &mut BufferManager) {
        self.has_new_input |= has_appended;
        self.update_charge(buffers);
    }

    /// Moves the buffer out to the consumer.
    #[inline]
    pub(super) fn take_input(&mut self, buffers: &mut BufferManager) -> Option<Box<InputBuffer>> {
        let mut input = self.input.take()?;
        input.discharge(buffers.usage_mut());
        self.has_new_input = false;
        Some(input)
    }

    /// Takes back the buffer from [`take_input`](Self::take_input), ahead of any input that has arrived since.
    #[inline]
    pub(super) fn restore_input(
        &mut self,
        input: Box<InputBuffer>,
        is_new: bool,
        buffers: &mut BufferManager,
    ) {
        if self.input.is_some() {
            self.push_front(&input, buffers);
            buffers.release_input(input);
        } else {
            self.input = Some(input);
            self.end_append(is_new, buffers);
        }
    }

    fn push_front(&mut self, bytes: &[u8], buffers: &mut BufferManager) {
        self.input.get_or_insert_default().push_front(bytes);
        self.end_append(true, buffers);
    }

    #[inline]
    pub(super) fn consume(&mut self, count: usize, buffers: &mut BufferManager) {
        if let Some(input) = &mut self.input {
            input.consume(count.min(input.len()));
            self.end_append(true, buffers);
        }
    }

    pub(super) fn discard_input(&mut self, buffers: &mut BufferManager) {
        if let Some(input) = self.input.take() {
            buffers.release_input(input);
        }
        self.has_new_input = false;
    }

    /// Moves input that has to wait out of an oversized buffer.
    #[inline]
    pub(super) fn compact_input(&mut self, buffers: &mut BufferManager) {
        if let Some(input) = &mut self.input
            && let Some(compact) = input.to_compact()
        {
            buffers.release_input(std::mem::replace(input, Box::new(compact)));
            self.update_charge(buffers);
        }
    }

    /// Charges the buffer to the memory budget, or releases it if it is empty.
    #[inline]
    fn update_charge(&mut self, buffers: &mut BufferManager) {
        match &mut self.input {
            Some(input) if !input.is_empty() => input.charge(buffers.usage_mut()),
            _ => self.discard_input(buffers),
        }
    }
}
