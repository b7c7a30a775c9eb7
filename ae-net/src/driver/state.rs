//! The state of ae-net for one loop.

use std::any::Any;
use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;
use std::{fmt, io};

use ae_core::{Time, TimerId};
use bytes::Bytes;

use super::connection_table::{Conn, ConnectionData, ConnectionTable};
use super::counters::Counters;
use super::listener_entry::ListenerEntry;
use super::lookups::Lookups;
use super::pending_connect::PendingConnect;
use super::sockets::Sockets;
use super::table::{Key, SideTable, Table};
use super::udp_entry::{Udp, UdpEntry};
use crate::connection::{BufferManager, Connection, Reason};
use crate::system::{
    Address, Datagrams, End, Probe, ReadRequest, Setting, Socket, System, WriteRequest,
};

/// For libraries: a loop's connections, without the loop's types. [`Net::driver`](crate::Net::driver) returns it.
///
/// Its poll methods let tasks consume the connections of a [stream service](crate::Service::for_streams).
/// ae-async's `Stream` is an id that forwards to them.
///
/// ```
/// use std::io::IoSlice;
/// use std::task::{Context, Poll, Waker};
///
/// use ae_net::{Net, Service};
///
/// let mut el = ae_core::EventLoop::<()>::unbounded()?;
/// let (socket, peer) = std::os::unix::net::UnixStream::pair()?;
/// let conn = el.adopt(socket, &Service::for_streams(|_, _, _| {}))?;
///
/// let mut cx = Context::from_waker(Waker::noop());
/// let driver = el.driver();
/// assert!(matches!(driver.poll_write(conn, &mut cx, &[IoSlice::new(b"hello")]), Poll::Ready(Ok(5))));
/// assert!(matches!(driver.poll_shutdown(conn, &mut cx), Poll::Ready(Ok(()))));
/// assert_eq!(std::io::read_to_string(peer)?, "hello");
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Default)]
pub struct Driver {
    pub(super) sockets: Sockets,
    pub(super) connections: ConnectionTable,
    pub(super) buffers: BufferManager,
    /// By slot: each connection's loop timer, and the connection that it is relayed to.
    pub(super) timers: SideTable<Option<TimerId>>,
    pub(super) relay_partners: SideTable<Option<Conn>>,
    pub(super) pending_connects: BTreeMap<Conn, PendingConnect>,
    pub(super) lookups: Lookups,
    /// The streams that `begin_drain` found with queued output.
    pub(super) draining: Vec<Conn>,

    pub(super) listeners: Table<ListenerEntry>,
    /// The listeners that wait for capacity or an fd, each with its timer for another attempt.
    pub(super) suspended_listeners: BTreeMap<Key, Option<TimerId>>,
    /// A connection has closed or been claimed, so the next flush resumes them.
    pub(super) may_resume_listeners: bool,

    pub(super) udp: Table<UdpEntry>,
    pub(super) changed_udp: Vec<Udp>,
    /// The receive buffer of all UDP sockets.
    pub(super) datagrams: Datagrams,

    pub(super) schedule: Schedule,
    pub(super) send_counters: SendCounters,
    pub(super) batches: Batches,
    /// The tasks to wake once the executor has been scheduled.
    pub(super) wakers: Vec<Waker>,
    pub(super) ack_check: AckCheck,
    pub(super) shutdown: Option<Shutdown>,
    /// The connection whose close callback is running.
    pub(super) closing: Option<Conn>,
    pub(super) counters: Counters,
    /// Completes a deferred reply from any thread.
    pub(crate) complete_reply_remotely: Option<Arc<dyn Fn(Conn) + Send + Sync>>,
    /// A panic in a connection's callback closes that connection, and does not unwind further.
    pub(crate) isolates_panics: bool,
}

