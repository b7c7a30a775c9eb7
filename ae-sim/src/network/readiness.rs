//! Which sockets are ready, as a level-triggered poll would report them.

use std::{io, mem};

use ae_core::Mask;

use super::sockets::{SocketId, SocketKind, TableId};
use super::state::Network;

impl Network {
    #[inline(always)]
    pub(super) fn get_readiness(&self, id: SocketId) -> Mask {
        match &self.tables[id].kind {
            SocketKind::Stream(endpoint) => {
                self.connections[endpoint.slot as usize].get_readiness(endpoint.side)
            }
            SocketKind::Unconnected(_) => Mask::NONE,
            SocketKind::Listener { accept_queue, .. } if accept_queue.is_empty() => Mask::NONE,
            SocketKind::Listener { .. } => Mask::READABLE,
            SocketKind::Udp { queue, .. } if queue.is_empty() => Mask::WRITABLE,
            SocketKind::Udp { .. } => Mask::BOTH,
        }
    }

    /// Returns the directions of a socket's interest in which it is ready. A closed socket has none.
    #[inline]
    pub(crate) fn get_events(&self, id: SocketId) -> Mask {
        match self.tables.0[id.table].sockets.get(id.index) {
            Some(socket) => socket.interest & self.get_readiness(id),
            None => Mask::NONE,
        }
    }

    pub(crate) fn set_interest(&mut self, id: SocketId, interest: Mask) -> io::Result<()> {
        self.tables.get_mut(id)?.interest = interest;
        self.wake_if_ready(id);
        Ok(())
    }

    pub(super) fn wake_if_ready(&mut self, id: SocketId) {
        let socket = &self.tables[id];
        if socket.ready_position.is_some() || !socket.interest.intersects(self.get_readiness(id)) {
            return;
        }
        let table = &mut self.tables.0[id.table];
        table.sockets[id.index].ready_position = Some(table.ready_indexes.len());
        table.ready_indexes.push(id.index);
        if !mem::replace(&mut table.is_woken, true) {
            self.woken_tables.push(id.table);
        }
    }

    /// Fills `indexes` with the sockets that may have an event, in random order. No socket wakes the table's
    /// loop from now until [`try_sleep`](Self::try_sleep).
    pub(crate) fn poll(&mut self, table: TableId, indexes: &mut Vec<usize>) {
        let table = &mut self.tables.0[table];
        table.is_woken = true;
        indexes.clone_from(&table.ready_indexes);
        self.rng.shuffle(indexes);
    }

    /// Returns `true` if no socket of `table` has an event. The next event then wakes its loop.
    pub(crate) fn try_sleep(&mut self, table: TableId) -> bool {
        for position in (0..self.tables.0[table].ready_indexes.len()).rev() {
            let index = self.tables.0[table].ready_indexes[position];
            if self.get_events(SocketId { table, index }).is_empty() {
                self.tables.0[table].clear_ready(index);
            }
        }
        let table = &mut self.tables.0[table];
        table.is_woken = !table.ready_indexes.is_empty();
        !table.is_woken
    }
}
