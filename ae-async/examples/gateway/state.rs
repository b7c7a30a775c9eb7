//! The state that the workers share, and the signal handlers that reload it or start a shutdown.

use std::sync::{Arc, RwLock};
use std::time::Duration;

use ae_core::EventLoop;
use ae_core::signal::{SIGHUP, SIGINT, SIGTERM};
use ae_net::{Net, TlsConfig};

use super::BoxError;
use super::access_log::Logger;
use super::config::{Route, Routes, load_config};

/// How long a shutdown waits for the responses in progress.
pub(super) const GRACE_PERIOD: Duration = Duration::from_secs(15);

pub(crate) struct Gateway {
    config_path: String,
    pub(super) tls: TlsConfig,
    routes: RwLock<Routes>,
    pub(super) logger: Logger,
}

impl Gateway {
    pub(crate) fn load(config_path: &str, logger: Logger) -> Result<Arc<Self>, BoxError> {
        let config = load_config(config_path)?;
        Ok(Arc::new(Self {
            config_path: config_path.to_owned(),
            tls: config.tls,
            routes: RwLock::new(config.routes),
            logger,
        }))
    }

    /// Reloads the configuration on SIGHUP, and shuts `el` down on SIGINT or SIGTERM.
    pub(crate) fn watch_signals<S: 'static>(
        self: &Arc<Self>,
        el: &mut EventLoop<S>,
    ) -> Result<(), BoxError> {
        let gateway = Arc::clone(self);
        el.watch_signal(SIGHUP, move |_, _, _| gateway.reload_config())?;
        for signal in [SIGINT, SIGTERM] {
            el.watch_signal(signal, |el, _, _| el.shutdown(GRACE_PERIOD))?;
        }
        Ok(())
    }

    /// Changes nothing unless the entire file is valid.
    fn reload_config(&self) {
        match load_config(&self.config_path) {
            Ok(config) => {
                self.tls.replace(config.tls);
                *self.routes.write().unwrap() = config.routes;
                (self.logger)("reloaded".into());
            }
            Err(error) => (self.logger)(format!("keeping the old configuration: {error}")),
        }
    }

    /// Returns the route with the longest prefix of `path`, and the remainder of `path` after that prefix.
    pub(super) fn find_route<'a>(&self, path: &'a str) -> Option<(Route, &'a str)> {
        let routes = self.routes.read().unwrap();
        // Of the prefixes that match, the last in sort order is the longest.
        for (prefix, route) in routes.iter().rev() {
            if let Some(relative_path) = path.strip_prefix(prefix) {
                return Some((route.clone(), relative_path));
            }
        }
        None
    }
}
