//! Requests that arrived before a shutdown are handled, or the close is reported as unclean.

use crate::support::*;

on_every_network!(
    requests_that_arrived_before_a_shutdown_are_answered,
    paused_requests_are_handled_after_a_resume_or_the_close_is_unclean,
    paused_requests_that_are_never_handled_make_the_close_unclean,
);

const REQUEST_COUNT: usize = 100;
const GRACE_PERIOD: Duration = Duration::from_secs(10);

fn generate_requests() -> String {
    (0..REQUEST_COUNT).map(|index| format!("request {index}\n")).collect()
}

fn requests_that_arrived_before_a_shutdown_are_answered() {
    for kind in ALL_KINDS {
        let mut fixture = Fixture::new();
        let (conn, peer) = fixture.open_connection(kind, &create_line_echo_service());
        fixture.deliver_to_kernel(conn, &peer, generate_requests().as_bytes());
        fixture.el.shutdown(GRACE_PERIOD);

        let replies = String::from_utf8(fixture.read_to_end(&peer)).unwrap();
        assert_eq!(replies.lines().count(), REQUEST_COUNT, "{kind:?}");
        assert_eq!(replies, generate_requests(), "{kind:?}");

        drop(peer);
        fixture.run_until(|fixture| !fixture.state.close_reasons.is_empty());
        assert!(
            fixture.state.close_reasons[0].is_clean(),
            "{kind:?}: {:?}",
            fixture.state.close_reasons
        );
    }
}

/// Where a paused connection's requests are when the shutdown begins.
#[derive(Clone, Copy, Debug)]
enum Location {
    InputBuffer,
    Kernel,
}

fn shut_down_while_paused(kind: ConnectionKind, location: Location) -> (Fixture, Conn, Peer) {
    let mut fixture = Fixture::new();
    let pauses_after_first_request = matches!(location, Location::InputBuffer);
    let service = create_line_service(move |el, state, conn, _| {
        if pauses_after_first_request && state.event_log.len() == 1 {
            el.pause_reading(conn);
        }
    });
    let (conn, peer) = fixture.open_connection(kind, &service);

    if !pauses_after_first_request {
        fixture.el.pause_reading(conn);
    }
    fixture.deliver_to_kernel(conn, &peer, generate_requests().as_bytes());
    fixture.run_until(|fixture| {
        fixture.state.event_log.len() == usize::from(pauses_after_first_request)
    });
    fixture.el.shutdown(GRACE_PERIOD);
    fixture.advance_time(SECOND);
    (fixture, conn, peer)
}

/// Advances the clock past the grace period, and returns the reason of the close.
fn finish_shutdown(fixture: &mut Fixture) -> Reason {
    for _ in 0..=GRACE_PERIOD.as_secs() {
        fixture.advance_time(SECOND);
    }
    fixture.state.close_reasons.pop().expect("the connection closes within GRACE_PERIOD")
}

fn paused_requests_are_handled_after_a_resume_or_the_close_is_unclean() {
    for kind in ALL_KINDS {
        for location in [Location::InputBuffer, Location::Kernel] {
            let (mut fixture, conn, _peer) = shut_down_while_paused(kind, location);
            fixture.el.resume_reading(conn);
            let reason = finish_shutdown(&mut fixture);
            let handled_count = fixture.state.event_log.len();
            assert!(
                handled_count == REQUEST_COUNT || !reason.is_clean(),
                "{kind:?}, {location:?}: {reason:?} after {handled_count} requests"
            );
        }
    }
}

fn paused_requests_that_are_never_handled_make_the_close_unclean() {
    for kind in ALL_KINDS {
        for location in [Location::InputBuffer, Location::Kernel] {
            let (mut fixture, _, _peer) = shut_down_while_paused(kind, location);
            let reason = finish_shutdown(&mut fixture);
            assert!(
                fixture.state.event_log.len() <= 1,
                "{kind:?}, {location:?}: handled while paused"
            );
            assert!(!reason.is_clean(), "{kind:?}, {location:?}: {reason:?}");
        }
    }
}
