//! `relay` between two connections. `proxy.rs` tests many relayed pairs with random traffic.

use nix::sys::signal::{SigHandler, Signal, signal};

use crate::support::*;

on_every_network!(
    data_and_eof_are_forwarded_independently_in_each_direction,
    queued_output_and_buffered_input_are_forwarded_first,
    relay_from_data_callback_forwards_unconsumed_input,
    eof_received_before_relay_is_forwarded,
    reset_is_forwarded,
    pair_is_idle_only_when_both_directions_are,
    closing_one_connection_closes_the_other,
    close_sends_eof_to_half_closed_peer,
    relay_with_closed_connection_aborts_the_other,
    no_byte_is_forwarded_before_hook,
    relay_continues_until_shutdown_deadline,
);
on_every_backend!(
    full_receiver_applies_back_pressure_without_data_loss,
    urgent_data_causes_neither_eof_nor_busy_loop,
    closed_receiver_raises_no_sigpipe,
    both_sockets_have_zero_linger_to_reset_on_process_exit,
    second_relay_panics,
    back_pressure_applies_to_both_peers_that_only_write,
    splice_can_evict_connection_read_in_same_iteration,
);
#[cfg(feature = "tls")]
mod with_tls {
    crate::support::on_every_backend!(one_side_can_use_tls);

    fn one_side_can_use_tls() {
        let mut fixture = super::Fixture::new();
        let (conn_a, mut tls_peer) = fixture.open_tls(super::create_non_consuming_service());
        let (conn_b, plain_peer) = fixture.open_pair(&super::create_non_consuming_service());
        assert!(ae_net::Net::relay(&mut fixture.el, conn_a, conn_b));
        fixture.send_plaintext(&mut tls_peer, b"in");
        assert_eq!(fixture.read_up_to(&plain_peer, 2), b"in");
        fixture.write_all(&plain_peer, b"out");
        plain_peer.close_write();
        assert_eq!(fixture.read_to_end(&mut tls_peer), b"out");
    }
}

fn create_non_consuming_service() -> TestService {
    create_service(|_, _, _, _| 0)
}

fn create_relay(service: &TestService) -> (Fixture, [Conn; 2], [Peer; 2]) {
    let mut fixture = Fixture::new();
    let (conn_a, peer_a) = fixture.open_connection(ConnectionKind::Accepted, service);
    let (conn_b, peer_b) = fixture.open_connection(ConnectionKind::Outbound, service);
    assert!(fixture.el.relay(conn_a, conn_b));
    (fixture, [conn_a, conn_b], [peer_a, peer_b])
}

/// Relays 20,000 bytes from `sender` to `receiver`. After such a large read, the next few reads of
/// `conn` are spliced.
fn trigger_splicing(fixture: &mut Fixture, conn: Conn, sender: &Peer, receiver: &Peer) {
    fixture.deliver_to_kernel(conn, sender, &generate_payload(20_000));
    assert!(fixture.read_up_to(receiver, 20_000) == generate_payload(20_000));
}

fn wait_for_sorted_reasons(fixture: &mut Fixture) -> [String; 2] {
    let mut reasons = [fixture.wait_for_close_reason(), fixture.wait_for_close_reason()];
    reasons.sort();
    reasons
}

fn data_and_eof_are_forwarded_independently_in_each_direction() {
    let (mut fixture, _, [peer_a, peer_b]) = create_relay(&create_non_consuming_service());
    fixture.write_all(&peer_a, b"question");
    peer_a.close_write();
    assert_eq!(fixture.read_to_end(&peer_b), b"question");
    fixture.assert_idle();

    fixture.write_all(&peer_b, b"answer");
    peer_b.close_write();
    assert_eq!(fixture.read_to_end(&peer_a), b"answer");
    assert_eq!(wait_for_sorted_reasons(&mut fixture), ["PeerClosed"; 2]);

    let counters = fixture.el.counters();
    assert_eq!((counters.bytes_received, counters.bytes_sent), (14, 14));
}

fn queued_output_and_buffered_input_are_forwarded_first() {
    let mut fixture = Fixture::new();
    let (conn_a, peer_a) = fixture.open_pair(&create_non_consuming_service());
    let (conn_b, peer_b) = fixture.open_pair(&create_non_consuming_service());

    fixture.write_all(&peer_a, b"held ");
    fixture.run_iterations(2);
    fixture.el.pause_reading(conn_a);
    fixture.write_all(&peer_a, b"later");
    fixture.el.send(conn_b, "queued ");
    fixture.el.relay(conn_a, conn_b);
    assert_eq!(fixture.read_up_to(&peer_b, 17), b"queued held later");
}

fn relay_from_data_callback_forwards_unconsumed_input() {
    for (consumed_len, expected) in [(0, &b"one\ntwo\n"[..]), (4, b"two\n")] {
        let mut fixture = Fixture::new();
        let (conn_b, peer_b) = fixture.open_pair(&create_non_consuming_service());
        // A second invocation of this callback would panic, since it would relay twice.
        let service = create_service(
            move |el, _, conn_a, _| if el.relay(conn_a, conn_b) { consumed_len } else { 0 },
        );
        let (_, peer_a) = fixture.open_pair(&service);
        fixture.write_all(&peer_a, b"one\ntwo\n");
        assert_eq!(fixture.read_up_to(&peer_b, expected.len()), expected);
    }
}

