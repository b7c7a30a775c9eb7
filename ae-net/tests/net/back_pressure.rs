//! Back-pressure never deadlocks the two endpoints of a connection.

use crate::support::*;

on_every_network!(
    unsolicited_output_applies_no_back_pressure,
    client_that_writes_all_before_reading_is_served,
    read_ahead_stops_at_input_limit,
    outbound_connection_applies_no_back_pressure,
);

on_every_backend!(adopted_endpoints_can_both_send_large_payloads);

fn adopted_endpoints_can_both_send_large_payloads() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let tcp_pair =
        (connect_tcp_stream(listener.local_addr().unwrap()), listener.accept().unwrap().0);
    let unix_pair = UnixStream::pair().unwrap();
    let cases: [([Socket; 2], usize); 2] = [
        ([unix_pair.0.into(), unix_pair.1.into()], 500 << 10),
        ([tcp_pair.0.into(), tcp_pair.1.into()], LARGE_PAYLOAD_LEN),
    ];

    for (endpoints, len) in cases {
        let mut fixture = Fixture::new();
        for endpoint in endpoints {
            let conn = fixture.el.adopt(endpoint, &create_sink_service()).unwrap();
            fixture.el.send(conn, generate_payload(len));
            fixture.el.close_write(conn);
        }
        let reasons = [fixture.wait_for_close_reason(), fixture.wait_for_close_reason()];
        assert_eq!(reasons, ["PeerClosed"; 2]);
        assert_eq!(fixture.state.counter, 2 * len);
    }
}

fn unsolicited_output_applies_no_back_pressure() {
    for kind in ALL_KINDS {
        let mut fixture = Fixture::new();
        let (subscriber, peer) = fixture.open_connection(kind, &create_sink_service());
        let publish_service = create_line_service(move |el, _, _, _| {
            el.send(subscriber, generate_payload(4 * MIB));
        });
        let (_, publisher) = fixture.open_pair(&publish_service);

        fixture.write_all(&publisher, b"publish\n");
        fixture.run_until(|fixture| !fixture.state.event_log.is_empty());
        fixture.run_iterations(3);
        fixture.write_all(&peer, &generate_payload(2 * MIB));
        fixture.run_until(|fixture| fixture.state.counter == 2 * MIB);
        assert!(fixture.el.unsent(subscriber) > MIB);
    }
}

fn client_that_writes_all_before_reading_is_served() {
    let store_service = create_service(|el, _, conn, input| {
        let Some(line) = input.line() else { return 0 };
        let reply = if line == b"get\n" { generate_payload(5 * MIB) } else { b"stored".into() };
        el.send(conn, reply);
        line.len()
    });

    for kind in ALL_KINDS {
        let mut fixture = Fixture::with_real_clock();
        let (_, peer) = fixture.open_connection(kind, &store_service);
        let requests = [&b"get\n"[..], &vec![b'x'; 5 * MIB], b"\n"].concat();
        fixture.write_all(&peer, &requests);
        peer.close_write();
        let expected = [&generate_payload(5 * MIB)[..], b"stored"].concat();
        assert!(fixture.read_to_end(&peer) == expected, "{kind:?}");
        assert_eq!(fixture.wait_for_close_reason(), "PeerClosed");
    }
}

fn read_ahead_stops_at_input_limit() {
    let mut fixture = Fixture::new();
    let payload = generate_payload(LARGE_PAYLOAD_LEN);
    let mut written_len = 0;
    let (conn, mut peer) =
        fixture.open_connection(ConnectionKind::Unix, &create_echo_service().input_limit(4 * MIB));

    for _ in 0..200 {
        written_len += write_nonblocking(&mut peer, &payload[written_len..]);
        fixture.advance_time(60 * MILLISECOND);
    }
    // The excess over the input limit is in the kernel's buffers and the queued replies.
    assert!((4 * MIB..7 * MIB).contains(&written_len), "{written_len}");
    assert!(fixture.el.unsent(conn) < 2 * MIB);
    fixture.assert_idle();
    assert!(fixture.read_up_to(&peer, written_len) == payload[..written_len]);
    fixture.assert_echoes(&peer);
}

fn outbound_connection_applies_no_back_pressure() {
    let mut fixture = Fixture::new();
    let service =
        create_line_service(|el, _, conn, _| _ = el.send(conn, generate_payload(4 * MIB)));
    let (_, peer) = fixture.open_connection(ConnectionKind::Outbound, &service);

    fixture.write_all(&peer, b"one\ntwo\n");
    fixture.run_until(|fixture| !fixture.state.event_log.is_empty());
    fixture.run_iterations(3);
    assert_eq!(fixture.state.event_log, ["one", "two"]);
}
