//! Sockets that a test uses itself, as it would those of `std::net`. They are on the host `test`, and a call
//! that blocks runs the simulation meanwhile.

use std::cell::{Cell, RefMut};
use std::fmt;
use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::rc::Rc;

use ae_net::system::{ConnectStatus, Datagrams, End, Options, Setting};
use ae_net::{Address, ToAddress};

use crate::engine::{Engine, TEST_HOST};
use crate::network::{Network, SocketId, TableId};
use crate::sim::Sim;

/// A connection that reads and writes as `std::net::TcpStream` does. Dropping it closes it.
///
/// A call that would block for ever, or past the [wait timeout](Sim::set_wait_timeout), fails with `TimedOut`.
///
/// ```
/// use std::io::{Read, Write};
///
/// use ae_net::{Net, Service};
///
/// let mut sim = ae_sim::Sim::new(7);
/// sim.host("echo", |el| {
///     let echo = Service::new(|el, (), conn, input| {
///         el.send(conn, input);
///         input.len()
///     });
///     el.listen(":7", &echo).map(drop)
/// });
/// let mut stream = sim.connect("echo:7")?;
/// stream.write_all(b"hello")?;
/// stream.close_write()?;
/// assert_eq!(std::io::read_to_string(stream)?, "hello");
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Debug)]
pub struct Stream(SocketHandle);

/// A listening socket, for a test that acts as the server. See [`Sim::listen`].
#[derive(Debug)]
pub struct Listener(SocketHandle);

/// A socket for datagrams. See [`Sim::bind_udp`].
#[derive(Debug)]
pub struct UdpSocket(SocketHandle);

struct SocketHandle {
    table: Rc<TestSocketTable>,
    id: SocketId,
    is_blocking: Cell<bool>,
}

/// A listener shares it with the streams that it has accepted.
struct TestSocketTable {
    engine: Rc<Engine>,
    id: TableId,
}

impl Sim {
    fn open_socket(
        &self,
        address: &Address,
        action: &str,
        open: impl FnOnce(&mut Network, TableId, &Address, &Options) -> io::Result<SocketId>,
    ) -> io::Result<SocketHandle> {
        let host = self.engine.find_host(TEST_HOST);
        let id = self.engine.network.borrow_mut().add_table(host);
        let table = Rc::new(TestSocketTable { engine: Rc::clone(&self.engine), id });
        let mut network = self.engine.network.borrow_mut();
        let result = resolve_address(&network, address)
            .and_then(|address| open(&mut network, id, &address, &Options::default()));
        drop(network);
        let id = result.map_err(|source| add_context(action, address, source))?;
        Ok(SocketHandle { table, id, is_blocking: Cell::new(true) })
    }

    /// Connects from the host `test`.
    ///
    /// # Errors
    /// The host is unknown, refuses the connection, or does not respond.
    pub fn connect(&mut self, address: impl ToAddress) -> io::Result<Stream> {
        let address = address.to_address()?;
        let socket = self.open_socket(&address, "connect to", Network::open)?;
        let result = socket.call_blocking("connect", |network, id| match network.connect(id)? {
            ConnectStatus::Connected => Ok(()),
            ConnectStatus::InProgress | ConnectStatus::Retry => Err(ErrorKind::WouldBlock.into()),
        });
        result.map_err(|source| add_context("connect to", &address, source))?;
        Ok(Stream(socket))
    }

    /// Listens on the host `test`. With the address `:80`, a program can connect to `test:80`.
    ///
    /// # Errors
    /// The address is in use, or is not that host's.
    pub fn listen(&mut self, address: impl ToAddress) -> io::Result<Listener> {
        self.open_socket(&address.to_address()?, "listen on", Network::listen).map(Listener)
    }

    /// Opens a UDP socket on the host `test`.
    ///
    /// # Errors
    /// As [`listen`](Self::listen).
    pub fn bind_udp(&mut self, address: impl ToAddress) -> io::Result<UdpSocket> {
        let bind = |network: &mut Network, table, address: &Address, options: &Options| {
            network.bind_udp(table, to_socket_addr(address)?, options)
        };
        self.open_socket(&address.to_address()?, "bind a UDP socket to", bind).map(UdpSocket)
    }
}

fn add_context(action: &str, address: &Address, source: io::Error) -> io::Error {
    ae_core::Error::Os { action: format!("{action} {address}"), source }.into()
}

/// Replaces a host name with its IPv4 address.
fn resolve_address(network: &Network, address: &Address) -> io::Result<Address> {
    let Address::Name(name, port) = address else { return Ok(address.clone()) };
    let ip = if name.is_empty() { None } else { network.lock_dns().resolve(name)?.pop() };
    Ok(Address::Tcp(SocketAddr::new(ip.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), *port)))
}

fn to_socket_addr(address: &Address) -> io::Result<SocketAddr> {
    let Address::Tcp(address) = *address else {
        let message = format!("UDP needs a host and a port, got {address}");
        return Err(io::Error::new(ErrorKind::InvalidInput, message));
    };
    Ok(address)
}

