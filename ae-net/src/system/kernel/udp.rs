//! UDP, with as many datagrams per system call as the kernel supports. Compared with one call per datagram, that saves
//! 7/8 of the time to send a batch to one address, and 1/4 of the time to receive it.

use std::io::{self, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use quinn_udp::{BATCH_SIZE, RecvMeta, Transmit, UdpSocketState};
use socket2::Socket;

use super::syscalls::set_int_option;
use crate::system::datagrams::{DatagramBatch, Datagrams, Peer};

/// The buffer length for one received datagram. It exceeds UDP's maximum, so no datagram is truncated.
const DATAGRAM_BUFFER_LEN: usize = 64 << 10;

/// The maximum payload length of one call with segmentation offload.
const MAX_OFFLOAD_LEN: usize = 65_000;

/// Holds the longest datagram with the kernel's overhead. FreeBSD's defaults are 9,216 and about 42,000.
const MIN_SOCKET_BUFFER_SIZE: usize = 128 << 10;

pub(super) struct Udp {
    state: UdpSocketState,
    /// The address that the socket is bound to, which may be a wildcard.
    ip: IpAddr,
    /// The value at creation. quinn-udp permanently lowers its own value to 1 after any `EINVAL` or `EIO`, which one
    /// datagram to port 0 can cause.
    max_segments: usize,
}

impl Udp {
    /// `address` is the requested bind address, whose port may be 0.
    pub(super) fn new(socket: &Socket, address: SocketAddr) -> io::Result<Self> {
        check_wildcard_support(address, cfg!(not(target_os = "dragonfly")))?;
        // Before quinn-udp's setup, which caches the send buffer's size on Apple's systems.
        raise_buffer_sizes(socket);
        let state = UdpSocketState::new(socket.into())?;
        allow_fragmentation(socket);
        let ip = address.ip();
        #[cfg(target_os = "linux")]
        disable_unused_control_messages(socket, ip.is_unspecified());
        #[cfg(any(target_os = "illumos", target_os = "solaris"))]
        if ip == Ipv4Addr::UNSPECIFIED {
            set_int_option(socket, libc::IPPROTO_IP, libc::IP_PKTINFO, 1);
        }
        Ok(Self { max_segments: state.max_gso_segments(), state, ip })
    }

    pub(super) fn receive(&self, socket: &Socket, datagrams: &mut Datagrams) -> io::Result<()> {
        if datagrams.buffer.is_empty() {
            // The kernel commits only the pages that datagrams are written to.
            datagrams.buffer = vec![0; DATAGRAM_BUFFER_LEN * BATCH_SIZE];
        }
        let mut chunks = datagrams.buffer.chunks_mut(DATAGRAM_BUFFER_LEN);
        let mut buffers: [_; BATCH_SIZE] = std::array::from_fn(|_| {
            IoSliceMut::new(chunks.next().expect("the buffer has BATCH_SIZE chunks"))
        });
        let mut metas = [RecvMeta::default(); BATCH_SIZE];
        let count = self.receive_batch(socket, &mut buffers, &mut metas)?;

        let bound_ip = Some(self.ip).filter(|ip| !ip.is_unspecified());
        for (index, meta) in metas[..count].iter().enumerate() {
            let local = bound_ip.or(meta.dst_ip).filter(is_unicast);
            let peer = Peer { address: meta.addr, local };

            // The kernel may have coalesced several datagrams of length `stride`. An empty datagram still counts.
            let start = index * DATAGRAM_BUFFER_LEN;
            let end = start + meta.len;
            let stride = meta.stride.max(1);
            let offsets = (start..end.max(start + 1)).step_by(stride);
            datagrams.list.extend(offsets.map(|offset| (offset..end.min(offset + stride), peer)));
        }
        Ok(())
    }

    fn receive_batch(
        &self,
        socket: &Socket,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
    ) -> io::Result<usize> {
        // On these systems quinn-udp does not report an IPv4 datagram's destination.
        #[cfg(any(target_os = "illumos", target_os = "solaris"))]
        if self.ip == Ipv4Addr::UNSPECIFIED {
            metas[0] = super::pktinfo::receive_ipv4(socket, &mut buffers[0])?;
            return Ok(1);
        }
        self.state.recv(socket.into(), buffers, metas)
    }

    /// Returns how many datagrams of `batch` it has sent.
    pub(super) fn send(&self, socket: &Socket, mut batch: DatagramBatch<'_>) -> io::Result<usize> {
        // The kernel uses the bound address as the source by default.
        batch.to.local.take_if(|ip| *ip == self.ip);
        match self.send_batch(socket, batch) {
            // The source may be a subnet's broadcast address, or one that has been removed.
            Err(error) if batch.to.local.is_some() && may_be_source_error(&error) => {
                batch.to.local = None;
                self.send_batch(socket, batch)
            }
            result => result,
        }
    }

    fn send_batch(&self, socket: &Socket, batch: DatagramBatch<'_>) -> io::Result<usize> {
        // quinn-udp passes an IPv4 source as `IP_RECVDSTADDR`, which these kernels do not accept as a source address.
        #[cfg(any(target_vendor = "apple", target_os = "illumos", target_os = "solaris"))]
        if self.ip == Ipv4Addr::UNSPECIFIED && batch.to.local.is_some() {
            return super::pktinfo::send_first_datagram(socket, batch).map(|()| 1);
        }
        let len = batch.bytes.len() / batch.count;
        let max_count = MAX_OFFLOAD_LEN.checked_div(len).unwrap_or(1).clamp(1, self.max_segments);
        let count = batch.count.min(max_count);
        let transmit = Transmit {
            destination: batch.to.address,
            ecn: None,
            contents: &batch.bytes[..count * len],
            segment_size: (count > 1).then_some(len),
            src_ip: batch.to.local,
        };
        match self.state.try_send(socket.into(), &transmit) {
            Ok(()) => Ok(count),
            // Offload fails above the route's MTU and on some devices, so it may work for the next batch.
            #[cfg(any(target_os = "linux", target_os = "android"))]
            Err(error) if count > 1 && error.kind() != io::ErrorKind::WouldBlock => {
                super::pktinfo::send_separately(socket, batch)
            }
            Err(error) => Err(error),
        }
    }
}

/// Kernels differ in the errno for an unusable source address, so this excludes those with another cause.
fn may_be_source_error(error: &io::Error) -> bool {
    error.kind() != io::ErrorKind::WouldBlock
        && !matches!(error.raw_os_error(), Some(libc::EMSGSIZE | libc::ENOBUFS | libc::ENOMEM))
}

/// Rejects a server socket whose replies could have the wrong source address. A socket with port 0 is
/// assumed to be a client.
fn check_wildcard_support(address: SocketAddr, can_set_ipv4_source: bool) -> io::Result<()> {
    if can_set_ipv4_source || address.ip() != Ipv4Addr::UNSPECIFIED || address.port() == 0 {
        return Ok(());
    }
    // Not `Unsupported`, which would make a bind to `:port` skip IPv4 silently.
    Err(io::Error::new(
        io::ErrorKind::InvalidInput,
        "on this system a UDP socket at 0.0.0.0 cannot reply from the address that a request was sent to; \
         bind each local IPv4 address instead",
    ))
}

/// Errors are ignored, since a system that rejects the size still transfers shorter datagrams.
fn raise_buffer_sizes(socket: &Socket) {
    if socket.send_buffer_size().is_ok_and(|size| size < MIN_SOCKET_BUFFER_SIZE) {
        _ = socket.set_send_buffer_size(MIN_SOCKET_BUFFER_SIZE);
    }
    if socket.recv_buffer_size().is_ok_and(|size| size < MIN_SOCKET_BUFFER_SIZE) {
        _ = socket.set_recv_buffer_size(MIN_SOCKET_BUFFER_SIZE);
    }
}

fn is_unicast(address: &IpAddr) -> bool {
    !address.is_multicast() && *address != IpAddr::from([255; 4])
}

/// quinn-udp enables control messages that ae-net does not use, and that are a quarter of the cost of a receive.
#[cfg(target_os = "linux")]
fn disable_unused_control_messages(socket: &Socket, needs_destination: bool) {
    set_int_option(socket, libc::SOL_SOCKET, libc::SO_TIMESTAMPNS, 0);
    set_int_option(socket, libc::IPPROTO_IP, libc::IP_RECVTOS, 0);
    set_int_option(socket, libc::IPPROTO_IPV6, libc::IPV6_RECVTCLASS, 0);
    set_int_option(socket, libc::IPPROTO_IP, libc::IP_PKTINFO, needs_destination.into());
    set_int_option(socket, libc::IPPROTO_IPV6, libc::IPV6_RECVPKTINFO, needs_destination.into());
}

/// quinn-udp disables IP fragmentation, as QUIC requires. Other protocols expect a long datagram to arrive.
fn allow_fragmentation(socket: &Socket) {
    #[cfg(any(target_os = "linux", target_os = "android"))]
    {
        set_int_option(socket, libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_WANT);
        set_int_option(socket, libc::IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER, libc::IP_PMTUDISC_WANT);
    }
    #[cfg(any(target_os = "freebsd", target_vendor = "apple"))]
    set_int_option(socket, libc::IPPROTO_IP, libc::IP_DONTFRAG, 0);
    set_int_option(socket, libc::IPPROTO_IPV6, libc::IPV6_DONTFRAG, 0);
}

#[test]
fn multicast_and_broadcast_addresses_are_not_reply_sources() {
    let ips = ["10.0.0.1", "224.0.0.1", "255.255.255.255"];
    assert_eq!(ips.map(|ip| is_unicast(&ip.parse().unwrap())), [true, false, false]);
}

#[test]
fn wildcard_server_is_rejected_where_the_ipv4_source_cannot_be_set() {
    let wildcard = "0.0.0.0:53".parse().unwrap();
    check_wildcard_support(wildcard, true).unwrap();
    let error = check_wildcard_support(wildcard, false).unwrap_err();
    assert!(error.to_string().contains("bind each local IPv4 address"), "{error}");
    for address in ["0.0.0.0:0", "127.0.0.1:53", "[::]:53"] {
        check_wildcard_support(address.parse().unwrap(), false).unwrap();
    }
}
