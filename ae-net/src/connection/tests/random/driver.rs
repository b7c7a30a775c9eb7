//! A driver for one connection. It makes the calls of the real driver in the same order, and like that one it
//! updates the interest, the timer and the wakers only of a connection that is marked as changed.

use std::io::ErrorKind;
use std::mem;
use std::rc::Rc;
use std::time::Duration;

use ae_core::{Mask, Time};
use fastrand::Rng;

use super::socket::MockSocket;
use crate::connection::{BufferManager, Connection, Limits};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct MockDriver {
    pub(super) connection: Connection,
    pub(super) buffers: BufferManager,
    pub(super) socket: MockSocket,
    pub(super) rng: Rng,
    pub(super) now: Time,
    /// The number of bytes that the connection has accepted from the application.
    pub(super) sent_len: usize,
    /// The length of the largest shared payload, which is charged in full until its last byte is written.
    pub(super) max_shared_len: usize,
    pub(super) interest: Mask,
    pub(super) deadline: Option<Time>,
    pub(super) is_changed: bool,
    batches_reads: bool,
}

impl MockDriver {
    pub(super) fn new(limits: Limits, mut rng: Rng) -> Self {
        let now = Time::from_nanos(0);
        let connection = match rng.u8(..4) {
            0 => Connection::new_outbound(Rc::new(limits), None, now + CONNECT_TIMEOUT),
            _ => Connection::new_accepted(Rc::new(limits), None),
        };
        Self {
            connection,
            buffers: BufferManager::default(),
            socket: MockSocket::default(),
            batches_reads: rng.bool(),
            rng,
            now,
            sent_len: 0,
            max_shared_len: 0,
            interest: Mask::NONE,
            deadline: None,
            is_changed: true,
        }
    }

    pub(super) fn update<R>(
        &mut self,
        change: impl FnOnce(&mut Connection, &mut BufferManager) -> R,
    ) -> R {
        self.is_changed = true;
        change(&mut self.connection, &mut self.buffers)
    }

    pub(super) fn flush(&mut self) {
        if !mem::take(&mut self.is_changed) {
            return;
        }
        self.write_queued();
        self.connection.end_task_iteration(&mut self.buffers);
        let interest = self.connection.get_interest();
        if !(self.interest.contains(interest) && self.connection.has_work()) {
            self.interest = interest;
        }
        self.wake_tasks();
        if self.connection.may_need_timer(!interest.is_empty()) {
            self.deadline = self.connection.poll_deadline(self.now);
        }

        self.assert_no_silent_loss();
        let buffered_len = self.connection.buffered_len();
        let expected_range = buffered_len..=4 * buffered_len + 4096 + self.max_shared_len;
        let used_bytes = self.buffers.used_bytes();
        assert!(expected_range.contains(&used_bytes), "{used_bytes} is not in {expected_range:?}");
    }

    /// Asserts that the peer would see a reset if the socket were closed with output missing.
    pub(super) fn assert_no_silent_loss(&self) {
        assert!(self.socket.written_len == self.sent_len || self.connection.resets_on_close());
    }

    pub(super) fn write_queued(&mut self) {
        while self.connection.wants_to_write() {
            self.connection.prepare_write(&mut self.buffers);
            let mut slices = Vec::new();
            self.connection.for_each_output_slice(|slice| slices.push(slice));
            let (offered_len, result) = self.socket.write(&slices, &mut self.rng);
            self.connection.handle_written(offered_len, result, &mut self.buffers);
        }
        if self.connection.wants_to_send_fin() {
            assert_eq!(self.socket.written_len, self.sent_len, "FIN precedes output");
            match self.socket.shutdown_write() {
                Ok(()) => self.connection.handle_fin_sent(&mut self.buffers),
                Err(error) => self.connection.handle_error(error, &mut self.buffers),
            }
        }
    }

    /// Returns `true` if it has woken any.
    pub(super) fn wake_tasks(&mut self) -> bool {
        let mut wakers = Vec::new();
        self.connection.collect_wakers(&mut wakers);
        for waker in &wakers {
            waker.wake_by_ref();
        }
        !wakers.is_empty()
    }

