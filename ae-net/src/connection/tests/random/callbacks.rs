//! An application that consumes a connection through callbacks, and checks the events that they receive.

use std::mem;

use fastrand::Rng;

use super::driver::{Application, MockDriver};
use super::socket::{PAYLOAD, sample_len};
use crate::connection::{Connection, Event, InputBuffer, Reason};

#[derive(Default)]
pub(super) struct CallbackApplication {
    has_eof_callback: bool,
    shares_payloads: bool,
    is_open: bool,
    /// The offset after the last byte that the data callback has been given.
    delivered_len: usize,
    consumed_len: usize,
    pending_reply_count: usize,
    is_paused: bool,
    has_rejected_send: bool,
    has_received_eof: bool,
    has_received_shutdown: bool,
    /// It has closed the connection, or has let a timeout expire with input pending.
    may_lose_input: bool,
    is_finishing: bool,
    close_reason_name: Option<&'static str>,
}

impl CallbackApplication {
    pub(super) fn new(rng: &mut Rng) -> Self {
        Self { has_eof_callback: rng.bool(), shares_payloads: rng.bool(), ..Self::default() }
    }

    fn send(&mut self, driver: &mut MockDriver) {
        let len = sample_len(&mut driver.rng).min(PAYLOAD.len() - driver.sent_len);
        let bytes = PAYLOAD.slice(driver.sent_len..driver.sent_len + len);
        let owner = (self.shares_payloads && driver.rng.bool()).then_some(&bytes);
        if owner.is_some() {
            driver.max_shared_len = driver.max_shared_len.max(len);
        }
        if driver.update(|connection, buffers| connection.send(&bytes, owner, buffers)) {
            driver.sent_len += len;
        } else {
            self.has_rejected_send |= len > 0;
        }
    }

    /// The body of any callback, which may run a nested iteration.
    fn run_callback(&mut self, driver: &mut MockDriver) {
        self.run_action(driver);
        if driver.rng.u8(..10) == 0 {
            driver.flush();
            driver.handle_readiness();
            driver.read_if_due();
            assert!(!driver.connection.has_event(), "callbacks would nest");
        }
    }

    fn handle_input(&mut self, driver: &mut MockDriver, mut input: Box<InputBuffer>) {
        assert!(!self.is_paused && !self.has_received_eof);
        let max_len = driver.connection.limits().max_input_len;
        let mut has_consumed = false;
        while input.deliver(max_len, |bytes| self.consume_input(driver, bytes)) > 0 {
            has_consumed = true;
            let has_used_quota = driver.rng.u8(..8) == 0;
            if input.is_empty() || !driver.connection.delivers_input() || has_used_quota {
                break;
            }
        }
        driver.connection.restore_input(input, has_consumed, &mut driver.buffers);
    }

    fn consume_input(&mut self, driver: &mut MockDriver, bytes: &[u8]) -> usize {
        assert!(!bytes.is_empty());
        let offset = self.consumed_len;
        assert!(PAYLOAD[offset..].starts_with(bytes), "wrong input at offset {offset}");
        self.delivered_len = offset + bytes.len();
        self.run_callback(driver);
        let max_count = if self.is_finishing { usize::MAX } else { sample_len(&mut driver.rng) };
        let count = bytes.len().min(max_count);
        self.consumed_len += count;
        count
    }

    fn handle_eof(&mut self, driver: &mut MockDriver, remainder_len: usize) {
        assert!(!self.is_paused && driver.socket.has_received_fin);
        assert!(!mem::replace(&mut self.has_received_eof, true));
        assert_eq!(self.delivered_len, driver.socket.arrived_len);
        assert_eq!(self.consumed_len + remainder_len, driver.socket.arrived_len);
        if !self.has_eof_callback {
            let reason = match remainder_len {
                0 => Reason::PeerClosed,
                len => Reason::Truncated(len),
            };
            driver.connection.close_after_replies(reason, &mut driver.buffers);
        }
    }

