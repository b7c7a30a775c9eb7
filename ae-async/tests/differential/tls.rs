//! The rustls configurations that both runtimes and the peer share.

use std::sync::{Arc, LazyLock};

use rustls::client::Resumption;
use rustls::pki_types::{PrivateKeyDer, ServerName};
use rustls::{ClientConfig, RootCertStore, ServerConfig, SupportedProtocolVersion, version};

const HOST: &str = "127.0.0.1";

#[derive(Clone, Copy, Debug)]
pub(crate) enum TlsVersion {
    V12,
    V13,
}

pub(crate) struct Configs {
    pub(crate) client: Arc<ClientConfig>,
    pub(crate) server: Arc<ServerConfig>,
}

pub(crate) fn get_configs(version: TlsVersion) -> &'static Configs {
    static V12: LazyLock<Configs> = LazyLock::new(|| create_configs(&version::TLS12));
    static V13: LazyLock<Configs> = LazyLock::new(|| create_configs(&version::TLS13));
    match version {
        TlsVersion::V12 => &V12,
        TlsVersion::V13 => &V13,
    }
}

pub(crate) fn get_server_name() -> ServerName<'static> {
    HOST.try_into().unwrap()
}

fn create_configs(version: &'static SupportedProtocolVersion) -> Configs {
    let identity = rcgen::generate_simple_self_signed([HOST.to_owned()]).unwrap();
    let certificate = identity.cert.der().clone();
    let key = PrivateKeyDer::Pkcs8(identity.signing_key.serialize_der().into());
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());

    let mut roots = RootCertStore::empty();
    roots.add(certificate.clone()).unwrap();
    let mut client = ClientConfig::builder_with_provider(Arc::clone(&provider))
        .with_protocol_versions(&[version])
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    // Otherwise a seed's handshake would depend on the seeds before it.
    client.resumption = Resumption::disabled();

    let mut server = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[version])
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![certificate], key)
        .unwrap();
    // A ticket would be unread input that the scenario does not model.
    server.send_tls13_tickets = 0;

    Configs { client: Arc::new(client), server: Arc::new(server) }
}
