//! When each timer runs, and what its expiry does. A timeout counts only time spent waiting for the peer.

use std::time::Duration;

use ae_core::Time;

use super::buffer_manager::BufferManager;
use super::lifecycle::{Phase, ShutdownState};
use super::read_side::ReadAhead;
use super::reason::Reason;
use super::state_machine::Connection;
use super::stream_state::ReadWait;
use super::timers::Timer;
use super::write_side::WriteState;
use crate::system::Probe;

/// A peer that accepts no output for this long may be unable to read until it has written.
const READ_AHEAD_DELAY: Duration = Duration::from_millis(50);

/// The maximum interval between two checks of a condition that no event reports.
const MAX_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Most peers close within this time of receiving FIN, which saves a dropped stream the check for delivery.
const FIRST_DELIVERY_CHECK_DELAY: Duration = Duration::from_millis(100);

const DEFAULT_CLOSE_TIMEOUT: Duration = Duration::from_secs(30);

/// On a plain socket, the queued output of a dropped stream would be in the kernel, and Linux keeps such an
/// orphan's output for some minutes.
const DEFAULT_ORPHAN_TIMEOUT: Duration = Duration::from_secs(150);

/// The number of checks for progress in one write timeout.
const PROGRESS_CHECK_COUNT: u32 = 8;

impl Connection {
    /// Returns `false` if no timer is running or could start, so that
    /// [`poll_deadline`](Self::poll_deadline) can be skipped. `is_watched` means that it has an interest.
    #[inline]
    pub(crate) fn may_need_timer(&self, is_watched: bool) -> bool {
        self.timers.is_allocated()
            || self.phase() != Phase::Open
            || !self.write.is_open()
            || self.write.is_blocked()
            || !is_watched
            || self.limits().has_open_timeouts()
    }

    /// Starts and stops its timers, and returns when to call [`handle_timeout`](Self::handle_timeout).
    pub(crate) fn poll_deadline(&mut self, now: Time) -> Option<Time> {
        for timer in Timer::ALL {
            match self.get_timer_duration(timer) {
                Some(duration) => self.timers.start(timer, now, duration),
                None => self.timers.stop(timer),
            }
        }
        self.timers.poll_deadline()
    }

    /// Returns the duration of `timer` if it is to run in the current state.
    #[inline(always)]
    fn get_timer_duration(&self, timer: Timer) -> Option<Duration> {
        let limits = self.limits();
        match timer {
            // The constructor has started it with the deadline.
            Timer::Connect => self.is_connecting().then_some(Duration::ZERO),
            Timer::Handshake => {
                (self.phase() == Phase::Handshaking).then_some(limits.handshake_timeout)
            }
            Timer::ResetCheck => self.needs_reset_check().then(|| {
                (self.get_close_timeout() / 32).clamp(READ_AHEAD_DELAY, MAX_CHECK_INTERVAL)
            }),
            Timer::DeliveryCheck => self.awaits_delivery().then(|| self.get_delivery_interval()),
            Timer::ProgressCheck => {
                let timeout = limits.write_timeout.filter(|_| self.has_pending_output())?;
                Some((timeout / PROGRESS_CHECK_COUNT).max(Duration::from_millis(1)))
            }
            Timer::ReadAhead => match self.read.read_ahead() {
                _ if !self.may_be_deadlocked() => None,
                ReadAhead::Off => Some(READ_AHEAD_DELAY),
                ReadAhead::Denied => Some(MAX_CHECK_INTERVAL),
                ReadAhead::On => None,
            },
            Timer::Write => limits.write_timeout.filter(|_| self.has_pending_output()),
            Timer::Message => limits.message_timeout.filter(|_| self.awaits_message_remainder()),
            Timer::Idle => limits.idle_timeout.filter(|_| {
                self.phase() == Phase::Open && (self.awaits_writability() || self.awaits_input())
            }),
            Timer::Close => self.awaits_peer_to_close().then(|| self.get_close_timeout()),
        }
    }

    fn get_close_timeout(&self) -> Duration {
        let delays_exit = self.is_overdue() || self.is_draining();
        let is_truncated = self.write.state() == WriteState::Truncated;
        let may_lose_output = self.has_unsent_bytes() || is_truncated && !self.is_write_abandoned();
        let is_orphan = self.is_stream() && may_lose_output && !delays_exit;
        let default = if is_orphan { DEFAULT_ORPHAN_TIMEOUT } else { DEFAULT_CLOSE_TIMEOUT };
        self.limits().close_timeout.unwrap_or(default)
    }

    /// A stream needs none, since its task detects the reset with its next read or write.
    fn needs_reset_check(&self) -> bool {
        !self.is_stream() && self.lifecycle.is_sending() && self.get_interest().is_empty()
    }

