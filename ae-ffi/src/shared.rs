//! The state behind a C loop pointer, and the rules by which threads and callbacks share it.
//!
//! - Every call from C holds the lock, including while it polls, but never while C code runs.
//! - Each call of `aeMain` or `aeProcessEvents` has an [`IterationContext`]. It keeps the core,
//!   ae-core's `EventLoop`, mutably borrowed while a C callback runs. Calls from that callback and
//!   from other threads must reborrow from that borrow, which [`IterationContext::run_callback`]
//!   stores in `innermost_core`.
//! - Contexts therefore exit in LIFO order, even on different threads.
//! - Another thread may free the loop as soon as a call has released its last lock or counter. A
//!   reference argument must be valid until its function returns, so those calls take raw pointers.

use std::cell::{Cell, RefCell, UnsafeCell};
use std::mem;
use std::os::fd::RawFd;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicUsize, compiler_fence};
use std::time::Duration;

use ae_core::{EventLoop, FileId, Handle, Mask};
use libc::{c_int, c_void};
use nix::errno::Errno;

use crate::errno::{to_errno, unwrap_or_set_errno};
use crate::fields::PublicFields;
use crate::lock::Lock;
use crate::thread;
use crate::timer_ids::TimerIds;
use crate::watches::{UnownedFd, Watch, Watches};

pub(crate) type Core = EventLoop<IterationContext>;

/// C's `aeFileProc`.
#[doc(alias = "aeFileProc")]
pub type FileProc = unsafe extern "C" fn(el: *mut Loop, fd: c_int, data: *mut c_void, mask: c_int);

/// C's `aeEventLoop`.
#[doc(alias = "aeEventLoop")]
#[derive(Debug)]
#[repr(C)]
pub struct Loop {
    /// At offset 0, where C programs access them.
    pub(crate) fields: PublicFields,
    /// A forked child replaces it.
    lock: UnsafeCell<Lock>,
    handle: Handle<IterationContext>,
    /// The thread of the innermost context, or else of the last one, or else the creating thread.
    loop_thread_id: AtomicUsize,
    /// The number of `aeStop` calls so far.
    stop_count: AtomicUsize,
    /// The number of `aeStop` calls that have not returned.
    active_stop_count: AtomicUsize,
    /// Incremented by anything that may make a pending file event stale: a change of a watch, a new
    /// context, or the loop's deletion.
    change_count: AtomicUsize,

    // `lock` guards the remaining fields.
    core: NonNull<Core>,
    innermost_core: Cell<NonNull<Core>>,
    /// The thread of each `aeMain` and `aeProcessEvents` call in progress, outermost first.
    context_thread_ids: RefCell<Vec<usize>>,
    /// A deleted loop stays allocated until its last context exits.
    is_deleted: Cell<bool>,
    watches: RefCell<Watches<FileProc>>,
    pub(crate) timers: RefCell<TimerIds>,
}

/// Runs `body` under the lock. On an error, sets `errno` and returns `error_value`.
///
/// # Safety
/// `el` is null or a live loop.
#[inline]
pub(crate) unsafe fn with_loop<T>(
    el: *mut Loop,
    error_value: T,
    body: impl FnOnce(&Loop, &mut Core) -> nix::Result<T>,
) -> T {
    let result = thread::run_in_library(|| {
        if el.is_null() {
            return Err(Errno::EINVAL);
        }
        // SAFETY: the caller guarantees that `el` is live.
        unsafe { Loop::with_lock(el, body) }
    });
    unwrap_or_set_errno(result, error_value)
}

impl Loop {
    pub(crate) fn new(set_size: usize) -> nix::Result<Box<Self>> {
        let mut core = Box::new(Core::new(set_size).map_err(to_errno)?);
        let handle = core.handle();
        let core = NonNull::from(Box::leak(core));

        let fields = PublicFields::default();
        fields.maxfd.set(-1);
        fields.setsize.set(set_size as c_int);

        Ok(Box::new(Self {
            fields,
            lock: UnsafeCell::default(),
            handle,
            loop_thread_id: AtomicUsize::new(thread::current_id()),
            stop_count: AtomicUsize::new(0),
            active_stop_count: AtomicUsize::new(0),
            change_count: AtomicUsize::new(0),
            core,
            innermost_core: Cell::new(core),
            context_thread_ids: RefCell::default(),
            is_deleted: Cell::new(false),
            watches: RefCell::new(Watches::new()),
            timers: RefCell::new(TimerIds::new()),
        }))
    }

