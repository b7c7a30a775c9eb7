//! The UDP calls that quinn-udp lacks. They pass the local address in a `PKTINFO` control message.

use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::{io, mem};

use socket2::{SockAddr, Socket};

use crate::system::datagrams::DatagramBatch;

/// Large enough, and aligned, for the control messages of one datagram.
#[repr(C, align(8))]
struct ControlBuffer([u8; 128]);

impl ControlBuffer {
    fn new() -> Self {
        Self([0; _])
    }

    /// Makes this the control data of `header`, with one message.
    fn attach_message<T>(&mut self, header: &mut libc::msghdr, level: i32, kind: i32, value: T) {
        const { assert!(size_of::<T>() <= 64) };
        header.msg_control = self.0.as_mut_ptr().cast();
        // SAFETY: the buffer is aligned for a `cmsghdr`, and holds one that is followed by a `T`.
        unsafe {
            header.msg_controllen = libc::CMSG_SPACE(size_of::<T>() as _) as _;
            let message = libc::CMSG_FIRSTHDR(header);
            (*message).cmsg_level = level;
            (*message).cmsg_type = kind;
            (*message).cmsg_len = libc::CMSG_LEN(size_of::<T>() as _) as _;
            libc::CMSG_DATA(message).cast::<T>().write_unaligned(value);
        }
    }
}

/// Returns a header without a payload, which points into `destination` and `control`.
fn create_send_header(
    destination: &SockAddr,
    source: Option<IpAddr>,
    control: &mut ControlBuffer,
) -> libc::msghdr {
    // SAFETY: all-zero bytes are a valid `msghdr`.
    let mut header: libc::msghdr = unsafe { mem::zeroed() };
    header.msg_name = destination.as_ptr().cast_mut().cast();
    header.msg_namelen = destination.len();
    header.msg_iovlen = 1;
    match source {
        Some(IpAddr::V4(ip)) => {
            // SAFETY: all-zero bytes are a valid `in_pktinfo`.
            let mut info: libc::in_pktinfo = unsafe { mem::zeroed() };
            info.ipi_spec_dst.s_addr = u32::from_ne_bytes(ip.octets());
            control.attach_message(&mut header, libc::IPPROTO_IP, libc::IP_PKTINFO, info);
        }
        Some(IpAddr::V6(ip)) => {
            // SAFETY: all-zero bytes are a valid `in6_pktinfo`.
            let mut info: libc::in6_pktinfo = unsafe { mem::zeroed() };
            info.ipi6_addr.s6_addr = ip.octets();
            control.attach_message(&mut header, libc::IPPROTO_IPV6, libc::IPV6_PKTINFO, info);
        }
        None => {}
    }
    header
}

fn create_iovec(bytes: &[u8]) -> libc::iovec {
    libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() }
}

