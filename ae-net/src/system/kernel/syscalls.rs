//! The system calls on one socket whose details differ between systems.

use std::ffi::OsStr;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use socket2::{SockAddr, Socket, TcpKeepalive, Type};

use crate::system::address::Address;
use crate::system::interface::{Options, Role};

pub(super) fn to_address(address: &SockAddr) -> Address {
    if let Some(socket_address) = address.as_socket() {
        Address::Tcp(socket_address)
    } else if let Some(path) = address.as_pathname() {
        Address::Unix(path.to_owned())
    } else if let Some(name) = address.as_abstract_namespace() {
        let path_bytes = [&[0], name].concat();
        Address::Unix(OsStr::from_bytes(&path_bytes).into())
    } else {
        Address::Unix(PathBuf::new())
    }
}

/// Returns a non-blocking socket of the family of `address`, and `address` in the kernel's representation.
pub(super) fn create_socket(
    address: &Address,
    socket_type: Type,
) -> io::Result<(Socket, SockAddr)> {
    let address = match address {
        Address::Tcp(address) => SockAddr::from(*address),
        Address::Unix(path) => SockAddr::unix(path)?,
        Address::Name(host, _) => {
            return Err(io::Error::other(format!("host name {host:?} has not been resolved")));
        }
    };

    #[cfg(any(target_os = "linux", target_os = "android"))]
    let socket_type = socket_type.nonblocking();
    let socket = match Socket::new(address.domain(), socket_type, None) {
        Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => {
            return Err(io::Error::new(io::ErrorKind::Unsupported, error));
        }
        result => result?,
    };
    #[cfg(not(any(target_os = "linux", target_os = "android")))]
    socket.set_nonblocking(true)?;
    Ok((socket, address))
}

/// Sets the options that must precede a bind to an IP address.
pub(super) fn prepare_port(
    socket: &Socket,
    address: SocketAddr,
    options: &Options,
) -> io::Result<()> {
    if address.is_ipv6() {
        // Systems differ in their default, and some have no dual-stack sockets.
        socket.set_only_v6(true)?;
    }
    if options.reuse_port {
        enable_reuse_port(socket)?;
    }
    Ok(())
}

#[cfg(not(any(target_os = "illumos", target_os = "solaris")))]
fn enable_reuse_port(socket: &Socket) -> io::Result<()> {
    socket.set_reuse_port(true)
}

#[cfg(any(target_os = "illumos", target_os = "solaris"))]
fn enable_reuse_port(_: &Socket) -> io::Result<()> {
    Err(io::Error::new(io::ErrorKind::Unsupported, "this system does not support reuse_port"))
}

/// Resolves `host` with `getaddrinfo`, which blocks.
pub(super) fn resolve_host(host: &str) -> io::Result<Vec<SocketAddr>> {
    Ok((host, 0).to_socket_addrs()?.collect())
}

pub(super) fn check_role(socket: &Socket, role: Role) -> io::Result<()> {
    #[cfg(any(target_os = "linux", target_os = "android", target_os = "freebsd"))]
    let is_listening = socket.is_listener()?;
    // On these systems only a connected socket can be detected. Any other mismatch fails the first accept or read.
    #[cfg(not(any(target_os = "linux", target_os = "android", target_os = "freebsd")))]
    let is_listening = role == Role::Listener && socket.peer_addr().is_err();

    let is_stream = socket.r#type()? == Type::STREAM;
    let message = match (is_stream, is_listening, role) {
        (false, ..) => "the socket's type is not SOCK_STREAM",
        (_, false, Role::Listener) => "the socket is not listening",
        (_, true, Role::Connection) => "the socket is a listener; use listen_on",
        _ => return Ok(()),
    };
    Err(io::Error::new(io::ErrorKind::InvalidInput, message))
}

