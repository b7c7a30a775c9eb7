//! A service's TLS configuration, and the session that it creates for each connection.

use std::io;
use std::sync::{Arc, PoisonError, RwLock};

use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, ServerConfig, ServerConnection};

use crate::connection::Tls;
use crate::system::Address;

/// A rustls server or client configuration that can be replaced while it is in use. Clones share it, also across
/// threads. Create one with `from`, or pass a rustls configuration directly to [`Service::tls`](crate::Service::tls).
#[derive(Clone, Debug)]
pub struct TlsConfig {
    config: Arc<RwLock<RustlsConfig>>,
    server_name: Option<ServerName<'static>>,
}

#[derive(Clone, Debug)]
enum RustlsConfig {
    Server(Arc<ServerConfig>),
    Client(Arc<ClientConfig>),
}

impl TlsConfig {
    /// Makes all later connections use `new_config`, for example to reload a renewed certificate.
    #[doc(alias = "reload")]
    pub fn replace(&self, new_config: impl Into<Self>) {
        let config = new_config.into().get_rustls_config();
        *self.config.write().unwrap_or_else(PoisonError::into_inner) = config;
    }

    /// For a client: sends `name` as the SNI and verifies it, instead of the host that it connects to. A client on a
    /// Unix socket or an adopted socket requires this.
    #[must_use]
    #[doc(alias = "sni")]
    pub fn with_server_name(self, name: ServerName<'static>) -> Self {
        Self { server_name: Some(name), ..self }
    }

    fn from_rustls(config: RustlsConfig) -> Self {
        Self { config: Arc::new(config.into()), server_name: None }
    }

    fn get_rustls_config(&self) -> RustlsConfig {
        self.config.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub(super) fn start_session(&self, destination: Option<&Address>) -> io::Result<Tls> {
        let session = match self.get_rustls_config() {
            RustlsConfig::Server(config) => ServerConnection::new(config).map(Into::into),
            RustlsConfig::Client(config) => {
                ClientConnection::new(config, self.get_server_name(destination)?).map(Into::into)
            }
        };
        session.map(Tls::new).map_err(new_invalid_input_error)
    }

    fn get_server_name(&self, destination: Option<&Address>) -> io::Result<ServerName<'static>> {
        match (&self.server_name, destination) {
            (Some(name), _) => Ok(name.clone()),
            (None, Some(Address::Name(host, _))) => {
                host.clone().try_into().map_err(new_invalid_input_error)
            }
            (None, Some(Address::Tcp(address))) => Ok(address.ip().into()),
            _ => Err(new_invalid_input_error(
                "the TLS client has no server name to verify; see TlsConfig::with_server_name",
            )),
        }
    }
}

fn new_invalid_input_error(
    error: impl Into<Box<dyn std::error::Error + Send + Sync>>,
) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, error)
}

macro_rules! impl_from_rustls {
    ($($config:ty => $variant:ident),+) => {$(
        impl From<$config> for TlsConfig {
            fn from(config: $config) -> Self {
                Self::from_rustls(RustlsConfig::$variant(config.into()))
            }
        }
    )+};
}

impl_from_rustls!(
    ServerConfig => Server, Arc<ServerConfig> => Server,
    ClientConfig => Client, Arc<ClientConfig> => Client
);
