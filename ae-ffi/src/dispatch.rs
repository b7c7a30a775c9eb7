//! Calls the C program's file handlers.
//!
//! Releasing and reacquiring the lock costs more than the rest of an event's dispatch. The handlers
//! of the next few events therefore run as a batch under one release, as long as no thread changes
//! a watch or starts an iteration. That makes the `dispatch` benchmark 15% faster.

use std::ptr;

use ae_core::{Bindings, FileEvent, Mask};
use libc::{c_int, c_void};

use crate::shared::{Core, FileProc, IterationContext, Loop};
use crate::watches::{UnownedFd, Watch};

/// The maximum number of handlers that follow the first in a batch. A larger batch gains little, and
/// a handler that changes a watch discards the remaining lookups.
const MAX_LOOKAHEAD: usize = 16;

/// A file handler and its arguments.
#[derive(Clone, Copy)]
struct HandlerCall {
    proc: FileProc,
    fd: c_int,
    data: *mut c_void,
    mask: c_int,
}

impl HandlerCall {
    #[inline]
    fn new(watch: Watch<FileProc>, ready: Mask) -> Self {
        Self {
            proc: watch.get_handler(ready),
            fd: watch.id.fd(),
            data: watch.data,
            mask: ready.directions().bits().into(),
        }
    }

    #[inline]
    fn invoke_handler(self, el: *mut Loop) {
        // SAFETY: the caller of `aeCreateFileEvent` guarantees that `proc` accepts `data`.
        unsafe { (self.proc)(el, self.fd, self.data, self.mask) };
    }
}

/// The handler that is registered with the core for every fd.
#[inline]
pub(crate) fn dispatch_file_event(
    core: &mut Core,
    context: &mut IterationContext,
    event: FileEvent<'_, UnownedFd>,
) {
    let shared = context.shared();
    if event.watch_error().is_some() {
        // The fd was closed without `aeDeleteFileEvent`, and the core has paused it.
        shared.remove_file_if_unwatched(core, event.id);
        return;
    }

    let watch = shared.get_watch(event.id.fd()).expect("every fd in the core has a watch");
    let first_call = HandlerCall::new(watch, event.ready);

    // Unless this call covers all watched directions of the fd, its other handler may be next.
    let can_batch = core.file_events_ahead().next().is_some()
        && event.ready.contains(core.get_file_events(event.id).directions());
    if can_batch {
        dispatch_batch(core, context, first_call);
    } else {
        context.run_callback(core, |el| first_call.invoke_handler(el));
    }
}

#[inline(never)]
fn dispatch_batch(core: &mut Core, context: &mut IterationContext, first_call: HandlerCall) {
    let shared = context.shared();
    let mut lookahead = [None; MAX_LOOKAHEAD];
    for (slot, call) in lookahead.iter_mut().zip(peek_next_calls(shared, core)) {
        *slot = Some(call);
    }

    let initial_change_count = shared.change_count();
    let batched_count = context.run_callback(core, |el| {
        first_call.invoke_handler(el);

        let mut call_count = 0;
        for slot in &lookahead {
            let Some(call) = slot else { break };
            if shared.change_count() != initial_change_count {
                break;
            }
            call.invoke_handler(el);
            call_count += 1;
        }
        call_count
    });

    core.skip_file_events(batched_count);
    context.batched_event_count += batched_count;
}

/// Returns the calls for the pending events. Stops before an fd that needs two calls, because the
/// core decides their order.
#[inline]
fn peek_next_calls(shared: &Loop, core: &Core) -> impl Iterator<Item = HandlerCall> {
    core.file_events_ahead().map_while(|event| {
        let watch = shared.get_watch(event.fd)?;
        let is_single_call =
            event.mask != Mask::BOTH || ptr::fn_addr_eq(watch.on_read, watch.on_write);
        is_single_call.then(|| HandlerCall::new(watch, event.mask))
    })
}
