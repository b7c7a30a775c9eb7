//! Hooks that fail the run when a host does what the simulation could neither control nor replay.

use libc::{c_int, c_void, pthread_attr_t, pthread_t};

use super::fail_with;
use crate::process::{Context, Report, exit_with_message, with_context};

type ThreadFn = extern "C" fn(*mut c_void) -> *mut c_void;

fn reject(context: &Context<'_>, message: &str) {
    context.report(Report::Unsupported(message.into()));
}

define_hooks! {
    fn [pthread_create](
        _thread: *mut pthread_t,
        _attributes: *const pthread_attr_t,
        _start: ThreadFn,
        _argument: *mut c_void
    ) -> c_int = |context| {
        reject(context, "starts a thread, which is not simulated; use spawn_blocking or Workers");
        Some(libc::EAGAIN)
    };

    fn [socket](family: c_int, _kind: c_int, _protocol: c_int) -> c_int = |context| {
        if family != libc::AF_INET && family != libc::AF_INET6 {
            return None;
        }
        reject(context, "opens a socket on the real network; use ae-net or ae-async");
        Some(fail_with(libc::EACCES))
    };
}

/// Otherwise `exit(0)` in a host would end the test process as if all its tests had passed.
#[unsafe(no_mangle)]
unsafe extern "C" fn exit(status: c_int) -> ! {
    declare_resolver!(get_original, exit, unsafe extern "C" fn(c_int) -> !);
    with_context(|context| {
        let message = format_args!("calls exit({status}); stop its loop or panic instead");
        exit_with_message(context, message)
    });
    // SAFETY: the caller has requested this call.
    unsafe { get_original()(status) }
}
