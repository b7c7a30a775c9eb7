//! A connection whose input is passed to another connection, perhaps without entering the process.

use super::buffer_manager::BufferManager;
use super::events::EventKind;
use super::lifecycle::Phase;
use super::limits::Consumer;
use super::read_side::ReadState;
use super::state_machine::Connection;

impl Connection {
    /// Redirects its events to the relay, starting with all of its buffered input.
    pub(crate) fn begin_relay(&mut self, buffers: &mut BufferManager) {
        let limits = self.limits_mut();
        limits.consumer = Consumer::Relay;
        limits.reports_drained = true;
        // The relay's high watermark limits the output, and a peer that is slow to read may still write.
        limits.max_output_len = usize::MAX;
        limits.output_high_watermark = None;
        limits.message_timeout = None;
        self.read.resume();
        self.record_progress();
        if self.phase() == Phase::Open && self.read.state() == ReadState::Failed {
            // A stream stays open for writing after its input has been truncated, but a relay must not.
            self.handle_error(self.get_close_error(), buffers);
        }
    }

    /// Returns `true` if the peer's EOF has been dispatched.
    pub(crate) fn has_reported_eof(&self) -> bool {
        self.read.state() == ReadState::EofReported
    }

    fn is_open_and_plain(&self) -> bool {
        // The open callback may have something to send first.
        self.phase() == Phase::Open
            && !self.lifecycle.events.contains(EventKind::Opened)
            && !self.is_encrypted()
    }

    /// Returns `true` if its next input may go directly to another socket. Splicing makes a short request cost an
    /// eighth more, so it is used only for a bulk transfer.
    #[inline]
    pub(crate) fn may_splice_from(&self) -> bool {
        self.is_relayed()
            && self.read.is_bulk()
            && !self.read.has_input()
            && !self.read.is_paused()
            && self.wants_to_read()
            && self.is_open_and_plain()
    }

    /// Returns `true` if another socket's input may go directly to this connection's socket.
    pub(crate) fn may_splice_to(&self) -> bool {
        self.is_open_and_plain() && !self.write.has_output() && self.write.is_open()
    }

    pub(crate) fn handle_spliced_from(&mut self, count: usize, is_receiver_full: bool) {
        self.read.record_read_len(count);
        self.read.set_state(ReadState::Blocked);
        if is_receiver_full {
            self.read.pause();
        }
        self.record_progress();
    }

    /// The socket has accepted `sent_len` bytes, and not the `remainder`.
    pub(crate) fn handle_spliced_to(
        &mut self,
        sent_len: usize,
        remainder: &[u8],
        buffers: &mut BufferManager,
    ) {
        self.handle_write_result(sent_len + remainder.len(), Ok(sent_len), buffers);
        self.send(remainder, None, buffers);
    }
}
