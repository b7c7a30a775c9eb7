//! The `EventLoop` type: its components, construction, fork handling and extensions.

use std::any::{Any, TypeId};
use std::fmt;
use std::os::fd::AsRawFd;

use ae_backend::ApiBackend;

use crate::clock::Clock;
use crate::error::Result;
use crate::files::FileTable;
use crate::iteration::IterationState;
use crate::metrics::MetricsRecorder;
use crate::remote::{Remote, Waker};
use crate::selection::{DefaultBackend, NeedsBackend};
use crate::serial::SerialAllocator;
use crate::timers::Timers;

/// A single-threaded event loop.
///
/// `S` is your state, which [`run`](Self::run) passes to every callback. `B` is the backend.
///
/// Dropping the loop runs the finalizers of the remaining timers and then closes every file that
/// it owns.
pub struct EventLoop<S = (), B: ApiBackend = DefaultBackend> {
    // Each component's fields are private to its module. The other modules use its methods.
    pub(crate) files: FileTable<S, B>,
    pub(crate) timers: Timers<S, B>,
    pub(crate) iteration: IterationState<S, B>,
    pub(crate) remote: Remote<S, B>,
    #[cfg(feature = "signals")]
    pub(crate) signals: crate::signal::Signals<S, B>,
    pub(crate) clock: Clock,
    pub(crate) recorder: MetricsRecorder,
    pub(crate) serials: SerialAllocator,
    extensions: Vec<(TypeId, Box<dyn Any>)>,
    /// Declared last because its drop waits for the jobs, which may be blocked on a resource that
    /// another field owns.
    #[cfg(feature = "jobs")]
    pub(crate) jobs: Option<Box<crate::remote::jobs::Jobs<S, B>>>,
}

impl<S> EventLoop<S> {
    /// Creates a loop on the default backend, for fds whose numbers are below `set_size`.
    ///
    /// Tables grow on demand, so a large `set_size` has no cost. If `set_size` is 0, no file can be
    /// registered, but all other features work.
    ///
    /// # Errors
    /// A system call fails, for example because the process has reached its fd limit.
    pub fn new(set_size: usize) -> Result<Self>
    where
        S: NeedsBackend,
    {
        Self::with_backend(set_size)
    }

    /// Creates a loop on the default backend, for any fd.
    ///
    /// # Errors
    /// As [`new`](Self::new).
    pub fn unbounded() -> Result<Self>
    where
        S: NeedsBackend,
    {
        Self::new(usize::MAX)
    }
}

impl<S, B: ApiBackend> EventLoop<S, B> {
    /// Creates a loop on the backend `B`. A `set_size` of `usize::MAX` means no limit.
    ///
    /// ```
    /// use ae_core::{DefaultBackend, EventLoop};
    ///
    /// let el = EventLoop::<(), DefaultBackend>::with_backend(1024)?;
    /// println!("polling with {}", el.api_name());
    /// # Ok::<(), ae_core::Error>(())
    /// ```
    ///
    /// # Errors
    /// As [`new`](EventLoop::new).
    pub fn with_backend(set_size: usize) -> Result<Self> {
        Self::with_waker(set_size, Waker::new(set_size)?)
    }

    pub(crate) fn with_waker(set_size: usize, waker: Waker) -> Result<Self> {
        let remote = Remote::new(waker);
        Ok(Self {
            files: FileTable::new(set_size, remote.waker().fd().map(|fd| fd.as_raw_fd()))?,
            timers: Timers::new(),
            iteration: IterationState::new(),
            remote,
            #[cfg(feature = "signals")]
            signals: crate::signal::Signals::new(),
            clock: Clock::default(),
            recorder: MetricsRecorder::default(),
            serials: SerialAllocator::default(),
            extensions: Vec::new(),
            #[cfg(feature = "jobs")]
            jobs: None,
        })
    }

    /// Returns the backend's name: `"epoll"`, `"kqueue"`, `"evport"`, `"select"` or `"uring"`.
    #[must_use]
    pub fn api_name(&self) -> &'static str {
        B::NAME
    }

    /// Recreates the loop's kernel state in a forked child. In any other process it does nothing.
    ///
    /// The child inherits files, timers, hooks and handles; watched child processes and blocking jobs
    /// remain with the parent. Running the loop or registering a file calls this automatically. A child
    /// that only closes files or drops the loop does not need the call, and does not affect the parent.
    ///
    /// The child must not use a loop that another thread was running or sending to during the fork.
    ///
    /// # Errors
    /// A system call fails, for example because the process has reached its fd limit.
    pub fn after_fork(&mut self) -> Result<()> {
        if self.files.is_inherited() { self.reinit_after_fork() } else { Ok(()) }
    }

    #[cold]
    fn reinit_after_fork(&mut self) -> Result<()> {
        self.remote.reinit_after_fork()?;
        self.files.reinit_after_fork()?;
        #[cfg(feature = "signals")]
        self.clear_children();
        Ok(())
    }

    /// For libraries: returns this loop's instance of `T`, which is created on first use and dropped with
    /// the loop.
    ///
    /// A library cannot access the application's state, but every callback receives the loop. Use a
    /// private type, so that no other code can access the value.
    ///
    /// ```
    /// #[derive(Default)]
    /// struct RequestCount(u64);
    ///
    /// let mut el = ae_core::EventLoop::<()>::unbounded()?;
    /// el.extension::<RequestCount>().0 += 1;
    /// assert_eq!(el.extension::<RequestCount>().0, 1);
    /// # Ok::<(), ae_core::Error>(())
    /// ```
    #[inline(always)]
    pub fn extension<T: Any + Default>(&mut self) -> &mut T {
        let existing_index = self.extensions.iter().position(|(id, _)| *id == TypeId::of::<T>());
        let index = existing_index.unwrap_or_else(|| self.add_extension::<T>());
        // SAFETY: the entry has the `TypeId` of `T`. A checked downcast would be most of this call's cost.
        unsafe { &mut *std::ptr::from_mut(&mut *self.extensions[index].1).cast::<T>() }
    }

    #[cold]
    fn add_extension<T: Any + Default>(&mut self) -> usize {
        self.extensions.push((TypeId::of::<T>(), Box::<T>::default()));
        self.extensions.len() - 1
    }

    /// As [`extension`](Self::extension), but takes `&self`, and returns `None` if the value has not
    /// been created.
    #[must_use]
    pub fn get_extension<T: Any>(&self) -> Option<&T> {
        let (_, value) = self.extensions.iter().find(|(id, _)| *id == TypeId::of::<T>())?;
        value.downcast_ref()
    }
}

impl<S, B: ApiBackend> Drop for EventLoop<S, B> {
    fn drop(&mut self) {
        self.finalize_all_timers();
    }
}

impl<S, B: ApiBackend> fmt::Debug for EventLoop<S, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EventLoop")
            .field("backend", &B::NAME)
            .field("set_size", &self.set_size())
            .field("files", &self.files.count())
            .field("timers", &self.timers.count())
            .finish_non_exhaustive()
    }
}
