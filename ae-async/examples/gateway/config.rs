//! Parses the configuration file, which has one directive on each line.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use ae_net::{Address, TlsConfig, ToAddress};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::BoxError;

#[derive(Clone)]
pub(super) enum Route {
    /// Forwards requests to the upstream at this address.
    Proxy(Address),
    /// Serves the files under this canonical directory.
    Files(PathBuf),
}

/// The routes, by path prefix.
pub(super) type Routes = BTreeMap<String, Route>;

pub(super) struct Config {
    pub(super) tls: TlsConfig,
    pub(super) routes: Routes,
}

enum Directive {
    Tls(TlsConfig),
    Route { prefix: String, route: Route },
}

pub(super) fn load_config(path: &str) -> Result<Config, BoxError> {
    let text = fs::read_to_string(path).map_err(|error| format!("{path}: {error}"))?;

    let mut tls = None;
    let mut routes = Routes::new();
    for line in text.lines().filter(|line| !line.trim().is_empty()) {
        let directive =
            parse_directive(line).map_err(|error| format!("{path}: {line}: {error}"))?;
        match directive {
            Directive::Tls(config) => tls = Some(config),
            Directive::Route { prefix, route } => {
                routes.insert(prefix, route);
            }
        }
    }

    let tls = tls.ok_or_else(|| format!("{path} has no tls line"))?;
    Ok(Config { tls, routes })
}

fn parse_directive(line: &str) -> Result<Directive, BoxError> {
    let words: Vec<&str> = line.split_whitespace().collect();
    match words[..] {
        ["tls", chain_path, key_path] => Ok(Directive::Tls(load_tls_config(chain_path, key_path)?)),
        [_, prefix, _] if !prefix.starts_with('/') || !prefix.ends_with('/') => {
            Err("expected a /PREFIX/".into())
        }
        ["proxy", prefix, upstream] => {
            let route = Route::Proxy(upstream.to_address()?);
            Ok(Directive::Route { prefix: prefix.into(), route })
        }
        ["files", prefix, directory] => {
            // The trailing slash makes this fail for a path that is not a directory.
            let root = fs::canonicalize(format!("{directory}/"))?;
            Ok(Directive::Route { prefix: prefix.into(), route: Route::Files(root) })
        }
        _ => Err("expected tls CHAIN KEY, proxy PREFIX HOST:PORT or files PREFIX DIRECTORY".into()),
    }
}

fn load_tls_config(chain_path: &str, key_path: &str) -> Result<TlsConfig, BoxError> {
    let chain = CertificateDer::pem_file_iter(chain_path)?.collect::<Result<_, _>>()?;
    let key = PrivateKeyDer::from_pem_file(key_path)?;

    let provider = rustls::crypto::aws_lc_rs::default_provider();
    let config = ServerConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)?;
    Ok(config.into())
}