    /// Returns `true` if it closes once the peer has received the output, without waiting for the peer's EOF.
    fn awaits_delivery(&self) -> bool {
        if !self.lifecycle.is_sending() || self.has_unsent_bytes() {
            return false;
        }
        match self.write.state() {
            WriteState::Truncated => true,
            WriteState::Open => self.is_overdue(),
            WriteState::FinSent => {
                let is_shutting_down = self.lifecycle.shutdown() != ShutdownState::None;
                self.phase() == Phase::Closing && (is_shutting_down || self.is_stream())
                    || self.is_overdue()
            }
            WriteState::Sealed { .. } | WriteState::Broken => false,
        }
    }

    fn get_delivery_interval(&self) -> Duration {
        let is_urgent = self.lifecycle.shutdown() != ShutdownState::None
            || self.read.is_stopped()
            || self.write.state() == WriteState::Truncated;
        let first_delay = if is_urgent { Duration::ZERO } else { FIRST_DELIVERY_CHECK_DELAY };
        self.timers.delivery_interval().unwrap_or(first_delay)
    }

    fn has_pending_output(&self) -> bool {
        self.lifecycle.is_sending()
            && (self.write.is_blocked() || self.timers.has_unconfirmed_output())
    }

    /// Returns `true` if each endpoint may be waiting for the other to read.
    fn may_be_deadlocked(&self) -> bool {
        self.write.is_blocked()
            && self.is_back_pressured()
            && !self.read.is_paused()
            && !self.is_stream()
    }

    fn is_application_working(&self) -> bool {
        self.write.has_pending_reply() && self.write.is_open()
            || self.lifecycle.events.running().is_some()
    }

    fn awaits_writability(&self) -> bool {
        let has_writer = self.stream().is_some_and(|stream| stream.has_writer());
        self.write.is_blocked() && (self.has_unsent_bytes() || has_writer)
    }

    fn awaits_input(&self) -> bool {
        !self.is_application_working() && self.is_consumer_waiting() && !self.read.has_new_input()
    }

    fn awaits_message_remainder(&self) -> bool {
        self.phase() == Phase::Open
            && self.read.incomplete_len() > 0
            && self.is_consumer_waiting()
            && !self.is_back_pressured()
    }

    fn is_consumer_waiting(&self) -> bool {
        match self.stream() {
            _ if self.read.is_paused() => false,
            Some(stream) if self.is_stream() => stream.read_wait() == ReadWait::Pending,
            _ => true,
        }
    }

    fn awaits_peer_to_close(&self) -> bool {
        match self.phase() {
            Phase::Open => {
                self.write.state() == WriteState::Truncated
                    || self.is_draining()
                    || self.is_overdue()
            }
            Phase::Closing => self.write.is_blocked() || !self.is_application_working(),
            Phase::Failing => self.read.is_paused() && !self.is_stream(),
            _ => false,
        }
    }

    /// A deadline has passed, and `probe` describes the socket.
    pub(crate) fn handle_timeout(
        &mut self,
        now: Time,
        mut probe: Probe,
        buffers: &mut BufferManager,
    ) {
        if let Some(error) = probe.error.take() {
            return self.handle_error(error, buffers);
        }
        // The kernel can hold megabytes, and accepts more only when much of that has been delivered. So a peer
        // may be reading steadily while no write succeeds.
        if self.timers.record_undelivered(probe.undelivered_len) {
            self.timers.stop(Timer::Write);
            if probe.undelivered_len > 0 {
                self.timers.stop(Timer::Idle);
                self.timers.stop(Timer::Close);
            }
        }
        for timer in Timer::ALL {
            if self.timers.has_expired(timer, now) && self.get_timer_duration(timer).is_some() {
                self.handle_expired_timer(timer, now, &probe, buffers);
            }
        }
    }

    fn handle_expired_timer(
        &mut self,
        timer: Timer,
        now: Time,
        probe: &Probe,
        buffers: &mut BufferManager,
    ) {
        // Input that is ready to read, and output that could be written, are local delays and not the peer's.
        let has_input = probe.is_readable
            && self.phase() != Phase::Closing
            && !self.is_overdue()
            && self.is_consumer_waiting()
            && self.get_max_read_len() > 0;
        let accepts_output = (self.write.has_output() || self.awaits_writability())
            && (!self.write.is_blocked() || probe.is_writable);
        let undelivered_len = probe.undelivered_len;
        match timer {
            Timer::Connect => self.abort(Reason::ConnectTimeout, buffers),
            Timer::Handshake | Timer::Message if has_input && self.extend_once(timer, now) => {}
            Timer::Handshake => self.abort(Reason::HandshakeTimeout, buffers),
            Timer::Message => {
                self.close_on_expiry(Reason::MessageTimeout, undelivered_len, buffers)
            }
            Timer::ResetCheck | Timer::ProgressCheck => self.timers.stop(timer),
            Timer::DeliveryCheck => self.check_delivery(probe, buffers),
            Timer::ReadAhead => {
                let is_allowed = buffers.allows_read_ahead();
                let read_ahead = if is_allowed { ReadAhead::On } else { ReadAhead::Denied };
                self.read.set_read_ahead(read_ahead);
                self.timers.stop(timer);
            }
            Timer::Write if accepts_output && self.extend_once(timer, now) => {}
            Timer::Write => self.close_on_expiry(Reason::WriteTimeout, undelivered_len, buffers),
            Timer::Idle | Timer::Close if has_input || accepts_output => self.record_progress(),
            Timer::Idle if self.is_stream() && !self.awaits_writability() => {
                self.stream_mut().expect("a stream has stream state").expire_read_wait();
            }
            Timer::Idle => self.close_on_expiry(Reason::IdleTimeout, undelivered_len, buffers),
            // The application still holds the stream, and may run the loop again.
            Timer::Close if self.is_open_for_writing() && self.is_draining() => {
                self.stream_mut().expect("only a stream drains").set_draining(false);
            }
            Timer::Close => self.close_on_expiry(Reason::CloseTimeout, undelivered_len, buffers),
        }
    }

