//! The handling of one specific errno from one system call.

use std::net::{TcpListener, TcpStream, UdpSocket};

use ae_core::Flags;
use ae_net::Net;
use ae_testkit::on_backends;

use crate::interpose::{Fault, trace_with_fault};
use crate::{HOUR, Loop, State, create_echo_service, create_loop};

run_on!([epoll]:
    full_udp_send_buffer_delays_close_and_shutdown,
    rejected_datagram_batch_is_sent_without_offload,
    aborted_pending_connection_is_not_an_accept_error,
    connect_fails_when_ephemeral_ports_are_exhausted,
);

fn run_blocking_iteration(el: &mut Loop) {
    el.process_events(&mut State::default(), Flags::FULL_TURN).unwrap();
}

fn full_udp_send_buffer_delays_close_and_shutdown() {
    for should_close in [true, false] {
        let mut el = create_loop();
        let peer = UdpSocket::bind("127.0.0.1:0").unwrap();
        let udp = el.bind_udp("127.0.0.1:0", |_, _, _, _, _| {}).unwrap();
        el.send_to(udp, peer.local_addr().unwrap(), "last");
        if should_close {
            el.close_udp(udp);
        }
        el.shutdown(HOUR);

        let fault = Fault::on_first_call("sendmsg", libc::EAGAIN);
        assert!(trace_with_fault(fault, || run_blocking_iteration(&mut el)));
        assert!(el.is_shutting_down());

        el.run(&mut State::default()).unwrap();
        assert_eq!((el.counters().datagrams_sent, el.counters().datagrams_dropped), (1, 0));
        assert_eq!(peer.recv(&mut [0; 8]).unwrap(), 4);
        assert_eq!(el.udp_addresses(udp).is_empty(), should_close);
    }
}

fn rejected_datagram_batch_is_sent_without_offload() {
    let mut el = create_loop();
    let peer = UdpSocket::bind("127.0.0.1:0").unwrap();
    let udp = el.bind_udp("127.0.0.1:0", |_, _, _, _, _| {}).unwrap();
    for _ in 0..2 {
        el.send_to(udp, peer.local_addr().unwrap(), "data");
    }

    let fault = Fault::on_first_call("sendmsg", libc::EMSGSIZE);
    assert!(trace_with_fault(fault, || run_blocking_iteration(&mut el)));
    assert_eq!(el.counters().datagrams_sent, 2);
}

fn aborted_pending_connection_is_not_an_accept_error() {
    let mut el = create_loop();
    let address = el.listen("127.0.0.1:0", &create_echo_service()).unwrap().address().to_string();
    drop(TcpStream::connect(address).unwrap());

    let fault = Fault::on_first_call("accept4", libc::ECONNABORTED);
    assert!(trace_with_fault(fault, || State::default().run_until_done(&mut el, Flags::FULL_TURN)));
    assert_eq!(el.counters().accept_errors, 0);
}

fn connect_fails_when_ephemeral_ports_are_exhausted() {
    let mut el = create_loop();
    let echo = create_echo_service();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();

    let fault = Fault::on_first_call("connect", libc::EAGAIN);
    let was_injected = trace_with_fault(fault, || {
        el.connect(listener.local_addr().unwrap(), HOUR, &echo).unwrap();
    });
    assert!(was_injected);

    State::default().run_until_done(&mut el, Flags::FULL_TURN);
    assert_eq!(el.counters().closed_unclean, 1);
}