    fn handle_close(&mut self, driver: &mut MockDriver) {
        let reason = driver.connection.take_close_reason();
        if reason.is_clean() {
            assert_eq!(driver.socket.written_len, driver.sent_len, "{reason}");
            assert!(self.is_open && !self.has_rejected_send, "{reason}");
            assert!(!driver.connection.resets_on_close(), "{reason}");
        }
        let is_caused_by_peer = matches!(reason, Reason::PeerClosed | Reason::Error(_));
        if is_caused_by_peer && self.is_open && !self.may_lose_input {
            assert_eq!(self.delivered_len, driver.socket.arrived_len, "{reason}");
        }
        assert!(!driver.connection.send(b"late", None, &mut driver.buffers));
        assert_eq!(driver.buffers.used_bytes(), 0);
        self.close_reason_name = Some(reason.name());
        driver.close_socket();
    }
}

impl Application for CallbackApplication {
    fn run_action(&mut self, driver: &mut MockDriver) {
        if self.is_finishing {
            return;
        }
        match driver.rng.u8(..100) {
            0 => {
                self.may_lose_input = true;
                driver.update(|connection, buffers| connection.abort(Reason::Aborted, buffers));
            }
            1 | 2 => {
                self.may_lose_input = true;
                driver.update(Connection::close);
            }
            3 | 4 => driver.update(|connection, _| connection.close_write()),
            5 => driver.update(Connection::handle_shutdown),
            6..14 => {
                self.is_paused = true;
                driver.update(|connection, _| connection.pause());
            }
            14..30 => {
                self.is_paused = false;
                driver.update(|connection, _| connection.resume());
            }
            30..34 => {
                self.pending_reply_count += 1;
                driver.update(|connection, _| connection.defer_reply());
            }
            34..45 if self.pending_reply_count > 0 => {
                self.pending_reply_count -= 1;
                driver.update(Connection::complete_reply);
            }
            _ => self.send(driver),
        }
    }

    fn dispatch_event(&mut self, driver: &mut MockDriver) {
        let Some(event) = driver.connection.poll_event(&mut driver.buffers) else { return };
        assert_eq!(self.close_reason_name, None, "{event:?} follows the close event");
        assert!(self.is_open || matches!(event, Event::Opened | Event::Closed), "{event:?}");
        match event {
            Event::Opened => assert!(!mem::replace(&mut self.is_open, true)),
            Event::Sent(_) => panic!("no sent event was requested"),
            Event::Drained => assert!(driver.socket.written_len > 0),
            Event::Shutdown => {
                assert!(!mem::replace(&mut self.has_received_shutdown, true));
                self.may_lose_input = true;
                driver.read_arrived_input();
                driver.connection.close_after_input();
            }
            Event::Input(input) => {
                self.handle_input(driver, input);
                return driver.update(Connection::handle_return);
            }
            Event::Eof(input) => self.handle_eof(driver, input.map_or(0, |input| input.len())),
            Event::Closed => return self.handle_close(driver),
        }
        self.run_callback(driver);
        driver.update(Connection::handle_return);
    }

    fn check_before_sleep(&mut self, driver: &mut MockDriver) {
        assert!(
            driver.deadline.is_some() || !driver.interest.is_empty(),
            "the connection has neither a deadline nor an interest"
        );
    }

    fn begin_finish(&mut self, driver: &mut MockDriver, reads_to_eof: bool) {
        self.is_finishing = true;
        for _ in 0..self.pending_reply_count {
            driver.update(Connection::complete_reply);
        }
        self.is_paused = false;
        driver.update(|connection, _| connection.resume());
        if reads_to_eof {
            driver.update(|connection, _| connection.close_write());
        } else {
            self.may_lose_input = true;
            driver.update(Connection::close);
        }
    }

    fn allow_input_loss(&mut self) {
        self.may_lose_input = true;
    }

    fn consumed_len(&self) -> usize {
        self.consumed_len
    }

    fn close_reason_name(&self) -> Option<&'static str> {
        self.close_reason_name
    }
}
