//! Identifies the calling thread, and detects re-entry into the library from a signal handler.

use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::compiler_fence;

use nix::errno::Errno;

thread_local! {
    /// Whether this thread may hold one of the library's locks, or a ticket for one.
    static IS_IN_LIBRARY: Cell<bool> = const { Cell::new(false) };
}

/// Returns an id that is unique among live threads and unchanged by a fork. Async-signal-safe.
#[inline]
pub(crate) fn current_id() -> usize {
    // SAFETY: `pthread_self` has no preconditions.
    unsafe { libc::pthread_self() as usize }
}

/// Call it before acquiring any lock. Fails with `EDEADLK` in a signal handler that has interrupted
/// the library, where the thread would deadlock on its own lock.
#[inline]
pub(crate) fn enter_library() -> nix::Result<()> {
    let was_in_library = IS_IN_LIBRARY.replace(true);
    compiler_fence(SeqCst);
    if was_in_library { Err(Errno::EDEADLK) } else { Ok(()) }
}

/// Call it after releasing the last lock.
#[inline]
pub(crate) fn leave_library() {
    compiler_fence(SeqCst);
    IS_IN_LIBRARY.set(false);
}

/// Runs `body` between [`enter_library`] and [`leave_library`].
#[inline]
pub(crate) fn run_in_library<T>(body: impl FnOnce() -> nix::Result<T>) -> nix::Result<T> {
    enter_library()?;
    let result = body();
    leave_library();
    result
}

/// Leaves the library for the duration of `callback`, which runs C code that may re-enter it.
#[inline]
pub(crate) fn run_outside_library<T>(callback: impl FnOnce() -> T) -> T {
    leave_library();
    let value = callback();
    IS_IN_LIBRARY.set(true);
    compiler_fence(SeqCst);
    value
}
