//! Which input the data callback receives, and when.

use crate::support::*;

on_every_network!(
    messages_are_reassembled_at_any_split,
    input_limit_is_exact,
    pause_reading_retains_buffered_input,
    flooding_connection_gets_one_read_per_iteration,
    eof_within_message_is_reported_as_truncated,
    incomplete_message_is_delivered_once,
);

fn messages_are_reassembled_at_any_split() {
    let mut rng = fastrand::Rng::with_seed(2);
    let messages: Vec<String> = (0..200)
        .map(|index| {
            let padding_len = rng.usize(..200_000) >> rng.u32(..18);
            format!("{index}{}", "x".repeat(padding_len))
        })
        .collect();
    let stream = messages.join("\n") + "\n";
    let mut fixture = Fixture::new();
    let (conn, peer) = fixture.open_pair(&create_line_service(|el, state, conn, _| {
        if state.event_log.len() % 7 == 0 {
            el.pause_reading(conn);
            el.defer(move |el, _| el.resume_reading(conn));
        }
    }));
    let mut unsent = stream.as_bytes();

    while !unsent.is_empty() {
        let len = (rng.usize(..100_000) >> rng.u32(..16)).clamp(1, unsent.len());
        fixture.write_all(&peer, unsent.split_off(..len).unwrap());
        fixture.run_iteration();
    }

    drop(peer);
    assert_eq!(fixture.wait_for_close_reason(), "PeerClosed");
    assert!(fixture.state.event_log == messages && fixture.el.socket(conn).is_none());
}

fn input_limit_is_exact() {
    let mut fixture = Fixture::new();
    let (_, peer) = fixture.open_pair(&create_line_service(|_, _, _, _| {}).input_limit(5));
    fixture.write_all(&peer, b"1\n1234\n12\n12345\n1\n");
    assert_eq!(fixture.wait_for_close_reason(), "InputLimit(5)");
    assert_eq!(fixture.state.event_log, ["1", "1234", "12"]);
}

fn pause_reading_retains_buffered_input() {
    let mut fixture = Fixture::new();
    let (conn, peer) =
        fixture.open_pair(&create_line_service(|el, _, conn, _| el.pause_reading(conn)));

    fixture.write_all(&peer, b"a\nb\nc\n");
    drop(peer);
    for expected in ["a", "b", "c"] {
        fixture.assert_idle();
        assert_eq!(std::mem::take(&mut fixture.state.event_log), [expected]);
        assert!(fixture.state.close_reasons.is_empty());
        fixture.el.resume_reading(conn);
    }
    assert_eq!(fixture.wait_for_close_reason(), "PeerClosed");
}

fn flooding_connection_gets_one_read_per_iteration() {
    let mut fixture = Fixture::new();
    let (_, mut flooding_peer) = fixture.open_tcp(&create_service(|_, state, _, input| {
        state.counter += input.len();
        input.len()
    }));
    let (_, unaffected_client) = fixture.open_pair(&create_line_echo_service());
    let payload = generate_payload(MIB);

    for round in 1..=20 {
        ignore_would_block(flooding_peer.write(&payload)).unwrap();
        fixture.write_all(&unaffected_client, b"ping\n");
        fixture.run_iteration();
        assert_eq!(fixture.state.event_log.len(), round);
        assert!(fixture.state.counter <= round * (64 << 10));
    }
    assert!(fixture.state.counter > 0);
}

fn eof_within_message_is_reported_as_truncated() {
    let mut fixture = Fixture::new();
    let (_, peer) = fixture.open_pair(&create_line_echo_service());
    fixture.write_all(&peer, b"first\nhalf");
    peer.close_write();
    assert_eq!(fixture.read_to_end(&peer), b"first\n");
    assert_eq!(fixture.wait_for_close_reason(), "Truncated(4)");
}

fn incomplete_message_is_delivered_once() {
    let mut fixture = Fixture::new();
    let (_, peer) = fixture.open_pair(&create_service(|_, state, _, _| {
        state.counter += 1;
        0
    }));

    fixture.write_all(&peer, b"?");
    fixture.assert_idle();
    assert_eq!(fixture.state.counter, 1);
}
