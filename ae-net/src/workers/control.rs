//! Messages between workers and their owner: stop requests and exit notifications.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::driver::Deadline;

/// Delivers each distinct value once to every subscriber, including those that subscribe later.
struct ReplayBroadcast<T> {
    history: Vec<T>,
    subscribers: Vec<Box<dyn Fn(T) + Send>>,
}

impl<T> Default for ReplayBroadcast<T> {
    fn default() -> Self {
        Self { history: Vec::new(), subscribers: Vec::new() }
    }
}

impl<T: Copy + PartialEq> ReplayBroadcast<T> {
    fn publish(&mut self, value: T) {
        if self.history.contains(&value) {
            return;
        }
        self.history.push(value);
        for subscriber in &self.subscribers {
            subscriber(value);
        }
    }

    fn subscribe(&mut self, subscriber: impl Fn(T) + Send + 'static) {
        for &value in &self.history {
            subscriber(value);
        }
        self.subscribers.push(Box::new(subscriber));
    }
}

fn lock_broadcast<T>(broadcast: &Mutex<ReplayBroadcast<T>>) -> MutexGuard<'_, ReplayBroadcast<T>> {
    broadcast.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A stop handle, which requests a graceful shutdown of [`Workers`](crate::Workers) from any thread or callback,
/// without waiting for it.
#[derive(Clone, Default)]
#[doc(alias = "StopHandle")]
pub struct Stopper {
    deadlines: Arc<Mutex<ReplayBroadcast<Deadline>>>,
    exited_workers: Arc<Mutex<ReplayBroadcast<usize>>>,
}

impl Stopper {
    /// Stops listening, and begins a [graceful shutdown](crate::Net::shutdown) of every loop. A second call can move
    /// the deadline earlier. [`Workers::join`](crate::Workers::join) waits for the workers to exit.
    #[doc(alias = "graceful_shutdown")]
    pub fn stop(&self, grace_period: Duration) {
        self.request_stop(Deadline::After(grace_period));
    }

    pub(super) fn request_stop(&self, deadline: Deadline) {
        lock_broadcast(&self.deadlines).publish(deadline);
    }

    /// Stops the workers as dropping them does, but keeps the deadline of an earlier request.
    #[cfg(feature = "simulation")]
    pub(super) fn stop_unless_requested(&self) {
        let mut deadlines = lock_broadcast(&self.deadlines);
        if deadlines.history.is_empty() {
            deadlines.publish(Deadline::AfterOutput);
        }
    }

    pub(super) fn on_stop(&self, callback: impl Fn(Deadline) + Send + 'static) {
        lock_broadcast(&self.deadlines).subscribe(callback);
    }

    pub(super) fn record_exit(&self, worker_index: usize) {
        lock_broadcast(&self.exited_workers).publish(worker_index);
    }

    pub(super) fn on_exit(&self, callback: impl Fn(usize) + Send + 'static) {
        lock_broadcast(&self.exited_workers).subscribe(callback);
    }

    /// Drops the owner's callbacks, which may hold a clone of this `Stopper`.
    pub(super) fn clear_subscribers(&self) {
        lock_broadcast(&self.exited_workers).subscribers.clear();
        lock_broadcast(&self.deadlines).subscribers.clear();
    }
}

impl fmt::Debug for Stopper {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stopper").finish_non_exhaustive()
    }
}
