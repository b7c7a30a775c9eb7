//! A TLS connection behaves like a plaintext connection, except for the bytes on the wire.

use ae_net::TlsConfig;

use crate::support::*;
use crate::tls_support::*;

on_every_network!(
    large_payload_is_echoed_intact,
    records_can_arrive_byte_by_byte,
    buffered_plaintext_is_dispatched_without_socket_event,
    last_record_can_arrive_with_close_notify,
    eof_without_close_notify_is_unclean,
    close_and_shutdown_send_close_notify,
    connection_continues_after_key_update,
    stalled_handshake_times_out,
    plaintext_or_eof_during_handshake_is_an_error,
    corrupt_record_closes_after_valid_records_are_delivered,
    limits_count_plaintext,
    closed_peer_causes_no_busy_loop,
    negotiated_parameters_are_exposed,
    certificate_can_be_replaced,
    client_verifies_certificate_against_connect_address,
    client_can_override_server_name,
    shutdown_closes_inbound_handshake_but_not_outbound,
    pending_input_at_handshake_deadline_extends_timeout_once,
    file_waits_for_the_handshake,
);

fn large_payload_is_echoed_intact() {
    let mut fixture = Fixture::new();
    let (_, mut peer) = fixture.open_tls(create_echo_service().pause_above(None));
    fixture.send_plaintext(&mut peer, &generate_payload(2 * MIB));
    assert!(fixture.read_up_to(&mut peer, 2 * MIB) == generate_payload(2 * MIB));
    fixture.assert_idle();
}

fn records_can_arrive_byte_by_byte() {
    let mut fixture = Fixture::new();
    let (_, mut peer) = fixture.open_tls(create_line_echo_service());
    for &byte in b"slow\n" {
        peer.conn.writer().write_all(&[byte]).unwrap();
    }

    for byte in take_records(&mut peer) {
        fixture.write_all(&peer.sock, &[byte]);
        fixture.run_iteration();
    }
    assert_eq!(fixture.read_up_to(peer, 5), b"slow\n");
}

fn buffered_plaintext_is_dispatched_without_socket_event() {
    let mut fixture = Fixture::new();
    let (conn, mut peer) =
        fixture.open_tls(create_line_service(|el, _, conn, _| el.pause_reading(conn)));

    fixture.send_plaintext(&mut peer, b"one\ntwo\n");
    fixture.run_until(|fixture| !fixture.state.event_log.is_empty());
    fixture.assert_idle();
    assert_eq!(fixture.state.event_log, ["one"]);

    fixture.el.resume_reading(conn);
    fixture.run_iterations(2);
    assert_eq!(fixture.state.event_log, ["one", "two"]);
}

fn last_record_can_arrive_with_close_notify() {
    let mut fixture = Fixture::new();
    let (_, mut peer) = fixture.open_tls(create_line_echo_service());
    peer.conn.writer().write_all(b"last\n").unwrap();
    peer.conn.send_close_notify();
    fixture.send_plaintext(&mut peer, b"");
    assert_eq!(fixture.read_to_end(peer), b"last\n");
    assert_eq!(fixture.wait_for_close_reason(), "PeerClosed");
}

fn eof_without_close_notify_is_unclean() {
    let mut fixture = Fixture::new();
    let (_, mut peer) = fixture.open_tls(create_line_service(|_, _, _, _| {}));
    fixture.send_plaintext(&mut peer, b"end\n");
    peer.sock.close_write();
    fixture.run_until(|fixture| !fixture.state.close_reasons.is_empty());
    assert_eq!(fixture.state.event_log, ["end"]);
    assert!(!fixture.state.close_reasons[0].is_clean());
    assert!(
        fixture.state.close_reasons[0].to_string().contains("close_notify"),
        "{}",
        fixture.state.close_reasons[0]
    );
}

/// The peer's read fails if EOF arrives without a `close_notify`.
fn close_and_shutdown_send_close_notify() {
    let close_functions: [fn(&mut Loop, Conn); 3] =
        [|el, conn| el.close(conn), |el, conn| el.close_write(conn), |el, _| el.shutdown(HOUR)];
    for close in close_functions {
        let mut fixture = Fixture::new();
        let (conn, mut peer) = fixture.open_tls(create_echo_service());
        fixture.el.send(conn, generate_payload(MIB));
        close(&mut fixture.el, conn);
        assert!(fixture.read_to_end(&mut peer) == generate_payload(MIB));
        peer.conn.send_close_notify();
        _ = peer.flush();
        drop(peer);
        fixture.run_until(|fixture| !fixture.state.close_reasons.is_empty());
        assert!(fixture.state.close_reasons[0].is_clean(), "{}", fixture.state.close_reasons[0]);
    }
}

