//! `write_timeout` and `message_timeout`, which slowly arriving input does not extend.

use crate::support::*;

on_every_network!(
    write_timeout_closes_a_peer_that_sends_but_never_reads,
    write_timeout_does_not_close_a_slow_reader,
    write_timeout_counts_only_while_output_is_pending,
    message_timeout_closes_a_peer_that_never_completes_a_message,
    message_timeout_restarts_with_each_message,
    message_timeout_does_not_count_time_between_messages,
    message_timeout_does_not_count_a_pause,
);

const TIMEOUT: Duration = Duration::from_secs(8);
const STEP: Duration = Duration::from_millis(200);

/// Real TCP acknowledges on the kernel's clock, so its progress has no known virtual time.
fn get_deterministic_kinds() -> &'static [ConnectionKind] {
    if is_simulated() { &ALL_KINDS } else { &[ConnectionKind::Unix] }
}

/// Has `peer` send `bytes` at each `STEP`, until `max_duration` elapses or the connection closes.
/// Returns the elapsed time.
fn send_periodically(
    fixture: &mut Fixture,
    mut peer: &Peer,
    bytes: &[u8],
    max_duration: Duration,
) -> Duration {
    let mut elapsed = Duration::ZERO;
    while elapsed < max_duration && fixture.state.close_reasons.is_empty() {
        peer.write_all(bytes).unwrap();
        fixture.advance_time(STEP);
        elapsed += STEP;
    }
    elapsed
}

/// Has `peer` send `bytes`, and runs the loop until it has read them.
fn deliver_input(fixture: &mut Fixture, peer: &Peer, bytes: &[u8]) {
    let expected_total = fixture.el.counters().bytes_received + bytes.len() as u64;
    fixture.write_all(peer, bytes);
    fixture.run_until(|fixture| {
        fixture.el.counters().bytes_received >= expected_total
            || !fixture.state.close_reasons.is_empty()
    });
}

#[track_caller]
fn assert_is_open(fixture: &Fixture, kind: ConnectionKind) {
    assert!(fixture.state.close_reasons.is_empty(), "{kind:?}: {:?}", fixture.state.close_reasons);
}

/// Asserts a close with `expected_reason`, with `elapsed` between 1 and 1.25 times `TIMEOUT`.
#[track_caller]
fn assert_timed_out(fixture: &mut Fixture, elapsed: Duration, expected_reason: &str) {
    assert!(!fixture.state.close_reasons.is_empty(), "still open after {elapsed:?}");
    assert!(!fixture.state.close_reasons[0].is_clean());
    assert_eq!(fixture.wait_for_close_reason(), expected_reason);
    assert!((TIMEOUT..=TIMEOUT * 5 / 4 + STEP).contains(&elapsed), "closed after {elapsed:?}");
}

fn write_timeout_closes_a_peer_that_sends_but_never_reads() {
    for &kind in get_deterministic_kinds() {
        let mut fixture = Fixture::new();
        let service = create_line_echo_service().idle_timeout(TIMEOUT / 2).write_timeout(TIMEOUT);
        let (conn, peer) = fixture.open_connection(kind, &service);
        fixture.el.send(conn, generate_payload(4 * MIB));
        // Fills the socket buffers before any time passes.
        fixture.run_iterations(50);
        let elapsed = send_periodically(&mut fixture, &peer, b"request\n", 3 * TIMEOUT);
        assert_timed_out(&mut fixture, elapsed, "WriteTimeout");
    }
}

fn write_timeout_does_not_close_a_slow_reader() {
    for kind in ALL_KINDS {
        let mut fixture = Fixture::new();
        let (conn, peer) =
            fixture.open_connection(kind, &create_echo_service().write_timeout(TIMEOUT));
        let payload = generate_payload(6 * MIB);

        fixture.el.send(conn, &payload);
        // Each chunk exceeds the socket buffers, so reading it causes a successful write.
        for expected in payload.chunks(MIB) {
            fixture.advance_time(TIMEOUT / 4);
            fixture.advance_time(TIMEOUT / 4);
            assert_is_open(&fixture, kind);
            assert!(fixture.read_up_to(&peer, MIB) == expected, "{kind:?}");
        }
    }
}

fn write_timeout_counts_only_while_output_is_pending() {
    for &kind in get_deterministic_kinds() {
        let mut fixture = Fixture::new();
        let (conn, peer) =
            fixture.open_connection(kind, &create_echo_service().write_timeout(TIMEOUT));

        fixture.assert_echoes(&peer);
        for _ in 0..10 {
            fixture.advance_time(TIMEOUT / 3);
        }
        assert_is_open(&fixture, kind);

        fixture.el.send(conn, generate_payload(4 * MIB));
        fixture.run_iterations(50);
        let elapsed = send_periodically(&mut fixture, &peer, b"", 3 * TIMEOUT);
        assert_timed_out(&mut fixture, elapsed, "WriteTimeout");
    }
}

fn message_timeout_closes_a_peer_that_never_completes_a_message() {
    for kind in ALL_KINDS {
        let mut fixture = Fixture::new();
        let (_, peer) =
            fixture.open_connection(kind, &create_line_echo_service().message_timeout(TIMEOUT));
        deliver_input(&mut fixture, &peer, b"x");
        let elapsed = send_periodically(&mut fixture, &peer, b"x", 3 * TIMEOUT);
        assert_timed_out(&mut fixture, elapsed, "MessageTimeout");
    }
}

fn message_timeout_restarts_with_each_message() {
    for kind in ALL_KINDS {
        let mut fixture = Fixture::new();
        let (_, peer) =
            fixture.open_connection(kind, &create_line_echo_service().message_timeout(TIMEOUT));

        deliver_input(&mut fixture, &peer, b"start");
        // Each write also begins the next message, so the input buffer is never empty.
        for _ in 0..5 {
            fixture.advance_time(TIMEOUT * 3 / 4);
            assert_is_open(&fixture, kind);
            deliver_input(&mut fixture, &peer, b" end\nstart");
        }
        assert_eq!(fixture.state.event_log, ["start end"; 5]);

        let elapsed = send_periodically(&mut fixture, &peer, b"x", 3 * TIMEOUT);
        assert_timed_out(&mut fixture, elapsed, "MessageTimeout");
    }
}

fn message_timeout_does_not_count_time_between_messages() {
    for kind in ALL_KINDS {
        let mut fixture = Fixture::new();
        let (_, peer) =
            fixture.open_connection(kind, &create_line_echo_service().message_timeout(TIMEOUT));
        for _ in 0..2 {
            fixture.advance_time(2 * TIMEOUT);
            assert_is_open(&fixture, kind);
            deliver_input(&mut fixture, &peer, b"start");
            fixture.advance_time(TIMEOUT * 3 / 4);
            deliver_input(&mut fixture, &peer, b" end\n");
        }
        assert_eq!(fixture.state.event_log, ["start end"; 2]);
    }
}

fn message_timeout_does_not_count_a_pause() {
    for kind in ALL_KINDS {
        let mut fixture = Fixture::new();
        let (conn, peer) =
            fixture.open_connection(kind, &create_line_echo_service().message_timeout(TIMEOUT));

        deliver_input(&mut fixture, &peer, b"start");
        fixture.el.pause_reading(conn);
        for _ in 0..7 {
            fixture.advance_time(TIMEOUT / 2);
        }
        assert_is_open(&fixture, kind);

        fixture.el.resume_reading(conn);
        let elapsed = send_periodically(&mut fixture, &peer, b"x", 3 * TIMEOUT);
        assert_timed_out(&mut fixture, elapsed, "MessageTimeout");
    }
}
