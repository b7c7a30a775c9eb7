//! The parts of a connection, the queries that span them, and the transitions between its phases.
//!
//! Four inputs change a connection: the application's callbacks (`application.rs`), its tasks (`stream.rs`), the
//! socket (`transport.rs`) and time (`timeout.rs`).

use std::rc::Rc;
use std::time::Duration;

use ae_core::Time;

use super::buffer_manager::BufferManager;
use super::events::EventKind;
use super::input::READ_SIZE;
use super::lifecycle::{Lifecycle, Phase, ShutdownState};
use super::limits::{Consumer, Limits};
use super::read_side::{ReadAhead, ReadSide, ReadState};
use super::reason::Reason;
use super::stream_state::StreamState;
use super::timers::{Timer, Timers};
use super::tls_layer::{Tls, TlsLayer};
use super::write_side::{WriteSide, WriteState};

/// The length of a read while one large message is arriving.
const MAX_READ_SIZE: usize = 1 << 20;

/// The length of the read by which a paused connection that has failed checks whether any input is left.
pub(super) const MIN_READ_SIZE: usize = 4 << 10;

/// Each queued file holds an fd, so more than this many cause back-pressure, whatever their length.
const MAX_QUEUED_FILES: usize = 16;

/// The driver reports each system and application event to a connection, and then queries what it needs:
///
/// 1. A write, a FIN, an interest, a deadline, or a task to be woken.
/// 2. While it [`has_work`](Self::has_work): a read, and then its events.
#[derive(Debug)]
pub(crate) struct Connection {
    limits: Rc<Limits>,
    pub(super) lifecycle: Lifecycle,
    pub(super) read: ReadSide,
    pub(super) write: WriteSide,
    pub(super) timers: Timers,
    tls: Option<Box<TlsLayer>>,
    stream: Option<Box<StreamState>>,
}

impl Connection {
    fn new(phase: Phase, limits: Rc<Limits>, tls: Option<Tls>) -> Self {
        let is_stream = limits.consumer == Consumer::Stream;
        Self {
            limits,
            lifecycle: Lifecycle::new(phase),
            read: ReadSide::default(),
            write: WriteSide::default(),
            timers: Timers::default(),
            tls: tls.map(|session| Box::new(TlsLayer::new(session))),
            stream: is_stream.then(Box::default),
        }
    }

    pub(crate) fn new_accepted(limits: Rc<Limits>, tls: Option<Tls>) -> Self {
        let mut connection = Self::new(Phase::Handshaking, limits, tls);
        if connection.tls.is_none() {
            connection.open();
        }
        connection
    }

    pub(crate) fn new_outbound(limits: Rc<Limits>, tls: Option<Tls>, deadline: Time) -> Self {
        let mut connection = Self::new(Phase::Connecting, limits, tls);
        connection.timers.start(Timer::Connect, deadline, Duration::ZERO);
        connection
    }

    #[inline]
    pub(crate) fn limits(&self) -> &Limits {
        &self.limits
    }

    /// Copies the shared limits on first use, so that a change affects only this connection.
    pub(super) fn limits_mut(&mut self) -> &mut Limits {
        Rc::make_mut(&mut self.limits)
    }

    #[inline]
    pub(super) fn tls(&self) -> Option<&TlsLayer> {
        self.tls.as_deref()
    }

    #[inline]
    pub(super) fn tls_mut(&mut self) -> Option<&mut TlsLayer> {
        self.tls.as_deref_mut()
    }

    /// Borrows the TLS layer together with the two sides that it connects.
    pub(super) fn split_tls(&mut self) -> Option<(&mut TlsLayer, &mut ReadSide, &WriteSide)> {
        Some((self.tls.as_deref_mut()?, &mut self.read, &self.write))
    }

    #[inline]
    pub(super) fn stream(&self) -> Option<&StreamState> {
        self.stream.as_deref()
    }

    #[inline]
    pub(super) fn stream_mut(&mut self) -> Option<&mut StreamState> {
        self.stream.as_deref_mut()
    }

    #[inline]
    pub(super) fn phase(&self) -> Phase {
        self.lifecycle.phase()
    }

    /// Returns `true` if tasks pull its input.
    #[inline]
    pub(crate) fn is_stream(&self) -> bool {
        self.limits.consumer == Consumer::Stream
    }

    #[inline]
    pub(crate) fn is_relayed(&self) -> bool {
        self.limits.consumer == Consumer::Relay
    }

