//! The C functions that create, run, stop and free a loop.

use std::io::{self, Write};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use ae_core::{ApiBackend, DefaultBackend, Flags};
use libc::{c_char, c_int};
use nix::errno::Errno;

use crate::errno::{AE_ERR, AE_OK, to_errno, unwrap_or_set_errno};
use crate::shared::{Core, IterationContext, Loop, with_loop};
use crate::{process, thread};

/// C's `aeBeforeSleepProc`.
#[doc(alias = "aeBeforeSleepProc")]
pub type SleepProc = unsafe extern "C" fn(el: *mut Loop);

fn validate_set_size(set_size: c_int) -> nix::Result<usize> {
    usize::try_from(set_size).map_err(|_| Errno::EINVAL)
}

/// # Safety
/// The requirements of [`Loop::free`] apply.
#[cold]
unsafe fn free_loop(el: *mut Loop) {
    process::unregister_loop(el);
    // SAFETY: the caller upholds the requirements, and the fork handlers cannot reach `el`.
    unsafe { Loop::free(el) };
}

/// Runs `body` in a new iteration context, then frees the loop if it has been deleted and that was
/// its last context. On an error, sets `errno` and returns `error_value`.
///
/// # Safety
/// `el` is null or a live loop.
#[inline]
unsafe fn with_iteration_context<T>(
    el: *mut Loop,
    error_value: T,
    body: impl FnOnce(&mut Core, &mut IterationContext) -> nix::Result<T>,
) -> T {
    let result = thread::run_in_library(|| {
        if el.is_null() {
            return Err(Errno::EINVAL);
        }

        // SAFETY: the caller guarantees that `el` is live.
        let (result, should_free) = unsafe { Loop::with_context(el, body) };
        if should_free {
            // SAFETY: the program has deleted the loop, and its last context has exited.
            unsafe { free_loop(el) };
        }
        result
    });
    unwrap_or_set_errno(result, error_value)
}

/// Creates a loop for fds below `set_size`. Returns null on failure.
#[unsafe(no_mangle)]
pub extern "C" fn aeCreateEventLoop(set_size: c_int) -> *mut Loop {
    let result = thread::run_in_library(|| {
        let set_size = validate_set_size(set_size)?;
        let el = Box::into_raw(Loop::new(set_size)?);

        // SAFETY: `free_loop` unregisters `el` before it frees it.
        if let Err(errno) = unsafe { process::register_loop(el) } {
            // SAFETY: registration failed, so this is the only pointer to the loop.
            unsafe { Loop::free(el) };
            return Err(errno);
        }
        Ok(el)
    });
    unwrap_or_set_errno(result, ptr::null_mut())
}

/// Frees a loop without running finalizers. If the loop is running, its memory is freed when the
/// outermost [`aeMain`] or [`aeProcessEvents`] returns.
///
/// # Safety
/// `el` is null or a live loop, and no call with it starts later.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aeDeleteEventLoop(el: *mut Loop) {
    let result = thread::run_in_library(|| {
        if el.is_null() {
            return Err(Errno::EINVAL);
        }

        // SAFETY: the caller guarantees that `el` is live.
        let should_free = unsafe { Loop::with_lock(el, Loop::mark_deleted) };
        if should_free {
            // SAFETY: the loop is not running, and the caller guarantees that no call starts later.
            unsafe { free_loop(el) };
        }
        Ok(())
    });
    unwrap_or_set_errno(result, ());
}

/// Returns the set size, the exclusive upper bound on fd numbers.
///
/// # Safety
/// `el` is null or a live loop.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aeGetSetSize(el: *mut Loop) -> c_int {
    // SAFETY: the caller guarantees that `el` is null or live.
    unsafe { with_loop(el, AE_ERR, |_, core| Ok(core.set_size() as c_int)) }
}

/// Changes the exclusive upper bound on fd numbers to `set_size`.
///
/// # Safety
/// `el` is null or a live loop.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aeResizeSetSize(el: *mut Loop, set_size: c_int) -> c_int {
    let resize_set = |shared: &Loop, core: &mut Core| {
        core.resize_set_size(validate_set_size(set_size)?).map_err(to_errno)?;
        shared.fields.setsize.set(set_size);
        Ok(AE_OK)
    };
    // SAFETY: the caller guarantees that `el` is null or live.
    unsafe { with_loop(el, AE_ERR, resize_set) }
}

