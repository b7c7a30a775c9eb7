//! The network errors that accept(2) propagates from a pending connection.

use std::net::TcpStream;

use ae_core::Advance;
use ae_net::Net;
use ae_testkit::on_backends;

use crate::interpose::{
    Fault, fail_with_errno, get_traced_calls, trace_with_fault, trace_with_hook,
};
use crate::{Loop, create_echo_service, create_loop, run_iterations};

run_on!([epoll]:
    network_error_is_retried_without_suspending_the_listener,
    persistent_network_error_suspends_the_listener,
);

const NETWORK_ERRNOS: [i32; 8] = [
    libc::ENETDOWN,
    libc::EPROTO,
    libc::ENOPROTOOPT,
    libc::EHOSTDOWN,
    libc::ENONET,
    libc::EHOSTUNREACH,
    libc::EOPNOTSUPP,
    libc::ENETUNREACH,
];

/// Returns a loop on a stopped clock, so that a suspended listener stays suspended, and its pending client.
fn create_pending_connection() -> (Loop, TcpStream) {
    let mut el = create_loop();
    let echo = create_echo_service();
    el.use_virtual_time(Advance::Manually);
    let address = el.listen("127.0.0.1:0", &echo).unwrap().address().to_string();
    let client = TcpStream::connect(address).unwrap();
    // The handshake may complete after `connect` has returned.
    ae_core::wait(el.poll_fd().unwrap(), ae_core::Mask::READABLE, None).unwrap();
    (el, client)
}

fn network_error_is_retried_without_suspending_the_listener() {
    for errno in NETWORK_ERRNOS {
        let (mut el, _client) = create_pending_connection();
        let fault = Fault::on_first_call("accept4", errno);
        assert!(trace_with_fault(fault, || run_iterations(&mut el, 2)));
        assert_eq!((el.counters().opened, el.counters().accept_errors), (1, 0), "errno {errno}");
    }
}

fn persistent_network_error_suspends_the_listener() {
    for errno in NETWORK_ERRNOS {
        let (mut el, _client) = create_pending_connection();
        let fail_accept = move |name, _| (name == "accept4").then(|| fail_with_errno(errno));
        trace_with_hook(fail_accept, || run_iterations(&mut el, 2));
        assert_eq!(el.counters().accept_errors, 1, "errno {errno}");
        trace_with_hook(fail_accept, || run_iterations(&mut el, 10));
        assert!(get_traced_calls().iter().all(|call| call.name != "accept4"), "errno {errno}");
    }
}
