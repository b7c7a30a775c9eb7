//! Creates connections, by a connect, an accept or an adoption.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use super::config::ServiceConfig;
use super::connection_table::{Conn, ConnectionEntry};
use super::limiter::ConnectionPermit;
use super::reactor::Reactor;
use super::state::Driver;
use crate::connection::{Connection, Reason};
use crate::system::{Address, DetachedSocket, Role, Setting, Socket, Target};

impl Driver {
    pub(crate) fn connect(
        &mut self,
        reactor: &mut dyn Reactor,
        destination: &Address,
        timeout: Duration,
        config: &Rc<ServiceConfig>,
    ) -> io::Result<Conn> {
        if matches!(destination, Address::Name(host, _) if host.is_empty()) {
            return Err(io::Error::new(ErrorKind::InvalidInput, "the address names no host"));
        }
        let deadline = reactor.read_clock() + timeout;
        let tls = config.start_tls(Some(destination))?;
        let connection = Connection::new_outbound(Rc::clone(&config.limits), tls, deadline);
        let entry = ConnectionEntry::new(connection, Rc::clone(config), None);
        let conn = self.connections.insert(entry);

        let result = self
            .join_shutdown(reactor, conn)
            .and_then(|()| self.begin_connect(reactor, conn, destination, config.settings.options));
        self.finish_open(reactor, conn, result)?;
        self.advance_connect(reactor, conn);
        Ok(conn)
    }

    pub(crate) fn adopt(
        &mut self,
        reactor: &mut dyn Reactor,
        fd: OwnedFd,
        config: &Rc<ServiceConfig>,
    ) -> io::Result<Conn> {
        let socket = self.sockets.system.adopt(fd, Role::Connection)?;
        self.add_accepted(reactor, socket, config, None)
    }

    /// Serves a connection that another loop has accepted.
    pub(crate) fn attach(
        &mut self,
        reactor: &mut dyn Reactor,
        socket: DetachedSocket,
        permit: ConnectionPermit,
        config: &Rc<ServiceConfig>,
    ) -> io::Result<Conn> {
        let socket = self.sockets.system.attach(socket)?;
        self.add_accepted(reactor, socket, config, Some(permit))
    }

    /// Serves a connected socket. If it cannot be served, it is reset.
    pub(super) fn add_accepted(
        &mut self,
        reactor: &mut dyn Reactor,
        socket: Socket,
        config: &Rc<ServiceConfig>,
        permit: Option<ConnectionPermit>,
    ) -> io::Result<Conn> {
        // A Unix socket has no such option, and needs none.
        _ = self.sockets.system.set(socket, Setting::KeepAlive(config.settings.options.keep_alive));
        let tls = match config.start_tls(None) {
            Ok(tls) => tls,
            Err(error) => {
                self.reset_socket(reactor, socket);
                return Err(error);
            }
        };

        let connection = Connection::new_accepted(Rc::clone(&config.limits), tls);
        let entry = ConnectionEntry::new(connection, Rc::clone(config), Some(socket));
        let interest = entry.interest;
        let conn = self.connections.insert(entry);
        if let Some(permit) = permit
            && let Some(data) = self.data_mut(conn)
        {
            data.push(Box::new(permit));
        }

        let result = self.join_shutdown(reactor, conn).and_then(|()| {
            self.sockets.set_interest(reactor, socket, interest, Target::Connection(conn.0.slot))
        });
        self.finish_open(reactor, conn, result)?;
        Ok(conn)
    }

    pub(super) fn reset_socket(&mut self, reactor: &mut dyn Reactor, socket: Socket) {
        _ = self.sockets.system.set(socket, Setting::ResetOnClose(true));
        self.sockets.close(reactor, socket);
    }

    /// Counts a new connection, or removes it without a callback if `result` is an error.
    fn finish_open(
        &mut self,
        reactor: &mut dyn Reactor,
        conn: Conn,
        result: io::Result<()>,
    ) -> io::Result<()> {
        if result.is_ok() {
            // Queried here, so that a system does not set up batching for a loop without connections.
            self.batches_calls();
            self.counters.opened += 1;
            self.connections.mark_changed(conn);
        } else {
            self.abort(conn, Reason::Aborted);
            self.close_socket(reactor, conn);
            self.remove_connection(conn);
        }
        result
    }
}
