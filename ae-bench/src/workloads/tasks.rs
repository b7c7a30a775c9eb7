//! The workloads on async tasks. Every runtime runs the same futures.

use std::cell::{Cell, RefCell};
use std::future::{pending, poll_fn};
use std::net::TcpStream;
use std::rc::Rc;
use std::task::{Poll, Waker};
use std::time::Duration;

use anyhow::{Result, ensure};

use super::scale::Scale;
use super::servers::{ServerJob, ServerScenario};
use crate::sample::{Sample, measure_time};

/// The length of each task's read buffer.
pub(crate) const TASK_BUFFER_LEN: usize = 4096;

pub(crate) const MESSAGE_LEN: usize = 64;

/// A single-threaded executor.
pub(crate) trait Runtime: Sized + 'static {
    fn new() -> Result<Self>;

    /// Spawns `future` as an ordinary task, and runs until it completes.
    fn run(&mut self, future: impl Future<Output = ()> + 'static) -> Result<()>;

    /// Spawns `future` as a detached task. It must be called from within a task.
    fn spawn(future: impl Future<Output = ()> + 'static);

    /// Returns `true` if `future` completes within `duration`.
    fn timeout(duration: Duration, future: impl Future<Output = ()>) -> impl Future<Output = bool>;

    /// Spawns a task that echoes the input of `socket`, which is non-blocking, and adds the number of
    /// echoed bytes to `counter`.
    fn spawn_echo_task(
        &mut self,
        socket: TcpStream,
        write_mode: WriteMode,
        counter: Rc<CompletionCounter>,
    ) -> Result<()>;
}

/// How an echo task writes the bytes of one read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WriteMode {
    /// One write for all bytes.
    Single,
    /// One write per message.
    PerMessage,
    /// One write per message to the runtime's buffered writer, which is flushed after each read.
    PerMessageBuffered,
}

impl WriteMode {
    /// Splits `bytes` into one chunk per write.
    pub(crate) fn split_chunks(self, bytes: &[u8]) -> std::slice::Chunks<'_, u8> {
        bytes.chunks(if self == Self::Single { TASK_BUFFER_LEN } else { MESSAGE_LEN })
    }
}

/// An auto-reset event for a single waiting task.
#[derive(Default)]
pub(super) struct Notifier {
    is_notified: Cell<bool>,
    waker: RefCell<Option<Waker>>,
}

impl Notifier {
    pub(super) fn notify(&self) {
        self.is_notified.set(true);
        if let Some(waker) = &*self.waker.borrow() {
            waker.wake_by_ref();
        }
    }

    /// Waits for a notification, and consumes it.
    pub(super) fn notified(&self) -> impl Future<Output = ()> {
        poll_fn(|cx| {
            if self.is_notified.take() {
                return Poll::Ready(());
            }
            let mut waker = self.waker.borrow_mut();
            waker.get_or_insert_with(|| cx.waker().clone()).clone_from(cx.waker());
            Poll::Pending
        })
    }
}

/// Counts completed operations or bytes, and wakes the waiting task at `target_count`.
#[derive(Default)]
pub(crate) struct CompletionCounter {
    completed_count: Cell<usize>,
    target_count: Cell<usize>,
    target_reached: Notifier,
}

impl CompletionCounter {
    pub(crate) fn record_completions(&self, count: usize) {
        self.completed_count.update(|completed_count| completed_count + count);
        if self.completed_count.get() == self.target_count.get() {
            self.target_reached.notify();
        }
    }

