//! Output is delivered, or else a reset or an unclean close reason reports the loss.

use crate::support::*;

on_every_network!(
    final_output_is_written_before_run_returns,
    run_calls_before_sleep_hook_before_final_write,
    dropping_the_loop_resets_a_stream_with_unsent_output,
    blocked_stream_closes_gracefully_once_flushed,
    shutdown_deadline_resets_open_stream,
    send_rejected_after_local_close_makes_reason_unclean,
    send_rejected_after_peer_eof_makes_reason_unclean,
);

on_every_backend!(killed_process_resets_blocked_stream);

#[track_caller]
fn assert_reset(peer: &Peer) {
    assert_eq!(
        read_to_end_blocking(peer).map(|bytes| bytes.len()),
        Err(ErrorKind::ConnectionReset)
    );
}

fn final_output_is_written_before_run_returns() {
    for kind in ALL_KINDS {
        let mut fixture = Fixture::new();
        let service = create_line_service(|el, _, conn, _| {
            el.send(conn, "bye");
            el.close(conn);
            el.stop();
        });
        let (conn, peer) = fixture.open_connection(kind, &service);
        fixture.deliver_to_kernel(conn, &peer, b"quit\n");
        fixture.el.run(&mut fixture.state).unwrap();
        drop(fixture);
        assert_eq!(read_to_end_blocking(&peer), Ok(b"bye".into()), "{kind:?}");
    }
}

fn run_calls_before_sleep_hook_before_final_write() {
    let mut fixture = Fixture::new();
    let (conn, mut peer) = fixture.open_pair(&create_line_service(|el, _, conn, _| {
        el.send(conn, "bye");
        el.stop();
    }));

    fixture.el.set_before_sleep(move |el, state| state.counter += el.unsent(conn));
    peer.write_all(b"quit\n").unwrap();
    fixture.el.run(&mut fixture.state).unwrap();
    assert_eq!((fixture.state.counter, discard_input(&peer)), (3, 3));
}

fn dropping_the_loop_resets_a_stream_with_unsent_output() {
    for kind in TCP_KINDS {
        for (iteration_count, should_close) in [(0, false), (0, true), (3, false), (3, true)] {
            let mut fixture = Fixture::new();
            let (conn, peer) = fixture.open_connection(kind, &create_echo_service());
            fixture.el.send(conn, generate_payload(4 * MIB));
            if should_close {
                fixture.el.close(conn);
            }
            fixture.run_iterations(iteration_count);
            drop(fixture);
            assert_reset(&peer);
        }
    }
}

fn killed_process_resets_blocked_stream() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let peer = connect_peer(listener.local_addr().unwrap());
    let (socket, _) = listener.accept().unwrap();
    // SAFETY: the test runs in its own process, so no other thread holds a lock.
    let child_id = unsafe { libc::fork() };

    if child_id == 0 {
        let mut fixture = Fixture::new();
        let conn = fixture.el.adopt(socket, &create_echo_service()).unwrap();
        fixture.el.send(conn, generate_payload(LARGE_PAYLOAD_LEN));
        fixture.run_iterations(3);
        nix::sys::signal::raise(nix::sys::signal::SIGKILL).unwrap();
        unreachable!();
    }
    drop(socket);
    let mut status = 0;
    // SAFETY: `status` outlives the call.
    assert_eq!(unsafe { libc::waitpid(child_id, &mut status, 0) }, child_id);
    assert_eq!(libc::WTERMSIG(status), libc::SIGKILL);
    assert_reset(&peer);
}

fn blocked_stream_closes_gracefully_once_flushed() {
    for kind in ALL_KINDS {
        let mut fixture = Fixture::new();
        let (conn, peer) = fixture.open_connection(kind, &create_echo_service());
        fixture.el.send(conn, generate_payload(4 * MIB));
        fixture.el.close(conn);
        let mut received_len = 0;

        while fixture.el.unsent(conn) > 0 {
            received_len += discard_input(&peer);
            fixture.run_iteration();
        }

        // The last bytes are still in the kernel's send buffer, which a reset would discard.
        drop(fixture);
        let total_len = read_to_end_blocking(&peer).map(|remainder| received_len + remainder.len());
        assert_eq!(total_len, Ok(4 * MIB), "{kind:?}");
    }
}

fn shutdown_deadline_resets_open_stream() {
    for kind in TCP_KINDS {
        let mut fixture = Fixture::new();
        let (conn, peer) =
            fixture.open_connection(kind, &create_echo_service().on_shutdown(|_, _, _| {}));
        fixture.el.send(conn, "the first half");
        assert_eq!(fixture.read_up_to(&peer, 14), b"the first half");
        fixture.el.shutdown(SECOND);
        fixture.advance_time(SECOND);
        assert_eq!(fixture.wait_for_close_reason(), "CloseTimeout");
        assert_reset(&peer);
    }
}

fn send_rejected_after_local_close_makes_reason_unclean() {
    let close_functions: [fn(&mut Loop, Conn); 3] =
        [Loop::close, Loop::close_write, |el, _| el.shutdown(HOUR)];
    for kind in ALL_KINDS {
        for close in close_functions {
            let mut fixture = Fixture::with_real_clock();
            let (conn, peer) = fixture.open_connection(kind, &create_echo_service());
            fixture.el.send(conn, generate_payload(4 * MIB));
            close(&mut fixture.el, conn);
            fixture.run_iterations(3);
            assert!(!fixture.el.send(conn, "late"));
            assert!(fixture.read_to_end(peer) == generate_payload(4 * MIB));
            assert_eq!(fixture.wait_for_close_reason(), "SendRefused", "{kind:?}");
        }
    }
}

fn send_rejected_after_peer_eof_makes_reason_unclean() {
    for kind in ALL_KINDS {
        let mut fixture = Fixture::new();
        let (conn, peer) = fixture.open_connection(kind, &create_echo_service().pause_above(None));
        // The unsent output keeps the connection open until the rejected send.
        fixture.el.send(conn, generate_payload(4 * MIB));
        peer.close_write();
        fixture.run_until(|fixture| !fixture.el.send_shared(conn, &Bytes::from_static(b"late")));
        assert!(fixture.read_to_end(peer).starts_with(&generate_payload(4 * MIB)));
        assert_eq!(fixture.wait_for_close_reason(), "SendRefused", "{kind:?}");
    }
}
