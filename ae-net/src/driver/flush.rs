//! The flush writes queued output, and updates each connection's interest and timer. It runs no callback, so it writes
//! only output that was queued before the before-sleep hook returned.

use std::time::Duration;

use ae_core::Time;

use super::connection_table::Conn;
use super::reactor::{Reactor, TimerEvent};
use super::state::Driver;
use super::write::apply_write_state;
use crate::system::Target;

/// The interval at which pooled buffers are freed.
const TRIM_INTERVAL: Duration = Duration::from_millis(100);

impl Driver {
    /// With `is_fair`, a connection with much output leaves the remainder for the next flush.
    // After a system call the processor mispredicts each return, so every frame costs time.
    #[inline(always)]
    pub(super) fn flush(&mut self, reactor: &mut dyn Reactor, is_fair: bool) {
        self.send_counters.queued_len = 0;
        self.enforce_budget();
        if self.shutdown.is_some() {
            self.fail_outbound_reads_if_only_outbound_remain();
        }
        for &conn in self.connections.changed() {
            if self.connections.get(conn).is_some_and(|entry| entry.connection.wants_to_write()) {
                self.batches.writers.push_back(conn);
            }
        }
        if !self.batches.writers.is_empty() {
            self.write_queued(is_fair);
        }
        let mut now = None;
        for _ in 0..self.connections.changed().len() {
            self.sync_next_connection(reactor, &mut now);
        }
        if !self.changed_udp.is_empty() {
            self.flush_udp(reactor);
        }
        if self.may_resume_listeners {
            self.resume_suspended_listeners(reactor);
        }
        self.update_ack_timer(reactor);
        if !self.schedule.is_trim_scheduled && !self.buffers.are_pools_trimmed() {
            self.schedule_trim(reactor);
        }
    }

    /// Returns `true` if a flush has left work for the next one.
    #[inline]
    pub(super) fn needs_flush(&self) -> bool {
        !self.connections.changed().is_empty()
    }

    /// `now` is the time of this flush, once a timer has needed it.
    #[inline(always)]
    fn sync_next_connection(&mut self, reactor: &mut dyn Reactor, now: &mut Option<Time>) {
        let Some((conn, entry)) = self.connections.pop_changed() else { return };
        apply_write_state(&mut *self.sockets.system, entry, &mut self.buffers);
        let socket = entry.socket();
        let connection = &mut entry.connection;
        connection.end_task_iteration(&mut self.buffers);

        let interest = connection.get_interest();
        let mut needs_flush = false;
        if let Some(socket) = socket {
            // A connection that has work will usually read again after it, so it stays watched meanwhile.
            let is_transient = || entry.interest.contains(interest) && connection.has_work();
            if interest != entry.interest && !is_transient() {
                entry.interest = interest;
                let target = Target::Connection(conn.0.slot);
                if let Err(error) = self.sockets.set_interest(reactor, socket, interest, target) {
                    connection.handle_error(error, &mut self.buffers);
                    needs_flush = true;
                }
            }
            needs_flush |= connection.wants_to_write();
        }
        connection.collect_wakers(&mut self.wakers);

        if connection.may_need_timer(!interest.is_empty()) {
            // The time spent in callbacks must not count against the peers.
            let now = *now.get_or_insert_with(|| reactor.read_clock());
            self.update_connection_timer(reactor, conn, now);
        }
        self.connections.queue_if_due(conn);
        if needs_flush {
            self.connections.mark_changed(conn);
        }
    }

    fn update_connection_timer(&mut self, reactor: &mut dyn Reactor, conn: Conn, now: Time) {
        let Some(entry) = self.connections.get_mut(conn) else { return };
        let slot = conn.0.slot;
        match entry.connection.poll_deadline(now) {
            Some(deadline) => {
                let timer = self.timers.get_or_default(slot);
                *timer = Some(reactor.set_timer(*timer, deadline, TimerEvent::Connection(slot)));
            }
            None => reactor.cancel_timer(self.timers.take(slot)),
        }
    }

    fn schedule_trim(&mut self, reactor: &mut dyn Reactor) {
        self.schedule.is_trim_scheduled = true;
        reactor.set_timer(None, reactor.now() + TRIM_INTERVAL, TimerEvent::TrimPools);
    }

    pub(super) fn trim_pools(&mut self, reactor: &mut dyn Reactor) {
        self.buffers.trim_pools();
        if self.buffers.are_pools_trimmed() {
            self.schedule.is_trim_scheduled = false;
            self.connections.shrink_queues();
            self.batches.writers.shrink_to(64);
            self.wakers.shrink_to(64);
        } else {
            self.schedule_trim(reactor);
        }
    }
}
