//! A loop's connections, and the queues of those that need a flush or a dispatch.

use std::any::Any;
use std::collections::VecDeque;
use std::num::NonZeroU32;
use std::rc::Rc;

use ae_core::Mask;
use smallvec::SmallVec;

use super::config::ServiceConfig;
use super::table::{Key, SideTable, Slot, Table};
use crate::connection::Connection;
use crate::system::Socket;

/// Identifies a connection. It has no effect once the connection has closed, or on another loop.
///
/// It is `Copy` and `Send`, so another thread can post a reply for it. Ids are ordered by creation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[doc(alias = "ConnectionId")]
pub struct Conn(pub(crate) Key);

/// The application's values for one connection, one of each type.
pub(crate) type ConnectionData = SmallVec<Box<dyn Any>, 1>;

/// A connection, with its socket, its service and its registration state.
pub(super) struct ConnectionEntry {
    pub(super) connection: Connection,
    pub(super) config: Rc<ServiceConfig>,
    /// The bitwise complement of the socket. An `Option<Socket>` is four bytes larger, and eight with padding.
    socket_complement: Option<NonZeroU32>,
    /// The interest that is registered with the system.
    pub(super) interest: Mask,
    pub(super) resets_on_close: bool,
    /// It has been written to since the last check for acknowledgements.
    pub(super) has_unacknowledged_output: bool,
    flags: EntryFlags,
}

bitflags::bitflags! {
    struct EntryFlags: u8 {
        const CHANGED = 1;
        const DUE = 1 << 1;
        /// It has closed, and remains only for the task that holds its stream.
        const RETAINED = 1 << 2;
    }
}

impl ConnectionEntry {
    pub(super) fn new(
        connection: Connection,
        config: Rc<ServiceConfig>,
        socket: Option<Socket>,
    ) -> Self {
        Self {
            interest: connection.get_interest(),
            connection,
            config,
            socket_complement: socket.and_then(|socket| NonZeroU32::new(!socket.0)),
            resets_on_close: false,
            has_unacknowledged_output: false,
            flags: EntryFlags::empty(),
        }
    }

    pub(super) fn is_retained(&self) -> bool {
        self.flags.contains(EntryFlags::RETAINED)
    }

    /// `None` while it is connecting, and once it is retained.
    #[inline]
    pub(super) fn socket(&self) -> Option<Socket> {
        self.socket_complement.map(|complement| Socket(!complement.get()))
    }

    pub(super) fn set_socket(&mut self, socket: Socket) {
        self.socket_complement = NonZeroU32::new(!socket.0);
    }

    pub(super) fn take_socket(&mut self) -> Option<Socket> {
        let socket = self.socket();
        self.socket_complement = None;
        socket
    }
}

#[derive(Default)]
pub(super) struct ConnectionTable {
    entries: Table<ConnectionEntry>,
    retained_count: usize,
    /// By slot.
    data: SideTable<ConnectionData>,
    /// The connections that the next flush visits.
    changed: VecDeque<Conn>,
    /// Those that have a read to make or an event to dispatch.
    due: VecDeque<Conn>,
}

impl ConnectionTable {
    /// The number of connections that have not closed.
    #[inline]
    pub(super) fn open_count(&self) -> usize {
        self.entries.len() - self.retained_count
    }

    pub(super) fn insert(&mut self, entry: ConnectionEntry) -> Conn {
        Conn(self.entries.insert(entry))
    }

    pub(super) fn remove(&mut self, conn: Conn) -> Option<ConnectionEntry> {
        let entry = self.entries.remove(conn.0)?;
        self.retained_count -= usize::from(entry.is_retained());
        Some(entry)
    }

    pub(super) fn retain(&mut self, conn: Conn) {
        if let Some(entry) = self.mark_changed(conn) {
            entry.flags.insert(EntryFlags::RETAINED);
            self.retained_count += 1;
        }
    }

    #[inline]
    pub(super) fn get(&self, conn: Conn) -> Option<&ConnectionEntry> {
        self.entries.get(conn.0)
    }

    #[inline]
    pub(super) fn get_mut(&mut self, conn: Conn) -> Option<&mut ConnectionEntry> {
        self.entries.get_mut(conn.0)
    }

    #[inline]
    pub(super) fn get_conn(&self, slot: Slot) -> Option<Conn> {
        self.entries.get_key(slot).map(Conn)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (Conn, &ConnectionEntry)> {
        self.entries.iter().map(|(key, entry)| (Conn(key), entry))
    }

    pub(super) fn collect_open(&self) -> Vec<Conn> {
        self.iter().filter(|(_, entry)| !entry.is_retained()).map(|(conn, _)| conn).collect()
    }

    /// Returns the entry, and marks it for the next flush.
    #[inline]
    pub(super) fn mark_changed(&mut self, conn: Conn) -> Option<&mut ConnectionEntry> {
        let entry = self.entries.get_mut(conn.0)?;
        if !entry.flags.contains(EntryFlags::CHANGED) {
            entry.flags.insert(EntryFlags::CHANGED);
            self.changed.push_back(conn);
        }
        Some(entry)
    }

    #[inline]
    pub(super) fn changed(&self) -> &VecDeque<Conn> {
        &self.changed
    }

    #[inline]
    pub(super) fn pop_changed(&mut self) -> Option<(Conn, &mut ConnectionEntry)> {
        let conn = self.changed.pop_front()?;
        let entry = self.entries.get_mut(conn.0)?;
        entry.flags.remove(EntryFlags::CHANGED);
        Some((conn, entry))
    }

    /// Queues the connection for the next dispatch if it has work.
    #[inline(always)]
    pub(super) fn queue_if_due(&mut self, conn: Conn) {
        if let Some(entry) = self.entries.get_mut(conn.0)
            && !entry.flags.contains(EntryFlags::DUE)
            && entry.connection.has_work()
        {
            entry.flags.insert(EntryFlags::DUE);
            self.due.push_back(conn);
        }
    }

    #[inline]
    pub(super) fn due(&self) -> &VecDeque<Conn> {
        &self.due
    }

    #[inline]
    pub(super) fn pop_due(&mut self) -> Option<Conn> {
        let conn = self.due.pop_front()?;
        if let Some(entry) = self.entries.get_mut(conn.0) {
            entry.flags.remove(EntryFlags::DUE);
        }
        Some(conn)
    }

    pub(super) fn shrink_queues(&mut self) {
        self.changed.shrink_to(64);
        self.due.shrink_to(64);
    }

    /// The data of a connection that has not closed.
    #[inline]
    pub(super) fn data_mut(&mut self, conn: Conn) -> Option<&mut ConnectionData> {
        if self.entries.get(conn.0)?.is_retained() {
            return None;
        }
        Some(self.data.get_or_default(conn.0.slot))
    }

    pub(super) fn take_all_data(&mut self, conn: Conn) -> ConnectionData {
        self.data.take(conn.0.slot)
    }
}
