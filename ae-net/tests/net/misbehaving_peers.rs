//! With a misbehaving peer, memory stays bounded, the loop stays idle and other clients are served.

use allocation_counter::measure;

use crate::support::*;

on_every_network!(pipelining_client_that_reads_late_receives_all_replies);

on_every_backend!(
    client_that_never_reads_uses_bounded_memory,
    unterminated_line_exceeds_input_limit,
    stalled_subscriber_exceeds_output_limit,
    accepting_resumes_after_fd_exhaustion,
);

fn assert_idle_and_responsive(fixture: &mut Fixture, address: SocketAddr) {
    fixture.assert_idle();
    let (_, unaffected_client) = fixture.accept_client(address);
    fixture.assert_echoes(&unaffected_client);
}

fn client_that_never_reads_uses_bounded_memory() {
    let mut fixture = Fixture::new();
    let address = fixture.listen(&create_echo_service());
    let payload = generate_payload(64 << 10);
    let (conn, mut peer) = fixture.open_pair(&create_echo_service());
    let allocations = measure(|| {
        for _ in 0..1000 {
            ignore_would_block(peer.write(&payload)).unwrap();
            fixture.run_iteration();
        }
    });

    assert!(allocations.bytes_max < 2 * MIB as u64, "{allocations:?}");
    assert!(fixture.el.unsent(conn) > 256 << 10 && fixture.state.close_reasons.is_empty());
    assert_idle_and_responsive(&mut fixture, address);
}

fn pipelining_client_that_reads_late_receives_all_replies() {
    let mut fixture = Fixture::new();
    let reply = generate_payload(MIB);
    let service =
        create_line_service(move |el, _, conn, _| _ = el.send(conn, &reply)).output_limit(2 * MIB);
    let (conn, peer) = fixture.open_pair(&service);

    fixture.write_all(&peer, &b"get\n".repeat(10));
    peer.close_write();
    fixture.assert_idle();
    assert!(fixture.state.event_log.len() <= 2 && fixture.el.unsent(conn) > 0);
    assert!(fixture.read_to_end(&peer) == generate_payload(MIB).repeat(10));
    assert_eq!(fixture.wait_for_close_reason(), "PeerClosed");
}

fn unterminated_line_exceeds_input_limit() {
    let mut fixture = Fixture::new();
    let address = fixture.listen(&create_line_echo_service().input_limit(4 * MIB));
    let payload = vec![b'x'; MIB];
    let (_, mut peer) = fixture.accept_client(address);
    let allocations = measure(|| {
        fixture.run_until(|_| ignore_would_block(peer.write(&payload)).is_err());
        assert_eq!(fixture.wait_for_close_reason(), format!("InputLimit({})", 4 * MIB));
        assert_idle_and_responsive(&mut fixture, address);
    });

    assert!(
        allocations.bytes_max < 13 * MIB as u64 && allocations.bytes_current < 256 << 10,
        "{allocations:?}"
    );
}

fn stalled_subscriber_exceeds_output_limit() {
    let mut fixture = Fixture::new();
    let address = fixture.listen(&create_echo_service().output_limit(MIB));
    let (stalled_conn, _peer) = fixture.accept_client(address);
    let (active_conn, reader) = fixture.accept_client(address);
    let message = generate_payload(20_000);
    let allocations = measure(|| {
        while fixture.el.send(stalled_conn, &message) {
            fixture.el.send(active_conn, &message);
            assert!(fixture.read_up_to(&reader, message.len()) == message);
        }
        assert_eq!(fixture.wait_for_close_reason(), format!("OutputLimit({MIB})"));
        assert_idle_and_responsive(&mut fixture, address);
    });

    assert!(
        allocations.bytes_max < 4 * MIB as u64 && allocations.bytes_current < 256 << 10,
        "{allocations:?}"
    );
    fixture.assert_echoes(&reader);
}

fn accepting_resumes_after_fd_exhaustion() {
    let mut fixture = Fixture::new();
    let address = fixture.listen(&create_echo_service());
    let (first_conn, first_peer) = fixture.accept_client(address);
    let pending_peers: Vec<Peer> = (0..60).map(|_| connect_peer(address)).collect();
    let next_fd = std::os::fd::AsRawFd::as_raw_fd(&*first_peer.try_clone().unwrap());
    let original_limit = set_fd_limit(next_fd as usize + 10);

    fixture.run_until(|fixture| fixture.state.opened_conns.len() > 10);
    fixture.assert_idle();
    let accepted_count = fixture.state.opened_conns.len();
    assert!(accepted_count < 40);
    fixture.assert_echoes(&first_peer);

    // A close frees an fd, so accepting resumes without any advance of virtual time.
    fixture.el.abort(first_conn);
    fixture.run_until(|fixture| fixture.state.opened_conns.len() > accepted_count);

    set_fd_limit(original_limit);
    fixture.advance_time(SECOND);
    fixture.assert_echoes(pending_peers.last().unwrap());
    assert_idle_and_responsive(&mut fixture, address);
}