/// Returns the non-negative result of `call`, which is repeated after `EINTR`.
fn retry_interrupted(mut call: impl FnMut() -> isize) -> io::Result<usize> {
    loop {
        if let Ok(count) = usize::try_from(call()) {
            return Ok(count);
        }
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
}

/// Sends the datagrams of `batch`, which are not empty, in one call without segmentation offload. Returns
/// how many were sent.
#[cfg(any(target_os = "linux", target_os = "android"))]
pub(super) fn send_separately(socket: &Socket, batch: DatagramBatch<'_>) -> io::Result<usize> {
    let destination = SockAddr::from(batch.to.address);
    let mut control = ControlBuffer::new();
    let header = create_send_header(&destination, batch.to.local, &mut control);
    let datagrams = batch.bytes.chunks(batch.bytes.len() / batch.count);
    let mut iovecs: Vec<_> = datagrams.map(create_iovec).collect();
    let mut messages = Vec::with_capacity(iovecs.len());
    for iovec in &mut iovecs {
        let mut message = libc::mmsghdr { msg_hdr: header, msg_len: 0 };
        message.msg_hdr.msg_iov = iovec;
        messages.push(message);
    }
    // SAFETY: all memory that the messages point to outlives the call, which writes only to `msg_len`.
    retry_interrupted(|| unsafe {
        libc::sendmmsg(socket.as_raw_fd(), messages.as_mut_ptr(), messages.len() as _, 0) as isize
    })
}

/// Sends the first datagram of `batch`.
#[cfg(any(test, not(any(target_os = "linux", target_os = "android"))))]
pub(super) fn send_first_datagram(socket: &Socket, batch: DatagramBatch<'_>) -> io::Result<()> {
    let destination = SockAddr::from(batch.to.address);
    let mut control = ControlBuffer::new();
    let mut header = create_send_header(&destination, batch.to.local, &mut control);
    let mut iovec = create_iovec(&batch.bytes[..batch.bytes.len() / batch.count]);
    header.msg_iov = &raw mut iovec;
    // SAFETY: all memory that the header points to outlives the call, which only reads it.
    retry_interrupted(|| unsafe { libc::sendmsg(socket.as_raw_fd(), &header, 0) })?;
    Ok(())
}

/// Receives one datagram from an IPv4 socket that has the option `IP_PKTINFO`, with its destination address.
#[cfg(any(test, target_os = "illumos", target_os = "solaris"))]
pub(super) fn receive_ipv4(socket: &Socket, buffer: &mut [u8]) -> io::Result<quinn_udp::RecvMeta> {
    let mut control = ControlBuffer::new();
    let mut iovec = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    // SAFETY: all-zero bytes are a valid `sockaddr_in`.
    let mut source: libc::sockaddr_in = unsafe { mem::zeroed() };
    // SAFETY: all-zero bytes are a valid `msghdr`.
    let mut header: libc::msghdr = unsafe { mem::zeroed() };
    header.msg_name = (&raw mut source).cast();
    header.msg_namelen = size_of_val(&source) as _;
    header.msg_iov = &raw mut iovec;
    header.msg_iovlen = 1;
    header.msg_control = control.0.as_mut_ptr().cast();
    header.msg_controllen = size_of::<ControlBuffer>() as _;

    let mut meta = quinn_udp::RecvMeta::default();
    // SAFETY: the header points to writable buffers of the stated sizes, which outlive the call.
    meta.len = retry_interrupted(|| unsafe { libc::recvmsg(socket.as_raw_fd(), &mut header, 0) })?;
    meta.stride = meta.len;
    meta.addr = (source.sin_addr.s_addr.to_ne_bytes(), u16::from_be(source.sin_port)).into();
    // SAFETY: the kernel has written well-formed messages, and the payload's length is checked.
    unsafe {
        let expected_len = libc::CMSG_LEN(size_of::<libc::in_pktinfo>() as _);
        let mut next = libc::CMSG_FIRSTHDR(&header);
        while let Some(message) = next.as_ref() {
            if (message.cmsg_level, message.cmsg_type) == (libc::IPPROTO_IP, libc::IP_PKTINFO)
                && message.cmsg_len >= expected_len as _
            {
                let info = libc::CMSG_DATA(next).cast::<libc::in_pktinfo>().read_unaligned();
                meta.dst_ip = Some(info.ipi_addr.s_addr.to_ne_bytes().into());
            }
            next = libc::CMSG_NXTHDR(&header, next);
        }
    }
    Ok(meta)
}

#[test]
fn wildcard_socket_replies_from_destination_address_of_request() {
    use std::net::{SocketAddr, UdpSocket};

    use crate::system::datagrams::Peer;

    let server = UdpSocket::bind("0.0.0.0:0").unwrap();
    // Only Linux has all of 127/8.
    let last_octet = if cfg!(target_os = "linux") { 9 } else { 1 };
    let destination =
        SocketAddr::from(([127, 0, 0, last_octet], server.local_addr().unwrap().port()));
    let server = Socket::from(server);
    super::syscalls::set_int_option(&server, libc::IPPROTO_IP, libc::IP_PKTINFO, 1);
    let client = UdpSocket::bind("127.0.0.1:0").unwrap();
    client.send_to(b"ping", destination).unwrap();

    let mut buffer = [0; 8];
    let meta = receive_ipv4(&server, &mut buffer).unwrap();
    assert_eq!(&buffer[..meta.len], b"ping");
    assert_eq!(meta.addr, client.local_addr().unwrap());
    let peer = Peer { address: meta.addr, local: meta.dst_ip };
    send_first_datagram(&server, DatagramBatch { to: peer, bytes: b"pongpong", count: 2 }).unwrap();
    assert_eq!(client.recv_from(&mut buffer).unwrap(), (4, destination));
}
