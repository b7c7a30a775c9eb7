//! The owner of running workers.

use std::time::Duration;
use std::{fmt, io, mem, panic, thread};

use ae_core::{ApiBackend, DefaultBackend, Handle};

use super::acceptor::Acceptor;
use super::control::Stopper;
use super::loop_thread::{LoopThread, RunResult};
use crate::driver::Deadline;
use crate::system::Address;

/// Threads that serve the same addresses, each with its own loop, state and [`Service`](crate::Service).
///
/// Dropping it stops the workers with [`shutdown_after_output`](crate::Net::shutdown_after_output), and joins their
/// threads.
///
/// ```
/// use std::time::Duration;
///
/// use ae_core::EventLoop;
/// use ae_net::{Net, Service, Workers};
///
/// let workers = Workers::start("127.0.0.1:0", 4, |_: &mut EventLoop<u64>, _index| {
///     let echo = Service::new(|el, total, conn, input| {
///         *total += input.len() as u64;
///         el.send(conn, input);
///         input.len()
///     });
///     Ok((0, echo))
/// })?;
/// println!("listening on {}", workers.address());
/// workers.stop(Duration::from_secs(5))?;
/// # Ok::<(), std::io::Error>(())
/// ```
#[must_use = "dropping it stops the threads"]
#[doc(alias("multi_thread", "thread_per_core"))]
pub struct Workers<S: 'static = (), B: ApiBackend = DefaultBackend> {
    pub(super) addresses: Vec<Address>,
    pub(super) acceptor: Option<LoopThread<Acceptor, B>>,
    pub(super) workers: Vec<LoopThread<S, B>>,
    stopper: Stopper,
}

impl<S: 'static, B: ApiBackend> Workers<S, B> {
    /// Creates a value without threads, to which the builder adds them.
    pub(super) fn new(stopper: Stopper) -> Self {
        Self { addresses: Vec::new(), acceptor: None, workers: Vec::new(), stopper }
    }

    /// Calls `callback` with the index of each worker that exits, on that worker's thread, and immediately for those
    /// that have already exited. [`stop`](Self::stop) then reports the cause.
    ///
    /// ```no_run
    /// # let workers: ae_net::Workers = unreachable!();
    /// let (exit_sender, exit_receiver) = std::sync::mpsc::channel();
    /// workers.on_worker_end(move |index| _ = exit_sender.send(index));
    /// eprintln!("worker {} has exited", exit_receiver.recv().unwrap());
    /// workers.stop(std::time::Duration::from_secs(5))?;
    /// # Ok::<(), std::io::Error>(())
    /// ```
    #[doc(alias = "on_worker_exit")]
    pub fn on_worker_end(&self, callback: impl Fn(usize) + Send + 'static) {
        self.stopper.on_exit(callback);
    }

    /// Returns the first listen address. After a bind to port 0, it has the port that the system assigned.
    #[must_use]
    #[doc(alias = "local_addr")]
    pub fn address(&self) -> &Address {
        &self.addresses[0]
    }

    /// Returns all listen addresses, in the order in which they were added. A host name may resolve to several.
    #[must_use]
    pub fn addresses(&self) -> &[Address] {
        &self.addresses
    }

    /// Returns a stop handle, which requests a shutdown without waiting, for example from a signal callback.
    #[must_use]
    #[doc(alias = "stop_handle")]
    pub fn stopper(&self) -> Stopper {
        self.stopper.clone()
    }

    /// Returns the handle of each worker's loop, in index order.
    pub fn handles(&self) -> impl ExactSizeIterator<Item = &Handle<S, B>> {
        self.workers.iter().map(|worker| &worker.handle)
    }

    /// Stops listening, begins a [graceful shutdown](crate::Net::shutdown) of every loop, and joins the threads.
    ///
    /// # Errors
    /// The first error with which a loop exited.
    ///
    /// # Panics
    /// A loop exited with a panic, which this method propagates.
    #[doc(alias("graceful_shutdown", "graceful shutdown"))]
    pub fn stop(self, grace_period: Duration) -> io::Result<()> {
        self.stopper.stop(grace_period);
        self.join()
    }

    /// Waits until every worker has exited, for example after [`Stopper::stop`].
    ///
    /// # Errors
    /// As [`stop`](Self::stop).
    ///
    /// # Panics
    /// As [`stop`](Self::stop).
    pub fn join(mut self) -> io::Result<()> {
        let results: thread::Result<Vec<_>> = self.join_all().into_iter().collect();
        match results {
            Ok(loop_results) => loop_results.into_iter().collect(),
            Err(payload) => panic::resume_unwind(payload),
        }
    }

    fn join_all(&mut self) -> Vec<RunResult> {
        // The acceptor exits after a stop request, after the last worker, or with an error.
        let acceptor_result = self.acceptor.take().map(|acceptor| (acceptor.join)());
        if !matches!(acceptor_result, Some(Ok(Ok(())))) {
            self.stopper.request_stop(Deadline::AfterOutput);
        }
        let workers = mem::take(&mut self.workers).into_iter();
        workers.map(|worker| (worker.join)()).chain(acceptor_result).collect()
    }
}

impl<S: 'static, B: ApiBackend> Drop for Workers<S, B> {
    fn drop(&mut self) {
        self.stopper.request_stop(Deadline::AfterOutput);
        self.join_all();
        self.stopper.clear_subscribers();
    }
}

impl<S: 'static, B: ApiBackend> fmt::Debug for Workers<S, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Workers")
            .field("addresses", &self.addresses)
            .field("threads", &self.workers.len())
            .finish()
    }
}