    /// # Safety
    /// `el` is from [`Self::new`], it has no active context, and no call with it starts later.
    pub(crate) unsafe fn free(el: *mut Self) {
        // SAFETY: the caller guarantees that `el` is live and otherwise unused. The core is dropped
        // first, because its finalizers read `is_deleted`.
        unsafe {
            // The call that stopped the loop may have taken effect and not yet have returned.
            drop((*el).lock().ticket_lock.lock());
            while (*el).active_stop_count.load(Acquire) != 0 {
                // `aeStop` may run in a signal handler, which cannot use a mutex to wake this thread.
                std::thread::sleep(Duration::from_micros(50));
            }

            drop(Box::from_raw((*el).core.as_ptr()));
            drop(Box::from_raw(el));
        }
    }

    #[inline]
    pub(crate) fn lock(&self) -> &Lock {
        // SAFETY: `lock` is replaced only in a forked child, whose only thread is not using it then.
        unsafe { &*self.lock.get() }
    }

    /// Acquires the lock, bypassing the ticket lock.
    #[inline]
    pub(crate) fn acquire_lock(&self) {
        self.lock().acquire(|| self.handle.wake());
    }

    /// Runs `body`, which must not call C code, under the lock.
    ///
    /// # Safety
    /// `el` is a live loop. Another thread may free it before this returns.
    #[inline]
    pub(crate) unsafe fn with_lock<T>(
        el: *const Self,
        body: impl FnOnce(&Self, &mut Core) -> T,
    ) -> T {
        // SAFETY: the caller guarantees that `el` is live, and `shared` is not used after the release.
        let shared = unsafe { &*el };
        let _ticket_guard = if shared.loop_thread_id.load(Relaxed) == thread::current_id() {
            shared.acquire_lock();
            None
        } else {
            let ticket_guard = shared.lock().ticket_lock.lock();
            shared.lock().acquire_fair(|| shared.handle.wake());
            Some(ticket_guard)
        };

        // SAFETY: this thread holds the lock, and no live borrow derives from `innermost_core`.
        let value = body(shared, unsafe { shared.innermost_core.get().as_mut() });

        // SAFETY: this thread holds the lock.
        unsafe { Lock::release(shared.lock()) };
        value
    }

    /// Runs `body`, which may call C code, in a new innermost context. Returns its value, and whether
    /// the caller must free the loop.
    ///
    /// # Safety
    /// `el` is a live loop.
    #[inline]
    pub(crate) unsafe fn with_context<T>(
        el: *mut Self,
        body: impl FnOnce(&mut Core, &mut IterationContext) -> T,
    ) -> (T, bool) {
        // SAFETY: the caller guarantees that `el` is live.
        let shared = unsafe { &*el };
        let mut context = IterationContext::new(el);

        shared.acquire_lock();
        shared.context_thread_ids.borrow_mut().push(context.thread_id);
        shared.set_loop_thread(context.thread_id);
        shared.increment_change_count();

        let mut outer_core = shared.innermost_core.get();
        // SAFETY: this thread holds the lock, and no live borrow derives from `outer_core`.
        let value = body(unsafe { outer_core.as_mut() }, &mut context);
        shared.innermost_core.set(outer_core);

        let outer_thread_id = {
            let mut thread_ids = shared.context_thread_ids.borrow_mut();
            thread_ids.pop();
            thread_ids.last().copied()
        };
        if let Some(thread_id) = outer_thread_id {
            if thread_id != context.thread_id {
                shared.set_loop_thread(thread_id);
                shared.lock().notify_all();
            }
            if shared.lock().has_waiter() {
                // This context may have consumed the waiter's wake-up, and the outer context may be
                // about to sleep.
                shared.handle.wake();
            }
        }

        let should_free = outer_thread_id.is_none() && shared.is_deleted();
        // SAFETY: this thread holds the lock, and `shared` is not used after the release.
        unsafe { Lock::release(shared.lock()) };
        (value, should_free)
    }

