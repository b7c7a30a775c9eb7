//! The per-loop thread pool for blocking jobs.
//!
//! The `blocking` crate is unsuitable because it has one pool per process: a forked child would rely on
//! idle threads that exist only in its parent, and a loop could not wait for only its own jobs.

use std::collections::VecDeque;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use super::Job;
use crate::shrink::shrink_if_drained;

/// A thread exits after this long without a job.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
struct PoolState {
    queue: VecDeque<Job>,
    max_threads: usize,
    thread_count: usize,
    idle_count: usize,
    is_shutting_down: bool,
}

impl PoolState {
    fn has_excess_threads(&self) -> bool {
        self.thread_count > self.max_threads
    }

    fn should_thread_wait(&self) -> bool {
        self.queue.is_empty() && !self.is_shutting_down && !self.has_excess_threads()
    }
}

#[derive(Default)]
struct PoolShared {
    state: Mutex<PoolState>,
    state_changed: Condvar,
}

pub(super) struct ThreadPool {
    shared: Arc<PoolShared>,
    /// A copy of `PoolState::max_threads` that a forked child can read without the lock.
    max_threads: usize,
}

impl ThreadPool {
    pub(super) fn new(max_threads: usize) -> Self {
        let state = Mutex::new(PoolState { max_threads, ..PoolState::default() });
        Self { shared: Arc::new(PoolShared { state, state_changed: Condvar::new() }), max_threads }
    }

    pub(super) fn max_threads(&self) -> usize {
        self.max_threads
    }

    pub(super) fn set_max_threads(&mut self, max_threads: usize) {
        self.max_threads = max_threads;
        self.shared.lock().max_threads = max_threads;
        self.shared.state_changed.notify_all();
        self.spawn_threads();
    }

    pub(super) fn submit(&self, job: Job) {
        let mut state = self.shared.lock();
        state.queue.push_back(job);
        let has_idle_thread = state.idle_count >= state.queue.len();
        // Unlock first: a thread that is notified under the lock may run immediately and block on it.
        drop(state);

        if has_idle_thread {
            self.shared.state_changed.notify_one();
        } else {
            self.spawn_threads();
        }
    }

    /// Spawns a thread for each queued job that no idle thread will take, up to `max_threads`.
    fn spawn_threads(&self) {
        let mut state = self.shared.lock();
        while state.queue.len() > state.idle_count && state.thread_count < state.max_threads {
            let shared = Arc::clone(&self.shared);
            match thread::Builder::new().name("ae-job".into()).spawn(move || shared.run_worker()) {
                Ok(_) => {
                    state.thread_count += 1;
                    state.idle_count += 1;
                }
                // The existing threads will run the job later.
                Err(_) if state.thread_count > 0 => return,
                Err(error) => {
                    let job = state.queue.pop_back();
                    drop(state);
                    if let Some(job) = job {
                        job.refuse(error);
                    }
                    return;
                }
            }
        }
    }

    /// Blocks until every queued job has run and every thread has stopped.
    pub(super) fn shut_down(&self) {
        let mut state = self.shared.lock();
        state.is_shutting_down = true;
        self.shared.state_changed.notify_all();
        drop(self.shared.state_changed.wait_while(state, |state| state.thread_count > 0));
    }
}

impl PoolShared {
    /// No user code runs under the lock, so the state is consistent even if the mutex is poisoned.
    fn lock(&self) -> MutexGuard<'_, PoolState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The main function of a pool thread. A thread counts as idle from its spawn until it takes a job.
    fn run_worker(&self) {
        let mut state = self.lock();
        loop {
            let wait_result = self
                .state_changed
                .wait_timeout_while(state, IDLE_TIMEOUT, |state| state.should_thread_wait());
            state = wait_result.unwrap_or_else(PoisonError::into_inner).0;
            state.idle_count -= 1;

            if state.has_excess_threads() {
                break;
            }
            let Some(job) = state.queue.pop_front() else { break };
            shrink_if_drained(&mut state.queue);
            drop(state);

            // If the loop has been dropped, the job's result is dropped here, and that drop may panic.
            _ = panic::catch_unwind(AssertUnwindSafe(|| job.run()));

            state = self.lock();
            state.idle_count += 1;
        }

        state.thread_count -= 1;
        self.state_changed.notify_all();
    }
}
