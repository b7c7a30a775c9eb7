//! What the application's calls do to a connection, and the events that its callbacks receive.

use std::io::ErrorKind;
use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;

use super::buffer_manager::BufferManager;
use super::events::{Event, EventKind};
use super::input::InputBuffer;
use super::lifecycle::{Phase, ShutdownState};
use super::output::QueuedFile;
use super::read_side::ReadState;
use super::reason::Reason;
use super::state_machine::Connection;
use super::timers::Timer;
use super::write_side::WriteState;

impl Connection {
    #[cfg(feature = "tls")]
    pub(crate) fn tls_session(&self) -> Option<&super::tls_layer::Tls> {
        self.tls().map(|tls| tls.session())
    }

    /// Queues `bytes`, and returns `true` if they were accepted. Given their `owner`, it can avoid the copy.
    #[inline]
    pub(crate) fn send(
        &mut self,
        bytes: &[u8],
        owner: Option<&Bytes>,
        buffers: &mut BufferManager,
    ) -> bool {
        if bytes.is_empty() {
            return self.accepts_output();
        }
        let max_output_len = self.limits().max_output_len;
        if !self.accepts_output() {
            self.write.record_lost_output();
        } else if bytes.len() > max_output_len.saturating_sub(self.write.len_in_memory()) {
            self.abort(Reason::OutputLimit(max_output_len), buffers);
        } else if self.write.push(bytes, owner, self.is_replying(), buffers).is_err() {
            self.abort(Reason::Error(ErrorKind::OutOfMemory.into()), buffers);
        }
        self.accepts_output()
    }

    /// Queues a `range` of `file`, and returns `true` if it was accepted.
    pub(crate) fn send_file(
        &mut self,
        file: QueuedFile,
        range: Range<u64>,
        buffers: &mut BufferManager,
    ) -> bool {
        if range.is_empty() {
            return self.accepts_output();
        }
        if self.accepts_output() {
            self.write.push_file(file, range, self.is_replying(), buffers);
        } else {
            self.write.record_lost_output();
        }
        self.accepts_output()
    }

    /// Only replies cause back-pressure, and only on an accepted connection, since one endpoint must always read.
    #[inline]
    fn is_replying(&self) -> bool {
        !self.lifecycle.is_outbound()
            && (self.lifecycle.events.running() == Some(EventKind::Input)
                || self.write.has_pending_reply())
    }

    /// Returns `true` if an [`Event::Sent`] will follow.
    pub(crate) fn request_sent_event(&mut self) -> bool {
        self.lifecycle.events.insert(EventKind::Sent);
        !self.is_reported()
    }

    pub(crate) fn set_idle_timeout(&mut self, timeout: Option<Duration>) {
        self.limits_mut().idle_timeout = timeout;
        self.timers.stop(Timer::Idle);
    }

    #[inline]
    pub(crate) fn is_paused(&self) -> bool {
        self.read.is_paused()
    }

    pub(crate) fn pause(&mut self) {
        self.read.pause();
    }

    pub(crate) fn resume(&mut self) {
        if self.read.is_paused() {
            self.read.resume();
            self.record_progress();
        }
    }

    #[inline]
    pub(crate) fn defer_reply(&mut self) {
        self.write.defer_reply();
    }

    #[inline]
    pub(crate) fn complete_reply(&mut self, buffers: &mut BufferManager) {
        self.write.complete_reply();
        self.record_progress();
        self.apply_state_change(buffers);
    }

    pub(crate) fn close_write(&mut self) {
        if self.accepts_output() {
            self.write.seal(true);
        }
    }

    pub(crate) fn close(&mut self, buffers: &mut BufferManager) {
        self.close_write();
        self.close_after_replies(Reason::Closed, buffers);
    }

    /// Discards the input, and closes gracefully once no reply is pending.
    pub(crate) fn close_after_replies(&mut self, reason: Reason, buffers: &mut BufferManager) {
        self.begin_close(reason, buffers);
        self.apply_state_change(buffers);
    }

    /// Reads no more, and closes for the loop's shutdown once the buffered input has been handled.
    pub(crate) fn close_after_input(&mut self) {
        if self.phase() == Phase::Open {
            self.read.set_stopped(true);
        }
    }

