//! Classifies a Linux fd by the file kinds that kqueue implementations treat differently.

use std::os::fd::RawFd;
use std::{fs, mem};

use libc::c_int;
use nix::errno::Errno;

use super::poller;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FileKind {
    Tcp,
    UnixStream,
    OtherSocket,
    Pipe,
    /// A named pipe.
    Fifo,
    Terminal,
    /// A device that is always ready, such as `/dev/null`.
    Null,
    Inotify,
    Regular,
    Other,
}

const PIPEFS_MAGIC: i64 = 0x5049_5045;

impl FileKind {
    /// Returns `None` if `fd` is closed.
    pub(super) fn from_fd(fd: RawFd) -> Option<Self> {
        let kind = match poller::get_file_type(fd)? {
            libc::S_IFSOCK => {
                let socket_type = get_socket_option(fd, libc::SOL_SOCKET, libc::SO_TYPE);
                let domain = get_socket_option(fd, libc::SOL_SOCKET, libc::SO_DOMAIN);
                match (socket_type, domain) {
                    (libc::SOCK_STREAM, libc::AF_UNIX) => Self::UnixStream,
                    (libc::SOCK_STREAM, _) => Self::Tcp,
                    _ => Self::OtherSocket,
                }
            }
            libc::S_IFIFO if get_file_system_type(fd) == PIPEFS_MAGIC => Self::Pipe,
            libc::S_IFIFO => Self::Fifo,
            libc::S_IFCHR if is_terminal(fd) => Self::Terminal,
            libc::S_IFCHR => Self::Null,
            0 | libc::S_IFREG if is_inotify(fd) => Self::Inotify,
            libc::S_IFREG => Self::Regular,
            _ => Self::Other,
        };
        Some(kind)
    }

    pub(super) fn is_socket(self) -> bool {
        matches!(self, Self::Tcp | Self::UnixStream | Self::OtherSocket)
    }

    /// Returns `true` after `shutdown(fd, SHUT_WR)`, which poll(2) does not report.
    pub(super) fn is_write_shut_down(self, fd: RawFd) -> bool {
        const FIN_WAIT_STATES: [u8; 2] = [4, 5];

        match self {
            Self::Tcp => {
                // The state is the first byte of `tcp_info`. An empty send, as for a Unix socket,
                // could consume a pending error.
                let state = get_socket_option(fd, libc::SOL_TCP, libc::TCP_INFO).to_ne_bytes()[0];
                FIN_WAIT_STATES.contains(&state)
            }
            Self::UnixStream => {
                let flags = libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT;
                // SAFETY: the length is 0, so the call reads no memory.
                let result = unsafe { libc::send(fd, c"".as_ptr().cast(), 0, flags) };
                result < 0 && Errno::last_raw() == libc::EPIPE
            }
            _ => false,
        }
    }
}

pub(super) fn is_listening(fd: RawFd) -> bool {
    get_socket_option(fd, libc::SOL_SOCKET, libc::SO_ACCEPTCONN) != 0
}

/// Returns `true` if the pipe has unread data. `fd` may be its read end or its write end.
pub(super) fn has_unread_data(fd: RawFd) -> bool {
    let mut byte_count: c_int = 0;
    // SAFETY: `FIONREAD` writes one `int`.
    let result = unsafe { libc::ioctl(fd, libc::FIONREAD, &raw mut byte_count) };
    result == 0 && byte_count > 0
}

fn get_socket_option(fd: RawFd, level: c_int, name: c_int) -> c_int {
    let mut value = 0;
    let mut size = size_of::<c_int>() as libc::socklen_t;
    // SAFETY: the kernel writes at most `size` bytes.
    unsafe { libc::getsockopt(fd, level, name, (&raw mut value).cast(), &mut size) };
    value
}

// The type of `f_type` differs between targets.
#[allow(clippy::unnecessary_cast)]
fn get_file_system_type(fd: RawFd) -> i64 {
    // SAFETY: `statfs` contains only integers, so zero is valid, and the kernel validates `fd`.
    unsafe {
        let mut status: libc::statfs = mem::zeroed();
        libc::fstatfs(fd, &mut status);
        status.f_type as i64
    }
}

fn is_terminal(fd: RawFd) -> bool {
    // SAFETY: the call takes no pointer.
    let result = unsafe { libc::isatty(fd) };
    // isatty(3) fails with `EIO` for a terminal that has hung up.
    result == 1 || Errno::last_raw() == libc::EIO
}

fn is_inotify(fd: RawFd) -> bool {
    fs::read_link(format!("/proc/self/fd/{fd}"))
        .is_ok_and(|target| target.as_os_str() == "anon_inode:inotify")
}