fn eof_received_before_relay_is_forwarded() {
    let mut fixture = Fixture::new();
    let (conn_a, peer_a) = fixture
        .open_pair(&create_non_consuming_service().on_end(|_, state, _, _| state.counter += 1));
    let (conn_b, peer_b) = fixture.open_pair(&create_non_consuming_service());

    peer_a.close_write();
    fixture.run_until(|fixture| fixture.state.counter == 1);
    fixture.el.relay(conn_a, conn_b);
    assert_eq!(fixture.read_to_end(&peer_b), b"");

    fixture.write_all(&peer_b, b"after a FIN");
    assert_eq!(fixture.read_up_to(&peer_a, 11), b"after a FIN");
}

fn reset_is_forwarded() {
    let (mut fixture, [conn_a, _], [peer_a, peer_b]) =
        create_relay(&create_non_consuming_service());
    trigger_splicing(&mut fixture, conn_a, &peer_a, &peer_b);
    peer_a.reset();
    assert_eq!(wait_for_sorted_reasons(&mut fixture), ["Aborted", "ConnectionReset"]);
    assert_eq!(read_to_end_blocking(&peer_b), Err(ErrorKind::ConnectionReset));
}

fn pair_is_idle_only_when_both_directions_are() {
    let (mut fixture, [conn_a, _], peers) =
        create_relay(&create_non_consuming_service().idle_timeout(10 * SECOND));
    trigger_splicing(&mut fixture, conn_a, &peers[0], &peers[1]);
    for _ in 0..5 {
        fixture.write_all(&peers[0], b"x");
        assert_eq!(fixture.read_up_to(&peers[1], 1), b"x");
        fixture.advance_time(6 * SECOND);
    }
    assert!(fixture.state.close_reasons.is_empty());

    fixture.el.use_virtual_time(Advance::WhenIdle);
    while fixture.state.close_reasons.len() < 2 {
        fixture.advance_time(SECOND);
    }
    assert!(wait_for_sorted_reasons(&mut fixture).contains(&"IdleTimeout".into()));

    for peer in &peers {
        assert_eq!(read_to_end_blocking(peer), Err(ErrorKind::ConnectionReset));
    }
}

fn closing_one_connection_closes_the_other() {
    let (mut fixture, [conn_a, _], peers) = create_relay(&create_non_consuming_service());
    fixture.el.close(conn_a);
    for peer in peers {
        assert_eq!(fixture.read_to_end(&peer), b"");
        peer.close_write();
    }
    assert_eq!(wait_for_sorted_reasons(&mut fixture), ["Closed"; 2]);
}

fn relay_with_closed_connection_aborts_the_other() {
    let mut fixture = Fixture::new();
    let (conn_a, _ann) = fixture.open_tcp(&create_non_consuming_service());
    let (conn_b, peer_b) = fixture.open_tcp(&create_non_consuming_service());

    fixture.el.abort(conn_a);
    assert_eq!(fixture.wait_for_close_reason(), "Aborted");
    assert!(!fixture.el.relay(conn_a, conn_b));
    assert_eq!(fixture.wait_for_close_reason(), "Aborted");
    assert_eq!(read_to_end_blocking(&peer_b), Err(ErrorKind::ConnectionReset));
}

fn no_byte_is_forwarded_before_hook() {
    let (mut fixture, [conn_a, _], [peer_a, peer_b]) =
        create_relay(&create_non_consuming_service());
    trigger_splicing(&mut fixture, conn_a, &peer_a, &peer_b);
    fixture.el.set_before_sleep(|el, state| {
        let counters = el.counters();
        if counters.bytes_received > counters.bytes_sent {
            state.counter += 1;
        }
    });
    fixture.write_all(&peer_a, &generate_payload(30_000));
    assert!(fixture.read_up_to(&peer_b, 30_000) == generate_payload(30_000));
    assert!(fixture.state.counter > 0, "the hook never ran while bytes_received > bytes_sent");
}

fn relay_continues_until_shutdown_deadline() {
    let (mut fixture, _, [peer_a, peer_b]) = create_relay(&create_non_consuming_service());
    fixture.el.shutdown(10 * SECOND);
    fixture.advance_time(9 * SECOND);
    fixture.write_all(&peer_a, b"x");
    assert_eq!(fixture.read_up_to(&peer_b, 1), b"x");

    fixture.advance_time(2 * SECOND);
    assert_eq!(wait_for_sorted_reasons(&mut fixture), ["CloseTimeout"; 2]);
    assert_eq!(read_to_end_blocking(&peer_b), Err(ErrorKind::ConnectionReset));
}

