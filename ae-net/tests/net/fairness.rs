//! No connection monopolizes an iteration, and no connection starves.

use crate::support::*;

on_every_network!(
    iteration_limits_messages_per_connection,
    iteration_limits_sends_per_connection,
    other_connections_are_served_during_flood,
    buffered_input_is_dispatched_without_event_and_before_eof,
    nested_iteration_flushes_output_of_running_data_callback,
);

on_every_backend!(nested_iteration_flushes_output_of_running_open_callback);

const FLOOD_LEN: usize = 20_000;

/// Runs the loop until `counter` reaches `target_count`. Returns the largest increase in a single
/// iteration.
fn measure_max_count_per_iteration(fixture: &mut Fixture, target_count: usize) -> usize {
    let mut max_count = 0;
    while fixture.state.counter < target_count {
        let previous_count = fixture.state.counter;
        fixture.run_iteration();
        max_count = max_count.max(fixture.state.counter - previous_count);
    }
    max_count
}

fn create_single_byte_service() -> TestService {
    create_service(|_, state, _, _| {
        state.counter += 1;
        1
    })
}

fn iteration_limits_messages_per_connection() {
    for kind in ALL_KINDS {
        let mut fixture = Fixture::new();
        let (conn, peer) = fixture.open_connection(kind, &create_single_byte_service());
        fixture.deliver_to_kernel(conn, &peer, &[b'\n'; FLOOD_LEN]);
        let max_count = measure_max_count_per_iteration(&mut fixture, FLOOD_LEN);
        assert!(max_count <= 1024, "{kind:?}: {max_count} callbacks in one iteration");
    }
}

fn iteration_limits_sends_per_connection() {
    let mut fixture = Fixture::new();
    let subscribers = [(); 10].map(|()| fixture.open_pair(&create_sink_service()));
    let conns = subscribers.each_ref().map(|&(conn, _)| conn);
    let broadcast_service = create_line_service(move |el, state, _, line| {
        for &recipient in conns.iter().cycle().take(1000) {
            if el.send(recipient, line) {
                state.counter += 1;
            }
        }
    });
    let (conn, peer) = fixture.open_connection(ConnectionKind::Unix, &broadcast_service);

    fixture.deliver_to_kernel(conn, &peer, &[b'\n'; 600]);
    let max_count = measure_max_count_per_iteration(&mut fixture, 600_000);
    assert!(max_count <= 300_000, "{max_count} sends in one iteration");

    for (_, peer) in &subscribers {
        assert!(fixture.read_up_to(peer, 60_000) == [b'\n'; 60_000]);
    }
}

fn other_connections_are_served_during_flood() {
    let mut fixture = Fixture::new();
    let (_, unaffected_client) = fixture.open_pair(&create_echo_service());
    let (conn, peer) = fixture.open_connection(ConnectionKind::Unix, &create_single_byte_service());
    fixture.deliver_to_kernel(conn, &peer, &[b'\n'; FLOOD_LEN]);
    fixture.run_until(|fixture| fixture.state.counter > 0);
    fixture.assert_echoes(&unaffected_client);
    assert!(fixture.state.counter < FLOOD_LEN, "the echo was delayed until the end of the flood");
}

fn buffered_input_is_dispatched_without_event_and_before_eof() {
    for kind in ALL_KINDS {
        for sends_eof in [false, true] {
            let mut fixture = Fixture::new();
            let counting_service = create_service(|el, state, _, _| {
                state.counter += 1;
                if state.counter == FLOOD_LEN {
                    el.stop();
                }
                1
            });
            let (conn, peer) =
                fixture.open_connection(kind, &counting_service.on_end(|el, _, _, _| el.stop()));

            fixture.deliver_to_kernel(conn, &peer, &[b'\n'; FLOOD_LEN]);
            if sends_eof {
                peer.close_write();
            }
            fixture.el.run(&mut fixture.state).unwrap();
            assert_eq!(fixture.state.counter, FLOOD_LEN, "{kind:?}");
        }
    }
}

/// Sends 8 MiB on `conn`, and runs nested iterations until `peer` has received all of it.
fn send_and_run_until_received(
    el: &mut Loop,
    state: &mut TestState,
    conn: Conn,
    peer: impl Read + Copy,
) {
    el.send(conn, generate_payload(8 * MIB));
    let mut received_len = 0;
    while received_len < 8 * MIB {
        el.process_events(state, NO_WAIT).unwrap();
        received_len += discard_input(peer);
    }
    assert_eq!(el.unsent(conn), 0);
    state.event_log.push("sent".into());
}

fn nested_iteration_flushes_output_of_running_data_callback() {
    for kind in ALL_KINDS {
        for has_hook in [false, true] {
            let mut fixture = Fixture::new();
            let service = create_line_service(|el, state, conn, line| {
                if line == b"get\n" {
                    let mut peer: Peer = el.take_data(conn).unwrap();
                    peer.write_all(b"next\n").unwrap();
                    send_and_run_until_received(el, state, conn, &peer);
                }
            })
            .on_drained(|_, state, _| {
                assert!(
                    state.event_log.len() > 1,
                    "on_drained ran inside the connection's data callback"
                );
            });
            let (conn, peer) = fixture.open_connection(kind, &service);

            if has_hook {
                fixture.el.set_before_sleep(|_, _| {});
            }
            fixture.el.set_data(conn, peer.try_clone().unwrap());
            fixture.write_all(&peer, b"get\n");
            fixture.run_until(|fixture| fixture.state.event_log.len() == 3);
            assert_eq!(fixture.state.event_log, ["get", "sent", "next"]);
        }
    }
}

fn nested_iteration_flushes_output_of_running_open_callback() {
    let mut fixture = Fixture::new();
    let (socket, peer) = UnixStream::pair().unwrap();
    peer.set_nonblocking(true).unwrap();
    (&peer).write_all(b"early\n").unwrap();
    let service = create_line_service(|_, _, _, _| {})
        .on_open(move |el, state, conn| send_and_run_until_received(el, state, conn, &peer));

    fixture.el.adopt(socket, &service).unwrap();
    fixture.run_until(|fixture| fixture.state.event_log.len() == 2);
    assert_eq!(fixture.state.event_log, ["sent", "early"]);
}
