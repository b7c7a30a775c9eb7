//! TLS repeats, because its entropy follows the seed.

use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::PrivateKeyDer;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use crate::support::*;

/// The certificate is new each time. Its length varies with its ECDSA signature, as that of a handshake does.
fn create_configs() -> (ServerConfig, ClientConfig) {
    let rcgen::CertifiedKey { cert, signing_key } =
        rcgen::generate_simple_self_signed(["server".into()]).unwrap();
    let key = PrivateKeyDer::Pkcs8(signing_key.serialize_der().into());
    let server_config = ServerConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![cert.der().clone()], key)
        .unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(cert.der().clone()).unwrap();
    let client_config = ClientConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    (server_config, client_config)
}

/// Port 8 of the server is a TCP relay to its TLS port. The second connection resumes the first one's session.
fn echo_over_tls_through_relay(sim: &mut Sim) {
    let (server_config, client_config) = create_configs();
    let server = add_server(sim, create_echo_service().tls(server_config));
    sim.with(server, |el, _| {
        let relay = Service::new(|_, _, _, _| 0).on_open(|el, _, conn| {
            let upstream = el.connect("127.0.0.1:7", HOUR, &Service::new(|_, _, _, _| 0)).unwrap();
            assert!(el.relay(conn, upstream));
        });
        el.listen(":8", &relay).unwrap();
    });
    // Without hooks, TLS repeats only if each connection begins with a whole ClientHello.
    let address = if cfg!(has_hooks) { "server:8" } else { "server:7" };
    let client = add_idle_host(sim, "client");
    let service = create_sink_service().tls(client_config);
    for len in [10, 300_000] {
        sim.with(client, |el, log| {
            let conn = el.connect(address, HOUR, &service).unwrap();
            log.reads.clear();
            el.send(conn, generate_payload(len));
            el.close_write(conn);
        });
        assert_eq!(wait_for_close(sim, client).0, "PeerClosed");
        assert!(get_received(sim, client) == generate_payload(len));
    }
}

#[test]
fn tls_repeats_through_a_relay() {
    let seed_count = if std::env::var_os("AE_TEST_FULL_SIZE").is_some() { 5000 } else { 20 };
    let [first_runs, second_runs] = [(); 2].map(|()| {
        let mut fingerprints = Vec::new();
        check(seed_count, |sim| {
            echo_over_tls_through_relay(sim);
            fingerprints.push(sim.fingerprint());
        });
        fingerprints
    });
    assert_eq!(first_runs, second_runs);
}

#[test]
#[ignore = "run by tls_replays_in_a_fresh_process"]
fn tls_scenario() {
    check(1, echo_over_tls_through_relay);
}

#[test]
fn tls_replays_in_a_fresh_process() {
    let mut fingerprint = 0;
    check(4, |sim| {
        echo_over_tls_through_relay(sim);
        fingerprint = sim.fingerprint();
    });
    let (has_passed, output) = run_ignored_test("tls::tls_scenario", &[("AE_SEED", "3")]);
    assert!(has_passed, "{output}");
    assert_eq!(get_word_after(&output, "has the fingerprint "), format!("{fingerprint:016x}"));
}
