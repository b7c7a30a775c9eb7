//! A listener: its sockets, its connection limiter, and the sink that receives its connections.

use std::io;
use std::rc::Rc;
use std::sync::Arc;

use ae_core::Time;

use super::accept_queue::AcceptQueue;
use super::config::ServiceConfig;
use super::limiter::{ConnectionLimiter, ConnectionPermit};
use super::table::Key;
use crate::system::{Address, DetachedSocket, Socket};

/// The accept quota per iteration for each socket of a listener.
pub(crate) const MAX_ACCEPTS_PER_ITERATION: usize = 64;

/// Identifies a listener. Dropping this leaves it listening.
#[derive(Clone, Debug)]
pub struct Listener {
    pub(super) key: Key,
    pub(super) addresses: Vec<Address>,
}

impl Listener {
    /// Returns the listener's first local address. After a bind to port 0, it has the port that the system assigned.
    #[must_use]
    #[doc(alias = "local_addr")]
    pub fn address(&self) -> &Address {
        &self.addresses[0]
    }

    /// Returns all local addresses. A host name may resolve to several.
    #[must_use]
    pub fn addresses(&self) -> &[Address] {
        &self.addresses
    }
}

/// A connection for another loop, or why none could be accepted.
pub(crate) struct AcceptResult {
    pub(crate) connection: io::Result<(DetachedSocket, ConnectionPermit)>,
    /// The index of the address or socket that the listener was given.
    pub(crate) source_index: usize,
}

/// Receives the connections that other loops are to serve.
pub(crate) trait RemoteSink {
    fn has_capacity(&self) -> bool;
    fn push(&self, result: AcceptResult);
}

pub(super) enum Sink {
    /// The listener's own loop. The queue holds streams until a task claims them.
    Local {
        config: Rc<ServiceConfig>,
        queue: Option<AcceptQueue>,
    },
    Remote(Rc<dyn RemoteSink>),
}

pub(super) struct ListenerEntry {
    /// Each with its source index. It is empty once a shutdown has closed a listener that still has a queue.
    pub(super) sockets: Vec<(Socket, usize)>,
    pub(super) sink: Sink,
    /// `None` if there is neither a limit nor another thread to wait for.
    pub(super) limiter: Option<Arc<ConnectionLimiter>>,
    pub(super) is_paused: bool,
}

impl ListenerEntry {
    pub(super) fn has_capacity(&mut self, now: Time) -> bool {
        if self.limiter.as_ref().is_some_and(|limiter| !limiter.has_permit()) {
            return false;
        }
        match &mut self.sink {
            Sink::Local { queue, .. } => queue.as_mut().is_none_or(|queue| queue.has_capacity(now)),
            Sink::Remote(sink) => sink.has_capacity(),
        }
    }

    /// See [`ConnectionLimiter::begin_wait`].
    pub(super) fn begin_wait(&self) -> bool {
        self.limiter.as_ref().is_some_and(|limiter| limiter.begin_wait())
    }

    pub(super) fn queue_mut(&mut self) -> Option<&mut AcceptQueue> {
        match &mut self.sink {
            Sink::Local { queue, .. } => queue.as_mut(),
            Sink::Remote(_) => None,
        }
    }
}