    /// Returns what a level-triggered backend would report.
    pub(super) fn poll_backend(&self) -> Mask {
        let interest = if self.connection.is_connecting() { Mask::WRITABLE } else { self.interest };
        if self.socket.is_closed || interest.is_empty() {
            return Mask::NONE;
        }
        self.socket.get_readiness() & (interest | Mask::HANGUP)
    }

    pub(super) fn handle_readiness(&mut self) {
        let ready = self.poll_backend();
        if ready.is_empty() {
            return;
        }
        if self.connection.is_connecting() {
            match self.socket.take_error() {
                Some(error) => self.update(|connection, buffers| {
                    connection.handle_error(error, buffers);
                }),
                None => self.update(Connection::handle_connected),
            }
        } else if self.connection.is_paused() && ready.contains(Mask::HANGUP) {
            self.update(|connection, _| connection.handle_ready(ready, false));
            if let Some(error) = self.socket.take_error() {
                self.connection.handle_error(error, &mut self.buffers);
            }
        } else {
            self.connection.handle_ready(ready, self.batches_reads);
            let is_handled = self.wake_tasks() || self.connection.has_work();
            self.is_changed |= !is_handled || ready.contains(Mask::WRITABLE);
        }
    }

    /// Makes the read of a dispatch, if the connection requests one.
    pub(super) fn read_if_due(&mut self) {
        let Some((buffer, max_len)) = self.connection.poll_read(&mut self.buffers) else { return };
        if self.rng.u8(..20) == 0 {
            let result = Err(ErrorKind::Interrupted.into());
            self.connection.handle_read(buffer, max_len, result, &mut self.buffers);
        } else {
            self.read_once(buffer, max_len);
        }
    }

    /// Returns the number of bytes read.
    pub(super) fn read_once(&mut self, mut buffer: Vec<u8>, max_len: usize) -> usize {
        let result = self.socket.read(&mut buffer, max_len, &mut self.rng);
        let len = *result.as_ref().unwrap_or(&0);
        self.connection.handle_read(buffer, max_len, result, &mut self.buffers);
        len
    }

    pub(super) fn read_arrived_input(&mut self) {
        while let Some((buffer, max_len)) = self.connection.begin_final_read(&mut self.buffers) {
            if self.read_once(buffer, max_len) == 0 {
                break;
            }
        }
    }

    pub(super) fn is_timer_due(&self) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= self.now)
    }

    pub(super) fn handle_timer(&mut self) {
        self.deadline = None;
        self.is_changed = true;
        self.connection.handle_timeout(self.now, self.socket.probe(), &mut self.buffers);
        self.wake_tasks();
    }

    /// Follows the close event.
    pub(super) fn close_socket(&mut self) {
        assert!(!self.socket.is_closed, "the connection has closed twice");
        if self.connection.is_held_by_task() {
            self.read_arrived_input();
        }
        self.connection.handle_socket_closed();
        self.assert_no_silent_loss();
        self.socket.is_closed = true;
        self.deadline = None;
    }
}

/// The consumer of a connection: callbacks or tasks.
pub(super) trait Application {
    /// Makes one random call.
    fn run_action(&mut self, driver: &mut MockDriver);

    /// Handles the connection's next event, if it has one.
    fn dispatch_event(&mut self, driver: &mut MockDriver);

    /// Checks the state in which the loop goes to sleep.
    fn check_before_sleep(&mut self, driver: &mut MockDriver);

    /// Stops acting at random. Then it consumes the input until EOF if `reads_to_eof`, and otherwise closes.
    fn begin_finish(&mut self, driver: &mut MockDriver, reads_to_eof: bool);

    /// A shutdown's deadline, or a timer of a paused connection, may discard the input.
    fn allow_input_loss(&mut self) {}

    fn has_woken_task(&self) -> bool {
        false
    }

    fn run_woken_tasks(&mut self, _driver: &mut MockDriver) {}

    fn consumed_len(&self) -> usize;

    /// The name of the reason in the close event.
    fn close_reason_name(&self) -> Option<&'static str>;
}
