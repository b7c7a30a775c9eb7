//! Checks a connection without reading or writing.

use std::os::fd::AsRawFd;
use std::time::Duration;

use ae_core::Mask;
use libc::c_int;
use socket2::Socket;

use crate::system::interface::{AckStatus, Probe};

pub(super) fn probe_socket(socket: &Socket, has_sent_fin: bool) -> Probe {
    let ready = ae_core::wait(socket, Mask::BOTH, Duration::ZERO).unwrap_or_default();
    // Linux counts FIN as one byte of the send queue.
    let fin_len = u32::from(has_sent_fin && cfg!(any(target_os = "linux", target_os = "android")));
    Probe {
        error: socket.take_error().unwrap_or_default(),
        is_readable: ready.contains(Mask::READABLE),
        is_writable: ready.contains(Mask::WRITABLE),
        undelivered_len: get_undelivered_len(socket).saturating_sub(fin_len),
    }
}

/// Returns 0 on a system that cannot report it, and for a Unix socket, whose peer receives each write immediately.
pub(super) fn get_undelivered_len(socket: &Socket) -> u32 {
    if socket.local_addr().is_ok_and(|address| address.is_unix()) {
        return 0;
    }
    let mut count = 0;
    query_send_queue(socket.as_raw_fd(), &mut count);
    count.unsigned_abs()
}

cfg_select! {
    any(target_os = "linux", target_os = "android") => {
        fn query_send_queue(fd: c_int, count: &mut c_int) {
            // SAFETY: the request writes one int, or fails and leaves it unchanged.
            unsafe { libc::ioctl(fd, libc::TIOCOUTQ, count) };
        }
    }
    any(target_os = "freebsd", target_os = "netbsd") => {
        fn query_send_queue(fd: c_int, count: &mut c_int) {
            // SAFETY: the request writes one int, or fails and leaves it unchanged.
            unsafe { libc::ioctl(fd, libc::FIONWRITE, count) };
        }
    }
    target_vendor = "apple" => {
        fn query_send_queue(fd: c_int, count: &mut c_int) {
            let pointer = std::ptr::from_mut(count).cast();
            let mut size = size_of::<c_int>() as libc::socklen_t;
            // SAFETY: the option is one int, and `size` is its size. A failure leaves it unchanged.
            unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_NWRITE, pointer, &mut size) };
        }
    }
    _ => {
        fn query_send_queue(_: c_int, _: &mut c_int) {}
    }
}

/// `TCP_USER_TIMEOUT` is no substitute for this, since it also closes a live connection with a zero window.
#[cfg(target_os = "linux")]
pub(super) fn get_ack_status(socket: &Socket) -> AckStatus {
    if get_undelivered_len(socket) == 0 {
        return AckStatus::Complete;
    }
    // SAFETY: all-zero bytes are a valid `tcp_info`.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let mut size = size_of_val(&info) as libc::socklen_t;
    let pointer = (&raw mut info).cast();
    // SAFETY: the kernel writes at most `size` bytes to `info`, and none if the call fails.
    unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, pointer, &mut size)
    };
    // A live peer may be about to answer the latest packet, so one unanswered packet proves nothing.
    if info.tcpi_retransmits >= 2 || info.tcpi_probes >= 2 {
        AckStatus::Unanswered(Duration::from_millis(info.tcpi_last_ack_recv.into()))
    } else {
        AckStatus::Pending
    }
}

/// The kernel's own retransmission limit applies.
#[cfg(not(target_os = "linux"))]
pub(super) fn get_ack_status(_: &Socket) -> AckStatus {
    AckStatus::Complete
}
