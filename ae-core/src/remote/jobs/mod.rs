//! Runs blocking work on other threads (feature `jobs`).

mod job;
mod pool;

use std::collections::HashMap;
use std::mem;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;

use ae_backend::ApiBackend;

use crate::clock::Advance;
use crate::event_loop::EventLoop;
use crate::fork::ForkGeneration;
use crate::serial::Serial;
pub use job::{Job, JobError};
use job::{JobFn, JobResult, JobTracker, ResultSender};
use pool::ThreadPool;

/// Enough for DNS lookups and disk I/O, which mostly block, and few enough to cost little when idle.
const DEFAULT_MAX_THREADS: usize = 32;

type CompletionCallback<S, B> = Box<dyn FnOnce(&mut EventLoop<S, B>, &mut S, JobResult)>;

pub(crate) struct Jobs<S, B: ApiBackend> {
    callbacks: HashMap<Serial, CompletionCallback<S, B>>,
    runner: Option<Box<dyn FnMut(Job)>>,
    pool: ThreadPool,
    tracker: Arc<JobTracker>,
    /// A simulator runs the jobs, which it cannot do while the loop's drop blocks.
    is_simulated: bool,
    fork_generation: ForkGeneration,
}

impl<S, B: ApiBackend> Default for Jobs<S, B> {
    fn default() -> Self {
        Self {
            callbacks: HashMap::new(),
            runner: None,
            pool: ThreadPool::new(DEFAULT_MAX_THREADS),
            tracker: Arc::default(),
            is_simulated: false,
            fork_generation: ForkGeneration::current(),
        }
    }
}

impl<S, B: ApiBackend> Drop for Jobs<S, B> {
    fn drop(&mut self) {
        // The threads do not exist in a forked child, and one of them may have held a lock at the fork.
        if !self.fork_generation.is_inherited() {
            self.callbacks = HashMap::new();
            self.runner = None;
            self.pool.shut_down();
            if !self.is_simulated {
                self.tracker.wait_for_jobs();
            }
        }
    }
}

impl<S: 'static, B: ApiBackend> EventLoop<S, B> {
    /// Runs `work` on another thread, and then calls `on_complete` on the loop with the result or the panic.
    ///
    /// Jobs start in FIFO order on up to 32 threads, which are spawned on demand and exit when idle.
    /// Virtual time does not advance automatically while a job is running. Dropping the loop waits for all
    /// jobs, started or not, and does not call their `on_complete`.
    ///
    /// ```
    /// let mut el = ae_core::EventLoop::<bool>::unbounded()?;
    /// el.spawn_blocking(
    ///     || std::fs::metadata("/"),
    ///     |el, exists, result| {
    ///         *exists = matches!(result, Ok(Ok(_)));
    ///         el.stop();
    ///     },
    /// );
    /// let mut exists = false;
    /// el.run(&mut exists)?;
    /// assert!(exists);
    /// # Ok::<(), ae_core::Error>(())
    /// ```
    #[doc(alias = "queue_work")]
    pub fn spawn_blocking<T: Send + 'static>(
        &mut self,
        work: impl FnOnce() -> T + Send + 'static,
        on_complete: impl FnOnce(&mut Self, &mut S, Result<T, JobError>) + 'static,
    ) {
        let serial = self.serials.allocate();
        let handle = self.handle();
        let callback: CompletionCallback<S, B> = Box::new(|el, state, result| {
            let result = result.map(|value| *value.downcast().expect("`work` returns a `T`"));
            on_complete(el, state, result);
        });

        if let Err(error) = self.after_fork() {
            self.defer(|el, state| {
                callback(el, state, Err(JobError::from_rejection(error.into())))
            });
            return;
        }

        self.remote.pending_job_count += 1;
        let jobs = self.get_or_init_jobs();
        jobs.callbacks.insert(serial, callback);

        let job_fn: JobFn = Box::new(|| match panic::catch_unwind(AssertUnwindSafe(work)) {
            Ok(value) => Ok(Box::new(value)),
            Err(payload) => Err(JobError::from_panic(payload)),
        });
        let result_sender: ResultSender = Box::new(move |result| {
            // The post fails only if the loop has been dropped, and the callback with it.
            _ = handle.post(move |el, state| el.complete_job(state, serial, result));
        });
        let job = Job::new(&jobs.tracker, job_fn, result_sender, jobs.pool.max_threads());
        match &mut jobs.runner {
            Some(runner) => runner(job),
            None => jobs.pool.submit(job),
        }
    }

    /// Returns the number of spawned jobs whose completion callback has not been called yet.
    #[must_use]
    pub fn running_jobs(&self) -> usize {
        if self.files.is_inherited() { 0 } else { self.remote.pending_job_count }
    }

    /// Sets the maximum number of jobs that run concurrently. With a `limit` of 1 they run sequentially;
    /// 0 is treated as 1.
    #[doc(alias = "max_blocking_threads")]
    pub fn set_job_threads(&mut self, limit: usize) {
        self.get_or_init_jobs().pool.set_max_threads(limit.max(1));
    }

    /// Returns the maximum number of concurrent jobs, so that a [runner](Self::set_job_runner) can apply
    /// the same limit.
    pub fn job_threads(&mut self) -> usize {
        self.get_or_init_jobs().pool.max_threads()
    }

    /// Passes every subsequent job to `runner` instead of the loop's thread pool. `runner` may run the job
    /// on any thread and at any time. If it drops a job, the completion callback receives an error.
    ///
    /// Dropping the loop drops `runner` and waits for its jobs. Once no job has been running for one
    /// second, it stops waiting for the jobs that have not started, which can still be run.
    ///
    /// ```
    /// let mut el = ae_core::EventLoop::<()>::unbounded()?;
    /// el.set_job_runner(|job| {
    ///     std::thread::spawn(|| job.run());
    /// });
    /// # Ok::<(), ae_core::Error>(())
    /// ```
    #[doc(alias = "set_executor")]
    pub fn set_job_runner(&mut self, runner: impl FnMut(Job) + 'static) {
        let is_simulated = self.clock.advance_mode() == Some(Advance::Externally);
        let jobs = self.get_or_init_jobs();
        jobs.runner = Some(Box::new(runner));
        jobs.is_simulated = is_simulated;
    }

    fn complete_job(&mut self, state: &mut S, serial: Serial, result: JobResult) {
        let callbacks = &mut self.get_or_init_jobs().callbacks;
        let Some(callback) = callbacks.remove(&serial) else { return };
        if callbacks.is_empty() {
            callbacks.shrink_to(1024);
        }

        self.remote.pending_job_count -= 1;
        callback(self, state, result);
    }

    /// Creates the job state on first use. A forked child gets new state, and inherits only the runner and
    /// the thread limit.
    fn get_or_init_jobs(&mut self) -> &mut Jobs<S, B> {
        let jobs = self.jobs.get_or_insert_default().as_mut();
        if jobs.fork_generation.is_inherited() {
            let mut inherited = mem::take(jobs);
            jobs.runner = inherited.runner.take();
            jobs.pool = ThreadPool::new(inherited.pool.max_threads());
        }
        jobs
    }
}
