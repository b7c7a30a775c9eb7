//! The C functions for time events, which identify a timer by an integer id.

use std::time::Duration;

use ae_core::{Bindings, Rearm};
use libc::{c_int, c_longlong, c_void};
use nix::errno::Errno;

use crate::errno::{AE_ERR, AE_OK};
use crate::shared::{Core, IterationContext, Loop, with_loop};

/// C's `aeTimeProc`.
#[doc(alias = "aeTimeProc")]
pub type TimeProc = unsafe extern "C" fn(el: *mut Loop, id: c_longlong, data: *mut c_void) -> c_int;

/// C's `aeEventFinalizerProc`.
#[doc(alias = "aeEventFinalizerProc")]
pub type FinalizerProc = unsafe extern "C" fn(el: *mut Loop, data: *mut c_void);

const AE_NOMORE: c_int = -1;

/// A negative value of `milliseconds` is treated as zero.
#[inline]
fn to_duration(milliseconds: c_longlong) -> Duration {
    Duration::from_millis(u64::try_from(milliseconds).unwrap_or(0))
}

/// Creates a timer that calls `proc` after `milliseconds`, and returns its id.
///
/// # Safety
/// `el` is null or a live loop, and `proc` and `finalizer` are safe to call with `data`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aeCreateTimeEvent(
    el: *mut Loop,
    milliseconds: c_longlong,
    proc: Option<TimeProc>,
    data: *mut c_void,
    finalizer: Option<FinalizerProc>,
) -> c_longlong {
    let create_event = |shared: &Loop, core: &mut Core| {
        let proc = proc.ok_or(Errno::EINVAL)?;
        core.reserve_time_event().map_err(|_| Errno::ENOMEM)?;

        shared.timers.borrow_mut().insert_with(|id| {
            shared.fields.timeEventNextId.set(id + 1);

            // The closure captures three words, which the core stores without an allocation.
            let handler = move |core: &mut Core, context: &mut IterationContext, _| {
                // SAFETY: the caller guarantees that `proc` is safe to call with `data`.
                match context.run_callback(core, |el| unsafe { proc(el, id, data) }) {
                    AE_NOMORE => {
                        context.shared().timers.borrow_mut().remove(id);
                        Rearm::NoMore
                    }
                    milliseconds => Rearm::After(to_duration(milliseconds.into())),
                }
            };
            let timer = core.create_time_event(to_duration(milliseconds), handler);

            if let Some(finalizer) = finalizer {
                core.set_time_finalizer(timer, move |core| {
                    let context = IterationContext::new(el);
                    if !context.shared().is_deleted() {
                        // SAFETY: the caller guarantees that `finalizer` is safe to call with `data`.
                        let call_finalizer = |el| unsafe { finalizer(el, data) };
                        context.run_callback_before_sleep(core, call_finalizer);
                    }
                });
            }
            timer
        })
    };
    // SAFETY: the caller guarantees that `el` is null or live.
    unsafe { with_loop(el, AE_ERR.into(), create_event) }
}

/// Cancels timer `id`.
///
/// # Safety
/// `el` is null or a live loop.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aeDeleteTimeEvent(el: *mut Loop, id: c_longlong) -> c_int {
    let delete_event = |shared: &Loop, core: &mut Core| {
        let mut timers = shared.timers.borrow_mut();
        let timer = timers.remove(id).ok_or(Errno::ENOENT)?;
        core.delete_time_event(timer);
        Ok(AE_OK)
    };
    // SAFETY: the caller guarantees that `el` is null or live.
    unsafe { with_loop(el, AE_ERR, delete_event) }
}

/// Sets the timer slack: the `microseconds` by which a timer may be delayed to share a wake-up with
/// other timers.
///
/// # Safety
/// `el` is null or a live loop.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aeSetTimerSlack(el: *mut Loop, microseconds: c_longlong) -> c_int {
    let set_slack = |_: &Loop, core: &mut Core| {
        let microseconds = u64::try_from(microseconds).map_err(|_| Errno::EINVAL)?;
        core.set_timer_slack(Duration::from_micros(microseconds));
        Ok(AE_OK)
    };
    // SAFETY: the caller guarantees that `el` is null or live.
    unsafe { with_loop(el, AE_ERR, set_slack) }
}