    pub(crate) fn handle_shutdown(&mut self, buffers: &mut BufferManager) {
        if self.phase() == Phase::Handshaking && !self.is_outbound() && !self.write.has_output() {
            // The application has had no open event for this connection, so it has nothing to complete.
            self.lifecycle.set_reason(Reason::Shutdown);
            return self.enter_closed(buffers);
        }
        if self.lifecycle.shutdown() != ShutdownState::None {
            return;
        }
        self.lifecycle.advance_shutdown(ShutdownState::Begun);
        self.timers.reset_delivery_check();
        if !self.is_stream() {
            self.lifecycle.events.insert(EventKind::Shutdown);
        } else if !self.is_outbound() {
            self.fail_idle_reads();
        }
    }

    /// Takes the next event. [`handle_return`](Self::handle_return) must follow any but [`Event::Closed`].
    #[inline(always)]
    pub(crate) fn poll_event(&mut self, buffers: &mut BufferManager) -> Option<Event> {
        let kind = self.get_next_event()?;
        let event = match kind {
            EventKind::Opened => Event::Opened,
            EventKind::Sent => Event::Sent(self.write.state() != WriteState::Broken),
            EventKind::Shutdown => Event::Shutdown,
            EventKind::Drained => Event::Drained,
            EventKind::Input => Event::Input(self.read.take_input(buffers)?),
            EventKind::Eof => {
                self.read.set_state(ReadState::EofReported);
                Event::Eof(self.read.take_input(buffers))
            }
            EventKind::Closed => {
                self.mark_reported(buffers);
                Event::Closed
            }
        };
        self.lifecycle.events.begin_callback(kind);
        Some(event)
    }

    fn mark_reported(&mut self, buffers: &mut BufferManager) {
        self.lifecycle.set_phase(Phase::Reported);
        if let Some(tls) = self.tls_mut() {
            tls.discard_records(buffers);
        }
        if self.write.has_lost_output() && self.close_reason().is_clean() {
            self.lifecycle.set_reason(Reason::SendRefused);
        }
    }

    /// The reason of a connection that has closed.
    pub(crate) fn close_reason(&self) -> &Reason {
        self.lifecycle.reason().map_or(&Reason::PeerClosed, |reason| reason)
    }

    /// Moves the reason out for the close callback.
    pub(crate) fn take_close_reason(&mut self) -> Reason {
        self.lifecycle.take_reason().unwrap_or(Reason::PeerClosed)
    }

    /// The callback of an event has returned.
    #[inline]
    pub(crate) fn handle_return(&mut self, buffers: &mut BufferManager) {
        if !self.is_reported() {
            self.lifecycle.events.end_callback();
            self.record_progress();
            self.apply_state_change(buffers);
        }
    }

    /// Takes back the remainder of an [`Event::Input`], before [`handle_return`](Self::handle_return).
    #[inline]
    pub(crate) fn restore_input(
        &mut self,
        input: Box<InputBuffer>,
        has_consumed: bool,
        buffers: &mut BufferManager,
    ) {
        if has_consumed {
            self.timers.stop(Timer::Message);
        }
        if input.is_empty() || !self.buffers_input() {
            return buffers.release_input(input);
        }
        // A callback that has paused or relayed the connection may have returned 0 for that reason alone.
        let is_postponed = self.read.is_paused() || self.is_relayed();
        let max_input_len = self.limits().max_input_len;
        let is_too_long = input.examined_len() >= max_input_len && !is_postponed;
        let is_new = input.len() > input.examined_len() || is_postponed;
        self.read.restore_input(input, is_new, buffers);
        self.read.compact_input(buffers);
        if is_too_long {
            self.abort(Reason::InputLimit(max_input_len), buffers);
        }
    }

    /// Releases the buffers of a connection that the driver is removing.
    pub(crate) fn release_buffers(&mut self, buffers: &mut BufferManager) {
        self.read.discard_input(buffers);
        self.write.mark_broken(buffers);
        if let Some(tls) = self.tls_mut() {
            tls.discard_records(buffers);
        }
    }
}