fn connection_continues_after_key_update() {
    let mut fixture = Fixture::new();
    let (_, mut peer) = fixture.open_tls(create_echo_service());
    peer.conn.refresh_traffic_keys().unwrap();
    fixture.send_plaintext(&mut peer, b"");
    fixture.assert_idle();
    fixture.assert_echoes(peer);
}

fn stalled_handshake_times_out() {
    let mut fixture = Fixture::new();
    let (_, peer) = fixture
        .create_pair(&create_echo_service().tls(Identity::new("localhost").create_server_config()));

    // Slowly arriving bytes do not extend the handshake timeout.
    for byte in [22, 3, 1] {
        fixture.write_all(&peer, &[byte]);
        fixture.advance_time(3 * SECOND);
    }
    assert!(fixture.state.close_reasons.is_empty());

    fixture.advance_time(2 * SECOND);
    assert_eq!(fixture.state.close_reasons.len(), 1);
    assert_eq!(fixture.wait_for_close_reason(), "HandshakeTimeout");
    assert_eq!(fixture.state.opened_conns, []);
}

fn plaintext_or_eof_during_handshake_is_an_error() {
    let cases: [(&[u8], &str); 2] =
        [(b"GET / HTTP/1.1\r\n\r\n", "InvalidData"), (&[22, 3], "UnexpectedEof")];
    for (input, expected_reason) in cases {
        let mut fixture = Fixture::new();
        let (_, peer) = fixture.create_pair(
            &create_echo_service().tls(Identity::new("localhost").create_server_config()),
        );

        fixture.write_all(&peer, input);
        peer.close_write();
        assert_eq!(fixture.wait_for_close_reason(), expected_reason);
        assert_eq!(fixture.state.opened_conns, []);

        // 21 is the content type of an alert record.
        if expected_reason == "InvalidData" {
            assert_eq!(fixture.read_up_to(&peer, 1), [21]);
        }
    }
}

fn corrupt_record_closes_after_valid_records_are_delivered() {
    let mut fixture = Fixture::new();
    let (_, mut peer) = fixture.open_tls(create_line_service(|_, _, _, _| {}));
    for line in ["good\n", "bad\n"] {
        _ = peer.conn.writer().write(line.as_bytes());
    }

    let mut bytes = take_records(&mut peer);
    *bytes.last_mut().unwrap() ^= 1;
    fixture.write_all(&peer.sock, &bytes);
    assert_eq!(fixture.wait_for_close_reason(), "InvalidData");
    assert_eq!(fixture.state.event_log, ["good"]);
}

fn limits_count_plaintext() {
    let mut fixture = Fixture::new();
    let (conn, mut peer) = fixture.open_tls(create_line_echo_service().input_limit(100));
    let line = [&[b'x'; 99][..], b"\n"].concat();

    for byte in line.chunks(1) {
        fixture.send_plaintext(&mut peer, byte);
    }
    assert_eq!(fixture.read_up_to(&mut peer, 100), line);

    fixture.el.send(conn, "12345");
    assert_eq!(fixture.el.unsent(conn), 5);
    fixture.send_plaintext(&mut peer, &[b'x'; 101]);
    assert_eq!(fixture.wait_for_close_reason(), "InputLimit(100)");
}

fn closed_peer_causes_no_busy_loop() {
    let mut fixture = Fixture::new();
    let (conn, peer) = fixture.open_tls(create_echo_service());
    fixture.el.send(conn, generate_payload(4 * MIB));
    fixture.assert_idle();

    drop(peer);
    fixture.run_until(|fixture| !fixture.state.close_reasons.is_empty());
    assert!(!fixture.state.close_reasons[0].is_clean());
    fixture.assert_idle();
}

fn negotiated_parameters_are_exposed() {
    let mut fixture = Fixture::new();
    let identity = Identity::new("localhost");
    let mut server_config = identity.create_server_config();
    let mut client_config = identity.create_client_config();

    server_config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    client_config.alpn_protocols = vec![b"http/1.1".into()];
    let port = fixture.listen(&create_echo_service().tls(server_config)).port();
    let client_conn = fixture
        .el
        .connect(format!("localhost:{port}"), HOUR, &create_sink_service().tls(client_config))
        .unwrap();
    fixture.el.send(client_conn, "early");
    fixture.run_until(|fixture| fixture.state.counter == 5);
    let server_conn =
        *fixture.state.opened_conns.iter().find(|&&conn| conn != client_conn).unwrap();
    let client = fixture.el.tls(client_conn).unwrap();
    let server = fixture.el.tls(server_conn).unwrap();
    assert_eq!(client.peer_certificates(), std::slice::from_ref(identity.certificate.der()));
    assert_eq!(client.version(), Some(rustls::ProtocolVersion::TLSv1_3));
    assert_eq!(server.alpn_protocol(), Some(&b"http/1.1"[..]));
    assert_eq!(server.server_name(), Some("localhost"));
    assert_eq!(server.peer_certificates(), []);
}

