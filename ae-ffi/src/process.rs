//! The fork and exit handlers, which apply to every loop in the process.
//!
//! Each loop's lock is held across a fork, so that the child's loops are consistent and unlocked.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::mem::ManuallyDrop;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use nix::errno::Errno;

use crate::files::IS_URING;
use crate::lock::Lock;
use crate::shared::Loop;
use crate::thread;

struct LoopRegistry(BTreeSet<*mut Loop>);

// SAFETY: any thread may lock a loop.
unsafe impl Send for LoopRegistry {}

impl LoopRegistry {
    fn lock() -> MutexGuard<'static, Self> {
        static REGISTRY: Mutex<LoopRegistry> = Mutex::new(LoopRegistry(BTreeSet::new()));
        REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn iter(&self) -> impl Iterator<Item = &Loop> {
        // SAFETY: a loop is live while it is registered.
        self.0.iter().map(|&el| unsafe { &*el })
    }
}

thread_local! {
    /// The registry's guard during a fork. It has no destructor, so that an exiting thread can fork.
    static FORK_GUARD: Cell<Option<ManuallyDrop<MutexGuard<'static, LoopRegistry>>>> =
        const { Cell::new(None) };
}

/// Registers `el` with the fork and exit handlers, and installs those on first use.
///
/// # Safety
/// `el` stays live until [`unregister_loop`] is called with it.
pub(crate) unsafe fn register_loop(el: *mut Loop) -> nix::Result<()> {
    // SAFETY: in the child, the fork handler only stores to memory and unlocks what its thread holds.
    static INSTALL_STATUS: LazyLock<i32> = LazyLock::new(|| unsafe {
        if IS_URING && libc::atexit(release_files_at_exit) != 0 {
            return libc::ENOMEM;
        }
        libc::pthread_atfork(Some(lock_before_fork), Some(unlock_in_parent), Some(unlock_in_child))
    });

    if *INSTALL_STATUS != 0 {
        return Err(Errno::from_raw(*INSTALL_STATUS));
    }
    LoopRegistry::lock().0.insert(el);
    Ok(())
}

pub(crate) fn unregister_loop(el: *mut Loop) {
    LoopRegistry::lock().0.remove(&el);
}

/// io_uring keeps polled files open, and the kernel destroys an exited process's ring asynchronously.
/// Without this handler, a server's listener would keep accepting connections after the exit, and a
/// restart would fail to bind its port.
extern "C" fn release_files_at_exit() {
    _ = thread::run_in_library(|| {
        for el in LoopRegistry::lock().iter() {
            // SAFETY: no loop is freed while the registry is locked.
            _ = unsafe { Loop::with_lock(el, Loop::release_files_until_next_poll) };
        }
        Ok(())
    });
}

extern "C" fn lock_before_fork() {
    // A signal handler that has interrupted the library may hold any lock, so it forks without them.
    if thread::enter_library().is_err() {
        return;
    }

    let registry = LoopRegistry::lock();
    for el in registry.iter() {
        el.acquire_lock();
    }
    FORK_GUARD.set(Some(ManuallyDrop::new(registry)));
}

extern "C" fn unlock_in_parent() {
    // SAFETY: `lock_before_fork` acquired each lock, and no loop is freed while the registry is
    // locked.
    unlock_after_fork(|el| unsafe { Lock::release(el.lock()) });
}

extern "C" fn unlock_in_child() {
    // SAFETY: this runs in the child, and only if `lock_before_fork` acquired the locks.
    unlock_after_fork(|el| unsafe { el.reset_in_child() });
}

fn unlock_after_fork(unlock_loop: fn(&Loop)) {
    let Some(guard) = FORK_GUARD.take() else { return };

    let registry = ManuallyDrop::into_inner(guard);
    for el in registry.iter() {
        unlock_loop(el);
    }
    drop(registry);
    thread::leave_library();
}

#[test]
fn deleted_loop_is_removed_from_the_registry() {
    let el = crate::event_loop::aeCreateEventLoop(1);
    assert!(LoopRegistry::lock().0.contains(&el));

    // SAFETY: `el` is live, and is not dereferenced again.
    unsafe { crate::event_loop::aeDeleteEventLoop(el) };
    assert!(!LoopRegistry::lock().0.contains(&el));
}
