//! A service's configuration, apart from its callbacks.

use std::time::Duration;

use crate::connection::Limits;
use crate::system::Options;

/// The limits and options of a [`Service`](crate::Service), without callbacks. It configures a library that sets the
/// callbacks itself.
///
/// ```
/// use ae_net::{Service, Settings};
///
/// let settings = Settings::default().max_connections(100).input_limit(4096);
/// let sink = Service::<()>::new(|_, _, _, input| input.len()).settings(settings);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Settings {
    pub(crate) limits: Limits,
    pub(crate) options: Options,
    pub(crate) max_connections: Option<usize>,
    #[cfg(feature = "tls")]
    pub(crate) tls: Option<super::tls_config::TlsConfig>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            limits: Limits::default(),
            options: Options { keep_alive: Some(Duration::from_secs(60)), ..Options::default() },
            max_connections: None,
            #[cfg(feature = "tls")]
            tls: None,
        }
    }
}

impl Settings {
    /// Returns `true` if it has a setting that applies to a listener, and not to each connection.
    pub(crate) fn has_listener_options(&self) -> bool {
        self.max_connections.is_some()
            || Options { source: None, keep_alive: None, ..self.options } != Options::default()
    }
}
