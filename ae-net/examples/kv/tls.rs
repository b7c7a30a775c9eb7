//! Loads a TLS configuration from two PEM files.

use std::io;

use ae_net::rustls::ServerConfig;
use ae_net::rustls::crypto::aws_lc_rs::default_provider;
use ae_net::rustls::pki_types::pem::PemObject;
use ae_net::rustls::pki_types::{CertificateDer, PrivateKeyDer};

pub(crate) fn load_server_config(chain_path: &str, key_path: &str) -> io::Result<ServerConfig> {
    let chain = CertificateDer::pem_file_iter(chain_path)
        .and_then(Iterator::collect)
        .map_err(|error| io::Error::other(format!("{chain_path}: {error}")))?;
    let key = PrivateKeyDer::from_pem_file(key_path)
        .map_err(|error| io::Error::other(format!("{key_path}: {error}")))?;

    ServerConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
        .map_err(|error| io::Error::other(format!("{chain_path} with {key_path}: {error}")))
}