    pub(crate) fn is_outbound(&self) -> bool {
        self.lifecycle.is_outbound()
    }

    #[inline]
    pub(crate) fn is_connecting(&self) -> bool {
        self.phase() == Phase::Connecting
    }

    pub(crate) fn has_opened(&self) -> bool {
        self.lifecycle.has_opened()
    }

    /// Returns `true` once its close event has been dispatched.
    #[inline]
    pub(crate) fn is_reported(&self) -> bool {
        self.phase() == Phase::Reported
    }

    #[inline]
    pub(crate) fn is_overdue(&self) -> bool {
        self.lifecycle.shutdown() == ShutdownState::Overdue
    }

    /// Returns `true` while a task holds a half of its stream, and so may still read its input and its reason.
    pub(crate) fn is_held_by_task(&self) -> bool {
        self.stream().is_some_and(|stream| !stream.is_dropped())
            && (self.is_outbound() || self.has_opened())
    }

    /// The number of queued bytes that the kernel has not accepted.
    pub(crate) fn unsent_len(&self) -> usize {
        self.write.output().map_or(0, |output| output.len().try_into().unwrap_or(usize::MAX))
    }

    /// The bytes of input and output that it holds in memory.
    pub(crate) fn buffered_len(&self) -> usize {
        self.read.bytes().len() + self.write.len_in_memory()
    }

    /// Returns `true` if application data or TLS records are waiting for the socket.
    #[inline]
    pub(super) fn has_unsent_bytes(&self) -> bool {
        self.write.has_output() || self.tls().is_some_and(TlsLayer::has_records)
    }

    /// Returns `true` if the driver has a read to make or an event to dispatch.
    #[inline]
    pub(crate) fn has_work(&self) -> bool {
        self.wants_to_read() || self.has_event()
    }

    #[inline]
    pub(crate) fn has_event(&self) -> bool {
        self.get_next_event().is_some()
    }

    #[inline]
    pub(super) fn get_next_event(&self) -> Option<EventKind> {
        if self.lifecycle.events.running().is_some() {
            return None;
        }
        if self.lifecycle.events.contains(EventKind::Opened) {
            return Some(EventKind::Opened);
        }
        if self.lifecycle.events.contains(EventKind::Sent) && !self.write.has_output() {
            return Some(EventKind::Sent);
        }
        if self.phase() == Phase::Closed {
            // TLS may have an alert to write first.
            return if self.wants_to_write() { None } else { Some(EventKind::Closed) };
        }
        if self.is_stream() {
            return None;
        }
        if !self.lifecycle.events.is_empty() && self.accepts_replies() {
            for kind in [EventKind::Shutdown, EventKind::Drained] {
                if self.lifecycle.events.contains(kind) {
                    return Some(kind);
                }
            }
        }
        if self.read.has_new_input() {
            return self.delivers_input().then_some(EventKind::Input);
        }
        let is_at_eof = self.read.state() == ReadState::Eof && self.phase() == Phase::Open;
        (is_at_eof && !self.read.is_paused()).then_some(EventKind::Eof)
    }

    /// A closing connection keeps receiving callbacks until its last reply has been queued.
    fn accepts_replies(&self) -> bool {
        self.phase() == Phase::Open || self.phase() == Phase::Closing && self.accepts_output()
    }

    #[inline]
    pub(super) fn accepts_output(&self) -> bool {
        self.write.is_open() && !self.is_overdue()
    }

    /// Returns `true` if the data callback may be given a further message.
    #[inline]
    pub(crate) fn delivers_input(&self) -> bool {
        matches!(self.phase(), Phase::Open | Phase::Failing)
            && !self.read.is_paused()
            && !self.is_back_pressured()
    }

    /// Returns `true` if received bytes are buffered, and `false` if they are discarded.
    #[inline]
    pub(super) fn buffers_input(&self) -> bool {
        match self.phase() {
            Phase::Open | Phase::Failing => true,
            Phase::Closed | Phase::Reported => self.is_stream() && self.is_held_by_task(),
            Phase::Connecting | Phase::Handshaking | Phase::Closing => false,
        }
    }

    /// Returns `true` if unsent replies suspend the delivery of input.
    #[inline]
    pub(super) fn is_back_pressured(&self) -> bool {
        self.write.output().is_some_and(|output| {
            let has_many_files = output.file_count() > MAX_QUEUED_FILES && output.reply_len() > 0;
            has_many_files || self.limits.is_above_high_watermark(output.reply_len())
        })
    }