/// Errors are ignored: Apple's systems reject every option once the peer has disconnected, although its input is still
/// readable.
pub(super) fn prepare_connection(socket: &Socket) {
    // The driver already coalesces writes, so Nagle's algorithm would only add latency.
    _ = socket.set_tcp_nodelay(true);
    // sendfile has no `MSG_NOSIGNAL`, and older releases of macOS do not support that flag for `send`.
    #[cfg(any(target_vendor = "apple", target_os = "freebsd"))]
    set_int_option(socket, libc::SOL_SOCKET, libc::SO_NOSIGPIPE, 1);
}

/// Returns `idle_time` in the range that Linux accepts, or 0 for `None`.
pub(super) fn to_keep_alive_seconds(idle_time: Option<Duration>) -> u16 {
    idle_time.map_or(0, |time| time.as_secs().clamp(1, 32_767) as u16)
}

/// Three unanswered probes fail the connection, so an unreachable peer is detected after twice `seconds`.
pub(super) fn set_keep_alive(socket: &Socket, seconds: u16) -> io::Result<()> {
    if seconds == 0 {
        return socket.set_keepalive(false);
    }
    let idle_time = Duration::from_secs(seconds.into());
    let keep_alive = TcpKeepalive::new().with_time(idle_time);
    #[cfg(any(
        target_os = "linux",
        target_os = "android",
        target_vendor = "apple",
        target_os = "dragonfly",
        target_os = "freebsd",
        target_os = "illumos",
        target_os = "netbsd"
    ))]
    let keep_alive =
        keep_alive.with_interval((idle_time / 3).max(Duration::from_secs(1))).with_retries(3);
    socket.set_tcp_keepalive(&keep_alive)
}

pub(super) fn set_reset_on_close(socket: &Socket, resets: bool) -> io::Result<()> {
    socket.set_linger(resets.then_some(Duration::ZERO))
}

/// Discards the input that has arrived.
pub(super) fn discard_input(socket: &Socket) {
    // At most one receive buffer can have arrived. The limit also ends the loop if the peer keeps sending.
    let mut remaining_len = socket.recv_buffer_size().unwrap_or(0);
    let mut buffer = [MaybeUninit::uninit(); 16 << 10];
    while remaining_len > 0
        && let Ok(len @ 1..) = socket.recv(&mut buffer)
    {
        remaining_len = remaining_len.saturating_sub(len);
    }
}

#[inline]
pub(super) fn get_send_flags(has_more: bool) -> i32 {
    // `MSG_MORE` saves a packet, and a tenth of the time of a reply that has a header and a 64 KiB file.
    #[cfg(any(target_os = "linux", target_os = "android"))]
    let more_flag = libc::MSG_MORE;
    #[cfg(not(any(target_os = "linux", target_os = "android")))]
    let more_flag = 0;
    libc::MSG_NOSIGNAL | if has_more { more_flag } else { 0 }
}

#[inline]
pub(super) fn send_slices(
    socket: &Socket,
    slices: &[IoSlice<'_>],
    has_more: bool,
) -> io::Result<usize> {
    match slices {
        // The kernel has fewer arguments to copy for `send` than for `sendmsg`.
        [slice] => socket.send_with_flags(slice, get_send_flags(has_more)),
        _ => socket.send_vectored_with_flags(slices, get_send_flags(has_more)),
    }
}

/// Returns `true` if a connect that was in progress has succeeded.
pub(super) fn is_connected(socket: &Socket) -> io::Result<bool> {
    if let Some(error) = socket.take_error()? {
        return Err(error);
    }
    let Ok(peer) = socket.peer_addr() else { return Ok(false) };
    // A TCP socket connects to itself if its ephemeral port equals its destination port.
    if !peer.is_unix() && peer.as_socket() == socket.local_addr()?.as_socket() {
        return Err(io::Error::from_raw_os_error(libc::ECONNREFUSED));
    }
    Ok(true)
}

/// Sets an integer option that socket2 lacks. Errors are ignored, since the socket may not support the option.
pub(super) fn set_int_option(socket: &Socket, level: i32, name: i32, value: i32) {
    let pointer = std::ptr::from_ref(&value).cast();
    let size = size_of::<i32>() as libc::socklen_t;
    // SAFETY: `pointer` is valid for `size` bytes.
    unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, pointer, size) };
}
