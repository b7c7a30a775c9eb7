//! An application with one task for each half of a stream, which checks the results of their operations.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Poll, Wake, Waker, ready};

use fastrand::Rng;

use super::driver::{Application, MockDriver};
use super::socket::{PAYLOAD, sample_len};
use crate::connection::{Connection, Event, Reason, ShutdownPolicy};

#[derive(Clone, Copy, Debug)]
enum ReadOperation {
    Read { max_len: usize },
    FillBuf { known_len: usize },
}

#[derive(Clone, Copy, Debug)]
enum WriteOperation {
    Open,
    Write { len: usize },
    Flush,
    Shutdown,
}

#[derive(Default)]
struct WakeFlag(AtomicBool);

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

struct Task<Operation> {
    pending: Option<Operation>,
    wake_flag: Arc<WakeFlag>,
    has_dropped_half: bool,
}

impl<Operation> Task<Operation> {
    fn new() -> Self {
        Self { pending: None, wake_flag: Arc::default(), has_dropped_half: false }
    }

    fn is_woken(&self) -> bool {
        self.pending.is_some() && self.wake_flag.0.load(Ordering::Relaxed)
    }

    fn begin_poll(&self) -> Waker {
        self.wake_flag.0.store(false, Ordering::Relaxed);
        Arc::clone(&self.wake_flag).into()
    }
}

pub(super) struct TaskApplication {
    reader: Task<ReadOperation>,
    writer: Task<WriteOperation>,
    is_output_gated: bool,
    is_open: bool,
    consumed_len: usize,
    /// The length of the buffered input that the reader has examined and not consumed.
    known_len: usize,
    /// A read has returned EOF or an error.
    has_read_ended: bool,
    /// The last write was pending or partial, so dropping the write half must not send FIN.
    is_write_interrupted: bool,
    /// The write half was dropped in the middle of a message.
    forbids_fin: bool,
    has_shut_down_writing: bool,
    is_finishing: bool,
    close_reason_name: Option<&'static str>,
}

impl TaskApplication {
    pub(super) fn new(rng: &mut Rng) -> Self {
        Self {
            reader: Task::new(),
            writer: Task::new(),
            is_output_gated: rng.u8(..4) == 0,
            is_open: false,
            consumed_len: 0,
            known_len: 0,
            has_read_ended: false,
            is_write_interrupted: false,
            forbids_fin: false,
            has_shut_down_writing: false,
            is_finishing: false,
            close_reason_name: None,
        }
    }

    /// Polls the pending read, or else a new one.
    fn run_reader(&mut self, driver: &mut MockDriver) {
        if !self.is_open || self.reader.has_dropped_half || self.has_read_ended {
            return;
        }
        let operation = match self.reader.pending {
            Some(operation) => operation,
            None if self.is_finishing => ReadOperation::Read { max_len: 1 << 16 },
            None if driver.rng.bool() => ReadOperation::FillBuf { known_len: self.known_len },
            None => ReadOperation::Read { max_len: 1 + sample_len(&mut driver.rng) },
        };
        let is_pending = self.poll_read_operation(driver, operation).is_pending();
        self.reader.pending = is_pending.then_some(operation);
    }

    fn poll_read_operation(
        &mut self,
        driver: &mut MockDriver,
        operation: ReadOperation,
    ) -> Poll<()> {
        let waker = self.reader.begin_poll();
        let (known_len, result) = match operation {
            ReadOperation::Read { max_len } => (0, ready!(driver.poll_read(max_len, &waker))),
            ReadOperation::FillBuf { known_len } => {
                (known_len, ready!(driver.poll_fill_buf(known_len, &waker)))
            }
        };
        let offset = self.consumed_len;
        match result {
            Ok(bytes) if bytes.len() > known_len => {
                assert!(PAYLOAD[offset..].starts_with(&bytes), "wrong input at offset {offset}");
                let count = match operation {
                    ReadOperation::Read { .. } => bytes.len(),
                    ReadOperation::FillBuf { .. } => consume_prefix(driver, bytes.len()),
                };
                self.consumed_len += count;
                self.known_len = bytes.len() - count;
            }
            Ok(bytes) => {
                assert!(driver.socket.has_received_fin, "a read has returned EOF without a FIN");
                assert_eq!(offset + bytes.len(), driver.socket.arrived_len, "EOF precedes input");
                self.has_read_ended = true;
            }
            Err(error) => {
                if known_len < driver.connection.limits().max_input_len {
                    let arrived_len = driver.socket.arrived_len;
                    assert_eq!(offset + known_len, arrived_len, "\"{error}\" precedes input");
                }
                self.has_read_ended = true;
            }
        }
        Poll::Ready(())
    }

