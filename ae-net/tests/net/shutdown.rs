//! A graceful shutdown notifies every connection, and waits only for undelivered output.
//!
//! These tests use the real clock, since the kernel's ACKs take real time. A shutdown that waits
//! for a timeout therefore hangs its test.

use crate::support::*;

on_every_network!(
    idle_client_does_not_delay_shutdown,
    shutdown_does_not_wait_for_timeout_of_earlier_close,
);

on_every_backend!(
    shutdown_completes_once_output_is_delivered,
    connect_during_a_shutdown_delivers_and_closes,
    connections_opened_during_shutdown_are_notified,
    reconnecting_does_not_prolong_shutdown,
    shortening_shutdown_deadline_leaks_no_timer,
);

/// A shutdown completes promptly only if the loop can query how much the peer has received.
const DELIVERY_REPORTING_KINDS: &[ConnectionKind] =
    if REPORTS_UNDELIVERED_BYTES { &ALL_KINDS } else { &[ConnectionKind::Unix] };

fn create_long_timeout_service() -> TestService {
    create_echo_service().close_timeout(HOUR)
}

fn idle_client_does_not_delay_shutdown() {
    for &kind in DELIVERY_REPORTING_KINDS {
        let mut fixture = Fixture::with_real_clock();
        let (_, peer) = fixture.open_connection(kind, &create_long_timeout_service());
        fixture.assert_echoes(&peer);
        fixture.el.shutdown(HOUR);
        fixture.el.run(&mut fixture.state).unwrap();
        assert_eq!(fixture.wait_for_close_reason(), "Shutdown");
        assert_eq!(read_to_end_blocking(&peer), Ok(Vec::new()), "{kind:?}");
    }
}

fn shutdown_completes_once_output_is_delivered() {
    for &kind in DELIVERY_REPORTING_KINDS {
        let mut fixture = Fixture::with_real_clock();
        let (conn, peer) = fixture.open_connection(kind, &create_long_timeout_service());
        fixture.el.send(conn, generate_payload(4 * MIB));
        fixture.el.shutdown(HOUR);
        // The thread returns the socket with the bytes, so that it stays open.
        let socket = peer.into_socket();
        let reader = std::thread::spawn(move || {
            let result = read_to_end_blocking(&Peer::from_socket(socket.try_clone().unwrap()));
            (result, socket)
        });

        fixture.el.run(&mut fixture.state).unwrap();
        assert_eq!(fixture.wait_for_close_reason(), "Shutdown");
        drop(fixture);
        assert!(reader.join().unwrap().0 == Ok(generate_payload(4 * MIB)), "{kind:?}");
    }
}

fn shutdown_does_not_wait_for_timeout_of_earlier_close() {
    for &kind in DELIVERY_REPORTING_KINDS {
        let mut fixture = Fixture::with_real_clock();
        let (conn, peer) = fixture.open_connection(kind, &create_long_timeout_service());
        fixture.el.send(conn, "bye");
        fixture.el.close(conn);
        assert_eq!(fixture.read_to_end(&peer), b"bye");
        fixture.el.shutdown(HOUR);
        fixture.el.run(&mut fixture.state).unwrap();
        assert_eq!(fixture.wait_for_close_reason(), "Closed", "{kind:?}");
    }
}

/// Spawns a thread that accepts one connection, reads it until EOF and closes it.
fn spawn_upstream() -> (SocketAddr, std::thread::JoinHandle<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let read_one_client = move || std::io::read_to_string(listener.accept().unwrap().0).unwrap();
    (address, std::thread::spawn(read_one_client))
}

fn connect_during_a_shutdown_delivers_and_closes() {
    let mut fixture = Fixture::with_real_clock();
    let (address, upstream_thread) = spawn_upstream();
    let service = create_long_timeout_service().on_shutdown(move |el, _, conn| {
        let report_conn = el.connect(address, HOUR, &create_long_timeout_service()).unwrap();
        assert!(el.send(report_conn, "going down"));
        el.abort(conn);
    });
    let _pair = fixture.open_pair(&service);

    fixture.el.shutdown(HOUR);
    fixture.el.run(&mut fixture.state).unwrap();
    assert_eq!(upstream_thread.join().unwrap(), "going down");
    assert_eq!(fixture.state.opened_conns.len(), 2);
    let reasons = [fixture.wait_for_close_reason(), fixture.wait_for_close_reason()];
    assert_eq!(reasons, ["Aborted", "Shutdown"]);
}

fn connections_opened_during_shutdown_are_notified() {
    let mut fixture = Fixture::with_real_clock();
    let (address, upstream_thread) = spawn_upstream();
    let service = create_long_timeout_service().on_shutdown(|el, state, conn| {
        assert!(state.opened_conns.contains(&conn), "on_shutdown ran before on_open");
        state.counter += 1;
        el.send(conn, "bye");
        el.close(conn);
    });
    let (socket, peer) = UnixStream::pair().unwrap();

    fixture.el.shutdown(HOUR);
    fixture.el.connect(address, HOUR, &service).unwrap();
    fixture.el.adopt(socket, &service).unwrap();
    fixture.el.run(&mut fixture.state).unwrap();
    assert_eq!(fixture.state.counter, 2);
    assert_eq!(
        [upstream_thread.join().unwrap(), std::io::read_to_string(peer).unwrap()],
        ["bye"; 2]
    );
}

fn reconnecting_does_not_prolong_shutdown() {
    fn create_reconnecting_service(address: SocketAddr) -> TestService {
        create_long_timeout_service().on_close(move |el, state, _, _| {
            let result = el.connect(address, HOUR, &create_reconnecting_service(address));
            state.event_log.push(if result.is_ok() { "connected" } else { "rejected" }.into());
        })
    }
    let mut fixture = Fixture::with_real_clock();
    let (address, upstream_thread) = spawn_upstream();
    let (conn, _peer) = fixture.open_pair(&create_reconnecting_service(address));

    fixture.el.shutdown(HOUR);
    fixture.el.abort(conn);
    fixture.el.run(&mut fixture.state).unwrap();
    assert_eq!(fixture.state.event_log, ["connected", "rejected"]);
    assert_eq!(upstream_thread.join().unwrap(), "");
}

fn shortening_shutdown_deadline_leaks_no_timer() {
    let mut fixture = Fixture::new();
    for grace_period in [2 * HOUR, HOUR] {
        fixture.el.shutdown(grace_period);
    }
    fixture.run_iteration();
    assert_eq!((fixture.el.is_shutting_down(), fixture.el.metrics().timers), (false, 0));
}