/// The calls that the driver has scheduled on its loop, and what the current stage permits.
#[derive(Default)]
pub(super) struct Schedule {
    pub(super) is_flush_scheduled: bool,
    pub(super) is_dispatch_scheduled: bool,
    pub(super) is_trim_scheduled: bool,
    /// The loop has a before-sleep hook, and no output may be written before that has run.
    pub(super) is_output_gated: bool,
    /// Tasks are running after a batch of reads, and their flushes wait to share a system call.
    pub(super) is_collecting_writes: bool,
    /// The system makes several reads in one call.
    pub(super) batches_reads: bool,
}

#[derive(Default)]
pub(super) struct SendCounters {
    /// The bytes that have been queued since the last flush.
    pub(super) queued_len: usize,
    /// A measure of all work so far, in units of one small send.
    pub(super) work: u64,
}

/// Empty between uses, and retained for their capacity.
#[derive(Default)]
pub(super) struct Batches {
    pub(super) reads: Vec<ReadRequest>,
    pub(super) readers: Vec<Conn>,
    /// The connections that are waiting to be written.
    pub(super) writers: VecDeque<Conn>,
    pub(super) writes: Vec<WriteRequest<'static>>,
    pub(super) write_results: Vec<WriteResult>,
}

pub(super) struct WriteResult {
    pub(super) conn: Conn,
    pub(super) offered_len: usize,
    pub(super) result: io::Result<usize>,
}

/// The loop's one timer for detecting peers that no longer acknowledge output.
#[derive(Default)]
pub(super) struct AckCheck {
    /// The shortest interval among the connections that have been written to since the last flush.
    pub(super) requested_interval: Option<Duration>,
    pub(super) timer: Option<(Time, TimerId)>,
}

pub(super) struct Shutdown {
    pub(super) deadline: Time,
    pub(super) timer: TimerId,
    /// After the deadline, queued output is still written for as long as its peer makes progress.
    pub(super) drains_output: bool,
    /// The first connection that was opened during the shutdown.
    pub(super) first_late_connection: Option<Conn>,
    /// The outbound streams, whose idle reads fail once no other connection is left, since the replies on those
    /// may depend on them.
    pub(super) outbound_streams: std::collections::BTreeSet<Conn>,
    pub(super) has_failed_outbound_reads: bool,
}

impl Driver {
    /// Passes a connection to `change`, and marks it for the next flush. Returns `None` if `conn` is stale.
    #[inline]
    pub(crate) fn update<R>(
        &mut self,
        conn: Conn,
        change: impl FnOnce(&mut Connection, &mut BufferManager) -> R,
    ) -> Option<R> {
        let entry = self.connections.mark_changed(conn)?;
        let result = change(&mut entry.connection, &mut self.buffers);
        self.enforce_budget();
        Some(result)
    }

    #[inline]
    pub(crate) fn get_connection(&self, conn: Conn) -> Option<&Connection> {
        Some(&self.connections.get(conn)?.connection)
    }

    #[inline]
    pub(crate) fn send(&mut self, conn: Conn, bytes: &[u8], owner: Option<&Bytes>) -> bool {
        self.send_counters.queued_len = self.send_counters.queued_len.saturating_add(bytes.len());
        self.send_counters.work += 1 + bytes.len() as u64 / 256;
        let is_accepted =
            self.update(conn, |connection, buffers| connection.send(bytes, owner, buffers));
        is_accepted == Some(true)
    }

    /// Discards the connection's queued output and resets it. Its close event reports `reason`.
    pub fn abort(&mut self, conn: Conn, reason: Reason) {
        self.update(conn, |connection, buffers| connection.abort(reason, buffers));
    }

    /// As [`Net::owe_reply`](crate::Net::owe_reply), until a call of [`complete_reply`](Self::complete_reply).
    #[inline]
    pub fn defer_reply(&mut self, conn: Conn) {
        self.update(conn, |connection, _| connection.defer_reply());
    }

    /// Undoes one call of [`defer_reply`](Self::defer_reply).
    #[inline]
    pub fn complete_reply(&mut self, conn: Conn) {
        self.update(conn, Connection::complete_reply);
    }

