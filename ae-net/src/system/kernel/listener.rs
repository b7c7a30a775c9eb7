//! A listening socket, and the connections that it accepts.

use std::fs::{self, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;

use socket2::{Socket, Type};

use super::syscalls;
use super::unix_path::OwnedPath;
use crate::system::address::Address;
use crate::system::interface::{Options, Role};

/// A listener's state, apart from its socket.
#[derive(Debug, Default)]
pub(super) struct ListenerState {
    _path: Option<OwnedPath>,
    inherited: InheritedOptions,
}

/// The options that accepted sockets inherit from their listener, which saves five system calls per connection.
#[derive(Clone, Copy, Debug, Default)]
struct InheritedOptions {
    has_nodelay: bool,
    keep_alive_seconds: u16,
}

impl InheritedOptions {
    /// `socket` must not be listening yet, or a connection could have arrived without the options.
    fn set_on_listener(socket: &Socket, options: &Options) -> Self {
        let inherits_options = cfg!(any(target_os = "linux", target_os = "android"));
        if !inherits_options || socket.set_tcp_nodelay(true).is_err() {
            return Self::default();
        }
        let mut keep_alive_seconds = syscalls::to_keep_alive_seconds(options.keep_alive);
        if keep_alive_seconds > 0 && syscalls::set_keep_alive(socket, keep_alive_seconds).is_err() {
            // Options that are partly set would be inherited too.
            keep_alive_seconds = 0;
            _ = syscalls::set_keep_alive(socket, 0);
        }
        Self { has_nodelay: true, keep_alive_seconds }
    }
}

pub(super) fn bind(address: &Address, options: &Options) -> io::Result<(Socket, ListenerState)> {
    let (socket, os_address) = syscalls::create_socket(address, Type::STREAM)?;
    if let Address::Tcp(address) = address {
        socket.set_reuse_address(true)?;
        syscalls::prepare_port(&socket, *address, options)?;
    }

    let mut owned_path = None;
    if let Some(path) = os_address.as_pathname() {
        owned_path = Some(OwnedPath::claim(path, || socket.bind(&os_address))?);
        // The socket is not listening yet, so no client can connect under the old mode.
        if let Some(mode) = options.path_mode {
            fs::set_permissions(path, Permissions::from_mode(mode))?;
        }
    } else {
        socket.bind(&os_address)?;
    }

    let inherited = InheritedOptions::set_on_listener(&socket, options);
    // The kernel clamps the backlog to its maximum.
    let backlog = options.backlog.unwrap_or(u32::MAX).min(i16::MAX as u32);
    socket.listen(backlog as i32)?;
    Ok((socket, ListenerState { _path: owned_path, inherited }))
}

pub(super) fn adopt(fd: OwnedFd) -> io::Result<(Socket, ListenerState)> {
    let socket = Socket::from(fd);
    syscalls::check_role(&socket, Role::Listener)?;
    socket.set_nonblocking(true)?;
    Ok((socket, ListenerState::default()))
}

impl ListenerState {
    /// Returns a prepared, non-blocking socket. A client that has already disconnected gives `WouldBlock`.
    pub(super) fn accept(&self, listener: &Socket) -> io::Result<Socket> {
        let socket = accept_with_retries(listener)?;
        if !self.inherited.has_nodelay {
            syscalls::prepare_connection(&socket);
        }
        Ok(socket)
    }

    pub(super) fn inherited_keep_alive_seconds(&self) -> u16 {
        self.inherited.keep_alive_seconds
    }
}

/// A connection that no loop has attached yet. Dropping it resets it.
#[derive(Debug)]
pub(super) struct AcceptedSocket {
    socket: Option<Socket>,
    keep_alive_seconds: u16,
}

impl AcceptedSocket {
    pub(super) fn new(socket: Socket, keep_alive_seconds: u16) -> Self {
        Self { socket: Some(socket), keep_alive_seconds }
    }

    pub(super) fn into_parts(mut self) -> (Socket, u16) {
        let socket = self.socket.take().expect("only into_parts takes the socket");
        (socket, self.keep_alive_seconds)
    }
}

impl Drop for AcceptedSocket {
    fn drop(&mut self) {
        if let Some(socket) = &self.socket {
            _ = syscalls::set_reset_on_close(socket, true);
        }
    }
}

/// After this many consecutive network errors, the listener itself is considered to have failed. Returning the error
/// suspends it, whereas `WouldBlock` would make the loop spin.
const MAX_ACCEPT_ATTEMPTS: usize = 64;

fn accept_with_retries(listener: &Socket) -> io::Result<Socket> {
    let mut attempt_count = 0;
    loop {
        let error = match accept_nonblocking(listener) {
            Ok(socket) => return Ok(socket),
            Err(error) => error,
        };
        attempt_count += 1;
        match error.raw_os_error() {
            Some(libc::ECONNABORTED | libc::ECONNRESET | libc::EINTR) => {
                return Err(io::ErrorKind::WouldBlock.into());
            }
            Some(errno) if is_network_error(errno) && attempt_count < MAX_ACCEPT_ATTEMPTS => {}
            _ => return Err(error),
        }
    }
}

/// Returns `true` for an `errno` that concerns one pending connection, after which accept(2) specifies a retry.
fn is_network_error(errno: i32) -> bool {
    match errno {
        libc::ENETDOWN
        | libc::EPROTO
        | libc::ENOPROTOOPT
        | libc::EHOSTDOWN
        | libc::EHOSTUNREACH
        | libc::EOPNOTSUPP
        | libc::ENETUNREACH => true,
        #[cfg(any(target_os = "linux", target_os = "android"))]
        libc::ENONET => true,
        _ => false,
    }
}

cfg_select! {
    any(target_os = "linux", target_os = "android", target_os = "freebsd") => {
        fn accept_nonblocking(listener: &Socket) -> io::Result<Socket> {
            Ok(listener.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC)?.0)
        }
    }
    _ => {
        // Not `accept`, which on Apple's systems drops a connection on which an option cannot be set.
        fn accept_nonblocking(listener: &Socket) -> io::Result<Socket> {
            let (socket, _) = listener.accept_raw()?;
            socket.set_cloexec(true)?;
            socket.set_nonblocking(true)?;
            Ok(socket)
        }
    }
}
