//! A reset by the peer is detected, and the input that preceded it is still delivered.

use crate::support::*;

on_every_network!(
    all_input_is_delivered_before_write_error,
    all_input_is_delivered_before_read_error,
    write_error_preserves_input_of_paused_connection,
    write_error_preserves_input_delayed_by_back_pressure,
    reset_closes_a_paused_connection,
    reset_waits_for_unread_input_to_be_resumed,
    reset_waits_no_longer_than_the_close_timeout,
    reset_after_half_close_is_detected,
);

on_every_backend!(
    connect_abandoned_during_handshake_resets_peer,
    close_write_after_reset_reports_reset,
);

const CLOSE_TIMEOUT: Duration = Duration::from_secs(30);

/// Returns those of `kinds` that a peer can reset. Only Linux, and the simulator that models it,
/// resets a Unix socket.
fn filter_resettable<const N: usize>(
    kinds: [ConnectionKind; N],
) -> impl Iterator<Item = ConnectionKind> {
    let resets_unix_sockets = cfg!(target_os = "linux") || is_simulated();
    kinds.into_iter().filter(move |&kind| kind != ConnectionKind::Unix || resets_unix_sockets)
}

fn generate_numbered_lines(line_count: usize) -> Vec<u8> {
    (0..line_count).flat_map(|number| format!("{number:09}\n").into_bytes()).collect()
}

/// Makes `service` append an EOF to `event_log`, so that an unexpected EOF changes the line count.
fn add_eof_logging(service: TestService) -> TestService {
    service.on_end(|_, state, _, _| state.event_log.push("EOF".into()))
}

/// Sends bytes that `peer` does not read, so that closing a Unix socket resets the connection.
fn send_unread_output(fixture: &mut Fixture, conn: Conn, peer: &Peer) {
    fixture.el.send(conn, "hello\n");
    fixture.run_iterations(2);
    if let Peer::Real(socket) = peer {
        ae_core::wait(socket, ae_core::Mask::READABLE, None).unwrap();
    }
}

/// Resets the connection from `peer`, which must have unread input, and waits until the kernel has
/// processed the reset for `conn`. Runs no iteration.
fn reset_peer(fixture: &Fixture, conn: Conn, peer: Peer) {
    // On FreeBSD, a close with unread input sends a FIN.
    peer.reset();
    while let Some(Address::Tcp(_)) = fixture.el.peer_address(conn) {
        std::thread::yield_now();
    }
}

#[track_caller]
fn assert_lines_then_error(fixture: &mut Fixture, line_count: usize, kind: ConnectionKind) {
    fixture.run_until(|fixture| !fixture.state.close_reasons.is_empty());
    assert_eq!(fixture.state.event_log.len(), line_count, "{kind:?}");
    let received = fixture.state.event_log.join("\n") + "\n";

    assert!(received.as_bytes() == generate_numbered_lines(line_count), "{kind:?}");
    assert!(
        matches!(fixture.state.close_reasons[..], [Reason::Error(_)]),
        "{kind:?}: {:?}",
        fixture.state.close_reasons
    );
}

#[track_caller]
fn assert_fails_within(fixture: &mut Fixture, timeout: Duration, kind: ConnectionKind) {
    let deadline = fixture.el.now() + timeout;
    while fixture.state.close_reasons.is_empty() && fixture.el.now() < deadline {
        fixture.advance_time(100 * MILLISECOND);
    }
    assert!(
        matches!(fixture.state.close_reasons[..], [Reason::Error(_)]),
        "{kind:?}: {:?}",
        fixture.state.close_reasons
    );
}

fn assert_input_precedes_reset(service: TestService) {
    let service = add_eof_logging(service);
    // An outbound socket negotiates its window before the test can enlarge its receive buffer.
    for kind in filter_resettable([ConnectionKind::Accepted, ConnectionKind::Unix]) {
        let mut fixture = Fixture::new();
        let (conn, peer) = fixture.open_connection(kind, &service);
        send_unread_output(&mut fixture, conn, &peer);
        fixture.deliver_to_kernel(conn, &peer, &generate_numbered_lines(10_000));
        reset_peer(&fixture, conn, peer);
        assert_lines_then_error(&mut fixture, 10_000, kind);
    }
}

fn all_input_is_delivered_before_write_error() {
    assert_input_precedes_reset(create_line_echo_service());
}

fn all_input_is_delivered_before_read_error() {
    assert_input_precedes_reset(create_line_service(|_, _, _, _| {}));
}

/// Returns a paused connection whose peer has sent 100 lines and a reset. The lines are in the
/// loop's input buffer if `is_buffered`, and otherwise in the kernel's.
fn create_paused_reset_connection(kind: ConnectionKind, is_buffered: bool) -> (Fixture, Conn) {
    let mut fixture = Fixture::new();
    let service = add_eof_logging(create_line_service(move |el, state, conn, _| {
        if is_buffered && state.event_log.len() == 1 {
            el.pause_reading(conn);
        }
    }));
    let (conn, peer) = fixture.open_connection(kind, &service);

    if !is_buffered {
        fixture.el.pause_reading(conn);
    }
    send_unread_output(&mut fixture, conn, &peer);
    fixture.deliver_to_kernel(conn, &peer, &generate_numbered_lines(100));
    fixture.run_until(|fixture| fixture.state.event_log.len() == usize::from(is_buffered));
    reset_peer(&fixture, conn, peer);
    (fixture, conn)
}

