//! Segmentation offload and socket buffer sizes.

use std::cell::Cell;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{BorrowedFd, IntoRawFd};
use std::rc::Rc;

use ae_net::{Net, Peer, Udp};
use ae_testkit::on_backends;
use socket2::{Domain, SockRef, Socket, Type};

use crate::interpose::{fail_with_errno, get_traced_calls, trace_calls, trace_with_hook};
use crate::namespace::enter_network_namespace;
use crate::{Loop, create_loop, run_iterations};

run_on!([epoll]:
    offload_stays_enabled_after_datagram_to_port_zero,
    batch_above_the_mtu_is_not_retried_for_each_datagram,
    batch_without_offload_keeps_its_order_and_source,
    small_socket_buffers_are_raised_and_large_buffers_are_unchanged,
);

const BATCH_SIZE: u8 = 64;

struct Fixture {
    el: Loop,
    udp: Udp,
    receiver: UdpSocket,
}

impl Fixture {
    fn new(sender_address: &str, receiver_address: &str) -> Self {
        let mut el = create_loop();
        let udp = el.bind_udp(sender_address, |_, _, _, _, _| {}).unwrap();
        let receiver = UdpSocket::bind(receiver_address).unwrap();
        SockRef::from(&receiver).set_recv_buffer_size(1 << 20).unwrap();
        Self { el, udp, receiver }
    }

    fn flush(&mut self) {
        run_iterations(&mut self.el, 1);
    }

    fn send_batch(&mut self, len: usize, source: Option<&str>) {
        let address = self.receiver.local_addr().unwrap();
        let peer = Peer { address, local: source.map(|ip| ip.parse().unwrap()) };
        for index in 0..BATCH_SIZE {
            assert!(self.el.send_to(self.udp, peer, vec![index; len]));
        }
        self.flush();
    }

    fn assert_batch_is_received(&self, len: usize, expected_source: &str) {
        let mut buffer = vec![0; len + 1];
        for index in 0..BATCH_SIZE {
            let (received_len, source) = self.receiver.recv_from(&mut buffer).unwrap();
            assert_eq!(buffer[..received_len], vec![index; len]);
            assert_eq!(source.ip().to_string(), expected_source);
        }
    }
}

fn count_send_calls() -> usize {
    get_traced_calls().iter().filter(|call| call.name.starts_with("send")).count()
}

fn offload_stays_enabled_after_datagram_to_port_zero() {
    let mut fixture = Fixture::new("127.0.0.1:0", "127.0.0.1:0");
    fixture.el.send_to(fixture.udp, SocketAddr::from(([127, 0, 0, 1], 0)), "invalid");
    fixture.flush();
    assert_eq!(fixture.el.counters().datagrams_dropped, 1);
    trace_calls(|| fixture.send_batch(100, None));
    assert_eq!(count_send_calls(), 1);
    fixture.assert_batch_is_received(100, "127.0.0.1");
}

fn batch_above_the_mtu_is_not_retried_for_each_datagram() {
    if !enter_network_namespace(1280) {
        return;
    }
    for (address, ip) in [("127.0.0.1:0", "127.0.0.1"), ("[::1]:0", "::1")] {
        let mut fixture = Fixture::new(address, address);
        trace_calls(|| fixture.send_batch(1300, None));
        // Older kernels fail with `EINVAL`, which quinn-udp retries once.
        assert!(count_send_calls() <= 3, "{} calls", count_send_calls());
        fixture.assert_batch_is_received(1300, ip);
        trace_calls(|| fixture.send_batch(100, None));
        assert_eq!(count_send_calls(), 1);
    }
}

fn batch_without_offload_keeps_its_order_and_source() {
    for errno in [libc::EMSGSIZE, libc::EINVAL, libc::EIO] {
        let fail_offload = move |name, arguments: [usize; 7]| {
            if name != "sendmsg" {
                return None;
            }
            let message = arguments[1] as *const libc::msghdr;
            // SAFETY: the second argument of `sendmsg` is a message, which here has one slice.
            let len = unsafe { (*(*message).msg_iov).iov_len };
            if len > 100 { Some(fail_with_errno(errno)) } else { None }
        };
        let mut fixture = Fixture::new("0.0.0.0:0", "127.0.0.1:0");
        trace_with_hook(fail_offload, || fixture.send_batch(100, Some("127.0.0.9")));
        assert!(count_send_calls() <= 3, "{} calls with errno {errno}", count_send_calls());
        fixture.assert_batch_is_received(100, "127.0.0.9");
    }
}

fn get_buffer_sizes(socket: SockRef<'_>) -> [usize; 2] {
    [socket.send_buffer_size().unwrap(), socket.recv_buffer_size().unwrap()]
}

fn small_socket_buffers_are_raised_and_large_buffers_are_unchanged() {
    // The first pair is FreeBSD's default.
    for [send_size, receive_size] in [[9216, 42_080], [200 << 10, 200 << 10]] {
        let socket = Socket::new(Domain::IPV4, Type::DGRAM, None).unwrap();
        socket.set_send_buffer_size(send_size).unwrap();
        socket.set_recv_buffer_size(receive_size).unwrap();
        let initial_sizes = get_buffer_sizes(SockRef::from(&socket));
        let fd = socket.into_raw_fd();

        let is_used = Rc::new(Cell::new(false));
        let hook_is_used = Rc::clone(&is_used);
        // The first `socket` call returns the prepared socket.
        let substitute_socket = move |name, _| {
            if name != "socket" || hook_is_used.get() {
                return None;
            }
            hook_is_used.set(true);
            Some(fd as isize)
        };
        let mut el = create_loop();
        trace_with_hook(substitute_socket, || {
            el.bind_udp("127.0.0.1:0", |_, _, _, _, _| {}).unwrap();
        });
        assert!(is_used.get());

        // SAFETY: the loop keeps the socket open.
        let sizes = get_buffer_sizes(SockRef::from(&unsafe { BorrowedFd::borrow_raw(fd) }));
        for (size, initial_size) in sizes.into_iter().zip(initial_sizes) {
            assert!(size >= initial_size.max(128 << 10), "{initial_size} became {size}");
        }
    }
}
