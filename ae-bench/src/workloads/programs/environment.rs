//! A server's environment: its addresses, and a directory with a certificate and the files to serve.

use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use anyhow::Result;
use rustls::client::Resumption;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use crate::workloads::servers::generate_payload;

/// The name of a file with 64 KiB of random bytes.
pub(crate) const LARGE_FILE: &str = "large";

/// The name of a file with the response body of the `http` example, so that every server returns the
/// same body for the path `/`.
pub(crate) const SMALL_FILE: &str = "index.html";

#[derive(Clone, Debug)]
pub(crate) struct Environment {
    pub(crate) directory: PathBuf,
    /// The address that the server listens on.
    pub(crate) address: SocketAddr,
    /// The address that a proxy connects to.
    pub(crate) upstream: SocketAddr,
}

pub(super) fn find_unused_address() -> Result<SocketAddr> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?)
}

impl Environment {
    /// Writes a self-signed certificate, its key, and the files to serve to `directory`.
    pub(super) fn new(directory: PathBuf) -> Result<Self> {
        let identity = rcgen::generate_simple_self_signed(["localhost".into()])?;
        fs::write(directory.join("cert.pem"), identity.cert.pem())?;
        fs::write(directory.join("key.pem"), identity.signing_key.serialize_pem())?;
        fs::write(directory.join(LARGE_FILE), generate_payload(64 << 10))?;
        fs::write(directory.join(SMALL_FILE), "hello\n")?;

        let address = find_unused_address()?;
        Ok(Self { directory, address, upstream: address })
    }

    fn load_certificate(&self) -> Result<CertificateDer<'static>> {
        Ok(CertificateDer::from_pem_file(self.directory.join("cert.pem"))?)
    }

    pub(crate) fn create_tls_server_config(&self) -> Result<Arc<ServerConfig>> {
        let key = PrivateKeyDer::from_pem_file(self.directory.join("key.pem"))?;
        let config = ServerConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![self.load_certificate()?], key)?;
        Ok(Arc::new(config))
    }

    /// Session resumption is disabled, so that every connection performs a full handshake.
    pub(super) fn create_tls_client_config(&self) -> Result<Arc<ClientConfig>> {
        let mut roots = RootCertStore::empty();
        roots.add(self.load_certificate()?)?;

        let mut config = ClientConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        config.resumption = Resumption::disabled();
        Ok(Arc::new(config))
    }
}

/// Configures a single nginx process to serve `environment.directory`. nginx is both a subject and the
/// upstream server of every proxy.
pub(crate) fn create_nginx_command(environment: &Environment) -> Result<Command> {
    let Environment { directory, address, .. } = environment;
    let temp_path_directives = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|prefix| format!("{prefix}_temp_path .; "))
        .concat();
    let config = format!(
        "daemon off; master_process off; pid nginx.pid; events {{ worker_connections 10000; }}
        http {{
            {temp_path_directives} access_log off; sendfile on; open_file_cache max=10;
            keepalive_requests 1000000000; server {{ listen {address}; root .; }}
        }}"
    );
    fs::write(directory.join("nginx.conf"), config)?;

    let mut command = Command::new("nginx");
    command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(directory);
    Ok(command)
}