fn list_pause_cases() -> impl Iterator<Item = (ConnectionKind, bool)> {
    filter_resettable(ALL_KINDS).flat_map(|kind| [(kind, false), (kind, true)])
}

fn write_error_preserves_input_of_paused_connection() {
    for (kind, is_buffered) in list_pause_cases() {
        let (mut fixture, conn) = create_paused_reset_connection(kind, is_buffered);
        fixture.el.send(conn, "too late");
        fixture.assert_idle();
        assert_eq!(fixture.state.event_log.len(), usize::from(is_buffered), "{kind:?}");
        fixture.el.resume_reading(conn);
        assert_lines_then_error(&mut fixture, 100, kind);
    }
}

fn write_error_preserves_input_delayed_by_back_pressure() {
    for kind in filter_resettable(ALL_KINDS) {
        let mut fixture = Fixture::new();
        let service = add_eof_logging(create_line_service(|el, state, conn, _| {
            if state.event_log.len() == 1 {
                el.send(conn, generate_payload(4 * MIB));
            }
        }));
        let (conn, peer) = fixture.open_connection(kind, &service);

        send_unread_output(&mut fixture, conn, &peer);
        fixture.deliver_to_kernel(conn, &peer, &generate_numbered_lines(100));
        fixture.run_until(|fixture| !fixture.state.event_log.is_empty());
        reset_peer(&fixture, conn, peer);
        assert_lines_then_error(&mut fixture, 100, kind);
    }
}

fn reset_closes_a_paused_connection() {
    for kind in filter_resettable(ALL_KINDS) {
        let mut fixture = Fixture::new();
        let (conn, peer) = fixture.open_connection(kind, &add_eof_logging(create_echo_service()));
        fixture.el.pause_reading(conn);
        send_unread_output(&mut fixture, conn, &peer);
        reset_peer(&fixture, conn, peer);
        assert_fails_within(&mut fixture, CLOSE_TIMEOUT / 2, kind);
        assert!(fixture.state.event_log.is_empty());
    }
}

fn reset_waits_for_unread_input_to_be_resumed() {
    for (kind, is_buffered) in list_pause_cases() {
        let (mut fixture, conn) = create_paused_reset_connection(kind, is_buffered);
        for _ in 0..25 {
            fixture.advance_time(SECOND);
        }
        fixture.assert_idle();
        assert!(fixture.state.close_reasons.is_empty(), "{kind:?}");
        fixture.el.resume_reading(conn);
        assert_lines_then_error(&mut fixture, 100, kind);
    }
}

fn reset_waits_no_longer_than_the_close_timeout() {
    for (kind, is_buffered) in list_pause_cases() {
        let (mut fixture, _) = create_paused_reset_connection(kind, is_buffered);
        assert_fails_within(&mut fixture, 2 * CLOSE_TIMEOUT, kind);
        assert_eq!(fixture.state.event_log.len(), usize::from(is_buffered), "{kind:?}");
    }
}

fn reset_after_half_close_is_detected() {
    for kind in TCP_KINDS {
        let mut fixture = Fixture::new();
        let (conn, peer) = fixture.open_connection(kind, &add_eof_logging(create_echo_service()));
        send_unread_output(&mut fixture, conn, &peer);
        peer.close_write();
        fixture.run_until(|fixture| fixture.state.event_log == ["EOF"]);
        for _ in 0..100 {
            fixture.advance_time(SECOND);
        }
        assert!(fixture.state.close_reasons.is_empty(), "a half-close was reported as a reset");
        reset_peer(&fixture, conn, peer);
        assert_fails_within(&mut fixture, 2 * CLOSE_TIMEOUT, kind);
    }
}

fn connect_abandoned_during_handshake_resets_peer() {
    for drops_loop in [false, true] {
        let mut fixture = Fixture::new();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let conn = fixture.el.connect(address, HOUR, &create_sink_service()).unwrap();

        fixture.el.send(conn, "lost");
        let mut peer = listener.accept().unwrap().0;
        if drops_loop {
            drop(fixture);
        } else {
            fixture.el.abort(conn);
            fixture.run_iterations(2);
        }
        assert_eq!(peer.read(&mut [0; 8]).unwrap_err().kind(), ErrorKind::ConnectionReset);
    }
}

fn close_write_after_reset_reports_reset() {
    let mut fixture = Fixture::new();
    let (conn, peer) = fixture.open_tcp(&create_echo_service());
    fixture.run_iteration();
    peer.reset();
    ae_core::wait(fixture.el.socket(conn).unwrap(), ae_core::Mask::READABLE, None).unwrap();
    fixture.el.close_write(conn);
    assert_eq!(fixture.wait_for_close_reason(), "ConnectionReset");
}
