//! The limits of reading ahead of the data callback.

use crate::support::*;

on_every_network!(
    read_ahead_stops_before_the_memory_budget_closes_a_connection,
    paused_connection_reads_nothing,
);

/// Longer than a peer must stall before its input is read ahead.
const STALL_DURATION: Duration = Duration::from_millis(60);

struct EchoClient {
    socket: Peer,
    sent_len: usize,
    received: Vec<u8>,
}

impl EchoClient {
    /// Writes as much of the remainder of `payload` as the socket accepts.
    fn write_payload(&mut self, payload: &[u8]) {
        if self.sent_len < payload.len() {
            self.sent_len += write_nonblocking(&self.socket, &payload[self.sent_len..]);
        }
    }
}

fn read_ahead_stops_before_the_memory_budget_closes_a_connection() {
    let mut fixture = Fixture::new();
    fixture.el.set_memory_budget(4 * MIB);
    let service = create_echo_service().pause_above(32 << 10);
    let payload = generate_payload(3 * MIB);
    let mut clients = [(); 4].map(|()| EchoClient {
        socket: fixture.open_connection(ConnectionKind::Unix, &service).1,
        sent_len: 0,
        received: Vec::new(),
    });

    for _ in 0..40 {
        for client in &mut clients {
            client.write_payload(&payload);
        }
        fixture.advance_time(STALL_DURATION);
        assert!(fixture.state.close_reasons.is_empty(), "{:?}", fixture.state.close_reasons);
    }

    fixture.run_until(|fixture| {
        assert!(fixture.state.close_reasons.is_empty(), "{:?}", fixture.state.close_reasons);
        for client in &mut clients {
            client.write_payload(&payload);
            ignore_would_block(client.socket.read_to_end(&mut client.received)).unwrap();
        }
        clients.iter().all(|client| client.received.len() >= payload.len())
    });
    assert!(clients.iter().all(|client| client.received == payload));
}

fn paused_connection_reads_nothing() {
    for kind in ALL_KINDS {
        // Blocked output triggers read-ahead, unless the connection is paused.
        for output_len in [0, 4 * MIB] {
            let mut fixture = Fixture::new();
            let (conn, peer) = fixture.open_connection(kind, &create_sink_service());
            fixture.el.pause_reading(conn);
            fixture.el.send(conn, generate_payload(output_len));
            fixture.deliver_to_kernel(conn, &peer, &generate_payload(10_000));
            for _ in 0..20 {
                fixture.advance_time(STALL_DURATION);
            }
            assert_eq!(
                fixture.el.counters().bytes_received,
                0,
                "{kind:?}, output_len = {output_len}"
            );

            fixture.el.resume_reading(conn);
            fixture.run_until(|fixture| fixture.state.counter == 10_000);
        }
    }
}
