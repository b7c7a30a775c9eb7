//! The driver's type-erased form of a service.

use std::any::Any;
use std::io;
use std::rc::Rc;

use super::settings::Settings;
use crate::connection::{Limits, Tls};
use crate::system::Address;

pub(crate) struct ServiceConfig {
    pub(crate) settings: Settings,
    /// A copy of the limits in `settings`, which the service's connections share.
    pub(super) limits: Rc<Limits>,
    /// The `Callbacks<S, B>` for the loop's types.
    pub(crate) callbacks: Rc<dyn Any>,
    /// Accepted streams wait in their listener's queue for `poll_accept`.
    pub(crate) queues_streams: bool,
}

impl ServiceConfig {
    pub(crate) fn new(settings: Settings, callbacks: Rc<dyn Any>, queues_streams: bool) -> Self {
        Self { limits: Rc::new(settings.limits), settings, callbacks, queues_streams }
    }

    /// Creates the TLS session of a new connection, which is outbound if it has a `_destination`.
    pub(super) fn start_tls(&self, _destination: Option<&Address>) -> io::Result<Option<Tls>> {
        #[cfg(feature = "tls")]
        if let Some(config) = &self.settings.tls {
            return config.start_session(_destination).map(Some);
        }
        Ok(None)
    }
}
