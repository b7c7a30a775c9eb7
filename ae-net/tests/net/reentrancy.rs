//! Callbacks that run nested iterations, panic, or close other connections.

use std::panic::{self, AssertUnwindSafe};

use crate::support::*;

on_every_network!(
    close_callback_waits_for_running_callback,
    callback_panic_closes_only_its_connection,
    panic_in_close_callback_skips_no_other_close_callback,
    consuming_more_than_input_panics_with_both_lengths,
    connection_closed_in_same_iteration_receives_no_data,
);

on_every_backend!(nested_iteration_dispatches_other_connections_and_preserves_input);

/// Runs the loop until a callback panics, and returns the panic message.
fn run_until_panic(fixture: &mut Fixture) -> String {
    let payload =
        panic::catch_unwind(AssertUnwindSafe(|| fixture.run_until(|_| false))).unwrap_err();
    *payload.downcast().unwrap()
}

fn inject_panic() -> ! {
    panic::resume_unwind(Box::new(String::from("injected panic")))
}

fn nested_iteration_dispatches_other_connections_and_preserves_input() {
    // Buffered input is dispatched during the flush, where the loop's own re-entrancy guard does
    // not cover the fd.
    for is_input_buffered in [false, true] {
        let mut fixture = Fixture::new();
        let (_, other_peer) = fixture.open_pair(&create_line_echo_service());
        let (socket, peer) = UnixStream::pair().unwrap();
        let peer_clone = peer.try_clone().unwrap();
        let service = create_line_service(move |el, state, conn, line| match line {
            b"pause\n" if is_input_buffered => el.pause_reading(conn),
            b"slow\n" => {
                (&other_peer).write_all(b"another connection\n").unwrap();
                (&peer_clone).write_all(b"last\n").unwrap();
                let event_counts = [(); 5].map(|()| el.process_events(state, NO_WAIT).unwrap());
                assert_eq!(event_counts[4], 0, "the nested iterations busy-loop");
                state.event_log.push(format!("end of {}", str::from_utf8(line).unwrap().trim()));
            }
            _ => {}
        });
        let conn = fixture.el.adopt(socket, &service).unwrap();

        fixture.write_all(&peer, b"pause\nslow\nnext\n");
        fixture.run_iterations(3);
        fixture.el.resume_reading(conn);
        fixture.run_until(|fixture| fixture.state.event_log.len() == 6);
        assert_eq!(
            fixture.state.event_log,
            ["pause", "slow", "another connection", "end of slow", "next", "last"]
        );
    }
}

fn close_callback_waits_for_running_callback() {
    let mut fixture = Fixture::new();
    let (_, peer) = fixture.open_pair(&create_line_service(|el, state, conn, _| {
        el.abort(conn);
        for _ in 0..3 {
            el.process_events(state, NO_WAIT).unwrap();
        }
        assert!(state.close_reasons.is_empty());
    }));

    fixture.write_all(&peer, b"a\nb\n");
    assert_eq!(fixture.wait_for_close_reason(), "Aborted");
    assert_eq!(fixture.state.event_log, ["a"]);
}

fn callback_panic_closes_only_its_connection() {
    let mut fixture = Fixture::new();
    let (_, unaffected_client) = fixture.open_pair(&create_line_echo_service());
    let panics_on_data = create_line_service(|_, _, _, _| inject_panic());
    let panics_on_open = create_echo_service().on_open(|_, _, _| inject_panic());
    let panics_on_drained = create_echo_service().on_drained(|_, _, _| inject_panic());
    let panics_on_end = create_echo_service().on_end(|_, _, _, _| inject_panic());

    for service in [panics_on_data, panics_on_open, panics_on_drained, panics_on_end] {
        let peer = connect_peer(fixture.listen(&service));
        (&peer).write_all(b"a\n").unwrap();
        peer.close_write();
        assert_eq!(run_until_panic(&mut fixture), "injected panic");
        assert_eq!(fixture.wait_for_close_reason(), "Panicked");
        fixture.assert_echoes(&unaffected_client);
    }
    fixture.assert_idle();
}

fn panic_in_close_callback_skips_no_other_close_callback() {
    let mut fixture = Fixture::new();
    let service = create_echo_service().on_close(|_, state, _, _| {
        state.counter += 1;
        inject_panic()
    });

    for (conn, _) in [(); 3].map(|()| fixture.open_pair(&service)) {
        fixture.el.abort(conn);
    }

    fixture.el.shutdown(SECOND);
    for _ in 0..3 {
        assert_eq!(run_until_panic(&mut fixture), "injected panic");
    }

    fixture.el.run(&mut fixture.state).unwrap();
    assert_eq!(fixture.state.counter, 3);
}

fn consuming_more_than_input_panics_with_both_lengths() {
    let mut fixture = Fixture::new();
    let (_, peer) = fixture.open_pair(&create_service(|_, _, _, input| input.len() + 1));
    fixture.write_all(&peer, b"ab");
    panic::set_hook(Box::new(|_| {}));
    let message = run_until_panic(&mut fixture);
    drop(panic::take_hook());
    assert_eq!(message, "the data callback consumed 3 bytes of 2");
}

fn connection_closed_in_same_iteration_receives_no_data() {
    let mut fixture = Fixture::new();
    let service = create_line_service(|el, state, _, _| {
        for &conn in &state.opened_conns {
            el.close(conn);
        }
    });

    for (_, peer) in [(); 3].map(|()| fixture.open_pair(&service)) {
        fixture.write_all(&peer, b"a\n");
    }
    assert_eq!([(); 3].map(|()| fixture.wait_for_close_reason()), ["Closed"; 3]);
    assert_eq!(fixture.state.event_log, ["a"]);
}