impl SocketHandle {
    fn network_mut(&self) -> RefMut<'_, Network> {
        self.table.engine.network.borrow_mut()
    }

    /// Repeats `call`, and runs the simulation, for as long as it fails with `WouldBlock`.
    fn call_blocking<R>(
        &self,
        operation: &str,
        mut call: impl FnMut(&mut Network, SocketId) -> io::Result<R>,
    ) -> io::Result<R> {
        if !self.is_blocking.get() {
            return call(&mut self.network_mut(), self.id);
        }
        let attempt = || match call(&mut self.network_mut(), self.id) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => None,
            result => Some(result),
        };
        self.table.engine.run_until(attempt).map_err(|reason| {
            io::Error::new(ErrorKind::TimedOut, format!("the test's {operation} {reason}"))
        })?
    }

    fn get_local_address(&self) -> Address {
        let result = self.network_mut().get_address(self.id, End::Local);
        result.expect("a test's socket is open until it is dropped")
    }
}

impl Drop for SocketHandle {
    fn drop(&mut self) {
        self.network_mut().close(self.id);
    }
}

impl Drop for TestSocketTable {
    fn drop(&mut self) {
        self.engine.network.borrow_mut().remove_table(self.id);
    }
}

impl fmt::Debug for SocketHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.get_local_address().fmt(f)
    }
}

impl Stream {
    /// Returns the local address.
    #[must_use]
    #[doc(alias = "local_addr")]
    pub fn address(&self) -> Address {
        self.0.get_local_address()
    }

    /// If `is_nonblocking`, a call that would block fails with `WouldBlock`.
    pub fn set_nonblocking(&self, is_nonblocking: bool) {
        self.0.is_blocking.set(!is_nonblocking);
    }

    /// Sends FIN. The stream can still be read.
    ///
    /// # Errors
    /// The connection has failed.
    #[doc(alias = "shutdown")]
    pub fn close_write(&self) -> io::Result<()> {
        self.0.network_mut().shutdown_write(self.0.id)
    }

    /// Closes the connection with a reset.
    pub fn abort(self) {
        let result = self.0.network_mut().set_option(self.0.id, Setting::ResetOnClose(true));
        result.expect("a `Stream` is a connected socket");
    }
}

impl Read for &Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if buffer.is_empty() {
            return Ok(0);
        }
        self.0.call_blocking("read", |network, id| {
            network.read(id, buffer.len(), |bytes| buffer[..bytes.len()].copy_from_slice(bytes))
        })
    }
}

impl Write for &Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if bytes.is_empty() {
            return Ok(0);
        }
        self.0.call_blocking("write", |network, id| network.write(id, &[IoSlice::new(bytes)]))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (&*self).read(buffer)
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (&*self).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Listener {
    /// Returns the local address. After a bind to port 0, it has the port that was assigned.
    #[must_use]
    #[doc(alias = "local_addr")]
    pub fn address(&self) -> Address {
        self.0.get_local_address()
    }

    /// Waits for a connection.
    ///
    /// # Errors
    /// None arrives before the [wait timeout](Sim::set_wait_timeout).
    pub fn accept(&self) -> io::Result<Stream> {
        let id = self.0.call_blocking("accept", Network::accept)?;
        let table = Rc::clone(&self.0.table);
        Ok(Stream(SocketHandle { table, id, is_blocking: Cell::new(true) }))
    }
}

impl UdpSocket {
    /// Returns the local address. After a bind to port 0, it has the port that was assigned.
    #[must_use]
    #[doc(alias = "local_addr")]
    pub fn address(&self) -> Address {
        self.0.get_local_address()
    }

    /// If `is_nonblocking`, a call that would block fails with `WouldBlock`.
    pub fn set_nonblocking(&self, is_nonblocking: bool) {
        self.0.is_blocking.set(!is_nonblocking);
    }

    /// Sends one datagram.
    ///
    /// # Errors
    /// The host is unknown, or the datagram is too long.
    pub fn send_to(&self, bytes: &[u8], destination: impl ToAddress) -> io::Result<()> {
        let destination = destination.to_address()?;
        let mut network = self.0.network_mut();
        let destination = to_socket_addr(&resolve_address(&network, &destination)?)?;
        network.send_to(self.0.id, destination.into(), bytes)
    }

    /// Waits for a datagram, and returns it with its sender's address.
    ///
    /// # Errors
    /// None arrives before the [wait timeout](Sim::set_wait_timeout).
    #[doc(alias = "recv_from")]
    pub fn receive(&self) -> io::Result<(Vec<u8>, SocketAddr)> {
        let mut datagrams = Datagrams::default();
        self.0
            .call_blocking("receive", |network, id| network.receive_from(id, &mut datagrams, 1))?;
        Ok((datagrams.buffer, datagrams.list[0].1.address))
    }
}
