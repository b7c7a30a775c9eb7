//! Drives an outbound connection from its DNS lookup to its socket.

use std::io;

use ae_core::Mask;

use super::connection_table::Conn;
use super::lookups::Lookup;
use super::pending_connect::PendingConnect;
use super::reactor::Reactor;
use super::state::Driver;
use crate::system::{Address, Options, ResolveResult};

impl Driver {
    /// Fails if `destination` is not a name and no socket can be opened for it.
    pub(super) fn begin_connect(
        &mut self,
        reactor: &mut dyn Reactor,
        conn: Conn,
        destination: &Address,
        options: Options,
    ) -> io::Result<()> {
        let mut pending = PendingConnect::new(destination.clone(), options, conn.0.slot);
        match destination {
            Address::Name(host, _) => self.start_lookup(reactor, conn, host),
            _ => pending.start_attempt(destination.clone(), &mut self.sockets, reactor)?,
        }
        self.pending_connects.insert(conn, pending);
        Ok(())
    }

    fn start_lookup(&mut self, reactor: &mut dyn Reactor, conn: Conn, host: &str) {
        let Some(lookup) = self.lookups.add_waiter(host, conn) else { return };
        let job = self.sockets.system.resolve_host(host);
        if self.sockets.system.has_simulated_resolver() {
            self.lookups.job_count += 1;
            reactor.start_simulated_lookup(lookup, job);
        } else {
            let handle = reactor.start_lookup(lookup, job, &mut self.lookups.pool);
            self.lookups.set_handle(host, handle);
        }
    }

    pub(super) fn handle_lookup_result(
        &mut self,
        reactor: &mut dyn Reactor,
        lookup: &Lookup,
        result: &ResolveResult,
    ) {
        for conn in self.lookups.take_waiters(lookup) {
            if let Some(pending) = self.pending_connects.get_mut(&conn) {
                pending.add_lookup_result(result);
                self.advance_connect(reactor, conn);
            }
        }
    }

    /// Has no effect on a connection that is not connecting.
    pub(super) fn advance_connect(&mut self, reactor: &mut dyn Reactor, conn: Conn) {
        let Some(entry) = self.connections.get_mut(conn) else { return };
        if !entry.connection.is_connecting() {
            return;
        }
        let Some(pending) = self.pending_connects.get_mut(&conn) else { return };
        match pending.advance(&mut self.sockets, reactor) {
            Some(Ok(socket)) => {
                entry.set_socket(socket);
                entry.interest = Mask::WRITABLE;
                entry.connection.handle_connected(&mut self.buffers);
            }
            Some(Err(error)) => entry.connection.handle_error(error, &mut self.buffers),
            None => return,
        }
        self.cancel_connect(reactor, conn);
        self.connections.mark_changed(conn);
        self.connections.queue_if_due(conn);
    }

    /// Abandons the lookup and the attempts of `conn` that are still in progress.
    pub(super) fn cancel_connect(&mut self, reactor: &mut dyn Reactor, conn: Conn) {
        let Some(pending) = self.pending_connects.remove(&conn) else { return };
        if let Address::Name(host, _) = pending.destination() {
            self.lookups.remove_waiter(host, conn);
        }
        pending.cancel(&mut self.sockets, reactor);
    }
}