fn certificate_can_be_replaced() {
    let mut fixture = Fixture::new();
    let old_identity = Identity::new("localhost");
    let new_identity = Identity::new("localhost");
    let config = TlsConfig::from(old_identity.create_server_config());
    let service = create_echo_service().tls(config.clone());
    let (_, old_peer) = fixture.complete_handshake(&service, old_identity.create_client_config());

    config.replace(new_identity.create_server_config());
    let (_, new_peer) = fixture.complete_handshake(&service, new_identity.create_client_config());
    fixture.assert_echoes(old_peer);
    fixture.assert_echoes(new_peer);
}

fn client_verifies_certificate_against_connect_address() {
    let cases = [
        (Identity::new("other.test"), "not valid for name"),
        (Identity::with_expiry_year("127.0.0.1", 2000), "expired"),
    ];

    for (identity, expected_message) in cases {
        let mut fixture = Fixture::new();
        let address = fixture.listen(&create_sink_service().tls(identity.create_server_config()));
        let conn = fixture
            .el
            .connect(address, HOUR, &create_echo_service().tls(identity.create_client_config()))
            .unwrap();

        fixture.el.send(conn, "secret");
        fixture.run_until(|fixture| fixture.state.close_reasons.len() == 2);
        let messages: Vec<String> =
            fixture.state.close_reasons.iter().map(ToString::to_string).collect();
        assert!(messages.iter().any(|reason| reason.contains(expected_message)), "{messages:?}");
        assert_eq!((fixture.state.counter, fixture.state.opened_conns.len()), (0, 0));
    }
}

fn client_can_override_server_name() {
    let mut fixture = Fixture::new();
    let identity = Identity::new("other.test");
    let address = fixture.listen(&create_sink_service().tls(identity.create_server_config()));
    let config = TlsConfig::from(identity.create_client_config())
        .with_server_name("other.test".try_into().unwrap());

    fixture.el.connect(address, HOUR, &create_echo_service().tls(config)).unwrap();
    fixture.run_until(|fixture| {
        fixture.state.opened_conns.len() + fixture.state.close_reasons.len() == 2
    });
    assert_eq!(fixture.state.opened_conns.len(), 2);
}

fn shutdown_closes_inbound_handshake_but_not_outbound() {
    let mut fixture = Fixture::new();
    let identity = Identity::new("localhost");
    let (_, _client) =
        fixture.create_pair(&create_echo_service().tls(identity.create_server_config()));

    fixture.el.shutdown(HOUR);
    fixture.run_iterations(3);
    assert!(
        matches!(fixture.state.close_reasons[..], [Reason::Shutdown]),
        "{:?}",
        fixture.state.close_reasons
    );

    let mut fixture = Fixture::new();
    let address = fixture.listen(&create_sink_service());
    let client_service = create_echo_service().tls(identity.create_client_config());
    let conn = fixture.el.connect(address, HOUR, &client_service).unwrap();
    fixture.run_until(|fixture| fixture.state.counter > 0);
    fixture.el.pause_reading(fixture.state.opened_conns[0]);
    fixture.el.shutdown(HOUR);
    fixture.run_iteration();
    assert!(fixture.el.send(conn, "still queued"));
}

fn pending_input_at_handshake_deadline_extends_timeout_once() {
    let mut fixture = Fixture::new();
    let (_, peer) = fixture
        .create_pair(&create_echo_service().tls(Identity::new("localhost").create_server_config()));

    fixture.write_all(&peer, &[22, 3, 1, 1, 0]);
    fixture.run_iterations(2);
    // A byte arrives after each poll and read, so input is pending when the timer fires.
    let peer = std::rc::Rc::new(peer);
    let hook_peer = peer.clone();
    fixture.el.set_after_sleep(move |el, _| {
        let peer = hook_peer.clone();
        el.defer_to(ae_core::Stage::AfterEvents, move |_, _| _ = (&*peer).write(&[1]));
    });
    fixture.el.advance_time(11 * SECOND);
    fixture.run_iteration();
    fixture.el.clear_after_sleep();
    fixture.advance_time(9 * SECOND);
    assert!(fixture.state.close_reasons.is_empty());

    fixture.advance_time(2 * SECOND);
    assert_eq!(fixture.wait_for_close_reason(), "HandshakeTimeout");
}

fn file_waits_for_the_handshake() {
    let mut fixture = Fixture::new();
    let identity = Identity::new("127.0.0.1");
    let address = fixture.listen(&create_sink_service().tls(identity.create_server_config()));
    let conn = fixture
        .el
        .connect(address, HOUR, &create_echo_service().tls(identity.create_client_config()))
        .unwrap();

    fixture.el.send_file(conn, crate::send_file::create_temp_file(&generate_payload(200_000)), ..);
    fixture.run_until(|fixture| fixture.state.counter == 200_000);
    assert!(fixture.state.close_reasons.is_empty());
}
