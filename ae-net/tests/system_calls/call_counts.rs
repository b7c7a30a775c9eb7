//! The exact system calls of common operations.

use std::fs::File;
use std::io::Write;
use std::net::{Shutdown, TcpStream};
use std::os::unix::net::UnixStream;

use ae_core::{Flags, Mask, Rearm};
use ae_net::Net;
use ae_testkit::on_backends;

use crate::interpose::{get_traced_calls, trace_calls};
use crate::{
    HOUR, Loop, State, create_echo_service, create_loop, create_readable_socket_pair,
    run_iterations,
};

run_on!([epoll]:
    short_connection_makes_eight_system_calls,
    only_many_reads_and_writes_are_batched_and_only_with_uring,
    file_and_bulk_relay_are_zero_copy,
);
// The model backends are excluded, since their own system calls would be counted too.
run_on!([epoll, select, uring]: steady_state_iteration_makes_one_system_call);

/// Returns the names of the system calls that `body` makes, except `epoll_wait`.
fn collect_call_names(body: impl FnOnce()) -> Vec<&'static str> {
    trace_calls(body);
    get_traced_calls().iter().map(|call| call.name).filter(|name| *name != "epoll_wait").collect()
}

fn steady_state_iteration_makes_one_system_call() {
    let (socket, _peer) = create_readable_socket_pair();
    let mut el = create_loop();
    let mut state = State::default();
    let _handle = el.handle();
    let timer = el.create_time_event(HOUR, |_, _, _| Rearm::NoMore);
    el.create_file_event(socket, Mask::READABLE, move |el, _, event| {
        el.set_file_events(event.id, Mask::BOTH).unwrap();
        el.set_file_events(event.id, Mask::READABLE).unwrap();
        el.reset_time_event(timer, HOUR);
        el.handle().post(|_, _| {}).unwrap();
    })
    .unwrap();

    let mut run_blocking_iterations = |count| {
        for _ in 0..count {
            el.process_events(&mut state, Flags::FULL_TURN).unwrap();
        }
    };
    run_blocking_iterations(2);
    trace_calls(|| run_blocking_iterations(100));

    let calls = get_traced_calls();
    assert_eq!(calls.len(), 100, "{calls:?}");
}

fn short_connection_makes_eight_system_calls() {
    let mut el = create_loop();
    let address = el.listen("127.0.0.1:0", &create_echo_service()).unwrap().address().to_string();
    let mut trace_connection = || {
        let mut client = TcpStream::connect(&address).unwrap();
        client.write_all(b"x").unwrap();
        client.shutdown(Shutdown::Write).unwrap();
        collect_call_names(|| State::default().run_until_done(&mut el, Flags::FILE_EVENTS))
    };
    trace_connection();

    // The second `accept4` finds the backlog empty. It occurs once per iteration, and not per connection.
    let expected = "accept4 epoll_ctl accept4 recv send recv shutdown epoll_ctl(DEL)";
    assert_eq!(trace_connection().join(" "), expected, "`close` is not traced");
}

fn only_many_reads_and_writes_are_batched_and_only_with_uring() {
    for connection_count in [3, 20] {
        let mut el = create_loop();
        let echo = create_echo_service();
        let socket_pairs: Vec<_> =
            (0..connection_count).map(|_| create_readable_socket_pair()).collect();
        for (socket, _peer) in &socket_pairs {
            el.adopt(socket.try_clone().unwrap(), &echo).unwrap();
        }
        assert_eq!(el.batches_calls(), cfg!(feature = "uring"));

        let expected = if cfg!(feature = "uring") && connection_count > 3 {
            vec!["io_uring_enter"; 2]
        } else {
            [vec!["recv"; connection_count], vec!["send"; connection_count]].concat()
        };
        assert_eq!(collect_call_names(|| run_iterations(&mut el, 2)), expected);
        assert_eq!(el.counters().bytes_sent, connection_count as u64);
    }
}

fn file_and_bulk_relay_are_zero_copy() {
    let mut el = create_loop();
    let echo = create_echo_service();
    let (source_socket, mut source_peer) = UnixStream::pair().unwrap();
    let (destination_socket, _destination_peer) = UnixStream::pair().unwrap();
    let source = el.adopt(source_socket, &echo).unwrap();
    let destination = el.adopt(destination_socket, &echo).unwrap();
    let trace_iterations = |el: &mut Loop| collect_call_names(|| run_iterations(el, 3)).join(" ");
    el.batches_calls();

    el.send_file(source, File::open("Cargo.toml").unwrap(), ..);
    assert_eq!(trace_iterations(&mut el), "", "expected only `sendfile`, which is not traced");

    // The relay uses splice once it has detected a bulk transfer.
    el.relay(source, destination);
    let mut last_calls = String::new();
    for _ in 0..3 {
        source_peer.write_all(&[0; 20_000]).unwrap();
        last_calls = trace_iterations(&mut el);
    }
    assert_eq!(last_calls, "splice splice");
}