    #[inline]
    fn set_loop_thread(&self, thread_id: usize) {
        if self.loop_thread_id.load(Relaxed) != thread_id {
            // `SeqCst`, so that either `stop` observes the new thread or that thread observes the stop.
            self.loop_thread_id.store(thread_id, SeqCst);
        }
    }

    #[inline]
    pub(crate) fn get_watch(&self, fd: RawFd) -> Option<Watch<FileProc>> {
        self.watches.borrow().get(fd)
    }

    pub(crate) fn update_watches<T>(&self, update: impl FnOnce(&mut Watches<FileProc>) -> T) -> T {
        let mut watches = self.watches.borrow_mut();
        let value = update(&mut watches);
        self.fields.maxfd.set(watches.max_fd());
        self.increment_change_count();
        value
    }

    /// Removes file `id` if its interest is empty. Call it whenever a file's interest shrinks.
    #[inline(never)]
    pub(crate) fn remove_file_if_unwatched(&self, core: &mut Core, id: FileId<UnownedFd>) {
        self.update_watches(|watches| {
            if !core.get_file_events(id).intersects(Mask::BOTH) && core.close_file(id) {
                watches.remove(id);
            }
        });
    }

    /// Makes the kernel drop its reference to every fd. The next poll registers them again.
    pub(crate) fn release_files_until_next_poll(&self, core: &mut Core) -> nix::Result<()> {
        for id in self.watches.borrow().ids() {
            let mask = core.get_file_events(id);
            core.delete_file_event(id, mask);
            core.set_file_events(id, mask).map_err(to_errno)?;
        }
        Ok(())
    }

    /// Does not require the lock.
    #[inline]
    pub(crate) fn change_count(&self) -> usize {
        self.change_count.load(Relaxed)
    }

    #[inline]
    fn increment_change_count(&self) {
        self.change_count.store(self.change_count().wrapping_add(1), Relaxed);
    }

    /// Async-signal-safe.
    ///
    /// # Safety
    /// `el` is a live loop. Another thread may free it before this returns.
    pub(crate) unsafe fn stop(el: *const Self) {
        // SAFETY: the caller guarantees that `el` is live. `free` waits until `active_stop_count` is
        // zero, and the decrement is the last use of `shared`.
        let shared = unsafe { &*el };
        shared.active_stop_count.fetch_add(1, SeqCst);
        shared.fields.stop.store(1, Relaxed);
        shared.stop_count.fetch_add(1, SeqCst);

        // A stop from a callback needs no wake-up: the loop reads `stop_count` before it sleeps, and
        // the wake-up would interrupt a later sleep. Other threads and signal handlers need one.
        if shared.loop_thread_id.load(SeqCst) != thread::current_id() || shared.lock().is_held() {
            shared.handle.wake();
        }
        shared.active_stop_count.fetch_sub(1, Release);
    }

    #[inline]
    pub(crate) fn stop_count(&self) -> usize {
        // A signal handler that calls `stop` after this load must observe the lock as held.
        compiler_fence(SeqCst);
        self.stop_count.load(SeqCst)
    }

    /// Prevents further callbacks and makes every context exit. Returns `true` if there is no
    /// context, in which case the caller must free the loop. Requires the lock.
    pub(crate) fn mark_deleted(&self, core: &mut Core) -> bool {
        self.is_deleted.set(true);
        if self.context_thread_ids.borrow().is_empty() {
            return true;
        }

        self.stop_count.fetch_add(1, SeqCst);
        core.clear_before_sleep();
        core.clear_after_sleep();

        let watches = self.update_watches(|watches| mem::replace(watches, Watches::new()));
        for id in watches.ids() {
            core.close_file(id);
        }

        let timers = self.timers.replace(TimerIds::new());
        for id in timers.into_values() {
            core.delete_time_event(id);
        }
        false
    }

    pub(crate) fn is_deleted(&self) -> bool {
        self.is_deleted.get()
    }

