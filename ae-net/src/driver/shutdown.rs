//! Graceful shutdown, which closes all of a loop's listeners and connections.

use std::collections::BTreeSet;
use std::io;
use std::time::Duration;

use super::connection_table::Conn;
use super::reactor::{Reactor, TimerEvent};
use super::state::{Driver, Shutdown};
use crate::connection::{Connection, Reason, ShutdownPolicy};

/// When a shutdown closes the connections that are still open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Deadline {
    /// After this grace period. Output that is still queued then is discarded.
    After(Duration),
    /// Immediately, but each only when its queued output has been written, or its peer has stalled.
    AfterOutput,
}

impl Driver {
    /// Begins a shutdown, or moves the deadline of one that is in progress earlier.
    pub(super) fn begin_shutdown(&mut self, reactor: &mut dyn Reactor, deadline: Deadline) {
        self.close_all_listeners(reactor);
        let (grace_period, drains_output) = match deadline {
            Deadline::After(grace_period) => (grace_period, false),
            Deadline::AfterOutput => (Duration::ZERO, true),
        };
        let deadline = reactor.read_clock() + grace_period;
        let event = TimerEvent::ShutdownDeadline;
        if let Some(shutdown) = &mut self.shutdown {
            if deadline < shutdown.deadline || shutdown.drains_output && grace_period.is_zero() {
                shutdown.deadline = deadline;
                shutdown.drains_output = drains_output;
                shutdown.timer = reactor.set_timer(Some(shutdown.timer), deadline, event);
            }
            return;
        }
        let mut outbound_streams = BTreeSet::new();
        for conn in self.connections.collect_open() {
            self.update(conn, Connection::handle_shutdown);
            if self.is_outbound_stream(conn) {
                outbound_streams.insert(conn);
            }
        }
        self.shutdown = Some(Shutdown {
            deadline,
            timer: reactor.set_timer(None, deadline, event),
            drains_output,
            first_late_connection: None,
            outbound_streams,
            has_failed_outbound_reads: false,
        });
    }

    fn is_outbound_stream(&self, conn: Conn) -> bool {
        self.get_connection(conn)
            .is_some_and(|connection| connection.is_stream() && connection.is_outbound())
    }

    /// Includes a new connection in a shutdown, or fails if it would keep the shutdown from completing.
    pub(super) fn join_shutdown(
        &mut self,
        reactor: &mut dyn Reactor,
        conn: Conn,
    ) -> io::Result<()> {
        let is_outbound_stream = self.is_outbound_stream(conn);
        let Some(shutdown) = &mut self.shutdown else { return Ok(()) };
        if shutdown.deadline <= reactor.now() {
            return Err(io::Error::other("the loop's shutdown is past its deadline"));
        }
        let first_late_connection = *shutdown.first_late_connection.get_or_insert(conn);
        // An application that reconnects in each close callback would do so forever.
        if self.closing.is_some_and(|closing| closing >= first_late_connection) {
            return Err(io::Error::other("the loop is shutting down"));
        }
        if is_outbound_stream {
            shutdown.outbound_streams.insert(conn);
            // A stream that is opened during a shutdown exists to serve it.
            self.set_shutdown_policy(conn, ShutdownPolicy::KeepReading);
        }
        self.update(conn, Connection::handle_shutdown);
        Ok(())
    }

    pub(super) fn fail_outbound_reads_if_only_outbound_remain(&mut self) {
        let Some(shutdown) = &mut self.shutdown else { return };
        if shutdown.has_failed_outbound_reads
            || self.connections.open_count() > shutdown.outbound_streams.len()
        {
            return;
        }
        shutdown.has_failed_outbound_reads = true;
        for &conn in &shutdown.outbound_streams {
            if let Some(entry) = self.connections.mark_changed(conn) {
                entry.connection.fail_idle_reads();
            }
        }
    }

    /// Closes the outbound streams if only they delay a shutdown and no task is waiting for any, as in a
    /// connection pool. Returns `true` if it has. `timer_count` is the number of the loop's timers.
    pub(super) fn close_unused_streams(&mut self, timer_count: usize) -> bool {
        let Some(shutdown) = &self.shutdown else { return false };
        let streams = &shutdown.outbound_streams;
        let is_unused =
            |&conn: &Conn| self.get_connection(conn).is_some_and(Connection::is_unused_in_shutdown);
        if streams.is_empty()
            || self.connections.open_count() > streams.len()
            || !streams.iter().all(is_unused)
        {
            return false;
        }
        let has_timer = |conn: &&Conn| matches!(self.timers.get(conn.0.slot), Some(Some(_)));
        // The 1 is the timer of the shutdown's deadline.
        let driver_timer_count = 1
            + usize::from(self.ack_check.timer.is_some())
            + usize::from(self.schedule.is_trim_scheduled)
            + streams.iter().filter(has_timer).count();
        if timer_count > driver_timer_count {
            // A task may be sleeping before its next write.
            return false;
        }
        for conn in streams.clone() {
            self.update(conn, Connection::close_unused);
        }
        true
    }

    /// The shutdown event of a service without a callback for it: handles the input that has arrived, then closes.
    pub(super) fn close_for_shutdown(&mut self, conn: Conn) {
        // Closing a relayed connection could truncate a message.
        if self.get_connection(conn).is_some_and(|connection| !connection.is_relayed()) {
            self.read_arrived_input(conn);
            self.update(conn, |connection, _| connection.close_after_input());
        }
    }

    pub(super) fn handle_shutdown_deadline(&mut self) {
        let Some(drains_output) = self.shutdown.as_ref().map(|shutdown| shutdown.drains_output)
        else {
            return;
        };
        for conn in self.connections.collect_open() {
            let probe = self.probe(conn);
            self.update(conn, |connection, buffers| {
                connection.handle_shutdown_deadline(probe, drains_output, buffers);
            });
        }
    }

    /// Ends the shutdown, and returns `true`, if no connection, datagram or job is left to wait for.
    pub(super) fn try_end_shutdown(&mut self, reactor: &mut dyn Reactor, job_count: usize) -> bool {
        let Some(shutdown) = &self.shutdown else { return false };
        // Without connections, every lookup has been abandoned.
        let has_work = job_count > self.lookups.job_count || self.has_unsent_datagrams();
        let may_wait = shutdown.drains_output || reactor.now() < shutdown.deadline;
        if self.connections.open_count() > 0 || has_work && may_wait {
            return false;
        }
        reactor.cancel_timer(Some(shutdown.timer));
        self.shutdown = None;
        true
    }

    /// Resets every connection, and returns them.
    pub(super) fn abort_all(&mut self, get_reason: impl Fn() -> Reason) -> Vec<Conn> {
        let conns = self.connections.collect_open();
        for &conn in &conns {
            self.abort(conn, get_reason());
        }
        conns
    }
}
