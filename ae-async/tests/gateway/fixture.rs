//! The simulated hosts of the gateway and its upstream, with the gateway's configuration and log.

use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;
use std::{fs, io};

use ae_net::Net;
use ae_sim::{Host, Sim};
use rustls::{ClientConfig, RootCertStore};

use crate::example::proxy::ConnectionPool;
use crate::example::server::create_service;
use crate::example::state::Gateway;
use crate::upstream::{UpstreamLog, start_upstream};

pub(crate) const SECOND: Duration = Duration::from_secs(1);
pub(crate) const MAX_CONNECTIONS: usize = 4;
const SEED_COUNT: u64 = 4;

pub(crate) struct Identity {
    certificate_pem: String,
    key_pem: String,
    /// Trusts only this identity's certificate.
    pub(crate) client_config: Arc<ClientConfig>,
}

pub(crate) static IDENTITIES: LazyLock<[Identity; 2]> =
    LazyLock::new(|| [generate_identity(), generate_identity()]);

fn generate_identity() -> Identity {
    let rcgen::CertifiedKey { cert, signing_key } =
        rcgen::generate_simple_self_signed(["gateway".into()]).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(cert.der().clone()).unwrap();

    let provider = rustls::crypto::aws_lc_rs::default_provider();
    let mut client_config = ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    client_config.resumption = rustls::client::Resumption::disabled();

    Identity {
        certificate_pem: cert.pem(),
        key_pem: signing_key.serialize_pem(),
        client_config: client_config.into(),
    }
}

pub(crate) fn parse_content_length(head: &str) -> Option<usize> {
    head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok())
}

pub(crate) struct Fixture {
    pub(crate) directory: tempfile::TempDir,
    log: Arc<Mutex<Vec<String>>>,
    pub(crate) gateway: Host<ConnectionPool>,
    pub(crate) upstream: Host<UpstreamLog>,
}

impl Fixture {
    pub(crate) fn new(sim: &mut Sim) -> Self {
        let directory = tempfile::tempdir().unwrap();
        fs::create_dir(directory.path().join("public")).unwrap();
        write_config(directory.path(), 0, 0, "app:80");
        let config_path = directory.path().join("conf").display().to_string();

        let log = Arc::new(Mutex::new(Vec::new()));
        let shared_log = Arc::clone(&log);
        let gateway = sim.host("gateway", move |el| {
            let log = Arc::clone(&shared_log);
            let logger = Arc::new(move |line| log.lock().unwrap().push(line));
            let gateway = Gateway::load(&config_path, logger).map_err(io::Error::other)?;
            gateway.watch_signals(el).map_err(io::Error::other)?;
            el.listen(":443", &create_service(gateway).max_connections(MAX_CONNECTIONS))?;
            Ok(ConnectionPool::default())
        });
        let upstream = sim.host("app", start_upstream);
        Self { directory, log, gateway, upstream }
    }

    pub(crate) fn write_public_file(&self, name: &str, bytes: &[u8]) -> PathBuf {
        let path = self.directory.path().join("public").join(name);
        fs::write(&path, bytes).unwrap();
        path
    }

    /// Runs the simulation for a second, and takes the log's lines, without their client addresses.
    pub(crate) fn take_log(&self, sim: &mut Sim) -> Vec<String> {
        sim.run_for(SECOND);
        let peer_prefix = format!("{}:", sim.address("test"));
        let strip_peer = |line: String| match line.strip_prefix(&peer_prefix) {
            Some(remainder) => remainder.split_once(' ').unwrap().1.into(),
            None => line,
        };
        self.log.lock().unwrap().drain(..).map(strip_peer).collect()
    }

    /// Asserts that the log has exactly one line, which starts with `prefix` and reports a truncated response.
    #[track_caller]
    pub(crate) fn assert_truncation_is_logged(&self, sim: &mut Sim, prefix: &str) {
        let log = self.take_log(sim);
        let is_expected = |line: &str| line.starts_with(prefix) && line.ends_with(" truncated");
        assert!(matches!(&log[..], [line] if is_expected(line)), "{log:?}");
    }
}

/// `certificate_index` and `key_index` select from `IDENTITIES`.
pub(crate) fn write_config(
    directory: &Path,
    certificate_index: usize,
    key_index: usize,
    upstream: &str,
) {
    fs::write(directory.join("cert"), &IDENTITIES[certificate_index].certificate_pem).unwrap();
    fs::write(directory.join("key"), &IDENTITIES[key_index].key_pem).unwrap();

    let root = directory.display();
    let text =
        format!("tls {root}/cert {root}/key\n\nproxy /api/ {upstream}\nfiles / {root}/public\n");
    fs::write(directory.join("conf"), text).unwrap();
}

/// Runs `test` with a new fixture for each seed.
pub(crate) fn check_seeds(test: impl Fn(&mut Sim, &Fixture)) {
    ae_sim::check(SEED_COUNT, |sim| {
        let fixture = Fixture::new(sim);
        test(sim, &fixture);
    });
}
