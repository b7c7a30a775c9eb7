//! TLS 1.3 early data is rejected, so that the client sends it again after the handshake.

use std::sync::Arc;

use rustls::{HandshakeKind, ServerConnection, StreamOwned};

use crate::support::*;
use crate::tls_support::{ClientConfig, Identity, ServerConfig, create_client_session};

on_every_network!(early_data_is_rejected_and_sent_again);

/// Runs a handshake with rustls alone, which leaves a ticket that allows early data in the session
/// stores of both configs. ae-net itself need not issue such a ticket.
fn store_session_ticket(client_config: &ClientConfig, server_config: &ServerConfig) {
    let mut client = create_client_session(client_config.clone());
    let mut server = ServerConnection::new(Arc::new(server_config.clone())).unwrap();
    while client.wants_write() {
        let mut records = Vec::new();
        client.write_tls(&mut records).unwrap();
        let mut unread = &records[..];
        while !unread.is_empty() {
            server.read_tls(&mut unread).unwrap();
            server.process_new_packets().unwrap();
        }

        let mut records = Vec::new();
        while server.wants_write() {
            server.write_tls(&mut records).unwrap();
        }
        let mut unread = &records[..];
        while !unread.is_empty() {
            client.read_tls(&mut unread).unwrap();
            client.process_new_packets().unwrap();
        }
    }
}

fn early_data_is_rejected_and_sent_again() {
    let identity = Identity::new("localhost");
    let mut server_config = identity.create_server_config();
    server_config.max_early_data_size = 1024;
    let mut client_config = identity.create_client_config();

    client_config.enable_early_data = true;
    store_session_ticket(&client_config, &server_config);

    let mut fixture = Fixture::new();
    let (_, socket) = fixture.create_pair(&create_line_echo_service().tls(server_config));
    let mut peer = StreamOwned::new(create_client_session(client_config), socket);
    let mut early_data = peer.conn.early_data().expect("the session ticket allows early data");
    early_data.write_all(b"request\n").unwrap();
    fixture.run_until(|fixture| {
        ignore_would_block(peer.conn.complete_io(&mut peer.sock)).unwrap();
        !peer.conn.is_handshaking() && !fixture.state.opened_conns.is_empty()
    });
    assert_eq!(peer.conn.handshake_kind(), Some(HandshakeKind::Resumed));
    assert!(!peer.conn.is_early_data_accepted(), "the server accepted the early data");

    fixture.send_plaintext(&mut peer, b"request\n");
    assert_eq!(fixture.read_up_to(&mut peer, 8), b"request\n");
    assert_eq!(fixture.state.event_log, ["request"]);
}