    fn is_open_for_writing(&self) -> bool {
        self.phase() == Phase::Open && self.accepts_output()
    }

    /// Gives the loop one more iteration to handle what the socket has ready.
    fn extend_once(&mut self, timer: Timer, now: Time) -> bool {
        let extension = match timer {
            Timer::Handshake => self.limits().handshake_timeout,
            _ => Duration::ZERO,
        };
        self.timers.extend_once(timer, now + extension)
    }

    fn check_delivery(&mut self, probe: &Probe, buffers: &mut BufferManager) {
        let is_truncated = self.write.state() == WriteState::Truncated;
        // Closing a socket that has unread input sends a reset.
        let is_reading = probe.is_readable && !self.read.is_stopped() && !is_truncated;
        if self.is_overdue() && !is_truncated {
            self.close_overdue(probe.undelivered_len, buffers);
        } else if probe.undelivered_len > 0 || is_reading {
            self.timers.back_off_delivery_check();
            self.timers.stop(Timer::DeliveryCheck);
        } else if is_truncated {
            self.reset_truncated(buffers);
        } else {
            self.enter_closed(buffers);
        }
    }

    fn reset_truncated(&mut self, buffers: &mut BufferManager) {
        if self.close_reason().is_clean() {
            self.lifecycle.set_reason(Reason::Aborted);
        }
        self.enter_closed(buffers);
    }

    /// A shutdown's deadline has passed. With `drains_output`, queued output is still written for as long as the
    /// peer makes progress.
    pub(crate) fn handle_shutdown_deadline(
        &mut self,
        probe: Probe,
        drains_output: bool,
        buffers: &mut BufferManager,
    ) {
        if let Some(error) = probe.error {
            self.handle_error(error, buffers);
        }
        self.lifecycle.advance_shutdown(ShutdownState::Overdue);
        let is_ending = self.lifecycle.is_sending()
            && (self.write.is_sealed() || self.write.state() == WriteState::Truncated);
        if drains_output && (self.write.has_output() || is_ending) && !self.is_write_abandoned() {
            if self.is_stream() && self.is_held_by_task() {
                // It stays open, since `Closing` would discard input that its task can still read.
                self.lifecycle.set_reason(Reason::Shutdown);
                self.stream_mut().expect("a stream has stream state").request_writer_wake();
            } else {
                self.begin_close(Reason::Shutdown, buffers);
            }
            self.timers.reset_delivery_check();
            self.timers.stop(Timer::Close);
        } else {
            self.close_overdue(probe.undelivered_len, buffers);
        }
    }

    /// Returns `true` if a shutdown may close this stream, because no task is waiting for it.
    pub(crate) fn is_unused_in_shutdown(&self) -> bool {
        let Some(stream) = self.stream() else { return false };
        self.phase() == Phase::Open
            && self.is_stream()
            && stream.fails_idle_reads(self.is_outbound())
            && !stream.has_reader()
            && !stream.has_writer()
            && !self.has_unsent_bytes()
            && !self.has_incomplete_message()
    }

    /// Closes a stream that [is unused](Self::is_unused_in_shutdown). Its input stays readable.
    pub(crate) fn close_unused(&mut self, buffers: &mut BufferManager) {
        self.close_on_expiry(Reason::Shutdown, 0, buffers);
    }

    fn close_overdue(&mut self, undelivered_len: u32, buffers: &mut BufferManager) {
        // The application has not declared the stream complete. A reset signals that, but it would destroy the
        // undelivered bytes, so it is sent only if there are none or more output is known to be missing.
        let lacks_output =
            self.is_relayed() || self.write.has_pending_reply() || self.limits().reports_drained;
        if self.write.is_open() && !self.is_stream() && (lacks_output || undelivered_len == 0) {
            self.abort(Reason::CloseTimeout, buffers);
        } else {
            self.close_on_expiry(Reason::CloseTimeout, undelivered_len, buffers);
        }
    }
}
