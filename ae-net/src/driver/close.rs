//! Releases the resources of a closed connection.

use super::connection_table::Conn;
use super::reactor::Reactor;
use super::state::Driver;
use crate::system::Setting;

impl Driver {
    /// Follows the close callback. The entry of a stream remains until its task drops it.
    pub(super) fn release_connection(&mut self, reactor: &mut dyn Reactor, conn: Conn) {
        let is_held =
            self.get_connection(conn).is_some_and(|connection| connection.is_held_by_task());
        if is_held {
            self.read_arrived_input(conn);
        }
        self.close_socket(reactor, conn);
        if is_held {
            self.connections.retain(conn);
        } else {
            self.remove_connection(conn);
        }
    }

    /// Closes the socket, and then drops the connection's data, which may hold its permit.
    pub(super) fn close_socket(&mut self, reactor: &mut dyn Reactor, conn: Conn) {
        let Some(entry) = self.connections.get_mut(conn) else { return };
        entry.connection.handle_socket_closed();
        if let Some(socket) = entry.take_socket() {
            // These fail on some systems once the peer has closed, when they no longer matter.
            let resets = entry.connection.resets_on_close();
            if resets != entry.resets_on_close {
                _ = self.sockets.system.set(socket, Setting::ResetOnClose(resets));
            }
            if entry.connection.discards_input_on_close() {
                _ = self.sockets.system.set(socket, Setting::DiscardInput);
            }
            self.sockets.close(reactor, socket);
        } else {
            self.cancel_connect(reactor, conn);
        }
        reactor.cancel_timer(self.timers.take(conn.0.slot));
        self.relay_partners.take(conn.0.slot);
        if let Some(shutdown) = &mut self.shutdown {
            shutdown.outbound_streams.remove(&conn);
        }
        self.may_resume_listeners = true;
        drop(self.connections.take_all_data(conn));
    }

    pub(super) fn remove_connection(&mut self, conn: Conn) {
        if let Some(mut entry) = self.connections.remove(conn) {
            entry.connection.release_buffers(&mut self.buffers);
        }
    }
}
