//! Each cause of a close, and the single close callback that reports it.

use crate::support::*;

on_every_network!(
    close_delivers_all_output_while_peer_keeps_sending,
    reply_can_be_sent_after_peer_half_closes,
    input_is_read_after_close_write,
    reset_is_reported_in_both_directions,
    close_times_out_if_peer_stalls,
    traffic_restarts_idle_timeout,
    requests_can_complete_until_shutdown_deadline,
    reconnect_fails_after_shutdown_deadline,
    blocking_iteration_returns_after_close,
    dropping_loop_closes_connections_and_frees_their_data,
    dropping_loop_resets_only_connections_with_deferred_replies,
    late_abort_preserves_first_close_reason,
    abort_in_close_callback_resets_after_idle_timeout,
);

on_every_backend!(shutdown_flushes_and_then_stops, input_is_delivered_after_failed_write);

fn close_delivers_all_output_while_peer_keeps_sending() {
    let mut fixture = Fixture::new();
    let (conn, mut peer) = fixture.open_tcp(&create_line_service(|el, _, conn, _| {
        el.send(conn, generate_payload(LARGE_PAYLOAD_LEN));
        el.close(conn);
    }));

    fixture.write_all(&peer, b"first\nsecond\n");
    let mut received = Vec::new();
    while received.len() < LARGE_PAYLOAD_LEN {
        fixture.write_all(&mut peer, b"more\n");
        received.extend(fixture.read_up_to(&peer, 256 << 10));
    }
    assert!(
        received == generate_payload(LARGE_PAYLOAD_LEN) && fixture.read_to_end(&peer).is_empty()
    );
    assert!(!fixture.el.send(conn, "late"));

    drop(peer);
    assert_eq!(fixture.wait_for_close_reason(), "SendRefused");
    assert_eq!(fixture.state.event_log, ["first"]);
}

fn reply_can_be_sent_after_peer_half_closes() {
    let mut fixture = Fixture::new();
    let service = create_line_echo_service().on_end(|_, state, _, remainder| {
        state.event_log.push(format!("{} unconsumed", remainder.len()))
    });
    let (conn, peer) = fixture.open_tcp(&service);

    fixture.write_all(&peer, b"abc");
    peer.close_write();
    fixture.run_until(|fixture| !fixture.state.event_log.is_empty());
    fixture.assert_idle();
    assert_eq!(fixture.state.event_log, ["3 unconsumed"]);
    assert!(fixture.el.send(conn, "answer"));

    fixture.el.close(conn);
    assert_eq!(fixture.read_to_end(&peer), b"answer");
    assert_eq!(fixture.wait_for_close_reason(), "Closed");
}

fn input_is_read_after_close_write() {
    let mut fixture = Fixture::new();
    let (conn, peer) = fixture.open_tcp(&create_line_echo_service());
    fixture.el.send(conn, "bye");
    fixture.el.close_write(conn);
    assert_eq!(fixture.read_to_end(&peer), b"bye");
    fixture.assert_idle();

    fixture.write_all(&peer, b"still here\n");
    drop(peer);
    assert_eq!(
        fixture.wait_for_close_reason(),
        "SendRefused",
        "the echo was sent after close_write"
    );
    assert_eq!(fixture.state.event_log, ["still here"]);
}

