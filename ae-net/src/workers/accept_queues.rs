//! Per-worker queues through which the acceptor thread passes accepted connections to the workers.

use std::collections::VecDeque;
use std::mem;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::driver::{AcceptResult, ConnectionLimiter, MAX_ACCEPTS_PER_ITERATION};

/// A worker that has not drained its queue within this time of being woken is considered blocked.
pub(super) const RESPONSE_TIMEOUT: Duration = Duration::from_millis(100);

/// Wakes one worker, so that it drains its queue.
pub(super) type WorkerWaker = Box<dyn Fn() + Send>;

#[derive(Default)]
struct WorkerQueue {
    results: VecDeque<AcceptResult>,
    waker: Option<WorkerWaker>,
    /// When the worker was woken, until it has drained the queue.
    wake_time: Option<Instant>,
    is_closed: bool,
}

impl WorkerQueue {
    fn is_responsive(&self) -> bool {
        !self.is_closed && self.wake_time.is_none_or(|time| time.elapsed() < RESPONSE_TIMEOUT)
    }
}

pub(super) struct AcceptQueues {
    queues: Vec<Mutex<WorkerQueue>>,
    pub(super) limiter: Arc<ConnectionLimiter>,
}

impl AcceptQueues {
    pub(super) fn new(worker_count: usize, max_connections: usize) -> Self {
        let queues = (0..worker_count).map(|_| Mutex::default()).collect();
        Self { queues, limiter: ConnectionLimiter::new(max_connections) }
    }

    pub(super) fn worker_count(&self) -> usize {
        self.queues.len()
    }

    /// No application code runs under these locks, so a queue is consistent even if its lock is poisoned.
    fn lock(&self, worker_index: usize) -> MutexGuard<'_, WorkerQueue> {
        self.queues[worker_index].lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn lock_each(&self) -> impl Iterator<Item = MutexGuard<'_, WorkerQueue>> {
        (0..self.worker_count()).map(|index| self.lock(index))
    }

    pub(super) fn set_waker(&self, worker_index: usize, waker: WorkerWaker) {
        self.lock(worker_index).waker = Some(waker);
    }

    /// Returns the first worker that can receive a connection, searching round-robin from `first_index`.
    pub(super) fn find_available_worker(&self, first_index: usize) -> Option<usize> {
        let count = self.worker_count();
        (first_index..first_index + count).map(|index| index % count).find(|&index| {
            let queue = self.lock(index);
            queue.is_responsive() && queue.results.len() < MAX_ACCEPTS_PER_ITERATION
        })
    }

    pub(super) fn push(&self, worker_index: usize, result: AcceptResult) {
        let mut queue = self.lock(worker_index);
        queue.results.push_back(result);
        if queue.wake_time.is_none() {
            queue.wake_time = Some(Instant::now());
            if let Some(wake) = &queue.waker {
                wake();
            }
        }
    }

    /// Takes a connection whose worker is blocked or has exited.
    pub(super) fn take_orphan(&self) -> Option<AcceptResult> {
        self.lock_each()
            .filter(|queue| !queue.is_responsive())
            .find_map(|mut queue| queue.results.pop_front())
    }

    pub(super) fn are_all_empty(&self) -> bool {
        self.lock_each().all(|queue| queue.results.is_empty())
    }

    pub(super) fn are_all_closed(&self) -> bool {
        self.lock_each().all(|queue| queue.is_closed)
    }

    pub(super) fn take_all(&self, worker_index: usize) -> VecDeque<AcceptResult> {
        let mut queue = self.lock(worker_index);
        queue.wake_time = None;
        mem::take(&mut queue.results)
    }

    pub(super) fn close(&self, worker_index: usize) {
        self.lock(worker_index).is_closed = true;
        self.limiter.wake();
    }
}