    /// Polls the pending write operation, or else a new one.
    fn run_writer(&mut self, driver: &mut MockDriver) {
        if self.writer.has_dropped_half {
            return;
        }
        let len = (1 + sample_len(&mut driver.rng)).min(PAYLOAD.len() - driver.sent_len);
        let operation = match (self.writer.pending, driver.rng.u8(..40)) {
            (Some(operation), _) => operation,
            _ if !self.is_open => WriteOperation::Open,
            (_, 0) => WriteOperation::Shutdown,
            _ if self.is_finishing || len == 0 => WriteOperation::Shutdown,
            (_, 1..10) => WriteOperation::Flush,
            _ => WriteOperation::Write { len },
        };
        let is_pending = self.poll_write_operation(driver, operation).is_pending();
        self.writer.pending = is_pending.then_some(operation);
    }

    fn poll_write_operation(
        &mut self,
        driver: &mut MockDriver,
        operation: WriteOperation,
    ) -> Poll<()> {
        let waker = self.writer.begin_poll();
        let may_write = !self.is_output_gated;
        match operation {
            WriteOperation::Open => {
                let result = ready!(driver.update(|connection, _| connection.poll_open(&waker)));
                self.is_open = result.is_ok();
            }
            WriteOperation::Write { len } => {
                let bytes = &PAYLOAD[driver.sent_len..][..len];
                let poll = driver.poll_write(bytes, may_write, &waker);
                self.is_write_interrupted |= poll.is_pending();
                if let Ok(count) = ready!(poll) {
                    assert!((1..=len).contains(&count), "{count} of {len} bytes were accepted");
                    assert!(!self.has_shut_down_writing && !driver.socket.is_closed);
                    self.is_write_interrupted = count < len;
                }
            }
            WriteOperation::Flush => {
                if ready!(driver.poll_flush(may_write, &waker)).is_ok() {
                    assert_eq!(driver.socket.written_len, driver.sent_len);
                }
            }
            WriteOperation::Shutdown => {
                self.has_shut_down_writing = true;
                if ready!(driver.poll_shutdown(may_write, &waker)).is_ok() {
                    assert!(driver.socket.has_sent_fin);
                }
            }
        }
        Poll::Ready(())
    }

    fn drop_read_half(&mut self, driver: &mut MockDriver) {
        if !mem::replace(&mut self.reader.has_dropped_half, true) {
            self.reader.pending = None;
            driver.update(Connection::drop_read_half);
        }
    }

    fn drop_write_half(&mut self, driver: &mut MockDriver) {
        if !mem::replace(&mut self.writer.has_dropped_half, true) {
            self.writer.pending = None;
            self.forbids_fin = self.is_write_interrupted && !self.has_shut_down_writing;
            driver.update(Connection::drop_write_half);
        }
    }

    /// Reads until EOF and sends FIN, and drops each half once its task has nothing left to wait for.
    fn advance_finish(&mut self, driver: &mut MockDriver) {
        if self.writer.pending.is_none() {
            if self.is_open && !self.has_shut_down_writing {
                self.run_writer(driver);
            }
            if self.writer.pending.is_none() {
                self.drop_write_half(driver);
            }
        }
        if self.has_read_ended || !self.is_open && self.writer.has_dropped_half {
            self.drop_read_half(driver);
        } else if self.reader.pending.is_none() {
            self.run_reader(driver);
        }
    }
}

/// Consumes a random prefix of the `buffered_len` bytes, in place or through a chunk. Returns its length.
fn consume_prefix(driver: &mut MockDriver, buffered_len: usize) -> usize {
    let count = sample_len(&mut driver.rng).min(buffered_len);
    if driver.rng.bool() {
        let mut input = driver.update(Connection::take_input).unwrap();
        input.consume(count);
        driver.connection.return_input(input, &mut driver.buffers);
    } else if count > 0 {
        driver.connection.consume(count, &mut driver.buffers);
    }
    count
}

/// An accepted stream reaches its task with the open event, and an outbound one at once.
fn is_accessible(application: &TaskApplication, driver: &MockDriver) -> bool {
    application.is_open || driver.connection.is_outbound()
}