    /// Increases `target_count` by `count`, and waits until it is reached.
    async fn wait_for_completions(&self, count: usize) {
        self.target_count.update(|target_count| target_count + count);
        while self.completed_count.get() < self.target_count.get() {
            self.target_reached.notified().await;
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum TaskScenario {
    Spawn,
    Wake { has_timeout: bool },
    Echo { pipeline_depth: usize, write_mode: WriteMode },
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct TaskJob {
    pub(super) scenario: TaskScenario,
    pub(super) scale: Scale,
}

impl TaskJob {
    /// Runs the echo workload `job` with tasks, for a runtime that has no file-event API.
    #[cfg(feature = "peers")]
    pub(crate) fn sample_server_job<R: Runtime>(job: &ServerJob) -> Result<Sample> {
        let ServerScenario::Echo { message_len: MESSAGE_LEN, pipeline_depth } = job.scenario else {
            let reason = "the adapter supports only echo with 64-byte messages";
            return Err(crate::sample::create_skip_error(reason));
        };
        let scenario = TaskScenario::Echo { pipeline_depth, write_mode: WriteMode::Single };
        Self { scenario, scale: job.scale }.sample::<R>()
    }

    pub(crate) fn sample<R: Runtime>(&self) -> Result<Sample> {
        let task_count = self.scale.size;
        let pass_count = self.scale.count_passes(100_000);
        let mut runtime = R::new()?;
        let counter = Rc::new(CompletionCounter::default());

        match self.scenario {
            TaskScenario::Spawn => {
                let shared_counter = Rc::clone(&counter);
                let spawn_tasks = move || {
                    for _ in 0..task_count {
                        let counter = Rc::clone(&shared_counter);
                        R::spawn(async move { counter.record_completions(1) });
                    }
                };

                let elapsed =
                    measure_passes(&mut runtime, &counter, pass_count, task_count, spawn_tasks)?;
                Ok(Sample::from_elapsed(pass_count * task_count, elapsed))
            }
            TaskScenario::Wake { has_timeout } => {
                let notifiers: Vec<Rc<Notifier>> = (0..task_count).map(|_| Rc::default()).collect();
                let task_notifiers = notifiers.clone();
                let shared_counter = Rc::clone(&counter);
                runtime.run(async move {
                    for notifier in task_notifiers {
                        let counter = Rc::clone(&shared_counter);
                        R::spawn(count_notifications::<R>(notifier, counter, has_timeout));
                    }
                })?;
                let wake_tasks = move || {
                    for notifier in &notifiers {
                        notifier.notify();
                    }
                };

                let elapsed =
                    measure_passes(&mut runtime, &counter, pass_count, task_count, wake_tasks)?;
                // The task that calls `wake_tasks` is also woken once per pass.
                Ok(Sample::from_elapsed(pass_count * (task_count + 1), elapsed))
            }
            TaskScenario::Echo { pipeline_depth, write_mode } => {
                self.measure_echo(&mut runtime, counter, pipeline_depth, write_mode)
            }
        }
    }

    fn measure_echo<R: Runtime>(
        &self,
        runtime: &mut R,
        counter: Rc<CompletionCounter>,
        pipeline_depth: usize,
        write_mode: WriteMode,
    ) -> Result<Sample> {
        // Each sample opens new connections, because a read that a runtime has submitted to the kernel
        // can outlive that runtime.
        let scenario = ServerScenario::Echo { message_len: MESSAGE_LEN, pipeline_depth };
        let job = ServerJob::new(scenario, self.scale)?;
        for socket in job.clone_server_sockets()? {
            runtime.spawn_echo_task(socket, write_mode, Rc::clone(&counter))?;
        }

        let sample = job.measure_echo(MESSAGE_LEN, pipeline_depth, |byte_count| {
            let counter = Rc::clone(&counter);
            runtime.run(async move { counter.wait_for_completions(byte_count).await })
        })?;

        // Dropping a monoio runtime leaks the sockets of its pending tasks, so the tasks exit first.
        drop(job);
        runtime.run(async move {
            while Rc::strong_count(&counter) > 1 {
                R::timeout(Duration::from_millis(1), pending()).await;
            }
        })?;
        Ok(sample)
    }
}

async fn count_notifications<R: Runtime>(
    notifier: Rc<Notifier>,
    counter: Rc<CompletionCounter>,
    has_timeout: bool,
) {
    loop {
        if has_timeout {
            let is_notified = R::timeout(Duration::from_secs(60), notifier.notified()).await;
            assert!(is_notified, "no notification within the timeout of 60 s");
        } else {
            notifier.notified().await;
        }
        counter.record_completions(1);
    }
}

/// Measures `pass_count` passes, after one warm-up pass. In each pass, `start_operations` starts
/// `operations_per_pass` operations, which report their completion to `counter`.
fn measure_passes(
    runtime: &mut impl Runtime,
    counter: &Rc<CompletionCounter>,
    pass_count: usize,
    operations_per_pass: usize,
    start_operations: impl Fn() + 'static,
) -> Result<Duration> {
    let start_operations = Rc::new(start_operations);
    let mut run_passes = |pass_count: usize| {
        let start_operations = Rc::clone(&start_operations);
        let counter = Rc::clone(counter);
        runtime.run(async move {
            for _ in 0..pass_count {
                start_operations();
                counter.wait_for_completions(operations_per_pass).await;
            }
        })
    };

    run_passes(1)?;
    let elapsed = measure_time(|| run_passes(pass_count))?;

    let completed_count = counter.completed_count.get();
    let expected_count = (pass_count + 1) * operations_per_pass;
    ensure!(
        completed_count == expected_count,
        "{completed_count} operations completed, expected {expected_count}"
    );
    Ok(elapsed)
}
