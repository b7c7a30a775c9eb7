//! Detects kernel state and threads that belong to a parent process.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

/// The number of forks between the initial process and this one. Unlike the pid, it can be read without
/// a system call.
static FORK_COUNT: AtomicUsize = AtomicUsize::new(0);

/// The fork count at the time a resource was created.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ForkGeneration(usize);

impl ForkGeneration {
    pub(crate) fn current() -> Self {
        extern "C" fn count_fork() {
            FORK_COUNT.fetch_add(1, Ordering::Relaxed);
        }

        // SAFETY: the handler does one atomic addition, which is safe in a forked child.
        static ATFORK_RESULT: LazyLock<i32> =
            LazyLock::new(|| unsafe { libc::pthread_atfork(None, None, Some(count_fork)) });
        assert_eq!(*ATFORK_RESULT, 0, "pthread_atfork failed: out of memory");

        Self(FORK_COUNT.load(Ordering::Relaxed))
    }

    /// Returns `true` if the resource was created in an ancestor of this process.
    #[inline]
    pub(crate) fn is_inherited(self) -> bool {
        self.0 != FORK_COUNT.load(Ordering::Relaxed)
    }
}