impl Application for TaskApplication {
    fn run_action(&mut self, driver: &mut MockDriver) {
        if !is_accessible(self, driver) {
            return;
        }
        match driver.rng.u8(..200) {
            0 => driver.update(|connection, buffers| connection.abort(Reason::Aborted, buffers)),
            1 | 2 => self.drop_read_half(driver),
            3 | 4 => self.drop_write_half(driver),
            5 | 6 => driver.update(Connection::handle_shutdown),
            7 | 8 => {
                let policies = [ShutdownPolicy::FailAnsweredReads, ShutdownPolicy::KeepReading];
                let policy = driver.rng.choice(policies).unwrap();
                driver.update(|connection, _| connection.raise_shutdown_policy(policy));
            }
            9..14 => {
                self.reader.pending = None;
                driver.update(|connection, _| connection.cancel_read());
            }
            // An operation of an I/O trait is cancelled without notice.
            14..19 => self.reader.pending = None,
            19..24 => self.writer.pending = None,
            // A spurious poll would hide a lost wake-up, so it is rare.
            24..28 => self.run_reader(driver),
            28..32 => self.run_writer(driver),
            32..120 if self.reader.pending.is_none() => self.run_reader(driver),
            120.. if self.writer.pending.is_none() => self.run_writer(driver),
            _ => {}
        }
    }

    fn dispatch_event(&mut self, driver: &mut MockDriver) {
        let Some(event) = driver.connection.poll_event(&mut driver.buffers) else { return };
        assert_eq!(self.close_reason_name, None, "{event:?} follows the close event");
        match event {
            Event::Opened => {
                self.is_open |= !driver.connection.is_outbound();
                driver.update(Connection::handle_return);
            }
            Event::Closed => {
                let reason = driver.connection.close_reason();
                if reason.is_clean() {
                    assert_eq!(driver.socket.written_len, driver.sent_len, "{reason}");
                    assert!(!driver.connection.resets_on_close(), "{reason}");
                }
                if self.forbids_fin {
                    assert!(!driver.socket.has_sent_fin, "FIN follows an interrupted write");
                }
                self.close_reason_name = Some(reason.name());
                driver.close_socket();
            }
            _ => panic!("a stream has received {event:?}"),
        }
    }

    /// Asserts that no pending task can proceed, since none has been woken.
    fn check_before_sleep(&mut self, driver: &mut MockDriver) {
        let socket = &driver.socket;
        let has_failed = socket.is_reset || socket.is_closed;
        if let Some(operation) = self.reader.pending {
            let known_len = match operation {
                ReadOperation::Read { .. } => 0,
                ReadOperation::FillBuf { known_len } => known_len,
            };
            let has_input = socket.arrived_len > self.consumed_len + known_len;
            let can_proceed = has_input || socket.has_received_fin || has_failed;
            assert!(!can_proceed, "lost wake-up of {operation:?} on {socket:?}");
        }
        if let Some(operation) = self.writer.pending {
            let can_proceed = socket.window > 0 || has_failed;
            assert!(!can_proceed, "lost wake-up of {operation:?} on {socket:?}");
        }
        // Only a poll reveals whether a shutdown or a timeout would complete an operation.
        if driver.rng.u8(..4) == 0 && !self.is_finishing {
            if let Some(operation) = self.reader.pending {
                let poll = self.poll_read_operation(driver, operation);
                assert!(poll.is_pending(), "lost wake-up of {operation:?}");
            }
            if let Some(operation) = self.writer.pending {
                let poll = self.poll_write_operation(driver, operation);
                assert!(poll.is_pending(), "lost wake-up of {operation:?}");
            }
        }
    }

    fn begin_finish(&mut self, driver: &mut MockDriver, reads_to_eof: bool) {
        self.is_finishing = true;
        if !reads_to_eof && is_accessible(self, driver) {
            self.drop_read_half(driver);
            self.drop_write_half(driver);
        }
        // Without the stream, it can only drop the halves once the open event has arrived.
        self.has_read_ended |= !reads_to_eof;
    }

    fn has_woken_task(&self) -> bool {
        let is_reader_runnable = self.is_finishing
            && self.is_open
            && self.reader.pending.is_none()
            && !self.reader.has_dropped_half;
        is_reader_runnable || self.reader.is_woken() || self.writer.is_woken()
    }

    fn run_woken_tasks(&mut self, driver: &mut MockDriver) {
        if self.reader.is_woken() {
            self.run_reader(driver);
        }
        if self.writer.is_woken() {
            self.run_writer(driver);
        }
        if self.is_finishing && is_accessible(self, driver) {
            self.advance_finish(driver);
        }
    }

    fn consumed_len(&self) -> usize {
        self.consumed_len
    }

    fn close_reason_name(&self) -> Option<&'static str> {
        self.close_reason_name
    }
}
