//! The kernel's sockets as a [`System`]. Each `Socket` holds its fd.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind, IoSlice};
use std::net::{IpAddr, Shutdown, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::{fmt, process};

use socket2::{SockAddr, Type};

use super::listener::{self, AcceptedSocket, ListenerState};
use super::ring::Ring;
use super::send_file::send_file;
use super::udp::Udp;
use super::{probe, syscalls};
use crate::system::address::Address;
use crate::system::datagrams::{DatagramBatch, Datagrams};
use crate::system::interface::{
    AckStatus, ConnectStatus, DetachedSocket, End, Options, Probe, ResolveJob, Role, Setting,
    System, read_each, write_each,
};
use crate::system::requests::{ReadBuffer, ReadRequest, Socket, WriteRequest};

/// A smaller batch is cheaper as separate system calls.
const DEFAULT_MIN_BATCH_LEN: usize = 4;

struct SocketEntry {
    socket: socket2::Socket,
    has_sent_fin: bool,
    /// The keep-alive idle time that is set on `socket`, or 0.
    keep_alive_seconds: u16,
}

/// Indexed by fd. Every call looks its socket up here, so that a forged `Socket` cannot reach an fd that this table
/// does not own.
#[derive(Default)]
struct SocketTable(Vec<Option<SocketEntry>>);

impl SocketTable {
    fn insert(&mut self, socket: socket2::Socket, keep_alive_seconds: u16) -> Socket {
        let fd = socket.as_raw_fd() as usize;
        if fd >= self.0.capacity() {
            // Not doubled, since unused slots would increase the memory per idle connection.
            self.0.reserve_exact(fd + 1 - self.0.len() + fd / 16);
        }
        if fd >= self.0.len() {
            self.0.resize_with(fd + 1, || None);
        }
        self.0[fd] = Some(SocketEntry { socket, has_sent_fin: false, keep_alive_seconds });
        Socket(fd as u32)
    }

    #[inline]
    fn get(&self, Socket(fd): Socket) -> io::Result<&socket2::Socket> {
        match self.0.get(fd as usize) {
            Some(Some(entry)) => Ok(&entry.socket),
            _ => Err(new_bad_socket_error()),
        }
    }

    fn get_entry(&mut self, Socket(fd): Socket) -> io::Result<&mut SocketEntry> {
        self.0.get_mut(fd as usize).and_then(Option::as_mut).ok_or_else(new_bad_socket_error)
    }

    fn remove(&mut self, Socket(fd): Socket) -> Option<SocketEntry> {
        self.0.get_mut(fd as usize)?.take()
    }
}

fn new_bad_socket_error() -> io::Error {
    io::Error::from_raw_os_error(libc::EBADF)
}

type Resolver = Arc<dyn Fn(&str) -> io::Result<Vec<SocketAddr>> + Send + Sync>;

/// The kernel's sockets. A loop uses this unless it is given another system.
pub struct Kernel {
    /// Dropped first, so that a path is removed before another process could find it stale.
    listeners: BTreeMap<Socket, ListenerState>,
    sockets: SocketTable,
    /// The destinations of the sockets whose connect the kernel has not begun.
    destinations: BTreeMap<Socket, SockAddr>,
    udp: BTreeMap<Socket, Udp>,
    ring: Ring,
    min_batch_len: Option<usize>,
    #[cfg(target_os = "linux")]
    pipe: super::splice::Pipe,
    resolver: Resolver,
    process_id: u32,
}

impl Default for Kernel {
    fn default() -> Self {
        Self::with_socket_addr_resolver(syscalls::resolve_host)
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kernel").finish_non_exhaustive()
    }
}

impl Kernel {
    /// Uses `resolver` instead of `getaddrinfo` to resolve host names. `resolver` may block.
    ///
    /// ```
    /// use ae_net::{Net, system::Kernel};
    ///
    /// let mut el = ae_core::EventLoop::<()>::unbounded()?;
    /// el.use_system(Kernel::with_resolver(|_host| Ok(vec![[127, 0, 0, 1].into()])))?;
    /// # Ok::<(), std::io::Error>(())
    /// ```
    #[doc(alias("dns", "getaddrinfo"))]
    pub fn with_resolver(
        resolver: impl Fn(&str) -> io::Result<Vec<IpAddr>> + Send + Sync + 'static,
    ) -> Self {
        Self::with_socket_addr_resolver(move |host| {
            Ok(resolver(host)?.into_iter().map(|ip| SocketAddr::new(ip, 0)).collect())
        })
    }

    /// As [`with_resolver`](Self::with_resolver), but the results are socket addresses, so that a link-local
    /// IPv6 address can have a scope id. Their ports are ignored.
    ///
    /// ```
    /// use std::net::{Ipv6Addr, SocketAddrV6};
    ///
    /// use ae_net::{Net, system::Kernel};
    ///
    /// let router = SocketAddrV6::new(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1), 0, 0, 2);
    /// let mut el = ae_core::EventLoop::<()>::unbounded()?;
    /// el.use_system(Kernel::with_socket_addr_resolver(move |_host| Ok(vec![router.into()])))?;
    /// # Ok::<(), std::io::Error>(())
    /// ```
    pub fn with_socket_addr_resolver(
        resolver: impl Fn(&str) -> io::Result<Vec<SocketAddr>> + Send + Sync + 'static,
    ) -> Self {
        Self {
            listeners: BTreeMap::new(),
            sockets: SocketTable::default(),
            destinations: BTreeMap::new(),
            udp: BTreeMap::new(),
            ring: Ring::default(),
            min_batch_len: Some(DEFAULT_MIN_BATCH_LEN),
            #[cfg(target_os = "linux")]
            pipe: super::splice::Pipe::default(),
            resolver: Arc::new(resolver),
            process_id: process::id(),
        }
    }

    /// With the feature `uring`, sets the minimum number of reads or writes that are submitted to io_uring as one
    /// batch. The default is 4. With `None`, io_uring is never used.
    ///
    /// ```
    /// use ae_net::{Net, system::Kernel};
    ///
    /// let mut el = ae_core::EventLoop::<()>::unbounded()?;
    /// el.use_system(Kernel::default().smallest_batch(None))?;
    /// assert!(!el.batches_calls());
    /// # Ok::<(), std::io::Error>(())
    /// ```
    #[must_use]
    #[doc(alias = "min_batch_size")]
    pub fn smallest_batch(self, call_count: impl Into<Option<usize>>) -> Self {
        Self { min_batch_len: call_count.into().map(|count| count.max(1)), ..self }
    }

    #[inline]
    fn can_use_ring(&self, mut batch: impl ExactSizeIterator<Item = Socket>) -> bool {
        self.min_batch_len.is_some_and(|min_len| batch.len() >= min_len)
            && batch.all(|socket| self.sockets.get(socket).is_ok())
    }

    fn insert_listener(&mut self, (socket, state): (socket2::Socket, ListenerState)) -> Socket {
        let socket = self.sockets.insert(socket, 0);
        self.listeners.insert(socket, state);
        socket
    }

    fn insert_connection(&mut self, socket: socket2::Socket) -> Socket {
        syscalls::prepare_connection(&socket);
        self.sockets.insert(socket, 0)
    }
}

impl System for Kernel {
    fn resolve_host(&mut self, host: &str) -> ResolveJob {
        let resolver = Arc::clone(&self.resolver);
        let host = host.to_owned();
        Box::new(move || resolver(&host))
    }

    fn listen(&mut self, address: &Address, options: &Options) -> io::Result<Socket> {
        Ok(self.insert_listener(listener::bind(address, options)?))
    }

    fn accept(&mut self, listener: Socket) -> io::Result<Socket> {
        let state = self.listeners.get(&listener).ok_or_else(new_bad_socket_error)?;
        let socket = state.accept(self.sockets.get(listener)?)?;
        Ok(self.sockets.insert(socket, state.inherited_keep_alive_seconds()))
    }

    fn open(&mut self, address: &Address, options: &Options) -> io::Result<Socket> {
        let (socket, destination) = syscalls::create_socket(address, Type::STREAM)?;
        if let Some(source) = options.source
            && !destination.is_unix()
        {
            // Otherwise the bind reserves a port for all destinations, which can exhaust the ephemeral ports.
            #[cfg(any(target_os = "linux", target_os = "android"))]
            syscalls::set_int_option(&socket, libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1);
            syscalls::prepare_port(&socket, source, options)?;
            socket.bind(&source.into())?;
        }
        let socket = self.insert_connection(socket);
        self.destinations.insert(socket, destination);
        Ok(socket)
    }

    fn connect(&mut self, socket: Socket) -> io::Result<ConnectStatus> {
        let os_socket = self.sockets.get(socket)?;
        if let Some(destination) = self.destinations.get(&socket) {
            if let Err(error) = os_socket.connect(destination) {
                match error.raw_os_error() {
                    Some(libc::EAGAIN) if destination.is_unix() => return Ok(ConnectStatus::Retry),
                    Some(libc::EINPROGRESS | libc::EINTR) => {}
                    _ => return Err(error),
                }
            }
            self.destinations.remove(&socket);
        }
        if syscalls::is_connected(os_socket)? {
            Ok(ConnectStatus::Connected)
        } else {
            Ok(ConnectStatus::InProgress)
        }
    }

    fn adopt(&mut self, fd: OwnedFd, role: Role) -> io::Result<Socket> {
        if role == Role::Listener {
            return Ok(self.insert_listener(listener::adopt(fd)?));
        }
        let socket = socket2::Socket::from(fd);
        let result =
            syscalls::check_role(&socket, role).and_then(|()| socket.set_nonblocking(true));
        if let Err(error) = result {
            _ = syscalls::set_reset_on_close(&socket, true);
            return Err(error);
        }
        Ok(self.insert_connection(socket))
    }

    fn detach(&mut self, socket: Socket) -> io::Result<DetachedSocket> {
        let entry = self.sockets.remove(socket).ok_or_else(new_bad_socket_error)?;
        Ok(Box::new(AcceptedSocket::new(entry.socket, entry.keep_alive_seconds)))
    }

    fn attach(&mut self, socket: DetachedSocket) -> io::Result<Socket> {
        let Ok(accepted) = socket.downcast::<AcceptedSocket>() else {
            let message = "the socket was accepted by a system other than the kernel";
            return Err(io::Error::new(ErrorKind::Unsupported, message));
        };
        let (socket, keep_alive_seconds) = accepted.into_parts();
        Ok(self.sockets.insert(socket, keep_alive_seconds))
    }

    #[inline]
    fn read(&mut self, socket: Socket, buffer: &mut ReadBuffer<'_>) -> io::Result<()> {
        buffer.receive_from(self.sockets.get(socket)?)
    }

    #[inline]
    fn write(
        &mut self,
        socket: Socket,
        slices: &[IoSlice<'_>],
        has_more: bool,
    ) -> io::Result<usize> {
        syscalls::send_slices(self.sockets.get(socket)?, slices, has_more)
    }

    fn batch_size(&mut self) -> usize {
        if self.min_batch_len.is_some() { self.ring.batch_size() } else { 1 }
    }

    fn read_batch(&mut self, batch: &mut [ReadRequest]) {
        let uses_ring = self.can_use_ring(batch.iter().map(|request| request.socket));
        let completed_count = if uses_ring { self.ring.read_batch(batch) } else { 0 };
        read_each(self, &mut batch[completed_count..]);
    }

    fn write_batch(&mut self, batch: &mut [WriteRequest<'_>]) {
        let uses_ring = self.can_use_ring(batch.iter().map(|request| request.socket));
        let completed_count = if uses_ring { self.ring.write_batch(batch) } else { 0 };
        write_each(self, &mut batch[completed_count..]);
    }

    fn send_file(
        &mut self,
        socket: Socket,
        file: &File,
        offset: u64,
        len: usize,
    ) -> Option<io::Result<usize>> {
        match self.sockets.get(socket) {
            Ok(socket) => send_file(socket, file, offset, len),
            Err(error) => Some(Err(error)),
        }
    }

    #[cfg(target_os = "linux")]
    fn splice(
        &mut self,
        source: Socket,
        destination: Socket,
    ) -> Option<crate::system::interface::Spliced> {
        use crate::system::interface::Spliced;
        match (self.sockets.get(source), self.sockets.get(destination)) {
            (Ok(source), Ok(destination)) => self.pipe.forward(source.as_fd(), destination.as_fd()),
            (Err(error), _) => Some(Spliced::ReadFailed(error)),
            (_, Err(error)) => Some(Spliced::WriteFailed(error)),
        }
    }

    fn bind(&mut self, address: SocketAddr, options: &Options) -> io::Result<Socket> {
        let (socket, os_address) = syscalls::create_socket(&Address::Tcp(address), Type::DGRAM)?;
        syscalls::prepare_port(&socket, address, options)?;
        socket.bind(&os_address)?;
        let udp = Udp::new(&socket, address)?;
        let socket = self.sockets.insert(socket, 0);
        self.udp.insert(socket, udp);
        Ok(socket)
    }

    fn receive_from(&mut self, socket: Socket, datagrams: &mut Datagrams) -> io::Result<()> {
        let udp = self.udp.get(&socket).ok_or_else(new_bad_socket_error)?;
        udp.receive(self.sockets.get(socket)?, datagrams)
    }

    fn send_to(&mut self, socket: Socket, batch: DatagramBatch<'_>) -> io::Result<usize> {
        let udp = self.udp.get(&socket).ok_or_else(new_bad_socket_error)?;
        udp.send(self.sockets.get(socket)?, batch)
    }

    fn shutdown_write(&mut self, socket: Socket) -> io::Result<()> {
        let entry = self.sockets.get_entry(socket)?;
        entry.has_sent_fin = true;
        match entry.socket.shutdown(Shutdown::Write) {
            // The peer has closed. After a reset it has not received all output, so that is an error.
            Err(error) if error.kind() == ErrorKind::NotConnected => {
                match entry.socket.take_error()? {
                    Some(error) => Err(error),
                    None => Ok(()),
                }
            }
            result => result,
        }
    }

    fn probe(&mut self, socket: Socket) -> Probe {
        match self.sockets.get_entry(socket) {
            Ok(entry) => probe::probe_socket(&entry.socket, entry.has_sent_fin),
            Err(error) => Probe { error: Some(error), ..Probe::default() },
        }
    }

    fn get_ack_status(&mut self, socket: Socket) -> AckStatus {
        self.sockets.get(socket).map_or(AckStatus::Complete, probe::get_ack_status)
    }

    fn set(&mut self, socket: Socket, setting: Setting) -> io::Result<()> {
        let entry = self.sockets.get_entry(socket)?;
        match setting {
            Setting::KeepAlive(idle_time) => {
                let seconds = syscalls::to_keep_alive_seconds(idle_time);
                if seconds != entry.keep_alive_seconds {
                    syscalls::set_keep_alive(&entry.socket, seconds)?;
                    entry.keep_alive_seconds = seconds;
                }
                Ok(())
            }
            Setting::ResetOnClose(resets) => syscalls::set_reset_on_close(&entry.socket, resets),
            // A forked child shares the socket with its parent, which may yet complete the stream.
            Setting::Abandoned | Setting::DiscardInput if process::id() != self.process_id => {
                Ok(())
            }
            Setting::Abandoned => syscalls::set_reset_on_close(&entry.socket, true),
            Setting::DiscardInput => {
                if probe::get_undelivered_len(&entry.socket) > 0 {
                    syscalls::discard_input(&entry.socket);
                }
                Ok(())
            }
        }
    }

    fn address(&self, socket: Socket, end: End) -> io::Result<Address> {
        let socket = self.sockets.get(socket)?;
        let address = if end == End::Local { socket.local_addr() } else { socket.peer_addr() };
        Ok(syscalls::to_address(&address?))
    }

    fn fd(&self, socket: Socket) -> Option<BorrowedFd<'_>> {
        Some(self.sockets.get(socket).ok()?.as_fd())
    }

    fn close(&mut self, socket: Socket) {
        self.listeners.remove(&socket);
        self.udp.remove(&socket);
        self.destinations.remove(&socket);
        self.sockets.remove(socket);
    }
}