    /// Releases the lock, and discards the contexts and blocked calls of all other threads.
    ///
    /// # Safety
    /// This is the only thread of a forked child, and it acquired the lock before the fork.
    pub(crate) unsafe fn reset_in_child(&self) {
        // SAFETY: the caller guarantees that no other thread exists. The old lock is not dropped,
        // because threads that exist only in the parent hold parts of it.
        unsafe { self.lock.get().write(Lock::default()) };
        self.active_stop_count.store(0, Relaxed);
        self.set_loop_thread(thread::current_id());
        self.context_thread_ids.borrow_mut().retain(|&id| id == thread::current_id());
    }
}

/// The state that the core passes to this crate's handlers, through which they call C code. It is
/// used only under the lock, while the loop is live.
#[derive(Debug)]
pub(crate) struct IterationContext {
    el: *mut Loop,
    thread_id: usize,
    /// The number of file events that were dispatched in batches, which the core's count excludes.
    pub(crate) batched_event_count: usize,
}

impl IterationContext {
    /// The calling thread must be running or freeing `el`.
    #[inline]
    pub(crate) fn new(el: *mut Loop) -> Self {
        Self { el, thread_id: thread::current_id(), batched_event_count: 0 }
    }

    #[inline]
    pub(crate) fn shared(&self) -> &Loop {
        // SAFETY: a loop is not freed before its last context has exited and its core is dropped.
        unsafe { &*self.el }
    }

    /// Runs C code without the lock, so `callback` and other threads may use the loop meanwhile.
    #[inline]
    pub(crate) fn run_callback<T>(
        &self,
        core: &mut Core,
        callback: impl FnOnce(*mut Loop) -> T,
    ) -> T {
        self.release_lock(core);
        let value = thread::run_outside_library(|| callback(self.el));
        self.shared().acquire_lock();
        self.wait_for_nested_contexts();
        value
    }

    /// Like [`Self::run_callback`], for a callback that a sleep may follow. An `aeStop` during
    /// `callback` skips that sleep.
    #[inline]
    pub(crate) fn run_callback_before_sleep(
        &self,
        core: &mut Core,
        callback: impl FnOnce(*mut Loop),
    ) {
        let initial_stop_count = self.shared().stop_count();
        self.run_callback(core, callback);
        if self.shared().stop_count() != initial_stop_count {
            core.stop();
        }
    }

    /// Passes the lock to the thread that waits for it, if any, and reacquires it. Call it before
    /// each iteration, which may sleep with the lock held.
    #[inline]
    pub(crate) fn yield_lock(&self, core: &mut Core) {
        let shared = self.shared();
        if shared.lock().has_waiter() {
            self.release_lock(core);
            shared.lock().acquire_fair(|| shared.handle.wake());
            self.wait_for_nested_contexts();
        }
    }

    /// Stores `core` for the next holder to reborrow, and releases the lock.
    #[inline]
    fn release_lock(&self, core: &mut Core) {
        self.shared().innermost_core.set(NonNull::from(core));
        // SAFETY: this thread holds the lock, and the loop is not freed during an iteration.
        unsafe { Lock::release(self.shared().lock()) };
    }

    /// Waits for the exit of the contexts that other threads entered while the lock was released.
    #[inline]
    fn wait_for_nested_contexts(&self) {
        while self.shared().loop_thread_id.load(Relaxed) != self.thread_id {
            self.shared().lock().wait_for_notification();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::event_loop::{aeCreateEventLoop, aeDeleteEventLoop};

    /// A dangling reference argument has no effect that a sanitizer detects, so the function pointer
    /// types check at compile time that none of these functions takes a reference.
    #[test]
    fn functions_that_can_outlive_the_loop_take_raw_pointers() {
        type Body = fn(&Loop, &mut Core) -> bool;
        let stop: unsafe fn(*const Loop) = Loop::stop;
        let with_lock: unsafe fn(*const Loop, Body) -> bool = Loop::with_lock;
        let release: unsafe fn(*const Lock) = Lock::release;

        let el = aeCreateEventLoop(1);
        // SAFETY: `el` is live until the last call, and this thread holds the lock that it releases.
        unsafe {
            stop(el);
            assert_eq!((*el).stop_count(), 1);
            assert_eq!((*el).active_stop_count.load(Relaxed), 0);

            assert!(with_lock(el, |shared, _| shared.lock().is_held()));

            (*el).acquire_lock();
            release((*el).lock());
            assert!(!(*el).lock().is_held());

            aeDeleteEventLoop(el);
        }
    }
}
