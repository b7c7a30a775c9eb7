//! The remote endpoint of a test's connection or datagrams, on the real or the simulated network.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream, UdpSocket};
use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;

use ae_net::Address;
use socket2::{SockRef, Socket};

use crate::simulated::{deliver_pending_packets, with_sim};

/// A non-blocking stream socket. `Deref` and `AsFd` panic if it is simulated.
#[derive(Debug)]
pub(crate) enum Peer {
    Real(Socket),
    Simulated(Rc<ae_sim::Stream>),
}

impl Peer {
    pub(crate) fn from_socket(socket: impl Into<Socket>) -> Self {
        let socket = socket.into();
        socket.set_nonblocking(true).unwrap();
        Self::Real(socket)
    }

    pub(crate) fn from_simulated(stream: ae_sim::Stream) -> Self {
        stream.set_nonblocking(true);
        deliver_pending_packets();
        Self::Simulated(stream.into())
    }

    /// Returns the real socket, which unlike a `Peer` can be sent to another thread.
    pub(crate) fn into_socket(self) -> Socket {
        Socket::try_clone(&self).unwrap()
    }

    pub(crate) fn try_clone(&self) -> io::Result<Self> {
        match self {
            Self::Real(socket) => socket.try_clone().map(Self::Real),
            Self::Simulated(stream) => Ok(Self::Simulated(stream.clone())),
        }
    }

    pub(crate) fn close_write(&self) {
        match self {
            Self::Real(socket) => socket.shutdown(Shutdown::Write).unwrap(),
            Self::Simulated(stream) => with_packet_delivery(|| stream.close_write()).unwrap(),
        }
    }

    pub(crate) fn reset(self) {
        match self {
            // On some systems this fails if the connection has already been reset.
            Self::Real(socket) => _ = socket.set_linger(Some(std::time::Duration::ZERO)),
            Self::Simulated(stream) => {
                with_packet_delivery(|| Rc::into_inner(stream).unwrap().abort())
            }
        }
    }

    pub(crate) fn set_blocking(&self) {
        match self {
            Self::Real(socket) => socket.set_nonblocking(false).unwrap(),
            Self::Simulated(stream) => stream.set_nonblocking(false),
        }
    }
}

/// Runs `operation`, and delivers the pending simulated packets before and after it.
fn with_packet_delivery<R>(operation: impl FnOnce() -> R) -> R {
    deliver_pending_packets();
    let result = operation();
    deliver_pending_packets();
    result
}

pub(crate) fn connect_peer(address: SocketAddr) -> Peer {
    match with_sim(|sim| sim.connect(address).unwrap()) {
        Some(stream) => Peer::from_simulated(stream),
        None => Peer::from_socket(connect_tcp_stream(address)),
    }
}

pub(crate) fn connect_tcp_stream(address: SocketAddr) -> TcpStream {
    let peer = TcpStream::connect(address).unwrap();
    peer.set_nonblocking(true).unwrap();
    peer.set_nodelay(true).unwrap();
    peer
}

pub(crate) fn to_socket_addr(address: &Address) -> SocketAddr {
    let Address::Tcp(address) = address else { panic!("expected a TCP address, got {address}") };
    *address
}

/// Disables the kernel's autotuning of the buffers of `socket`, so that a few MiB always fill them.
pub(crate) fn set_fixed_buffer_sizes(socket: &impl AsFd) {
    SockRef::from(socket).set_recv_buffer_size(200 << 10).unwrap();
    SockRef::from(socket).set_send_buffer_size(200 << 10).unwrap();
}

impl Deref for Peer {
    type Target = Socket;

    fn deref(&self) -> &Socket {
        let Self::Real(socket) = self else { panic!("a simulated peer has no fd") };
        socket
    }
}

impl AsFd for Peer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        Socket::as_fd(self)
    }
}

impl Read for &Peer {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self {
            Peer::Real(socket) => (&*socket).read(buffer),
            Peer::Simulated(stream) => with_packet_delivery(|| (&**stream).read(buffer)),
        }
    }
}

impl Write for &Peer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Peer::Real(socket) => (&*socket).write(bytes),
            Peer::Simulated(stream) => with_packet_delivery(|| (&**stream).write(bytes)),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Read for Peer {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (&*self).read(buffer)
    }
}

impl Write for Peer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (&*self).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A non-blocking UDP socket.
pub(crate) enum UdpPeer {
    Real(UdpSocket),
    Simulated(ae_sim::UdpSocket),
}

impl UdpPeer {
    pub(crate) fn new() -> (Self, SocketAddr) {
        if let Some(socket) = with_sim(|sim| sim.bind_udp("127.0.0.1:0").unwrap()) {
            socket.set_nonblocking(true);
            let address = to_socket_addr(&socket.address());
            return (Self::Simulated(socket), address);
        }
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        socket.set_nonblocking(true).unwrap();
        set_fixed_buffer_sizes(&socket);
        let address = socket.local_addr().unwrap();
        (Self::Real(socket), address)
    }

    pub(crate) fn send_to(&self, bytes: &[u8], destination: SocketAddr) {
        match self {
            Self::Real(socket) => _ = socket.send_to(bytes, destination).unwrap(),
            Self::Simulated(socket) => {
                with_packet_delivery(|| socket.send_to(bytes, destination)).unwrap()
            }
        }
    }

    pub(crate) fn receive(&self) -> io::Result<(Vec<u8>, SocketAddr)> {
        let mut buffer = vec![0; 1 << 16];
        match self {
            Self::Real(socket) => {
                let (len, source) = socket.recv_from(&mut buffer)?;
                Ok((buffer[..len].to_vec(), source))
            }
            Self::Simulated(socket) => with_packet_delivery(|| socket.receive()),
        }
    }
}