    /// As [`Net::peer_address`](crate::Net::peer_address).
    #[must_use]
    pub fn peer_address(&self, conn: Conn) -> Option<Address> {
        self.sockets.system.address(self.get_socket(conn)?, End::Peer).ok()
    }

    pub(crate) fn get_fd(&self, conn: Conn) -> Option<BorrowedFd<'_>> {
        self.sockets.system.fd(self.get_socket(conn)?)
    }

    /// A connection's socket or, while it is connecting, that of its first attempt.
    fn get_socket(&self, conn: Conn) -> Option<Socket> {
        let socket = self.connections.get(conn)?.socket();
        socket.or_else(|| self.pending_connects.get(&conn)?.sockets().next())
    }

    pub(super) fn probe(&mut self, conn: Conn) -> Probe {
        match self.connections.get(conn).and_then(|entry| entry.socket()) {
            Some(socket) => self.sockets.system.probe(socket),
            None => Probe::default(),
        }
    }

    pub(crate) fn counters(&self) -> Counters {
        self.counters.with_open(self.connections.open_count())
    }

    pub(crate) fn has_sockets(&self) -> bool {
        self.connections.open_count() + self.listeners.len() > 0
    }

    pub(crate) fn is_shutting_down(&self) -> bool {
        self.shutdown.is_some()
    }

    pub(crate) fn set_system(&mut self, system: Box<dyn System>) -> io::Result<()> {
        if self.has_sockets() || self.udp.len() > 0 {
            return Err(io::Error::new(
                io::ErrorKind::ResourceBusy,
                "cannot replace the system of a loop that has open sockets",
            ));
        }
        self.sockets.system = system;
        Ok(())
    }

    pub(crate) fn batches_calls(&mut self) -> bool {
        self.schedule.batches_reads = self.sockets.system.batch_size() > 1;
        self.schedule.batches_reads
    }

    #[inline]
    pub(crate) fn data_mut(&mut self, conn: Conn) -> Option<&mut ConnectionData> {
        self.connections.data_mut(conn)
    }

    pub(crate) fn take_data<T: Any>(&mut self, conn: Conn) -> Option<Box<T>> {
        let data = self.data_mut(conn)?;
        let index = data.iter().position(|value| value.is::<T>())?;
        data.swap_remove(index).downcast().ok()
    }

    pub(crate) fn set_budget(&mut self, budget: usize) {
        self.buffers.set_budget(budget);
        self.enforce_budget();
    }

    #[inline]
    pub(super) fn enforce_budget(&mut self) {
        if self.buffers.used_bytes() > self.buffers.budget() {
            self.evict_largest_connections();
        }
    }

    /// Closes the connections that buffer the most. It frees 1/64 of the budget extra, since it has to sort them all.
    #[cold]
    fn evict_largest_connections(&mut self) {
        let mut candidates = Vec::new();
        for (conn, entry) in self.connections.iter() {
            if let len @ 1.. = entry.connection.buffered_len() {
                candidates.push((Reverse(len), conn));
            }
        }
        candidates.sort_unstable();
        let budget = self.buffers.budget();
        for (_, conn) in candidates {
            if self.buffers.used_bytes() <= budget - budget / 64 {
                break;
            }
            if let Some(entry) = self.connections.mark_changed(conn) {
                entry.connection.abort(Reason::MemoryBudget(budget), &mut self.buffers);
            }
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        // No caller is left to receive an error.
        let system = &mut self.sockets.system;
        for (_, entry) in self.connections.iter() {
            let Some(socket) = entry.socket() else { continue };
            if entry.connection.is_incomplete() {
                _ = system.set(socket, Setting::Abandoned);
            } else {
                _ = system.set(socket, Setting::DiscardInput);
            }
        }
        for socket in self.pending_connects.values().flat_map(PendingConnect::sockets) {
            _ = system.set(socket, Setting::Abandoned);
        }
    }
}

impl fmt::Debug for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Driver").field("counters", &self.counters()).finish_non_exhaustive()
    }
}
