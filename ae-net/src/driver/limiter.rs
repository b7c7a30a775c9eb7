//! The limit on a listener's connections, which may be served on other threads.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};

pub(crate) struct ConnectionLimiter {
    available_permits: AtomicUsize,
    is_acceptor_waiting: AtomicBool,
    /// Unset if the connections are on the listener's own loop, which resumes the listener by itself.
    wake_acceptor: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

/// One unit of the limit. It is stored in the connection's data, and so released after its socket has closed.
pub(crate) struct ConnectionPermit(Arc<ConnectionLimiter>);

impl ConnectionLimiter {
    pub(crate) fn new(max_connections: usize) -> Arc<Self> {
        Arc::new(Self {
            available_permits: AtomicUsize::new(max_connections),
            is_acceptor_waiting: AtomicBool::new(false),
            wake_acceptor: OnceLock::new(),
        })
    }

    pub(crate) fn set_waker(&self, wake: impl Fn() + Send + Sync + 'static) {
        self.wake_acceptor.get_or_init(|| Box::new(wake));
    }

    /// Only the acceptor acquires permits, so one that is available stays so until it does.
    pub(super) fn has_permit(&self) -> bool {
        self.available_permits.load(SeqCst) > 0
    }

    pub(super) fn acquire_permit(self: &Arc<Self>) -> ConnectionPermit {
        self.available_permits.fetch_sub(1, SeqCst);
        ConnectionPermit(Arc::clone(self))
    }

    /// Makes the next [`notify`](Self::notify) wake the acceptor. Returns `true` if the caller must check its
    /// condition again, because a notification may have been missed just before.
    pub(super) fn begin_wait(&self) -> bool {
        self.wake_acceptor.get().is_some() && !self.is_acceptor_waiting.swap(true, SeqCst)
    }

    /// A permit, an fd or a position in a worker's queue may have become available.
    pub(crate) fn notify(&self) {
        if self.is_acceptor_waiting.load(SeqCst) && self.is_acceptor_waiting.swap(false, SeqCst) {
            self.wake();
        }
    }

    /// Wakes the acceptor, whether or not it is waiting.
    pub(crate) fn wake(&self) {
        if let Some(wake) = self.wake_acceptor.get() {
            wake();
        }
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        self.0.available_permits.fetch_add(1, SeqCst);
        self.0.notify();
    }
}
