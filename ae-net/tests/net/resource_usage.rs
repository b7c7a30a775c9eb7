//! Exact counts of allocations, heap usage and backend calls.

use allocation_counter::measure;

use crate::support::*;

on_every_backend!(
    steady_traffic_allocates_nothing_and_changes_no_interest,
    shared_payload_is_not_copied,
    large_message_in_chunks_has_linear_cost,
    idle_connection_holds_no_buffer,
);

fn steady_traffic_allocates_nothing_and_changes_no_interest() {
    let mut fixture = Fixture::new();
    let peers = [(); 20].map(|()| fixture.open_pair(&create_echo_service().idle_timeout(SECOND)).1);
    let mut run_rounds = |round_count: usize| {
        for _ in 0..round_count {
            for len in [64, 4096] {
                for mut peer in &peers {
                    peer.write_all(&[1; 4096][..len]).unwrap();
                }
                fixture.run_iterations(2);
                for mut peer in &peers {
                    peer.read_exact(&mut [0; 4096][..len]).unwrap();
                }
            }
        }
    };

    run_rounds(3);
    take_call_counts();

    let allocations = measure(|| run_rounds(50));
    let call_counts = take_call_counts();
    assert_eq!((call_counts.adds, call_counts.deletes, call_counts.polls), (0, 0, 200));

    // The kernel models themselves allocate.
    if !ae_testkit::get_backend_name().contains("model") {
        assert_eq!(allocations.count_total, 0);
    }
}

fn shared_payload_is_not_copied() {
    let mut fixture = Fixture::new();
    let subscribers = [(); 10].map(|()| fixture.open_pair(&create_echo_service()));
    let payload = Bytes::from(generate_payload(MIB));
    let allocations = measure(|| {
        for (conn, _) in &subscribers {
            assert!(fixture.el.send_shared(*conn, &payload));
        }
        fixture.run_iterations(2);
    });

    assert!(allocations.bytes_total < 64 << 10, "{allocations:?}");
    for (_, peer) in &subscribers {
        assert!(fixture.read_up_to(peer, MIB) == payload);
    }
    assert!(payload.is_unique());
}

fn large_message_in_chunks_has_linear_cost() {
    let mut fixture = Fixture::new();
    let (_, peer) = fixture.open_pair(&create_service(|_, state, _, input| {
        assert_eq!(input.seen(), state.counter);
        state.counter = input.len();
        input.line().map_or(0, <[u8]>::len)
    }));
    let allocations = measure(|| {
        for _ in 0..1024 {
            fixture.write_all(&peer, &[b'x'; 4096]);
            fixture.run_iteration();
        }
    });

    assert_eq!(fixture.state.counter, 4 * MIB);
    assert!(allocations.bytes_total < 24 * MIB as u64, "{allocations:?}");
}

fn idle_connection_holds_no_buffer() {
    const CONNECTION_COUNT: usize = 200;
    let mut fixture = Fixture::new();
    let service = create_echo_service().on_open(|_, _, _| {});
    let (conns, peers): (Vec<_>, Vec<_>) =
        (0..=CONNECTION_COUNT).map(|_| fixture.open_pair(&service)).unzip();

    fixture.assert_echoes(&peers[0]);
    // The tables have reached their final size, so the measurement counts only the connections.
    for &conn in &conns[1..] {
        fixture.el.abort(conn);
    }

    drop(peers);
    fixture.assert_idle();
    let mut peers = Vec::with_capacity(CONNECTION_COUNT);
    let allocations = measure(|| {
        peers.extend((0..CONNECTION_COUNT).map(|_| fixture.open_pair(&service).1));
        for len in [10, 3000] {
            for mut peer in &peers {
                peer.write_all(&generate_payload(len)).unwrap();
            }
            for peer in &peers {
                assert!(fixture.read_up_to(peer, len) == generate_payload(len));
            }
        }
        fixture.assert_idle();
    });
    assert!(allocations.bytes_current <= 256 * CONNECTION_COUNT as i64, "{allocations:?}");
}
