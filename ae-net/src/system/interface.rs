//! The trait through which ae-net does all socket and file I/O.

use std::any::Any;
use std::fs::File;
use std::io::{self, ErrorKind, IoSlice};
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use ae_core::Mask;

use super::address::Address;
use super::datagrams::{DatagramBatch, Datagrams};
use super::file::{FileKind, inspect_file};
use super::requests::{ReadBuffer, ReadRequest, Socket, WriteRequest};

/// Sockets, with no buffers, limits or timeouts. A loop uses the [`Kernel`](super::Kernel) unless it is given
/// another system with [`Net::use_system`](crate::Net::use_system).
///
/// No method blocks on a peer: it fails with `WouldBlock` instead. No method receives an [`Address::Name`]. Dropping
/// the system closes its sockets.
///
/// The loop polls each socket that has an [`fd`](Self::fd). For any other socket, the system receives its
/// [interest](Self::set_interest) and reports its readiness.
///
/// A socket cannot be closed while its fd is borrowed:
///
/// ```compile_fail,E0502
/// use ae_net::system::{Kernel, Socket, System};
///
/// let mut kernel = Kernel::default();
/// let fd = kernel.fd(Socket(3));
/// kernel.close(Socket(3));
/// drop(fd);
/// ```
pub trait System {
    /// Returns a job that resolves `host` to its addresses, in order of preference. The job may block, may run on any
    /// thread, may outlive the loop, and is dropped if no connect waits for it when it would start.
    fn resolve_host(&mut self, host: &str) -> ResolveJob;

    /// Returns `true` if a connect's [`ResolveJob`] must run as a blocking job of the loop, so that a
    /// simulation's job runner schedules it. By default it runs on a resolver thread.
    fn has_simulated_resolver(&self) -> bool {
        false
    }

    /// Opens a socket that listens at `address`.
    ///
    /// # Errors
    /// The address is in use or not permitted, or no socket can be created.
    fn listen(&mut self, address: &Address, options: &Options) -> io::Result<Socket>;

    /// Accepts the next pending connection of `listener`.
    ///
    /// # Errors
    /// No connection is pending, or no socket can be created.
    fn accept(&mut self, listener: Socket) -> io::Result<Socket>;

    /// Opens a socket that is to [`connect`](Self::connect) to `address`.
    ///
    /// # Errors
    /// The address is malformed, or no socket can be created.
    fn open(&mut self, address: &Address, options: &Options) -> io::Result<Socket>;

    /// Begins to connect, or checks the progress of an earlier call.
    ///
    /// # Errors
    /// The attempt has failed.
    fn connect(&mut self, socket: Socket) -> io::Result<ConnectStatus>;

    /// Takes ownership of a socket that the application has opened.
    ///
    /// # Errors
    /// `fd` does not match `role`, or this system does not use fds.
    fn adopt(&mut self, fd: OwnedFd, role: Role) -> io::Result<Socket>;

    /// Releases an accepted `socket`, so that the system of another loop can [`attach`](Self::attach) it.
    ///
    /// # Errors
    /// This system cannot move sockets between loops. The socket is still open then.
    fn detach(&mut self, _socket: Socket) -> io::Result<DetachedSocket> {
        Err(io::Error::new(
            ErrorKind::Unsupported,
            "this system cannot move a socket between loops",
        ))
    }

    /// Takes ownership of a socket that another system has [detached](Self::detach).
    ///
    /// # Errors
    /// `socket` was detached by a different type of system.
    fn attach(&mut self, _socket: DetachedSocket) -> io::Result<Socket> {
        Err(io::Error::new(
            ErrorKind::Unsupported,
            "this system cannot move a socket between loops",
        ))
    }

    /// For a socket without an [`fd`](Self::fd): in every iteration in which it is ready in a direction of
    /// `interest`, pass `token` to [`Net::report_ready`](crate::Net::report_ready).
    ///
    /// # Errors
    /// The socket is not open.
    fn set_interest(&mut self, socket: Socket, _interest: Mask, _token: Token) -> io::Result<()> {
        Err(io::Error::new(ErrorKind::InvalidInput, format!("{socket:?} has no fd to poll")))
    }