    #[inline]
    pub(super) fn is_reading_ahead(&self) -> bool {
        self.read.read_ahead() == ReadAhead::On
            && !self.read.is_paused()
            && self.is_back_pressured()
    }

    /// Returns `true` if the driver is to read. An open stream is normally read by its task instead.
    #[inline]
    pub(super) fn wants_to_read(&self) -> bool {
        if self.read.state() != ReadState::Readable {
            return false;
        }
        if self.is_stream() && self.buffers_input() {
            return self.stream().is_some_and(StreamState::is_prefetch_due);
        }
        self.get_max_read_len() > 0
    }

    /// The length of the next read, or 0 if the socket is not to be read now.
    #[inline]
    pub(super) fn get_max_read_len(&self) -> usize {
        if self.read.is_exhausted() || self.read.is_stopped() {
            return 0;
        }
        let buffered_len = self.read.bytes().len();
        let read_len = match self.phase() {
            Phase::Connecting | Phase::Reported => return 0,
            Phase::Handshaking | Phase::Closing => return READ_SIZE,
            _ if self.is_stream() => buffered_len.clamp(READ_SIZE, MAX_READ_SIZE),
            Phase::Closed => return 0,
            _ if self.lifecycle.events.running().is_some() => return 0,
            _ if self.read.has_new_input() && !self.is_reading_ahead() => return 0,
            Phase::Open if self.read.is_paused() => return 0,
            _ if self.read.is_paused() => MIN_READ_SIZE,
            _ => buffered_len.clamp(READ_SIZE, MAX_READ_SIZE),
        };
        read_len.min(self.limits.max_input_len.saturating_sub(buffered_len))
    }

    /// Returns `true` if [`prepare_write`](Self::prepare_write) may leave something to write.
    #[inline]
    pub(crate) fn wants_to_write(&self) -> bool {
        if self.write.is_blocked() {
            return false;
        }
        if self.lifecycle.is_sending() && self.write.has_output() {
            return true;
        }
        self.tls().is_some_and(|tls| {
            tls.has_records() && !self.is_connecting() || self.needs_close_notify()
        })
    }

    pub(super) fn needs_close_notify(&self) -> bool {
        self.lifecycle.is_sending()
            && self.write.state() == (WriteState::Sealed { is_graceful: true })
            && self.tls().is_some_and(|tls| !tls.has_queued_close_notify())
    }

    /// Returns `true` if a stream's task has begun a message and not completed it.
    pub(super) fn has_incomplete_message(&self) -> bool {
        self.write.state() == WriteState::Truncated
            || self.write.is_open() && self.stream().is_some_and(StreamState::is_in_message)
    }

    /// Returns `true` if the last write of a stream's task was pending or partial.
    #[inline]
    pub(super) fn is_write_interrupted(&self) -> bool {
        self.stream().is_some_and(StreamState::is_write_interrupted)
    }

    /// Returns `true` if a task has cancelled a write, usually because the peer has stalled. The stream ends in a
    /// reset in any case, so the loop's exit does not wait for it.
    pub(super) fn is_write_abandoned(&self) -> bool {
        self.write.state() == WriteState::Truncated && self.is_write_interrupted()
    }

    /// Makes the transitions that no event triggers directly.
    #[inline]
    pub(super) fn apply_state_change(&mut self, buffers: &mut BufferManager) {
        let is_fully_open = self.phase() == Phase::Open && self.write.is_open();
        if !is_fully_open || self.read.is_stopped() {
            self.advance_close(buffers);
        }
    }

    fn advance_close(&mut self, buffers: &mut BufferManager) {
        let is_in_callback = self.lifecycle.events.running().is_some();
        // A shutdown stops the reading, and closes once the input that had arrived has been handled.
        if self.phase() == Phase::Open
            && self.read.is_stopped()
            && !self.read.has_new_input()
            && !is_in_callback
            && self.get_next_event().is_none()
        {
            self.begin_close(Reason::Shutdown, buffers);
        }
        // An application that streams its output queues the next chunk in the drained callback.
        let may_send_more = self.limits.reports_drained
            && (self.write.has_output()
                || self.lifecycle.events.contains(EventKind::Drained)
                || is_in_callback);
        if self.phase() == Phase::Closing
            && self.accepts_output()
            && !self.write.has_pending_reply()
            && !may_send_more
        {
            self.write.seal(true);
        }
        let has_sent_fin = self.write.state() == WriteState::FinSent;
        let is_complete = match self.phase() {
            Phase::Open if self.is_stream() => has_sent_fin && self.read.is_exhausted(),
            Phase::Open => has_sent_fin && self.read.state() == ReadState::EofReported,
            Phase::Closing => has_sent_fin && self.read.is_exhausted(),
            Phase::Failing => {
                self.read.is_exhausted() && (self.is_stream() || !self.read.has_new_input())
            }
            _ => false,
        };
        if is_complete && !is_in_callback {
            self.enter_closed(buffers);
        }
    }

