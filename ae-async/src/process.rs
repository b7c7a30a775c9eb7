//! Blocking jobs, signals and child processes.

use std::io;
use std::process::{Child, ExitStatus};
use std::sync::Arc;

use ae_core::signal::{ChildId, SignalId};
use async_channel::Receiver;

use crate::context::current::{self, LoopAccessError};
use crate::context::interface::{JobOutput, LoopHandle};

/// Starts `work` on another thread, as [`EventLoop::spawn_blocking`](ae_core::EventLoop::spawn_blocking) does.
///
/// ```
/// ae_async::run(async {
///     let root = ae_async::spawn_blocking(|| std::fs::metadata("/")).await??;
///     assert!(root.is_dir());
///     std::io::Result::Ok(())
/// })?;
/// # Ok::<(), std::io::Error>(())
/// ```
///
/// # Cancel safety
/// The job is submitted by this call, not by the first poll. Dropping the future does not cancel it: `work` runs to
/// completion, and its result is discarded.
///
/// # Errors
/// `work` panics or is not run, and the error holds a [`JobError`](ae_core::JobError). Or this is called
/// outside a task.
pub fn spawn_blocking<T: Send + 'static, F: FnOnce() -> T + Send + 'static>(
    work: F,
) -> impl Future<Output = io::Result<T>> + Send + use<T, F> {
    let (sender, receiver) = async_channel::bounded(1);
    let work = Box::new(|| -> JobOutput { Box::new(work()) });
    let spawn_result = current::with_loop(|el| el.spawn_blocking(work, sender));
    async move {
        spawn_result?;
        let job_result = receiver.recv().await.map_err(|_| LoopAccessError)?;
        let output = job_result?;
        Ok(*output.downcast().expect("the job's output is a `T`"))
    }
}

/// Watches `signal` from this call until the watch is dropped.
///
/// ```no_run
/// ae_async::run(async {
///     ae_async::watch_signal(ae_core::signal::SIGINT)?.raised().await
/// })?;
/// # Ok::<(), std::io::Error>(())
/// ```
///
/// # Errors
/// `signal` cannot be watched, or this is called outside a task.
#[doc(alias = "ctrl_c")]
pub fn watch_signal(signal: i32) -> io::Result<SignalWatch> {
    let (sender, receiver) = async_channel::bounded(1);
    let (loop_handle, id) = current::open_resource(|el| el.watch_signal(signal, sender))?;
    Ok(SignalWatch { loop_handle, id, receiver })
}

/// A signal listener, created by [`watch_signal`].
#[derive(Debug)]
#[must_use]
pub struct SignalWatch {
    loop_handle: Arc<LoopHandle>,
    id: SignalId,
    receiver: Receiver<()>,
}

impl SignalWatch {
    /// Waits until the signal has been received since the last call. Several deliveries are coalesced into one.
    ///
    /// # Cancel safety
    /// It is cancel safe: a cancelled call has consumed no signal.
    ///
    /// # Errors
    /// It is awaited outside the tasks of the watch's loop.
    #[doc(alias = "recv")]
    pub async fn raised(&self) -> io::Result<()> {
        self.loop_handle.wait_for(self.receiver.recv()).await?.map_err(|_| LoopAccessError)?;
        Ok(())
    }
}

impl Drop for SignalWatch {
    fn drop(&mut self) {
        let id = self.id;
        self.loop_handle.run_or_post(move |el| el.unwatch_signal(id));
    }
}

/// Takes ownership of `child`. The loop reaps the process when it exits, even if the watch has been dropped.
///
/// ```
/// ae_async::run(async {
///     let child = std::process::Command::new("true").spawn()?;
///     assert!(ae_async::watch_child(child)?.exit().await?.success());
///     std::io::Result::Ok(())
/// })?;
/// # Ok::<(), std::io::Error>(())
/// ```
///
/// # Errors
/// As [`EventLoop::watch_child`](ae_core::EventLoop::watch_child), or this is called outside a task.
pub fn watch_child(child: Child) -> io::Result<ChildWatch> {
    let (sender, receiver) = async_channel::bounded(1);
    let (loop_handle, id) = current::open_resource(|el| el.watch_child(child, sender))?;
    Ok(ChildWatch { loop_handle, id, receiver, status: None })
}

/// A child process, registered by [`watch_child`].
#[derive(Debug)]
pub struct ChildWatch {
    loop_handle: Arc<LoopHandle>,
    id: ChildId,
    receiver: Receiver<io::Result<ExitStatus>>,
    status: Option<ExitStatus>,
}

impl ChildWatch {
    /// Waits until the child has exited, and returns its status. Later calls return the same status.
    ///
    /// # Cancel safety
    /// It is cancel safe: the child is not signalled, and a later call returns its status.
    ///
    /// # Errors
    /// Other code has reaped the child, or this is awaited outside the tasks of the watch's loop.
    #[doc(alias = "wait")]
    pub async fn exit(&mut self) -> io::Result<ExitStatus> {
        if let Some(status) = self.status {
            return Ok(self.loop_handle.wait_for(async { status }).await?);
        }
        let Ok(result) = self.loop_handle.wait_for(self.receiver.recv()).await? else {
            return Err(io::Error::other("other code has reaped the child"));
        };
        let status = result?;
        self.status = Some(status);
        Ok(status)
    }

    /// Sends `signal` to the child, and never to another process that has reused its pid.
    ///
    /// # Errors
    /// The child has exited, the system call fails, or this is called outside the tasks of the watch's loop.
    #[doc(alias = "kill")]
    pub fn signal(&self, signal: i32) -> io::Result<()> {
        self.loop_handle.with(|el| el.signal_child(self.id, signal))?
    }
}
