//! The memory budget, which limits the total buffered data of a loop's connections.

use crate::support::*;

on_every_network!(
    budget_counts_only_buffered_data,
    shared_payload_is_charged_once,
    budget_is_exact,
);

on_every_backend!(
    exceeding_budget_evicts_connection_with_largest_input,
    exceeding_budget_evicts_connection_with_largest_output,
);

const BUDGET: usize = 16 * MIB;

/// Uses `fill_buffer` to buffer 3 MiB on one connection, and then 256 KiB on each further
/// connection until `BUDGET` is exceeded.
fn assert_largest_is_evicted(fill_buffer: impl Fn(&mut Fixture, Conn, &Peer, usize)) {
    let mut fixture = Fixture::new();
    fixture.el.set_memory_budget(BUDGET);
    let (_, unaffected_client) = fixture.open_pair(&create_line_echo_service());
    let mut connections = Vec::new();

    while fixture.state.close_reasons.is_empty() {
        assert!(connections.len() < 70, "none of 70 connections was evicted");
        let (conn, peer) = fixture.open_pair(&create_line_echo_service());
        SockRef::from(&fixture.el.socket(conn).unwrap()).set_send_buffer_size(4096).unwrap();
        let len = if connections.is_empty() { 3 * MIB } else { MIB / 4 };
        fill_buffer(&mut fixture, conn, &peer, len);
        connections.push((conn, peer));
        fixture.run_iterations(10);
    }
    assert!(
        matches!(fixture.state.close_reasons[..], [Reason::MemoryBudget(BUDGET)]),
        "{:?}",
        fixture.state.close_reasons
    );
    assert!(connections.len() > 1 && fixture.el.socket(connections[0].0).is_none());
    fixture.assert_echoes(&unaffected_client);
}

fn exceeding_budget_evicts_connection_with_largest_input() {
    assert_largest_is_evicted(|fixture, _, peer, len| fixture.write_all(peer, &vec![b'x'; len]));
}

fn exceeding_budget_evicts_connection_with_largest_output() {
    assert_largest_is_evicted(|fixture, conn, _, len| {
        assert!(fixture.el.send(conn, generate_payload(len)))
    });
    assert_largest_is_evicted(|fixture, conn, _, len| {
        assert!(fixture.el.send_shared(conn, &generate_payload(len).into()));
    });
}

fn budget_counts_only_buffered_data() {
    let mut fixture = Fixture::new();
    let line = [&vec![b'x'; MIB][..], b"\n"].concat();
    fixture.el.set_memory_budget(BUDGET);
    let (_, long_lived_peer) = fixture.open_pair(&create_line_echo_service());

    for _ in 0..20 {
        fixture.write_all(&long_lived_peer, &line);
        assert!(fixture.read_up_to(&long_lived_peer, line.len()) == line);
        let (short_lived_conn, peer) = fixture.open_pair(&create_line_echo_service());
        fixture.write_all(&peer, &line[..MIB]);
        fixture.el.send(short_lived_conn, &line);
        fixture.el.send_shared(short_lived_conn, &line.clone().into());
        fixture.run_iterations(3);
        fixture.el.abort(short_lived_conn);
        assert_eq!(fixture.wait_for_close_reason(), "Aborted");
    }
}

fn shared_payload_is_charged_once() {
    let mut fixture = Fixture::new();
    let payload = Bytes::from(generate_payload(3 * MIB));
    fixture.el.set_memory_budget(BUDGET);
    let subscribers = [(); 20].map(|()| fixture.open_pair(&create_echo_service()));

    for (conn, _) in &subscribers {
        assert!(fixture.el.send_shared(*conn, &payload));
    }
    fixture.assert_idle();
    assert!(fixture.state.close_reasons.is_empty(), "{:?}", fixture.state.close_reasons);

    for (_, peer) in &subscribers {
        assert!(fixture.read_up_to(peer, 3 * MIB) == payload);
    }
}

fn budget_is_exact() {
    let mut fixture = Fixture::new();
    fixture.el.set_memory_budget(MIB);
    let (conn, _peer) = fixture.open_pair(&create_echo_service());
    assert!(fixture.el.send(conn, generate_payload(MIB - 1000)));
    fixture.el.send_shared(conn, &generate_payload(2000).into());
    assert_eq!(fixture.wait_for_close_reason(), format!("MemoryBudget({MIB})"));
}
