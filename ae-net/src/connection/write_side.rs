//! The state of the direction from the application to the peer.

use std::collections::TryReserveError;
use std::ops::Range;

use bytes::Bytes;

use super::buffer_manager::BufferManager;
use super::output::{OutputQueue, QueuedFile};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum WriteState {
    #[default]
    Open,
    /// It accepts no more. FIN follows the queued output, after `close_notify` if `is_graceful`.
    Sealed { is_graceful: bool },
    /// FIN has been sent.
    FinSent,
    /// The application has abandoned a message. A reset follows once the peer has received the queued output.
    Truncated,
    /// The connection has failed or been aborted, and the peer must see a reset.
    Broken,
}

#[derive(Debug, Default)]
pub(super) struct WriteSide {
    /// The queue is never empty.
    output: Option<Box<OutputQueue>>,
    /// The number of replies that the application has deferred.
    pending_reply_count: u32,
    state: WriteState,
    /// The socket accepted less than it was offered, and has not been writable since.
    is_blocked: bool,
    /// Bytes that the application sent will never reach the peer.
    has_lost_output: bool,
}

impl WriteSide {
    #[inline]
    pub(super) fn state(&self) -> WriteState {
        self.state
    }

    #[inline]
    pub(super) fn is_open(&self) -> bool {
        self.state == WriteState::Open
    }

    #[inline]
    pub(super) fn is_sealed(&self) -> bool {
        matches!(self.state, WriteState::Sealed { .. })
    }

    pub(super) fn seal(&mut self, is_graceful: bool) {
        if self.is_open() {
            self.state = WriteState::Sealed { is_graceful };
        }
    }

    pub(super) fn mark_fin_sent(&mut self) {
        self.state = WriteState::FinSent;
    }

    pub(super) fn truncate(&mut self) {
        if self.is_open() {
            self.state = WriteState::Truncated;
        }
    }

    pub(super) fn mark_broken(&mut self, buffers: &mut BufferManager) {
        if let Some(output) = self.output.take() {
            buffers.release_output(output);
            self.has_lost_output = true;
        }
        self.state = WriteState::Broken;
        self.is_blocked = false;
    }

    #[inline]
    pub(super) fn is_blocked(&self) -> bool {
        self.is_blocked
    }

    #[inline]
    pub(super) fn set_blocked(&mut self, is_blocked: bool) {
        self.is_blocked = is_blocked;
    }

    pub(super) fn has_lost_output(&self) -> bool {
        self.has_lost_output
    }

    pub(super) fn record_lost_output(&mut self) {
        self.has_lost_output = true;
    }

    #[inline]
    pub(super) fn has_pending_reply(&self) -> bool {
        self.pending_reply_count > 0
    }

    pub(super) fn defer_reply(&mut self) {
        self.pending_reply_count += 1;
    }

    pub(super) fn complete_reply(&mut self) {
        self.pending_reply_count = self.pending_reply_count.saturating_sub(1);
    }

    #[inline]
    pub(super) fn output(&self) -> Option<&OutputQueue> {
        self.output.as_deref()
    }

    #[inline]
    pub(super) fn has_output(&self) -> bool {
        self.output.is_some()
    }

    #[inline]
    pub(super) fn len_in_memory(&self) -> usize {
        self.output().map_or(0, OutputQueue::len_in_memory)
    }

    pub(super) fn has_file(&self) -> bool {
        self.output().is_some_and(|output| output.file_count() > 0)
    }

    #[inline]
    pub(super) fn push(
        &mut self,
        bytes: &[u8],
        owner: Option<&Bytes>,
        is_reply: bool,
        buffers: &mut BufferManager,
    ) -> Result<(), TryReserveError> {
        let output = self.output.get_or_insert_with(|| buffers.acquire_output());
        output.push(bytes, owner, is_reply, buffers.usage_mut())
    }

    pub(super) fn push_file(
        &mut self,
        file: QueuedFile,
        range: Range<u64>,
        is_reply: bool,
        buffers: &mut BufferManager,
    ) {
        let output = self.output.get_or_insert_with(|| buffers.acquire_output());
        output.push_file(file, range, is_reply, buffers.usage_mut());
    }

    pub(super) fn load_file_contents(&mut self, contents: Bytes, buffers: &mut BufferManager) {
        if let Some(output) = &mut self.output {
            output.load_file_contents(contents, buffers.usage_mut());
        }
    }

    /// Drops `count` bytes, which the kernel has accepted, from the queue.
    #[inline]
    pub(super) fn advance(&mut self, count: usize, buffers: &mut BufferManager) {
        buffers.advance_output(&mut self.output, count as u64);
    }
}