    /// Reads once from `socket` into `buffer`, which is not full. At EOF it appends nothing.
    ///
    /// # Errors
    /// No input has arrived, or the connection has failed.
    fn read(&mut self, socket: Socket, buffer: &mut ReadBuffer<'_>) -> io::Result<()>;

    /// Writes once to `socket`, and returns the number of bytes accepted. A short write means that the send buffer is
    /// full. With `has_more`, a file follows immediately.
    ///
    /// # Errors
    /// The send buffer is full, or the connection has failed.
    fn write(
        &mut self,
        socket: Socket,
        slices: &[IoSlice<'_>],
        has_more: bool,
    ) -> io::Result<usize>;

    /// The maximum length of a batch of reads or writes, which is at least 1.
    fn batch_size(&mut self) -> usize {
        1
    }

    /// Performs each read in `batch`, and sets its result.
    fn read_batch(&mut self, batch: &mut [ReadRequest]) {
        read_each(self, batch);
    }

    /// Performs each write in `batch`, and sets its result.
    fn write_batch(&mut self, batch: &mut [WriteRequest<'_>]) {
        write_each(self, batch);
    }

    /// Sends up to `len` bytes of `file` from `offset` without a copy, and returns the number sent, which is 0 at EOF.
    /// If this returns `None`, the driver falls back to reading the file and writing its bytes.
    fn send_file(
        &mut self,
        _socket: Socket,
        _file: &File,
        _offset: u64,
        _len: usize,
    ) -> Option<io::Result<usize>> {
        None
    }

    /// Moves some input of `source` directly to `destination`. If this returns `None`, it must have had no effect, and
    /// the driver falls back to a read and a write.
    fn splice(&mut self, _source: Socket, _destination: Socket) -> Option<Spliced> {
        None
    }

    /// Reads from a file that is being sent, and returns the number of bytes, which is 0 at EOF.
    ///
    /// # Errors
    /// The file cannot be read.
    fn read_file(&mut self, file: &File, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        file.read_at(buffer, offset)
    }

    /// Classifies a file that is to be sent.
    ///
    /// # Errors
    /// `file` is not a regular file.
    fn inspect_file(&mut self, file: &File) -> io::Result<FileKind> {
        inspect_file(file)
    }

    /// Opens a datagram socket that is bound to `address`.
    ///
    /// # Errors
    /// As [`listen`](Self::listen).
    fn bind(&mut self, address: SocketAddr, options: &Options) -> io::Result<Socket>;

    /// Adds some of the pending datagrams, without truncation, to `datagrams`, whose list is empty.
    ///
    /// # Errors
    /// No datagram is pending, or the network has reported an error for an earlier one.
    fn receive_from(&mut self, socket: Socket, datagrams: &mut Datagrams) -> io::Result<()>;

    /// Sends the first datagram of `batch` and possibly more, and returns the number sent.
    ///
    /// # Errors
    /// The send buffer is full, or the first datagram cannot be sent.
    fn send_to(&mut self, socket: Socket, batch: DatagramBatch<'_>) -> io::Result<usize>;

    /// Half-closes the connection: sends FIN after all written bytes.
    ///
    /// # Errors
    /// The connection has failed.
    fn shutdown_write(&mut self, socket: Socket) -> io::Result<()>;

    /// Checks a connection without reading or writing.
    fn probe(&mut self, socket: Socket) -> Probe;

    /// Checks whether the peer acknowledges what has been written. TCP keep-alive cannot, since it is inactive
    /// while data is unacknowledged.
    fn get_ack_status(&mut self, _socket: Socket) -> AckStatus {
        AckStatus::Complete
    }

    /// Applies `setting` to `socket`.
    ///
    /// # Errors
    /// The socket has no such setting, or has failed.
    fn set(&mut self, socket: Socket, setting: Setting) -> io::Result<()>;

    /// Returns the address of one endpoint.
    ///
    /// # Errors
    /// That endpoint has no address, or the socket is disconnected.
    fn address(&self, socket: Socket, end: End) -> io::Result<Address>;

    /// The socket's fd, if it has one. It must stay open until [`close`](Self::close).
    fn fd(&self, _socket: Socket) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Closes the socket.
    fn close(&mut self, socket: Socket);
}

#[inline]
pub(super) fn read_each(system: &mut (impl System + ?Sized), batch: &mut [ReadRequest]) {
    for request in batch {
        let socket = request.socket;
        request.complete_with(|buffer| system.read(socket, buffer));
    }
}

#[inline]
pub(super) fn write_each(system: &mut (impl System + ?Sized), batch: &mut [WriteRequest<'_>]) {
    for request in batch {
        request.result = system.write(request.socket, request.io_slices(), request.has_more);
    }
}

/// See [`System::resolve_host`]. The ports of its results are ignored, and IPv6 scope ids are kept.
pub type ResolveJob = Box<dyn FnOnce() -> io::Result<Vec<SocketAddr>> + Send>;

/// An accepted socket that is being moved to another loop. Dropping it must reset the connection.
pub type DetachedSocket = Box<dyn Any + Send>;

/// Identifies the owner of a socket to ae-net. See [`System::set_interest`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token(pub(crate) Target);

/// Each variant holds a slot in one of the driver's tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Target {
    Connection(u32),
    Listener(u32),
    Udp(u32),
}

/// The options that must be set before a socket is bound or connected.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Options {
    /// The local address of an outbound connection. Its port may be 0.
    pub source: Option<SocketAddr>,
    /// Whether other sockets with this option may bind the same port (`SO_REUSEPORT`).
    pub reuse_port: bool,
    /// The length of a listener's backlog, or `None` for the system's maximum.
    pub backlog: Option<u32>,
    /// The permission bits of a Unix listener's path, or `None` for those that the umask permits.
    pub path_mode: Option<u32>,
    /// The [`Setting::KeepAlive`] of its connections, which may inherit it from a listener.
    pub keep_alive: Option<Duration>,
}

/// The required kind of an adopted socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// A listening stream socket.
    Listener,
    /// A connected stream socket.
    Connection,
}

/// The result of [`System::connect`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConnectStatus {
    /// The connection is established.
    Connected,
    /// Call again once the socket is writable.
    InProgress,
    /// The listener's backlog is full, and no event reports when it has capacity. Call again after a delay.
    Retry,
}

/// One endpoint of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias = "Endpoint")]
pub enum End {
    /// The local endpoint.
    Local,
    /// The remote endpoint.
    Peer,
}

/// A socket setting for [`System::set`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Setting {
    /// The idle time after which TCP keep-alive probes the peer. `None` disables a keep-alive that was inherited from a
    /// listener, and otherwise leaves the socket unchanged.
    KeepAlive(Option<Duration>),
    /// Whether the peer sees a reset when the socket is closed, also by the exit of the process.
    ResetOnClose(bool),
    /// The socket is about to be closed with its stream incomplete, so the peer must see a reset.
    Abandoned,
    /// The socket is about to be closed with its stream complete. Discard the unread input, which would cause a
    /// reset that destroys undelivered output.
    DiscardInput,
}

/// The result of [`System::probe`].
#[derive(Debug, Default)]
pub struct Probe {
    /// Why the connection has failed. Reads and writes no longer report it.
    pub error: Option<io::Error>,
    /// A read would not block.
    pub is_readable: bool,
    /// A write would not block.
    pub is_writable: bool,
    /// The number of written bytes that the peer's kernel has not received, or 0 if that is unknown.
    pub undelivered_len: u32,
}

/// The result of [`System::get_ack_status`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AckStatus {
    /// All output has been acknowledged, or the system cannot determine that.
    Complete,
    /// Some output is unacknowledged, and the peer still responds, possibly with a zero window.
    Pending,
    /// Repeated retransmissions or window probes are unanswered, and this is the time since the last ACK.
    Unanswered(Duration),
}

/// The result of [`System::splice`].
#[derive(Debug)]
pub enum Spliced {
    /// The splice has consumed input from the source.
    Moved {
        /// The number of bytes that the destination has accepted.
        sent_len: usize,
        /// The bytes that the destination has not accepted.
        remainder: Vec<u8>,
    },
    /// The source connection has failed.
    ReadFailed(io::Error),
    /// The destination connection has failed.
    WriteFailed(io::Error),
}