    pub(super) fn open(&mut self) {
        self.lifecycle.open();
        self.lifecycle.events.insert(EventKind::Opened);
    }

    /// Discards the input, and closes gracefully once no reply is pending.
    pub(super) fn begin_close(&mut self, reason: Reason, buffers: &mut BufferManager) {
        self.read.discard_input(buffers);
        match self.phase() {
            Phase::Connecting | Phase::Handshaking => {}
            Phase::Open => {
                self.lifecycle.set_phase(Phase::Closing);
                self.read.set_stopped(false);
                self.timers.stop(Timer::Close);
            }
            Phase::Failing => {
                self.read.mark_failed();
                return self.enter_closed(buffers);
            }
            Phase::Closing | Phase::Closed | Phase::Reported => return,
        }
        if self.lifecycle.reason().is_none() {
            self.lifecycle.set_reason(reason);
        }
    }

    /// Restarts the timers that measure how long the peer has been inactive.
    #[inline]
    pub(super) fn record_progress(&mut self) {
        self.timers.stop(Timer::Idle);
        self.timers.stop(Timer::Close);
        self.timers.stop(Timer::ReadAhead);
    }

    /// Discards the queued output and closes the connection with a reset.
    #[cold]
    pub(crate) fn abort(&mut self, reason: Reason, buffers: &mut BufferManager) {
        if matches!(reason, Reason::InputLimit(_) | Reason::MemoryBudget(_)) {
            self.read.discard_input(buffers);
            self.read.set_state(ReadState::Failed);
            if self.lifecycle.is_closed() && self.is_stream() {
                self.lifecycle.set_reason(reason);
                return;
            }
        }
        if !self.lifecycle.is_closed() {
            self.fail_output(reason, buffers);
            self.enter_closed(buffers);
        } else if self.is_reported() && self.write.state() != WriteState::FinSent {
            // This is the close callback, and the socket is closed only after it.
            self.write.mark_broken(buffers);
        }
    }

    /// Closes a connection whose timeout has expired. It is reset only if output is discarded.
    pub(super) fn close_on_expiry(
        &mut self,
        reason: Reason,
        undelivered_len: u32,
        buffers: &mut BufferManager,
    ) {
        match self.phase() {
            Phase::Closed | Phase::Reported => return,
            Phase::Failing => {}
            Phase::Connecting | Phase::Handshaking => self.fail_output(reason, buffers),
            _ if self.write.has_output() => self.fail_output(reason, buffers),
            // A peer that has received everything, and only fails to close, has lost nothing.
            _ if undelivered_len == 0
                && self.write.state() == WriteState::FinSent
                && self.lifecycle.reason().is_some() => {}
            Phase::Open | Phase::Closing => self.lifecycle.set_reason(reason),
        }
        self.enter_closed(buffers);
    }

    /// Discards the queued output, so that the peer must see a reset.
    pub(super) fn fail_output(&mut self, reason: Reason, buffers: &mut BufferManager) {
        self.write.mark_broken(buffers);
        self.lifecycle.set_reason(reason);
        self.discard_records_except_alert(buffers);
    }

    /// Enters `Closed`. A stream keeps its input, and may still read what its socket holds.
    pub(super) fn enter_closed(&mut self, buffers: &mut BufferManager) {
        if self.is_stream() && self.buffers_input() {
            self.read.mark_readable();
        } else {
            self.read.discard_input(buffers);
            self.read.set_state(ReadState::Failed);
        }
        if self.has_incomplete_message() {
            self.write.mark_broken(buffers);
        }
        self.write.seal(false);
        self.write.set_blocked(false);
        self.lifecycle.set_phase(Phase::Closed);
        self.discard_records_except_alert(buffers);
    }

    fn discard_records_except_alert(&mut self, buffers: &mut BufferManager) {
        if let Some(tls) = self.tls_mut()
            && !tls.has_failed()
        {
            tls.discard_records(buffers);
        }
    }
}
