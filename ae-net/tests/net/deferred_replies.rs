//! Deferred replies, which `owe_reply` registers.

use std::sync::mpsc;

use ae_net::Reply;

use crate::support::*;

on_every_network!(
    half_close_waits_for_deferred_reply,
    shutdown_waits_for_deferred_reply,
    connection_closes_after_last_deferred_reply,
    deferred_reply_does_not_extend_shutdown_deadline,
    deferred_reply_has_no_effect_after_close,
    deferred_reply_suspends_idle_timeout,
    output_during_deferred_reply_applies_back_pressure,
);

on_every_backend!(another_thread_can_complete_deferred_reply);

/// Returns a service that defers a reply for each line, and the receiver of those replies.
fn create_deferring_service() -> (TestService, mpsc::Receiver<Reply>) {
    let (reply_sender, pending_replies) = mpsc::channel();
    (
        create_line_service(move |el, _, conn, _| reply_sender.send(el.owe_reply(conn)).unwrap()),
        pending_replies,
    )
}

fn send_request(fixture: &mut Fixture, peer: &Peer) {
    let previous_count = fixture.state.event_log.len();
    fixture.write_all(peer, b"get\n");
    fixture.run_until(|fixture| fixture.state.event_log.len() > previous_count);
}

fn half_close_waits_for_deferred_reply() {
    for kind in ALL_KINDS {
        let mut fixture = Fixture::new();
        let (service, pending_replies) = create_deferring_service();
        let (conn, peer) = fixture.open_connection(kind, &service);

        send_request(&mut fixture, &peer);
        peer.close_write();
        let reply = pending_replies.recv().unwrap();
        fixture.el.call_after(100 * SECOND, move |el, _| {
            assert!(el.send(conn, "answer"));
            drop(reply);
        });
        fixture.assert_idle();
        assert!(has_no_input(&peer));

        fixture.advance_time(100 * SECOND);
        assert_eq!(fixture.read_to_end(&peer), b"answer");
        assert_eq!(fixture.wait_for_close_reason(), "PeerClosed", "{kind:?}");
    }
}

fn shutdown_waits_for_deferred_reply() {
    for kind in ALL_KINDS {
        let mut fixture = Fixture::new();
        let (service, pending_replies) = create_deferring_service();
        let (conn, peer) = fixture.open_connection(kind, &service);
        send_request(&mut fixture, &peer);
        fixture.el.shutdown(HOUR);
        fixture.advance_time(100 * SECOND);
        assert!(has_no_input(&peer) && fixture.el.send(conn, "answer"));
        drop(pending_replies);
        assert_eq!(fixture.read_to_end(peer), b"answer");
        assert_eq!(fixture.wait_for_close_reason(), "Shutdown", "{kind:?}");
    }
}

fn connection_closes_after_last_deferred_reply() {
    let mut fixture = Fixture::new();
    let (service, pending_replies) = create_deferring_service();
    let (conn, peer) = fixture.open_connection(ConnectionKind::Unix, &service);

    for _ in 0..3 {
        send_request(&mut fixture, &peer);
    }

    peer.close_write();
    for reply in pending_replies.try_iter() {
        fixture.advance_time(SECOND);
        assert!(fixture.el.send(conn, "x"));
        drop(reply);
    }
    assert_eq!(fixture.read_to_end(&peer), b"xxx");
    assert_eq!(fixture.wait_for_close_reason(), "PeerClosed");
}

fn another_thread_can_complete_deferred_reply() {
    let mut fixture = Fixture::new();
    let (service, pending_replies) = create_deferring_service();
    let (conn, peer) =
        fixture.open_connection(ConnectionKind::Unix, &service.on_close(|el, _, _, _| el.stop()));

    send_request(&mut fixture, &peer);
    peer.close_write();
    fixture.run_iterations(3);
    let reply = pending_replies.recv().unwrap();
    let handle = fixture.el.handle();
    let socket = peer.into_socket();
    let worker = std::thread::spawn(move || {
        let peer = Peer::from_socket(socket);
        handle.post(move |el, _| assert!(el.send(conn, "answer"))).unwrap();
        // Reads the response first, so that only the drop of `reply` wakes the loop.
        peer.set_blocking();
        (&peer).read_exact(&mut [0; 6]).unwrap();
        drop(reply);
        read_to_end_blocking(&peer)
    });
    fixture.el.run(&mut fixture.state).unwrap();
    assert_eq!(worker.join().unwrap(), Ok(Vec::new()));
}