fn reset_is_reported_in_both_directions() {
    let mut fixture = Fixture::new();
    let (_, peer) = fixture.open_tcp(&create_echo_service());
    peer.reset();
    assert_eq!(fixture.wait_for_close_reason(), "ConnectionReset");

    let (conn, mut peer) = fixture.open_tcp(&create_echo_service());
    fixture.el.send(conn, "dropped");
    fixture.el.close(conn);
    fixture.el.abort(conn);
    fixture.el.abort(conn);
    fixture.el.close(conn);
    assert_eq!(fixture.wait_for_close_reason(), "Aborted");

    peer.set_blocking();
    assert_eq!(peer.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
    fixture.advance_time(100 * SECOND);
    assert!(fixture.state.close_reasons.is_empty());
}

fn close_times_out_if_peer_stalls() {
    let mut fixture = Fixture::new();
    let (conn, peer) = fixture.open_pair(&create_echo_service());
    fixture.el.send(conn, generate_payload(LARGE_PAYLOAD_LEN));
    fixture.el.close(conn);
    for _ in 0..3 {
        fixture.advance_time(29 * SECOND);
        assert_eq!(fixture.read_up_to(&peer, MIB).len(), MIB);
    }
    assert!(fixture.state.close_reasons.is_empty());

    fixture.run_iterations(3);
    fixture.advance_time(30 * SECOND);
    assert_eq!(fixture.wait_for_close_reason(), "CloseTimeout");

    // A peer that receives all output but never closes has lost no data, so the close is clean.
    let (conn, _peer) = fixture.open_pair(&create_echo_service());
    fixture.el.close(conn);
    fixture.advance_time(30 * SECOND);
    assert_eq!(fixture.wait_for_close_reason(), "Closed");
}

fn traffic_restarts_idle_timeout() {
    let mut fixture = Fixture::new();
    let (conn, peer) = fixture.open_pair(&create_line_echo_service().idle_timeout(10 * SECOND));
    fixture.advance_time(9 * SECOND);
    fixture.write_all(&peer, b"half a line");
    fixture.advance_time(9 * SECOND);
    fixture.el.send(conn, "out");
    fixture.advance_time(9 * SECOND);
    assert!(fixture.state.close_reasons.is_empty());

    fixture.advance_time(SECOND);
    assert_eq!(fixture.wait_for_close_reason(), "IdleTimeout");
    assert_eq!(fixture.read_to_end(&peer), b"out");
}

fn shutdown_flushes_and_then_stops() {
    let mut fixture = Fixture::new();
    let address = fixture.listen(&create_echo_service());
    let (conn, peer) = fixture.accept_client(address);

    fixture.el.send(conn, generate_payload(LARGE_PAYLOAD_LEN));
    fixture.el.shutdown(SECOND);
    peer.set_blocking();
    let mut peer = peer.into_socket();
    let reader =
        std::thread::spawn(move || std::io::copy(&mut peer, &mut std::io::sink()).unwrap());
    fixture.el.run(&mut fixture.state).unwrap();
    assert_eq!(reader.join().unwrap(), LARGE_PAYLOAD_LEN as u64);
    assert!(matches!(fixture.state.close_reasons[..], [Reason::Shutdown]));
    fixture.el.listen(address, &create_echo_service()).unwrap();

    // A shutdown without connections completes even though virtual time does not advance.
    fixture.el.shutdown(SECOND);
    fixture.el.run(&mut fixture.state).unwrap();
}

fn requests_can_complete_until_shutdown_deadline() {
    let mut fixture = Fixture::new();
    let service = create_line_service(|el, _, conn, line| {
        el.send(conn, line);
        el.close(conn);
    })
    .on_shutdown(|_, state, _| state.counter += 1);
    let (_, fast_peer) = fixture.open_pair(&service);
    let (_, _stalled_peer) = fixture.open_pair(&service);
    let start = fixture.el.now();

    for grace_seconds in [60, 5, 30] {
        fixture.el.shutdown(grace_seconds * SECOND);
    }
    fixture.assert_echoes(fast_peer);
    assert_eq!(fixture.wait_for_close_reason(), "Closed");

    fixture.el.use_virtual_time(Advance::WhenIdle);
    fixture.el.run(&mut fixture.state).unwrap();
    assert!(matches!(fixture.state.close_reasons[..], [Reason::CloseTimeout]));
    assert_eq!((fixture.state.counter, fixture.el.now() - start), (2, 5 * SECOND));
}

fn reconnect_fails_after_shutdown_deadline() {
    let mut fixture = Fixture::new();
    let upstream = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = upstream.local_addr().unwrap();
    let reconnecting_service = create_echo_service().on_close(move |el, state, _, _| {
        let error = el.connect(address, SECOND, &create_echo_service()).unwrap_err();
        state.event_log.push(error.to_string());
    });
    let _pair = fixture.open_pair(&reconnecting_service);

    fixture.el.shutdown(Duration::ZERO);
    fixture.el.run(&mut fixture.state).unwrap();
    assert!(fixture.state.event_log[0].ends_with("past its deadline"));
    fixture.el.connect(address, SECOND, &create_echo_service()).unwrap();
}

fn blocking_iteration_returns_after_close() {
    let mut fixture = Fixture::new();
    fixture.open_pair(&create_echo_service());
    while fixture.state.close_reasons.is_empty() {
        fixture.el.process_events(&mut fixture.state, Flags::FULL_TURN).unwrap();
    }
    assert_eq!(fixture.wait_for_close_reason(), "PeerClosed");
}

fn dropping_loop_closes_connections_and_frees_their_data() {
    let mut fixture = Fixture::new();
    let (conn, mut peer) = fixture.open_pair(&create_line_echo_service().idle_timeout(SECOND));
    let data = std::rc::Rc::new(());
    let payload = Bytes::from(generate_payload(MIB));

    fixture.el.set_data(conn, data.clone());
    fixture.el.send_shared(conn, &payload);
    assert!(!payload.is_unique());

    drop(fixture.el);
    assert!(payload.is_unique() && std::rc::Rc::strong_count(&data) == 1);
    assert_eq!(peer.read(&mut [0]).unwrap(), 0);
}

fn dropping_loop_resets_only_connections_with_deferred_replies() {
    let mut fixture = Fixture::new();
    let (conn, waiting_peer) =
        fixture.open_connection(ConnectionKind::Accepted, &create_echo_service());
    let (_, idle_peer) = fixture.open_connection(ConnectionKind::Accepted, &create_echo_service());
    let _reply = fixture.el.owe_reply(conn);

    drop(fixture);
    assert_eq!(read_to_end_blocking(&waiting_peer), Err(ErrorKind::ConnectionReset));
    assert_eq!(read_to_end_blocking(&idle_peer), Ok(Vec::new()));
}

fn late_abort_preserves_first_close_reason() {
    let mut fixture = Fixture::new();
    let (conn, _peer) = fixture.open_pair(&create_echo_service().output_limit(3));
    fixture.el.send(conn, "four");
    fixture.el.abort(conn);
    assert_eq!(fixture.wait_for_close_reason(), "OutputLimit(3)");
}

fn abort_in_close_callback_resets_after_idle_timeout() {
    let mut fixture = Fixture::new();
    let service =
        create_echo_service().idle_timeout(SECOND).on_close(|el, _, conn, _| el.abort(conn));
    let (_, peer) = fixture.open_connection(ConnectionKind::Accepted, &service);
    fixture.advance_time(SECOND);
    assert_eq!(read_to_end_blocking(&peer), Err(ErrorKind::ConnectionReset));
}

on_every_backend!(slow_reader_stays_connected_and_stalled_reader_times_out);

fn slow_reader_stays_connected_and_stalled_reader_times_out() {
    // Unless the kernel reports undelivered bytes, only a successful write counts as progress.
    if !REPORTS_UNDELIVERED_BYTES {
        return;
    }
    for (len, should_close) in [(LARGE_PAYLOAD_LEN, true), (LARGE_PAYLOAD_LEN, false), (MIB, true)]
    {
        let mut fixture = Fixture::new();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        socket2::SockRef::from(&listener).set_recv_buffer_size(4096).unwrap();
        let socket = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (mut peer, _) = listener.accept().unwrap();
        let conn =
            fixture.el.adopt(socket, &create_echo_service().idle_timeout(30 * SECOND)).unwrap();
        fixture.el.send(conn, generate_payload(len));
        if should_close {
            fixture.el.close(conn);
        }
        for _ in 0..5 {
            fixture.advance_time(30 * SECOND);
            // Many times the receive buffer, so that the kernel delivers more, but too little to
            // make the socket writable.
            peer.read_exact(&mut [0; 32 << 10]).unwrap();
        }
        assert!(fixture.state.close_reasons.is_empty());
        while fixture.state.close_reasons.is_empty() {
            fixture.advance_time(30 * SECOND);
        }
        let expected_reason = if should_close { "CloseTimeout" } else { "IdleTimeout" };
        assert_eq!(fixture.wait_for_close_reason(), expected_reason);
    }
}

fn input_is_delivered_after_failed_write() {
    let mut fixture = Fixture::new();
    let (socket, mut peer) = UnixStream::pair().unwrap();
    peer.write_all(b"first\nlast\n").unwrap();
    drop(peer);
    let conn = fixture.el.adopt(socket, &create_line_echo_service()).unwrap();

    fixture.el.send(conn, "greeting");
    assert_eq!(fixture.wait_for_close_reason(), "BrokenPipe");
    assert_eq!(fixture.state.event_log, ["first", "last"]);
}
