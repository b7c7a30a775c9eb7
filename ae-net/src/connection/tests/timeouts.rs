//! When timers start, restart and expire.

use std::io::ErrorKind;
use std::rc::Rc;

use super::fixture::{Fixture, MILLISECOND, SECOND, START, create_probe};
use crate::connection::input::READ_SIZE;
use crate::connection::{Connection, Limits};
use crate::system::Probe;

/// Returns a fixture with undelivered input, and a reply that its socket has not accepted.
fn create_stalled_fixture(limits: Limits) -> Fixture {
    let mut fixture = Fixture::with_limits(limits);
    fixture.complete_read(Ok(b"request"));
    fixture.connection.defer_reply();
    fixture.block_output();
    fixture.connection.complete_reply(&mut fixture.buffers);
    fixture
}

#[test]
fn shutdown_repeats_delivery_check_until_all_data_is_delivered_and_read() {
    let mut fixture = Fixture::new();
    fixture.close_and_send_fin();
    fixture.connection.handle_shutdown(&mut fixture.buffers);
    let readable_probe = Probe { is_readable: true, ..Probe::default() };
    let mut now = START;
    for (probe, expected_interval) in
        [(create_probe(1), MILLISECOND), (readable_probe, MILLISECOND * 5 / 4)]
    {
        fixture.run_timers(now - START, probe);
        assert_eq!(fixture.dispatch_event(), "None");
        assert_eq!(fixture.connection.poll_deadline(now), Some(now + expected_interval));
        now += expected_interval;
    }
    fixture.run_timers(now - START, create_probe(0));
    assert_eq!(fixture.dispatch_event(), "Closed(Closed)");
}

#[test]
fn read_ahead_lasts_from_a_stall_until_back_pressure_ends() {
    let limits = Limits { output_high_watermark: Some(0), ..Limits::default() };
    let mut fixture = create_stalled_fixture(limits);
    fixture.run_timers(49 * MILLISECOND, Probe::default());
    assert!(!fixture.has_read_interest());
    fixture.run_timers(50 * MILLISECOND, Probe::default());
    assert!(fixture.has_read_interest());
    assert!(fixture.complete_read(Ok(b"more")) >= READ_SIZE / 2);
    fixture.connection.handle_written(6, Ok(6), &mut fixture.buffers);
    assert!(!fixture.has_read_interest());
}

#[test]
fn read_ahead_needs_back_pressure_and_no_pause() {
    for (output_high_watermark, is_paused) in [(None, false), (None, true), (Some(0), true)] {
        let mut fixture =
            create_stalled_fixture(Limits { output_high_watermark, ..Limits::default() });
        if is_paused {
            fixture.connection.pause();
        }
        fixture.run_timers(SECOND, Probe::default());
        assert!(!fixture.has_read_interest(), "{output_high_watermark:?}, {is_paused}");
    }
}

#[test]
fn blocked_output_alone_starts_no_timer() {
    let mut fixture = Fixture::with_limits(Limits::default());
    fixture.block_output();
    assert_eq!(fixture.connection.poll_deadline(START), None);
}

#[test]
fn blocked_connection_is_idle_unless_its_socket_is_writable() {
    for (is_writable, expected_event) in [(true, "None"), (false, "Closed(IdleTimeout)")] {
        let mut fixture = Fixture::new();
        fixture.complete_read(Ok(b"request"));
        fixture.connection.pause();
        fixture.block_output();
        // Input that a paused connection does not read is not progress.
        fixture.run_timers(SECOND, Probe { is_readable: true, is_writable, ..Probe::default() });
        assert_eq!(fixture.dispatch_event(), expected_event);
    }
}

#[test]
fn idle_timer_restarts_only_while_the_peer_receives_output() {
    let mut fixture = Fixture::new();
    fixture.run_timers(SECOND, create_probe(5));
    assert_eq!(fixture.dispatch_event(), "None");
    fixture.run_timers(2 * SECOND, create_probe(0));
    assert_eq!(fixture.dispatch_event(), "Closed(IdleTimeout)");
}

#[test]
fn timeout_resets_only_if_output_is_discarded() {
    for has_queued_output in [false, true] {
        let mut fixture = Fixture::new();
        if has_queued_output {
            fixture.block_output();
        }
        fixture.run_timers(SECOND, Probe::default());
        assert_eq!(fixture.dispatch_event(), "Closed(IdleTimeout)");
        assert_eq!(fixture.connection.resets_on_close(), has_queued_output);
    }
}

#[test]
fn new_idle_timeout_or_input_restarts_the_idle_timer_but_not_the_close_timer() {
    let changes: [fn(&mut Fixture); 2] = [
        |fixture| fixture.connection.set_idle_timeout(Some(SECOND)),
        |fixture| {
            fixture.complete_read(Ok(b"x"));
            fixture.dispatch_event();
        },
    ];
    for apply_change in changes {
        let mut fixture = Fixture::new();
        fixture.connection.poll_deadline(START);
        apply_change(&mut fixture);
        assert_eq!(fixture.connection.poll_deadline(START + SECOND), Some(START + 2 * SECOND));

        fixture.close_and_send_fin();
        fixture.connection.poll_deadline(START);
        apply_change(&mut fixture);
        assert_eq!(fixture.connection.poll_deadline(START + SECOND), Some(START + 30 * SECOND));
    }
}

#[test]
fn shutdown_deadline_keeps_an_earlier_reason() {
    let mut fixture = Fixture::new();
    fixture.connection.handle_error(ErrorKind::ConnectionReset.into(), &mut fixture.buffers);
    for _ in 0..2 {
        fixture.connection.handle_shutdown_deadline(create_probe(1), false, &mut fixture.buffers);
    }
    assert_eq!(fixture.dispatch_event(), "Closed(Error(Kind(ConnectionReset)))");
}

#[test]
fn shutdown_deadline_resets_a_connection_that_never_opened() {
    let mut connection = Connection::new_outbound(Rc::default(), None, START);
    let buffers = &mut Default::default();
    connection.close(buffers);
    connection.handle_shutdown_deadline(Probe::default(), false, buffers);
    assert!(connection.resets_on_close());
}