fn deferred_reply_does_not_extend_shutdown_deadline() {
    let mut fixture = Fixture::new();
    let (service, _pending_replies) = create_deferring_service();
    let (_, peer) = fixture.open_connection(ConnectionKind::Accepted, &service);

    send_request(&mut fixture, &peer);
    fixture.el.shutdown(SECOND);
    fixture.advance_time(SECOND);
    assert_eq!(fixture.wait_for_close_reason(), "CloseTimeout");
    assert_eq!(read_to_end_blocking(&peer), Err(ErrorKind::ConnectionReset));
}

fn deferred_reply_has_no_effect_after_close() {
    let mut fixture = Fixture::new();
    let (stale_conn, _) = fixture.open_pair(&create_echo_service());
    let reply_before_close = fixture.el.owe_reply(stale_conn);

    fixture.el.abort(stale_conn);
    assert_eq!(fixture.wait_for_close_reason(), "Aborted");

    // The new connection reuses the fd with a different id.
    let (new_conn, peer) = fixture.open_pair(&create_echo_service());
    let reply_after_close = fixture.el.owe_reply(stale_conn);
    let reply_outliving_loop = fixture.el.owe_reply(new_conn);
    peer.close_write();
    drop((reply_before_close, reply_after_close));
    fixture.advance_time(SECOND);
    assert!(fixture.el.send(new_conn, "answer"));

    drop(fixture);
    drop(reply_outliving_loop);
}

fn deferred_reply_suspends_idle_timeout() {
    let mut fixture = Fixture::new();
    let (service, pending_replies) = create_deferring_service();
    let (_, peer) =
        fixture.open_connection(ConnectionKind::Unix, &service.idle_timeout(10 * SECOND));

    send_request(&mut fixture, &peer);
    for _ in 0..21 {
        fixture.advance_time(5 * SECOND);
    }

    drop(pending_replies);
    fixture.run_iterations(3);
    fixture.advance_time(9 * SECOND);
    assert!(fixture.state.close_reasons.is_empty(), "{:?}", fixture.state.close_reasons);

    for _ in 0..3 {
        fixture.advance_time(10 * SECOND);
    }
    assert_eq!(fixture.wait_for_close_reason(), "IdleTimeout");
}

fn output_during_deferred_reply_applies_back_pressure() {
    let mut fixture = Fixture::new();
    let (service, _pending_replies) = create_deferring_service();
    let (conn, peer) = fixture.open_connection(ConnectionKind::Unix, &service);

    send_request(&mut fixture, &peer);
    fixture.el.send(conn, generate_payload(4 * MIB));
    fixture.run_iterations(3);
    fixture.write_all(&peer, b"again\n");
    fixture.assert_idle();
    assert_eq!(fixture.state.event_log, ["get"]);
    assert!(fixture.read_up_to(&peer, 4 * MIB) == generate_payload(4 * MIB));
    fixture.run_until(|fixture| fixture.state.event_log == ["get", "again"]);
}

mod streams {
    use crate::support::*;

    on_every_network!(
        chunked_output_continues_after_half_close_or_shutdown,
        reply_dropped_by_panic_resets_connection
    );

    fn chunked_output_continues_after_half_close_or_shutdown() {
        for is_shutdown in [false, true] {
            let mut fixture = Fixture::new();
            let (conn, peer) =
                fixture.open_pair(&create_sink_service().on_drained(|el, state, conn| {
                    state.counter += 1;
                    let chunk_len = if state.counter < 100 { 4096 } else { 0 };
                    el.send(conn, &[7; 4096][..chunk_len]);
                }));
            fixture.el.send(conn, [7; 4096]);
            if is_shutdown {
                fixture.el.shutdown(HOUR);
            } else {
                peer.close_write();
            }
            assert_eq!(fixture.read_to_end(&peer).len(), 100 * 4096);
        }
    }

    fn reply_dropped_by_panic_resets_connection() {
        let mut fixture = Fixture::new();
        let (conn, peer) = fixture.open_tcp(&create_sink_service());
        let reply = fixture.el.owe_reply(conn);
        peer.close_write();
        std::thread::spawn(move || panic!("injected panic while owning {reply:?}"))
            .join()
            .unwrap_err();
        assert_eq!(fixture.wait_for_close_reason(), "Panicked");
        assert_eq!(read_to_end_blocking(&peer), Err(ErrorKind::ConnectionReset));
    }
}
