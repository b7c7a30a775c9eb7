//! Detects peers that become unreachable while output is unacknowledged, which TCP keep-alive does not.
//!
//! One timer serves the entire loop, since a timer for each connection would enlarge every idle one.

use std::io::{self, ErrorKind};
use std::time::Duration;

use super::connection_table::Conn;
use super::reactor::{Reactor, TimerEvent};
use super::state::Driver;
use crate::system::AckStatus;

/// The number of checks in one keep-alive time.
const CHECK_COUNT: u32 = 4;

/// The kernel's keep-alive time has this lower bound too.
const MIN_KEEP_ALIVE: Duration = Duration::from_secs(1);

impl Driver {
    /// Counts a write of `len` bytes, and schedules a check that the peer acknowledges them.
    #[inline]
    pub(super) fn record_write(&mut self, conn: Conn, len: usize) {
        self.counters.bytes_sent += len as u64;
        if self.connections.get(conn).is_some_and(|entry| !entry.has_unacknowledged_output) {
            self.request_ack_check(conn);
        }
    }

    fn request_ack_check(&mut self, conn: Conn) {
        let Some(entry) = self.connections.get_mut(conn) else { return };
        entry.has_unacknowledged_output = true;
        if let Some(keep_alive) = entry.config.settings.options.keep_alive {
            let interval = keep_alive.max(MIN_KEEP_ALIVE) / CHECK_COUNT;
            let requested = self.ack_check.requested_interval.get_or_insert(interval);
            *requested = interval.min(*requested);
        }
    }

    /// Starts, advances or cancels the timer, at the end of a flush.
    #[inline]
    pub(super) fn update_ack_timer(&mut self, reactor: &mut dyn Reactor) {
        if let Some(interval) = self.ack_check.requested_interval.take() {
            let deadline = reactor.now() + interval;
            if self.ack_check.timer.is_none_or(|(current, _)| deadline < current) {
                let previous = self.ack_check.timer.map(|(_, timer)| timer);
                let timer = reactor.set_timer(previous, deadline, TimerEvent::CheckAcks);
                self.ack_check.timer = Some((deadline, timer));
            }
        }
        if self.connections.open_count() == 0
            && let Some((_, timer)) = self.ack_check.timer.take()
        {
            reactor.cancel_timer(Some(timer));
        }
    }

    pub(super) fn check_acks(&mut self) {
        self.ack_check.timer = None;
        let unacknowledged: Vec<_> = self
            .connections
            .iter()
            .filter(|(_, entry)| entry.has_unacknowledged_output)
            .map(|(conn, _)| conn)
            .collect();
        for conn in unacknowledged {
            let entry =
                self.connections.get_mut(conn).expect("no callback has run since the lookup");
            let Some((socket, keep_alive)) =
                entry.socket().zip(entry.config.settings.options.keep_alive)
            else {
                continue;
            };
            match self.sockets.system.get_ack_status(socket) {
                AckStatus::Complete => entry.has_unacknowledged_output = false,
                AckStatus::Unanswered(time) if time / 2 >= keep_alive.max(MIN_KEEP_ALIVE) => {
                    let message = format!("the peer has acknowledged no output for {time:?}");
                    let error = io::Error::new(ErrorKind::TimedOut, message);
                    self.update(conn, |connection, buffers| {
                        connection.handle_error(error, buffers)
                    });
                }
                AckStatus::Pending | AckStatus::Unanswered(_) => self.request_ack_check(conn),
            }
        }
    }
}
