//! A private network namespace, for tests that reconfigure the loopback interface.

use std::io;
use std::net::{Ipv6Addr, UdpSocket};
use std::os::fd::AsRawFd;

pub(crate) const LOOPBACK_INDEX: u32 = 1;
pub(crate) const LINK_LOCAL_IPS: [Ipv6Addr; 2] =
    [Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1), Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 2)];

/// Moves this thread to a new namespace whose `lo` has `mtu` and `LINK_LOCAL_IPS`. Returns `false`, and
/// reports the test as skipped, if the process lacks the privilege.
pub(crate) fn enter_network_namespace(mtu: i32) -> bool {
    // SAFETY: `unshare` takes no pointer.
    if unsafe { libc::unshare(libc::CLONE_NEWNET) } != 0 {
        let error = io::Error::last_os_error();
        assert_eq!(error.kind(), io::ErrorKind::PermissionDenied, "{error}");
        eprintln!("skipped a test that needs a network namespace: {error}");
        return false;
    }
    let socket = UdpSocket::bind("[::]:0").unwrap();
    // SAFETY: all-zero bytes are a valid `ifreq` and `in6_ifreq`, and each request has its own type.
    unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&b"lo".map(u8::cast_signed));
        request.ifr_ifru.ifru_mtu = mtu;
        assert_eq!(libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFMTU, &request), 0);
        request.ifr_ifru.ifru_flags = libc::IFF_UP as i16;
        assert_eq!(libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &request), 0);
        for ip in LINK_LOCAL_IPS {
            let mut request: libc::in6_ifreq = std::mem::zeroed();
            request.ifr6_addr.s6_addr = ip.octets();
            request.ifr6_prefixlen = 64;
            request.ifr6_ifindex = LOOPBACK_INDEX as i32;
            assert_eq!(libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFADDR, &request), 0);
        }
    }
    // A new address is tentative, and cannot be bound, until a kernel worker has run.
    for ip in LINK_LOCAL_IPS {
        while UdpSocket::bind(std::net::SocketAddrV6::new(ip, 0, 0, LOOPBACK_INDEX)).is_err() {
            std::thread::yield_now();
        }
    }
    true
}
