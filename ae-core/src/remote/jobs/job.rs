//! A blocking job, its error type, and the tracker that lets a loop wait for its jobs.

use std::any::Any;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{fmt, io};

/// Dropping the loop stops waiting for its jobs once none has been running for this long, because a
/// custom runner may need the dropping thread to start them.
const JOB_START_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) type JobResult = Result<Box<dyn Any + Send>, JobError>;
pub(super) type JobFn = Box<dyn FnOnce() -> JobResult + Send>;
pub(super) type ResultSender = Box<dyn FnOnce(JobResult) + Send>;

/// A blocking job for a custom runner. See
/// [`EventLoop::set_job_runner`](crate::EventLoop::set_job_runner).
pub struct Job {
    job_fn: Option<JobFn>,
    result_sender: Option<ResultSender>,
    tracker: Arc<JobTracker>,
    max_threads: usize,
}

impl Job {
    pub(super) fn new(
        tracker: &Arc<JobTracker>,
        job_fn: JobFn,
        result_sender: ResultSender,
        max_threads: usize,
    ) -> Self {
        tracker.update_counts(|counts| counts.unfinished += 1);
        Self {
            job_fn: Some(job_fn),
            result_sender: Some(result_sender),
            tracker: Arc::clone(tracker),
            max_threads,
        }
    }

    /// Returns its loop's [limit on concurrent jobs](crate::EventLoop::set_job_threads) when it was spawned.
    #[must_use]
    pub fn max_threads(&self) -> usize {
        self.max_threads
    }

    /// Runs the job on the current thread, and sends its result or its panic to the loop.
    pub fn run(mut self) {
        self.tracker.update_counts(|counts| counts.running += 1);
        if let Some(job_fn) = self.job_fn.take() {
            self.send_result(job_fn());
        }
    }

    /// Rejects the job without running it. Its callback receives a [`JobError`] caused by `reason`.
    #[doc(alias = "reject")]
    pub fn refuse(mut self, reason: io::Error) {
        self.send_result(Err(JobError::from_rejection(reason)));
    }

    fn send_result(&mut self, result: JobResult) {
        if let Some(result_sender) = self.result_sender.take() {
            result_sender(result);
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if self.result_sender.is_some() {
            let reason = io::Error::other("its runner dropped it");
            self.send_result(Err(JobError::from_rejection(reason)));
        }

        let has_started = self.job_fn.is_none();
        self.tracker.update_counts(|counts| {
            counts.unfinished -= 1;
            counts.running -= usize::from(has_started);
        });
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job").finish_non_exhaustive()
    }
}

#[derive(Default)]
struct JobCounts {
    unfinished: usize,
    running: usize,
    /// Set once a thread waits on `JobTracker::counts_changed`.
    has_waiter: bool,
}

/// Counts a loop's jobs, in the pool or in a custom runner, so that dropping the loop can wait for them.
#[derive(Default)]
pub(super) struct JobTracker {
    counts: Mutex<JobCounts>,
    counts_changed: Condvar,
}

impl JobTracker {
    fn lock(&self) -> MutexGuard<'_, JobCounts> {
        self.counts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn update_counts(&self, update: impl FnOnce(&mut JobCounts)) {
        let mut counts = self.lock();
        update(&mut counts);
        if counts.has_waiter {
            self.counts_changed.notify_one();
        }
    }

    pub(super) fn wait_for_jobs(&self) {
        let mut counts = self.lock();
        counts.has_waiter = true;

        while counts.unfinished > 0 {
            let result = self.counts_changed.wait_timeout(counts, JOB_START_TIMEOUT);
            let (guard, wait_result) = result.unwrap_or_else(PoisonError::into_inner);
            counts = guard;
            if wait_result.timed_out() && counts.running == 0 {
                return;
            }
        }
    }
}

/// The error of a blocking job that panicked or was never run. `?` converts it to `io::Error`.
#[doc(alias = "JoinError")]
#[derive(Debug)]
pub struct JobError(JobErrorKind);

#[derive(Debug)]
enum JobErrorKind {
    /// The panic's message and payload. The mutex only makes the error `Sync`.
    Panic(String, Mutex<Box<dyn Any + Send>>),
    NotRun(io::Error),
}

impl JobError {
    pub(super) fn from_panic(payload: Box<dyn Any + Send>) -> Self {
        let message = match payload.downcast_ref::<String>() {
            Some(message) => message.as_str(),
            None => payload.downcast_ref::<&str>().copied().unwrap_or("no message"),
        };
        Self(JobErrorKind::Panic(message.into(), Mutex::new(payload)))
    }

    pub(super) fn from_rejection(reason: io::Error) -> Self {
        Self(JobErrorKind::NotRun(reason))
    }

    /// Returns the panic payload, for `std::panic::resume_unwind`, or `None` if the job was not run.
    #[must_use]
    pub fn into_panic(self) -> Option<Box<dyn Any + Send>> {
        match self.0 {
            JobErrorKind::Panic(_, payload) => payload.into_inner().ok(),
            JobErrorKind::NotRun(_) => None,
        }
    }
}

impl fmt::Display for JobError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            JobErrorKind::Panic(message, _) => write!(f, "the job panicked: {message}"),
            JobErrorKind::NotRun(reason) => write!(f, "the job was not run: {reason}"),
        }
    }
}

impl std::error::Error for JobError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        if let JobErrorKind::NotRun(reason) = &self.0 { Some(reason) } else { None }
    }
}

impl From<JobError> for io::Error {
    fn from(error: JobError) -> Self {
        Self::other(error)
    }
}