fn full_receiver_applies_back_pressure_without_data_loss() {
    // Nothing is spliced while there is a hook.
    for has_hook in [false, true] {
        let (mut fixture, [_, conn_b], [mut peer_a, peer_b]) =
            create_relay(&create_non_consuming_service().output_limit(10));
        if has_hook {
            fixture.el.set_before_sleep(|_, _| {});
        }
        let payload = generate_payload(LARGE_PAYLOAD_LEN);
        let mut sent_len = 0;

        for _ in 0..1000 {
            let chunk_end = LARGE_PAYLOAD_LEN.min(sent_len + 50_000);
            sent_len += write_nonblocking(&mut peer_a, &payload[sent_len..chunk_end]);
            fixture.run_iteration();
            assert!(fixture.el.unsent(conn_b) <= 256 << 10);
        }
        assert!(sent_len < LARGE_PAYLOAD_LEN);
        fixture.assert_idle();
        assert!(fixture.read_up_to(&peer_b, sent_len) == payload[..sent_len]);

        let counters = fixture.el.counters();
        assert_eq!(
            (counters.bytes_received, counters.bytes_sent),
            (sent_len as u64, sent_len as u64)
        );
    }
}

fn urgent_data_causes_neither_eof_nor_busy_loop() {
    let (mut fixture, [conn_a, _], [peer_a, peer_b]) =
        create_relay(&create_non_consuming_service());
    trigger_splicing(&mut fixture, conn_a, &peer_a, &peer_b);
    let peer_a = peer_a.into_socket();

    fixture.write_all(&peer_a, &generate_payload(50_000));
    peer_a.send_out_of_band(b"!").unwrap();
    fixture.write_all(&peer_a, b"after");
    assert!(
        fixture.read_up_to(&peer_b, 50_005) == [&generate_payload(50_000)[..], b"after"].concat()
    );
    fixture.assert_idle();
    assert!(has_no_input(&peer_b));
}

fn closed_receiver_raises_no_sigpipe() {
    // SAFETY: `SigDfl` installs no handler, so no code runs in signal context.
    unsafe { signal(Signal::SIGPIPE, SigHandler::SigDfl) }.unwrap();
    let mut fixture = Fixture::new();
    let (conn_a, peer_a) = fixture.open_tcp(&create_non_consuming_service());
    let (conn_b, peer_b) = fixture.open_pair(&create_non_consuming_service());

    fixture.el.relay(conn_a, conn_b);
    trigger_splicing(&mut fixture, conn_a, &peer_a, &peer_b);
    drop(peer_b);
    assert_eq!(fixture.read_to_end(&peer_a), b"");

    fixture.write_all(&peer_a, &generate_payload(30_000));
    assert_eq!(wait_for_sorted_reasons(&mut fixture), ["Aborted", "BrokenPipe"]);
}

fn both_sockets_have_zero_linger_to_reset_on_process_exit() {
    let (mut fixture, conns, _peers) = create_relay(&create_non_consuming_service());
    fixture.run_iteration();
    for conn in conns {
        let linger = SockRef::from(&fixture.el.socket(conn).unwrap()).linger().unwrap();
        assert_eq!(linger, Some(Duration::ZERO));
    }
}

fn second_relay_panics() {
    let (mut fixture, [conn_a, conn_b], _peers) = create_relay(&create_non_consuming_service());
    let relay_again = std::panic::AssertUnwindSafe(|| fixture.el.relay(conn_b, conn_a));
    let payload = std::panic::catch_unwind(relay_again).unwrap_err();
    assert!(payload.downcast_ref::<String>().unwrap().contains("is relayed already"));
}

fn close_sends_eof_to_half_closed_peer() {
    let (mut fixture, [conn_a, _], [peer_a, peer_b]) =
        create_relay(&create_non_consuming_service());
    peer_b.close_write();
    assert_eq!(fixture.read_to_end(&peer_a), b"");
    fixture.el.close(conn_a);
    peer_a.close_write();
    assert_eq!(fixture.read_to_end(&peer_b), b"");
}

fn back_pressure_applies_to_both_peers_that_only_write() {
    let (mut fixture, _, mut peers) = create_relay(&create_non_consuming_service());
    for _ in 0..300 {
        for peer in &mut peers {
            ignore_would_block(peer.write(&[0; 1 << 16])).unwrap();
        }
        fixture.advance_time(10 * MILLISECOND);
    }
    assert!(fixture.el.counters().bytes_received < 8 * MIB as u64, "{:?}", fixture.el.counters());
}

fn splice_can_evict_connection_read_in_same_iteration() {
    let (mut fixture, [conn_a, conn_b], [peer_a, peer_b]) =
        create_relay(&create_non_consuming_service());
    let (evicted_conn, peer) = fixture.open_pair(&create_sink_service());

    trigger_splicing(&mut fixture, conn_a, &peer_a, &peer_b);
    fixture.el.send_shared(evicted_conn, &generate_payload(4 * MIB).into());
    fixture.el.set_memory_budget(4 * MIB + 1000);
    while fixture.state.close_reasons.is_empty() {
        fixture.deliver_to_kernel(evicted_conn, &peer, b"?");
        fixture.deliver_to_kernel(conn_a, &peer_a, &generate_payload(30_000));
        fixture.run_iterations(3);
    }
    assert!(
        fixture.wait_for_close_reason().starts_with("MemoryBudget")
            && fixture.el.socket(conn_b).is_some()
    );
}
