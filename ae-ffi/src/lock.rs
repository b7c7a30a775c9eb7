//! The lock of a loop: a standard mutex, with two rules that make it fair.
//!
//! - Threads other than the loop thread first acquire a [`TicketLock`], so the loop thread contends
//!   with at most one of them.
//! - A thread that waits for the mutex holds a turnstile. The mutex holder must pass the turnstile
//!   before its next call or iteration, so it cannot starve the waiter.
//!
//! `parking_lot` has a fair mutex, but stores its waiters in a global table that a forked child
//! cannot reset. All state of this lock is in one value, which the child replaces.

use std::cell::Cell;
use std::mem;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use crate::ticket_lock::TicketLock;

/// It must not be moved or dropped while it is held, and only its holder may release it.
#[derive(Default)]
pub(crate) struct Lock {
    mutex: Mutex<()>,
    /// Stored here because the holder may release the lock in a much deeper stack frame.
    guard: Cell<Option<MutexGuard<'static, ()>>>,
    is_held: AtomicBool,
    turnstile: Mutex<()>,
    /// Whether a thread holds `turnstile` and waits for `mutex`.
    has_waiter: AtomicBool,
    condvar: Condvar,
    /// Orders the threads that do not run the loop.
    pub(crate) ticket_lock: TicketLock,
}

impl Lock {
    /// Acquires the lock, ahead of any waiter if the mutex is unlocked.
    #[inline]
    pub(crate) fn acquire(&self, wake_holder: impl FnOnce()) {
        match self.mutex.try_lock() {
            Ok(guard) => self.store_guard(guard),
            Err(_) => self.acquire_fair(wake_holder),
        }
    }

    /// Acquires the lock after any thread that already waits for it. The holder may be blocked in a
    /// poll, so `wake_holder` is called before waiting for the mutex.
    #[cold]
    pub(crate) fn acquire_fair(&self, wake_holder: impl FnOnce()) {
        let _turnstile = self.turnstile.lock();
        let guard = self.mutex.try_lock().unwrap_or_else(|_| {
            self.has_waiter.store(true, Relaxed);
            wake_holder();
            let guard = self.mutex.lock().unwrap_or_else(PoisonError::into_inner);
            self.has_waiter.store(false, Relaxed);
            guard
        });
        self.store_guard(guard);
    }

    /// # Safety
    /// The calling thread holds `lock`. The next holder may free it before this returns, so it must
    /// not be a reference argument of any call in progress, unless something else keeps it allocated.
    #[inline]
    pub(crate) unsafe fn release(lock: *const Self) {
        // SAFETY: `lock` is valid while it is held, which is until `_guard` is dropped.
        let _guard = unsafe {
            (*lock).is_held.store(false, Relaxed);
            (*lock).guard.take()
        };
    }

    /// Releases the lock until [`Self::notify_all`] is called. It may also return spuriously.
    pub(crate) fn wait_for_notification(&self) {
        let guard = self.guard.take().expect("the calling thread holds the lock");
        let guard = self.condvar.wait(guard).unwrap_or_else(PoisonError::into_inner);
        self.store_guard(guard);
    }

    pub(crate) fn notify_all(&self) {
        self.condvar.notify_all();
    }

    /// Exact in a signal handler that has interrupted the holder, and only a hint in other threads.
    pub(crate) fn is_held(&self) -> bool {
        self.is_held.load(Relaxed)
    }

    /// Exact for a holder that has received the waiter's wake-up.
    #[inline]
    pub(crate) fn has_waiter(&self) -> bool {
        self.has_waiter.load(Relaxed)
    }

    #[inline]
    fn store_guard(&self, guard: MutexGuard<'_, ()>) {
        // SAFETY: the mutex is not moved or dropped while it is held.
        let guard = unsafe { mem::transmute::<MutexGuard<'_, ()>, MutexGuard<'static, ()>>(guard) };
        self.guard.set(Some(guard));
        self.is_held.store(true, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::thread;

    use super::*;

    struct SyncLock(Lock);

    // SAFETY: only the holder accesses `guard`.
    unsafe impl Sync for SyncLock {}

    fn release_lock(lock: &Lock) {
        // SAFETY: the calling thread holds `lock`, which outlives the test's threads.
        unsafe { Lock::release(lock) };
    }

    #[test]
    fn acquire_fair_does_not_overtake_a_waiter() {
        let sync_lock = &SyncLock(Lock::default());
        let lock = &sync_lock.0;
        let has_waiter_acquired = &AtomicBool::new(false);

        for _ in 0..100 {
            let (wake_sender, wake_receiver) = mpsc::channel();
            lock.acquire(|| unreachable!("the lock has no holder to wake"));

            thread::scope(|scope| {
                scope.spawn(move || {
                    let SyncLock(lock) = sync_lock;
                    lock.acquire(|| wake_sender.send(()).unwrap());
                    has_waiter_acquired.store(true, Relaxed);
                    release_lock(lock);
                });

                wake_receiver.recv().unwrap();
                let had_waiter = lock.has_waiter();
                release_lock(lock);

                lock.acquire_fair(|| {});
                let did_waiter_acquire_first = has_waiter_acquired.swap(false, Relaxed);
                release_lock(lock);

                assert!(had_waiter);
                assert!(did_waiter_acquire_first);
                assert!(!lock.has_waiter());
            });
        }
    }
}
