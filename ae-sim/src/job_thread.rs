//! A real thread that runs blocking jobs, but only while the engine waits for it.
//!
//! A job needs its own stack and thread-locals to be suspended in a call. Since exactly one thread runs at any
//! time, the kernel's scheduler has no influence on the result.

use std::cell::RefCell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use ae_core::{Job, Time};

use crate::panics::IS_QUIET;
use crate::process::{Context, Process, Report, Scheduler, Wait, lock};

pub(crate) enum Command {
    Start(Job, Arc<Process>, Time),
    Resume(Time),
    Exit,
}

/// What a job has done since its last command.
pub(crate) struct Progress {
    pub(crate) reports: Vec<Report>,
    /// `None` if it has finished.
    pub(crate) wait: Option<Wait>,
}

/// A channel for one value. `std::sync::mpsc` cannot be used: it parks the thread, and a job that blocks may
/// be inside `thread::park` already.
struct Handoff<T> {
    value: Mutex<Option<T>>,
    is_filled: Condvar,
}

impl<T> Handoff<T> {
    fn new() -> Arc<Self> {
        Arc::new(Self { value: Mutex::new(None), is_filled: Condvar::new() })
    }

    fn send(&self, value: T) {
        *lock(&self.value) = Some(value);
        self.is_filled.notify_one();
    }

    fn receive(&self) -> T {
        let guard = self.is_filled.wait_while(lock(&self.value), |value| value.is_none());
        guard.unwrap_or_else(PoisonError::into_inner).take().expect("the wait ends with a value")
    }
}

/// Dropping it leaves the thread blocked for ever. Use [`join`](Self::join) if it has no job.
pub(crate) struct JobThread {
    commands: Arc<Handoff<Command>>,
    progress: Arc<Handoff<Progress>>,
    thread: JoinHandle<()>,
}

impl JobThread {
    pub(crate) fn spawn(seed: u64) -> Self {
        let commands = Handoff::new();
        let progress = Handoff::new();
        let scheduler = JobScheduler {
            commands: Arc::clone(&commands),
            progress: Arc::clone(&progress),
            reports: RefCell::default(),
        };
        let is_quiet = IS_QUIET.get();
        let run = move || {
            IS_QUIET.set(is_quiet);
            fastrand::seed(seed);
            scheduler.run_jobs();
        };
        let thread = thread::Builder::new().name("ae-job".into()).spawn(run);
        Self {
            commands,
            progress,
            thread: thread.expect("cannot start a thread for a blocking job"),
        }
    }

    /// Runs the thread until its job blocks or finishes.
    pub(crate) fn execute(&self, command: Command) -> Progress {
        self.commands.send(command);
        self.progress.receive()
    }

    pub(crate) fn join(self) {
        self.commands.send(Command::Exit);
        // The thread catches the panics of jobs.
        _ = self.thread.join();
    }
}

struct JobScheduler {
    commands: Arc<Handoff<Command>>,
    progress: Arc<Handoff<Progress>>,
    reports: RefCell<Vec<Report>>,
}

impl JobScheduler {
    fn run_jobs(&self) {
        while let Command::Start(job, process, now) = self.commands.receive() {
            // A result that has no loop to go to is dropped here, and its drop may panic.
            let run = || _ = panic::catch_unwind(AssertUnwindSafe(|| job.run()));
            Context::new(&process, self, now).enter(run);
            drop(process);
            self.progress.send(Progress { reports: self.reports.take(), wait: None });
        }
    }
}

impl Scheduler for JobScheduler {
    fn block(&self, context: &Context<'_>, wait: Wait) -> bool {
        self.progress.send(Progress { reports: self.reports.take(), wait: Some(wait) });
        let Command::Resume(now) = self.commands.receive() else {
            unreachable!("a suspended job is only ever resumed")
        };
        context.advance_to(now);
        true
    }

    fn report(&self, process: &Process, report: Report) {
        if matches!(report, Report::Crash(_)) {
            process.mark_dead();
        }
        self.reports.borrow_mut().push(report);
    }
}
