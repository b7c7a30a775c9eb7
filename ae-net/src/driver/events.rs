//! Handles readiness and timers, and produces the events that the application receives.

use std::io;
use std::rc::Rc;

use ae_core::Mask;

use super::config::ServiceConfig;
use super::connection_table::Conn;
use super::reactor::{Reactor, TimerEvent};
use super::state::Driver;
use super::table::Slot;
use crate::connection::{Connection, Event, InputBuffer, Reason};

/// A connection's work quota per iteration, in small sends. It is large enough that pipelined messages which each fan
/// out to thousands of connections are still coalesced into few writes.
const MAX_WORK: u64 = 1 << 18;

/// The work that one callback counts as.
const CALLBACK_WORK: u64 = 256;

impl Driver {
    /// Returns the connection if it is still connecting, in which case the caller must advance the connect.
    #[inline]
    pub(super) fn handle_connection_ready(
        &mut self,
        slot: Slot,
        ready: io::Result<Mask>,
    ) -> Option<Conn> {
        let conn = self.connections.get_conn(slot)?;
        let connection = &mut self.connections.get_mut(conn)?.connection;
        match ready {
            Ok(_) if connection.is_connecting() => return Some(conn),
            // A paused connection makes no read that could return the error.
            Ok(ready) if connection.is_paused() && ready.intersects(Mask::HANGUP | Mask::ERROR) => {
                let probe = self.probe(conn);
                self.update(conn, |connection, buffers| {
                    connection.handle_ready(ready, false);
                    if let Some(error) = probe.error {
                        connection.handle_error(error, buffers);
                    }
                });
            }
            Ok(ready) => {
                connection.handle_ready(ready, self.schedule.batches_reads);
                let waker_count = self.wakers.len();
                connection.collect_wakers(&mut self.wakers);
                // A dispatch or a task's read marks it as changed anyway.
                let is_handled = self.wakers.len() > waker_count || connection.has_work();
                if !is_handled || ready.contains(Mask::WRITABLE) {
                    self.connections.mark_changed(conn);
                }
            }
            Err(error) => {
                self.update(conn, |connection, buffers| connection.handle_error(error, buffers));
            }
        }
        self.connections.queue_if_due(conn);
        None
    }

    pub(super) fn handle_timer(&mut self, reactor: &mut dyn Reactor, event: TimerEvent) {
        match event {
            TimerEvent::Connection(slot) => {
                let Some(conn) = self.connections.get_conn(slot) else { return };
                self.advance_connect(reactor, conn);
                let probe = self.probe(conn);
                let Some(entry) = self.connections.mark_changed(conn) else { return };
                entry.connection.handle_timeout(reactor.now(), probe, &mut self.buffers);
                entry.connection.collect_wakers(&mut self.wakers);
            }
            TimerEvent::ConnectAttempt(slot) => {
                if let Some(conn) = self.connections.get_conn(slot) {
                    self.advance_connect(reactor, conn);
                }
            }
            TimerEvent::ResumeListener(slot) => {
                if let Some(key) = self.listeners.get_key(slot) {
                    self.resume_listener(reactor, key);
                }
            }
            TimerEvent::CheckAcks => self.check_acks(),
            TimerEvent::TrimPools => self.trim_pools(reactor),
            TimerEvent::ShutdownDeadline => self.handle_shutdown_deadline(),
        }
    }

    /// Returns the connection's service, and the value of the work counter at which its quota is exhausted.
    #[inline]
    pub(super) fn begin_dispatch(&mut self, conn: Conn) -> Option<(Rc<ServiceConfig>, u64)> {
        let entry = self.connections.mark_changed(conn)?;
        entry.connection.collect_wakers(&mut self.wakers);
        if !entry.connection.has_event() {
            return None;
        }
        Some((Rc::clone(&entry.config), self.send_counters.work + MAX_WORK))
    }

    /// Takes the next event that the application is to see. [`end_event`](Self::end_event) must follow.
    #[inline(always)]
    pub(super) fn poll_event(&mut self, conn: Conn, work_limit: u64) -> Option<Event> {
        while self.send_counters.work < work_limit {
            self.send_counters.work += CALLBACK_WORK;
            let entry = self.connections.get_mut(conn)?;
            let event = entry.connection.poll_event(&mut self.buffers)?;
            if !entry.connection.is_relayed() {
                return Some(event);
            }
            match self.handle_relay_event(conn, event) {
                Some(event) => return Some(event),
                None => self.end_event(conn),
            }
        }
        None
    }

    /// Returns `true` if the data callback may be given a further message of the same event.
    #[inline]
    pub(super) fn delivers_more_input(&mut self, conn: Conn, work_limit: u64) -> bool {
        let has_quota = self.send_counters.work < work_limit;
        self.send_counters.work += CALLBACK_WORK;
        has_quota
            && self
                .get_connection(conn)
                .is_some_and(|connection| connection.delivers_input() && !connection.is_relayed())
    }

    #[inline]
    pub(super) fn end_event(&mut self, conn: Conn) {
        self.update(conn, Connection::handle_return);
    }

    /// As [`end_event`](Self::end_event), with the remainder of an [`Event::Input`].
    #[inline]
    pub(super) fn end_input_event(
        &mut self,
        conn: Conn,
        input: Box<InputBuffer>,
        has_consumed: bool,
    ) {
        self.update(conn, |connection, buffers| {
            connection.restore_input(input, has_consumed, buffers);
            connection.handle_return(buffers);
        });
    }

    /// A panic aborts the connection, since it is unknown how much of its input has been handled.
    pub(super) fn handle_callback_panic(&mut self, conn: Conn) {
        self.abort(conn, Reason::Panicked);
        self.end_event(conn);
    }

    /// Counts a closed connection. Returns why an accepted connection has failed its TLS handshake, if it has.
    pub(super) fn record_close(&mut self, conn: Conn) -> Option<io::Error> {
        let connection = &self.connections.get(conn)?.connection;
        let reason = connection.close_reason();
        self.counters.record_close(reason);
        if connection.has_opened() || connection.is_outbound() {
            return None;
        }
        let source = (!reason.is_clean()).then(|| connection.get_close_error());
        self.end_queued_handshake(conn);
        let action = match self.peer_address(conn) {
            Some(address) => format!("complete the TLS handshake with {address}"),
            None => "complete the TLS handshake with a client".into(),
        };
        Some(ae_core::Error::Os { action, source: source? }.into())
    }
}
