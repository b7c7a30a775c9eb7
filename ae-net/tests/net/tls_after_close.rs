//! TLS input that arrives after the loop has sent `close_notify`.

use std::sync::Arc;

use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::PrivateKeyDer;
use rustls::version::{TLS12, TLS13};
use rustls::{Connection, RootCertStore, ServerConnection, SupportedProtocolVersion};

use crate::support::*;
use crate::tls_support::{ClientConfig, Identity, ServerConfig, create_client_session};

on_every_backend!(
    invalid_input_after_close_is_an_error,
    invalid_input_after_close_write_is_an_error,
    valid_input_after_close_write_is_delivered,
);

/// Bytes that are not a record, and an application data record that fails authentication.
const INVALID_INPUTS: [&[u8]; 2] =
    [b"this is not a TLS record\n", b"\x17\x03\x03\x00\x200123456789abcdef0123456789abcdef"];

#[derive(Clone, Copy, Debug)]
enum Role {
    Client,
    Server,
}

/// The loop's role, and the only version that the peer supports.
type Case = (Role, &'static SupportedProtocolVersion);

static CASES: [Case; 4] = [
    (Role::Server, &TLS13),
    (Role::Server, &TLS12),
    (Role::Client, &TLS13),
    (Role::Client, &TLS12),
];

struct TlsEndpoint {
    session: Connection,
    socket: Peer,
}

fn connect_to_peer(
    fixture: &mut Fixture,
    version: &'static SupportedProtocolVersion,
) -> TlsEndpoint {
    let identity = Identity::new("127.0.0.1");
    let key = PrivateKeyDer::Pkcs8(identity.key.serialize_der().into());
    let config = ServerConfig::builder_with_provider(default_provider().into())
        .with_protocol_versions(&[version])
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![identity.certificate.der().clone()], key)
        .unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let service = create_line_echo_service().tls(identity.create_client_config());
    fixture.el.connect(listener.local_addr().unwrap(), HOUR, &service).unwrap();
    fixture.run_iteration();
    TlsEndpoint {
        session: ServerConnection::new(Arc::new(config)).unwrap().into(),
        socket: Peer::from_socket(listener.accept().unwrap().0),
    }
}

fn accept_peer(fixture: &mut Fixture, version: &'static SupportedProtocolVersion) -> TlsEndpoint {
    let identity = Identity::new("localhost");
    let mut roots = RootCertStore::empty();
    roots.add(identity.certificate.der().clone()).unwrap();
    let config = ClientConfig::builder_with_provider(default_provider().into())
        .with_protocol_versions(&[version])
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    let address = fixture.listen(&create_line_echo_service().tls(identity.create_server_config()));
    TlsEndpoint { session: create_client_session(config).into(), socket: connect_peer(address) }
}

/// Completes a handshake, calls `close`, and returns once the peer has received `close_notify`.
fn open_and_close(
    fixture: &mut Fixture,
    (role, version): Case,
    close: fn(&mut Loop, Conn),
) -> TlsEndpoint {
    let mut peer = match role {
        Role::Client => connect_to_peer(fixture, version),
        Role::Server => accept_peer(fixture, version),
    };
    fixture.run_until(|fixture| {
        ignore_would_block(peer.session.complete_io(&mut peer.socket)).unwrap();
        !peer.session.is_handshaking() && !fixture.state.opened_conns.is_empty()
    });
    close(&mut fixture.el, fixture.state.opened_conns[0]);
    fixture.run_until(|_| {
        ignore_would_block(peer.session.read_tls(&mut peer.socket)).unwrap();
        peer.session.process_new_packets().unwrap().peer_has_closed()
    });
    peer
}

fn assert_invalid_input_is_an_error(close: fn(&mut Loop, Conn)) {
    for case in CASES {
        for input in INVALID_INPUTS {
            let mut fixture = Fixture::new();
            let peer = open_and_close(&mut fixture, case, close);
            fixture.write_all(&peer.socket, input);
            // Without the FIN, a connection that ignores the input would never close.
            _ = peer.socket.shutdown(Shutdown::Write);
            assert_eq!(
                fixture.wait_for_close_reason(),
                "InvalidData",
                "{case:?}, {}",
                input.escape_ascii()
            );

            let (_, unaffected_client) = fixture.open_pair(&create_echo_service());
            fixture.assert_echoes(&unaffected_client);
        }
    }
}

fn invalid_input_after_close_is_an_error() {
    assert_invalid_input_is_an_error(Loop::close);
}

fn invalid_input_after_close_write_is_an_error() {
    assert_invalid_input_is_an_error(Loop::close_write);
}

fn valid_input_after_close_write_is_delivered() {
    for case in CASES {
        let mut fixture = Fixture::new();
        let mut peer = open_and_close(&mut fixture, case, Loop::close_write);
        peer.session.writer().write_all(b"first\nsecond\n").unwrap();
        peer.session.send_close_notify();
        while peer.session.wants_write() {
            peer.session.write_tls(&mut peer.socket).unwrap();
        }
        peer.socket.close_write();
        fixture.run_until(|fixture| !fixture.state.close_reasons.is_empty());
        assert_eq!(fixture.state.event_log, ["first", "second"], "{case:?}");
    }
}