/// Returns the backend's name, which must not be modified or freed.
#[unsafe(no_mangle)]
pub extern "C" fn aeGetApiName() -> *mut c_char {
    const NAME: &[u8] = DefaultBackend::NAME.as_bytes();
    static NUL_TERMINATED_NAME: [u8; NAME.len() + 1] = {
        let mut bytes = [0; NAME.len() + 1];
        bytes.split_at_mut(NAME.len()).0.copy_from_slice(NAME);
        bytes
    };
    NUL_TERMINATED_NAME.as_ptr().cast_mut().cast()
}

/// Runs the loop until it is stopped or a poll fails. A failure is printed to standard error.
///
/// # Safety
/// `el` is null or a live loop.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aeMain(el: *mut Loop) {
    let run_until_stopped = |core: &mut Core, context: &mut IterationContext| {
        let initial_stop_count = context.shared().stop_count();
        context.shared().fields.stop.store(0, Relaxed);

        loop {
            context.yield_lock(core);

            // A nested `aeMain` clears `stop`, so the outer one detects a stop by the count. `stop`
            // is read too, because programs may set it directly.
            let shared = context.shared();
            if shared.stop_count() != initial_stop_count || shared.fields.stop.load(Relaxed) != 0 {
                return Ok(());
            }

            if let Err(error) = core.process_events(context, Flags::FULL_TURN) {
                _ = writeln!(io::stderr(), "aeMain: {error}");
                return Err(to_errno(error));
            }
        }
    };
    // SAFETY: the caller guarantees that `el` is null or live.
    unsafe { with_iteration_context(el, (), run_until_stopped) }
}

/// Makes [`aeMain`] return after the current iteration. It takes no lock and is async-signal-safe.
///
/// # Safety
/// `el` is null or a live loop.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aeStop(el: *mut Loop) {
    if el.is_null() {
        Errno::EINVAL.set();
        return;
    }
    // SAFETY: the caller guarantees that `el` is live.
    unsafe { Loop::stop(el) };
}

/// Runs one iteration, and returns the number of fds and timers that it handled.
///
/// # Safety
/// `el` is null or a live loop.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aeProcessEvents(el: *mut Loop, flags: c_int) -> c_int {
    let flags = Flags::from_bits_truncate(flags as u8);
    let run_iteration = |core: &mut Core, context: &mut IterationContext| {
        context.yield_lock(core);
        let core_event_count = core.process_events(context, flags).map_err(to_errno)?;
        let event_count = core_event_count + context.batched_event_count;
        Ok(c_int::try_from(event_count).unwrap_or(c_int::MAX))
    };
    // SAFETY: the caller guarantees that `el` is null or live.
    unsafe { with_iteration_context(el, AE_ERR, run_iteration) }
}

/// Sets the hook that runs before each sleep. A null `hook` removes it.
///
/// # Safety
/// `el` is null or a live loop, and `hook` is safe to call with it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aeSetBeforeSleepProc(el: *mut Loop, hook: Option<SleepProc>) {
    let set_hook = |_: &Loop, core: &mut Core| {
        match hook {
            Some(hook) => core.set_before_sleep(move |core, context| {
                // SAFETY: the caller guarantees that `hook` is safe to call with `el`.
                context.run_callback_before_sleep(core, |el| unsafe { hook(el) });
            }),
            None => core.clear_before_sleep(),
        }
        Ok(())
    };
    // SAFETY: the caller guarantees that `el` is null or live.
    unsafe { with_loop(el, (), set_hook) }
}

/// Sets the hook that runs after each poll. A null `hook` removes it.
///
/// # Safety
/// `el` is null or a live loop, and `hook` is safe to call with it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aeSetAfterSleepProc(el: *mut Loop, hook: Option<SleepProc>) {
    let set_hook = |_: &Loop, core: &mut Core| {
        match hook {
            Some(hook) => core.set_after_sleep(move |core, context| {
                // SAFETY: the caller guarantees that `hook` is safe to call with `el`.
                context.run_callback(core, |el| unsafe { hook(el) });
            }),
            None => core.clear_after_sleep(),
        }
        Ok(())
    };
    // SAFETY: the caller guarantees that `el` is null or live.
    unsafe { with_loop(el, (), set_hook) }
}

/// While `no_wait` is nonzero, no iteration sleeps.
///
/// # Safety
/// `el` is null or a live loop.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aeSetDontWait(el: *mut Loop, no_wait: c_int) {
    let set_dont_wait = |_: &Loop, core: &mut Core| {
        core.set_dont_wait(no_wait != 0);
        Ok(())
    };
    // SAFETY: the caller guarantees that `el` is null or live.
    unsafe { with_loop(el, (), set_dont_wait) }
}
