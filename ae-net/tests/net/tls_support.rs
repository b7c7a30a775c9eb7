//! Generated certificates, and a non-blocking TLS peer that a test drives explicitly.

use std::sync::Arc;

use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::PrivateKeyDer;
pub(crate) use rustls::{ClientConfig, ClientConnection, ServerConfig};
use rustls::{RootCertStore, StreamOwned};

use crate::support::*;

pub(crate) type TlsPeer = StreamOwned<ClientConnection, Peer>;

/// A self-signed certificate and its private key.
pub(crate) struct Identity {
    pub(crate) certificate: rcgen::Certificate,
    pub(crate) key: rcgen::KeyPair,
}

impl Identity {
    pub(crate) fn new(name: &str) -> Self {
        Self::with_expiry_year(name, 4000)
    }

    pub(crate) fn with_expiry_year(name: &str, year: i32) -> Self {
        let mut params = rcgen::CertificateParams::new([name.to_owned()]).unwrap();
        params.not_after = rcgen::date_time_ymd(year, 1, 1);
        let key = rcgen::KeyPair::generate().unwrap();
        Self { certificate: params.self_signed(&key).unwrap(), key }
    }

    pub(crate) fn create_server_config(&self) -> ServerConfig {
        let key = PrivateKeyDer::Pkcs8(self.key.serialize_der().into());
        ServerConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![self.certificate.der().clone()], key)
            .unwrap()
    }

    /// Returns a client config that trusts only this certificate.
    pub(crate) fn create_client_config(&self) -> ClientConfig {
        let mut roots = RootCertStore::empty();
        roots.add(self.certificate.der().clone()).unwrap();
        ClientConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth()
    }
}

pub(crate) fn create_client_session(config: ClientConfig) -> ClientConnection {
    let mut session =
        ClientConnection::new(Arc::new(config), "localhost".try_into().unwrap()).unwrap();
    session.set_buffer_limit(None);
    session
}

/// Removes and returns the TLS records that `peer` has queued for sending.
pub(crate) fn take_records(peer: &mut TlsPeer) -> Vec<u8> {
    let mut records = Vec::new();
    while peer.conn.wants_write() {
        peer.conn.write_tls(&mut records).unwrap();
    }
    records
}

impl Fixture {
    pub(crate) fn complete_handshake(
        &mut self,
        service: &TestService,
        config: ClientConfig,
    ) -> (Conn, TlsPeer) {
        let conn_index = self.state.opened_conns.len();
        let (_, socket) = self.create_pair(service);
        let mut peer = StreamOwned::new(create_client_session(config), socket);
        self.run_until(|fixture| {
            ignore_would_block(peer.conn.complete_io(&mut peer.sock)).unwrap();
            !peer.conn.is_handshaking() && fixture.state.opened_conns.len() > conn_index
        });
        (self.state.opened_conns[conn_index], peer)
    }

    /// Opens a TLS connection for `service`, and completes its handshake.
    pub(crate) fn open_tls(&mut self, service: TestService) -> (Conn, TlsPeer) {
        let identity = Identity::new("localhost");
        self.complete_handshake(
            &service.tls(identity.create_server_config()),
            identity.create_client_config(),
        )
    }

    pub(crate) fn send_plaintext(&mut self, peer: &mut TlsPeer, plaintext: &[u8]) {
        peer.conn.writer().write_all(plaintext).unwrap();
        let records = take_records(peer);
        self.write_all(&peer.sock, &records);
    }
}
